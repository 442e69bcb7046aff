"""Turns the output of a build's command into lines that are safe to print."""

from collections import deque
from collections.abc import Callable

from fumehood._base.quoting import escape
from fumehood.client.values import Chunk, Ended, Result

_MAX_LINE = 4096


class StepOutput:
    def __init__(self, progress: Callable[[str], object] | None) -> None:
        self._progress, self._rest = progress, b""
        self._last: deque[str] = deque(maxlen=20)

    def add(self, chunk: Chunk) -> None:
        *lines, self._rest = (self._rest + chunk.data).split(b"\n")
        if len(self._rest) > _MAX_LINE:
            lines, self._rest = [*lines, self._rest], b""
        for line in lines:
            self._emit(line)

    def finish(self, result: Result) -> str | None:
        """Says why the command failed, if it did."""
        if self._rest:
            self._emit(self._rest)
        if not result.exit_code:
            return None
        how = f"exit code {result.exit_code}" if result.ended == Ended.EXITED else result.ended
        notes = [*map(str, result.denials[:5]), *filter(None, [result.advice])]
        # Whoever follows the progress has seen the output.
        return "\n".join([f"failed with {how}", *(() if self._progress else self._last), *notes])

    def _emit(self, line: bytes) -> None:
        # A terminal would show only what follows the last carriage return.
        shown = line.rstrip(b"\r").rpartition(b"\r")[2][:_MAX_LINE]
        self._last.append(text := "    " + escape(shown.decode(errors="replace").expandtabs()))
        if self._progress:
            self._progress(text)
