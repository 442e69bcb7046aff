"""Runs the tests and the candidate in one sandbox."""

from secrets import token_hex

from fumehood import Ended, Error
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
