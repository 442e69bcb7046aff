"""Builds a task's services once, and brings up a private copy of them for each trial."""

import os
import re
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from secrets import token_hex

from fumehood import Error, Hood, InvalidRequest, Policy, compose
from fumehood._base.quoting import escape
from fumehood.bench.containers import folders
from fumehood.bench.containers.task import IDLE_TIMEOUT, Images, Options, Progress, Room
from fumehood.compose.policies import build_policy

# Below the task's folder, where compose files are told that the harness keeps its logs. Like every
# mount of that folder, it is made in the trial's own copy.
LOGS = ".fumehood-logs"
# A task that is a repository has its tests and its solution there too.
_HISTORY = ".git"


def check_mounts(model: compose.Model, folder: Path, hidden: Sequence[str], main: str) -> None:
    for service in model.services.values():
        for bind in service._settings.binds:
            key, source = f"services.{service.name}.volumes", Path(bind.source)
            if bind.write and not source.is_relative_to(folder):
                raise InvalidRequest(f"{key}: trials must share nothing; make it read-only")
            if service.name == main and any(source.is_relative_to(folder / it) for it in hidden):
                raise InvalidRequest(f"{key}: it would show {escape(source.name)} to the agent")


def room(model: compose.Model, options: Options) -> Room:
    memory = sum(it._settings.limits.get("memory", 0) for it in model.services.values())
    return Room(len(model.services), int(memory) if options.has_resource_limits else 0)


def build(
    hood: Hood,
    model: compose.Model,
    folder: Path,
    hidden: Sequence[str],
    progress: Progress,
    seconds: float | None = None,
) -> Images:
    """`hidden` has the names of the tests and the solution, which `COPY . .` must not take."""
    deadline, policy = time.monotonic() + (seconds or float("inf")), None

    def watch(line: str) -> None:
        if time.monotonic() > deadline:
            raise Error(f"the build took more than the task's {seconds:g} s")
        progress(line)

    if seconds:
        # For a step that prints nothing.
        keys = build_policy(model).to_dict()
        limits = keys.setdefault("limits", {})
        limits["timeout"] = min(seconds, limits.get("timeout", seconds))
        limits.pop("disk", None)
        policy = Policy.from_dict(keys).protecting(model._policy)
    with tempfile.TemporaryDirectory(prefix="fumehood-") as scratch:
        for number, service in enumerate(model.services.values()):
            if (how := service._settings.build) and Path(how.context) == folder:
                text = how.dockerfile_text or folders.read_text(folder, str(how.dockerfile))
                left_out = [
                    folder / it for it in (*hidden, _HISTORY) if not _is_copied_by_name(it, text)
                ]
                folders.copy(folder, context := Path(scratch, str(number)), left_out)
                service._settings.build = replace(how, context=str(context))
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
    """It changes `model`, so load one for each trial."""
    with tempfile.TemporaryDirectory(prefix="fumehood-", ignore_cleanup_errors=True) as scratch:
        own, services = Path(os.path.realpath(scratch), "task"), dict(model.services)
        for name, service in model.services.items():
            settings = service._settings
            for number, bind in enumerate(settings.binds):
                if Path(bind.source).is_relative_to(folder):
                    source = _copy_source(Path(bind.source), folder, own, hidden)
                    settings.binds[number] = replace(bind, source=str(source))
            if not options.has_resource_limits:
                settings.limits = {}
            if name in images:
                settings.build, settings.is_image_trusted = None, True
                services[name] = replace(service, image=images[name])
        model = replace(model, name=f"trial-{token_hex(8)}", services=services)
        project = compose.up(hood, model, publish=False, labels=labels, idle_timeout=IDLE_TIMEOUT)
        try:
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
