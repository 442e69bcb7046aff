"""Runs the tests and the candidate in one sandbox, and then the controls in another."""

import re
from collections.abc import Collection
from functools import partial
from secrets import token_hex

from fumehood import Ended, Error
from fumehood.verify.controls import Control, Controls, Finding, Results
from fumehood.verify.files import Files, upload_candidate
from fumehood.verify.suites import INSIDE, Run, Suite, read_outcomes
from fumehood.verify.verdicts import Scene, describe_failure, stderr_tail


def run(scene: Scene, suite: Suite, files: Files) -> Run:
    """`files` is the whole workspace: the base, the candidate, and the hidden files on top."""
    report = f"/tmp/{token_hex(16)}.xml"
    argv = [word.replace("{report}", report) for word in suite.command or ()]
    runner = (INSIDE / "run_unittest.py").read_text()
    argv = argv or ["python3", "-I", "-c", runner, report, *suite.unittest_arguments()]
    with scene.fresh() as box:
        upload_candidate(files, box)
        result = box.run(argv, cwd=box.workspace, timeout=suite.timeout)
        # A program in the workspace may be missing by the agent's own doing.
        is_local = "/" in argv[0] and not argv[0].startswith("/")
        if result.ended == Ended.NOT_STARTED and not is_local:
            raise Error(f"{argv[0]} did not start; install it, or grant it in the policy")
        outcomes = read_outcomes(box, report)
    ending = describe_failure(result)
    problems = [f"the tests {ending}"] if ending else []
    return Run(
        sandbox_id=box.id, outcomes=outcomes, problems=problems, details=[stderr_tail(result)]
    )


def controls_for(suite: Suite, ids: Collection[str]) -> Controls:
    base = {name: it.data for name, it in suite.base._entries.items() if not it.link}
    tests = {name: it.data for name, it in suite.hidden._entries.items() if not it.link}
    tests |= {
        name: it
        for name, it in base.items()
        if name not in tests and not suite.declares(name) and re.search("(?i)test|spec", name)
    }
    return Controls(tests, base, ids)


def check(scene: Scene, suite: Suite, files: Files, real: Run, controls: Controls) -> Finding:
    """Runs the controls on a candidate that has passed, each time in a fresh sandbox."""

    def run_on(workspace: Files, control: Control) -> Results:
        entries = workspace._entries
        twins = {name: entries[name]._replace(data=it) for name, it in control.files.items()}
        return _results(run(scene, suite, workspace | Files(twins)))

    passed = _results(real).passed
    return controls.check(
        passed,
        partial(run_on, files),
        partial(run_on, suite.solved()) if suite.reference.paths else None,
        lambda: passed <= _results(run(scene, suite, files)).passed,
    )


def _results(done: Run) -> Results:
    states = done.outcomes.items()
    return Results(
        frozenset(name for name, it in states if it == "passed"),
        frozenset(name for name, it in states if it in ("failure", "error")),
    )
