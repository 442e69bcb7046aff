"""Harbor's `--env fumehood.integrations.harbor:FumehoodEnvironment`."""

import asyncio
import codecs
import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any

from harbor.constants import MAIN_SERVICE_NAME as MAIN
from harbor.environments.base import BaseEnvironment, ExecResult, OutputCallback
from harbor.environments.capabilities import (
    EnvironmentCapabilities,
    EnvironmentResourceCapabilities,
)
from harbor.environments.definition import (
    COMPOSE_FILE_NAME,
    require_agent_environment_definition,
    should_use_prebuilt_docker_image,
)
from harbor.environments.docker.compose_env import ComposeInfraEnvVars, legacy_log_mount_env_vars
from harbor.environments.options import EnvironmentOptions
from harbor.models.task.config import NetworkMode, NetworkPolicy, TaskConfig
from harbor.models.trial.config import ResourceMode, ServiceVolumeConfig
from harbor.utils.env import get_required_host_vars
from pydantic import Field

import fumehood
from fumehood import Policy, Result, aio, compose
from fumehood.hostenv import allowlists
from fumehood.integrations import commands, projects, task_files, transfers

__all__ = ["FumehoodEnvironment"]

# No server has this name. A project without any rule would get the public internet.
_NOWHERE = "no-network.invalid"
_DEFAULT_STORAGE_MB = 10240
# What `docker exec` returns for a command that it cannot start.
_CANNOT_START = 126
# Harbor itself keeps `tests`, `solution` and `steps` inside the task's folder.
_FOLLOWED = ("task.toml", "instruction.md", "trajectory.json", "environment")


class _Options(EnvironmentOptions):
    policy: Path | None = Field(None, description="A policy file, which bounds every task.")
    gpu: bool | int | str = Field(False, description="The GPUs that a task may ask for.")
    keep_containers: bool = Field(False, description="Leaves the sandboxes open at the end.")


