"""From a run's records to its figures."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from fumehood.bench.run_log import VERSION, RunLog
from fumehood.bench.trials import TrialRecord

_Z = 1.959964


def pass_at(n: int, passed: int, k: int) -> float:
    """The chance that at least one of k trials passes, estimated without bias from n."""
    return 1 - math.comb(n - passed, k) / math.comb(n, k)


def pass_all(n: int, passed: int, k: int) -> float:
    return math.comb(passed, k) / math.comb(n, k)


def estimate(by_task: Sequence[float]) -> dict[str, Any] | None:
    """Wilson's 95% interval, over tasks, since the trials of one are not independent."""
    if not (n := len(by_task)):
        return None
    mean, shrink = fmean(by_task), 1 + _Z**2 / n
    middle = (mean + _Z**2 / (2 * n)) / shrink
    half = _Z * math.sqrt(mean * (1 - mean) / n + (_Z / (2 * n)) ** 2) / shrink
    return {"value": mean, "low": max(middle - half, 0), "high": min(middle + half, 1), "tasks": n}


def pareto_ranks(points: dict[str, tuple[float, ...]]) -> dict[str, int]:
    """Less is better. Rank 1 is beaten by none, rank 2 only by rank 1, and so on."""
    ranks: dict[str, int] = {}
    # Whatever beats a point sorts before it.
    for name in sorted(points, key=points.__getitem__):
        own = points[name]
        better = [
            rank
            for other, rank in ranks.items()
            if points[other] != own and all(a <= b for a, b in zip(points[other], own, strict=True))
        ]
        ranks[name] = max(better, default=0) + 1
    return ranks


def summarise(run_log: RunLog, k: int | None = None) -> dict[str, Any]:
    manifest = run_log.manifest
    k = k or manifest["trials"]
    agents = {
        name: about | _agent([it for it in run_log.records if it["agent"] == name], k)
        for name, about in manifest["agents"].items()
    }
    prices = ("cost_per_solved", "seconds_per_solved")
    points = {
        name: (-it["pass@1"]["value"], *(math.inf if it[p] is None else it[p] for p in prices))
        for name, it in agents.items()
        if it["pass@1"]
    }
    ranks = pareto_ranks(points)
    return {
        "version": VERSION,
        "k": k,
        "planned": len(run_log.planned),
        "missing": len(run_log.missing),
        "cost": run_log.cost,
        "tasks": manifest["tasks"],
        "shared": _shared(run_log),
        "agents": {name: it | {"pareto_rank": ranks.get(name)} for name, it in agents.items()},
    }


def _shared(run_log: RunLog) -> dict[str, int]:
    """Results without `isolation` are of releases in which tests always shared a sandbox."""
    tested = ("tests", "harbor", "terminal-bench", "swe-bench", "swe-bench-pro")
    results = [
        it
        for it in run_log.results.values()
        if run_log.manifest["tasks"][it["task"]]["verifier"] in tested
        and it.get("isolation") != "separate"
    ]
    return {
        "tasks": len({it["task"] for it in results}),
        "unchecked": sum(it["passed"] and it.get("controls") != "held" for it in results),
        "tampering": sum(it.get("controls") == "tampering" for it in results),
    }


def _agent(records: list[TrialRecord], k: int) -> dict[str, Any]:
    results = [record for record in records if record["type"] == "result"]
    types = Counter(record["type"] for record in records)
    tried = Counter(it["task"] for it in results)
    won = Counter(it["task"] for it in results if it["passed"])

    def total(name: str) -> float:
        return sum(it[name] for it in results)

    def merged(name: str) -> Counter[str]:
        found: Counter[str] = Counter()
        for result in results:
            found.update(result[name])
        return found

    def per_solved(name: str) -> float | None:
        known = won and all(it[name] is not None for it in results)
        return total(name) / won.total() if known else None

    def share(count: float, of: float) -> dict[str, float]:
        return {"count": count, "of": of}

    enough = [(n, won[task], k) for task, n in tried.items() if n >= k]
    return {
        "pass@1": estimate([won[task] / n for task, n in tried.items()]),
        "pass@k": estimate([pass_at(*it) for it in enough]),
        "pass^k": estimate([pass_all(*it) for it in enough]),
        "cost_per_solved": per_solved("cost"),
        "seconds_per_solved": per_solved("seconds"),
        "passed": share(won.total(), len(results)),
        "tasks": {task: share(won[task], n) for task, n in sorted(tried.items())},
        "model": {
            "false_claims": share(total("false_claims"), total("claims")),
            "refusals": share(sum(it["stop"] == "refused" for it in results), len(results)),
            "out_of_scope": share(sum(bool(it["denied"]) for it in results), len(results)),
        },
        "enforcement": {
            "denied": share(merged("denied").total(), total("audited")),
            "by_action": dict(merged("denied")),
        },
        "harness": {
            "faults": share(types["fault"] + types["lost"], types["start"]),
            "interrupted": share(types["interrupted"] + types["stopped"], types["start"]),
        },
        "counts": dict(merged("counts")),
    }
