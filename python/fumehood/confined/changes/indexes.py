"""Tells a change to what git has staged from a mere `git status`, which also rewrites the index."""

import os
import stat

from fumehood._base.file_tree import (
    MAX_INDEX,
    FileTree,
    Path,
    is_index,
    kind,
    saved_name,
    unless_gone,
)
from fumehood.confined.changes.index_format import staged
from fumehood.confined.changes.scan import Scan


def reconcile(scan: Scan, since: int, saved: FileTree | None) -> set[Path]:
    """Picks the side that has staged something, for each index that both sides have written.

    Where that is the host, the change is taken out of the scan. Where it is the sandbox, the path
    is returned. Where both have, it is left to be a conflict.
    """
    hosts, sandboxes = set[Path](), set[Path]()
    for path, old, new, layer in scan.changes:
        if not (is_index(path) and old and new and old.st_ctime_ns > since):
            continue
        outside, inside = _staged(scan.workspace, path), _staged(layer, path)
        if outside and inside:
            before = _staged(saved, (saved_name(path),))
            if inside in (outside, before):
                hosts.add(path)
            elif outside == before:
                sandboxes.add(path)
    scan.changes = [change for change in scan.changes if change.path not in hosts]
    return sandboxes


def _staged(tree: FileTree | None, path: Path) -> bytes | None:
    if tree and kind(tree.status(path)) == stat.S_IFREG:
        with unless_gone(path), tree.open(path) as file, open(file, "rb", closefd=False) as stream:
            size = os.fstat(file).st_size
            return staged(stream.read(size)) if size <= MAX_INDEX else None
    return None
