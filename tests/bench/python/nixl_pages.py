"""Posts one prepared NIXL request of scattered pages between two GPUs of the model device, and checks the pages.

    laneway-model -- python nixl_pages.py LANEWAY READ|WRITE POSTS [WRAPPER...]

The initiator runs under the wrapper.
"""

import ctypes
import importlib
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[2] / "lab"))

from nixl_faults import Job

PAGE, PAGES = 16 << 10, 4096
# Where each side has the request's pages. No two are neighbours at both ends.
STEPS = {"prefill": 1237, "decode": 2851}


class Side:
    def __init__(self, role: str, is_source: bool) -> None:
        cuda, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64()
        cuda.cuInit(0)
        # The stand-in's context of GPU 0.
        cuda.cuCtxPushCurrent_v2(40)
        cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(PAGES * PAGE))
        cuda.stand_in_bytes_at.restype = ctypes.c_void_p
        self.address = address.value
        start = cuda.stand_in_bytes_at(address)
        self.stamps = [ctypes.c_uint32.from_address(place) for place, *_ in pages(role, start)]
        for page, stamp in enumerate(self.stamps):
            stamp.value = page if is_source else PAGES
        nixl = importlib.import_module("nixl_cu12._api")
        self.agent: Any = nixl.nixl_agent(role, nixl.nixl_agent_config(backends=["LANEWAY"]))
        self.agent.register_memory([(self.address, PAGES * PAGE, 0, "")], "VRAM")

    def check(self) -> None:
        if [stamp.value for stamp in self.stamps] != list(range(PAGES)):
            raise SystemExit("a page is wrong")


def pages(role: str, address: int) -> list[tuple[int, int, int]]:
    return [(address + page * STEPS[role] % PAGES * PAGE, PAGE, 0) for page in range(PAGES)]


def target(operation: str) -> None:
    side = Side("prefill", operation == "READ")
    print(side.agent.get_agent_metadata().hex(), side.address, flush=True)
    sys.stdin.read()
    side.check()


def initiator(operation: str, posts: str, metadata: str, address: str) -> None:
    side = Side("decode", operation == "WRITE")
    agent = side.agent
    agent.add_remote_agent(bytes.fromhex(metadata))
    ends = [agent.get_xfer_descs(pages(*end), "VRAM") for end in (("decode", side.address), ("prefill", int(address)))]
    request = agent.initialize_xfer(operation, *ends, "prefill")
    for _ in range(int(posts)):
        state = agent.transfer(request)
        while state == "PROC":
            time.sleep(0.01)
            state = agent.check_xfer_state(request)
    side.check()


def main(program: str, operation: str, posts: str, *wrapper: str) -> None:
    this = [sys.executable, __file__]
    with Job(program, "Verbs") as job:
        # Spinning would count as work, and NIXL logs to standard output.
        quiet = {"LANEWAY_SPIN_MICROS": "0", "NIXL_LOG_LEVEL": "ERROR"}
        prefill, decode = (os.environ | job.environment(role) | quiet for role in STEPS)
        pipe = subprocess.PIPE
        with subprocess.Popen([*this, "target", operation], env=prefill, stdin=pipe, stdout=pipe, text=True) as other:
            told = other.stdout.readline().split() if other.stdout else []
            subprocess.run([*wrapper, *this, "initiator", operation, posts, *told], env=decode, check=True)
    sys.exit(other.returncode)


if __name__ == "__main__":
    if sys.argv[1] == "target":
        target(sys.argv[2])
    elif sys.argv[1] == "initiator":
        initiator(*sys.argv[2:])
    else:
        main(*sys.argv[1:])
