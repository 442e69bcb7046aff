"""A build context: a folder, less what its `.dockerignore` names."""

import hashlib
import os
import re
import stat
from collections.abc import Iterator, Sequence

from fumehood.dockerfile.trees import Node, Tree, matches


class Context(Tree):
    def __init__(self, folder: str, ignore: str) -> None:
        """`ignore` is the text of a `.dockerignore`."""
        super().__init__([folder])
        lines = (line.strip() for line in ignore.split("\n") if not line.startswith("#"))
        self._rules = [(it[0] == "!", _parts(it.removeprefix("!").strip())) for it in lines if it]
        self._has_exceptions: dict[str, bool] = {}

    def child(self, parent: Node, name: str) -> Node | None:
        node = super().child(parent, name)
        if not (node and self._rules):
            return node
        names = node.path.split("/")[1:]
        is_ignored = may_hold_exception = False
        for is_exception, parts in self._rules:
            is_matched, may_match_below = _match(parts, names)
            if is_matched:
                is_ignored, may_hold_exception = not is_exception, False
            may_hold_exception |= is_exception and may_match_below
        if is_ignored and may_hold_exception and node.path not in self._has_exceptions:
            self._has_exceptions[node.path] = any(self.children(node))
        return None if is_ignored and not self._has_exceptions.get(node.path) else node

    def stamp(self, patterns: Sequence[str]) -> str:
        """Changes when any of these sources is touched. It reads no file."""
        total = hashlib.sha256()
        for name, node in self._selected(patterns):
            facts = node.status
            version = () if node.folders else (facts.st_ino, facts.st_size, facts.st_ctime_ns)
            total.update(ascii((name, facts.st_mode, version)).encode())
        return total.hexdigest()

    def digest(self, patterns: Sequence[str]) -> str:
        """Covers the names, modes and content of these sources, but not their times or owners."""
        total = hashlib.sha256()
        for name, node in self._selected(patterns):
            content = ""
            if stat.S_ISLNK(mode := node.status.st_mode):
                content = os.readlink(node.real)
            elif stat.S_ISREG(mode):
                with node.open() as file:
                    content = hashlib.file_digest(file, "sha256").hexdigest()
            total.update(ascii((name, mode, content)).encode())
        return total.hexdigest()

    def _selected(self, patterns: Sequence[str]) -> Iterator[tuple[tuple[str, str], Node]]:
        for pattern in patterns:
            for name, top in self.find(pattern):
                yield from (((name, it.path[len(top.path) :]), it) for it in self.walk(top))


def _parts(pattern: str) -> list[str]:
    # "**.log" crosses folders too, and "logs/**" leaves the folder itself.
    pattern = re.sub(r"(^|/)\*\*(?=[^/])", r"\1**/*", os.path.normpath(pattern).lstrip("/"))
    parts = pattern.split("/")
    return [*parts, "*"] if parts[-1] == "**" else parts


def _match(parts: list[str], names: list[str]) -> tuple[bool, bool]:
    """Whether a pattern matches a path or a folder above it, and else whether it may below."""
    reached = {0}
    for name in names:
        for index in sorted(reached):
            while parts[index] == "**":
                reached.add(index := index + 1)
        reached = {
            it if parts[it] == "**" else it + 1 for it in reached if matches(name, parts[it])
        }
        if len(parts) in reached:
            return True, False
    return False, bool(reached)
