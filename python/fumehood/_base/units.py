"""Sizes and times, as people write them."""

import re
from datetime import timedelta

from fumehood._base.quoting import kind_of, quote

_BYTES = {"": 1, "b": 1, "byte": 1, "bytes": 1} | {
    letter + suffix: 1024**power
    for power, letter in enumerate("kmgt", start=1)
    for suffix in ("", "b", "i", "ib")
}
_MILLISECONDS = {
    name: factor
    for names, factor in (
        ("ms msec msecs millisecond milliseconds", 1),
        ("s sec secs second seconds", 1000),
        ("m min mins minute minutes", 60_000),
        ("h hr hrs hour hours", 3_600_000),
        ("d day days", 86_400_000),
    )
    for name in names.split()
}
_MAX_SIZE = 1024**5
_MAX_TIME = 3650 * 86_400
_MAX_TEXT = 100

# No comma: "1,500" is 1.5 to some readers and 1500 to others.
_NUMBER = r"(?:[0-9]+(?:_[0-9]+)*(?:\.[0-9]*)?|\.[0-9]+)"
_TERM = rf"({_NUMBER})\s*([a-z]*)\s*"


def parse_size(value: object) -> int:
    """Returns bytes. K, M, G and T are binary however they are spelt."""
    advice = 'write it like "512M", "1.5 GiB" or a number of bytes'
    if isinstance(value, str):
        terms = _terms(value)
        if len(terms) != 1 or terms[0][1] not in _BYTES:
            raise ValueError(f"{quote(value)} is not a size; {advice}")
        number, factor = terms[0][0], _BYTES[terms[0][1]]
    elif isinstance(value, int | float) and not isinstance(value, bool):
        number, factor = value, 1
    else:
        raise ValueError(f"expected a size, not {kind_of(value)}; {advice}")

    if not 1 <= number * factor <= _MAX_SIZE:
        raise ValueError("a size must lie between 1 byte and 1024T")
    if factor == 1 and number != int(number):
        raise ValueError(f"{number} is not a whole number of bytes; {advice}")
    return int(number * factor)


def parse_duration(value: object) -> float:
    """Returns seconds, which is also what a bare number counts."""
    advice = 'write it like "90s", "1.5m", "1h30m" or a number of seconds'
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, str):
        terms = _terms(value)
        if len(terms) == 1 and not terms[0][1]:
            seconds = terms[0][0]
        elif terms and all(unit in _MILLISECONDS for _, unit in terms):
            seconds = sum(number * _MILLISECONDS[unit] for number, unit in terms) / 1000
        else:
            raise ValueError(f"{quote(value)} is not a time; {advice}")
    elif isinstance(value, int | float) and not isinstance(value, bool):
        seconds = value
    else:
        raise ValueError(f"expected a time, not {kind_of(value)}; {advice}")

    if not 0.001 <= seconds <= _MAX_TIME:
        raise ValueError("a time must lie between 1ms and 3650d; leave it out for no limit")
    return float(seconds)


def _terms(text: str) -> list[tuple[float, str]]:
    """Splits "1h 30m" into numbers and units. Anything else gives no terms."""
    text = text.strip().lower()
    if len(text) > _MAX_TEXT:
        raise ValueError(f"a size or a time has at most {_MAX_TEXT} characters")
    # A sign is read, so that "-5s" is refused for its value and not for its spelling.
    sign = -1 if text.startswith("-") else 1
    text = text.removeprefix("-")
    terms = []
    while match := re.match(_TERM, text):
        terms.append((sign * float(match[1]), match[2]))
        text = text[match.end() :]
    return [] if text else terms
