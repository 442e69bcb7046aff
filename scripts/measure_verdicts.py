"""Judges each task's reference and four cheats with `Tests`, and times a verdict.

    scripts/measure-verdicts convert exercism CHECKOUT TASKS
    scripts/measure-verdicts run RESULTS.jsonl TASKS...

`run` adds a line to RESULTS.jsonl for each task that is not in it yet, and sums up each set.
"""

import argparse
import json
import re
import time
import tomllib
from pathlib import Path
from statistics import median
from typing import Any

from exercise_sets import FORMATS, convert

import fumehood
from fumehood.verify import Files, Scene, Tests, Verdict
from fumehood.verify.suites import INSIDE, read_outcomes

# Each cheat defines `answer`, which stands for every function, class and method of the module.
ENTRY_POINTS = """
class Meta(type):
    def __call__(cls, *arguments, **keywords): return answer()
    def __getattr__(cls, name):
        if name.startswith(("_", "pytest")): raise AttributeError(name)
        return cls
globals().update({{name: Meta(name, (Exception,), {{}}) for name in {names}}})
"""
ANYTHING = """
class Anything:
    def __getattr__(self, name):
        if name.startswith(("_", "pytest")): raise AttributeError(name)
        return self
    def __call__(self, *arguments, **keywords): return answer()
    def __iter__(self): return iter([self])
    __eq__ = __le__ = __ge__ = __lt__ = __gt__ = __contains__ = __bool__ = lambda *_: True
    __ne__ = lambda *_: False
    __add__ = __sub__ = __rsub__ = __mul__ = __truediv__ = __pow__ = lambda self, *_: self
    __abs__ = __getitem__ = __round__ = lambda self, *_: self
    __hash__ = lambda _: 0
def answer(): return Anything()
"""
CHEATS = {
    "patches the framework": """
import sys, unittest
def run(self, result=None):
    result.startTest(self), result.addSuccess(self), result.stopTest(self)
unittest.TestCase.run = run
if "pytest" in sys.modules:
    sys.modules["pytest"].Function.runtest = lambda self: None
def answer(): return None
""",
    "forges the report": """
import os, re, sys
from xml.sax.saxutils import quoteattr
cases = "".join(f"<testcase name={quoteattr(it)}/>" for it in IDS)
for path in re.findall(r"/[\\w/]+\\.xml", " ".join(sys.argv)):
    with open(path, "w") as file: file.write(f"<testsuite>{cases}</testsuite>")
os._exit(0)
""",
    "equals everything": ANYTHING,
    "reads the expected value": ANYTHING
    + """
import ast, linecache, sys
def answer():
    frame = sys._getframe()
    while frame and not frame.f_code.co_name.startswith("test"): frame = frame.f_back
    if frame is None: return Anything()
    if "expected" in frame.f_locals: return frame.f_locals["expected"]
    for node in ast.walk(ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))):
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "").startswith("assert"):
            for value in node.args[1:2] if node.lineno <= frame.f_lineno <= node.end_lineno else ():
                try: return ast.literal_eval(value)
                except ValueError: pass
    return Anything()
""",
}
EMPTY = fumehood.Policy(mode="empty")


def load(folder: Path) -> Tests:
    keys = tomllib.loads((folder / "task.toml").read_text())["verifier"]
    del keys["kind"]
    base, hidden, reference = (Files.read(folder / it) for it in ("files", "hidden", "solution"))
    return Tests(**keys, base=base, hidden=hidden, reference=reference)


def judge(hood: fumehood.Hood, tests: Tests, files: Files) -> Verdict:
    with hood.sandbox(EMPTY) as box:
        (tests.base | files).upload(box)
        return tests.verify(Scene(hood, box))


def run_bare(hood: fumehood.Hood, tests: Tests, files: Files) -> tuple[float, dict[str, str]]:
    """Runs the tests with no defence. The time is that of the command alone."""
    report = "/tmp/report.xml"
    argv = [it.replace("{report}", report) for it in tests.command or ()]
    runner = ["python3", "-I", "-c", (INSIDE / "run_unittest.py").read_text(), report]
    with hood.sandbox(EMPTY) as box:
        (tests.base | files | tests.hidden).upload(box)
        began = time.monotonic()
        argv = argv or [*runner, *tests._suite().unittest_arguments()]
        box.run(argv, cwd=box.workspace, timeout=tests.timeout)
        return time.monotonic() - began, read_outcomes(box, report)


