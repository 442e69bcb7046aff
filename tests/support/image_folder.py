"""The tests' Debian root as a plain folder, which is the quickest kind of image."""

import subprocess
from pathlib import Path

from support.debian import debian_root


def image_folder(scratch: Path) -> str:
    """It is unpacked once for each `scratch`."""
    if not (root := scratch / "debian-folder").exists():
        root.mkdir()
        left_out = ["--exclude=./dev/*", "--exclude=./usr/share/*"]
        subprocess.run(["tar", "xf", debian_root(), *left_out, "-C", root], check=True)
    return str(root)
