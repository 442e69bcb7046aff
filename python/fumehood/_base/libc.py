"""The system calls that `os` lacks, in every build of Python or in conda's."""

import ctypes
import os

NO_REPLACE, EXCHANGE = 1, 2
_MFD_CLOEXEC = 1

_libc = ctypes.CDLL(None, use_errno=True)


def rename(folder: int, name: str, to_folder: int, to_name: str, flags: int) -> None:
    _check(_libc.renameat2(folder, os.fsencode(name), to_folder, os.fsencode(to_name), flags))


def syncfs(file: int) -> None:
    _check(_libc.syncfs(file))


def memfd_create(name: str) -> int:
    """The descriptor is closed on exec."""
    file: int = _libc.memfd_create(os.fsencode(name), _MFD_CLOEXEC)
    _check(file)
    return file


def _check(result: int) -> None:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
