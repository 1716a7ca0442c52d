"""The plugin's own declaration of NIXL's interface, held to the NIXL that is installed, and how the plugin is found."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from nixl_rig import PLUGINS
from rig import ROOT

NIXL = importlib.metadata.distribution("nixl-cu12")
LIBRARIES = Path(NIXL.locate_file(".nixl_cu12.mesonpy.libs"))
AGENT = "import nixl_cu12._api as nixl; agent = nixl.nixl_agent('a', nixl.nixl_agent_config(backends=[]))"
CREATE = f"{AGENT}; print(*agent.get_plugin_mem_types('LANEWAY'))"


def vtable(library, name):
    """Its functions in order, each with the types of its arguments."""
    symbols = subprocess.check_output(["nm", "-DSC", library], text=True)
    start, size = (
        int(it, 16) for it in re.search(rf"^(\w+) (\w+) . vtable for {name}$", symbols, re.MULTILINE).groups()
    )
    lines = subprocess.check_output(["readelf", "-rWC", library], text=True).splitlines()
    slots = (re.fullmatch(r"([0-9a-f]+) +\w+ +R_\w+ +\w+ +\w+::(.*) \+ 0", line) for line in lines)
    found = sorted((int(slot[1], 16), slot[2]) for slot in slots if slot and start <= int(slot[1], 16) < start + size)
    return [(address - start, function.replace(f"~{name}", "~")) for address, function in found]


def test_each_virtual_function_has_the_place_and_the_signature_that_nixls_own_backend_has(tmp_path):
    shim = tmp_path / "shim.so"
    subprocess.check_call(["c++", "-std=c++20", "-shared", "-fPIC", ROOT / "client/nixl/cpp/engine.cpp", "-o", shim])
    ours = vtable(shim, "LanewayEngine")
    assert len(ours) == 27
    # That one overrides only what NIXL declares, so it has no further functions.
    assert ours == vtable(LIBRARIES / "plugins/libplugin_POSIX.so", "nixlPosixEngine")


def python(code, site=None, **variables):
    path = {"PYTHONPATH": str(site)} if site else {}
    environment = os.environ | {"NIXL_LOG_LEVEL": "WARN"} | path | variables
    return subprocess.run([sys.executable, *code], env=environment, capture_output=True, text=True)


@pytest.fixture
def site(tmp_path):
    """A copy of NIXL that may be changed."""
    for name in "nixl_cu12", LIBRARIES.name:
        shutil.copytree(NIXL.locate_file(name), tmp_path / name)
    (tmp_path / "nixl_cu12.libs").symlink_to(NIXL.locate_file("nixl_cu12.libs"))
    return tmp_path


def test_a_nixl_that_is_not_known_to_fit_is_refused_unless_it_is_vouched_for(site):
    common = site / LIBRARIES.name / "libnixl_common.so"
    common.write_bytes(common.read_bytes().replace(f"\0{NIXL.version}\0".encode(), b"\x009.9.9\0"))
    refused = python(["-c", CREATE], site, NIXL_PLUGIN_DIR=str(PLUGINS), LANEWAY_NIXL_ACCEPT=NIXL.version)
    assert "DRAM_SEG" not in refused.stdout
    assert re.search(rf"fits NIXL 9\.9\.9 .*{NIXL.version}.*LANEWAY_NIXL_ACCEPT=9\.9\.9", refused.stderr)
    accepted = python(["-c", CREATE], site, NIXL_PLUGIN_DIR=str(PLUGINS), LANEWAY_NIXL_ACCEPT="9.9.9")
    assert accepted.stdout == "DRAM_SEG VRAM_SEG\n"


def test_install_puts_the_plugin_beside_nixls_own_backends(site):
    holders = [entry for entry in sys.path if Path(entry, LIBRARIES.name).exists()]
    only_the_copy = f"import sys, runpy, laneway.nixl; sys.path = [p for p in sys.path if p not in {holders!r}]"
    install = ["-c", f"{only_the_copy}; runpy.run_module('laneway.nixl', run_name='__main__')", "--install"]
    for _ in range(2):
        assert python(install, site).stdout == f"{site / LIBRARIES.name}/plugins/libplugin_LANEWAY.so\n"
    both = python(["-c", f"{CREATE}; print('UCX' in agent.plugin_list)"], site)
    assert both.stdout == "DRAM_SEG VRAM_SEG\nTrue\n"
    assert "has no NIXL: pip install nixl" in python(install).stderr


def test_the_wheels_plugin_links_neither_nixl_nor_verbs_nor_python():
    assert python(["-m", "laneway.nixl"]).stdout == f"{PLUGINS}\n"
    needed = subprocess.check_output(["ldd", "-r", PLUGINS / "libplugin_LANEWAY.so"], text=True)
    assert "libstdc++" in needed
    assert not re.search("libnixl|verbs|undefined", needed)
