"""A SWE-ReX deployment. Its runtime stays outside the sandbox, so the image needs only bash."""

import asyncio
import errno
import io
import logging
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel
from swerex.deployment.abstract import AbstractDeployment
from swerex.deployment.hooks.abstract import CombinedDeploymentHook, DeploymentHook
from swerex.exceptions import (
    CommandTimeoutError,
    DeploymentNotStartedError,
    NonZeroExitCodeError,
    SessionDoesNotExistError,
    SessionExistsError,
)
from swerex.runtime import abstract as rex

import fumehood
from fumehood import Ended, Policy, Sandbox
from fumehood.integrations import cleanup, commands, projects
from fumehood.integrations.swerex_sessions import Session

__all__ = ["FumehoodDeployment", "FumehoodDeploymentConfig"]

# That of SWE-ReX's Docker deployment.
_DEFAULT_IMAGE = "python:3.11"


class FumehoodDeploymentConfig(BaseModel, extra="forbid"):
    """The settings of a `FumehoodDeployment`.

    Args:
        image: An image's name. It runs as in Docker: with no workspace, and with the public
            internet unless the policy has network rules. Without it, `policy` alone describes the
            sandbox, and without either it is `python:3.11`.
        policy: A policy file, or a policy's keys. With an `image`, the default is the file that
            `FUMEHOOD_TASK_POLICY` names.
        pull: `"always"` asks the registry again for a stored image.
        type: Tells this configuration from SWE-ReX's others.
    """

    image: str | None = None
    policy: Path | dict[str, Any] | None = None
    pull: Literal["missing", "always"] = "missing"
    type: Literal["fumehood"] = "fumehood"

    def get_deployment(self) -> "FumehoodDeployment":
        """Return a deployment that has not been started."""
        return FumehoodDeployment.from_config(self)


class FumehoodDeployment(AbstractDeployment):
    """Runs SWE-ReX's commands and sessions in one sandbox.

    Args:
        logger: Replaces the default logger. It is an attribute too.
        **kwargs: The fields of `FumehoodDeploymentConfig`.
    """

    def __init__(self, *, logger: logging.Logger | None = None, **kwargs: Any) -> None:
        self.logger = logger or logging.getLogger(__name__)
        self._runtime: _Runtime | None = None
        self._opened = ExitStack()
        self._config = FumehoodDeploymentConfig(**kwargs)
        self._hooks = CombinedDeploymentHook()

    @classmethod
    def from_config(cls, config: FumehoodDeploymentConfig) -> Self:
        """Make a deployment.

        Args:
            config: Its settings.
        """
        return cls(**config.model_dump())

    def add_hook(self, hook: DeploymentHook) -> None:
        """Add a hook.

        Args:
            hook: It is told when the sandbox is about to start.
        """
        self._hooks.add_hook(hook)

    async def start(self) -> None:
        """Open the sandbox, unless it is open.

        Raises:
            PolicyError: The policy is invalid, or the image cannot be fetched.
        """
        if not self._runtime:
            self._hooks.on_custom_step("Starting the sandbox")
            await asyncio.to_thread(self._open)

    async def stop(self) -> None:
        """Close the sandbox. An overlay of a workspace is kept if it has changes."""
        self._runtime = None
        await asyncio.to_thread(self._opened.close)

    async def is_alive(self, *, timeout: float | None = None) -> rex.IsAliveResponse:
        """Say whether the sandbox is still open.

        Args:
            timeout: How many seconds to wait for the daemon.

        Raises:
            DeploymentNotStartedError: It has not been started.
        """
        return await self.runtime.is_alive(timeout=timeout)

    @property
    def runtime(self) -> "_Runtime":
        """SWE-ReX's runtime, from `start` until `stop`."""
        if not self._runtime:
            raise DeploymentNotStartedError()
        return self._runtime

    @property
    def box(self) -> Sandbox:
        """The sandbox, for its `events()` or `diff()`."""
        return self.runtime.box

    def __del__(self) -> None:
        with suppress(fumehood.Error):
            self._opened.close()

    def _open(self) -> None:
        with ExitStack() as stack:
            hood = stack.enter_context(fumehood.connect())
            policy = _policy(hood, self._config)
            box = hood.sandbox(policy, labels={"harness": "swe-rex"})
            stack.pop_all()
        self._opened.callback(cleanup.close, hood, box, policy)
        self._runtime = _Runtime(box)


