"""Decides, from the task alone, whether its tests can run apart from the candidate."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from fumehood.verify.suites import Suite, is_test_file

_PYTHON = re.compile(r"(python|pypy)[0-9.]*")
_PYTEST = re.compile(r"py\.?test(-[0-9.]+)?")
_PACKAGING = {"pyproject.toml", "setup.py", "setup.cfg"}
_IMPORT = rb"(?m)^[ \t]*(?:from|import)[ \t]+(?:[\w. ]+,[ \t]*)*"
# A program that the tests start runs in their sandbox, and might be the agent's.
_STARTS_PROGRAMS = re.compile(
    _IMPORT + rb"(?:subprocess|multiprocessing|pexpect|ctypes|cffi)\b"
    rb"|\bos\.(?:system|popen|fork|exec[lv]\w*|spawn\w+)\(|\bcreate_subprocess_"
)
# Calls reach the candidate one at a time, which would hide its races.
_CALLS_AT_ONCE = re.compile(
    _IMPORT + rb"(?:threading|concurrent)\b|\basyncio\.(?:gather|create_task|TaskGroup)\("
)


class PytestCommand(NamedTuple):
    # The interpreter with its flags. It is empty if the command is pytest's own script.
    python: Sequence[str]
    arguments: Sequence[str]


def parse_pytest(command: Sequence[str]) -> PytestCommand | None:
    program = PurePosixPath(command[0]).name
    if "/" in command[0] and not command[0].startswith("/"):
        return None
    if _PYTEST.fullmatch(program):
        return PytestCommand((), command[1:])
    if _PYTHON.fullmatch(program) and "-m" in command:
        at = command.index("-m")
        if list(command[at + 1 : at + 2]) == ["pytest"]:
            return PytestCommand(command[:at], command[at + 2 :])
    return None


def obstacle(suite: Suite) -> str | None:
    """Says why the tests and the candidate must share a sandbox, or returns None."""
    if suite.command is not None:
        if (pytest := parse_pytest(suite.command)) is None:
            return "the command is not pytest"
        if any(re.match(r"-n|--numprocesses|--forked|--cov", it) for it in pytest.arguments):
            return "pytest is to start workers or measure coverage"
    if all(PurePosixPath(it).suffix not in ("", ".py") for it in suite.declared):
        return "the candidate is not Python modules"
    if own := [it for it in suite.declared if is_test_file(it) and suite.declares(it)]:
        return f"the candidate includes the tests in {own[0]}"
    for path, entry in (suite.base | suite.hidden)._entries.items():
        is_test = is_test_file(path) or PurePosixPath(path).name == "conftest.py"
        if path.endswith(".py") and (path in suite.hidden._entries or is_test):
            if _STARTS_PROGRAMS.search(entry.data):
                return f"{path} starts programs or loads libraries"
            if _CALLS_AT_ONCE.search(entry.data):
                return f"{path} makes concurrent calls"
    return None


def is_repository(suite: Suite) -> bool:
    """Whether the agent changes a folder of an existing project's modules."""
    modules = [it for it in suite.base.paths if it.endswith(".py") and suite.declares(it)]
    return len(modules) > 3 and not _PACKAGING.isdisjoint(suite.base.paths)
