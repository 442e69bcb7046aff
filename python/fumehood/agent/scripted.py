"""Models whose replies are fixed beforehand."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from fumehood import Error, InvalidRequest
from fumehood.agent import trace as traces
from fumehood.agent.budget import Tokens
from fumehood.agent.models import ChatMessage, Ending, Model, ModelReply, ModelRequest, ToolCall


@dataclass(frozen=True)
class ScriptedModel(Model):
    """A model whose replies are fixed beforehand, for tests. It needs no key and no network.

    Args:
        script: The replies, in order. Each is text, or a tool call such as `{"tool": "shell",
            "command": "ls"}`. After the last, the replies are empty.
        name: The model's name in traces and price lists.

    Raises:
        InvalidRequest: A step is a mapping without `"tool"`.
    """

    script: Sequence[str | Mapping[str, Any]]
    name: str = "scripted"

    def __post_init__(self) -> None:
        if not all(isinstance(step, str) or "tool" in step for step in self.script):
            raise InvalidRequest('each step of a script must be text, or a table with "tool"')

    def _describe(self) -> dict[str, Any]:
        return {"provider": "scripted", **asdict(self)}

    def _reply(self, request: ModelRequest, timeout: float) -> ModelReply:
        step = self.script[turn] if (turn := _turn(request)) < len(self.script) else ""
        if isinstance(step, str):
            message = ChatMessage("assistant", step)
        else:
            arguments = json.dumps({key: step[key] for key in step if key != "tool"})
            message = ChatMessage(
                "assistant", "", [ToolCall(f"call_{turn}", step["tool"], arguments)]
            )
        return ModelReply(message, request.guess_tokens(message))


@dataclass(frozen=True)
class RecordedModel(Model):
    """A model that repeats the replies in a trace. The tools run again, whatever they answer.

    A run that needs more replies than the trace has stops with `Stop.FAULT`.

    Args:
        trace: The file that an earlier `Agent.run` wrote. It is read at once.
        name: The model's name in traces and price lists.

    Raises:
        InvalidRequest: The trace is unreadable, damaged, or of another version.
    """

    trace: traces.File
    name: str = "recorded"
    _replies: list[ModelReply] = field(default_factory=list, init=False, repr=False)

    def __post_init__(self) -> None:
        records = traces.read(self.trace)
        try:
            for it in (it for it in records if it.get("type") == "reply"):
                message = ChatMessage(
                    "assistant", it["text"], [ToolCall(**call) for call in it["calls"]]
                )
                ending = Ending(it.get("ending", "cut_off" if it["cut_off"] else "complete"))
                self._replies.append(ModelReply(message, Tokens(**it["tokens"]), ending))
        except (KeyError, TypeError, ValueError):
            raise InvalidRequest(f"{self.trace} holds a damaged reply; record it again") from None

    def _describe(self) -> dict[str, Any]:
        return {"provider": "recorded", "name": self.name, "replies": [*map(asdict, self._replies)]}

    def _reply(self, request: ModelRequest, timeout: float) -> ModelReply:
        if (turn := _turn(request)) >= len(self._replies):
            raise Error(f"{self.trace} ends after {turn} replies; record the run again")
        return self._replies[turn]


def _turn(request: ModelRequest) -> int:
    return sum(message.role == "assistant" for message in request.messages)
