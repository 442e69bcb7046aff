"""Finds and reads the compose file or Dockerfile that an Inspect task would give to Docker."""

import inspect
import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from inspect_ai._eval.task.util import task_run_dir
from inspect_ai.log._samples import sample_active
from inspect_ai.util import ComposeConfig, SandboxEnvironmentSpec, is_compose_yaml, is_dockerfile

from fumehood import NotFound, Policy, PolicyError, aio, compose
from fumehood.hostenv import build_config
from fumehood.integrations import projects

# In the order in which Inspect's Docker provider tries them.
_FILES = ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml", "Dockerfile"]
_GENERIC = str(Path(__file__).with_name("inspect-compose.yaml"))
_METADATA = "SAMPLE_METADATA_"


def config_files() -> list[str]:
    """The files that Inspect is to try when `--sandbox fumehood` replaces a task's own sandbox.

    Inspect would prefer any file beside the task to the one that the task names, and would go on
    with a mere warning if it does not recognize that one's name.
    """
    task: Any = _callers_variables("resolve_task_sandbox").get("task")
    declared: SandboxEnvironmentSpec | None = task and task.sandbox
    if not declared or declared.type == "fumehood":
        return _FILES
    if declared.config is None:
        return _FILES + [_GENERIC] * (declared.type == "docker")
    if isinstance(declared.config, ComposeConfig):
        return []
    if not _is_readable(declared):
        raise _unusable("the task", declared)
    # As Inspect does, this takes the path from the task's folder, or else from the current one.
    places = [declared.config, os.path.abspath(declared.config)]
    folder = task_run_dir(task)
    if not any(os.path.isfile(os.path.join(folder, it)) for it in places):
        raise PolicyError(f"the task names {declared.config!r}, which is no file")
    return places


def check_sample() -> None:
    """Raises where Inspect is about to drop either a sample's image or the user's policy."""
    found = _callers_variables("resolve_sandbox")
    sample, chosen = found.get("sample"), found.get("sandbox")
    declared = sample and sample.sandbox
    if not chosen or not declared or declared.config is None or declared.type == "fumehood":
        return
    config = declared.config
    if not (isinstance(config, ComposeConfig) or is_compose_yaml(config) or is_dockerfile(config)):
        raise _unusable("a sample", declared)
    if chosen.config is not None and not is_project(chosen.config):
        raise PolicyError(
            "a sample names its own image, which would replace the policy; use `--sandbox "
            "fumehood`, and name the policy in FUMEHOOD_TASK_POLICY"
        )


def samples_default() -> str | None:
    """Docker's default image, if the running sample asks for Docker and names nothing more."""
    declared = (active := sample_active()) and active.sample.sandbox
    return _GENERIC if declared and declared.type == "docker" else None


def is_project(config: object) -> bool:
    if isinstance(config, str):
        return not config.endswith(".toml") and (
            config.endswith((".yaml", ".yml")) or is_dockerfile(config)
        )
    return isinstance(config, ComposeConfig)


def needs_metadata(config: str | ComposeConfig) -> bool:
    return (
        isinstance(config, str)
        and os.path.isfile(config)
        and _METADATA.encode() in Path(config).read_bytes()
    )


def load(task: str, config: str | ComposeConfig, metadata: Mapping[str, Any]) -> compose.Model:
    name, policy = projects.unique_name(f"inspect-{task}"), projects.task_policy()
    if isinstance(config, ComposeConfig):
        model = _load_object(config, name, policy)
    elif is_dockerfile(config) and not config.endswith((".yaml", ".yml")):
        folder, file = os.path.split(os.path.abspath(config))
        service = {
            "build": {"context": folder, "dockerfile": file},
            "command": "tail -f /dev/null",
            "network_mode": "none",
        }
        keys = {"services": {"default": service}}
        model = compose.load(keys, name=name, directory=folder, policy=policy)
    else:
        variables = {
            _METADATA + key.replace(" ", "_").upper(): str(it) for key, it in metadata.items()
        }
        root = _task_folder(Path(config))
        model = compose.load(config, name=name, root=root, variables=variables, policy=policy)
    _check_mounts(model)
    return model


