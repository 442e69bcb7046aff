"""Building a benchmark's task beside buildah, and its trials beside podman and runc."""

import itertools
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import fumehood
from benchmarks.crowds import memory_in_use
from benchmarks.measuring import TRUE, Bench, Figure, checked, medians
from fumehood import compose
from support import debian

# The steps of a usual task, with a local user and data in place of packages from the network.
_DOCKERFILE = """\
FROM localhost/base
RUN adduser --quiet --disabled-password --gecos "" agent
WORKDIR /app
COPY data/ data/
COPY setup.sh .
RUN sh setup.sh
"""
_SETUP = "cat data/* | sort >all.txt && tar czf data.tar.gz data && chown -R agent .\n"
_IDLE = ["sleep", "infinity"]
_TRIALS = 200
_NUMBERS = itertools.count()


def builds(bench: Bench) -> Iterator[Figure]:
    context, layout = _task(bench)
    bases = {"localhost/base": f"oci:{layout}"}
    ours = [sys.executable, "-m", "fumehood", "image", "build", "-q", "--network=none"]
    ours += [f"--base=localhost/base=oci:{layout}"]
    with _peers(bench, layout) as peer:
        build = partial(peer, "buildah", "build", "-q", "--network=none", "--runtime=runc")
        contenders = {
            "cold": partial(_call, *ours, "--no-cache", context),
            "buildah": partial(build, context),
            "cached": partial(_call, *ours, context),
            "layers": partial(build, "--layers", context),
            "python": partial(bench.hood.build_image, context, bases=bases, network="none"),
        }
        p50 = medians(contenders, bench.rounds)
    yield Figure("a cold build", p50["cold"], "buildah", p50["buildah"], 1.0)
    yield Figure("a cached build", p50["cached"], "buildah", p50["layers"], 0.2)
    yield Figure("a cached build, from Python", p50["python"], "buildah", p50["layers"], 0.2)


def trials(bench: Bench) -> Iterator[Figure]:
    context, layout = _task(bench)
    image = bench.hood.build_image(context, bases={"localhost/base": f"oci:{layout}"}, tag="task")
    service = {"image": "task", "command": _IDLE, "network_mode": "none"}
    (path := bench.workspace / "compose.yaml").write_text(
        json.dumps({"services": {"main": service}})
    )
    model = compose.load(path).changed(images={"main": image.id})
    with _peers(bench, layout) as peer:
        peer("buildah", "build", "-q", "--network=none", "--runtime=runc", "-t=task", context)
        root = peer("buildah", "mount", peer("buildah", "from", "task"))
        contenders = {
            "ours": partial(_in_fumehood, bench.hood, model),
            "podman": partial(_in_podman, peer),
            "runc": partial(_in_runc, _bundle(bench.workspace / "bundle", root)),
        }
        p50 = medians(contenders, bench.rounds, calls=2)
    yield Figure("start, one command and stop", p50["ours"], "podman", p50["podman"], 0.3)
    yield Figure("the same", p50["ours"], "runc", p50["runc"], 0.3)
    yield from _at_once(bench.hood, model)


def _at_once(hood: fumehood.Hood, model: compose.Model) -> Iterator[Figure]:
    # The kernel frees the containers' namespaces later, and that must not count in our favour.
    time.sleep(2)
    memory, disk = memory_in_use(), _disk_in_use()
    with ExitStack() as stack, ThreadPoolExecutor(4) as pool:

        def start(_: int) -> None:
            box = stack.enter_context(_trial(hood, model))
            checked(lambda: box.run(["sh", "-c", "wc all.txt >answer.txt"]))()

        list(pool.map(start, range(_TRIALS)))
        time.sleep(2)
        memory, disk = (memory_in_use() - memory) / _TRIALS, (_disk_in_use() - disk) / _TRIALS
    yield Figure(f"memory for each of {_TRIALS} trials at once", memory, "5 MiB", 5120, 1.0, "KiB")
    yield Figure("disk for each of them", disk, "1 MiB", 1024, 1.0, "KiB")


