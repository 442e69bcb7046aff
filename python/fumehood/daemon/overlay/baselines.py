"""What a commit must know of the host's workspace as it was when an overlay started from it."""

from __future__ import annotations

import logging
import os
import secrets
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import islice

from fumehood._base.file_tree import MAX_INDEX, FileTree, Path, saved_name

# The search for repositories is bounded, so that a large workspace opens as fast as a small one.
_MAX_FOLDERS, _MAX_ENTRIES, _MAX_REPOSITORIES = 50, 1000, 200


class Baseline:
    """Forks and marks share it.

    Git never changes an index in place, so an open descriptor holds its content. The copy can then
    wait until it is needed, and most short-lived overlays never make it.
    """

    def __init__(self, since: int, root: int | None = None, name: str | None = None) -> None:
        # What the host changes after this time, in nanoseconds, conflicts with a commit.
        self.since = since
        # The inode of the workspace's folder.
        self.root = root
        # Of the folder, beside the layers, that holds the copies of git's indexes.
        self.name = name
        self._unsaved: dict[Path, tuple[int, os.stat_result]] = {}
        self._lock = threading.Lock()

    @classmethod
    def of(cls, workspace: str) -> Baseline:
        """Of the workspace now. What cannot be read is left out, which makes a commit stricter."""
        baseline = cls(0)
        with suppress(OSError), closing(FileTree(workspace)) as tree:
            baseline.root = os.fstat(tree.root).st_ino
            for path in _indexes(tree):
                with suppress(OSError), tree.open(path) as file:
                    if (status := os.fstat(file)).st_size <= MAX_INDEX:
                        baseline._unsaved[path] = os.dup(file), status
        baseline.name = secrets.token_hex(8) if baseline._unsaved else None
        baseline.since = time.time_ns()
        return baseline

    def save(self, folder: str) -> None:
        with self._lock:
            while self._unsaved:
                path, (file, status) = self._unsaved.popitem()
                try:
                    _copy(file, status, folder, saved_name(path))
                except OSError as error:
                    logging.warning("cannot save a git index in %s: %s", folder, error)
                finally:
                    os.close(file)

    def close(self) -> None:
        """After this, nothing more is saved."""
        with self._lock:
            while self._unsaved:
                os.close(self._unsaved.popitem()[1][0])


def _copy(file: int, status: os.stat_result, folder: str, name: str) -> None:
    os.makedirs(folder, 0o700, exist_ok=True)
    with open(f"{folder}/draft", "wb") as copy:
        done = 0
        while sent := os.sendfile(copy.fileno(), file, done, status.st_size - done):
            done += sent
    if os.fstat(file).st_mtime_ns == status.st_mtime_ns:
        os.rename(f"{folder}/draft", f"{folder}/{name}")


def _indexes(tree: FileTree) -> Iterator[Path]:
    """Those of the workspace's own repository, of the nearest ones below, and of submodules."""
    repositories = deque((*path, ".git") for path in _search(tree, (), ".git", _MAX_FOLDERS))
    for _ in range(_MAX_REPOSITORIES):
        if not repositories:
            return
        yield (*(repository := repositories.popleft()), "index")
        repositories += _search(tree, (*repository, "modules"), "HEAD", _MAX_REPOSITORIES)


def _search(tree: FileTree, top: Path, sign: str, most: int) -> Iterator[Path]:
    """Those that hold the name `sign`, among the `most` nearest folders outside git's own."""
    folders, entries_left = [top], _MAX_ENTRIES
    for path in islice(folders, most):
        with suppress(OSError), tree.folder(path) as folder:
            if is_found := os.access(sign, os.F_OK, dir_fd=folder, follow_symlinks=False):
                yield path
            if len(folders) >= most or (is_found and sign == "HEAD"):
                continue
            with os.scandir(folder) as listing:
                for entry in islice(listing, entries_left):
                    entries_left -= 1
                    if entry.name != ".git" and entry.is_dir(follow_symlinks=False):
                        folders.append((*path, entry.name))
