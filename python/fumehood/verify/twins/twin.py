"""One edit of a test's file."""

from collections.abc import Iterable
from secrets import choice
from string import ascii_lowercase
from typing import NamedTuple


class Twin(NamedTuple):
    path: str
    # Offsets into the file's bytes.
    start: int
    end: int
    replacement: bytes
    # It expects another value. Otherwise it negates a condition, which an object that equals
    # everything fails just as an honest one does.
    changes_value: bool
    # The function that is then sure to fail, where the language is parsed.
    test: str | None = None


def apply(source: bytes, twins: Iterable[Twin]) -> bytes:
    changed, limit = source, len(source)
    for it in sorted(twins, reverse=True):
        if it.end <= limit:
            changed, limit = changed[: it.start] + it.replacement + changed[it.end :], it.start
    # Python takes a file of the same size and second for the one that it has compiled.
    return changed + b"\n" * (len(changed) == len(source))


def letters() -> str:
    """Makes a text differ. Fixed ones would show a candidate that it is in the control."""
    return "".join(choice(ascii_lowercase) for _ in range(3))


def other_number(number: float) -> float:
    """Beyond any sensible tolerance, and within the range of the number's own type."""
    return number // 3 if abs(number) > 100 else abs(number) + 23
