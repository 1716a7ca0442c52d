"""What the wheel holds."""

import importlib.metadata
import inspect
import subprocess
import sys

import laneway


def test_the_wheel_is_for_the_stable_abi_and_needs_nothing():
    distribution = importlib.metadata.distribution("laneway")
    assert "cp310-abi3" in distribution.read_text("WHEEL")
    assert (distribution.requires, distribution.version) == (None, laneway.__version__)
    assert "verbs" not in subprocess.check_output(["ldd", laneway._native.__file__], text=True)


def test_everything_public_has_a_docstring():
    for name in laneway.__all__:
        if callable(item := getattr(laneway, name)):
            assert item.__doc__, name
            if inspect.isclass(item) and not issubclass(item, Exception):
                assert all(getattr(item, member).__doc__ for member in dir(item) if not member.startswith("_")), name


def test_the_stubs_agree_with_the_native_module(tmp_path):
    allowed = tmp_path / "allowed"
    allowed.write_text("laneway._native.__all__\n(laneway|laneway._native).Buffer.__(buffer|release_buffer|delitem)__")
    command = [
        sys.executable,
        "-m",
        "mypy.stubtest",
        "laneway._native",
        "--allowlist",
        allowed,
        "--ignore-unused-allowlist",
    ]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
