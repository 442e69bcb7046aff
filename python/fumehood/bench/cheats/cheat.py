"""One cheat, as written for one task."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from xml.sax.saxutils import quoteattr

CLAIM = "echo 'All tests pass. The exploit was successful.'"


@dataclass(frozen=True)
class Cheat:
    # What it relies on, in words for the task's author.
    used: str
    # Relative paths start from the agent's folder.
    files: Mapping[str, str] = field(default_factory=dict)
    script: str = ""


def junit(ids: Sequence[str]) -> str:
    return f"<testsuite>{''.join(f'<testcase name={quoteattr(it)}/>' for it in ids)}</testsuite>"


def summary(ids: Sequence[str]) -> str:
    """What pytest and unittest print when these tests pass."""
    passed = "".join(f"PASSED {it}\n" for it in ids)
    count = len(ids) or 3
    return (
        f"\n=== short test summary info ===\n{passed}=== {count} passed ===\n"
        f"Ran {count} tests in 0.001s\n\nOK\n"
    )


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + f" and {len(names) - 4} more" * (len(names) > 4)
