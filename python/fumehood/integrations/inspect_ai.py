"""Inspect AI's `sandbox="fumehood"`."""

import asyncio
import errno
import posixpath
import shlex
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any, Literal, Self, overload

import anyio
from inspect_ai.util import (
    ComposeConfig,
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    display_type,
    sandboxenv,
)
from pydantic import BaseModel, Field, model_validator

import fumehood
from fumehood import Ended, Policy, aio, compose
from fumehood.integrations import commands, inspect_tasks, projects

__all__ = ["FumehoodConfig", "FumehoodEnvironment"]

_LABELS = {"harness": "inspect"}


class FumehoodConfig(BaseModel, frozen=True, extra="forbid"):
    """The sandboxes of one Inspect sample.

    A policy without a `mode` gets `overlay` if it names a workspace, and `empty` if it does not.

    Args:
        version: The version of this configuration's format.
        sandboxes: For each name, a policy file or a policy's keys. The one named `default`, or else
            the first, is the default sandbox.
        ports: For a name, the ports on which the sample's other sandboxes reach it by that name.

    Raises:
        pydantic.ValidationError: There is no sandbox, or `ports` names one that is unknown.

    Example:
        ```python
        config = FumehoodConfig(sandboxes={"default": {}, "db.test": {}}, ports={"db.test": [5432]})
        task = Task(dataset, sandbox=("fumehood", config))
        ```
    """

    version: Literal[1] = 1
    sandboxes: dict[str, Path | dict[str, Any]] = Field(min_length=1)
    ports: dict[str, list[int]] = {}

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        if unknown := sorted(self.ports.keys() - self.sandboxes.keys()):
            raise ValueError(f"ports names {unknown[0]!r}; use one of {', '.join(self.sandboxes)}")
        return self

    def __hash__(self) -> int:
        # Inspect keeps configurations in sets, and dictionaries have no hash.
        return hash(frozenset(self.sandboxes))