@contextmanager
def _trial(hood: fumehood.Hood, model: compose.Model) -> Iterator[fumehood.Sandbox]:
    """As `fumehood bench` and Harbor's environment start and stop one."""
    project = compose.up(hood, model.changed(name=f"trial-{next(_NUMBERS)}"), publish=False)
    try:
        project.settle()
        yield project.sandbox("main")
    finally:
        project.down(volumes=True, timeout=0)


def _in_fumehood(hood: fumehood.Hood, model: compose.Model) -> None:
    with _trial(hood, model) as box:
        checked(lambda: box.run(TRUE))()


def _in_podman(peer: Callable[..., str]) -> None:
    name = peer("podman", "run", "--detach", "--network=none", "task", *_IDLE)
    try:
        peer("podman", "exec", name, *TRUE)
    finally:
        peer("podman", "rm", "--force", "--time=0", name)


def _in_runc(bundle: Path) -> None:
    runc, name = ["runc", "--root", bundle / "state"], f"fumehood-bench-{os.getpid()}"
    # The container would keep a pipe open.
    subprocess.run([*runc, "run", "--detach", name], cwd=bundle, check=True)
    try:
        _call(*runc, "exec", name, *TRUE)
    finally:
        _call(*runc, "delete", "--force", name)


def _bundle(folder: Path, root: str) -> Path:
    folder.mkdir()
    subprocess.run(["runc", "spec"], cwd=folder, check=True)
    config = json.loads((folder / "config.json").read_text())
    config["process"] |= {"terminal": False, "args": _IDLE}
    (folder / "config.json").write_text(json.dumps(config | {"root": {"path": root}}))
    return folder


def _task(bench: Bench) -> tuple[Path, Path]:
    """Gives the context, and an OCI layout of its base."""
    (data := bench.workspace / "task/data").mkdir(parents=True)
    for number in range(50):
        (data / f"{number}.log").write_text("".join(f"{number} {it}\n" for it in range(1000)))
    (data.parent / "Dockerfile").write_text(_DOCKERFILE)
    (data.parent / "setup.sh").write_text(_SETUP)
    settings = {"Env": ["PATH=/usr/sbin:/usr/bin"]}
    layers, history = [debian.debian_root()], [{"created_by": "debootstrap"}]
    return data.parent, debian.oci_layout(
        bench.workspace / "base", layers, settings, history=history
    )


@contextmanager
def _peers(bench: Bench, layout: Path) -> Iterator[Callable[..., str]]:
    """Calls buildah or podman, on a store of their own that has the base."""
    store = bench.workspace / "store"
    flags = [f"--root={store}", f"--runroot={store}-run", "--storage-driver=overlay"]
    flags += ["--storage-opt=overlay.skip_mount_home=true", "--cgroup-manager=cgroupfs"]
    (settings := bench.workspace / "containers.conf").write_text(
        f'[containers]\ndefault_ulimits = []\n[engine]\nruntime = "runc"\n'
        f'events_logger = "none"\ntmp_dir = "{store}-tmp"\n'
    )

    def peer(program: str, *arguments: str | Path) -> str:
        return _call(program, *flags, *arguments, CONTAINERS_CONF=str(settings))

    peer("buildah", "tag", peer("buildah", "pull", "-q", f"oci:{layout}"), "localhost/base")
    try:
        yield peer
    finally:
        peer("buildah", "rm", "--all")


def _call(*argv: str | Path, **env: str) -> str:
    done = subprocess.run(argv, env=os.environ | env, stdout=subprocess.PIPE, text=True, check=True)
    return done.stdout.strip()


def _disk_in_use() -> int:
    """In KiB: all that the daemon keeps, with its audit store."""
    return int(_call("du", "-sk", os.environ["FUMEHOOD_HOME"]).split()[0])
