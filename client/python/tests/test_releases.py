"""The package still has all that each release had. test_examples.py runs the releases' programs."""

import subprocess
import sys

import pytest

from rig import RELEASES, ROOT


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_no_name_or_parameter_has_gone(release):
    today = subprocess.check_output([sys.executable, ROOT / "tests/compat/python_api.py"], text=True)
    released = (release / "python.txt").read_text()
    assert released
    assert set(released.splitlines()) - set(today.splitlines()) == set()
