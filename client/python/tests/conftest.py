import ctypes
import gc

import pytest

from rig import Dev, compile_stand_in, until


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
    return compile_stand_in(pytestconfig)


@pytest.fixture
def stand_in(stand_in_path):
    """Once it is loaded, it is what its name means in this process."""
    driver = ctypes.CDLL(stand_in_path)
    yield driver
    # The pool's blocks are unpinned on a thread of the library's, once their member has been collected.
    until(lambda: gc.collect() >= 0 and driver.stand_in_contexts_held() == 0)
