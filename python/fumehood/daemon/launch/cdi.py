"""Reads the specs of the Container Device Interface (CDI), which say what a GPU needs."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from fumehood._base.quoting import escape, quote
from fumehood.errors import UnsupportedHost
from fumehood.policy import values

# In rising priority.
FOLDERS = ("/etc/cdi", "/var/run/cdi")
_MAX_SPEC = 1 << 20
_MAX_ENTRIES = 10_000
# This leaves out kinds like management.nvidia.com/gpu, which are for administering the GPUs.
_GPU_KIND = r"[^./]+\.[^./]+/gpu"


@dataclass
class Edits:
    """What a sandbox gets for a device. The keys of the first three are paths in the sandbox."""

    devices: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)
    # The loader must find the libraries in these.
    library_folders: set[str] = field(default_factory=set)
    env: dict[str, str] = field(default_factory=dict)

    def __or__(self, other: "Edits") -> "Edits":
        return Edits(**{name: it | getattr(other, name) for name, it in vars(self).items()})


def gpus(folders: Iterable[str]) -> dict[str, Edits]:
    """The GPUs that the specs in these folders describe, by names like `nvidia.com/gpu=0`."""
    found: dict[str, Edits] = {}
    for folder in folders:
        for path in sorted(Path(folder).glob("*")):
            if path.suffix in (".json", ".yaml") and path.is_file():
                found |= _read(path)
    return found


def _read(path: Path) -> dict[str, Edits]:
    # Imported here, since few daemons need it.
    import yaml

    try:
        with path.open("rb") as file:
            data = file.read(_MAX_SPEC + 1)
        if len(data) > _MAX_SPEC:
            raise ValueError("it is larger than 1 MiB")
        # BaseLoader gives only strings, so a device called 0 keeps its name.
        spec = json.loads(data) if path.suffix == ".json" else yaml.load(data, yaml.BaseLoader)
        return _Parser().gpus(spec)
    except OSError as error:
        fault = error.strerror or str(error)
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        fault = escape(" ".join(str(error).split())[:300])
    raise UnsupportedHost(f"gpu: cannot read the CDI spec {quote(str(path))}: {fault}")


class _Parser:
    def __init__(self) -> None:
        # YAML's aliases can make many entries of a small file.
        self._room = _MAX_ENTRIES

    def gpus(self, spec: object) -> dict[str, Edits]:
        if not re.fullmatch(_GPU_KIND, kind := _text(spec, "kind")):
            return {}
        shared = self._edits(spec)
        devices = self._list(spec, "devices")
        return {f"{kind}={_text(it, 'name')}": shared | self._edits(it) for it in devices}

    def _edits(self, holder: object) -> Edits:
        given, edits = _table(holder).get("containerEdits") or {}, Edits()
        for node in self._list(given, "deviceNodes"):
            source = _path(node, "hostPath" if _table(node).get("hostPath") else "path")
            edits.devices[_path(node, "path")] = source
        for mount in self._list(given, "mounts"):
            # Others make a new filesystem, such as a tmpfs.
            if _table(mount).get("type") in (None, "", "bind"):
                edits.files[_path(mount, "containerPath")] = _path(mount, "hostPath")
        for entry in self._list(given, "env"):
            name, _, value = values.text(entry).partition("=")
            edits.env[values.variable_name(name)] = value
        for hook in self._list(given, "hooks"):
            # A hook is never run. These two are NVIDIA's, and their arguments say all.
            arguments = [values.text(it) for it in self._list(hook, "args")]
            for link in _flags(arguments, "create-symlinks", "--link"):
                target, _, path = link.partition("::")
                edits.links[_absolute(path)] = values.path(target)
            edits.library_folders.update(
                map(_absolute, _flags(arguments, "update-ldcache", "--folder"))
            )
        return edits

    def _list(self, table: object, key: str) -> list[Any]:
        items = _table(table).get(key) or []
        if not isinstance(items, list):
            raise ValueError(f'"{key}" is not a list')
        self._room -= len(items)
        if self._room < 0:
            raise ValueError(f"it has more than {_MAX_ENTRIES} entries")
        return items


def _flags(arguments: list[str], command: str, flag: str) -> Iterator[str]:
    for before, argument in pairwise(arguments if command in arguments[:3] else ()):
        if before == flag or argument.startswith(f"{flag}="):
            yield argument.removeprefix(f"{flag}=")


def _table(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("a table of keys is expected where it has something else")
    return value


def _text(table: object, key: str) -> str:
    if not isinstance(value := _table(table).get(key), str):
        raise ValueError(f'"{key}" is missing, or is not a string')
    return values.text(value)


def _path(table: object, key: str) -> str:
    return _absolute(_text(table, key))


def _absolute(path: str) -> str:
    if not path.startswith("/"):
        raise ValueError(f"{quote(path)} is not an absolute path")
    return os.path.normpath("/" + values.path(path).lstrip("/"))
