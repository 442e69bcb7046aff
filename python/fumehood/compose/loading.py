"""From compose files, a Dockerfile or an image to a `Model`."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from typing import Any, Literal

from fumehood._base.quoting import escape, quote
from fumehood.compose import values, yaml_file
from fumehood.compose.bounds import Bounds
from fumehood.compose.documents import RESOURCES, Documents, at, from_mapping, with_env_files
from fumehood.compose.model import ComposeError, Model, Service, refusal
from fumehood.compose.policies import inherited_policy
from fumehood.compose.services import Surroundings, host_names, read_service
from fumehood.compose.variables import Variables
from fumehood.compose.yaml_file import Document
from fumehood.errors import InvalidRequest
from fumehood.hostenv.policy import Policy

PathOrStr = str | os.PathLike[str]
Source = PathOrStr | Mapping[str, Any]

# In Compose's order of preference.
_FILE_NAMES = ("compose.yaml", "compose.yml", "docker-compose.yml", "docker-compose.yaml")
_DOCKERFILE = re.compile(r"(?i)(.*\.)?(docker|container)file(\.(?!(ya?ml|json)$)[^.]*)*")
_LONE_SERVICE = "default"
_MAX_SERVICES = 64


def load(
    *sources: Source,
    image: str | None = None,
    name: str | None = None,
    directory: PathOrStr | None = None,
    root: PathOrStr | None = None,
    variables: Mapping[str, str] | None = None,
    env_files: Sequence[PathOrStr] = (),
    profiles: Sequence[str] = (),
    policy: Policy | None = None,
    network: Literal["default", "none"] = "default",
) -> Model:
    """Read compose files, and check that they ask for no more than they may have.

    Args:
        *sources: Each is merged over those before it. It is a compose file; a Dockerfile, which
            makes a service called `default`; a folder that holds either; or a mapping with the
            keys of a compose file, in which `$` is plain text. The default is the current folder.
        image: Makes a service called `default` that runs this image, named as in a policy.
        name: The project's name. The default is the file's `name`, or else the folder's.
        directory: Where relative paths start. The default is the folder of the first file.
        root: The task's folder, outside which a path needs a grant. The default is `directory`.
        variables: The values for `${NAME}`. The files get none of the caller's own environment
            but what the policy's `env.pass` names.
        env_files: Files with more variables, in place of the `.env` in `directory`.
        profiles: The profiles whose services are active.
        policy: What the project may have. Without network rules or presets, the services
            that are not on internal networks alone can reach the public internet.
        network: `"none"` keeps every service from the outside, whatever the policy says.

    Raises:
        ComposeError: A file is malformed, or has keys that are refused.
        PolicyError: The policy has a key that makes no sense for a project.

    Example:
        ```python
        override = {"services": {"web": {"mem_limit": "1g"}}}
        model = fumehood.compose.load("compose.yaml", override, variables={"TAG": "3.12"})
        ```
    """
    if network not in ("default", "none"):
        raise InvalidRequest('network must be "default" or "none"; a policy allows more')
    policy = policy or Policy()
    found = _files(sources or ([] if image else [directory or "."]))
    base = _directory(found, directory)
    bounds = Bounds(os.fspath(root or base), policy)
    # The service gets the secret's placeholder under the same name.
    given = dict.fromkeys(bounds.keys.get("secrets", ()), "") | {"PWD": base}
    own = bounds.keys.get("env", {})
    given |= {it: os.environ[it] for it in own.get("pass", ()) if it in os.environ}
    given |= own.get("set", {}) | dict(variables or {})
    known, documents = _read(found, bounds, given, env_files, base)
    name = _name(name, documents, known, base)
    known = known.with_defaults({"COMPOSE_PROJECT_NAME": name})
    if image:
        lone = {"image": "scratch", "stdin_open": True}
        documents.insert(0, from_mapping({"services": {_LONE_SERVICE: lone}}))
    whole = Documents(bounds, known, base).join(documents)
    services = _services(Surroundings(name, whole, bounds, known), profiles)
    if image and (service := services.get(_LONE_SERVICE)) and service.image == "scratch":
        service._settings.is_image_trusted = True
        services[_LONE_SERVICE] = replace(service, image=image)
    return Model(
        name=name,
        directory=base,
        services=services,
        extensions={key: it for key, it in whole.items() if key[:2] == "x-"},
        _policy=inherited_policy(policy, bounds),
        _is_offline=network == "none",
    )


def identify(
    sources: Sequence[PathOrStr], directory: PathOrStr | None, env_files: Sequence[PathOrStr]
) -> tuple[str, str]:
    """The project's name and directory, for which the rest of its files need not be valid."""
    found = _files(sources or [directory or "."])
    base = _directory(found, directory)
    known, documents = _read(found, Bounds(base, Policy()), {"PWD": base}, env_files, base)
    return _name(None, documents, known, base), base


def checked_name(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,99}", name):
        raise ComposeError(
            f"{quote(name)} is not a project's name; use up to 100 lower-case letters, digits, "
            '"-" and "_"'
        )
    return name


def _files(sources: Sequence[Source]) -> list[str | Mapping[str, Any]]:
    found: list[str | Mapping[str, Any]] = []
    for source in sources:
        if isinstance(source, Mapping):
            found.append(source)
        else:
            path = os.path.abspath(source)
            found += _files_in(path) if os.path.isdir(path) else [path]
    return found


