"""Work that goes on beside the caller's: the one thing in which the two flavours differ."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

# The event loop holds its tasks only weakly.
_tasks: set[asyncio.Task[None]] = set()


def in_background(work: Callable[[], Coroutine[Any, Any, None]]) -> None:
    _tasks.add(task := asyncio.create_task(work()))
    task.add_done_callback(_tasks.discard)
