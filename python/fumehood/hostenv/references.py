"""Reads the files and variables that `[network]` and `[secrets]` name."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from fumehood._base.quoting import quote
from fumehood.errors import PolicyError
from fumehood.policy import network, secrets

_MAX_FILE = 1024**2


def relocate(settings: dict[str, Any], move: Callable[[str], str]) -> list[str]:
    """Passes each file's path through `move`. Returns the paths of those that hold secrets."""
    if "network.ca_file" in settings:
        settings["network.ca_file"] = move(settings["network.ca_file"])
    if "secrets" in settings:
        settings["secrets"] = {
            name: keys | ({"from_file": move(keys["from_file"])} if "from_file" in keys else {})
            for name, keys in settings["secrets"].items()
        }
    sources = (keys.get("from_file") for keys in settings.get("secrets", {}).values())
    return [os.path.realpath(path) for path in sources if path and os.path.isfile(path)]


def load(settings: dict[str, Any], environ: Mapping[str, str]) -> None:
    """Replaces each source with what it holds. It follows `relocate`, which copies the tables."""
    key = "network.ca_file"
    try:
        if key in settings:
            settings["network.ca"] = network.certificates(_read(settings.pop(key)))
        for name, keys in settings.get("secrets", {}).items():
            key = f"secrets.{name}"
            if path := keys.pop("from_file", None):
                text = _read(path).removesuffix("\n").removesuffix("\r")
                keys["value"] = secrets.credential(text)
            elif variable := keys.pop("from_env", None):
                if variable not in environ:
                    raise ValueError(f"the variable {variable} is not set; export it")
                keys["value"] = secrets.credential(environ[variable])
    except ValueError as error:
        raise PolicyError(f"{quote(key)}: {error}") from None


def _read(path: str) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_FILE + 1)
    except OSError as error:
        raise ValueError(f"cannot read {quote(path)}: {error.strerror}; check the path") from None
    if len(data) > _MAX_FILE:
        raise ValueError(f"{quote(path)} is larger than 1 MiB; is this the right file?")
    return data.decode("utf-8-sig", "surrogateescape")