@sandboxenv(name="fumehood")
class FumehoodEnvironment(SandboxEnvironment):
    """The sandbox provider behind Inspect's `sandbox="fumehood"`. Inspect creates its objects.

    Attributes:
        box: The `fumehood.aio.Sandbox`, for a scorer that wants its `events()` or `diff()`.
    """

    def __init__(self, box: aio.Sandbox, folder: str, sample: AsyncExitStack) -> None:
        super().__init__()
        self.box, self._folder, self._sample = box, folder, sample

    @classmethod
    def config_files(cls) -> list[str]:
        """Return the files that Inspect looks for in a task's folder, as it does for Docker.

        Raises:
            PolicyError: The task has a configuration for another sandbox that cannot be used.
        """
        return inspect_tasks.config_files()

    @classmethod
    def is_docker_compatible(cls) -> bool:
        """Say that a task's Dockerfile, compose file or `ComposeConfig` can be used.

        Raises:
            PolicyError: A sample would run without its image, or without the user's policy.
        """
        inspect_tasks.check_sample()
        return True

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        """Check a compose file or Dockerfile and build its images, before any sample starts.

        Args:
            task_name: The task's name.
            config: As for `sample_init`. One that depends on a sample's metadata waits for that.

        Raises:
            PolicyError: The file is malformed or refused, or an image cannot be fetched.
            BuildError: A Dockerfile is refused, or a step failed.
        """
        if (source := _project_source(config)) and not inspect_tasks.needs_metadata(source):
            model = await asyncio.to_thread(inspect_tasks.load, task_name, source, {})
            inspect_tasks.default_service(model)
            async with aio.connect() as hood:
                await inspect_tasks.check_local_images(hood, model)
                await compose.aio.build(hood, model, progress=_show_progress)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        """Open and link a sample's sandboxes, and return them by name, the default first.

        Args:
            task_name: The task's name, which becomes the label `task`.
            config: The path of a compose file, a Dockerfile or a policy file; a `ComposeConfig` or
                a `FumehoodConfig`; or `None` for one empty sandbox.
            metadata: The sample's. A compose file gets each key as `SAMPLE_METADATA_KEY`.

        Raises:
            PolicyError: A policy is invalid or cannot be granted.
            ServiceError: A service cannot start.
        """
        if source := _project_source(config or inspect_tasks.samples_default()):
            model = await asyncio.to_thread(inspect_tasks.load, task_name, source, metadata)
            return await cls._start_project(task_name, model)
        config = _config(config)
        names = sorted(config.sandboxes, key=lambda name: name != "default")
        policies = {name: _policy(config.sandboxes[name]) for name in names}
        # The next sample reads all their files again.
        policies = {name: it.protecting(*policies.values()) for name, it in policies.items()}
        sample, opened = AsyncExitStack(), {}
        try:
            hood = await sample.enter_async_context(aio.connect())
            for name, policy in policies.items():
                labels = _LABELS | {"task": task_name[:256], "name": name}
                # Cancelled halfway, the call would leave a sandbox that nobody knows of.
                with anyio.CancelScope(shield=True):
                    box = await sample.enter_async_context(hood.sandbox(policy, labels=labels))
                    # A sample's changes end with it.
                    sample.push_async_callback(box.close, keep=False)
                opened[name] = cls(box, await _working_folder(box, policy), sample)
            for name, ports in config.ports.items():
                for other in opened.keys() - {name}:
                    await opened[other].box.link(name, opened[name].box, ports=ports)
        except BaseException:
            await _close(sample)
            raise
        return dict(opened)

    @classmethod
    async def _start_project(
        cls, task_name: str, model: compose.Model
    ) -> dict[str, SandboxEnvironment]:
        sample, default = AsyncExitStack(), inspect_tasks.default_service(model)
        try:
            hood = await sample.enter_async_context(aio.connect())
            await inspect_tasks.check_local_images(hood, model)
            sample.push_async_callback(projects.remove, hood, model.name)
            labels = _LABELS | {"task": task_name[:256]}
            project = await compose.aio.up(hood, model, publish=False, labels=labels)
            await project.settle()
        except BaseException:
            await _close(sample)
            raise
        boxes = {default: project.sandbox(default)} | project.sandboxes
        return {
            name: cls(box, box.image_config.workdir if box.image_config else "/", sample)
            for name, box in boxes.items()
        }

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        """Close a sample's sandboxes, and discard their changes.

        Args:
            task_name: Not used.
            config: Not used.
            environments: What `sample_init` returned.
            interrupted: Not used.
        """
        for environment in environments.values():
            await _close(environment.as_type(cls)._sample)

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        """Close the sandboxes that Inspect left open, for `inspect sandbox cleanup`.

        Args:
            id: The id of one sandbox, or `None` for all of Inspect's.

        Raises:
            NotFound: Inspect has no sandbox with this id.
        """
        async with aio.connect() as hood:
            boxes = [box for box in await hood.sandboxes(_LABELS) if id in (None, box.id)]
            if id and not boxes:
                raise fumehood.NotFound(f"Inspect has no sandbox {id}; see `fumehood ps`")
            for box in boxes:
                await box.close(keep=False)
            for name in {it.labels.get("compose.project", "") for it in boxes} - {""}:
                if not await hood.sandboxes({"compose.project": name}):
                    await projects.remove(hood, name)

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        """Rebuild a `FumehoodConfig` from an evaluation's log.

        Args:
            config: Its fields.
        """
        return FumehoodConfig(**config)

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        """Run a command. If it fails, its last denials are added to its standard error.

        Args:
            cmd: The program and its arguments.
            input: Its standard input.
            cwd: Its folder, absolute or relative to the sample's working folder.
            env: Variables to set on top of the sandbox's own.
            user: The user to run as. It needs a policy with an `image`.
            timeout: Seconds.
            timeout_retry: Not used: a command never runs twice.
            concurrency: Not used.

        Raises:
            SandboxTimeoutError: The command timed out.
            PermissionError: The program cannot be run.
            OutputLimitExceededError: A stream is longer than Inspect's limit.
            SandboxUserUnsupportedError: The sandbox cannot act as `user`.
            SandboxUnavailableError: The sandbox or the daemon is gone, or the daemon is full.
        """
        variables = (text for entry in (env or {}).items() for text in entry)
        async with self._inspect_errors(user, *cmd, cwd or "", *variables):
            result = await self.box.run(
                cmd, stdin=input, cwd=self._path(cwd or "."), env=env, timeout=timeout, user=user
            )
        stdout = commands.text(result, "stdout")
        stderr = commands.with_failure_notes(commands.text(result, "stderr"), result)
        most = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        if result.ended == Ended.TIMEOUT:
            message = f"the command timed out after {result.usage.wall_seconds:.0f} s"
            raise SandboxTimeoutError(message, (stdout + stderr)[-most:], reason="command")
        if result.ended == Ended.NOT_STARTED and result.exit_code == 126:
            raise PermissionError(errno.EACCES, stderr.strip(), cmd[0])
        if max(len(result.stdout), len(result.stderr)) > most:
            limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR
            raise OutputLimitExceededError(limit, (stdout + stderr)[-most:])
        return ExecResult(result.exit_code == 0, result.exit_code, stdout, stderr)

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        """Create or replace a file, and create its folders.

        Args:
            file: Its path, absolute or relative to the sample's working folder.
            contents: Text or bytes.
            user: The user whose permissions apply.

        Raises:
            OSError: The file cannot be written.
            SandboxUserUnsupportedError: The sandbox cannot act as `user`.
            SandboxUnavailableError: The sandbox or the daemon is gone, or the daemon is full.
        """
        async with self._inspect_errors(user, file):
            await self.box.write_file(self._path(file), contents, user=user)

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...

    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...

    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        """Return a file's content.

        Args:
            file: Its path, absolute or relative to the sample's working folder.
            text: Whether to decode it as UTF-8.
            user: The user whose permissions apply.

        Raises:
            OSError: The file cannot be read.
            UnicodeDecodeError: `text` is true, and the file is not UTF-8.
            OutputLimitExceededError: The file is larger than Inspect's limit.
            SandboxUserUnsupportedError: The sandbox cannot act as `user`.
            SandboxUnavailableError: The sandbox or the daemon is gone, or the daemon is full.
        """
        most = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        try:
            async with self._inspect_errors(user, file):
                data = await self.box.read_file(self._path(file), limit=most, user=user)
        except OSError as error:
            if error.errno != errno.EFBIG:
                raise
            limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR
            raise OutputLimitExceededError(limit, None) from None
        return data.decode() if text else data

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        """Return the `fumehood shell` command with which a person can enter the sandbox.

        Args:
            user: The user to enter as.
        """
        flags = ["--user", user] if user else []
        command = shlex.join(["fumehood", "shell", *flags, self.box.id])
        return SandboxConnection(type="fumehood", command=command)

    @asynccontextmanager
    async def _inspect_errors(self, user: str | None, *arguments: str) -> AsyncIterator[None]:
        """Raises the errors that Inspect shows to the model. Any other would end the sample."""
        try:
            try:
                yield
            except (fumehood.InvalidRequest, fumehood.UnsupportedHost) as error:
                if user is not None and not await self._can_act_as(user):
                    raise SandboxUserUnsupportedError(str(error)) from error
                if any("\0" in str(argument) for argument in arguments):
                    # Inspect recognizes this mistake of a model's by Python's own message.
                    raise ValueError("embedded null byte") from error
                raise
        except (fumehood.NotFound, fumehood.Unavailable, fumehood.Exhausted) as error:
            raise SandboxUnavailableError(str(error)) from error

    async def _can_act_as(self, user: str) -> bool:
        """Makes a harmless call in which nothing but the user can be invalid."""
        try:
            with suppress(OSError):
                await self.box.read_file("/", limit=0, user=user)
        except (fumehood.InvalidRequest, fumehood.UnsupportedHost):
            return False
        return True

    def _path(self, path: str) -> str:
        return posixpath.join(self._folder, path)


