"""Reads single values of a compose file. Each function raises ValueError."""

import os
import re
import shlex
from collections.abc import Container
from typing import Any

from fumehood._base.quoting import kind_of, quote
from fumehood._base.units import parse_duration
from fumehood.policy import values

_BOOLEANS = dict.fromkeys(("true", "yes", "y", "on"), True) | dict.fromkeys(
    ("false", "no", "n", "off"), False
)


def text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else values.text(value)


def boolean(value: object) -> bool:
    if (found := _BOOLEANS.get(text(value).lower())) is None:
        raise ValueError("expected true or false")
    return found


def integer(value: object) -> int:
    if not re.fullmatch(r"-?[0-9]{1,18}", word := text(value)):
        raise ValueError(f"expected a whole number, not {quote(word)}")
    return int(word)


def number(value: object) -> float:
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]*)?|\.[0-9]+", word := text(value)):
        raise ValueError(f"expected a number, not {quote(word)}")
    return float(word)


def seconds(value: object) -> float:
    return 0 if re.fullmatch(r"0+[a-z]*", word := text(value)) else parse_duration(word)


def words(value: object) -> list[str]:
    """A command. No shell reads it, but quotes group its words."""
    return shlex.split(text(value)) if not isinstance(value, list) else texts(value)


def items(value: object) -> list[Any]:
    if not isinstance(value, list | None):
        raise ValueError(f"expected a list, not {kind_of(value)}")
    return value or []


def texts(value: object) -> list[str]:
    """A list, or one item alone."""
    return [text(it) for it in ([value] if isinstance(value, str) else items(value))]


def mapping(value: object, known: Container[str] | None = None) -> dict[str, Any]:
    """With `known`, any other key is refused, and those without a value are left out."""
    if not isinstance(value, dict | None):
        raise ValueError(f"expected a mapping, not {kind_of(value)}")
    if known is None:
        return value or {}
    given = {key: it for key, it in (value or {}).items() if it is not None and key[:2] != "x-"}
    for key in given:
        if key not in known:
            raise ValueError(f"{quote(key)} is not supported; remove it")
    return given


def pairs(value: object) -> dict[str, str | None]:
    """A mapping, or a list of `NAME=value` and `NAME`."""
    if isinstance(value, list):
        parts = (it.partition("=") for it in texts(value))
        return {name: rest if equals else None for name, equals, rest in parts}
    return {name: None if it is None else text(it) for name, it in mapping(value).items()}


def host_path(value: object, base: str) -> str:
    path = values.path(text(value))
    return os.path.join(base, os.path.expanduser(path) if f"{path}/"[:2] == "~/" else path)


def inner_path(value: object) -> str:
    if not (path := text(value)).startswith("/"):
        raise ValueError(f"{quote(path)} is not an absolute path")
    return "/" + os.path.normpath(path).lstrip("/")


def name(value: object) -> str:
    """Of a service, a network or a volume."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}", word := text(value)):
        raise ValueError(f'{quote(word)} is not a name; use up to 100 letters, digits and "._-"')
    return word
