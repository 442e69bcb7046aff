"""A queue for room on this host, in which callers are served in the order in which they came.

A caller asks for all of its sandboxes at once. If each were queued alone, two callers could each
hold half of what they need, and wait for ever.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from secrets import token_hex

from fumehood.daemon.options import Options
from fumehood.errors import Exhausted, InvalidRequest

LABEL = "fumehood.reservation"
# Besides one command in each sandbox: the caller's own, and a health check.
_MORE_COMMANDS = 2
# A reservation holds one call, and its work needs others.
_CALLS_EACH = 3


@dataclass(eq=False)
class Reservation:
    sandboxes: int
    memory: int
    id: str = field(default_factory=lambda: token_hex(8))


class Reservations:
    def __init__(
        self, options: Options, open_labels: Callable[[], Iterable[Mapping[str, str]]]
    ) -> None:
        """`open_labels` gives the labels of each open sandbox."""
        self._options, self._open_labels = options, open_labels
        self._changed = threading.Condition()
        self._waiting: deque[Reservation] = deque()
        self._admitted: dict[str, Reservation] = {}

    @contextmanager
    def queued(self, sandboxes: int, memory: int) -> Iterator[Reservation]:
        """Leaving gives up its place, or its room."""
        if not 0 < sandboxes <= (most := self._options.max_sandboxes):
            raise InvalidRequest(f"reserve from 1 to {most} sandboxes, which is --max-sandboxes")
        own = Reservation(sandboxes, memory)
        with self._changed:
            places = max(self._options.max_calls // _CALLS_EACH, 1)
            if len(self._waiting) + len(self._admitted) >= places:
                raise Exhausted(f"the daemon has {places} reservations; raise its --max-calls")
            self._waiting.append(own)
        try:
            yield own
        finally:
            with self._changed:
                if not self._admitted.pop(own.id, None):
                    self._waiting.remove(own)
                self._changed.notify_all()

    def admit(self, own: Reservation, timeout: float) -> int | None:
        """Returns None once it has its room, or else how many wait ahead of it."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._is_next(own), timeout):
                return self._waiting.index(own)
            self._admitted[own.id] = self._waiting.popleft()
            self._changed.notify_all()
            return None

    def _is_next(self, own: Reservation) -> bool:
        if self._waiting[0] is not own:
            return False
        held = [own, *self._admitted.values()]
        reserved = sum(it.sandboxes for it in held)
        others = sum(it.get(LABEL) not in self._admitted for it in self._open_labels())
        if reserved + others > self._options.max_sandboxes:
            return False
        # With no other holder to wait for, it would only wait for ever.
        if not self._admitted:
            return True
        commands = reserved + others + _MORE_COMMANDS * len(held)
        return commands <= self._options.max_processes and _has_memory(own.memory)


def _has_memory(wanted: int) -> bool:
    """By what is free, and not by the sum of all limits, of which most sandboxes use little."""
    import psutil

    found = psutil.virtual_memory()
    return bool(found.available >= max(wanted, found.total // 20))
