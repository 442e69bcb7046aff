"""Brings each key of a service into one of its forms, and merges files by Compose's rules."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from fumehood._base.quoting import quote
from fumehood.compose import values
from fumehood.compose.model import refusal
from fumehood.compose.yaml_file import Place

# Elsewhere, a later list is appended to an earlier one.
_REPLACED = ("command", "entrypoint", "test")
# Their None is a value: a variable that is taken from the caller.
_VARIABLES = ("environment", "args")
# These change nothing on a host without SELinux, or outside Docker Desktop.
_IDLE_MODES = {"z", "Z", "cached", "delegated", "consistent", "rprivate", "private"}


def normalize(name: str, service: object, base: str) -> dict[str, Any]:
    """Relative paths start from `base`."""
    place, result = f"services.{name}", {}
    try:
        for key, value in values.mapping(service).items():
            place = f"services.{name}.{key}"
            result[key] = _FORMS[key](value, base) if key in _FORMS and value else value
    except ValueError as error:
        raise refusal({place: str(error)}) from None
    return {key: it for key, it in result.items() if it or key not in _FORMS}


def merge(earlier: Any, later: Any, replaced: Iterable[Place] = (), key: str = "") -> Any:
    for place in replaced:
        earlier = _without(earlier, place)
    if isinstance(earlier, dict) and isinstance(later, dict):
        if key in (*_VARIABLES, "mounts"):
            return earlier | later
        inner = {
            name: merge(earlier.get(name), it, (), _kind(name, it)) for name, it in later.items()
        }
        return earlier | inner
    if isinstance(earlier, list) and isinstance(later, list) and key not in _REPLACED:
        known = set(map(repr, earlier))
        return earlier + [it for it in later if repr(it) not in known]
    return earlier if later is None and key not in _REPLACED else later


class _Mounts(dict[str, Any]):
    """By their targets. A later one replaces an earlier one whole."""


def _kind(name: str, value: object) -> str:
    return "mounts" if isinstance(value, _Mounts) else name


def _without(keys: Any, place: Place) -> Any:
    if not isinstance(keys, dict) or place[0] not in keys:
        return keys
    if len(place) == 1:
        return {name: it for name, it in keys.items() if name != place[0]}
    return keys | {place[0]: _without(keys[place[0]], place[1:])}


def _build(value: object, base: str) -> dict[str, Any]:
    build = {"context": value} if isinstance(value, str) else dict(values.mapping(value))
    if context := build.get("context"):
        if re.match(r"[a-z]+://|git@|github\.com/", values.text(context)):
            raise ValueError("a context at a URL is not supported; fetch it, and name its folder")
        build["context"] = values.host_path(context, base)
    return build | {key: values.pairs(build[key]) for key in ("args", "labels") if key in build}


def _by_name(value: object, _: str) -> dict[str, Any]:
    named = dict.fromkeys(values.texts(value)) if isinstance(value, list) else values.mapping(value)
    return {name: it or {} for name, it in named.items()}


def _env_files(value: object, base: str) -> list[dict[str, Any]]:
    entries = [
        {"path": it} if isinstance(it, str) else values.mapping(it)
        for it in ([value] if isinstance(value, str) else values.items(value))
    ]
    return [it | {"path": values.host_path(it.get("path"), base)} for it in entries]


def _extra_hosts(value: object, _: str) -> list[str]:
    if isinstance(value, dict):
        return [f"{name}={it}" for name, found in value.items() for it in values.texts(found)]
    return [it if "=" in it else it.replace(":", "=", 1) for it in values.texts(value)]


def _volumes(value: object, base: str) -> _Mounts:
    mounts = _Mounts()
    for entry in values.items(value):
        mount = _short_volume(entry) if isinstance(entry, str) else dict(values.mapping(entry))
        if mount.get("type") == "bind":
            mount["source"] = values.host_path(mount.get("source"), base)
        mounts[values.inner_path(mount.pop("target", None))] = mount
    return mounts


def _short_volume(entry: str) -> dict[str, Any]:
    parts = entry.split(":")
    if len(parts) > 3 or not all(parts):
        raise ValueError(f"{quote(entry)} is not SOURCE:TARGET[:MODE]; is a variable unset?")
    if len(parts) == 1:
        return {"type": "volume", "target": entry}
    modes = {mode for it in parts[2:] for mode in it.split(",")}
    for mode in modes - {"ro", "rw", "nocopy"} - _IDLE_MODES:
        raise ValueError(f"the mode {quote(mode)} is not supported")
    mount = {"source": parts[0], "target": parts[1], "read_only": "ro" in modes}
    if parts[0].startswith((".", "/", "~")):
        return mount | {"type": "bind", "bind": {"create_host_path": True}}
    return mount | {"type": "volume", "volume": {"nocopy": "nocopy" in modes}}


def _files_in(folder: str) -> Callable[[object, str], _Mounts]:
    """For `configs` and `secrets`."""

    def by_target(value: object, _: str) -> _Mounts:
        mounts = _Mounts()
        for it in values.items(value):
            entry = {"source": it} if isinstance(it, str) else dict(values.mapping(it))
            target = values.text(entry.pop("target", None) or entry.get("source"))
            mounts[values.inner_path(target if target[:1] == "/" else folder + target)] = entry
        return mounts

    return by_target


_FORMS: dict[str, Callable[[object, str], Any]] = {
    "build": _build,
    "configs": _files_in("/"),
    "depends_on": _by_name,
    "env_file": _env_files,
    "environment": lambda value, _: values.pairs(value),
    "extra_hosts": _extra_hosts,
    "labels": lambda value, _: values.pairs(value),
    "networks": _by_name,
    "secrets": _files_in("/run/secrets/"),
    "tmpfs": lambda value, _: values.texts(value),
    "volumes": _volumes,
}
