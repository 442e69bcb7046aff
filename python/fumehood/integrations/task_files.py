"""Keeps a task from using its own folder to reach the host's files, or its other trials.

A harness reads that folder with the user's rights, before and after the task's services have run.
"""

import os
import shutil
from collections.abc import Collection
from pathlib import Path

from fumehood import PolicyError, compose
from fumehood._base.quoting import escape


def check_symlinks(folder: Path, names: Collection[str]) -> None:
    """For the entries that the harness follows."""
    for name in names:
        if not Path(os.path.realpath(folder / name)).is_relative_to(folder):
            raise PolicyError(f"{name} leads outside the task's folder; put a copy there")


def with_own_copies(
    model: compose.Model, folder: Path, scratch: Path, shared: Collection[str]
) -> compose.Model:
    """Mounts copies of what the services can write in `folder`, but for the `shared` paths."""
    mounts = [it for service in model.services.values() for it in service.host_paths.items()]
    mounts = [(path, can_write) for path, can_write in mounts if path not in shared]
    written = {Path(it) for it, can_write in mounts if can_write}
    written = {it for it in written if it.is_relative_to(folder)}
    # Every mount that overlaps one of those must show the changes.
    paths = {
        path
        for path in (Path(it) for it, _ in mounts)
        if path.is_relative_to(folder)
        and any(path.is_relative_to(it) or it.is_relative_to(path) for it in written)
    }
    copies = {it: scratch / "task" / it.relative_to(folder) for it in paths}
    for source, target in copies.items():
        if paths.isdisjoint(source.parents):
            _copy(source, target)
    return model.changed(paths={str(source): str(it) for source, it in copies.items()})


def _copy(source: Path, target: Path) -> None:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        if source.is_dir():
            shutil.copytree(source, target, symlinks=True, copy_function=_copy_file)
        else:
            _copy_file(str(source), str(target))
    except OSError as error:
        raise PolicyError(escape(f"cannot copy {source} for the trial: {error}")) from None


def _copy_file(source: str, target: str) -> None:
    """Leaves out pipes, sockets and devices."""
    if os.path.isfile(source):
        shutil.copy2(source, target, follow_symlinks=False)
