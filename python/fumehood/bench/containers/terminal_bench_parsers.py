"""Reads the tests' output as Terminal-Bench does. An empty result means that there is none."""

import re
from collections.abc import Callable
from functools import partial

_PASSES = {"PASSED": True, "XFAIL": True, "SKIPPED": True}
_PASSES |= {"FAILED": False, "XPASS": False, "ERROR": False}
_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def _pytest(output: str) -> dict[str, bool]:
    parts = re.split(r"(?i)=\s*short test summary info\s*=", _COLOURS.sub("", output), maxsplit=1)
    found: dict[str, bool] = {}
    for line in "".join(parts[1:]).splitlines():
        words = (line.rsplit(" - ", 1)[0] if line.startswith("FAILED") else line).split(maxsplit=1)
        if len(words) == 2 and (status := words[0].strip(":")) in _PASSES:
            name = words[1].strip().split("::", 1)[-1]
            # Unlike Terminal-Bench's, a later pass of the same name does not undo a failure.
            found[name] = found.get(name, True) and _PASSES[status]
    return found


def _between_markers(name: str, success: str, output: str) -> dict[str, bool]:
    _, started, rest = output.partition(f"{name} results starts here")
    block, ended, _ = rest.rpartition(f"{name} results ends here")
    return {"tests": block.strip() == success} if started and ended else {}


PARSERS: dict[str, Callable[[str], dict[str, bool]]] = {
    "pytest": _pytest,
    "swebench": partial(_between_markers, "SWEBench", "PASSED"),
    "sweperf": partial(_between_markers, "SWE-Perf", "PASSED"),
    "mlebench": partial(_between_markers, "MLEBench", "ALL TESTS PASSED"),
}
