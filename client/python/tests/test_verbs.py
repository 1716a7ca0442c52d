"""Runs the tests that are marked `guest`, over Soft-RoCE."""

import os
import subprocess
import sys

from rig import BIN, RELEASES, ROOT

GUEST_FAILED = 125


def test_in_a_guest(stand_in_path):
    pytest = [
        sys.executable,
        "-m",
        "pytest",
        "-m",
        "guest",
        "--assert=plain",
        *(ROOT / "client" / name / "tests" for name in ("nixl", "python")),
    ]
    command = [ROOT / "tests/lab/rxe-vm", "--", "env", f"LANEWAY_TEST_BIN={BIN}", *pytest]
    environment = os.environ | {"RXE_VM_TIMEOUT": "900", "RXE_VM_MEM": "2048"}
    # The emulated kernel now and then crashes as it boots.
    for _ in range(2):
        run = subprocess.run(command, env=environment, capture_output=True, text=True)
        if run.returncode != GUEST_FAILED:
            break
    assert run.returncode == 0, run.stdout + run.stderr
    assert f"{8 + len(RELEASES)} passed" in run.stdout
