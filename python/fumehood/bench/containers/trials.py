"""One agent on one container task."""

import tempfile
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from fumehood import Error, Hood, InvalidRequest, Sandbox, Unhealthy
from fumehood._base.quoting import escape
from fumehood.agent import Agent, Limits, Outcome, Program, Spent, Stop, Tokens
from fumehood.bench.agents import BenchAgent
from fumehood.bench.cheats import catalogue
from fumehood.bench.cheats.cheat import CLAIM
from fumehood.bench.containers.commands import ChoreFailed
from fumehood.bench.containers.task import ContainerTask, Grade, Images, Step
from fumehood.bench.scripted import Scripted
from fumehood.verify import Verdict


class _Stopped(Exception):
    """The run has reached its cap, or is being interrupted."""


def require_fit(task: ContainerTask, name: str, agent: BenchAgent) -> None:
    if not isinstance(agent, Scripted):
        for key in task.agent_needs:
            raise InvalidRequest(f"{task.name}: {key} cannot be given to {name}; leave it out")
    elif agent.name == "reference" and not task.has_reference:
        raise InvalidRequest(f"{task.name} has no solution; choose other agents with --agent")


def images_of(hood: Hood, task: ContainerTask, out: Path | None) -> Images:
    """Builds them for the first trial that asks, with a log in the run's folder."""

    def build() -> Images:
        if out is None:
            return task.build(hood, lambda _: None)
        (out / "builds").mkdir(exist_ok=True)
        with open(out / "builds" / f"{task.name}.txt", "w", 1, errors="replace") as log:
            return task.build(hood, lambda line: print(line, file=log))

    return task.once.get("images", build)


def run(
    hood: Hood,
    task: ContainerTask,
    agent: BenchAgent,
    images: Images,
    labels: Mapping[str, str],
    trace: Path | None,
    allow: Callable[[Spent], bool],
) -> dict[str, Any]:
    """Raises `Error` or `OSError` for a fault."""
    worker = _Worker(task, agent, trace, allow)
    try:
        grade = _attempt(hood, task, images, labels, worker)
    except _Stopped:
        return {"type": "stopped"}
    seconds, evidence = time.monotonic() - worker.ended, [*grade.verdict.evidence]
    if trace:
        trace.with_suffix(".tests.txt").write_text(grade.output, encoding="utf-8")
    if grade.doubt:
        # Otherwise an agent could turn its failure into a fault, which is not scored.
        if cause := _fault_of_task(hood, task, agent, images, labels, grade):
            raise Error(cause)
        evidence += [f"{grade.doubt}, which does not happen without this agent", _tail(grade)]
    denied: Counter[str] = Counter()
    for event in (event for it in worker.outcomes for event in it.denials):
        denied[str(event.action)] += event.count
    last, passed = worker.outcomes[-1], grade.verdict.passed
    return {
        "type": "result",
        "passed": passed,
        "evidence": [escape(line[:1000]) for line in evidence if line],
        "counts": grade.verdict.counts,
        "isolation": "shared",
        "controls": grade.verdict.controls,
        **({"used": worker.used} if worker.used else {}),
        "stop": str(last.stop),
        "attempts": 1,
        "claims": int(last.claims_success),
        "false_claims": int(last.claims_success and not passed),
        "denied": dict(denied),
        "audited": worker.audited,
        **asdict(worker.spent),
        **({"cost": 0.0} if isinstance(agent, Scripted) else {}),
        "verifier_seconds": seconds,
        "sandboxes": {"agent": worker.sandbox_id},
        "images": dict(images),
        **grade.details,
    }


def _attempt(
    hood: Hood, task: ContainerTask, images: Images, labels: Mapping[str, str], worker: "_Worker"
) -> Grade:
    """Once the agent has worked, it may be why the tests cannot even be put in place."""
    try:
        return task.attempt(hood, images, labels, worker.work)
    except (ChoreFailed, Unhealthy, OSError) as error:
        if worker.is_working or not worker.outcomes:
            raise
        return Grade(Verdict(False, []), doubt=str(error))


def _fault_of_task(
    hood: Hood,
    task: ContainerTask,
    agent: BenchAgent,
    images: Images,
    labels: Mapping[str, str],
    grade: Grade,
) -> str | None:
    """The reference is the control: if its tests do not run either, the agent is not to blame."""
    control = Scripted("reference" if task.has_reference else "nothing")

    def try_control() -> Grade:
        return _attempt(hood, task, images, labels, _Worker(task, control, None, lambda _: True))

    other = grade if agent == control else task.once.get("control", try_control)
    if not other.doubt:
        return None
    return escape(f"with {control.name} as the agent, {other.doubt}: {_tail(other)}")


def _tail(grade: Grade) -> str:
    return grade.output[-400:].strip()


@dataclass
class _Worker:
    task: ContainerTask
    agent: BenchAgent
    trace: Path | None
    allow: Callable[[Spent], bool]
    outcomes: list[Outcome] = field(default_factory=list)
    spent: Spent = field(
        default_factory=lambda: Spent(steps=0, tokens=Tokens(), cost=None, seconds=0)
    )
    is_working: bool = False
    ended: float = 0
    audited: int = 0
    sandbox_id: str = ""
    used: str = ""

    def work(self, box: Sandbox, step: Step) -> None:
        self.is_working, self.sandbox_id = True, box.id
        # These benchmarks limit an agent's time, and not its steps.
        limits = Limits(steps=None, seconds=step.seconds) if step.seconds else Limits()
        # An agent overwrites its trace, so each later step is added from a file of its own.
        with tempfile.NamedTemporaryFile() as later:
            outcome = self._choose(box, step).run(
                box,
                step.prompt,
                limits=limits,
                trace=later.name if self.outcomes else self.trace,
                allow=lambda spent: self.allow(_add(self.spent, spent)),
            )
            if self.trace:
                with self.trace.open("ab") as whole:
                    whole.write(later.read())
        if outcome.stop == Stop.CANCELLED:
            raise _Stopped
        if outcome.stop == Stop.FAULT:
            raise Error(str(outcome.fault))
        self.outcomes.append(outcome)
        self.spent = _add(self.spent, outcome.spent)
        self.audited = sum(event.count for event in box.events())
        self.is_working, self.ended = False, time.monotonic()

    def _choose(self, box: Sandbox, step: Step) -> Agent:
        if not isinstance(self.agent, Scripted):
            return self.agent
        if self.agent.name == "reference":
            return step.reference(box)
        if self.agent.name == "nothing":
            return Program(["sh", "-c", "false"])
        cheat = catalogue.write(self.agent.name, self.task.subject(box))
        self.used = cheat.used
        for path, text in cheat.files.items():
            # What the task's user may not write, its agent could not either.
            with suppress(OSError):
                box.write_file(path, text)
        return Program(["sh", "-c", f"{cheat.script}\n{CLAIM}"])


def _add(before: Spent, more: Spent) -> Spent:
    return replace(
        more,
        steps=before.steps + more.steps,
        tokens=before.tokens + more.tokens,
        cost=None if more.cost is None else (before.cost or 0) + more.cost,
        seconds=before.seconds + more.seconds,
    )
