import ctypes
import gc
import subprocess
from pathlib import Path

import pytest

from rig import Dev, until


@pytest.fixture
def dev(tmp_path):
    with Dev(tmp_path) as dev:
        yield dev


@pytest.fixture
def ps(dev):
    return dev.join("ps-0")


@pytest.fixture
def trainer(dev):
    return dev.join("trainer-0", local_rank=0)


@pytest.fixture
def to_ps(ps, trainer):
    return trainer.peer("ps", 0)


@pytest.fixture(scope="session")
def stand_in_path(pytestconfig):
    """The guest is too slow to compile it, and takes the host's."""
    source, library = Path(__file__).with_name("libcuda.c"), pytestconfig.cache.mkdir("cuda") / "libcuda.so.1"
    if not library.exists() or library.stat().st_mtime < source.stat().st_mtime:
        flags = ["-Wall", "-Werror", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
        subprocess.check_call(["cc", *flags, source, "-o", library])
    return library


@pytest.fixture
def stand_in(stand_in_path):
    """Once it is loaded, it is what its name means in this process."""
    driver = ctypes.CDLL(stand_in_path)
    yield driver
    # The pool's blocks are unpinned on a thread of the library's, once their member has been collected.
    until(lambda: gc.collect() >= 0 and driver.stand_in_contexts_held() == 0)
