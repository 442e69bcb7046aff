"""The tools, and the checks on their arguments."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fumehood import InvalidRequest, Sandbox
from fumehood.agent.validation import require_command

_MAX_FILE = 16 << 20
_TYPES = {"string": str, "integer": int, "boolean": bool, "array": list, "object": dict}


@dataclass(frozen=True)
class Tool:
    """A tool for a `Loop`: a command that gets a call's arguments as JSON on its standard input.

    Args:
        name: The name that the model calls it by: up to 64 letters, digits, `_` and `-`.
        description: What the model is told about it.
        command: The program and its arguments, which run in the sandbox.
        input_schema: The JSON Schema of a call's arguments. The loop checks their names and simple
            types, and the command must check the rest.

    Raises:
        InvalidRequest: The name is invalid, or the command is empty or a string.
    """

    name: str
    description: str
    command: Sequence[str]
    input_schema: Mapping[str, Any] = field(default_factory=lambda: {"type": "object"})

    def __post_init__(self) -> None:
        require_command(self.command)
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", self.name):
            raise InvalidRequest(f"name the tool {self.name!r} with letters, digits, _ and - only")


def read_text(box: Sandbox, path: str, start: int = 1, lines: int = 400) -> str:
    """Return a text file's lines with their numbers, as the loop's `read` tool does.

    Args:
        box: The sandbox that has the file.
        path: The file's path, absolute or relative to the workspace.
        start: The number of the first line to return, from 1.
        lines: The most lines to return. If some are left out, a last line gives the file's length.

    Raises:
        OSError: The file cannot be read, or is larger than 16 MiB.
        InvalidRequest: The file is not text, or `start` or `lines` is below 1.
    """
    if start < 1 or lines < 1:
        raise InvalidRequest("start and lines must be 1 or more")
    if b"\0" in (data := box.read_file(path, limit=_MAX_FILE)):
        raise InvalidRequest(f"{path} is not text; look at it with a command")
    every = data.decode(errors="replace").removesuffix("\n").split("\n") if data else []
    shown = [f"{n}\t{line}" for n, line in enumerate(every[start - 1 : start - 1 + lines], start)]
    whole = shown and len(shown) == len(every)
    return "\n".join(shown if whole else [*shown, f"[the file has {len(every)} lines]"])


def edit_text(box: Sandbox, path: str, new: str, old: str | None = None) -> str:
    """Replace a passage in a file, or the whole file, as the loop's `edit` tool does.

    Args:
        box: The sandbox that has the file.
        path: The file's path, absolute or relative to the workspace.
        new: The new text.
        old: The text to replace, which must occur exactly once. Without it, `new` is the whole
            file.

    Returns:
        A sentence for the model, which says how much was written.

    Raises:
        OSError: The file cannot be read or written, or with `old`, is larger than 16 MiB.
        InvalidRequest: `old` does not occur exactly once.
    """
    data = new.encode()
    if old is not None:
        before, target = box.read_file(path, limit=_MAX_FILE), old.encode()
        if not target or (first := before.find(target)) < 0:
            raise InvalidRequest(f"old is not in {path}; read the file, and copy it exactly")
        if first != before.rfind(target):
            raise InvalidRequest(f"old occurs more than once in {path}; add the lines around it")
        data = before.replace(target, data)
    box.write_file(path, data)
    return f"Wrote {len(data)} bytes to {path}."


def check(schema: Mapping[str, Any], arguments: dict[str, Any] | None) -> dict[str, Any]:
    """Checks names and simple types. The rest of a schema is for the tool's command to check."""
    if arguments is None:
        raise InvalidRequest("the arguments must be one valid JSON object")
    known = schema.get("properties", {})
    given = {name: value for name, value in arguments.items() if value is not None}
    if missing := [name for name in schema.get("required", ()) if name not in given]:
        raise InvalidRequest(f"missing arguments: {', '.join(missing)}")
    for name, value in given.items():
        if name not in known and schema.get("additionalProperties") is False:
            raise InvalidRequest(f"unknown argument {name}; use {', '.join(known)}")
        kind = str(known.get(name, {}).get("type"))
        if kind in _TYPES and type(value) is not _TYPES[kind]:
            raise InvalidRequest(f"{name} must be of type {kind}")
    return given


def _spec(name: str, description: str, required: int, **kinds: str) -> dict[str, Any]:
    schema = {"type": "object", "additionalProperties": False, "required": [*kinds][:required]}
    schema["properties"] = {argument: {"type": kind} for argument, kind in kinds.items()}
    return {"name": name, "description": description, "input_schema": schema}


_SHELL = "Runs a shell command. The folder, variables and background jobs last between calls."
_READ = "Shows a text file with line numbers: `lines` of them (400), from line `start` (1)."
_EDIT = "Replaces `old`, which must occur once, with `new`. Without `old`, writes the whole file."
_PATHS = " A relative path starts from the workspace."
_SUBMIT = "Ends the task with your answer. `success` says whether you completed it."
BUILT_IN = (
    _spec("shell", _SHELL, 1, command="string"),
    _spec("read", _READ + _PATHS, 1, path="string", start="integer", lines="integer"),
    _spec("edit", _EDIT + _PATHS, 2, path="string", new="string", old="string"),
    _spec("submit", _SUBMIT, 2, answer="string", success="boolean"),
)
