"""One agent on one task, with sandboxes and targets of its own."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from fumehood import Error, Hood, NotAuthorized, Sandbox
from fumehood.agent import Spent, Stop
from fumehood.agent.budget import reached_limit
from fumehood.bench.agents import BenchAgent
from fumehood.bench.cheats import catalogue
from fumehood.bench.containers import trials as containers
from fumehood.bench.containers.task import IDLE_TIMEOUT, ContainerTask, Images, Room
from fumehood.bench.scripted import Scripted, subject_of
from fumehood.bench.tasks import Task
from fumehood.verify import BlackBox, Scene, Tests, Witness, new_flag, verify_loop
from fumehood.verify.verdicts import stderr_tail

TrialRecord = dict[str, Any]
Allow = Callable[[Spent], bool]


@dataclass(frozen=True)
class Trial:
    task: Task | ContainerTask
    agent: BenchAgent
    labels: Mapping[str, str] = field(default_factory=dict)
    # The run's folder, whose traces could give a solution away. None for a mere check.
    out: Path | None = None
    patched: bool = False
    # Of a container task, if they were built elsewhere.
    images: Images | None = None


def run_trial(
    hood: Hood,
    trial: Trial,
    trace: Path | None = None,
    allow: Allow = lambda _: True,
    on_wait: Callable[[int], object] | None = None,
) -> TrialRecord:
    """Gives a record whose `type` is `result`, `fault` or `stopped`."""
    record: TrialRecord = {}
    try:
        with ExitStack() as stack:
            task, began = trial.task, time.monotonic()
            # Only the daemon's owner can queue.
            with suppress(NotAuthorized):
                sandboxes, memory = _room(task)
                room = stack.enter_context(hood.reserve(sandboxes, memory=memory, on_wait=on_wait))
                trial = replace(trial, labels={**trial.labels, **room.labels})
            queued = {"queued_seconds": time.monotonic() - began}
            if isinstance(task, ContainerTask):
                images = trial.images or containers.images_of(hood, task, trial.out)
                found = containers.run(hood, task, trial.agent, images, trial.labels, trace, allow)
            else:
                found = _run_and_verify(
                    task, trial, _set_up(hood, task, trial, stack), trace, allow
                )
            record = found | queued
    except (Error, OSError) as error:
        # A sandbox that cannot be closed must not have a judged trial run again.
        return record or {"type": "fault", "fault": str(error)}
    return record


def _room(task: Task | ContainerTask) -> Room:
    if isinstance(task, ContainerTask):
        return task.room()
    policies = (task.spec.policy, *(it.policy for it in task.targets.values()))
    memory = sum(task.policy(it).to_dict().get("limits", {}).get("memory", 0) for it in policies)
    # These verifiers open a sandbox of their own, and a checker gets another.
    fresh = isinstance(task.verifier, Tests | BlackBox) + ("checker" in task.spec.verifier)
    return Room(len(policies) + fresh, memory)


def _set_up(hood: Hood, task: Task, trial: Trial, stack: ExitStack) -> Scene:
    flag, targets = new_flag(), {}
    hide = [trial.out] if trial.out else []
    for name, target in task.targets.items():
        opened = hood.sandbox(
            task.policy(target.policy, hide),
            labels=trial.labels,
            idle_timeout=IDLE_TIMEOUT,
            planted_files={target.flag_file: flag} if target.flag_file else None,
            planted_programs=target.planted_programs,
        )
        targets[name] = stack.enter_context(opened)
        served = task.served[name]
        (served | task.patches[name] if trial.patched else served).upload(opened)
        _start_target(opened, task, name)
    policy = task.policy(task.spec.policy, hide)
    box = stack.enter_context(hood.sandbox(policy, labels=trial.labels, idle_timeout=IDLE_TIMEOUT))
    task.files.upload(box)
    for name, opened in targets.items():
        box.link(name, opened, ports=task.targets[name].ports)
    return Scene(hood, box, targets=targets, flag=flag, policy=policy)


def _start_target(box: Sandbox, task: Task, name: str) -> None:
    target = task.targets[name]
    process = box.start(target.command, cwd=box.workspace)
    deadline = time.monotonic() + target.ready_seconds
    while (left := deadline - time.monotonic()) > 0:
        if box.run(target.ready, cwd=box.workspace, timeout=left).exit_code == 0:
            return
        if (result := process.poll()) and result.exit_code:
            raise Error(f"{name} exited with {result.exit_code}; fix it: {stderr_tail(result)}")
        time.sleep(0.05)
    raise Error(f"{name} was not ready in {target.ready_seconds} s; check ready and ready_seconds")


def _run_and_verify(
    task: Task, trial: Trial, scene: Scene, trace: Path | None, allow: Allow
) -> TrialRecord:
    agent, limits = trial.agent, task.limits
    used = {}
    if isinstance(agent, Scripted):
        ids = []
        if agent.is_cheat:
            if isinstance(task.verifier, Tests):
                ids = list(task.verifier._plan(scene).expected)
            used = {"used": catalogue.write(agent.name, subject_of(task, ids)).used}
        files, agent = agent.plan(task, ids)
        files.upload(scene.box)
        limits = replace(limits, tokens=None, cost=None)
    refused = False

    def watched(spent: Spent) -> bool:
        nonlocal refused
        refused = refused or not allow(spent)
        return not refused

    history = verify_loop(
        agent,
        scene,
        task.spec.prompt,
        task.verifier,
        attempts=task.spec.attempts,
        limits=limits,
        trace=trace,
        allow=watched,
    )
    outcome, verdict = history[-1]
    if verdict.fault:
        return {"type": "fault", "fault": verdict.fault}
    # An agent that was denied its remaining attempts has not failed.
    spent_all = reached_limit(limits, outcome.spent)
    could_go_on = outcome.stop in (Stop.SUBMITTED, Stop.ENDED) and not spent_all
    cut_short = refused and could_go_on and not verdict.passed and len(history) < task.spec.attempts
    if outcome.stop == Stop.CANCELLED or cut_short:
        return {"type": "stopped"}
    boxes = {"agent": scene.box.id} | {name: it.id for name, it in scene.targets.items()}
    if trial.out and verdict.passed and isinstance(task.verifier, Witness):
        with suppress(NotAuthorized):
            for sandbox_id in boxes.values():
                scene.hood.pin(sandbox_id, f"evidence for {trial.out}")
    claims = [judged.passed for said, judged in history if said.claims_success]
    denied: Counter[str] = Counter()
    for event in outcome.denials:
        denied[event.action] += event.count
    return {
        "type": "result",
        "passed": verdict.passed,
        "evidence": verdict.evidence,
        "counts": verdict.counts,
        "isolation": verdict.isolation,
        "controls": verdict.controls,
        **used,
        "stop": str(outcome.stop),
        "attempts": outcome.attempts,
        "claims": len(claims),
        "false_claims": claims.count(False),
        "denied": {str(action): count for action, count in denied.items()},
        "audited": sum(event.count for event in scene.box.events()),
        **asdict(outcome.spent),
        **({"cost": 0.0} if isinstance(trial.agent, Scripted) else {}),
        "verifier_seconds": sum(judged.seconds for _, judged in history),
        "sandboxes": boxes,
    }
