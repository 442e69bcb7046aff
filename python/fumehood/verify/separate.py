"""Runs the tests in one sandbox and the candidate in another, and relays their messages.

The two share no folder and no network. The programs at both ends are in `inside/bridge`.
"""

import json
import marshal
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import cache
from importlib.util import MAGIC_NUMBER
from queue import SimpleQueue
from secrets import token_hex
from threading import Event
from typing import Any

from fumehood import Chunk, Ended, Error, Process, Result, Sandbox
from fumehood.agent.validation import raise_if_interrupted
from fumehood.verify.files import Files, upload_candidate
from fumehood.verify.isolation import parse_pytest
from fumehood.verify.layout import divide
from fumehood.verify.suites import INSIDE, Run, Suite, read_outcomes
from fumehood.verify.verdicts import Scene, describe_failure

# As `inside/bridge/driver.py` has them.
_FAULT, _LOST = 78, 79
# The most that one side may have sent and the other not yet read.
_MAX_BACKLOG = 300 << 20
_TAIL = 2000


class _Side:
    """One end of the bridge. What it writes to its standard output is the other's input."""

    other: "_Side"

    def __init__(self, task: Mapping[str, Any]) -> None:
        self._inbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._first = json.dumps({**task, **_bridge()}).encode() + b"\n"
        self._process: Process | None = None
        self._stopped = Event()
        self.received = self._read = 0
        self.errors = b""

    def run(self, box: Sandbox, files: Files, argv: Sequence[str], timeout: float) -> Result:
        try:
            upload_candidate(files, box)
            return box.run_stream(
                argv,
                stdin=self._input(),
                on_start=self._on_start,
                on_output=self._on_output,
                cwd=box.workspace,
                timeout=timeout,
            )
        finally:
            self._inbox.put(None)
            self.other._inbox.put(None)

    def stop(self) -> None:
        self._stopped.set()
        if self._process:
            with suppress(Error):
                self._process.kill()

    def _on_start(self, process: Process) -> None:
        self._process = process
        if self._stopped.is_set():
            self.stop()

    def _input(self) -> Iterator[bytes]:
        yield self._first
        while (data := self._inbox.get()) is not None:
            self._read += len(data)
            yield data

    def _on_output(self, chunk: Chunk) -> None:
        if chunk.stream != "stdout":
            self.errors = (self.errors + chunk.data)[-_TAIL:]
        elif self.other.received - self.other._read > _MAX_BACKLOG:
            self.stop()
        else:
            self.other.received += len(chunk.data)
            self.other._inbox.put(chunk.data)

    @property
    def tail(self) -> str:
        return self.errors.decode(errors="replace").strip()


def run(scene: Scene, suite: Suite, files: Files) -> Run:
    """`files` is the whole workspace: the base, the candidate, and the hidden files on top."""
    layout, report = divide(suite, files), f"/tmp/{token_hex(16)}.xml"
    command = [word.replace("{report}", report) for word in suite.command or ()]
    pytest = parse_pytest(command) if command else None
    python = (pytest.python or ["python3"]) if pytest else ["python3", "-I"]
    script = command[0] if pytest and not pytest.python else ""
    argv = [*python, "-c", "import sys; exec(sys.argv[1])", _bridge()["sources"]["boot"], script]
    settings = {
        "side": "driver",
        "report": report,
        "names": suite.unittest_arguments(),
        "pytest": list(pytest.arguments) if pytest else None,
        "path_has_workspace": bool(pytest and pytest.python),
    }
    tests = _Side(layout.for_tests | settings)
    candidate = _Side(layout.for_candidate | {"side": "candidate"})
    tests.other, candidate.other = candidate, tests
    with ExitStack() as stack:
        box, other = stack.enter_context(scene.fresh()), stack.enter_context(scene.fresh())
        pool = stack.enter_context(ThreadPoolExecutor(1))
        # The tests' timeout is the one that counts.
        served = pool.submit(candidate.run, other, layout.candidate, argv, 2 * suite.timeout + 60)
        try:
            result = tests.run(box, layout.tests, argv, suite.timeout)
        finally:
            candidate.stop()
        ending = served.result()
        if ending.ended == Ended.LOST:
            raise_if_interrupted(ending)
        if result.ended == Ended.NOT_STARTED:
            raise Error(f"{argv[0]} did not start; install it, or grant it in the policy")
        outcomes = read_outcomes(box, report)
    failure, last_line = describe_failure(result), tests.tail.rpartition("\n")[2]
    status = result.exit_code if result.ended == Ended.EXITED else None
    if status == _FAULT and not candidate.received:
        raise Error(last_line)
    if layout.is_self_contained and not candidate.received:
        raise Error(f"the tests never imported the candidate; fix them: {tests.tail[-400:]}")
    details = [tests.tail[-800:]]
    if status == _LOST:
        failure = f"lost the candidate: {last_line}"
        details += [f"the candidate ended as {ending.ended}: {candidate.tail[-400:]}"]
    problems = [f"the tests {failure}"] if failure else []
    return Run(sandbox_id=box.id, outcomes=outcomes, problems=problems, details=details)


@cache
def _bridge() -> dict[str, Any]:
    paths = [*(INSIDE / "bridge").glob("*.py"), INSIDE / "run_unittest.py"]
    sources = {path.stem: path.read_text() for path in paths}
    compiled = {
        name: marshal.dumps(compile(text, f"<fumehood {name}>", "exec", optimize=0)).hex()
        for name, text in sources.items()
    }
    return {"sources": sources, "compiled": compiled, "magic": MAGIC_NUMBER.hex()}
