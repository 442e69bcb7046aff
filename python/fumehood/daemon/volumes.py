"""Keeps volumes: named folders that outlive the sandboxes which share them.

Their files keep the owners that an image's users gave them, so only a confined job removes them.
"""

import os
import secrets
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from fumehood._base.quoting import quote
from fumehood.daemon.launch.confined_jobs import ConfinedJobs
from fumehood.errors import Busy, NotFound
from fumehood.policy.wire import Mount

# No volume's name begins with a dot.
_REMOVED = ".removed-"


class Volumes:
    def __init__(self, folder: str, jobs: ConfinedJobs) -> None:
        self._folder, self._jobs, self._lock = folder, jobs, threading.Lock()
        # The names that each sandbox uses, by its id.
        self._used: dict[str, set[str]] = {}
        for name in _list(folder):
            if name.startswith(_REMOVED):
                jobs.remove(f"{folder}/{name}")

    def acquire(self, sandbox_id: str, wanted: Sequence[Mount]) -> tuple[Mount, ...]:
        """Makes those that are missing, and gives each its folder in place of its name."""
        with self._lock:
            self._used[sandbox_id] = {it.source for it in wanted}
            os.makedirs(self._folder, 0o700, exist_ok=True)
            for name in self._used[sandbox_id]:
                with suppress(FileExistsError):
                    os.mkdir(f"{self._folder}/{name}")
                    os.chmod(f"{self._folder}/{name}", 0o755)
        return tuple(
            replace(it, source=f"{self._folder}/{it.source}", is_volume=True) for it in wanted
        )

    def release(self, sandbox_id: str) -> None:
        self._used.pop(sandbox_id, None)

    def names(self) -> list[str]:
        return sorted(it for it in _list(self._folder) if not it.startswith(_REMOVED))

    def remove(self, name: str) -> None:
        with self._lock:
            if name not in self.names():
                raise NotFound(f"there is no volume {quote(name)}")
            for sandbox_id, names in list(self._used.items()):
                if name in names:
                    raise Busy(
                        f"sandbox {sandbox_id} uses the volume {quote(name)}; close it first"
                    )
            gone = f"{self._folder}/{_REMOVED}{secrets.token_hex(8)}"
            os.rename(f"{self._folder}/{name}", gone)
        self._jobs.remove(gone)


def _list(folder: str) -> list[str]:
    return os.listdir(folder) if os.path.isdir(folder) else []
