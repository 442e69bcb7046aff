"""Keeps unpacked images, each once, by the digest of its configuration.

format                  the version of this arrangement
references.json         for each reference, the id that it led to and its source's stamp then
sha256/HEX/root/        an image's files; HEX appears by one rename, when it is whole
sha256/HEX/image.json   its id and settings
work/                   whatever is not whole
"""

import json
import os
import re
import stat
import tempfile
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from fumehood._base.image_reference import Reference, parse
from fumehood._base.libc import syncfs
from fumehood.daemon.images.registry import pull
from fumehood.daemon.launch.confined_jobs import ConfinedJobs
from fumehood.errors import Busy, Error, NotFound, PolicyError, UnsupportedHost

FORMAT = 1


@dataclass(frozen=True)
class Image:
    # Empty for a root folder that is used in place.
    id: str
    root: str
    env: dict[str, str] = field(default_factory=dict)
    cwd: str = "/"
    user: str = ""
    config: dict[str, Any] | None = None


@dataclass(frozen=True)
class StoredImage:
    id: str
    references: tuple[str, ...]


class Images:
    """One process at a time may use a folder."""

    def __init__(self, folder: str, jobs: ConfinedJobs) -> None:
        os.makedirs(folder, 0o700, exist_ok=True)
        self._folder, self._jobs = os.path.realpath(folder), jobs
        self._lock = threading.Lock()
        self._locks: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()
        if not (version := Path(self._folder, "format")).exists():
            _write(str(version), FORMAT)
        if (found := version.read_text().strip()) != str(FORMAT):
            raise UnsupportedHost(
                f"the images in {folder} are in format {found}, and this Fumehood reads {FORMAT}; "
                "upgrade Fumehood, or remove that folder"
            )
        for name in ("sha256", "work"):
            os.makedirs(f"{self._folder}/{name}", 0o700, exist_ok=True)
        for name in os.listdir(f"{self._folder}/work"):
            jobs.remove(f"{self._folder}/work/{name}")
        self._references: dict[str, Any] = {}
        # Losing it costs only a second look at each source.
        with suppress(FileNotFoundError, ValueError):
            self._references = json.loads(Path(self._folder, "references.json").read_bytes())

    def get(self, reference: str, *, refresh: bool = False) -> Image:
        """The reference's path must be absolute. Blocks while the image is pulled or unpacked."""
        parsed = _parse(reference)
        key = str(parsed)
        if (stamp := _stamp(parsed)) is None:
            return self._in_place(parsed.location)
        if not refresh and (image := self._cached(key, stamp)):
            return image
        with self._lock_for(key):
            if not refresh and (image := self._cached(key, stamp)):
                return image
            with self._work() as work:
                return self._fetch(parsed, stamp, work)

    def remove(self, id_or_reference: str, in_use: Collection[str] = ()) -> None:
        """Takes the image with every reference to it."""
        if re.fullmatch("(sha256:)?[0-9a-f]{12,64}", id_or_reference):
            start = "sha256:" + id_or_reference.removeprefix("sha256:")
            found = [image.id for image in self.list() if image.id.startswith(start)]
        else:
            key = str(_parse(id_or_reference))
            found = [image.id for image in self.list() if key in image.references]
        if len(found) != 1:
            raise NotFound(f"{id_or_reference} names no single stored image; give a listed id")
        if found[0] in in_use:
            raise Busy(f"a sandbox uses {id_or_reference}; close it first")
        with self._work() as work, self._lock_for(found[0]), self._lock:
            self._record({k: v for k, v in self._references.items() if v["id"] != found[0]})
            with suppress(FileNotFoundError):
                os.rename(self._folder_of(found[0]), f"{work}/image")

    def _in_place(self, path: str) -> Image:
        root = os.path.realpath(path)
        if f"{self._folder}/".startswith(root.rstrip("/") + "/"):
            raise PolicyError(
                f"image {path} would show Fumehood's own state; name a folder that holds only "
                "a root filesystem, or leave out `image` to get the host's system folders"
            )
        if os.stat(root).st_uid != os.geteuid():
            raise PolicyError(
                f"image {path} belongs to another user; copy it to a folder of your own, "
                "or make an OCI layout or a docker archive of it"
            )
        return Image("", root)

    def _cached(self, key: str, stamp: str) -> Image | None:
        known = self._references.get(key)
        return self._load(known["id"]) if known and known["stamp"] == stamp else None

    def _load(self, identity: str) -> Image | None:
        place = self._folder_of(identity)
        with suppress(FileNotFoundError), open(f"{place}/image.json", "rb") as file:
            return Image(root=f"{place}/root", **json.load(file))
        return None

    def _fetch(self, reference: Reference, stamp: str, work: str) -> Image:
        scratch, draft = f"{work}/scratch", f"{work}/image"
        os.mkdir(scratch)
        if reference.kind == "registry":
            pull(reference.location, path := f"{work}/pulled")
        else:
            path = os.path.realpath(reference.location)

        def run_job(action: str, write: list[str], *more: str) -> bytes:
            arguments = [action, reference.kind, path, reference.tag or "", *write, *more]
            try:
                return self._jobs.python(
                    "fumehood.confined.images.unpack", arguments, read=[path], write=write
                )
            except Error as error:
                # A subclass says that the job could not run, which is not the image's fault.
                if type(error) is not Error:
                    raise
                raise PolicyError(f"image {reference}: {str(error).strip()}") from None

        summary = json.loads(run_job("inspect", [scratch]))
        place = self._folder_of(identity := summary["id"])
        with self._lock_for(identity):
            if not os.path.exists(place):
                os.makedirs(f"{draft}/root")
                os.chmod(f"{draft}/root", 0o755)
                run_job("unpack", [scratch, f"{draft}/root"], identity)
                _write(f"{draft}/image.json", summary)
                _sync(draft)
                os.rename(draft, place)
            with self._lock:
                self._record(self._references | {str(reference): {"id": identity, "stamp": stamp}})
        return Image(root=f"{place}/root", **summary)

    def _folder_of(self, identity: str) -> str:
        # An id comes from the job, which has read hostile bytes.
        if not re.fullmatch("sha256:[0-9a-f]{64}", identity):
            raise Error(f"{identity!r} is not an image's id")
        return f"{self._folder}/{identity.replace(':', '/')}"

    def _record(self, references: dict[str, Any]) -> None:
        _write(f"{self._folder}/references.json", references)
        # Replaced and never changed, so that readers need no lock.
        self._references = references

    def _lock_for(self, key: str) -> threading.Lock:
        with self._lock:
            return self._locks.setdefault(key, threading.Lock())

    @contextmanager
    def _work(self) -> Iterator[str]:
        work = tempfile.mkdtemp(dir=f"{self._folder}/work")
        try:
            yield work
        finally:
            self._jobs.remove(work)

    def list(self) -> list[StoredImage]:
        references = sorted(self._references.items())
        ids = [f"sha256:{name}" for name in sorted(os.listdir(f"{self._folder}/sha256"))]
        return [StoredImage(i, tuple(key for key, to in references if to["id"] == i)) for i in ids]


