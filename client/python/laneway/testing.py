"""A job on this machine, for tests. It needs Laneway's programs, which the wheel laneway-dev holds.

    with laneway.testing.Job("job.yaml") as job:
        ps, trainer = job.join("ps"), job.join("trainer")

Under pytest, the fixture `laneway_job` starts such jobs and ends them with the test.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from . import Member, join

__all__ = ["Job"]


def _program() -> str:
    """The one that was installed into this environment, even if that is not activated."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    program = shutil.which("laneway", path=path)
    if program is None:
        raise FileNotFoundError("the program laneway is not on PATH: install the wheel laneway-dev")
    return program


class Job:
    """The real operator and agents under `laneway dev`. A `with` block ends them, and the members from join().

    manifest: the path of a file with Transports, or such YAML itself.
    nodes: how many nodes the pods are spread over. The default is one for each pod.
    """

    def __init__(self, manifest: str | os.PathLike[str], *, nodes: int | None = None) -> None:
        text = manifest if isinstance(manifest, str) and "apiVersion" in manifest else Path(manifest).read_text()
        with contextlib.ExitStack() as stack:
            root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="laneway-job-")))
            file = root / "job.yaml"
            log = root / "dev.log"
            file.write_text(text)
            self.directory = root / "dev"
            """It has the daemons' logs and process ids, and a kubeconfig."""
            command = [_program(), "dev", "-f", str(file), "--dir", str(self.directory)]
            command += [] if nodes is None else ["--nodes", str(nodes)]
            with log.open("w") as errors:
                process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors))
            stack.callback(process.terminate)
            if process.stdout is None or process.stdout.readline() != b"ready\n":
                process.wait()
                raise RuntimeError(f"the job did not start: {log.read_text().strip()}")
            self._stack = stack.pop_all()

    def socket(self, role: str, index: int = 0) -> Path:
        """The socket of a role's pod, which a process of that pod takes as LANEWAY_SOCKET."""
        path = self.directory / f"{role}-{index}" / "agent.sock"
        if not path.is_symlink():
            pods = sorted(socket.parent.name for socket in self.directory.glob("*/agent.sock"))
            raise ValueError(f"the job has no pod {role}-{index}, only {', '.join(pods)}")
        return path

    def join(self, role: str, index: int = 0, *, transport: str | None = None, **options: Any) -> Member:
        """Joins as a process of that pod, with the options of laneway.join. With several transports, name one."""
        options.setdefault("local_rank", 0)
        return self._stack.enter_context(
            join(transport or self._only_transport(), socket=self.socket(role, index), **options)
        )

    def _only_transport(self) -> str:
        command = [_program(), "validate", "-f", str(self.directory.with_name("job.yaml")), "-o", "json"]
        names: list[str] = [transport["name"] for transport in json.loads(subprocess.check_output(command))]
        if len(names) > 1:
            raise ValueError(f"the job has the transports {', '.join(names)}: say which with transport=")
        return names[0]

    def close(self) -> None:
        """Closes the members, and then ends the daemons."""
        self._stack.close()

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()
