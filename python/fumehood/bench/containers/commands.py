"""Runs the harness's own commands in a task's sandbox, and the agent's as the task's user."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

from fumehood import Ended, Error, Result, Sandbox
from fumehood.agent.validation import raise_if_interrupted
from fumehood.verify.verdicts import describe_failure, stderr_tail

ROOT = "0"
_CHORE_SECONDS = 600


class ChoreFailed(Error):
    """A command of the harness failed in a sandbox, which an agent may have damaged."""


def chore(box: Sandbox, script: str, *arguments: str, user: str | None = ROOT) -> Result:
    """Raises if it fails."""
    result = box.run(["sh", "-c", script, "sh", *arguments], user=user, timeout=_CHORE_SECONDS)
    if failure := describe_failure(result):
        raise ChoreFailed(f"`{script.strip().splitlines()[0]}` {failure}: {stderr_tail(result)}")
    return result


def exists(box: Sandbox, path: str) -> bool:
    try:
        box.read_file(path, limit=0, user=ROOT)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return True


def run_tests(
    box: Sandbox,
    argv: Sequence[str],
    seconds: float,
    user: str | None = None,
    env: Mapping[str, str] | None = None,
) -> tuple[str, str | None]:
    """Returns all that they printed, and how they were cut short, if they were."""
    return output_of(box.run_stream(argv, timeout=seconds, user=user, env=env, merge_output=True))


def output_of(result: Result) -> tuple[str, str | None]:
    raise_if_interrupted(result)
    ending = None if result.ended == Ended.EXITED else f"the tests {describe_failure(result)}"
    return (result.stdout + result.stderr).decode(errors="replace"), ending


def for_agent(box: Sandbox, user: str | None = None) -> Sandbox:
    """The same sandbox, whose calls are made as `user`, and which has only one shell."""
    view: Any = object.__new__(Sandbox)
    vars(view).update(vars(box))
    view.shell = cache(partial(box.shell, user=user))
    for name in ("run", "run_stream", "start", "read_file", "write_file"):
        setattr(view, name, partial(getattr(box, name), user=user))
    sandbox: Sandbox = view
    return sandbox
