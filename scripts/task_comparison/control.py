"""The control: buildah builds a task, and runc runs it, through podman and without root."""

import fnmatch
import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from graphlib import TopologicalSorter
from pathlib import Path
from secrets import token_hex
from typing import Any

from fumehood.compose import settling
from task_comparison import outcomes
from task_comparison.outcomes import Outcome
from task_comparison.tasks import Build, CannotCompare, Task, pairs, words

_START_SECONDS = 120
_OPEN_LOGS = "{ [ ! -d /logs/verifier ] || chmod 777 /logs/verifier; }"


class Control:
    def __init__(self, folder: Path, network: str, bases: dict[str, Path]) -> None:
        """`bases` has patterns of names, each with the OCI archive that stands in for them."""
        self._folder, self._network, self._bases = folder, network, bases
        self._pulled: dict[Path, str] = {}
        self._lock = threading.Lock()
        (folder / "run").mkdir(0o700)
        (folder / "storage.conf").write_text(
            f'[storage]\ndriver = "overlay"\ngraphroot = "{folder}/store"\n'
            f'runroot = "{folder}/run"\nrootless_storage_path = "{folder}/store"\n'
        )
        (folder / "containers.conf").write_text(
            "[containers]\ndefault_ulimits = []\n"
            '[engine]\nruntime = "runc"\ncgroup_manager = "cgroupfs"\nevents_logger = "none"\n'
        )
        self._env = os.environ | {
            "XDG_RUNTIME_DIR": f"{folder}/run",
            "CONTAINERS_CONF": f"{folder}/containers.conf",
            "CONTAINERS_STORAGE_CONF": f"{folder}/storage.conf",
        }

    def close(self) -> None:
        self._call("podman", "rm", "--all", "--depend", "--force", "--time=0")
        # This process holds podman's user namespace, in which the files can be removed.
        holder = int((self._folder / "run/libpod/tmp/pause.pid").read_text())
        try:
            self._call("podman", "unshare", "sh", "-c", _REMOVE, "sh", str(self._folder))
        finally:
            os.kill(holder, signal.SIGKILL)
            shutil.rmtree(self._folder, ignore_errors=True)

    def build(self, build: Build) -> str:
        for name in re.findall(r"(?im)^FROM\s+(?:--\S+\s+)?(\S+)", build.dockerfile.read_text()):
            self._stand_in(name)
        network = ["--network=none"] if self._network == "none" else []
        arguments = [f"--build-arg={key}={value}" for key, value in build.arguments.items()]
        flags = ["--quiet", "--format=docker", "--isolation=rootless", "--runtime=runc", *network]
        output = self._call(
            "buildah", "build", *flags, *arguments, "-f", str(build.dockerfile), str(build.context)
        )
        return output.split()[-1]

    def read(self, image: str, script: str) -> str:
        flags = ["--rm", "--network=none", "--user=0", "--entrypoint=sh", "--log-driver=none"]
        return self._call("podman", "run", *flags, image, "-c", script)

    def settings(self, image: str) -> dict[str, Any]:
        found = json.loads(self._call("buildah", "inspect", "--type=image", image))
        return dict(found["OCIv1"]["config"])

    def trial(self, task: Task, images: dict[str, str], solves: bool, log: Path) -> Outcome:
        with self._up(task, images) as main:
            solution, shell = ("/solution", "-c") if task.is_harbor else ("/oracle", "-lc")
            if solves:
                own = task.folder / ("solution" if task.is_harbor else "solution.sh")
                self._upload(main, solution, own)
                script = f"{solution}/{'solve.sh' if task.is_harbor else 'solution.sh'}"
                said = self._script(main, shell, script, task.agent_seconds)
                log.with_suffix(".solution.txt").write_text(said)
            runner = [] if task.is_harbor else [task.folder / "run-tests.sh"]
            self._upload(main, "/tests", task.folder / "tests", *runner)
            script = "/tests/test.sh" if task.is_harbor else "/tests/run-tests.sh"
            user = [] if task.is_harbor else ["--user=0"]
            log.write_text(output := self._script(main, shell, script, task.test_seconds, *user))
            if not task.is_harbor:
                return outcomes.of_tests(output)
            read = "cd /logs/verifier; cat reward.json || cat reward.txt || echo null"
            rewards = json.loads(self._call("podman", "exec", main, "sh", "-c", read))
            return outcomes.of_rewards(rewards, output)

    def _script(self, container: str, shell: str, script: str, seconds: float, *flags: str) -> str:
        """A file takes the output, so that a server which the script starts can outlive it."""
        line = f"out=$(mktemp); timeout {seconds} bash {script} </dev/null >$out 2>&1; cat $out"
        return self._call("podman", "exec", *flags, container, "bash", shell, line)

    def _upload(self, container: str, target: str, *sources: Path) -> None:
        parts = [["-C", it, "."] if it.is_dir() else ["-C", it.parent, it.name] for it in sources]
        archive = subprocess.check_output(["tar", "-c", *(it for part in parts for it in part)])
        unpack = ["sh", "-c", f"mkdir -p {target} && tar -xoC {target} && {_OPEN_LOGS}"]
        self._call("podman", "exec", "-i", "--user=0", container, *unpack, stdin=archive)

    @contextmanager
    def _up(self, task: Task, images: dict[str, str]) -> Iterator[str]:
        """The services share one new network namespace, where each name leads to loopback."""
        trial = Path(tempfile.mkdtemp(dir=self._folder))
        shutil.copytree(task.folder, trial / "task", symlinks=True)
        prefix, started = token_hex(4), list[str]()
        needs = {name: _conditions(it) for name, it in task.services.items()}
        names = {
            it.get(key, name)
            for name, it in task.services.items()
            for key in ("", "hostname", "container_name")
        }
        (trial / "hosts").write_text(f"127.0.0.1 localhost {' '.join(names)}\n")
        network = f"--network={self._network}"
        try:
            if len(needs) > 1:
                idle = ["--entrypoint=sleep", self._image(task, task.main, images), "infinity"]
                started.append(prefix)
                self._call("podman", "run", "-d", f"--name={prefix}", network, *idle)
                network = f"--network=container:{prefix}"
            order = list(TopologicalSorter(needs).static_order())
            for name in order if len(order) > 1 else ():
                self._fill_volumes(
                    self._image(task, name, images), _mounts(task, name, prefix, trial)
                )
            for name in order:
                for other, condition in needs[name].items():
                    self._wait(f"{prefix}-{other}", task.services[other], condition)
                service = task.services[name]
                flags = [network, f"--volume={trial}/hosts:/etc/hosts", *_flags(service)]
                flags += _mounts(task, name, prefix, trial / "task")
                command = [self._image(task, name, images), *words(service.get("command", []))]
                started.append(f"{prefix}-{name}")
                self._call("podman", "run", "-d", f"--name={started[-1]}", *flags, *command)
            for name in order:
                self._settle(f"{prefix}-{name}", words(task.services[name].get("command", [])))
            yield f"{prefix}-{task.main}"
        finally:
            for name in reversed(started):
                with suppress(CannotCompare):
                    self._call("podman", "rm", "--force", "--time=0", name)

    def _fill_volumes(self, image: str, mounts: Iterator[str]) -> None:
        """Docker fills each volume from the images before any service starts; podman does not."""
        shared = [it for it in mounts if not re.match(r"--volume=(/|\w+-(agent-)?logs:)", it)]
        if shared:
            self._call(
                "podman", "run", "--rm", "--network=none", "--entrypoint=true", *shared, image
            )

    def _settle(self, container: str, command: list[str]) -> None:
        """The same wait as in Fumehood, or a busy machine would decide the tasks' races."""
        if not settling.does_nothing(command):
            with suppress(CannotCompare):
                wait = ["timeout", "30", "sh", "-c", settling.SCRIPT]
                self._call("podman", "exec", container, *wait)

    def _wait(self, container: str, service: dict[str, Any], condition: str) -> None:
        if condition == "service_completed_successfully":
            if (status := self._call("podman", "wait", container).strip()) != "0":
                raise CannotCompare(f"{container} ended with {status}")
        elif condition == "service_healthy":
            test = service["healthcheck"]["test"]
            kind, *rest = ["CMD-SHELL", test] if isinstance(test, str) else test
            argv = rest if kind == "CMD" else ["sh", "-c", *rest]
            for _ in range(_START_SECONDS):
                with suppress(CannotCompare):
                    self._call("podman", "exec", container, *argv)
                    return
                time.sleep(1)
            raise CannotCompare(f"{container} did not become healthy")

    def _image(self, task: Task, service: str, images: dict[str, str]) -> str:
        return images.get(service) or self._stand_in(task.services[service]["image"])

    def _stand_in(self, name: str) -> str:
        archive = next((to for it, to in self._bases.items() if fnmatch.fnmatch(name, it)), None)
        if archive:
            with self._lock:
                if archive not in self._pulled:
                    pulled = self._call("buildah", "pull", "--quiet", f"oci-archive:{archive}")
                    self._pulled[archive] = pulled.split()[-1]
                self._call("buildah", "tag", self._pulled[archive], name)
        return name

    def _call(self, *argv: str, stdin: bytes = b"") -> str:
        done = subprocess.run(argv, env=self._env, input=stdin, capture_output=True, check=False)
        if done.returncode:
            said = (done.stdout + done.stderr).decode(errors="replace")[-1000:]
            raise CannotCompare(f"{' '.join(argv[:2])} ended with {done.returncode}: {said}")
        return done.stdout.decode(errors="backslashreplace")