def _parse(text: str) -> Reference:
    try:
        reference = parse(text)
    except ValueError as error:
        raise PolicyError(f"image: {error}") from None
    if reference.kind != "registry" and not os.path.isabs(reference.location):
        raise PolicyError(f"image {text} has a relative path; give an absolute one")
    return reference


def _stamp(reference: Reference) -> str | None:
    """Changes whenever the source does. None for a root folder."""
    if reference.kind == "registry":
        return ""
    path = reference.location
    try:
        found = os.stat(path)
        if stat.S_ISDIR(found.st_mode):
            if reference.kind == "path" and not os.path.exists(f"{path}/oci-layout"):
                return None
            # Every other file of a layout is named by its content.
            found = os.stat(f"{path}/index.json")
    except OSError as error:
        raise PolicyError(
            f"image {reference}: {error.filename}: {error.strerror}; "
            "name a root folder, an OCI layout or an archive that you can read"
        ) from None
    return f"{found.st_ino} {found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"


def _write(path: str, value: object) -> None:
    with open(f"{path}.new", "w") as file:
        json.dump(value, file)
        file.flush()
        os.fsync(file.fileno())
    os.rename(f"{path}.new", path)


def _sync(folder: str) -> None:
    """Without it, a power cut could keep the rename and lose the files."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        syncfs(descriptor)
    finally:
        os.close(descriptor)
