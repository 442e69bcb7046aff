"""Replaces `$NAME` and `${NAME}`, and reads `.env` files.

A compose file is hostile, so it sees only the variables that the caller hands to it.
"""

import os
import re
import warnings
from collections import ChainMap
from collections.abc import Mapping
from typing import Any

from fumehood._base.quoting import escape, quote
from fumehood.compose.model import refusal

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_REFERENCE = re.compile(rf"\$(?:\$|({_NAME})|\{{({_NAME})(\}}|:?[-?+])|\{{)")
_BRACE = re.compile(r"\$\$|[{}]")
_MAX_DEPTH = 16
# For all that a project's variables are replaced by, since each can double the one before.
_MAX_TOTAL = 16 << 20
_ENTRY = re.compile(
    r"""[ \t]*(?:export[ \t]+)?(?P<name>[\w.\[\]-]+)[ \t]*
    (?:[=:](?:[ \t]*'(?P<single>(?:\\.|[^'\\])*)'|[ \t]*"(?P<double>(?:\\.|[^"\\])*)"
        |(?![ \t]*["'])(?P<bare>[^\n]*)))?
    [ \t]*(?:\#[^\n]*)?(?:\n|\Z)|[ \t]*(?:\#[^\n]*)?(?:\n|\Z)""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\", '"': '"', "$": "$$"}


class Variables:
    def __init__(self, values: Mapping[str, str], total: list[int] | None = None) -> None:
        self._values, self._total = values, total or [0]

    def with_defaults(self, defaults: Mapping[str, str]) -> "Variables":
        return Variables(ChainMap(self._values, defaults), self._total)  # type: ignore[arg-type]

    def get(self, name: str) -> str | None:
        """For a variable that the file can do without."""
        if name not in self._values and name in os.environ:
            _warn(f"{_withheld(name)}, so it counts as unset; {_cure(name)}")
        return self._values.get(name)

    def interpolate(self, value: Any, key: str = "") -> Any:
        """Replaces the variables in every value of a document. Its keys stay as they are."""
        if isinstance(value, dict):
            return {
                name: self.interpolate(it, f"{key}.{name}".removeprefix("."))
                for name, it in value.items()
            }
        if isinstance(value, list):
            return [self.interpolate(it, key) for it in value]
        try:
            return self.expand(value) if isinstance(value, str) else value
        except ValueError as error:
            raise refusal({key: str(error)}) from None

    def expand(self, text: str, depth: int = 0) -> str:
        parts, start = [], 0
        while found := _REFERENCE.search(text, start):
            parts.append(text[start : found.start()])
            name, operator, start = found[1] or found[2], found[3] or "}", found.end()
            if found[0] == "$$":
                value = "$"
            elif not name or depth > _MAX_DEPTH:
                raise ValueError('"${" begins no variable; write "$$" for a dollar sign')
            elif operator == "}":
                value = self._needed(name)
            else:
                end = _closing_brace(text, start)
                value, start = self._choose(name, operator, text[start:end], depth + 1), end + 1
            self._total[0] += len(value)
            if self._total[0] > _MAX_TOTAL:
                raise ValueError("the variables stand for more than 16 MiB of text")
            parts.append(value)
        return "".join(parts) + text[start:]

    def read_env_file(self, data: bytes, name: str, *, raw: bool = False) -> dict[str, str]:
        try:
            text = re.sub("\r\n?", "\n", data.decode("utf-8-sig"))
        except UnicodeDecodeError:
            raise ValueError(f"{escape(name)} is not UTF-8; save it as that") from None
        if raw:
            lines = (it.lstrip() for it in text.split("\n"))
            return dict(it.split("=", 1) for it in lines if "=" in it and it[0] != "#")
        found: dict[str, str] = {}
        known, start = self.with_defaults(found), 0
        while start < len(text):
            try:
                if not (entry := _ENTRY.match(text, start)):
                    raise ValueError("expected NAME=value, with its quotes closed")
                if entry["name"] and (value := known._value_of(entry)) is not None:
                    found[entry["name"]] = value
            except ValueError as error:
                line = text.count("\n", 0, start) + 1
                raise ValueError(f"{escape(name)}:{line}: {error}") from None
            start = entry.end()
        return found

    def _value_of(self, entry: re.Match[str]) -> str | None:
        if entry["single"] is not None:
            return entry["single"].replace("\\'", "'")
        if (double := entry["double"]) is not None:
            return self.expand(re.sub(r"\\(.)", lambda it: _ESCAPES.get(it[1], it[0]), double))
        if entry["bare"] is not None:
            return self.expand(entry["bare"].strip().partition(" #")[0].rstrip())
        return self.get(entry["name"])

    def _needed(self, name: str) -> str:
        if name not in self._values:
            if name in os.environ:
                raise ValueError(f"{_withheld(name)}; {_cure(name)}")
            _warn(f"the variable {name} is not set, so it is empty")
        return self._values.get(name, "")

    def _choose(self, name: str, operator: str, word: str, depth: int) -> str:
        is_required = operator.endswith("?")
        value = self._values.get(name) if is_required else self.get(name)
        is_set = bool(value) if operator.startswith(":") else value is not None
        if operator.endswith("+"):
            return self.expand(word, depth) if is_set else ""
        if is_set or not is_required:
            return str(value) if is_set else self.expand(word, depth)
        said = f" ({quote(word)})" if word else ""
        raise ValueError(f"the variable {name} needs a value{said}; {_cure(name)}")


def _closing_brace(text: str, start: int) -> int:
    depth = 1
    for found in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(found[0], 0)
        if not depth:
            return found.start()
    raise ValueError('a "${" lacks its "}"')


def _withheld(name: str) -> str:
    return f"the file asks for the variable {name}, which it has not been given"


def _cure(name: str) -> str:
    return f"hand it over with --env {name}, or in `variables`"


def _warn(message: str) -> None:
    warnings.warn(escape(message), RuntimeWarning, stacklevel=1)
