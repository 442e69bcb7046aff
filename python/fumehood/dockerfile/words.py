"""The quoting and the variables of a Dockerfile's arguments. Mistakes raise ValueError."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase

# A variable can double in each line. Linux passes no longer one to a program.
MAX_WORD = 128 << 10
_MAX_NESTING = 32
_NAME = re.compile(r"[A-Za-z_]\w*|\d+", re.ASCII)
_OPERATOR = re.compile(r":?[-+?]|##?|%%?|\}")


def split(text: str, escape: str) -> list[str]:
    """Splits at the spaces that are outside quotes. The words keep their quotes."""
    mark = re.escape(escape)
    word = rf"""(?:{mark}.?|'[^']*+'?|"(?:{mark}.?|[^"])*+"?|\S)++"""
    return re.findall(word, text)


def expand(text: str, variables: Mapping[str, str], escape: str, *, quotes: bool = True) -> str:
    """Without `quotes`, as in a here-document, quotation marks are ordinary characters."""
    return _Expansion(text, variables, escape, quotes).until("", 0)


class _Expansion:
    def __init__(self, text: str, variables: Mapping[str, str], escape: str, quotes: bool) -> None:
        self._text, self._variables, self._escape, self._quotes = text, variables, escape, quotes
        self._at = 0

    def until(self, end: str, depth: int) -> str:
        if depth > _MAX_NESTING:
            raise ValueError("variables are nested too deeply")
        parts, size = [], 0
        is_bare = self._quotes and end != '"'
        while (char := self._take()) != end:
            if not char:
                raise ValueError(f"a closing {end} is missing")
            following = self._text[self._at : self._at + 1]
            if char == self._escape and (is_bare or following in ("$", self._escape, end)):
                char = self._take()
            elif char == "$":
                char = self._variable(depth)
            elif char == '"' and is_bare:
                char = self.until('"', depth + 1)
            elif char == "'" and is_bare:
                if (close := self._text.find("'", self._at)) < 0:
                    raise ValueError("a closing ' is missing")
                char, self._at = self._text[self._at : close], close + 1
            parts.append(char)
            if (size := size + len(char)) > len(self._text) + MAX_WORD:
                raise ValueError(f"its variables hold more than {MAX_WORD >> 10} KiB")
        return "".join(parts)

    def _take(self) -> str:
        self._at += 1
        return self._text[self._at - 1 : self._at]

    def _match(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self._text, self._at)
        self._at = found.end() if found else self._at
        return found[0] if found else ""

    def _variable(self, depth: int) -> str:
        if not self._text.startswith("{", self._at):
            return self._variables.get(name, "") if (name := self._match(_NAME)) else "$"
        self._at += 1
        name, operator = self._match(_NAME), self._match(_OPERATOR)
        if not (name and operator):
            rest = self._text[self._at : self._at + 1]
            raise ValueError(f"the substitution ${{{name}{operator}{rest} is not supported")
        value = self._variables.get(name, "")
        if operator == "}":
            return value
        word = self.until("}", depth + 1)
        if operator[0] in "#%":
            return _trimmed(value, operator, word)
        is_set = bool(value) if operator[0] == ":" else name in self._variables
        if operator[-1] == "+":
            return word if is_set else ""
        if operator[-1] == "?" and not is_set:
            raise ValueError(f"{name}: {word or 'it must be set'}")
        return value if is_set else word


def _trimmed(value: str, operator: str, pattern: str) -> str:
    if len(value) > 4096:
        raise ValueError(f"{operator} takes a value of up to 4096 characters")
    lengths = range(len(value) + 1)
    for length in reversed(lengths) if len(operator) == 2 else lengths:
        cut = length if operator[0] == "#" else len(value) - length
        head, tail = value[:cut], value[cut:]
        removed, kept = (head, tail) if operator[0] == "#" else (tail, head)
        if fnmatchcase(removed, pattern):
            return kept
    return value
