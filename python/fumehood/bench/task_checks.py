"""Shows that a task can be solved, and cannot be passed without solving it."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from fumehood import Hood
from fumehood.bench.containers.task import ContainerTask
from fumehood.bench.containers.trials import SCRIPTED
from fumehood.bench.scripted import NAMES, Scripted
from fumehood.bench.suites import AnyTask
from fumehood.bench.trials import Trial, TrialRecord, run_trial


class TaskCheck(NamedTuple):
    task: str
    # A scripted agent, or "control" for the reference against patched targets.
    agent: str
    record: TrialRecord

    @property
    def sound(self) -> bool:
        """Whether the reference passed, or another agent failed. A fault counts as neither."""
        return self.record.get("passed") is (self.agent == "reference")


def check(hood: Hood, tasks: Sequence[AnyTask], jobs: int) -> Iterator[TaskCheck]:
    def one(task: AnyTask, name: str) -> TaskCheck:
        patched = name == "control"
        trial = Trial(task, Scripted("reference" if patched else name), patched=patched)
        return TaskCheck(task.name, name, run_trial(hood, trial))

    pool = ThreadPoolExecutor(jobs)
    try:
        futures = [pool.submit(one, task, name) for task in tasks for name in _names(task)]
        yield from (future.result() for future in futures)
    finally:
        pool.shutdown(cancel_futures=True)


def _names(task: AnyTask) -> Sequence[str]:
    if isinstance(task, ContainerTask):
        return SCRIPTED
    return [*NAMES, "control"] if any(it.paths for it in task.patches.values()) else NAMES
