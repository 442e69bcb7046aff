"""A program on a terminal in a sandbox, driven by typing and by waiting for text."""

import codecs
import queue
import re
import threading
import time
from collections.abc import Mapping, Sequence

from fumehood import Chunk, Process, Sandbox

# Of output that nobody has asked for yet, the last so many characters are kept.
_MAX_PENDING = 16 << 20
# A pattern is searched again only this far back in the text that did not match.
_MAX_MATCH = 1 << 16


class Terminal:
    def __init__(self, box: Sandbox, argv: Sequence[str], env: Mapping[str, str]) -> None:
        self._input: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._changed = threading.Condition()
        self._pending, self._dropped = "", 0
        self._process: Process | None = None
        # Why no more output will come.
        self._end: Exception | None = None
        threading.Thread(target=self._serve, args=(box, argv, env), daemon=True).start()

    def send(self, text: str) -> None:
        self._input.put(text)

    def expect(self, patterns: Sequence[str], timeout: float | None) -> tuple[str, re.Match[str]]:
        """Takes the text before the earliest match. Raises TimeoutError, or EOFError at the end."""
        compiled = [re.compile(it, re.DOTALL) for it in patterns]
        deadline, searched = None if timeout is None else time.monotonic() + timeout, 0
        with self._changed:
            while True:
                start = max(0, searched - self._dropped - _MAX_MATCH)
                matches = filter(None, (it.search(self._pending, start) for it in compiled))
                if match := min(matches, key=re.Match.start, default=None):
                    before = self._pending[: match.start()]
                    self._pending = self._pending[match.end() :]
                    return before, match
                if self._end:
                    raise self._end
                searched = self._dropped + len(self._pending)
                left = None if deadline is None else deadline - time.monotonic()
                if left is not None and left <= 0:
                    raise TimeoutError
                self._changed.wait(left)

    def close(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._process or self._end)
        try:
            if self._process and not self._end:
                self._process.kill()
        finally:
            self._input.put(None)

    def _serve(self, box: Sandbox, argv: Sequence[str], env: Mapping[str, str]) -> None:
        try:
            result = box.run_stream(
                argv,
                env=env,
                terminal=True,
                stdin=iter(self._input.get, None),
                on_start=self._on_start,
                on_output=self._on_output,
            )
            said = self._pending[-300:].strip()
            end: Exception = EOFError(f"the shell has ended with code {result.exit_code}: {said!r}")
        except Exception as error:
            end = error
        self._input.put(None)
        with self._changed:
            self._end = end
            self._changed.notify_all()

    def _on_start(self, process: Process) -> None:
        with self._changed:
            self._process = process
            self._changed.notify_all()

    def _on_output(self, chunk: Chunk) -> None:
        with self._changed:
            self._pending += self._decoder.decode(chunk.data)
            if len(self._pending) > 2 * _MAX_PENDING:
                self._dropped += len(self._pending) - _MAX_PENDING
                self._pending = self._pending[-_MAX_PENDING:]
            self._changed.notify_all()
