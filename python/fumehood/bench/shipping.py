"""Takes a container task's folder and images from the driver to a node of a cluster."""

import io
import os
import tarfile
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from hashlib import file_digest
from pathlib import Path

import fumehood
from fumehood import Error, Hood
from fumehood.bench.containers.task import ContainerTask

# A node keeps each image under this name, with its id on the driver as the tag.
_NAME = "fumehood-bench"
PIECE = 32 << 20


def pack(task: ContainerTask) -> bytes:
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        if task.folder:
            archive.add(task.folder, ".", filter=_plain)
    return packed.getvalue()


@contextmanager
def unpacked(task: ContainerTask, packed: bytes) -> Iterator[ContainerTask]:
    with tempfile.TemporaryDirectory(prefix="fumehood-") as scratch:
        folder = Path(os.path.realpath(scratch), "task")
        with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
            # It is the driver's own archive of a real tree, and the modes matter to the task.
            archive.extraction_filter = lambda entry, _: entry
            archive.extractall(folder)
        yield replace(task, folder=folder) if task.folder else task


def find(hood: Hood, ids: Iterable[str]) -> dict[str, str]:
    """Of the driver's ids, those that this daemon has, each with its own id for that image."""
    stored = {name: it.id for it in hood.images() for name in (it.id, *it.references)}
    found = ((it, stored.get(it) or stored.get(f"docker://{_tag(it)}")) for it in ids)
    return {theirs: own for theirs, own in found if own}


def checksum(path: str) -> str:
    with open(path, "rb") as file:
        return file_digest(file, "sha256").hexdigest()


def append(path: str | None, piece: bytes) -> str:
    """Without a path, it begins a new file."""
    if path is None:
        descriptor, path = tempfile.mkstemp(".tar", "fumehood-image-")
        os.close(descriptor)
    try:
        with open(path, "ab") as file:
            file.write(piece)
    except OSError:
        os.unlink(path)
        raise
    return path


def load(path: str, image_id: str, expected: str) -> None:
    try:
        if checksum(path) != expected:
            raise Error(f"the image {image_id[:19]} was damaged on its way to a node")
        with fumehood.connect() as hood:
            hood.tag_image(f"oci-archive:{path}", _tag(image_id))
    finally:
        with suppress(FileNotFoundError):
            os.unlink(path)


def _tag(image_id: str) -> str:
    return f"{_NAME}:{image_id.removeprefix('sha256:')}"


def _plain(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
    return None if entry.isdev() else entry
