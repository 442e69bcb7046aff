"""An image's settings, as values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fumehood.errors import InvalidRequest, PolicyError

_TIMES = {
    "interval": "Interval",
    "timeout": "Timeout",
    "start_period": "StartPeriod",
    "start_interval": "StartInterval",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class HealthCheck:
    """A command that says whether a service is ready. Times are in seconds.

    Attributes:
        test: `("CMD", PROGRAM, ARGUMENT...)`, `("CMD-SHELL", TEXT)`, or `("NONE",)` for no check.
        interval: The time between two checks.
        timeout: A check that takes longer has failed.
        start_period: The time from the start in which failures do not count.
        start_interval: The time between two checks during `start_period`.
        retries: The number of failures in a row that make the service unhealthy.
    """

    test: tuple[str, ...]
    interval: float = 30
    timeout: float = 30
    start_period: float = 0
    start_interval: float = 5
    retries: int = 3


@dataclass(frozen=True, slots=True, kw_only=True)
class ImageConfig:
    """The settings of an image, as its Dockerfile gave them.

    Attributes:
        entrypoint: The program that the image runs, with its first arguments.
        cmd: The default arguments of `entrypoint`, or without one the default command.
        env: The variables that its commands get.
        user: `USER` or `USER:GROUP`. Empty means root.
        workdir: The folder in which its commands start.
        healthcheck: Its health check, or `None`.
        exposed_ports: The ports that it says it listens on, such as `"80/tcp"`.
        volumes: The folders that it says hold data.
        stop_signal: The signal that asks its entry point to end. Empty means `SIGTERM`.
        labels: Its labels.
        shell: The command that runs a `CMD-SHELL` check's text.
    """

    entrypoint: tuple[str, ...] = ()
    cmd: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict, hash=False)
    user: str = ""
    workdir: str = "/"
    healthcheck: HealthCheck | None = None
    exposed_ports: tuple[str, ...] = ()
    volumes: tuple[str, ...] = ()
    stop_signal: str = ""
    labels: Mapping[str, str] = field(default_factory=dict, hash=False)
    shell: tuple[str, ...] = ("/bin/sh", "-c")

    def argv(
        self, command: Sequence[str] | None = None, entrypoint: Sequence[str] | None = None
    ) -> list[str]:
        """Return the command line that `docker run` would start.

        Args:
            command: Replaces `cmd`.
            entrypoint: Replaces the image's own, and drops `cmd` too.

        Raises:
            InvalidRequest: That leaves nothing to run.
        """
        if isinstance(command, str) or isinstance(entrypoint, str):
            raise InvalidRequest("the command and the entry point must be lists")
        if command is None:
            command = self.cmd if entrypoint is None else ()
        if argv := [*(self.entrypoint if entrypoint is None else entrypoint), *command]:
            return argv
        raise InvalidRequest("the image has no ENTRYPOINT or CMD; give a command")


def from_oci(config: Mapping[str, Any]) -> ImageConfig:
    """Reads the `config` object of an OCI configuration, which may hold anything."""
    try:
        labels = config.get("Labels") or {}
        user, workdir, stop_signal = _texts(
            [config.get(key) or "" for key in ("User", "WorkingDir", "StopSignal")]
        )
        return ImageConfig(
            entrypoint=_texts(config.get("Entrypoint")),
            cmd=_texts(config.get("Cmd")),
            env=dict(it.split("=", 1) for it in _texts(config.get("Env")) if it.find("=") > 0),
            user=user,
            workdir=workdir or "/",
            healthcheck=_health_check(config.get("Healthcheck") or {}),
            exposed_ports=_texts(list((config.get("ExposedPorts") or {}).keys())),
            volumes=_texts(list((config.get("Volumes") or {}).keys())),
            stop_signal=stop_signal,
            labels=dict(zip(labels, _texts(list(labels.values())), strict=True)),
            shell=_texts(config.get("Shell")) or ("/bin/sh", "-c"),
        )
    except (TypeError, AttributeError, ValueError, OverflowError) as error:
        raise PolicyError(f"the image's settings are malformed ({error}); build it again") from None


def _texts(value: object) -> tuple[str, ...]:
    if value is None:
        return ()
    if not (isinstance(value, list) and all(isinstance(it, str) for it in value)):
        raise TypeError("expected a list of strings")
    return tuple(value)


def _health_check(keys: Mapping[str, Any]) -> HealthCheck | None:
    if (test := _texts(keys.get("Test")))[:1] in ((), ("NONE",)):
        return None
    # Zero stands for the default.
    times = {name: keys[key] / 1e9 for name, key in _TIMES.items() if (keys.get(key) or 0) > 0}
    return HealthCheck(test=test, retries=max(int(keys.get("Retries") or 3), 1), **times)
