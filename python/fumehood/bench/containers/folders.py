"""Reads and copies a task's folder, which is hostile: no symlink leads out of it."""

import os
import shutil
import stat
from collections.abc import Collection, Iterator
from hashlib import file_digest, sha256
from pathlib import Path

from fumehood import InvalidRequest
from fumehood._base.quoting import escape

_MAX_TEXT = 1 << 20


def inside(folder: Path, name: str) -> Path:
    path = folder / name
    if not Path(os.path.realpath(path)).is_relative_to(folder):
        raise InvalidRequest(f"{escape(name)} leads outside the task's folder; put a copy there")
    return path


def read_text(folder: Path, name: str) -> str:
    if not (path := inside(folder, name)).is_file():
        raise InvalidRequest(f"{escape(name)} is missing; add it")
    if path.stat().st_size > _MAX_TEXT:
        raise InvalidRequest(f"{escape(name)} is larger than 1 MiB")
    data = path.read_bytes()
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidRequest(f"{escape(name)} is not text; save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def digest(folder: Path, *, only: Collection[str] = (), without: Collection[str] = ()) -> str:
    """Of what lies below some of the folder's own entries."""
    names = (it for it in sorted(only or os.listdir(folder)) if it not in without)
    listed = [entry for name in names for entry in _entries(folder, name)]
    return sha256(ascii(listed).encode()).hexdigest()


def copy(source: Path, target: Path, without: Collection[Path] = ()) -> None:
    """Merges into `target`. Symlinks stay symlinks, and pipes, sockets and devices are left out."""
    mode = source.lstat().st_mode
    if stat.S_ISDIR(mode):
        target.mkdir(parents=True, exist_ok=True)
        for path in source.iterdir():
            if path not in without:
                copy(path, target / path.name, without)
        shutil.copystat(source, target)
    elif (stat.S_ISREG(mode) or stat.S_ISLNK(mode)) and not os.path.lexists(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(source, target, follow_symlinks=False)


def _entries(folder: Path, name: str) -> Iterator[tuple[str, object]]:
    if (path := folder / name).is_symlink():
        yield name, os.readlink(path)
    elif path.is_dir() and path.name not in (".git", "__pycache__"):
        for inner in sorted(os.listdir(path)):
            yield from _entries(folder, f"{name}/{inner}")
    elif path.is_file():
        with path.open("rb") as file:
            yield name, (file_digest(file, "sha256").hexdigest(), path.stat().st_mode & 0o100)
