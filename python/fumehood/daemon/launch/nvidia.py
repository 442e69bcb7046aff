"""Finds NVIDIA's GPUs and their driver on a host that has no CDI spec for them."""

import os
import re
import shutil
from contextlib import suppress
from glob import glob
from pathlib import Path

from fumehood.daemon.launch.cdi import Edits
from fumehood.daemon.launch.specs import DEFAULT_PATH
from fumehood.errors import UnsupportedHost

KIND = "nvidia.com/gpu"
# Where an image gets the driver, so that nothing of its own is covered.
_PLACE = "/.fumehood/gpu/driver"
_SHARED_DEVICES = (
    "/dev/nvidiactl",
    "/dev/nvidia-uvm",
    "/dev/nvidia-uvm-tools",
    "/dev/nvidia-modeset",
)
# Every driver has this, and no CUDA toolkit does.
_MARKER = "libnvidia-ml.so.1"
# Where Kubernetes and NixOS put the driver, without telling the loader's cache.
_UNCACHED = ("/usr/local/nvidia/lib64", "/usr/local/nvidia/lib", "/run/opengl-driver/lib")
_PROGRAMS = ("nvidia-smi", "nvidia-debugdump")


def gpus() -> dict[str, Edits]:
    """Each is there by its index in nvidia-smi, and by its UUID."""
    cards = _cards()
    if not cards:
        return {}
    found, driver = {}, _driver()
    for index, (device, uuid) in enumerate(cards.items()):
        for name in filter(None, (str(index), uuid)):
            found[f"{KIND}={name}"] = driver | Edits(devices={device: device})
    return found


def _cards() -> dict[str, str]:
    """The devices in the order of their addresses on the bus, with their UUIDs if known."""
    present = sorted(glob("/dev/nvidia[0-9]*"), key=lambda path: (len(path), path))
    cards = {}
    for path in sorted(glob("/proc/driver/nvidia/gpus/*/information")):
        with suppress(OSError):
            about = dict(re.findall(r"^(.+?):\s*(\S+)", Path(path).read_text(), re.M))
            cards[f"/dev/nvidia{about.get('Device Minor')}"] = about.get("GPU UUID", "").strip("?")
    return {device: cards.get(device, "") for device in (*cards, *present) if device in present}


def _driver() -> Edits:
    if not os.path.exists("/dev/nvidia-uvm"):
        raise UnsupportedHost("gpu: /dev/nvidia-uvm is missing; run `nvidia-modprobe -u -c 0`")
    marker = _marker()
    real = os.path.realpath(marker)
    version = real.rpartition(".so.")[2]
    files = [
        path
        for folder in {os.path.dirname(marker), os.path.dirname(real)}
        for pattern in (f"lib*.so.{version}", "libnvidia-*.so*")
        for path in map(str, Path(folder).glob(pattern))
        if os.path.isfile(path) and not os.path.islink(path)
    ]
    folders = (
        f"{os.path.dirname(os.path.dirname(real))}/bin:{DEFAULT_PATH}:/run/current-system/sw/bin"
    )
    programs = filter(None, (shutil.which(name, path=folders) for name in _PROGRAMS))
    return Edits(
        devices={path: path for path in _SHARED_DEVICES if os.path.exists(path)},
        files={f"{_PLACE}/lib/{os.path.basename(path)}": path for path in sorted(files)}
        | {f"{_PLACE}/bin/{os.path.basename(path)}": path for path in programs},
        library_folders={f"{_PLACE}/lib"},
    )


def _marker() -> str:
    cached = []
    with suppress(OSError):
        strings = Path("/etc/ld.so.cache").read_bytes().split(b"\0")
        cached = [os.fsdecode(it) for it in strings if it.endswith(f"/{_MARKER}".encode())]
    for path in (*cached, *(f"{folder}/{_MARKER}" for folder in _UNCACHED)):
        # The driver may have a 32-bit copy.
        with suppress(OSError), open(path, "rb") as file:
            if file.read(5) == b"\x7fELF\x02":
                return path
    raise UnsupportedHost(
        f"gpu: the host has an NVIDIA GPU, but its driver's {_MARKER} is not in the loader's "
        "cache; run `ldconfig`, or `nvidia-ctk cdi generate --output /etc/cdi/nvidia.yaml`"
    )
