"""The keys of a Harbor task's task.toml. A key that is not here is refused by name."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec

from fumehood import InvalidRequest
from fumehood._base.units import parse_size

_Seconds = Annotated[float, msgspec.Meta(gt=0, le=1e8)]
_Pause = Annotated[float, msgspec.Meta(ge=0, le=1e8)]
_Count = Annotated[int, msgspec.Meta(ge=0)]
_UNSUPPORTED = {
    "environment": ("tpu", "gpu_types"),
    "verifier": ("environment", "collect"),
}


class _Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    pass


class Network(_Table, frozen=True, kw_only=True):
    network_mode: Literal["public", "no-network", "allowlist"] | None = None
    allowed_hosts: list[str] = []


class Phase(Network, frozen=True, kw_only=True):
    timeout_sec: _Seconds | None = None
    user: str | int | None = None


class Verifier(Phase, frozen=True, kw_only=True):
    env: dict[str, str] = {}
    environment_mode: Literal["shared"] | None = None


class Health(_Table, frozen=True, kw_only=True):
    command: str
    interval_sec: _Pause = 5
    timeout_sec: _Seconds = 30
    start_period_sec: _Pause = 0
    start_interval_sec: _Pause = 5
    retries: _Count = 3


class Environment(Network, frozen=True, kw_only=True):
    build_timeout_sec: _Seconds = 600
    docker_image: str | None = None
    os: str = "linux"
    cpus: _Pause | None = None
    memory_mb: _Count | None = None
    storage_mb: _Count | None = None
    gpus: _Count | None = None
    mcp_servers: list[Any] = []
    skills_dir: str | None = None
    env: dict[str, str] = {}
    healthcheck: Health | None = None
    workdir: str | None = None


class Solution(_Table, frozen=True, kw_only=True):
    env: dict[str, str] = {}


class StepConfig(_Table, frozen=True, kw_only=True):
    name: str
    agent: Phase = Phase()
    verifier: Verifier = msgspec.field(default_factory=Verifier)
    min_reward: float | dict[str, float] | None = None
    healthcheck: Health | None = None
    artifacts: list[Any] = []


class Config(_Table, frozen=True, kw_only=True):
    agent: Phase = Phase()
    verifier: Verifier = msgspec.field(default_factory=Verifier)
    environment: Environment = msgspec.field(default_factory=Environment)
    solution: Solution = msgspec.field(default_factory=Solution)
    steps: list[StepConfig] = []
    multi_step_reward_strategy: Literal["mean", "final"] = "mean"
    # Files that Harbor saves for people to look at. They have no part in a reward.
    artifacts: list[Any] = []


def parse(keys: Mapping[str, Any]) -> Config:
    describing = ("version", "schema_version", "task", "metadata", "source")
    keys = {key: it for key, it in keys.items() if key not in describing}
    for table, names in _UNSUPPORTED.items():
        for name in names if isinstance(keys.get(table), dict) else ():
            if keys[table].pop(name, None):
                raise InvalidRequest(f"{table}.{name} is not supported")
    try:
        if isinstance(keys.get("environment"), dict):
            _migrate(keys["environment"])
        config = msgspec.convert(keys, Config)
    except (msgspec.ValidationError, ValueError) as error:
        raise InvalidRequest(f"task.toml: {error}") from None
    if config.environment.os.lower() != "linux":
        raise InvalidRequest("environment.os: only linux is supported")
    if not all(re.fullmatch(r"[^./\0][^/\0]*", it.name) for it in config.steps):
        raise InvalidRequest("steps.name must be the name of a folder in steps/")
    return config


def _migrate(environment: dict[str, Any]) -> None:
    """Harbor still reads these older keys."""
    for key in environment.keys() & {"memory", "storage"}:
        environment.setdefault(f"{key}_mb", parse_size(environment.pop(key)) >> 20)
    if environment.pop("allow_internet", True) is False:
        environment.setdefault("network_mode", "no-network")
