"""Prints the folder of Laneway's NIXL plugin, for NIXL_PLUGIN_DIR."""

import argparse
import sys
from pathlib import Path

PLUGIN = Path(__file__).resolve().with_name("libplugin_LANEWAY.so")


def install() -> None:
    # NIXL has a wheel for each version of CUDA, and its package "nixl" installs several.
    folders = {folder for entry in sys.path for folder in Path(entry).glob(".nixl_*.mesonpy.libs/plugins")}
    if not folders:
        sys.exit(f"{sys.executable} has no NIXL: pip install nixl, or set NIXL_PLUGIN_DIR={PLUGIN.parent}")
    for folder in sorted(folders):
        link = folder / PLUGIN.name
        try:
            link.unlink(missing_ok=True)
            link.symlink_to(PLUGIN)
        except OSError as error:
            sys.exit(f"cannot link the plugin: {error}. Set NIXL_PLUGIN_DIR={PLUGIN.parent} instead")
        print(link)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m laneway.nixl", description=__doc__)
    parser.add_argument("--install", action="store_true", help="link it into NIXL's own folder, beside its backends")
    if parser.parse_args().install:
        install()
    else:
        print(PLUGIN.parent)


if __name__ == "__main__":
    main()
