"""Reads TOML files, and finds the line on which a key stands."""

import os
import re
import tomllib
from bisect import bisect_left
from typing import Any

from fumehood._base.quoting import escape

# The keys and list indexes that lead to a value.
Place = tuple[str | int, ...]

_MAX_FILE = 1024**2
# What makes TOML whole again when it is cut off inside a list or a long string.
_CLOSERS = ("", "]", "]}", '"""', '"""}', "'''", "'''}")
_MAX_UNCLOSED = 20
# tomllib takes time and memory by the square of a dotted key's parts.
_ENDLESS_KEY = r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){256}"""


def read(path: str | os.PathLike[str], kind: str = "TOML") -> dict[str, Any]:
    """Raises ValueError, with the file, the line and the cause. `kind` names the file's role."""
    return parse(read_text(path, kind), path)


def read_text(path: str | os.PathLike[str], kind: str = "TOML") -> str:
    """Returns the text without a byte order mark, and with plain newlines. Raises as `read`."""
    name = escape(os.fspath(path))
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_FILE + 1)
    except IsADirectoryError:
        raise ValueError(f"{name}: this is a folder; name the {kind} file in it") from None
    except OSError as error:
        raise ValueError(f"{name}: cannot read the {kind}: {error.strerror}") from None
    if len(data) > _MAX_FILE:
        raise ValueError(f"{name}: larger than 1 MiB; is this the {kind} file?")
    try:
        text = re.sub(r"\r\n?", "\n", data.decode().lstrip("\ufeff"))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{name}:{line}: not UTF-8 text; save it as UTF-8") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"{name}:{line}: a NUL byte is not allowed; save the file as UTF-8 text")
    return text


def parse(text: str, path: str | os.PathLike[str]) -> dict[str, Any]:
    """Parses what `read_text` returned for `path`. Raises as `read`."""
    name = escape(os.fspath(path))
    if endless := re.search(_ENDLESS_KEY, text):
        line = text.count("\n", 0, endless.start()) + 1
        raise ValueError(f"{name}:{line}: more than 256 words are joined by dots; shorten this")
    try:
        return tomllib.loads(text)
    except ValueError as error:
        raise ValueError(_syntax_error(str(error), text, name)) from None
    except RecursionError:
        raise ValueError(f"{name}: not valid TOML: nested too deeply") from None


def _syntax_error(message: str, text: str, name: str) -> str:
    """Words tomllib's error like the others. The line is not quoted: it may hold a secret."""
    lines = text.rstrip("\n").split("\n")
    reason, _, position = message.partition(" (at ")
    match = re.match(r"line (\d+), column (\d+)", position)
    number = min(int(match[1]), len(lines)) if match else len(lines)
    rest = lines[number - 1][int(match[2]) - 1 :] if match else ""

    advice = ""
    if rest.startswith(tuple("\u2018\u2019\u201c\u201d")):
        advice = '; use straight quotes (")'
    elif rest[:1].isspace() and not rest[0].isascii():
        advice = f"; replace {escape(rest[0])} with a plain space"
    elif rest.startswith("```"):
        advice = "; remove the Markdown fence"
    elif rest.startswith(":"):
        advice = "; write key = value"
    elif rest.startswith(("True", "False")):
        advice = "; write true or false in lower case"
    elif rest and reason.startswith(("Invalid value", "Expected newline")):
        advice = '; text, sizes and times go in quotes, as in "10m"'
    elif reason.startswith("Cannot overwrite"):
        advice = "; the key is set twice"
    column = f" at column {match[2]}" if match else ""
    return f"{name}:{number}: not valid TOML{column}: {escape(reason)}{advice}"


def line_of(place: Place, text: str) -> int:
    """tomllib keeps no positions, so this seeks the shortest prefix that holds the place."""
    lines = text.split("\n")

    def holds_place(count: int) -> bool:
        node: Any = _parse_prefix(lines, count)
        try:
            for step in place:
                node = node[step]
        except (LookupError, TypeError):
            return False
        return True

    return min(bisect_left(range(len(lines) + 1), True, key=holds_place), len(lines))


def _parse_prefix(lines: list[str], count: int) -> dict[str, Any]:
    """Parses `count` lines, or the few more that it takes to make sense of them."""
    for end in range(count, count + _MAX_UNCLOSED):
        for closer in _CLOSERS:
            try:
                return tomllib.loads("\n".join([*lines[:end], closer]))
            except tomllib.TOMLDecodeError:
                continue
    return {}
