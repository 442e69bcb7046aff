"""Turns a policy's `gpu` into devices, the driver's files, and the variables that lead to them."""

import os
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from operator import or_
from os.path import basename, dirname
from pathlib import Path

from fumehood._base.quoting import one_of, quote
from fumehood.daemon.launch import cdi, nvidia
from fumehood.daemon.launch.specs import DEFAULT_PATH, Gpu
from fumehood.errors import PolicyError, UnsupportedHost
from fumehood.policy.wire import Mount, ResolvedPolicy

# These hold a symlink to each of the driver's libraries and programs.
_LIBRARIES = "/.fumehood/gpu/lib"
_PROGRAMS = "/.fumehood/gpu/bin"
# Every distribution's loader searches one of these for what its cache lacks.
_SEARCHED = ("/usr/lib", "/usr/lib64")
# A container has all of /sys, so no spec names what drivers read there.
_IN_SYS = (
    "/sys/module/nvidia/initstate",
    "/sys/module/nvidia_uvm/initstate",
    "/sys/devices/system/memory/block_size_bytes",
    "/sys/devices/system/node",
)


def prepare(policy: ResolvedPolicy) -> tuple[ResolvedPolicy, Gpu]:
    """Returns the policy with the variables that its GPUs need, and the rest of their needs."""
    if not policy.gpus:
        return policy, Gpu()
    folders = policy.caller.cdi_dirs or cdi.FOLDERS
    edits = _chosen(policy.gpus, folders)
    for source in (*edits.devices.values(), *edits.files.values()):
        if not os.path.exists(source) and source not in _sockets(edits):
            raise UnsupportedHost(
                f"gpu: a CDI spec names {quote(source)}, which does not exist; generate it again"
            )
    files = {
        target: os.path.realpath(source)
        for target, source in edits.files.items()
        if source not in _sockets(edits)
    }
    links = {path: source for path, source in edits.devices.items() if path != source}
    env = edits.env | dict(policy.env)
    if policy.image:
        places = {target: target for target in files}
        # Triton, and so torch.compile, asks the loader's cache, which is the image's.
        env.setdefault("TRITON_LIBCUDA_PATH", _LIBRARIES)
    else:
        # The host's system folders cannot take a mount point, so each file keeps its own path.
        places = files
        links |= {target: source for target, source in files.items() if target != source}
        path = env.get("PATH", policy.caller.env.get("PATH", DEFAULT_PATH))
        env["PATH"] = f"{path}:{_PROGRAMS}"
        env["LD_LIBRARY_PATH"] = ":".join(filter(None, (env.get("LD_LIBRARY_PATH"), _LIBRARIES)))
    links |= _links(edits, files, places, in_image=bool(policy.image))
    mounts = [Mount(source, places[target]) for target, source in files.items()]
    mounts += [Mount(path, path) for path in _IN_SYS if os.path.exists(path)]
    # A command that could change a spec could choose what the next sandbox gets.
    caller = replace(policy.caller, policy_files=(*policy.caller.policy_files, *folders))
    return replace(policy, env=env, caller=caller), Gpu(
        devices=sorted(set(edits.devices.values())),
        files=mounts,
        links=sorted(links.items()),
    )


def _chosen(names: tuple[str, ...], folders: tuple[str, ...]) -> cdi.Edits:
    known = cdi.gpus(folders) or nvidia.gpus()
    if not known:
        raise UnsupportedHost(
            f"gpu: found no GPU: no CDI spec in {' or '.join(folders)} describes one, and there "
            "is no /dev/nvidia0; install the driver, or leave out --gpu"
        )
    chosen = []
    for name in names:
        kind, _, own = name.rpartition("=")
        matching = [
            edits
            for it, edits in known.items()
            if kind in ("", it.partition("=")[0]) and own in ("all", it.partition("=")[2])
        ]
        if not matching:
            raise PolicyError(f"gpu: the host has no GPU {quote(name)}; use {one_of(known)}")
        chosen += matching
    return reduce(or_, chosen)


def _sockets(edits: cdi.Edits) -> list[str]:
    """A socket leads to a service of the host's, so it needs a grant of its own."""
    return [it for it in edits.files.values() if basename(it) == "socket" or Path(it).is_socket()]


def _links(
    edits: cdi.Edits, files: dict[str, str], places: dict[str, str], *, in_image: bool
) -> dict[str, str]:
    """The symlinks that do what `ldconfig` and the spec's hooks would."""
    links, libraries = dict(edits.links), dict[str, str]()
    for target, source in files.items():
        folder, name = os.path.split(target)
        if ".so" in name and folder in edits.library_folders:
            names = _other_names(source) - {name}
            libraries |= dict.fromkeys([name, *names], places[target])
            links = {f"{folder}/{it}": name for it in names} | links
        elif basename(folder) in ("bin", "sbin"):
            links[f"{'/usr/bin' if in_image else _PROGRAMS}/{name}"] = places[target]
    for path, target in edits.links.items():
        if dirname(path) in edits.library_folders:
            libraries.setdefault(basename(path), target)
    links |= {f"{_LIBRARIES}/{name}": target for name, target in libraries.items()}
    searched = _SEARCHED if in_image else ()
    return {f"{it}/{name}": f"{_LIBRARIES}/{name}" for it in searched for name in libraries} | links


def _other_names(library: str) -> set[str]:
    """The names that `ldconfig` has given it on the host, such as libcuda.so.1."""
    start = basename(library).partition(".so")[0] + ".so"
    with suppress(OSError), os.scandir(dirname(library)) as entries:
        alike = (it for it in entries if it.name.startswith(start))
        return {it.name for it in alike if os.path.realpath(it.path) == library}
    return set()
