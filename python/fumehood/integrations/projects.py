"""What the adapters that run a task's compose file or Dockerfile have in common."""

import os
import re
import secrets

from fumehood import Policy, aio, compose


def unique_name(words: str) -> str:
    """A project's name that no other trial has, so that none shares its networks or volumes."""
    plain = re.sub(r"[^a-z0-9_-]+", "-", words.lower()).strip("_-")[:32]
    return f"{plain or 'task'}-{secrets.token_hex(4)}"


def task_policy(path: str | os.PathLike[str] | None = None) -> Policy:
    """What bounds the tasks. A harness's command has no place for it, so a variable can name it."""
    path = path or os.environ.get("FUMEHOOD_TASK_POLICY")
    return Policy.load(path) if path else Policy()


async def remove(hood: aio.Hood, name: str) -> None:
    """Closes whatever is open of a project, even one whose start was cut short."""
    await (await compose.aio.attach(hood, name)).down(volumes=True, timeout=0)
