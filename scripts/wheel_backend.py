"""The wheel's build backend: maturin, after the NIXL plugin, since maturin builds only one library.

Run as a program, it builds only the plugin, for "make wheel".
"""

import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

import maturin

ROOT = Path(__file__).resolve().parents[1]
PLUGIN = "libplugin_LANEWAY.so"


def build_plugin() -> None:
    subprocess.run(["cargo", "build", "--release", "--locked", "--package", "laneway-nixl"], cwd=ROOT, check=True)
    built = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release" / PLUGIN
    shutil.copy(built, ROOT / "client/python/laneway/nixl")


def build_wheel(*args: Any, **options: Any) -> Any:
    build_plugin()
    return maturin.build_wheel(*args, **options)


def build_editable(*args: Any, **options: Any) -> Any:
    build_plugin()
    return maturin.build_editable(*args, **options)


def __getattr__(hook: str) -> Any:
    return getattr(maturin, hook)


if __name__ == "__main__":
    build_plugin()
