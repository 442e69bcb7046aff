"""Reads and combines rewards as Harbor does."""

import json
import math
from collections.abc import Mapping, Sequence

from fumehood import Sandbox
from fumehood.bench.containers.commands import ROOT

Rewards = Mapping[str, float]
# The first that exists counts.
FILES = ("/logs/verifier/reward.json", "/logs/verifier/reward.txt")


def read(box: Sandbox) -> Rewards:
    """Raises ValueError if there is no valid reward."""
    for path in FILES:
        try:
            text = box.read_file(path, limit=1 << 16, user=ROOT)
            found = json.loads(text) if path.endswith(".json") else {"reward": float(text)}
            if not all(type(it) is not str and math.isfinite(it) for it in found.values()):
                raise ValueError
        except FileNotFoundError:
            continue
        except (OSError, ValueError, TypeError, AttributeError, OverflowError, RecursionError):
            raise ValueError(f"{path} does not hold finite numbers") from None
        if found:
            return {name: float(it) for name, it in found.items()}
    raise ValueError("the tests wrote no reward")


def mean(steps: Sequence[Rewards]) -> Rewards:
    names = dict.fromkeys(name for it in steps for name in it)
    return {name: sum(it.get(name, 0) for it in steps) / len(steps) for name in names}


def reaches(rewards: Rewards, least: float | Rewards | None) -> bool:
    wanted = least if isinstance(least, Mapping | None) else {"reward": least}
    return all(rewards.get(name, -math.inf) >= it for name, it in (wanted or {}).items())


def is_full(rewards: Rewards) -> bool:
    """Where none is called "reward", all of them count."""
    return rewards.get("reward", min(rewards.values(), default=0)) >= 1
