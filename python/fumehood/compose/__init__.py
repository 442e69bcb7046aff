"""Runs the services of compose files, each in a sandbox.

`load` reads and checks the files, and `up` starts what they describe. `fumehood.compose.aio` has
the same calls for asyncio.
"""

from fumehood.compose import aio
from fumehood.compose.blocking.images import build
from fumehood.compose.blocking.project import Project, attach
from fumehood.compose.blocking.starting import up
from fumehood.compose.loading import load
from fumehood.compose.model import ComposeError, Model, Service, ServiceError
from fumehood.compose.status import ServiceStatus

__all__ = [
    "ComposeError",
    "Model",
    "Project",
    "Service",
    "ServiceError",
    "ServiceStatus",
    "aio",
    "attach",
    "build",
    "load",
    "up",
]