class FumehoodEnvironment(BaseEnvironment):
    """Runs a Harbor task's services in sandboxes. Harbor creates its objects.

    Attributes:
        project: The `fumehood.compose.aio.Project`, from `start` until `stop`.
        options: The values of `--ek`.
        options_model: Their schema, which `harbor environment schema` prints.
    """

    options_model = _Options
    options: _Options
    project: compose.aio.Project | None = None

    @staticmethod
    def type() -> str:
        """Return the name by which Harbor's messages call this environment."""
        return "fumehood"

    @classmethod
    def preflight(cls, kwargs: dict[str, Any] | None = None) -> None:
        """Check the options, the policy and the daemon, before any trial is queued.

        Args:
            kwargs: The values of `--ek`.

        Raises:
            SystemExit: The policy is invalid, or the daemon cannot be reached.
        """
        try:
            _callers_policy(cls._parse_options_model(_Options, kwargs))
            fumehood.connect().close()
        except fumehood.Error as error:
            raise SystemExit(f"fumehood: {error}") from None

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        """Say that processors and memory can be limited, but not reserved."""
        return EnvironmentResourceCapabilities(
            cpu_limit=True, memory_limit=True, fractional_cpus=True
        )

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        """What a task can ask for."""
        return EnvironmentCapabilities(
            gpus=True,
            mounted=True,
            docker_compose=True,
            disable_internet=True,
            dynamic_network_policy=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv6_addresses=True,
            network_allowlist_ipv4_cidrs=True,
            network_allowlist_ipv6_cidrs=True,
        )

    async def start(self, force_build: bool) -> None:
        """Build the images, start the services, and wait until they are healthy.

        Args:
            force_build: Builds the task's Dockerfile even if it names a `docker_image`.

        Raises:
            PolicyError: The task asks for more than the policy grants, or than the host has.
            BuildError: A Dockerfile is refused, or a step failed.
            ServiceError: A service cannot start.
        """
        self._policy = _callers_policy(self.options)
        folder = self._task_folder()
        task_files.check_symlinks(folder, _FOLLOWED)
        _check_variables(folder / "task.toml", self._policy)
        self._model = await asyncio.to_thread(self._load, force_build)
        # As with Docker, the task's network policy does not apply to its build.
        keys = self._policy.to_dict() | dict.fromkeys(("workspace", "files", "gpu"))
        for mount in self._trial_mounts():
            with suppress(FileExistsError):
                Path(mount["source"]).mkdir(parents=True)
        self._connection = AsyncExitStack()
        hood = await self._connection.enter_async_context(aio.connect())
        try:
            self._scratch = Path(tempfile.mkdtemp(prefix="fumehood-")).resolve()
            self._connection.push_async_callback(self._remove_scratch)
            binds = (it["source"] for it in self._host_mounts if it["type"] == "bind")
            shared = [os.path.realpath(self.environment_dir / it) for it in binds]
            model = await asyncio.to_thread(
                task_files.with_own_copies, self._model, folder, self._scratch, shared
            )
            self.project = await compose.aio.up(
                hood,
                model,
                publish=False,
                labels={"harness": "harbor", "trial": self.session_id[:256]},
                build_policy=Policy.from_dict(keys).protecting(self._policy),
                progress=lambda line: self.logger.debug("%s", line),
            )
            await self.project.settle()
        except BaseException:
            async with self._connection:
                with suppress(fumehood.Error):
                    await projects.remove(hood, self._model.name)
            raise
        self._write_record(self.project)
        if not self._network_is_public:
            await self._apply_network_policy(self.network_policy)
        await self._upload_environment_dir_after_start()
        await self.ensure_dirs(self._mount_targets(writable_only=True))

    async def stop(self, delete: bool) -> None:
        """Close the sandboxes. Images stay in the cache.

        Args:
            delete: Removes the task's volumes too.
        """
        if not (project := self.project):
            return
        async with self._connection:
            try:
                await self.prepare_logs_for_host()
            finally:
                self.project = None
                # A daemon that has gone took the sandboxes along.
                with suppress(fumehood.Unavailable):
                    if self.options.keep_containers:
                        await project.stop(timeout=1)
                    else:
                        await project.down(volumes=delete, timeout=1)

    async def stop_service(self, service: str) -> None:
        """End every process of a service. Its files can still be copied.

        Args:
            service: Its name.
        """
        box = self._sandbox(service)
        await self._started().stop(service, timeout=1)
        # This also ends the jobs that commands have left in the background.
        await box.snapshot(force=True)

    async def prepare_logs_for_host(self) -> None:
        """Give the user what other users have written in the trial's mounted folders."""
        if self.project and (targets := [it["target"] for it in self._trial_mounts()]):
            # Root inside is the user outside.
            with suppress(fumehood.NotFound):
                await self._sandbox().run(["chown", "-R", "0:0", *targets], user="0", timeout=600)

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        """Run a script with bash in the main service.

        Args:
            command: The script.
            cwd: Its folder. The default is the task's `workdir`, or else the image's.
            env: Variables to set on top of the task's.
            timeout_sec: How long to wait. As with Docker, the command then goes on.
            user: The user to run as. The default is the phase's, or else the image's.

        Returns:
            The result. `stdout` has both streams, and `stderr` the denials of a failed command.

        Raises:
            RuntimeError: The command timed out.
        """
        cwd, user = cwd or self.task_env_config.workdir, self._resolve_user(user)
        argv = ["bash", "-c", command]
        return await self._run(self._sandbox(), argv, cwd, self._merge_env(env), timeout_sec, user)

    async def service_exec(
        self,
        command: str,
        *,
        service: str | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        """Run a script in a service. Any but the main one uses sh, and its own defaults.

        Args:
            command: The script.
            service: Its name. The default is the main service.
            cwd: As for `exec`.
            env: As for `exec`.
            timeout_sec: As for `exec`.
            user: As for `exec`.
        """
        if self.is_main_service(service):
            return await self.exec(command, cwd, env, timeout_sec, user)
        argv = ["sh", "-c", command]
        return await self._run(self._sandbox(service), argv, cwd, env, timeout_sec, user)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        """Copy a file into the main service, as root.

        Args:
            source_path: The file.
            target_path: Its path inside, or a folder to put it in.
        """
        await transfers.upload_file(self._sandbox(), source_path, target_path)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        """Merge a folder into one of the main service's, as root.

        Args:
            source_dir: The folder.
            target_dir: The folder inside, which is made if need be.
        """
        await transfers.upload_folder(self._sandbox(), source_dir, target_dir)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        """Copy a file from the main service.

        Args:
            source_path: Its path inside.
            target_path: The path of the copy, or a folder to put it in.
        """
        await self.service_download_file(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        """Merge a folder of the main service's into one of the host's.

        Args:
            source_dir: The folder inside. Symlinks that lead out of it are left out.
            target_dir: The host's folder, which is made if need be.
        """
        await self.service_download_dir(source_dir, target_dir)

    async def service_download_file(
        self, source_path: str, target_path: Path | str, *, service: str | None = None
    ) -> None:
        """Do as `download_file` does, for any service.

        Args:
            source_path: As for `download_file`.
            target_path: As for `download_file`.
            service: Its name. The default is the main service.
        """
        limit = (self._effective_storage_mb or _DEFAULT_STORAGE_MB) << 20
        for path in await transfers.download(
            self._sandbox(service), source_path, target_path, limit
        ):
            self.logger.debug("Left out %r, a symlink that leads out of the download", path)

    async def service_download_dir(
        self, source_dir: str, target_dir: Path | str, *, service: str | None = None
    ) -> None:
        """Do as `download_dir` does, for any service.

        Args:
            source_dir: As for `download_dir`.
            target_dir: As for `download_dir`.
            service: Its name. The default is the main service.
        """
        await self.service_download_file(f"{source_dir}/.", target_dir, service=service)

    async def attach(self) -> None:
        """Open a shell in the main service, and return when it ends."""
        argv = [sys.executable, "-P", "-m", "fumehood", "shell", self._sandbox().id]
        await asyncio.to_thread(subprocess.call, argv)

    @property
    def _uses_compose(self) -> bool:
        return bool(self._compose_files())

    def _task_folder(self) -> Path:
        """Found before symlinks are followed, so that none of the task's can move it."""
        above = self.environment_dir.absolute().parents[:3]
        tasks = (it for it in above if (it / "task.toml").exists())
        return next(tasks, self.environment_dir).resolve()

    async def _remove_scratch(self) -> None:
        if not self.options.keep_containers:
            await asyncio.to_thread(shutil.rmtree, self._scratch, ignore_errors=True)

    def _trial_mounts(self) -> list[ServiceVolumeConfig]:
        """Those that `auto_mounting` has added, for logs and artifacts."""
        trial = self.trial_paths.trial_dir.resolve()
        binds = (it for it in self._host_mounts if it["type"] == "bind" and not it.get("read_only"))
        return [it for it in binds if Path(it["source"]).resolve().is_relative_to(trial)]

    def _compose_files(self) -> list[Path]:
        own = self.environment_dir / COMPOSE_FILE_NAME
        return [own] * own.exists() + self.extra_docker_compose_paths

    def _validate_definition(self) -> None:
        require_agent_environment_definition(
            self.environment_dir,
            docker_image=self.task_env_config.docker_image,
            extra_docker_compose_paths=self.extra_docker_compose_paths,
        )

    def _load(self, force_build: bool) -> compose.Model:
        """Merges the same layers as Harbor's Docker environment, in the same order."""
        folder, image = self.environment_dir.resolve(), self.task_env_config.docker_image
        if not should_use_prebuilt_docker_image(
            folder, docker_image=image, force_build=force_build
        ):
            image = None
        cpus = self._resource_limit_value("cpu", auto_mode=ResourceMode.LIMIT)
        memory = self._resource_limit_value("memory", auto_mode=ResourceMode.LIMIT)
        first: dict[str, Any] = {"image": image} if image else {"build": {"context": folder}}
        first |= {"command": ["sh", "-c", "sleep infinity"], "cpus": cpus}
        first |= {"mem_limit": memory and f"{memory}m"}
        if count := self._effective_gpus:
            if not self._policy.to_dict().get("gpu"):
                raise fumehood.PolicyError("the task asks for a GPU; allow that with --ek gpu=true")
            # In the first layer, so that a compose file's own choice replaces it.
            first["deploy"] = {"resources": {"reservations": {"devices": [{"count": count}]}}}
        last: dict[str, Any] = {"environment": self._startup_env(), "volumes": self._host_mounts}
        volumes: dict[str, Any] = {
            it["source"]: {} for it in self._host_mounts if it["type"] == "volume"
        }
        own = ComposeInfraEnvVars(
            main_image_name=f"hb__{self.environment_name}".lower(),
            context_dir=str(folder),
            prebuilt_image_name=image,
            cpus=self._effective_cpus,
            memory=f"{size}M" if (size := self._effective_memory_mb) else None,
        )
        variables = self._startup_env() | own.to_env_dict()
        variables |= legacy_log_mount_env_vars(self._host_mounts, host_value="source")
        return compose.load(
            {"services": {MAIN: first}},
            *self._compose_files(),
            {"services": {MAIN: last}, "volumes": volumes},
            name=projects.unique_name(self.session_id),
            directory=folder,
            root=self._task_folder(),
            variables=variables,
            policy=self._project_policy(),
        )

    def _project_policy(self) -> Policy:
        """The caller's, with grants for the caller's mounts, and the first phase's rules."""
        keys = self._policy.to_dict()
        files = keys.setdefault("files", {})
        for mount in self._host_mounts:
            if mount["type"] == "bind":
                grants = files.setdefault("read" if mount.get("read_only") else "write", [])
                grants.append(str(self.environment_dir.absolute() / mount["source"]))
        for phase in self._phase_network_policies:
            self._rules(phase)
        if not self._network_is_public:
            allow, _ = self._rules(self.network_policy)
            keys["network"] = keys.get("network", {}) | {"allow": allow or [_NOWHERE], "ask": []}
        return Policy.from_dict(keys).protecting(self._policy)

    def _rules(self, phase: NetworkPolicy) -> tuple[list[str], list[str]]:
        """The `allow` and `ask` rules of a phase."""
        keys = self._policy.to_dict()
        network = keys.get("network", {})
        allow, ask, pins = (network.get(it, []) for it in ("allow", "ask", "hosts"))
        allow = allow or ([] if ask else ["@internet"])
        if phase.network_mode == NetworkMode.PUBLIC:
            return allow, ask
        if "extends" in keys:
            raise fumehood.PolicyError(
                "the task restricts its network, which cannot be done to a preset; "
                'list the servers in "network.allow"'
            )
        found = []
        for host in phase.allowed_hosts if phase.network_mode == NetworkMode.ALLOWLIST else ():
            if not (rules := allowlists.narrowed(allow, pins, host)):
                self.logger.warning("The task lists %s, which the policy does not allow", host)
            found += rules
        if ask and found:
            raise fumehood.PolicyError('a task\'s allowlist cannot be joined with "network.ask"')
        return allowlists.without_repeats(found, pins), []

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        allow, ask = self._rules(network_policy)
        for name, box in self._started().sandboxes.items():
            if self._model.services[name].reaches_outside:
                await box.set_network(allow=allow, ask=ask)

    def _write_record(self, project: compose.aio.Project) -> None:
        """Leads from a trial to its sandboxes' records in the audit store."""
        self.trial_paths.trial_dir.mkdir(parents=True, exist_ok=True)
        with (self.trial_paths.trial_dir / "fumehood.jsonl").open("a") as file:
            for service, box in project.sandboxes.items():
                keys = {"session_id": self.session_id, "service": service, "sandbox_id": box.id}
                print(json.dumps({"version": 1} | keys), file=file)

    def _started(self) -> compose.aio.Project:
        if not self.project:
            raise RuntimeError("the environment is not running")
        return self.project

    def _sandbox(self, service: str | None = None) -> aio.Sandbox:
        return self._started().sandbox(service or MAIN)

    async def _run(
        self,
        box: aio.Sandbox,
        argv: list[str],
        cwd: str | None,
        env: dict[str, str] | None,
        timeout: int | None,
        user: str | int | None,
    ) -> ExecResult:
        """Ends nothing early: the tests may need the servers of an agent whose time ran out."""
        try:
            process = await box.start(commands.merged(argv), cwd=cwd or None, env=env, user=user)
        except fumehood.InvalidRequest as error:
            return ExecResult(stdout=f"fumehood: {error}\n", return_code=_CANNOT_START)
        await process.close_stdin()
        try:
            async with asyncio.timeout(timeout or None) as deadline:
                if callback := self._output_callback():
                    await _relay(process, callback)
                return _exec_result(await process.wait())
        except TimeoutError:
            if not deadline.expired():
                raise
            raise RuntimeError(f"Command timed out after {timeout} seconds") from None


def _callers_policy(options: _Options) -> Policy:
    policy = projects.task_policy(options.policy)
    if options.gpu is False:
        return policy
    gpu = options.gpu is True or str(options.gpu)
    return Policy.from_dict(policy.to_dict() | {"gpu": gpu}).protecting(policy)


def _check_variables(file: Path, policy: Policy) -> None:
    """Harbor asks before it hands the user's variables to a task, but overlooks these tables."""
    if not file.is_file():
        return
    task = TaskConfig.model_validate_toml(file.read_text())
    steps = [it.verifier for it in task.steps or ()]
    tables = [it.env for it in steps]
    tables += [it.environment.env for it in (task.verifier, *steps) if it.environment]
    passed = policy.to_dict().get("env", {}).get("pass", ())
    for name, _ in (it for table in tables for it in get_required_host_vars(table)):
        if name in os.environ and name not in passed:
            raise fumehood.PolicyError(
                f'a verifier of the task asks for your variable {name!r}; allow it in "env.pass"'
            )


async def _relay(process: aio.Process, callback: OutputCallback) -> None:
    """Harbor's callbacks expect whole lines. One of over a million characters comes in parts."""
    decoder, pending = codecs.getincrementaldecoder("utf-8")("replace"), ""
    async for chunk in process.output():
        *lines, pending = (pending + decoder.decode(chunk.data)).split("\n")
        for line in lines:
            await callback(f"{line}\n", "stdout")
        if len(pending) > 1 << 20:
            await callback(pending, "stdout")
            pending = ""
    if pending := pending + decoder.decode(b"", final=True):
        await callback(pending, "stdout")


def _exec_result(result: Result) -> ExecResult:
    return ExecResult(
        stdout=commands.text(result, "stdout") + commands.text(result, "stderr") or None,
        stderr="".join(commands.failure_notes(result)) or None,
        return_code=result.exit_code,
    )