_REMOVE = 'umount "$1/store/overlay" 2>/dev/null; rm -rf "$1"'


def _conditions(service: dict[str, Any]) -> dict[str, str]:
    needs = service.get("depends_on", [])
    if isinstance(needs, list):
        return dict.fromkeys(needs, "service_started")
    return {name: it["condition"] for name, it in needs.items()}


def _flags(service: dict[str, Any]) -> Iterator[str]:
    yield from (f"--env={key}={it}" for key, it in pairs(service.get("environment")).items())
    if "entrypoint" in service:
        yield f"--entrypoint={json.dumps(words(service['entrypoint']))}"
    for key, flag in (("user", "--user"), ("working_dir", "--workdir")):
        if key in service:
            yield f"{flag}={service[key]}"


def _mounts(task: Task, service: str, prefix: str, copy: Path) -> Iterator[str]:
    """Of the host, a container gets only the trial's own copy of the task."""
    volumes = task.services[service].get("volumes", [])
    logs = ["verifier-logs:/logs/verifier"] if task.is_harbor and service == task.main else []
    for volume in (*volumes, *logs):
        if not isinstance(volume, str) or not re.fullmatch("[^:]+:[^:]+(:r[ow])?", volume):
            raise CannotCompare(f"the control does not follow the volume {volume}")
        source, rest = volume.split(":", 1)
        if source.startswith((".", "/", "~")):
            yield f"--volume={copy / task.inside(source).relative_to(task.folder)}:{rest}"
        else:
            yield f"--volume={prefix}-{source}:{rest}"
