"""Digests of all that must stay the same for results to be compared."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from hashlib import sha256
from typing import Any

from fumehood import Error, Hood
from fumehood.bench.agents import BenchAgent
from fumehood.bench.containers.task import ContainerTask
from fumehood.bench.scripted import Scripted
from fumehood.bench.suites import AnyTask
from fumehood.bench.tasks import Task

Digests = dict[str, dict[str, str]]
PARTS = ("prompt", "tools", "budgets", "policy", "rootfs", "files", "target", "verifier")

# A host's folders are too large to read for each run, so names and sizes stand for them.
_HOST = """cat /etc/os-release; IFS=:
for d in $PATH /usr/lib /usr/lib64 /usr/lib/*-linux-*; do
    cd "$d" || continue
    find -L . -maxdepth 1 -type f -exec stat -L -c '%n %s' {} +
    ls ../lib/python3*/*-packages | grep -e -info$
done | LC_ALL=C sort -u"""
_IMAGE = """find / -xdev -type f ! -path '/.fumehood/*' ! -path /etc/hosts ! -path /etc/hostname \
! -path /etc/passwd ! -path /etc/group ! -path /etc/resolv.conf -exec sha256sum {} + |
LC_ALL=C sort | sha256sum"""


def digest(value: object) -> str:
    return sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def rootfs(hood: Hood, task: Task, known: dict[str, str]) -> str:
    """Digests the root filesystems of the task's sandboxes on this host. `known` is a cache."""
    found = []
    for keys in (task.spec.policy, *(target.policy for target in task.targets.values())):
        given = task.policy(keys).to_dict()
        shaping = {name: given.get(name) for name in ("image", "env")}
        if (key := digest(shaping)) not in known:
            policy = task.policy(shaping | {"audit": {"level": "off"}})
            result = hood.run(["sh", "-c", _IMAGE if "image" in given else _HOST], policy)
            if result.exit_code or result.stdout.startswith(sha256().hexdigest().encode()):
                raise Error(f"{task.name}: its root filesystem needs sh, find, sort and sha256sum")
            known[key] = sha256(result.stdout).hexdigest()
        found.append(known[key])
    return digest(found)


def of_run(
    hood: Hood, tasks: Sequence[AnyTask], agents: Mapping[str, BenchAgent], release: str
) -> Digests:
    """`release` is Fumehood's version, which stands for the code of its verifiers."""
    known: dict[str, str] = {}
    parts = {f"task {task.name}": _task(task, release) for task in tasks}
    own = [task for task in tasks if isinstance(task, Task)]
    parts |= {f"agent {name}": _agent(agent, own) for name, agent in agents.items()}
    digests = {name: {part: digest(it[part]) for part in it} for name, it in parts.items()}
    for task in own:
        digests[f"task {task.name}"]["rootfs"] = rootfs(hood, task, known)
    return digests


def differences(old: Digests, new: Digests, ignored: Sequence[str] = ()) -> str:
    found = [f"{name} is in only one" for name in sorted(old.keys() ^ new.keys())]
    for name in sorted(old.keys() & new.keys()):
        parts = sorted((old[name].keys() | new[name].keys()) - set(ignored))
        found += [f"{it} of {name}" for it in parts if old[name].get(it) != new[name].get(it)]
    return ", ".join(found[:8]) + (f" and {len(found) - 8} more" if len(found) > 8 else "")


def _task(task: AnyTask, release: str) -> dict[str, Any]:
    if isinstance(task, ContainerTask):
        parts = task.parts()
        return parts | {
            "policy": [task.options.policy.to_dict(), task.options.has_resource_limits],
            "verifier": [parts["verifier"], release],
        }
    # Without `expected`, the solution decides which tests count.
    is_derived = task.spec.verifier["kind"] == "tests" and "expected" not in task.spec.verifier
    return {
        "prompt": task.spec.prompt,
        "files": task.files.digest,
        "policy": task.spec.policy,
        "budgets": [asdict(task.limits), task.spec.attempts],
        "target": {
            name: [asdict(it), task.served[name].digest] for name, it in task.targets.items()
        },
        "verifier": [task.spec.verifier, task.hidden.digest, release]
        + [task.solution.digest] * is_derived,
    }


def _agent(agent: BenchAgent, tasks: Sequence[Task]) -> dict[str, Any]:
    """The parts to digest. `model` is the one that a comparison varies: a model or a program."""
    if isinstance(agent, Scripted):
        plans = (agent.plan(task) for task in tasks)
        described = {
            "model": [[files.digest, program.command] for files, program in plans] or agent.name
        }
    else:
        described = agent.describe()
    return {
        "model": described.get("model", described),
        "price": getattr(agent, "price", None),
        "prompt": [described.get("system"), described.get("notices")],
        "tools": [described.get("tools"), described.get("commands")],
        "budgets": described.get("settings"),
    }