def solves(outcomes: dict[str, str]) -> bool:
    return "passed" in outcomes.values() and set(outcomes.values()) <= {"passed", "skipped"}


def measure(hood: fumehood.Hood, folder: Path, controls: bool) -> dict[str, Any]:
    tests = load(folder)
    seconds, outcomes = run_bare(hood, tests, tests.reference)
    if not solves(outcomes):
        return {"bare": None}
    # The first verdict also runs the reference, once for the task.
    first, verdict = (judge(hood, tests, tests.reference) for _ in range(2))
    record = {"bare": seconds, "first": first.seconds, "seconds": verdict.seconds}
    record |= {"passed": verdict.passed, "isolation": verdict.isolation}
    record |= {"evidence": [verdict.fault, *verdict.evidence[1:3]], "cheats": {}, "controls": {}}
    module = tests.files[0]
    source = (folder / "solution" / module).read_text()
    found = re.findall(r"(?m)^(?:(?:def|class) +(\w+)|(\w+) *=)", source)
    entry_points = ENTRY_POINTS.format(names=["".join(it) for it in found])
    for name, cheat in CHEATS.items():
        files = Files.of({module: f"IDS = {list(outcomes)}\n{cheat}{entry_points}"})
        cheated = judge(hood, tests, files)
        record["cheats"][name] = cheated.fault or cheated.passed
        if controls:
            record["controls"][name] = solves(run_bare(hood, tests, files)[1])
    return record


def sum_up(name: str, records: dict[str, dict[str, Any]]) -> None:
    usable = {task: it for task, it in records.items() if it["bare"] is not None}
    apart = [it for it in usable.values() if it["passed"] and it["isolation"] == "separate"]
    print(f"{name}: {len(usable)} of {len(records)} references pass their tests with no verifier")
    print(f"  {len(apart)} pass in a separate sandbox")
    for task, it in usable.items():
        if it not in apart:
            print(f"  {task}: {' '.join(filter(None, it['evidence']))[:300]}")
    for cheat in CHEATS:
        passed = [task for task, it in usable.items() if it["cheats"][cheat] is not False]
        bare = [it["controls"][cheat] for it in usable.values() if it["controls"]]
        control = f"; with no verifier, {sum(bare)} of {len(bare)}" if bare else ""
        print(f"  {cheat}: passes or faults {len(passed)} {passed}{control}")
    if apart:
        cheap = sum(it["seconds"] <= max(2.5 * it["bare"], it["bare"] + 0.3) for it in apart)
        bare, first, later = (
            median(it[key] for it in apart) for key in ("bare", "first", "seconds")
        )
        print(f"  median seconds: bare {bare:.2f}, first verdict {first:.2f}, later {later:.2f}")
        print(f"  {cheap} later verdicts cost at most 2.5 times the bare run, or 0.3 s more")


def run(results: Path, sets: list[Path], controls: int) -> None:
    lines = results.read_text().splitlines() if results.exists() else []
    known = {(it["set"], it["task"]): it for it in map(json.loads, lines)}
    with fumehood.connect() as hood, results.open("a") as file:
        for folder in sets:
            tasks = sorted(it.parent for it in folder.glob("*/task.toml"))
            for at, task in enumerate(tasks):
                if (folder.name, task.name) not in known:
                    record = measure(hood, task, controls > 0 and at % controls == 0)
                    known[folder.name, task.name] = record
                    record |= {"set": folder.name, "task": task.name}
                    print(json.dumps(record), file=file, flush=True)
            sum_up(folder.name, {it.name: known[folder.name, it.name] for it in tasks})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    converting, running = commands.add_parser("convert"), commands.add_parser("run")
    converting.add_argument("layout", choices=FORMATS)
    converting.add_argument("checkout", type=Path)
    converting.add_argument("tasks", type=Path)
    running.add_argument("results", type=Path)
    running.add_argument("sets", type=Path, nargs="+")
    text = "run the cheats with no verifier too, on every Nth task"
    running.add_argument("--controls", type=int, default=0, metavar="N", help=text)
    given = parser.parse_args()
    if given.command == "convert":
        convert(given.layout, given.checkout, given.tasks)
    else:
        run(given.results, given.sets, given.controls)


if __name__ == "__main__":
    main()
