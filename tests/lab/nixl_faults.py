"""What nixl_pair.py and vllm_pd.py share: a job for the backend LANEWAY, and faults in the middle of a transfer.

All of it takes loopback to be its own, so it needs a network namespace in which only that is up.
"""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


class Failure(Exception):
    """The check did not pass, or could not run."""


def wait_for(condition: Callable[[], object], seconds: float, failure: str) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise Failure(f"{failure} within {seconds} s")
        time.sleep(0.01)


def output(*command: str) -> list[str]:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()


def only_loopback_is_up() -> bool:
    return [link["ifname"] for link in json.loads(output("ip", "-j", "link")[0]) if "UP" in link["flags"]] == ["lo"]


class Job(contextlib.ExitStack):
    """The Transport of examples/vllm under `laneway dev`, with prefill on node 0 and decode on node 1."""

    def __init__(self, program: str, provider: str) -> None:
        super().__init__()
        root = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._directory = root / "dev"
        manifest = (ROOT / "examples/vllm/transport.yaml").read_text().replace("[Verbs, Tcp]", f"[{provider}]")
        (root / "job.yaml").write_text(manifest)
        command = [program, "dev", "-f", str(root / "job.yaml"), "--dir", str(self._directory)]
        dev = self.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        self.callback(dev.terminate)
        if dev.stdout is None or dev.stdout.readline() != b"ready\n":
            self.close()
            raise Failure("laneway dev did not start")

    def environment(self, role: str) -> dict[str, str]:
        return {
            "LANEWAY_SOCKET": str(self._directory / f"{role}-0/agent.sock"),
            "LANEWAY_TRANSPORT": "kv",
            "NIXL_PLUGIN_DIR": output(sys.executable, "-m", "laneway.nixl")[0],
        }

    def kill_agent(self, node: int) -> None:
        """`laneway dev` starts the next."""
        file = self._directory / f"node-{node}/agent.pid"
        pid = file.read_text()
        os.kill(int(pid), signal.SIGKILL)
        wait_for(lambda: file.read_text() not in ("", pid), 60, "no new agent was started")


def reset_connections() -> None:
    """Resets each TCP connection that has carried a mebibyte, be it the backend's own or that of a daemon."""
    busy = []
    for line in output("ss", "-HOtni", "state", "established"):
        received = re.search(r"bytes_received:(\d+)", line)
        if received and int(received[1]) > 1 << 20:
            busy.append("( src {} and dst {} )".format(*line.split()[2:4]))
    if not busy or not output("ss", "-KHtn", " or ".join(busy)):
        raise Failure("ss -K reset nothing: it needs a busy connection, root and CONFIG_INET_DIAG_DESTROY")


def loopback_bytes() -> int:
    return int(Path("/proc/net/dev").read_text().split("lo:")[1].split()[0])


@contextlib.contextmanager
def stopped(group: int) -> Iterator[None]:
    os.killpg(group, signal.SIGSTOP)
    try:
        yield
    finally:
        os.killpg(group, signal.SIGCONT)


def interrupt(fault: Callable[[], None], target: int, before: int, size: int, is_over: Callable[[], bool]) -> bool:
    """Injects a fault into a transfer of `size` bytes, which began when loopback had carried `before`.

    Once some has moved, the process group of the transfer's target is stopped for as long as the fault takes. If not
    all has moved even then, the fault has provably fallen in the middle of the transfer, and the result is true.
    """
    while loopback_bytes() - before < size // 5:
        if is_over():
            return False
        time.sleep(0.0001)
    with stopped(target):
        fault()
        return loopback_bytes() - before < size
