"""Prepares the layer to which a RUN writes, and afterwards takes out what is not the image's.

A mount of RUN is an opaque folder in that layer. A cache is renamed there and back, so its size
costs nothing. In between it is `cache-N/content`, beside the layer's `files`.
"""

import os
import stat
from typing import Any

from fumehood.confined.build.copying import copy
from fumehood.confined.build.writer import LayerWriter, describe, new_folder
from fumehood.dockerfile.trees import OPAQUE, Node, Tree, is_opaque

# As under Docker, not even a command's own changes to these are kept.
_NEVER_KEPT = ("/etc/hosts", "/etc/hostname", "/etc/resolv.conf")


def mount(layer: str, lower: list[str], mounts: list[dict[str, Any]]) -> list[str]:
    """Gives the mounts' paths, with symlinks resolved."""
    paths = []
    for number, keys in enumerate(mounts):
        writer = LayerWriter(f"{layer}/files", lower)
        path = writer.tree.resolve(keys["target"])[0]
        if not path or os.path.lexists(real := writer.upper + path):
            raise ValueError(f"cannot mount on {keys['target']}, which is / or holds another mount")
        writer.folder(os.path.dirname(path))
        if order := keys["content"]:
            # With nothing beneath, so that it replaces what the image has there.
            copy(LayerWriter(writer.upper, []), order | {"destination": path})
        elif os.path.isdir(cache := f"{layer}/cache-{number}/content"):
            os.rename(cache, real)
        else:
            os.mkdir(real)
            describe(real, new_folder((keys["uid"], keys["gid"]), keys["mode"]))
        if os.path.isdir(real):
            os.setxattr(real, OPAQUE, b"y")
        paths.append(path)
    return paths


def clean(layer: str, lower: list[str], made: dict[str, Any], mounts: list[str]) -> None:
    """`made` has what the layer held before any command ran: see `LayerStore.note_made`."""
    upper, below = f"{layer}/files", Tree(lower)
    for number, path in reversed(list(enumerate(mounts))):
        if real := _inside(upper, path):
            os.makedirs(place := f"{layer}/cache-{number}", exist_ok=True)
            is_folder = stat.S_ISDIR(os.lstat(real).st_mode)
            os.rename(real, f"{place}/{'content' if is_folder else 'other'}")
    for path in sorted(made, reverse=True):
        if not (real := _inside(upper, path)):
            continue
        status = os.lstat(real)
        if not stat.S_ISDIR(status.st_mode):
            is_untouched = made[path] == [status.st_ino, status.st_size, status.st_mtime_ns]
            if is_untouched or path in _NEVER_KEPT:
                os.unlink(real)
        elif not os.listdir(real) and _adds_nothing(real, below.resolve(path)[1]):
            os.rmdir(real)


def _inside(upper: str, path: str) -> str | None:
    """The entry's place, unless it is gone, or a command has put a symlink above it."""
    above = os.path.dirname(real := upper + path)
    return real if os.path.realpath(above) == above and os.path.lexists(real) else None


def _adds_nothing(folder: str, below: Node | None) -> bool:
    if below is None:
        return True
    new, old = os.lstat(folder), below.status
    is_same = (new.st_mode, new.st_uid, new.st_gid) == (old.st_mode, old.st_uid, old.st_gid)
    return is_same and not is_opaque(folder)
