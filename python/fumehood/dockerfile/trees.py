"""Reads a stack of overlayfs layers, or one plain folder, as if it were `/`.

No name or symlink leads out of it, as long as nobody changes it meanwhile.
"""

import errno
import os
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from io import BufferedReader
from typing import NamedTuple

from fumehood._base.symlinks import MAX_LINKS

OPAQUE = "user.overlay.opaque"


class Node(NamedTuple):
    # Without symlinks. It is empty for the top, and otherwise begins with a slash.
    path: str
    # Where it is in the newest layer that has it.
    real: str
    status: os.stat_result
    # For a folder: the layers' folders that are merged in it.
    folders: tuple[str, ...] = ()

    def open(self) -> BufferedReader:
        descriptor = os.open(self.real, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise OSError(errno.EINVAL, "it is not a regular file", self.path)
        return open(descriptor, "rb")


class Tree:
    def __init__(self, layers: Sequence[str]) -> None:
        """The newest layer comes first."""
        self.top = Node("", layers[0], os.stat(layers[0]), tuple(layers))

    def child(self, parent: Node, name: str) -> Node | None:
        path, merged = f"{parent.path}/{name}", list[tuple[str, os.stat_result]]()
        for folder in parent.folders:
            try:
                status = os.lstat(real := f"{folder}/{name}")
            except FileNotFoundError:
                continue
            if not stat.S_ISDIR(status.st_mode):
                if merged or is_whiteout(status):
                    break
                return Node(path, real, status)
            merged.append((real, status))
            if len(parent.folders) > 1 and is_opaque(real):
                break
        return Node(path, *merged[0], tuple(real for real, _ in merged)) if merged else None

    def children(self, parent: Node) -> Iterator[Node]:
        names = {name for folder in parent.folders for name in os.listdir(folder)}
        return filter(None, (self.child(parent, name) for name in sorted(names)))

    def walk(self, top: Node) -> Iterator[Node]:
        """Yields it and all below it, each folder before its content."""
        pending = [top]
        while pending:
            yield (node := pending.pop())
            pending += reversed(list(self.children(node)))

    def resolve(self, path: str) -> tuple[str, Node | None]:
        """Follows every symlink. Gives the path that results, and what is there."""
        pending, links = path.split("/")[::-1], 0
        trail: list[tuple[str, Node | None]] = [("", self.top)]
        while pending:
            name, (above, parent) = pending.pop(), trail[-1]
            if name == "..":
                del trail[max(len(trail) - 1, 1) :]
            elif name not in ("", "."):
                node = parent and self.child(parent, name)
                if not (node and stat.S_ISLNK(node.status.st_mode)):
                    trail.append((f"{above}/{name}", node))
                    continue
                if (links := links + 1) > MAX_LINKS:
                    raise OSError(errno.ELOOP, "too many levels of symlinks", path)
                if (target := os.readlink(node.real)).startswith("/"):
                    del trail[1:]
                pending += reversed(target.split("/"))
        return trail[-1]

    def find(self, pattern: str) -> list[tuple[str, Node]]:
        """What a source of COPY names, each with its name. Only wildcards may match nothing."""
        if (plain := self.resolve(pattern)[1]) is not None:
            return [(os.path.basename(pattern), plain)]
        if not re.search(r"[*?\[]", pattern):
            raise FileNotFoundError(errno.ENOENT, "it is missing, or ignored", pattern)
        found = [("", self.top)]
        for part in filter(None, os.path.normpath(f"/{pattern}").split("/")):
            paths = (it.path for _, folder in found for it in self.children(folder))
            named = ((os.path.basename(path), path) for path in paths)
            matched = ((name, self.resolve(path)[1]) for name, path in named if matches(name, part))
            # Symlinks can lead to one folder in ever more ways.
            found = list({(name, it.path): (name, it) for name, it in matched if it}.values())
        return found


def matches(name: str, pattern: str) -> bool:
    """As Go's `filepath.Match` does for one name."""
    if "\\" in pattern or "[^" in pattern:
        pattern = re.sub(r"\\(.)", r"[\1]", pattern.replace("[^", "[!")).replace("[!]", "!")
    return fnmatchcase(name, pattern)


def is_whiteout(status: os.stat_result) -> bool:
    return stat.S_ISCHR(status.st_mode) and not status.st_rdev


def is_opaque(folder: str) -> bool:
    with suppress(OSError):
        return os.getxattr(folder, OPAQUE, follow_symlinks=False) == b"y"
    return False