def _policy(hood: fumehood.Hood, config: FumehoodDeploymentConfig) -> Policy:
    given = config.policy
    policy = Policy.from_dict(given) if isinstance(given, dict) else projects.task_policy(given)
    if given is not None and not config.image:
        return policy
    image = hood.base_image(config.image or _DEFAULT_IMAGE, pull=config.pull == "always")
    keys: dict[str, Any] = policy.to_dict() | {"image": image.id}
    keys.setdefault("mode", "overlay" if "workspace" in keys else "image")
    network = keys.setdefault("network", {})
    if not (network.keys() & {"allow", "ask"} or "extends" in keys):
        network["allow"] = ["@internet"]
    return Policy.from_dict(keys).protecting(policy)


class _Runtime(rex.AbstractRuntime):
    """On the blocking client, since SWE-agent makes each call in an event loop of its own."""

    def __init__(self, box: Sandbox) -> None:
        self.box = box
        self._sessions: dict[str, Session] = {}

    async def is_alive(self, *, timeout: float | None = None) -> rex.IsAliveResponse:
        try:
            await asyncio.wait_for(asyncio.to_thread(self.box.processes), timeout)
        except (fumehood.Error, TimeoutError) as error:
            return rex.IsAliveResponse(is_alive=False, message=str(error))
        return rex.IsAliveResponse(is_alive=True)

    async def create_session(self, request: rex.CreateSessionRequest) -> rex.CreateSessionResponse:
        if request.session in self._sessions:
            raise SessionExistsError(f"session {request.session} already exists")
        session = self._sessions[request.session] = Session(self.box)
        try:
            output = await asyncio.to_thread(session.start, request)
        except BaseException:
            self._sessions.pop(request.session).close()
            raise
        return rex.CreateBashSessionResponse(output=output)

    async def run_in_session(self, action: rex.Action) -> rex.Observation:
        return await asyncio.to_thread(self._session(action.session).run, action)

    async def close_session(self, request: rex.CloseSessionRequest) -> rex.CloseSessionResponse:
        session = self._session(request.session)
        del self._sessions[request.session]
        await asyncio.to_thread(session.close)
        return rex.CloseBashSessionResponse()

    async def execute(self, command: rex.Command) -> rex.CommandResponse:
        words = [command.command] if isinstance(command.command, str) else command.command
        result = await asyncio.to_thread(
            self.box.run_stream,
            ["/bin/sh", "-c", *words] if command.shell else words,
            cwd=command.cwd,
            env=command.env,
            timeout=command.timeout,
            merge_output=command.merge_output_streams,
        )
        stdout, stderr = commands.text(result, "stdout"), commands.text(result, "stderr")
        if result.ended == Ended.TIMEOUT:
            raise CommandTimeoutError(
                f"Timeout ({command.timeout}s) exceeded while running command"
            )
        if result.ended == Ended.NOT_STARTED:
            number = errno.EACCES if result.exit_code == 126 else errno.ENOENT
            raise OSError(number, (stdout + stderr).strip())
        if command.merge_output_streams:
            stdout = commands.with_failure_notes(stdout, result)
        else:
            stderr = commands.with_failure_notes(stderr, result)
        if command.check and result.exit_code:
            raise NonZeroExitCodeError(
                f"{command.error_msg}{': ' * bool(command.error_msg)}Command {command.command!r} "
                f"failed with exit code {result.exit_code}. "
                f"Stdout:\n{stdout!r}\nStderr:\n{stderr!r}"
            )
        return rex.CommandResponse(stdout=stdout, stderr=stderr, exit_code=result.exit_code)

    async def read_file(self, request: rex.ReadFileRequest) -> rex.ReadFileResponse:
        data = await asyncio.to_thread(self.box.read_file, request.path)
        text = io.TextIOWrapper(io.BytesIO(data), request.encoding or "utf-8", request.errors)
        return rex.ReadFileResponse(content=text.read())

    async def write_file(self, request: rex.WriteFileRequest) -> rex.WriteFileResponse:
        await asyncio.to_thread(self.box.write_file, request.path, request.content)
        return rex.WriteFileResponse()

    async def upload(self, request: rex.UploadRequest) -> rex.UploadResponse:
        await asyncio.to_thread(self.box.upload, request.source_path, request.target_path)
        return rex.UploadResponse()

    async def close(self) -> rex.CloseResponse:
        for name in list(self._sessions):
            await self.close_session(rex.CloseBashSessionRequest(session=name))
        return rex.CloseResponse()

    def _session(self, name: str) -> Session:
        if name not in self._sessions:
            raise SessionDoesNotExistError(f"session {name!r} does not exist")
        return self._sessions[name]
