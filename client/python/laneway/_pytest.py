"""The pytest plugin, which the wheel's entry point names."""

import contextlib
from collections.abc import Callable, Iterator

import pytest

from .testing import Job


@pytest.fixture
def laneway_job() -> Iterator[Callable[..., Job]]:
    """Starts a laneway.testing.Job with the same arguments, and ends it with the test."""
    with contextlib.ExitStack() as jobs:
        yield lambda *args, **options: jobs.enter_context(Job(*args, **options))
