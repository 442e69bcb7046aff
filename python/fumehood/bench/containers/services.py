"""Builds a task's services once, and brings up a private copy of them for each trial."""

import os
import re
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from secrets import token_hex
from typing import Any

from fumehood import Error, Hood, InvalidRequest, Policy, compose
from fumehood._base.quoting import escape
from fumehood.bench.containers import folders
from fumehood.bench.containers.task import IDLE_TIMEOUT, Images, Options, Progress, Room

# Below the task's folder, where compose files are told that the harness keeps its logs. Like every
# mount of that folder, it is made in the trial's own copy.
LOGS = ".fumehood-logs"
# A task that is a repository has its tests and its solution there too.
_HISTORY = ".git"


def check_mounts(model: compose.Model, folder: Path, hidden: Sequence[str], main: str) -> None:
    for service in model.services.values():
        for path, can_write in service.host_paths.items():
            key, source = f"services.{service.name}.volumes", Path(path)
            if can_write and not source.is_relative_to(folder):
                raise InvalidRequest(f"{key}: trials must share nothing; make it read-only")
            if service.name == main and any(source.is_relative_to(folder / it) for it in hidden):
                raise InvalidRequest(f"{key}: it would show {escape(source.name)} to the agent")


def room(model: compose.Model, options: Options) -> Room:
    memory = sum(it.limits.get("memory", 0) for it in model.services.values())
    return Room(len(model.services), int(memory) if options.has_resource_limits else 0)


def build(
    hood: Hood,
    model: compose.Model,
    folder: Path,
    hidden: Sequence[str],
    options: Options,
    progress: Progress,
    seconds: float | None = None,
) -> Images:
    """`hidden` has the names of the tests and the solution, which `COPY . .` must not take."""
    deadline = time.monotonic() + (seconds or float("inf"))

    def watch(line: str) -> None:
        if time.monotonic() > deadline:
            raise Error(f"the build took more than the task's {seconds:g} s")
        progress(line)

    # A Dockerfile's commands see none of the host's files.
    keys: dict[str, Any] = options.policy.to_dict() | dict.fromkeys(("workspace", "files", "gpu"))
    if seconds:
        # For a step that prints nothing.
        limits = keys.setdefault("limits", {})
        limits["timeout"] = min(seconds, limits.get("timeout", seconds))
    policy = Policy.from_dict(keys).protecting(options.policy)
    with tempfile.TemporaryDirectory(prefix="fumehood-") as scratch:
        if own := [it for it in model.services.values() if it.context == str(folder)]:
            text = "\n".join(
                folders.read_text(folder, it.dockerfile) for it in own if it.dockerfile
            )
            left_out = (it for it in (*hidden, _HISTORY) if not _is_copied_by_name(it, text))
            folders.copy(folder, context := Path(scratch, "task"), [folder / it for it in left_out])
            model = model.changed(paths={str(folder): str(context)})
        built = compose.build(hood, model, policy=policy, progress=watch)
    return {name: image.id for name, image in built.items() if image.id}


@contextmanager
def up(
    hood: Hood,
    model: compose.Model,
    folder: Path,
    hidden: Sequence[str],
    images: Images,
    labels: Mapping[str, str],
    options: Options,
) -> Iterator[compose.Project]:
    with tempfile.TemporaryDirectory(prefix="fumehood-", ignore_cleanup_errors=True) as scratch:
        own = Path(os.path.realpath(scratch), "task")
        copies = {
            path: str(_copy_source(Path(path), folder, own, hidden))
            for service in model.services.values()
            for path in service.host_paths
            if Path(path).is_relative_to(folder)
        }
        model = model.changed(
            name=f"trial-{token_hex(8)}",
            images=images,
            paths=copies,
            has_limits=options.has_resource_limits,
        )
        project = compose.up(hood, model, publish=False, labels=labels, idle_timeout=IDLE_TIMEOUT)
        try:
            project.settle()
            yield project
        finally:
            project.down(volumes=True, timeout=0)


def _copy_source(source: Path, folder: Path, own: Path, hidden: Sequence[str]) -> Path:
    target = own / source.relative_to(folder)
    if source.is_relative_to(folder / LOGS):
        target.mkdir(parents=True, exist_ok=True)
        target.chmod(0o777)
    elif source.exists():
        folders.copy(source, target, [folder / it for it in (*hidden, _HISTORY)])
    return target


def _is_copied_by_name(name: str, dockerfile: str) -> bool:
    """Some tasks keep data for their images among their tests."""
    text = dockerfile.replace("\\\n", " ")
    source = rf"""[\s"](\./|/)?{re.escape(name)}(/\S*)?"?,?[ \t]+\S"""
    return bool(re.search(rf"(?im)^\s*(COPY|ADD)\b.*{source}", text))