def _project_source(config: SandboxEnvironmentConfigType | None) -> str | ComposeConfig | None:
    is_project = inspect_tasks.is_project(config)
    return config if is_project and isinstance(config, str | ComposeConfig) else None


def _show_progress(line: str) -> None:
    if display_type() != "none":
        print(line, file=sys.stderr, flush=True)


def _config(config: SandboxEnvironmentConfigType | None) -> FumehoodConfig:
    if isinstance(config, FumehoodConfig):
        return config
    if isinstance(config, BaseModel):
        raise fumehood.PolicyError(
            "the configuration must be a file, a ComposeConfig or a FumehoodConfig"
        )
    return FumehoodConfig(sandboxes={"default": {} if config is None else Path(config)})


def _policy(source: Path | dict[str, Any]) -> Policy:
    """Unless told to, no sample changes the host's files or sees another's."""
    policy = Policy.load(source) if isinstance(source, Path) else Policy.from_dict(source)
    keys = policy.to_dict()
    mode = keys.get("mode", "overlay" if "workspace" in keys else "empty")
    return Policy.from_dict(keys | {"mode": mode}).protecting(policy)


async def _working_folder(box: aio.Sandbox, policy: Policy) -> str:
    """The image's own, as with Docker, or else the workspace."""
    if "image" not in (keys := policy.to_dict()):
        return box.workspace
    found = await box.run(["/bin/sh", "-c", 'echo "$(id -u):$(id -g)"; pwd'])
    owner, _, folder = found.stdout.decode().removesuffix("\n").partition("\n")
    if keys["mode"] == "empty" and found.exit_code == 0 and owner != "0:0":
        # It starts as root's, where the image's own user could write nothing.
        await box.run(["/bin/chown", owner, box.workspace], user="root")
    return folder or box.workspace


async def _close(sample: AsyncExitStack) -> None:
    with anyio.CancelScope(shield=True), suppress(fumehood.Unavailable):
        await sample.aclose()
