"""The C API as it is installed, under AddressSanitizer."""

import os
import re
import subprocess
from pathlib import Path

import pytest

import laneway
from rig import ROOT, Dev, succeed

API = Path(__file__).with_name("api.c")


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """It is moved after the install, as the archive's folder is."""
    first = tmp_path_factory.mktemp("prefix")
    subprocess.check_call([ROOT / "scripts/install-c", first])
    return first.rename(first.with_name("moved"))


def build(prefix, source):
    environment = os.environ | {"PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig")}
    found = subprocess.check_output(["pkg-config", "--cflags", "--libs", "laneway"], env=environment, text=True)
    flags = ["-std=gnu11", "-Wall", "-Wextra", "-Werror", "-g", "-fsanitize=address,undefined", "-pthread"]
    subprocess.check_call(
        ["cc", *flags, source, *found.split(), f"-Wl,-rpath,{prefix}/lib", "-o", prefix / source.stem]
    )
    return prefix / source.stem


@pytest.fixture(scope="module")
def api(prefix):
    return build(prefix, API)


@pytest.fixture
def dev(tmp_path):
    with Dev(tmp_path) as dev:
        yield dev


def test_the_example_moves_its_pages(prefix, dev):
    program = build(prefix, ROOT / "examples/c/pages.c")
    ps, trainer = dev.run("ps-0", program), dev.run("trainer-0", program)
    assert succeed(trainer) == "page 2 reads back as a\n"
    assert succeed(ps) == 'trainer-0 says "done"\npages 2 and 5 hold a and b\n'


@pytest.mark.parametrize("name", re.findall(r"BEHAVIOUR\((\w+)\),", API.read_text()))
def test_a_behaviour(api, dev, monkeypatch, name):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    # So that every wait sleeps.
    monkeypatch.setenv("LANEWAY_SPIN_MICROS", "0")
    run = dev.run("ps-0", api, name, dev.socket("ps-0"), dev.socket("trainer-0"))
    assert succeed(run) == f"{name} passed with {laneway.__version__}\n"


def test_the_library_is_versioned_needs_no_verbs_and_exports_just_what_the_header_declares(prefix):
    library = prefix / "lib/liblaneway.so"
    dynamic = subprocess.check_output(["objdump", "-p", library], text=True)
    assert re.search(r"SONAME\s+liblaneway\.so\.1\n", dynamic)
    assert "verbs" not in dynamic
    exported = subprocess.check_output(["nm", "-D", "--defined-only", "-j", library], text=True).split()
    declared = re.findall(r"^\w.*\b(laneway_\w+)\(", (prefix / "include/laneway.h").read_text(), re.MULTILINE)
    assert sorted(exported) == sorted(declared)


@pytest.mark.parametrize("language", [["-x", "c", "-std=c99"], ["-x", "c++", "-std=c++11"]])
def test_the_header_stands_alone(prefix, language):
    flags = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-fsyntax-only"]
    subprocess.check_call(["cc", *language, *flags, prefix / "include/laneway.h"])
