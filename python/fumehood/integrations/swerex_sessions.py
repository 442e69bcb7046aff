"""SWE-ReX's bash sessions.

Its own `BashSession` cannot be used outside the sandbox: it checks each command's syntax by putting
the text in a heredoc of a local shell, from which a command can break out.
"""

import re
import secrets
from contextlib import suppress

from swerex.exceptions import (
    BashIncorrectSyntaxError,
    CommandTimeoutError,
    NoExitCodeError,
    NonZeroExitCodeError,
)
from swerex.runtime.abstract import (
    BashAction,
    BashInterruptAction,
    BashObservation,
    CreateBashSessionRequest,
)

from fumehood import Sandbox
from fumehood.integrations.terminals import Terminal

# SWE-ReX's own, which callers see as `expect_string`.
_PROMPT = "SHELLPS1PREFIX"
# In two parts, so that a listing of the variables is not taken for a prompt.
_SET_PROMPT = r"PS1='SHELLPS1\[\]PREFIX' PS2= PS0="
_START = "stty -echo; exec bash"
_ESCAPES = re.compile(r"\x1b\[\?2004l\r|\x1b[@-_][0-?]*[ -/]*[@-~]")
# The seconds that an idle shell may take to answer, on a busy host.
_ANSWER = 10


class Session:
    """Its methods block."""

    def __init__(self, box: Sandbox) -> None:
        self._box = box
        self._terminal = Terminal(box, ["/bin/sh", "-c", _START], {"TERM": "dumb"})

    def start(self, request: CreateBashSessionRequest) -> str:
        """Returns what the startup files printed. They come first, since they often set PS1."""
        self._type(_SET_PROMPT)
        self._synchronize(_ANSWER)
        self._type("; ".join([*(f"source {it}" for it in request.startup_source), _SET_PROMPT]))
        return self._synchronize(request.startup_timeout + _ANSWER)[0]

    def close(self) -> None:
        self._terminal.close()

    def run(self, action: BashAction | BashInterruptAction) -> BashObservation:
        if isinstance(action, BashInterruptAction):
            return self._interrupt(action)
        if action.is_interactive_command or action.is_interactive_quit:
            return self._run_interactive(action)
        self._check_syntax(action.command)
        self._type(action.command)
        output, matched = self._wait(action)
        code = None
        if action.check != "ignore":
            try:
                rest, code = self._synchronize(_ANSWER if matched == _PROMPT else 1)
                output += rest
            except TimeoutError:
                if action.check == "raise":
                    raise NoExitCodeError("timeout while getting exit code") from None
        if action.check == "raise" and code:
            raise NonZeroExitCodeError(
                f"{action.error_msg}{': ' * bool(action.error_msg)}Command {action.command!r} "
                f"failed with exit code {code}. Here is the output:\n{output!r}"
            )
        return BashObservation(output=output, exit_code=code, expect_string=matched)

    def _run_interactive(self, action: BashAction) -> BashObservation:
        self._terminal.send(f"{action.command}\n")
        output, matched = self._wait(action)
        if action.is_interactive_quit:
            self._synchronize(_ANSWER, "stty -echo; ")
        else:
            # Many programs turn the echo back on.
            output = output.lstrip().removeprefix(action.command).strip()
        return BashObservation(output=output, exit_code=0, expect_string=matched)

    def _interrupt(self, action: BashInterruptAction) -> BashObservation:
        patterns = [*action.expect, _PROMPT]
        for _ in range(action.n_retry):
            self._terminal.send("\x03")
            with suppress(TimeoutError):
                output, matched = self._expect(patterns, action.timeout)
                break
        else:
            self._terminal.send("\x1a")
            try:
                output, matched = self._expect(patterns, _ANSWER)
            except TimeoutError:
                raise CommandTimeoutError("Failed to interrupt session") from None
            self._terminal.send("kill -9 %%\n")
            output += self._expect(patterns, _ANSWER)[0]
            return BashObservation(output=output.strip(), exit_code=0, expect_string=matched)
        if matched == _PROMPT:
            # Each further Ctrl-C has left a prompt, which would end the next command early.
            output += self._synchronize(_ANSWER)[0]
        return BashObservation(output=output.strip(), exit_code=0, expect_string=matched)

    def _check_syntax(self, command: str) -> None:
        result = self._box.run(["bash", "-n"], stdin=f"{command}\n", timeout=60)
        if result.exit_code:
            out, err = (
                it.decode(errors="backslashreplace") for it in (result.stdout, result.stderr)
            )
            raise BashIncorrectSyntaxError(
                f"Error (exit code {result.exit_code}) while checking bash command \n{command!r}\n"
                f"---- Stderr ----\n{err}\n---- Stdout ----\n{out}",
                extra_info={"bash_stdout": out, "bash_stderr": err},
            )

    def _type(self, script: str) -> None:
        """As one line of plain characters: it gives one prompt, and a tab completes nothing."""
        plain = (
            chr(it) if 32 <= it < 127 and chr(it) not in "\\'!" else f"\\x{it:02x}"
            for it in script.encode(errors="surrogateescape")
        )
        self._terminal.send(f"eval $'{''.join(plain)}'\n")

    def _wait(self, action: BashAction) -> tuple[str, str]:
        try:
            return self._expect([*action.expect, _PROMPT], action.timeout)
        except TimeoutError:
            raise CommandTimeoutError(
                f"timeout after {action.timeout} seconds while running command {action.command!r}"
            ) from None

    def _expect(self, patterns: list[str], timeout: float | None) -> tuple[str, str]:
        before, match = self._terminal.expect(patterns, timeout)
        return _clean(before), match.re.pattern

    def _synchronize(self, timeout: float, first: str = "") -> tuple[str, int]:
        """Reads all that is left, up to a fresh prompt. Returns it, and the last exit code."""
        mark = secrets.token_hex(8)
        self._terminal.send(f"{first}echo {mark}:$?:\n")
        before, match = self._terminal.expect([f"{mark}:([0-9]{{1,3}}):.*?{_PROMPT}"], timeout)
        return _clean(before).replace(_PROMPT, ""), int(match[1])


def _clean(text: str) -> str:
    return _ESCAPES.sub("", text).replace("\r\n", "\n")
