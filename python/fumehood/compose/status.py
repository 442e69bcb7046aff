"""The values that describe a running project."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True, slots=True, kw_only=True)
class ServiceStatus:
    """One row of `Project.ps`.

    Attributes:
        service: The service's name.
        sandbox_id: The `id` of its sandbox.
        state: Whether its command is `"running"` or has `"exited"`. It is `"created"` if it has
            none, or if the daemon has dropped the result.
        exit_code: That of its command, once it has exited.
        ports: The port on the host's 127.0.0.1 for each published port.
    """

    service: str
    sandbox_id: str
    state: Literal["created", "running", "exited"]
    exit_code: int | None
    ports: Mapping[int, int] = field(hash=False)


@dataclass(frozen=True)
class Launch:
    """How a service's command is started, and started again."""

    sandbox_id: str
    argv: list[str] = field(repr=False)
    tty: bool
    stdin_open: bool
    restarts: float
    restarts_always: bool
