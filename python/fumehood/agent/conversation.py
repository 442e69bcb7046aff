"""One run of a `Loop`: asks the model, runs its tool calls, and sends it their output."""

import json
import math
import os
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from time import sleep
from typing import Any

from fumehood import Decision, Error, Result
from fumehood.agent import prompts, tools
from fumehood.agent.models import (
    ChatMessage,
    ContextOverflow,
    Ending,
    Model,
    ModelReply,
    ModelRequest,
    ToolCall,
    TransientError,
)
from fumehood.agent.runs import Outcome, Run, Stop
from fumehood.agent.tools import Tool

_MAX_WAIT = 600
_NOTICES = {Ending.COMPLETE: prompts.REMINDER, Ending.CUT_OFF: prompts.CUT_OFF}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What a conversation needs of a `Loop`, whose docstring describes each."""

    model: Model
    tools: Sequence[Tool]
    reply_tokens: int
    context_tokens: int
    output_characters: int
    command_seconds: float
    retries: int


class Conversation:
    def __init__(self, settings: Settings, run: Run, prefix: ModelRequest) -> None:
        self._settings, self._run, self._shell = settings, run, run.box.shell()
        self._messages: list[ChatMessage] = []
        self._request = replace(prefix, messages=self._messages)
        self._tokens_per_byte = 0.25
        # The size of the last request that was too long for the server.
        self._overflowed_at = math.inf

    def attempt(self, prompt: str) -> Outcome:
        run, reminded = self._run, False
        self._add(ChatMessage("user", prompt))
        while isinstance(reply := self._ask(), ModelReply):
            is_complete = reply.ending == Ending.COMPLETE
            calls = reply.message.calls if is_complete else ()
            self._add(replace(reply.message, calls=calls))
            if reply.ending == Ending.REFUSED:
                return run.outcome(Stop.REFUSED, answer=reply.message.text)
            if reply.ending == Ending.OVERFLOW and not self._make_room():
                return run.outcome(Stop.CONTEXT)
            if calls:
                reminded, submission = False, None
                for call in calls:
                    submission = self._answer(call, skip=bool(submission)) or submission
                if submission:
                    return run.outcome(Stop.SUBMITTED, **submission)
            elif reminded and is_complete:
                return run.outcome(Stop.ENDED, answer=reply.message.text)
            else:
                reminded = is_complete
                self._add(ChatMessage("user", _NOTICES.get(reply.ending, prompts.DISCARDED)))
                run.record("notice", text=self._messages[-1].text)
        return run.outcome(reply)

    def _add(self, message: ChatMessage) -> None:
        # A lone surrogate would make every later request fail.
        self._messages.append(replace(message, text=message.text.encode(errors="replace").decode()))

    def _ask(self) -> ModelReply | Stop:
        run, failures = self._run, 0
        while True:
            if stop := run.stop_reason() or self._trim_context():
                return stop
            try:
                reply = self._settings.model._reply(self._request, run.timeout(_MAX_WAIT))
                break
            except ContextOverflow as error:
                run.record("failure", error=str(error), pause=0)
                if not self._make_room():
                    return Stop.CONTEXT
            except TransientError as error:
                run.tokens += error.tokens
                backoff = min(2**failures, 60) * random.uniform(0.5, 1)
                pause = min(max(backoff, error.retry_after), _MAX_WAIT)
                run.record("failure", error=error.cause, pause=pause)
                if run.seconds_left <= 0:
                    return Stop.SECONDS
                if failures >= self._settings.retries or pause >= run.timeout(_MAX_WAIT):
                    raise Error(f"{error.cause}; gave up after {failures + 1} tries") from None
                sleep(pause)
                failures += 1
        message, tokens = reply.message, reply.tokens
        run.steps, run.tokens = run.steps + 1, run.tokens + tokens
        self._tokens_per_byte = max((tokens.total - tokens.output) / self._request.size, 0.25)
        said = {"text": message.text, "calls": message.calls, "ending": reply.ending}
        run.record("reply", **said, cut_off=reply.ending == Ending.CUT_OFF, tokens=tokens)
        return reply

    def _trim_context(self) -> Stop | None:
        """It drops much and seldom, since each drop spoils the cache."""
        room = (self._settings.context_tokens - self._settings.reply_tokens) / self._tokens_per_byte
        if self._request.size > 0.8 * min(room, self._overflowed_at):
            self._drop_outputs(min(room, self._overflowed_at) / 2)
        return Stop.CONTEXT if self._request.size > room else None

    def _make_room(self) -> bool:
        """For when the server has found the context full. Returns whether anything was dropped."""
        size = self._overflowed_at = self._request.size
        self._drop_outputs(size / 2)
        return self._request.size < size

    def _drop_outputs(self, target: float) -> None:
        """Drops those that the model has seen, the oldest first, down to `target` bytes."""
        messages, size, has_dropped = self._messages, self._request.size, False
        seen = max((n for n, it in enumerate(messages) if it.role == "assistant"), default=0)
        for index, old in enumerate(messages):
            is_droppable = old.role == "tool" and index < seen and old.size > len(prompts.DROPPED)
            if is_droppable and size > target:
                messages[index], has_dropped = replace(old, text=prompts.DROPPED), True
                size -= old.size - len(prompts.DROPPED)
                self._run.record("drop", id=old.call_id)
            elif has_dropped:
                messages[index] = replace(old, is_stale=True)

    def _answer(self, call: ToolCall, *, skip: bool) -> dict[str, Any] | None:
        """Adds a call's output, which even a skipped call needs. Returns a submission, if any."""
        run, began, known = self._run, time.time(), len(self._run.denials)
        text, status, process_id, submission = "", "ok", None, None
        try:
            if skip or run.seconds_left <= 0:
                status = "not run: the attempt is over"
            elif isinstance(given := self._perform(call), Result):
                text = (run.note_result(given).stdout + given.stderr).decode(errors="replace")
                status, process_id = prompts.status(given), given.process_id
            elif isinstance(given, str):
                text = given
            else:
                submission = given
        # These are the model's mistakes. Fumehood's other errors are faults, and end the run.
        except (OSError, ValueError) as error:
            text, status = str(error), "failed"
            if isinstance(error, OSError):
                # A file call has no result to carry its denial.
                events = run.box.events(after=max((it.id for it in run.denials), default=0))
                denied = [it for it in events if it.decision == Decision.DENIED]
                run.denials += [it for it in denied if it.time >= began]
                # The rest of the message is advice for whoever writes the policy.
                text = f"{error.filename}: {os.strerror(error.errno or 0)}"
        denials, seconds = run.denials[known:], time.time() - began
        shown = prompts.fence(text, self._settings.output_characters, status, denials)
        self._add(ChatMessage("tool", shown, call_id=call.id))
        audit = {"process_id": process_id, "denials": denials}
        run.record("output", id=call.id, text=shown, status=status, seconds=seconds, **audit)
        return submission

    def _perform(self, call: ToolCall) -> Result | str | dict[str, Any]:
        schemas = {spec["name"]: spec["input_schema"] for spec in self._request.tools}
        if call.name not in schemas:
            raise ValueError(f"there is no tool {call.name}; use {', '.join(schemas)}")
        given = tools.check(schemas[call.name], call.parsed())
        box, timeout = self._run.box, self._run.timeout(self._settings.command_seconds)
        match call.name:
            case "shell":
                return self._shell.run(given["command"], timeout=timeout)
            case "read":
                return tools.read_text(box, **given)
            case "edit":
                return tools.edit_text(box, **given)
            case "submit":
                return {"answer": given["answer"], "claims_success": given["success"]}
        [tool] = (tool for tool in self._settings.tools if tool.name == call.name)
        return box.run(tool.command, stdin=json.dumps(given), timeout=timeout)
