"""Unpacks a hostile tar by descriptor, so that nothing outside the folder is read or changed."""

import errno
import os
import tarfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import IO, Protocol

from fumehood._base.symlinks import MAX_LINKS

MAX_MEMBERS = 1 << 20
MAX_DEPTH = 256
MAX_PATH = 4096
# Of pax and GNU long-name headers: one of them, and all in an archive.
MAX_HEADER = 1 << 20
MAX_HEADERS = 256 << 20
# Every path is remembered, and one deep name makes hundreds.
MAX_NAMES = 128 << 20

# The start of a pax key that holds an extended attribute.
XATTR = "SCHILY.xattr."

FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_NODES = (tarfile.CHRTYPE, tarfile.BLKTYPE, tarfile.FIFOTYPE)
_FILES = (tarfile.REGTYPE, tarfile.AREGTYPE, tarfile.CONTTYPE)
_KINDS = (*_FILES, *_NODES, tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE)
_LONG = {tarfile.GNUTYPE_LONGNAME: "path", tarfile.GNUTYPE_LONGLINK: "linkpath"}


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


def members(stream: Readable, *, needs_end: bool = True) -> Iterator[tarfile.TarInfo]:
    """The caller consumes each member's `size` bytes before it asks for the next.

    `TarFile` is not used: it takes a damaged header for the end, and reads headers of any size.
    """
    extended: dict[str, str] = {}
    room, padding = MAX_HEADERS, 0
    for _ in range(3 * MAX_MEMBERS):
        block = _read(stream, padding + 512)[padding:]
        if not extended and (block == bytes(512) or not (block or needs_end)):
            return
        if len(block) < 512:
            raise OSError(errno.EIO, "the archive is cut short")
        try:
            member = tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
            if member.type in (*_LONG, tarfile.XHDTYPE, tarfile.XGLTYPE):
                room -= member.size
                if not 0 <= member.size <= MAX_HEADER or room < 0:
                    raise OSError(errno.EFBIG, "the archive's extended headers are too large")
                extended |= _extension(member.type, b"".join(_chunks(stream, member.size)))
                padding = -member.size % 512
                continue
            _extend(member, extended)
        except (tarfile.HeaderError, ValueError) as error:
            raise OSError(errno.EINVAL, f"not a tar, or a damaged one ({error})") from None
        extended, padding = {}, -member.size % 512
        yield member
    raise OSError(errno.EFBIG, "the archive has too many members")


def _read(stream: Readable, size: int) -> bytes:
    data = bytearray()
    while len(data) < size and (more := stream.read(size - len(data))):
        data += more
    return bytes(data)


def _chunks(stream: Readable, size: int) -> Iterator[bytes]:
    while size:
        if not (data := stream.read(min(size, 1 << 20))):
            raise OSError(errno.EIO, "the archive is cut short")
        size -= len(data)
        yield data


def _extension(kind: bytes, data: bytes) -> dict[str, str]:
    if kind in _LONG:
        return {_LONG[kind]: os.fsdecode(data.partition(b"\0")[0])}
    fields, start = {}, 0
    while kind == tarfile.XHDTYPE and start < len(data):
        space = data.index(b" ", start, start + 20)
        end = start + int(data[start:space])
        if not space < end <= len(data):
            raise ValueError("a pax record has the wrong length")
        key, _, value = os.fsdecode(data[space + 1 : end - 1]).partition("=")
        if key.startswith("GNU.sparse."):
            raise OSError(errno.ENOTSUP, "sparse members are not read; pack without --sparse")
        if key in ("path", "linkpath", "size", "uid", "gid", "mtime") or key.startswith(XATTR):
            fields[key] = value
        start = end
    return fields


