"""Finds the tasks at a path, in whichever format each has."""

import os
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from fumehood import InvalidRequest, PolicyError
from fumehood._base import toml
from fumehood._base.quoting import escape
from fumehood.bench import tasks
from fumehood.bench.containers import folders, harbor, instances, rows, terminal_bench
from fumehood.bench.containers.task import ContainerTask, Options

AnyTask = tasks.Task | ContainerTask
_SHOWN = 20


def load(
    path: Path, options: Options | None = None, patterns: Sequence[str] = ()
) -> tuple[list[AnyTask], list[str]]:
    """Returns the tasks whose names match, and a line for each that is refused."""
    options = options or Options()
    found: list[AnyTask] = []
    refused: list[str] = []
    for name, source in _sources(path).items():
        if patterns and not any(fnmatchcase(name, it) for it in patterns):
            continue
        if isinstance(source, Path) and _is_own(source):
            if options != Options():
                raise InvalidRequest(
                    f"{escape(name)} has its own policy; drop --policy and --no-resource-limits"
                )
            found.append(tasks.load(source))
            continue
        try:
            if isinstance(source, Path):
                found.append(_load(name, source.resolve(), options))
            else:
                found.append(instances.load(source, path.parent, options))
        except (InvalidRequest, PolicyError, OSError) as error:
            refused.append(escape(f"{name}: {error}"))
    if not (found or refused):
        raise InvalidRequest(f"no task in {path} matches --task; check the names")
    return found, refused


def require_none(refused: Sequence[str], cure: str) -> None:
    if len(refused) == 1:
        raise InvalidRequest(f"{refused[0]}{cure}")
    if refused:
        more = [f"and {len(refused) - _SHOWN} more"] * (len(refused) > _SHOWN)
        listed = ". ".join([*refused[:_SHOWN], *more])
        raise InvalidRequest(f"{len(refused)} tasks are refused{cure}. {listed}")


def _sources(path: Path) -> dict[str, Path | dict[str, Any]]:
    """Each task's folder or row, by its name."""
    if path.suffix not in rows.SUFFIXES or path.is_dir():
        return {Path(os.path.abspath(it)).name: it for it in _folders(path)}
    found: dict[str, Path | dict[str, Any]] = {}
    for row in rows.read(path):
        if found.setdefault(name := str(row["instance_id"]), row) is not row:
            raise InvalidRequest(f"{path} holds {escape(name)} twice")
    return found


def _folders(path: Path) -> list[Path]:
    def is_task(folder: Path) -> bool:
        return (folder / "task.toml").exists() or (folder / "task.yaml").exists()

    if not (found := [path] if is_task(path) else sorted(filter(is_task, path.glob("*")))):
        raise InvalidRequest(
            f"no task.toml or task.yaml is in {path} or a folder in it; check the path"
        )
    return found


def _is_own(folder: Path) -> bool:
    """Harbor's file has the same name. It has no prompt, and has these beside it."""
    if not (folder / "task.toml").exists():
        return False
    if not any((folder / it).exists() for it in ("instruction.md", "environment", "steps")):
        return True
    try:
        return "prompt" in toml.read(folder / "task.toml")
    except ValueError:
        return False


def _load(name: str, folder: Path, options: Options) -> ContainerTask:
    if not (folder / "task.toml").exists():
        return terminal_bench.load(name, folder, options)
    try:
        keys = toml.read(folders.inside(folder, "task.toml"))
    except ValueError as error:
        raise InvalidRequest(str(error)) from None
    return harbor.load(name, folder, keys, options)
