"""Sets of files, held in memory so that nothing can change them."""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from fumehood import Error, Exhausted, InvalidRequest, NotFound, Sandbox, Unavailable
from fumehood.verify.verdicts import CandidateFailed

_LEFT_OUT = {".git", "__pycache__"}
# Python and pytest run these unasked.
_HOOKS = {"conftest.py", "sitecustomize.py", "usercustomize.py"}
_HOOKS |= {"pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml"}
_MAX_SIZE = 64 << 20


class FileEntry(NamedTuple):
    data: bytes
    executable: bool = False
    # Then `data` is where it leads.
    link: bool = False


@dataclass(frozen=True)
class Files:
    """An immutable set of files, held in memory. Make one with `of` or `read`.

    `first | second` has the files of both, and those of `second` where both have a path.
    """

    _entries: Mapping[str, FileEntry] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, contents: Mapping[str, str | bytes]) -> "Files":
        """Make a set of files from their contents.

        Args:
            contents: Text or bytes for each relative path.

        Raises:
            InvalidRequest: A path is absolute, or has `..` in it.
        """
        require_inside(list(contents))
        data = {name: it.encode() if isinstance(it, str) else it for name, it in contents.items()}
        return cls({os.path.normpath(name): FileEntry(it) for name, it in data.items()})

    @classmethod
    def read(cls, folder: str | os.PathLike[str]) -> "Files":
        """Read all that lies below a folder, but for `.git` and `__pycache__`.

        Symlinks are kept as symlinks, and files keep their executable bit.

        Args:
            folder: A folder on the caller's machine.

        Raises:
            OSError: The folder or a file in it cannot be read.
        """
        return cls({str(path.relative_to(folder)): it for path, it in _walk(Path(folder))})

    def __or__(self, other: "Files") -> "Files":
        return Files({**self._entries, **other._entries})

    @property
    def paths(self) -> list[str]:
        """The relative path of each file."""
        return list(self._entries)

    @property
    def digest(self) -> str:
        """A SHA-256, in hex, of every path, content, symlink and executable bit."""
        listed = [
            (name, sha256(it.data).hexdigest(), *it[1:]) for name, it in self._entries.items()
        ]
        return sha256(ascii(sorted(listed)).encode()).hexdigest()

    def write(self, folder: str | os.PathLike[str]) -> None:
        """Write the files into a folder on the caller's machine.

        Args:
            folder: A folder that holds none of them yet. It is created if need be.

        Raises:
            OSError: A file cannot be written.
        """
        for name in self._entries:
            # Every folder comes before any symlink, so that nothing is written through one.
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        for name, entry in self._entries.items():
            if entry.link:
                Path(folder, name).symlink_to(os.fsdecode(entry.data))
            else:
                Path(folder, name).write_bytes(entry.data)
                Path(folder, name).chmod(0o755 if entry.executable else 0o644)

    def upload(self, box: Sandbox) -> None:
        """Copy the files into a sandbox's workspace.

        Args:
            box: The sandbox.

        Raises:
            OSError: A file cannot be written there.
        """
        if self._entries:
            with tempfile.TemporaryDirectory(prefix="fumehood-") as private:
                self.write(folder := Path(private, "files"))
                box.upload(folder, box.workspace)


def require_inside(paths: Sequence[str]) -> None:
    if isinstance(paths, str):
        raise InvalidRequest('files must be a list, such as ["main.py"]')
    for path in map(PurePosixPath, paths):
        if path.is_absolute() or ".." in path.parts:
            raise InvalidRequest(f"{path} is outside the workspace; give a path relative to it")


def collect_candidate(box: Sandbox, declared: Sequence[str], base: Files, hidden: Files) -> Files:
    """Returns `base`, with the declared paths as the agent left them, and `hidden` on top."""
    entries = {
        name: entry
        for name, entry in base._entries.items()
        if os.path.basename(name) in _HOOKS or not any(map(Path(name).is_relative_to, declared))
    }
    for path in declared:
        try:
            with tempfile.TemporaryDirectory(prefix="fumehood-") as folder:
                box.download(path, copy := Path(folder, "copy"), limit=_MAX_SIZE)
                for found, entry in _walk(copy) if copy.is_dir() and not copy.is_symlink() else ():
                    name = path / found.relative_to(copy)
                    if not (entry.link or found.name in _HOOKS or _shadows(name, hidden)):
                        entries[str(name)] = entry
                if copy.is_file() and not copy.is_symlink():
                    entries[os.path.normpath(path)] = _entry(copy)
        except (Unavailable, Exhausted, NotFound):
            raise
        # If these were faults, an agent could get a trial that it is losing left out of the score.
        except (OSError, Error, RecursionError) as error:
            cause = os.strerror(error.errno or 0) if isinstance(error, OSError) else "it is unsafe"
            raise CandidateFailed(f"{path} cannot be taken from the workspace: {cause}") from None
    entries |= hidden._entries
    if any(str(parent) in entries for name in entries for parent in Path(name).parents):
        raise CandidateFailed("a file stands where the task has a folder, or the reverse")
    return Files(entries)


def upload_candidate(files: Files, box: Sandbox) -> None:
    """Uploads a candidate, whose sparse files fitted the agent's disk and may not fit this one."""
    try:
        files.upload(box)
    except OSError as error:
        # A full disk of the host's has the same errno, and is a fault. Only this one names the key.
        if "limits.disk" not in (error.strerror or ""):
            raise
        raise CandidateFailed("the files are larger than limits.disk") from None


def _shadows(path: Path, hidden: Files) -> bool:
    """Whether Python could import it in place of a hidden module, or of that one's folder."""
    if path.suffix not in (".py", ".pyc", ".so"):
        return False
    own = path.parent / path.name.partition(".")[0]
    modules = (Path(name).with_suffix("") for name in hidden._entries if name.endswith(".py"))
    return any(it.is_relative_to(own) or own == it / "__init__" for it in modules)


def _walk(folder: Path) -> Iterator[tuple[Path, FileEntry]]:
    for path in sorted(folder.iterdir()):
        if path.name in _LEFT_OUT:
            continue
        if path.is_symlink():
            yield path, FileEntry(os.fsencode(os.readlink(path)), link=True)
        elif path.is_dir():
            yield from _walk(path)
        elif path.is_file():
            yield path, _entry(path)


def _entry(path: Path) -> FileEntry:
    return FileEntry(path.read_bytes(), bool(path.stat().st_mode & 0o100))