def _extend(member: tarfile.TarInfo, fields: dict[str, str]) -> None:
    member.pax_headers = {key: value for key, value in fields.items() if key.startswith(XATTR)}
    member.name = fields.get("path", member.name)
    member.linkname = fields.get("linkpath", member.linkname)
    member.uid = int(fields.get("uid", member.uid))
    member.gid = int(fields.get("gid", member.gid))
    member.mtime = float(fields.get("mtime", member.mtime))
    member.size = int(fields.get("size", member.size)) if member.type in _FILES else 0
    if member.size < 0:
        raise ValueError("a size is negative")
    if member.type not in _KINDS:
        raise OSError(errno.ENOTSUP, "a sparse member, or one of an unknown type", member.name)


class TarExtractor:
    """A folder that takes members. It follows no symlink, and replaces no folder."""

    skipped_types: tuple[bytes, ...] = _NODES

    def __init__(self, folder: str, limit: int | None) -> None:
        self._root = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        self._limit = limit
        self._bytes = self._entries = self._names = 0
        self._draft = f".fumehood-{os.urandom(8).hex()}"
        self._skipped: set[str] = set()
        self.written: set[str] = set()
        # Their modes and times come last: a folder may be read-only, and each entry touches it.
        self.folders: dict[str, tarfile.TarInfo] = {}

    def close(self) -> None:
        os.close(self._root)

    def add(self, member: tarfile.TarInfo, stream: Readable) -> None:
        with _naming(member.name):
            self._count(member.name, member.size)
            parts = self.split(member.name)
            if not parts and not member.isdir():
                raise OSError(errno.EISDIR, "only a folder can stand for the top")
            if parts and self.admit(parts, member):
                with self.enter(parts[:-1], create=True) as (parent, above):
                    self._place(member, stream, parent, parts[-1], above + parts[-1])
            else:
                for _ in _chunks(stream, member.size):
                    pass

    def finish(self) -> None:
        for path in sorted(self.folders, reverse=True):
            with _naming(path), self.enter(path.split("/")) as (folder, _):
                self._describe(folder, self.folders[path])

    def split(self, name: str) -> list[str]:
        parts = [part for part in name.split("/") if part not in ("", ".")]
        if name.startswith("/") or ".." in parts:
            raise OSError(errno.EPERM, "the name leads out of the folder")
        return parts

    def admit(self, parts: list[str], member: tarfile.TarInfo) -> bool:
        """Whether the member is to be created."""
        return True

    def clear_place(self, parent: int, name: str, path: str, member: tarfile.TarInfo) -> None:
        """Removes what is there, if a member of another type may replace it."""

    def follow(self, target: str) -> list[str]:
        raise OSError(errno.ELOOP, "the name leads through a symlink")

    def linkable(self, path: str) -> bool:
        # A link to what was there before could bring a private file into an open folder.
        return path in self.written

    def own(self, chown: Callable[[int, int], None], member: tarfile.TarInfo) -> None:
        """Gives a new entry its owner."""

    def set_mode(self, descriptor: int, member: tarfile.TarInfo) -> None:
        """Called once the entry has its owner. The set-id bits are left out."""
        os.fchmod(descriptor, member.mode & 0o1777)

    @contextmanager
    def enter(self, parts: list[str], *, create: bool = False) -> Iterator[tuple[int, str]]:
        """Opens a folder. Its real path comes with it: empty for the top, else ending in "/"."""
        pending, links = parts[::-1], 0
        opened = [(self._root, "")]
        try:
            while pending:
                (parent, above), name = opened[-1], pending.pop()
                if name in ("/", ".."):
                    # ".." is never opened, so no name can leave the root.
                    for _ in opened[1:] if name == "/" else opened[1:][-1:]:
                        os.close(opened.pop()[0])
                    continue
                if len(opened) > MAX_DEPTH or len(above + name) > MAX_PATH:
                    raise OSError(errno.ENAMETOOLONG, "the path is too long or too deep")
                if create:
                    with suppress(FileExistsError):
                        os.mkdir(name, 0o755, dir_fd=parent)
                        self._count(above + name, 0)
                try:
                    opened.append((os.open(name, FOLDER, dir_fd=parent), f"{above}{name}/"))
                except NotADirectoryError as error:
                    try:
                        target = os.readlink(name, dir_fd=parent)
                    except OSError:
                        raise error from None
                    if (links := links + 1) > MAX_LINKS:
                        raise OSError(errno.ELOOP, "too many levels of symlinks") from None
                    pending += reversed(self.follow(target))
            if create:
                self.written.update(path[:-1] for _, path in opened)
            yield opened[-1]
        finally:
            for folder, _ in opened[1:]:
                os.close(folder)

    def _count(self, name: str, size: int) -> None:
        self._names += len(name)
        self._bytes += size
        self._entries += 1
        if self._limit is not None and self._bytes > self._limit:
            raise OSError(errno.EFBIG, f"the archive holds more than {self._limit} bytes")
        if self._entries > MAX_MEMBERS or self._names > MAX_NAMES:
            raise OSError(errno.EFBIG, "the archive has too many members")

    def _place(
        self, member: tarfile.TarInfo, stream: Readable, parent: int, name: str, path: str
    ) -> None:
        self.clear_place(parent, name, path, member)
        if member.type in self.skipped_types or (
            member.islnk() and member.linkname in self._skipped
        ):
            self._skipped.add(member.name)
            return
        self._skipped.discard(member.name)
        if member.isdir():
            with suppress(FileExistsError):
                os.mkdir(name, 0o700, dir_fd=parent)
            os.close(os.open(name, FOLDER, dir_fd=parent))
            self.folders[path] = member
        else:
            # A rename follows no existing link, and never leaves a partly written file.
            try:
                self._write_draft(member, stream, parent)
                os.rename(self._draft, name, src_dir_fd=parent, dst_dir_fd=parent)
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(self._draft, dir_fd=parent)
        self.written.add(path)

    def _write_draft(self, member: tarfile.TarInfo, stream: Readable, parent: int) -> None:
        draft = self._draft
        if member.issym():
            os.symlink(member.linkname, draft, dir_fd=parent)
            self.own(
                lambda *ids: os.chown(draft, *ids, dir_fd=parent, follow_symlinks=False), member
            )
            os.utime(draft, (member.mtime, member.mtime), dir_fd=parent, follow_symlinks=False)
        elif member.islnk():
            *parts, name = self.split(member.linkname)
            with self.enter(parts) as (source, above):
                if not self.linkable(above + name):
                    raise OSError(errno.EPERM, "a hard link to what is not in the archive")
                os.link(name, draft, src_dir_fd=source, dst_dir_fd=parent, follow_symlinks=False)
        elif member.isfifo():
            os.mkfifo(draft, 0o600, dir_fd=parent)
            pipe = os.open(draft, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW, dir_fd=parent)
            try:
                self._describe(pipe, member)
            finally:
                os.close(pipe)
        else:
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW
            with open(os.open(draft, flags, 0o600, dir_fd=parent), "wb") as file:
                file.writelines(_chunks(stream, member.size))
                file.flush()
                self._describe(file.fileno(), member)

    def _describe(self, descriptor: int, member: tarfile.TarInfo) -> None:
        self.own(lambda *ids: os.fchown(descriptor, *ids), member)
        self.set_mode(descriptor, member)
        os.utime(descriptor, (member.mtime, member.mtime))


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, name[:MAX_PATH]) from None
    except (ValueError, OverflowError) as error:
        raise OSError(errno.EINVAL, f"a damaged member ({error})", name[:MAX_PATH]) from None


def extract(stream: IO[bytes], folder: str, *, limit: int | None) -> None:
    """Adds to `folder`, which is made if need be. `limit` bounds the sum of the files' sizes."""
    os.makedirs(folder, exist_ok=True)
    with closing(TarExtractor(folder, limit)) as tree:
        for member in members(stream):
            tree.add(member, stream)
        tree.finish()
