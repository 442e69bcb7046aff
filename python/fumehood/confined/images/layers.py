"""Flattens an image's layers into one tree."""

import errno
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from tarfile import BLKTYPE, CHRTYPE, TarInfo

from fumehood._base.tar import FOLDER, XATTR, Readable, TarExtractor, members

_WHITEOUT = ".wh."
_OPAQUE = ".wh..wh..opq"
_SYSTEM_ATTRIBUTES = ("security.capability", "system.posix_acl_access", "system.posix_acl_default")


class LayerExtractor(TarExtractor):
    """A tree in which names and symlinks mean what they would if it were `/`."""

    skipped_types = (CHRTYPE, BLKTYPE)

    def apply(self, layer: Readable) -> None:
        self.written.clear()
        # Some builders leave out the closing blocks, and the digest shows that a layer is whole.
        for member in members(layer, needs_end=False):
            self.add(member, layer)

    def split(self, name: str) -> list[str]:
        return super().split(name.lstrip("/"))

    def follow(self, target: str) -> list[str]:
        parts = [part for part in target.split("/") if part not in ("", ".")]
        return ["/", *parts] if target.startswith("/") else parts

    def linkable(self, path: str) -> bool:
        return True

    def own(self, chown: Callable[[int, int], None], member: TarInfo) -> None:
        try:
            chown(member.uid, member.gid)
        except OSError as error:
            # The id is not mapped, so the entry stays the user's own.
            if error.errno not in (errno.EINVAL, errno.EPERM):
                raise

    def set_mode(self, descriptor: int, member: TarInfo) -> None:
        for key, value in member.pax_headers.items():
            if _is_kept(name := key.removeprefix(XATTR)):
                _set_attribute(descriptor, name, os.fsencode(value))
        mode, found = member.mode & 0o7777, os.fstat(descriptor)
        # A program whose owner is not mapped must not come to run as root.
        if not member.isdir():
            mode &= ~stat.S_ISUID if found.st_uid != member.uid else mode
            mode &= ~stat.S_ISGID if found.st_gid != member.gid else mode
        os.fchmod(descriptor, mode)

    def admit(self, parts: list[str], member: TarInfo) -> bool:
        if parts[-1].startswith(_WHITEOUT):
            hidden = parts[-1].removeprefix(_WHITEOUT)
            if hidden in ("", ".", ".."):
                raise OSError(errno.EINVAL, "the whiteout names no entry")
            absent = suppress(FileNotFoundError, NotADirectoryError)
            with absent, self.enter(parts[:-1]) as (parent, above):
                for name in os.listdir(parent) if parts[-1] == _OPAQUE else [hidden]:
                    self._remove(parent, name, above + name, spare=self.written)
        return not any(part.startswith(_WHITEOUT) for part in parts)

    def clear_place(self, parent: int, name: str, path: str, member: TarInfo) -> None:
        with suppress(FileNotFoundError):
            if member.isdev() or _is_folder(parent, name) != member.isdir():
                self._remove(parent, name, path, spare=set())

    def _remove(self, parent: int, name: str, path: str, spare: set[str]) -> None:
        """A whiteout hides lower layers only, wherever it stands in its own: hence `spare`."""
        if not _is_folder(parent, name):
            if path not in spare:
                os.unlink(name, dir_fd=parent)
            return
        folder = os.open(name, FOLDER, dir_fd=parent)
        try:
            for child in os.listdir(folder):
                self._remove(folder, child, f"{path}/{child}", spare)
        finally:
            os.close(folder)
        if path not in spare:
            os.rmdir(name, dir_fd=parent)
            self.folders.pop(path, None)


def _is_kept(attribute: str) -> bool:
    # overlayfs would obey its own, and security labels belong to the machine that made the layer.
    is_users = attribute.startswith("user.") and not attribute.startswith("user.overlay.")
    return is_users or attribute in _SYSTEM_ATTRIBUTES


def _set_attribute(descriptor: int, name: str, value: bytes) -> None:
    try:
        os.setxattr(descriptor, name, value)
    except OSError as error:
        # As in Docker, the filesystem or the kind of file may take none, or an id is not mapped.
        if error.errno not in (errno.ENOTSUP, errno.EPERM, errno.EINVAL):
            raise


def _is_folder(parent: int, name: str) -> bool:
    return stat.S_ISDIR(os.lstat(name, dir_fd=parent).st_mode)
