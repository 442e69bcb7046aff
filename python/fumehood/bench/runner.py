"""Runs the trials that a run's log still lacks, under one spending cap."""

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from importlib.metadata import version
from pathlib import Path
from threading import Event, Lock
from typing import Any

from fumehood import Hood, InvalidRequest
from fumehood.agent import Loop, Spent
from fumehood.bench import digests
from fumehood.bench.agents import BenchAgent, is_scripted
from fumehood.bench.containers.task import ContainerTask
from fumehood.bench.containers.trials import require_fit
from fumehood.bench.run_log import RunLog, TrialKey
from fumehood.bench.scripted import Scripted
from fumehood.bench.suites import AnyTask
from fumehood.bench.trials import Allow, Trial, TrialRecord

# Runs a trial. Its last argument is the dollars that are left.
Executor = Callable[[Trial, Path, Allow, float], TrialRecord]
LABEL = "fumehood.bench"
_TRIES = 3


def build_manifest(
    hood: Hood,
    tasks: Sequence[AnyTask],
    agents: Mapping[str, BenchAgent],
    trials: int,
    cap: float | None,
) -> dict[str, Any]:
    """Returns the run's manifest. Refuses now what would otherwise be a fault in every trial."""
    needs_price = cap is not None or any(task.limits.cost is not None for task in tasks)
    for name, agent in agents.items():
        for task in tasks:
            if isinstance(task, ContainerTask):
                require_fit(task, name, agent)
        if isinstance(agent, Loop):
            agent.model._key()
            if needs_price and agent.price is None:
                raise InvalidRequest(
                    f"a limit on cost needs a price; add {agent.model.name} to --prices"
                )
        elif not isinstance(agent, Scripted) and (
            needs_price or any(task.limits.tokens is not None for task in tasks)
        ):
            raise InvalidRequest(
                f"{name} is a program, whose spending is unknown; limit its seconds"
            )
    return {
        "trials": trials,
        "agents": {name: {"scripted": is_scripted(it)} for name, it in agents.items()},
        "tasks": {task.name: {"verifier": _kind(task)} for task in tasks},
        "digests": digests.of_run(hood, tasks, agents, version("fumehood")),
    }


def _kind(task: AnyTask) -> str:
    return task.kind if isinstance(task, ContainerTask) else task.spec.verifier["kind"]


def run(
    run_log: RunLog,
    tasks: Sequence[AnyTask],
    agents: Mapping[str, BenchAgent],
    execute: Executor,
    *,
    jobs: int,
    cap: float | None = None,
    show: Callable[[TrialRecord], None] = lambda _: None,
) -> None:
    by_name, labels = {task.name: task for task in tasks}, {LABEL: run_log.manifest["id"]}
    left, lock, halt = math.inf if cap is None else cap - run_log.cost, Lock(), Event()

    def attempt(key: TrialKey) -> TrialRecord:
        start, charged = run_log.begin(key), 0.0

        def charge(cost: float | None) -> bool:
            nonlocal left, charged
            with lock:
                more = max((cost or 0) - charged, 0)
                left, charged = left - more, charged + more
                return left > 0 and not halt.is_set()

        def allow(spent: Spent) -> bool:
            return charge(spent.cost)

        trial = Trial(by_name[key[1]], agents[key[0]], labels, run_log.folder.resolve())
        record = run_log.end(start, execute(trial, run_log.trace(start), allow, left))
        charge(record.get("cost"))
        return record

    def one(key: TrialKey) -> None:
        for _ in range(_TRIES):
            if left <= 0 or halt.is_set():
                return
            show(record := attempt(key))
            if record["type"] != "lost":
                return

    pool = ThreadPoolExecutor(jobs)
    try:
        for future in as_completed([pool.submit(one, key) for key in run_log.missing]):
            future.result()
    finally:
        halt.set()
        pool.shutdown(cancel_futures=True)
