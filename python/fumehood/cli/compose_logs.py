"""Prints the output of a project's services, line by line."""

import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from queue import Queue

from fumehood import Chunk, Error, Process
from fumehood.cli.console import printable
from fumehood.compose import Project
from fumehood.compose.blocking.commands import runs_of
from fumehood.compose.status import Launch

# A longer line is printed in parts.
_MAX_LINE = 1 << 16


class LogPrinter:
    def __init__(self, project: Project, services: Sequence[str], *, has_prefix: bool) -> None:
        self._boxes = {name: project.sandbox(name) for name in services or project.sandboxes}
        width = max(map(len, self._boxes), default=0)
        self._prefixes = {it: f"{it:<{width}} | ".encode() * has_prefix for it in self._boxes}
        # How much of each process's output has been read, by its id.
        self._offsets: dict[str, int] = {}

    def print_so_far(self, tail: int | None) -> None:
        for name, box in self._boxes.items():
            lines = (line for it in runs_of(box) for line in self._lines(it, follow=False))
            for line in lines if tail is None else deque(lines, tail):
                self._print(name, line)

    def follow(self, supervised: Iterable[Launch] = ()) -> Iterator[tuple[str, int]]:
        """Yields each service with its exit code, when it has ended for good."""
        launches = {it.sandbox_id: it for it in supervised}
        # A line, an exit code, or None if there is none.
        news: Queue[tuple[str, bytes | int | None]] = Queue(256)

        def read(name: str) -> None:
            box, code, done = self._boxes[name], None, set[str]()
            launch = launches.get(box.id)
            with suppress(Error):
                while runs := runs_of(box):
                    for process in (it for it in runs if it.id not in done):
                        for line in self._lines(process, follow=True):
                            news.put((name, line))
                        code = process.wait().exit_code
                        done.add(process.id)
                    goes_on = launch and len(done) <= launch.restarts
                    if not (launch and goes_on and (code or launch.restarts_always)):
                        break
                    time.sleep(0.1)
            news.put((name, code))

        for name in self._boxes:
            threading.Thread(target=read, args=(name,), daemon=True).start()
        for _ in self._boxes:
            name, item = news.get()
            while isinstance(item, bytes):
                self._print(name, item)
                name, item = news.get()
            if item is not None:
                yield name, item

    def _lines(self, process: Process, *, follow: bool) -> Iterator[bytes]:
        rest = b""
        for chunk in process.output(self._offsets.get(process.id, 0), follow=follow):
            self._offsets[process.id] = chunk.offset + len(chunk.data) + chunk.omitted
            *whole, rest = (rest + _data(chunk)).split(b"\n")
            yield from whole
            if len(rest) > _MAX_LINE:
                yield rest
                rest = b""
        if rest:
            yield rest

    def _print(self, name: str, line: bytes) -> None:
        # A service must not drive the terminal.
        shown = printable(line.removesuffix(b"\r")).encode() if sys.stdout.isatty() else line
        sys.stdout.buffer.write(self._prefixes[name] + shown + b"\n")
        sys.stdout.buffer.flush()


def _data(chunk: Chunk) -> bytes:
    return f"\n[{chunk.omitted} bytes were not kept]\n".encode() if chunk.omitted else chunk.data