def _files_in(folder: str) -> list[str]:
    def first(names: Sequence[str]) -> list[str]:
        return [path for it in names if os.path.lexists(path := f"{folder}/{it}")][:1]

    if main := first(_FILE_NAMES):
        return main + first([it.replace(".", ".override.") for it in _FILE_NAMES])
    if not (dockerfile := first(["Dockerfile"])):
        raise ComposeError(f"{escape(folder)} has no compose.yaml or Dockerfile; name one with -f")
    return dockerfile


def _directory(found: Sequence[object], given: PathOrStr | None) -> str:
    folders = (os.path.dirname(it) for it in found if isinstance(it, str))
    return os.path.realpath(given or next(folders, "."))


def _read(
    found: Sequence[str | Mapping[str, Any]],
    bounds: Bounds,
    given: Mapping[str, str],
    env_files: Sequence[PathOrStr],
    base: str,
) -> tuple[Variables, list[Document]]:
    try:
        documents, known = [_document(it, bounds) for it in found], Variables(given)
        has_yaml = any(isinstance(it, str) and not _is_dockerfile(it) for it in found)
        paths = [os.path.abspath(it) for it in env_files]
        return with_env_files(known, bounds, paths, base, True) if has_yaml else known, documents
    except ValueError as error:
        raise ComposeError(str(error)) from None


def _is_dockerfile(path: str) -> bool:
    return bool(_DOCKERFILE.fullmatch(os.path.basename(path)))


def _document(source: str | Mapping[str, Any], bounds: Bounds) -> Document:
    if not isinstance(source, str):
        return from_mapping(source)
    if not _is_dockerfile(source):
        return yaml_file.parse(bounds.read(source, is_callers=True), source)
    build = {"context": os.path.dirname(source), "dockerfile": source}
    # With its input open, a shell or an interpreter as the image's command keeps running.
    return from_mapping({"services": {_LONE_SERVICE: {"build": build, "stdin_open": True}}})


def _name(given: str | None, documents: list[Document], known: Variables, base: str) -> str:
    if given is not None:
        return checked_name(given)
    with at("name"):
        written = [values.text(it.keys["name"]) for it in documents if it.keys.get("name")]
        name = known.get("COMPOSE_PROJECT_NAME") or known.expand("".join(written[-1:]))
    name = re.sub(r"[^a-z0-9_-]", "", (name or os.path.basename(base)).lower())
    return name.lstrip("_-")[:100] or "default"


def _services(around: Surroundings, profiles: Sequence[str]) -> dict[str, Service]:
    whole = around.whole
    unknown = (it for it in whole if it not in (*RESOURCES, "name", "version") and it[:2] != "x-")
    faults = dict.fromkeys(unknown, "it is not supported at the top of a file")
    _read_resources(around, faults)
    if len(whole["services"]) > _MAX_SERVICES:
        raise refusal({"services": f"there are more than {_MAX_SERVICES}"})
    services = {}
    for name, keys in whole["services"].items():
        with at(f"services.{name}"):
            own = set(values.texts(keys.get("profiles")))
            if not own or own & set(profiles) or "*" in profiles:
                services[values.name(name)] = read_service(name, keys, around, faults)
    if not services:
        faults["services"] = "there are none, or none in the active profiles"
    for name, service in services.items():
        depends_on = service._settings.depends_on
        for other in depends_on.keys() - services.keys():
            if depends_on.pop(other).required:
                faults[f"services.{name}.depends_on"] = f"no service {quote(other)} is active"
    if faults:
        raise refusal(faults)
    for name in services:
        for link in values.texts(whole["services"][name].get("links")):
            other, _, alias = link.partition(":")
            for names in services[other]._settings.networks.values() if other in services else ():
                names += [it for it in host_names(alias) if it not in names]
    graph = {name: list(it._settings.depends_on) for name, it in services.items()}
    try:
        return {name: services[name] for name in TopologicalSorter(graph).static_order()}
    except CycleError as error:
        circle = error.args[1]
        cause = f"these depend on each other: {', '.join(circle[1:])}"
        raise refusal({f"services.{circle[0]}.depends_on": cause}) from None


def _read_resources(around: Surroundings, faults: dict[str, str]) -> None:
    """Whatever their names, networks and volumes belong to this project alone."""
    for kind, driver in (("networks", "bridge"), ("volumes", "local")):
        usual: dict[str, Any] = {"default": {}} if kind == "networks" else {}
        for key, value in (usual | around.whole[kind]).items():
            name, is_internal = key, False
            try:
                own = ("internal", "attachable") if kind == "networks" else ()
                keys = values.mapping(value, ("name", "driver", "external", "labels", *own))
                name = values.name(keys.get("name", key))
                is_internal = values.boolean(keys.get("internal", False))
                if keys.get("driver", driver) != driver:
                    raise ValueError(f'the only "driver" is "{driver}"')
                if keys.get("external", False) not in (False, "false"):
                    raise ValueError('"external" would lead outside the project; remove it')
            except ValueError as error:
                faults[f"{kind}.{key}"] = str(error)
            if kind == "networks":
                around.networks[key] = name, is_internal
            else:
                around.volumes[key] = name
