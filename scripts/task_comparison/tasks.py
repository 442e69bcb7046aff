"""Reads a task's folder for the control. It uses none of Fumehood's code, so shares no fault."""

import re
import shlex
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

_FOLLOWED = {"build", "image", "command", "entrypoint", "environment", "volumes", "user"}
_FOLLOWED |= {"working_dir", "depends_on", "healthcheck", "container_name", "hostname"}
# The control has one network, publishes nothing and sets no limits.
_IGNORED = {"ports", "expose", "networks", "restart", "deploy", "init", "tty", "stdin_open"}
_VARIABLES = {
    "T_BENCH_TASK_DOCKER_CLIENT_CONTAINER_NAME": "client",
    "T_BENCH_TASK_DOCKER_CLIENT_IMAGE_NAME": "client",
    "T_BENCH_TASK_DOCKER_NAME_PREFIX": "task",
    "T_BENCH_TASK_LOGS_PATH": "logs",
    "T_BENCH_TASK_AGENT_LOGS_PATH": "agent-logs",
    "T_BENCH_CONTAINER_LOGS_PATH": "/logs",
    "T_BENCH_CONTAINER_AGENT_LOGS_PATH": "/agent-logs",
    "T_BENCH_TEST_DIR": "/tests",
    "CONTEXT_DIR": ".",
}


class CannotCompare(Exception):
    pass


@dataclass(frozen=True)
class Build:
    context: Path
    dockerfile: Path
    arguments: dict[str, str]


@dataclass(frozen=True)
class Task:
    folder: Path
    is_harbor: bool
    # As in a compose file, whose paths start from `root`.
    services: dict[str, dict[str, Any]]
    root: Path
    main: str
    agent_seconds: float
    test_seconds: float

    @property
    def name(self) -> str:
        return self.folder.name

    def builds(self) -> dict[str, Build]:
        found = {}
        for name, service in self.services.items():
            if build := service.get("build"):
                keys = build if isinstance(build, dict) else {"context": build}
                context = self.inside(keys.get("context", "."))
                dockerfile = self.inside(context / keys.get("dockerfile", "Dockerfile"))
                found[name] = Build(context, dockerfile, pairs(keys.get("args")))
        return found

    def inside(self, path: str | Path) -> Path:
        if not (whole := (self.root / path).resolve()).is_relative_to(self.folder):
            raise CannotCompare(f"{path} lies outside the task's folder")
        return whole


def load(folder: Path) -> Task:
    if (folder / "task.toml").exists():
        config = tomllib.loads((folder / "task.toml").read_text())
        if "steps" in config:
            raise CannotCompare("the control runs no task with steps")
        services = _services(root := folder / "environment")
        image = config.get("environment", {}).get("docker_image")
        main = {"image": image} if image else {"build": "."}
        services["main"] = main | {"command": ["sleep", "infinity"]} | services.get("main", {})
        seconds = (config.get(it, {}).get("timeout_sec", 600) for it in ("agent", "verifier"))
        return Task(folder, True, services, root, "main", *seconds)
    if not (folder / "solution.sh").exists():
        raise CannotCompare("it has neither a task.toml nor a solution.sh")
    config, services = yaml.safe_load((folder / "task.yaml").read_text()), _services(folder)
    name = next(key for key, it in services.items() if it.get("container_name") == "client")
    limits = config.get("max_agent_timeout_sec", 360), config.get("max_test_timeout_sec", 60)
    return Task(folder, False, services, folder, name, *limits)


def pairs(value: dict[str, Any] | list[str] | None) -> dict[str, str]:
    if isinstance(value, dict):
        return {key: str(it) for key, it in value.items() if it is not None}
    return dict(it.split("=", 1) for it in value or () if "=" in it)


def words(value: str | list[str]) -> list[str]:
    return shlex.split(value) if isinstance(value, str) else value


def _services(folder: Path) -> dict[str, dict[str, Any]]:
    if not (path := folder / "docker-compose.yaml").exists():
        return {}

    def fill(match: re.Match[str]) -> str:
        return _VARIABLES.get(match[1], match[2] or "") if match[1] else "$"

    text = re.sub(r"\$\$|\$\{(\w+)(?::?-([^}]*))?\}", fill, path.read_text())
    services: dict[str, dict[str, Any]] = yaml.safe_load(text)["services"]
    if unknown := {key for it in services.values() for key in it} - _FOLLOWED - _IGNORED:
        raise CannotCompare(f"the control does not follow {', '.join(sorted(unknown))}")
    return services
