"""Many callers at once, and many sandboxes at once."""

import multiprocessing
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import fumehood
from benchmarks import peers
from benchmarks.measuring import TRUE, Bench, Contender, Figure, checked, outside, paced, percentile

_SECONDS = 1.5
_IDLE = 1000


def throughput(bench: Bench) -> Iterator[Figure]:
    """Each caller is a process that starts one sandbox after another."""
    for callers in (2, 16):
        rates: dict[bool, list[float]] = {True: [], False: []}
        with ProcessPoolExecutor(callers, multiprocessing.get_context("spawn")) as workers:
            for _ in range(1 + max(1, bench.rounds // 4)):
                for is_own, found in rates.items():
                    # The pause lets the kernel finish with the namespaces of the last turn.
                    turn = (bench.workspace, is_own, time.monotonic() + 0.5)
                    counts = [workers.submit(_call, *turn) for _ in range(callers)]
                    found.append(sum(it.result() for it in counts) / _SECONDS)
        # The first turn starts the workers.
        ours, theirs = (statistics.median(found[1:]) for found in rates.values())
        name = f"fresh sandboxes a second, {callers} callers"
        yield Figure(name, ours, "bubblewrap", theirs, 1.1, "/s", higher_is_better=True)


def idle(bench: Bench) -> Iterator[Figure]:
    policy = bench.policy
    with bench.hood.sandbox(policy) as box:

        def latency() -> float:
            """In times the bare command, which takes out how the machine's speed drifts."""
            contenders = {"own": checked(lambda: box.run(TRUE)), "bare": outside(TRUE)}
            ours, bare = map(percentile, paced(contenders, bench.rounds * 5).values())
            return ours / bare

        alone, before = latency(), memory_in_use()
        with ExitStack() as boxes:
            for _ in range(_IDLE):
                other = boxes.enter_context(bench.hood.sandbox(policy))
                checked(lambda: other.run(TRUE))()  # noqa: B023 (called at once)
            time.sleep(3)
            crowded, each = latency(), (memory_in_use() - before) / _IDLE
    yield Figure("memory for each of 1,000 idle sandboxes", each, "1 MiB", 1024, 1.0, "KiB")
    yield Figure("a command beside them", crowded, "alone", alone, 1.2, "x bare")


@cache
def _contender(workspace: Path, is_own: bool) -> Contender:
    if not is_own:
        return peers.bubblewrap(workspace)
    hood, policy = fumehood.connect(), fumehood.Policy(workspace=workspace)
    return checked(lambda: hood.run(TRUE, policy))


def _call(workspace: Path, is_own: bool, start: float) -> int:
    contender, count = _contender(workspace, is_own), 0
    time.sleep(max(0, start - time.monotonic()))
    while True:
        contender()
        if time.monotonic() > start + _SECONDS:
            return count
        count += 1


def memory_in_use() -> int:
    """In KiB: all of the machine's that is neither free nor a cached file."""
    rows = (line.split() for line in Path("/proc/meminfo").read_text().splitlines())
    sizes = {name.rstrip(":"): int(size) for name, size, *_ in rows}
    cached = sizes["Buffers"] + sizes["Cached"] - sizes["Shmem"]
    return sizes["MemTotal"] - sizes["MemFree"] - cached
