"""The labels and names by which a project's sandboxes, networks and volumes are found again.

A file can call its project anything. So all that it owns is also marked with its directory, and
a file elsewhere cannot reach it by taking the same name.
"""

import hashlib
import os
from collections.abc import Sequence

from fumehood.compose.model import Volume

PROJECT, DIRECTORY, SERVICE = "compose.project", "compose.directory", "compose.service"
# Digests: of all that shapes the sandbox, and of the command that is the service's own.
CONFIG, COMMAND = "compose.config", "compose.command"
STOP_SIGNAL, STOP_GRACE = "compose.stop_signal", "compose.stop_grace_period"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def directory_digest(directory: str | os.PathLike[str]) -> str:
    return digest(os.path.realpath(directory))


def command_digest(argv: Sequence[str]) -> str:
    """Of its start, since the daemon lists a long command cut short."""
    return digest("\0".join(argv)[:512])


def prefix(project: str, directory: str) -> str:
    """Of a project's networks and volumes. `directory` is a digest."""
    return f"{project}.{directory}."


def anonymous_prefix(project_prefix: str, service: str) -> str:
    """No name in a file begins with "_"."""
    return f"{project_prefix}_{digest(service)}."


def volume_name(project_prefix: str, service: str, volume: Volume) -> str:
    if volume.name:
        return project_prefix + volume.name
    return anonymous_prefix(project_prefix, service) + digest(volume.target)
