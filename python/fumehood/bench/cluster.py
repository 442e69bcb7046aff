"""Spreads trials over a Ray cluster, each to the daemon of the node that it lands on."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import fumehood
from fumehood import Error, Hood
from fumehood.bench import digests, shipping
from fumehood.bench.containers.task import ContainerTask, Once
from fumehood.bench.containers.trials import images_of
from fumehood.bench.runner import Executor
from fumehood.bench.trials import Allow, Trial, TrialRecord, run_trial

# A worker serves many trials.
_ROOTS: dict[str, str] = {}


class _Reply(NamedTuple):
    node: str
    # The images that the node lacks. If there are any, the trial has not begun.
    lacking: list[str]
    record: TrialRecord
    # The trace and what lies beside it, by their suffixes.
    files: dict[str, bytes]


@contextmanager
def executor(
    hood: Hood, frozen: digests.Digests, say: Callable[[str], object]
) -> Iterator[Executor]:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError:
        raise Error("Ray is missing; pip install 'fumehood[ray]'") from None
    try:
        # With an address, Ray never starts a cluster of its own.
        ray.init(os.environ.get("RAY_ADDRESS") or "auto", log_to_driver=False, logging_level=40)
    except ConnectionError:
        raise Error("no Ray cluster was found; start one, or set RAY_ADDRESS") from None
    try:
        with tempfile.TemporaryDirectory(prefix="fumehood-") as exports:
            yield _Driver(hood, frozen, say, exports).execute
    finally:
        ray.shutdown()


@dataclass
class _Driver:
    hood: Hood
    frozen: digests.Digests
    say: Callable[[str], object]
    exports: str
    once: Once = field(default_factory=Once)

    def execute(self, trial: Trial, trace: Path, allow: Allow, left: float) -> TrialRecord:
        import ray

        try:
            reply = self._run(trial, left)
        except ray.exceptions.RayTaskError as error:
            return {"type": "fault", "fault": str(error.cause)}
        except ray.exceptions.RayError as error:
            return {"type": "lost", "fault": f"its node was lost: {type(error).__name__}"}
        except (Error, OSError) as error:
            return {"type": "fault", "fault": str(error)}
        for suffix, data in reply.files.items():
            trace.with_suffix(suffix).write_bytes(data)
        return reply.record | {"node": reply.node}

    def _run(self, trial: Trial, left: float) -> _Reply:
        import ray

        task, packed = trial.task, None
        if isinstance(task, ContainerTask):
            trial = replace(trial, images=images_of(self.hood, task, trial.out))
            packed = self.once.get(f"folder {task.name}", lambda: ray.put(shipping.pack(task)))
        arguments = (trial, packed, self.frozen[f"task {task.name}"]["rootfs"], left)
        reply: _Reply = _call(_on_node, None, *arguments)
        if reply.lacking:
            for it in reply.lacking:
                self.once.get(f"sent {it} {reply.node}", partial(self._send, it, reply.node))
            reply = _call(_on_node, reply.node, *arguments)
        if reply.lacking:
            raise Error(f"the image {reply.lacking[0][:19]} was removed from its node")
        return reply

    def _send(self, image_id: str, node: str) -> None:
        path, copy = f"{self.exports}/{image_id[-64:]}.tar", None

        def export() -> str:
            self.hood.export_image(image_id, path)
            return shipping.checksum(path)

        checksum = self.once.get(f"exported {image_id}", export)
        self.say(f"sending the image {image_id[:19]} to the node {node[:12]}")
        # Without a CPU of Ray's, since trials may hold them all.
        with open(path, "rb") as file:
            while piece := file.read(shipping.PIECE):
                copy = _call(shipping.append, node, copy, piece, cpus=0)
        _call(shipping.load, node, copy, image_id, checksum, cpus=0)


def _call(function: Callable[..., Any], node: str | None, *arguments: Any, cpus: int = 1) -> Any:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    where = NodeAffinitySchedulingStrategy(node, soft=False) if node else "SPREAD"
    # Ray's own retries would run a trial again without the run's log knowing.
    remote = ray.remote(function).options(max_retries=0, num_cpus=cpus, scheduling_strategy=where)
    return ray.get(remote.remote(*arguments))


def _on_node(trial: Trial, packed: bytes | None, rootfs: str, left: float) -> _Reply:
    import ray

    node = ray.get_runtime_context().get_node_id()
    with fumehood.connect() as hood:
        if not isinstance(trial.task, ContainerTask):
            if digests.rootfs(hood, trial.task, _ROOTS) != rootfs:
                raise Error("this node's root filesystem differs; give the task an image")
            return _Reply(node, [], *_run_here(hood, trial, left))
        wanted = trial.images or {}
        own = shipping.find(hood, wanted.values())
        if lacking := sorted(set(wanted.values()) - own.keys()):
            return _Reply(node, lacking, {}, {})
        with shipping.unpacked(trial.task, packed or b"") as task:
            images = {service: own[it] for service, it in wanted.items()}
            record, files = _run_here(hood, replace(trial, task=task, images=images), left)
        return _Reply(node, [], record | {"images": dict(wanted)}, files)


def _run_here(hood: Hood, trial: Trial, left: float) -> tuple[TrialRecord, dict[str, bytes]]:
    with tempfile.TemporaryDirectory(prefix="fumehood-") as scratch:
        (trace := Path(scratch, "trace.jsonl")).touch()
        record = run_trial(hood, trial, trace, lambda spent: (spent.cost or 0) < left)
        return record, {"".join(it.suffixes): it.read_bytes() for it in trace.parent.iterdir()}
