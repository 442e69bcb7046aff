"""Copies to and from a sandbox as `docker cp` does: as root, and into folders that exist."""

import asyncio
import os
import posixpath
import re
import shutil
import tempfile
from pathlib import Path

from fumehood import aio

_ROOT = "0"


async def upload_file(box: aio.Sandbox, source: str | Path, target: str) -> None:
    target = posixpath.join("/", target)
    if not os.path.isdir(source) and (target.endswith("/") or await _is_folder(box, target)):
        target = posixpath.join(target, os.path.basename(source))
    await box.upload(source, target, user=_ROOT)


async def upload_folder(box: aio.Sandbox, source: str | Path, target: str) -> None:
    await box.upload(source, posixpath.join("/", target), user=_ROOT)


async def download(box: aio.Sandbox, source: str, target: str | Path, limit: int) -> list[str]:
    """Merges a folder into `target`, or replaces a file.

    The harness will read the copy with the user's rights. So symlinks that could lead out of it are
    left out, and their paths are returned.
    """
    place = Path(os.path.realpath(target))
    place.parent.mkdir(parents=True, exist_ok=True)
    beside = place if place.is_dir() else place.parent
    with tempfile.TemporaryDirectory(prefix=".fumehood-", dir=beside) as staging:
        copy = Path(staging, "content")
        await box.download(posixpath.join("/", source), copy, limit=limit, user=_ROOT)
        if place.is_dir() and not copy.is_dir():
            place /= posixpath.basename(source)
        return await asyncio.to_thread(_merge, copy, place, -1)


def _merge(source: Path, target: Path, depth: int) -> list[str]:
    """`depth` counts the folders between the top of the copy and `source`."""
    is_folder = target.is_dir() and not target.is_symlink()
    if source.is_symlink():
        if not _stays_inside(os.readlink(source), depth):
            return [str(target)]
    elif source.is_dir():
        if not is_folder:
            target.unlink(missing_ok=True)
            target.mkdir()
        source.chmod(0o700)
        entries = list(source.iterdir())
        return [path for it in entries for path in _merge(it, target / it.name, depth + 1)]
    else:
        source.chmod(source.stat().st_mode | 0o600)
    if is_folder:
        shutil.rmtree(target)
    source.replace(target)
    return []


def _stays_inside(link: str, depth: int) -> bool:
    """A ".." after a name could climb from wherever another symlink leads."""
    rest = re.sub(r"^(\.\.(/|$))*", "", link)
    climbs = link.removesuffix(rest).count("..")
    return climbs <= depth and not rest.startswith("/") and ".." not in rest.split("/")


async def _is_folder(box: aio.Sandbox, path: str) -> bool:
    try:
        await box.read_file(path, limit=0, user=_ROOT)
    except OSError as error:
        return isinstance(error, IsADirectoryError)
    return False