def default_service(model: compose.Model) -> str:
    marked = [name for name, it in model.services.items() if _is_set(it.extensions, "x-default")]
    if not marked and "default" not in model.services:
        raise PolicyError('no service is the default; call one "default", or add `x-default: true`')
    return marked[-1] if marked else "default"


async def check_local_images(hood: aio.Hood, model: compose.Model) -> None:
    """A registry's image of the same name would be a stranger's."""
    built = {it.image for it in model.services.values() if it.context}
    for service in model.services.values():
        if not _is_set(service.extensions, "x-local") or service.image in built:
            continue
        name = str(service.image)
        if build_config.load().base(name) != f"docker://{name}":
            continue
        stored = {_short(it) for image in await hood.images() for it in image.references}
        if _short(name) not in stored:
            raise NotFound(
                f"service {service.name!r} has `x-local`, but no image {name!r} is stored; "
                "make it with `fumehood image build -t`"
            )


def _task_folder(file: Path) -> Path:
    """The Python package that holds the file, whose tasks share files, or else its own folder."""
    folders = Path(os.path.abspath(file)).parents
    packages = (it for it in folders if (it / "__init__.py").is_file())
    root = next(packages, folders[0])
    while root != root.parent and (root.parent / "__init__.py").is_file():
        root = root.parent
    return root


def _short(name: str) -> str:
    for prefix in ("docker://", "docker.io/", "library/"):
        name = name.removeprefix(prefix)
    return name.removesuffix(":latest")


def _load_object(config: ComposeConfig, name: str, policy: Policy) -> compose.Model:
    """Through a file, as for Docker, so that `$` means the same."""
    keys, own = config.model_dump(mode="json", by_alias=True, exclude_none=True), policy.to_dict()
    # Inspect has made them absolute. The task's own code named them, and it runs as the user.
    builds = (it["build"] for it in keys["services"].values() if "build" in it)
    contexts = [it if isinstance(it, str) else it.get("context", ".") for it in builds]
    own.setdefault("files", {}).setdefault("read", []).extend(map(os.path.abspath, contexts))
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".yaml") as file:
        json.dump(keys, file, ensure_ascii=False)
        file.flush()
        granted = Policy.from_dict(own).protecting(policy)
        return compose.load(file.name, name=name, directory=".", policy=granted)


def _check_mounts(model: compose.Model) -> None:
    """As Inspect's Docker provider does, since one sample could change what the next one gets."""
    key = "unsafe_allow_writable_host_mounts"
    settings = model.extensions.get("x-inspect_docker_sandbox")
    if isinstance(settings, dict) and _is_set(settings, key):
        return
    for service in model.services.values():
        for path in (it for it, can_write in service.host_paths.items() if can_write):
            raise PolicyError(
                f"service {service.name!r} could write to {path!r}; mount it read-only, "
                f"or set x-inspect_docker_sandbox.{key}"
            )


def _is_set(keys: Mapping[str, Any], name: str) -> bool:
    return str(keys.get(name)).lower() == "true"


def _is_readable(declared: SandboxEnvironmentSpec) -> bool:
    config = declared.config
    is_dockers = declared.type == "docker" and is_project(config)
    return is_dockers or is_compose_yaml(config) or is_dockerfile(config)


def _unusable(owner: str, declared: SandboxEnvironmentSpec) -> PolicyError:
    return PolicyError(
        f"{owner} has a configuration for the sandbox {declared.type!r} that Inspect does not pass "
        "on, so it would run without its image; use a Dockerfile, or a file named *compose.yaml"
    )


def _callers_variables(function: str) -> dict[str, Any]:
    """Inspect does not show a provider the sandbox that it replaces, so this reads its frame."""
    frame = inspect.currentframe()
    for _ in range(6):
        if frame and (frame := frame.f_back) and frame.f_code.co_name == function:
            return dict(frame.f_locals)
    return {}
