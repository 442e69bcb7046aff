"""The messages between the loop and a model, and the interface of a model."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Any, Literal, Protocol, runtime_checkable

from fumehood import Error
from fumehood.agent.budget import Tokens


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    # As the model wrote them, so perhaps not JSON.
    arguments: str

    def parsed(self) -> dict[str, Any] | None:
        with suppress(ValueError, RecursionError):
            value = json.loads(self.arguments or "{}")
            # Python accepts NaN and lone surrogates, which could not be sent back.
            json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
            return value if isinstance(value, dict) else None
        return None


@dataclass(frozen=True)
class ChatMessage:
    role: Literal["user", "assistant", "tool"]
    text: str
    calls: Sequence[ToolCall] = ()
    # The call that a tool's message answers.
    call_id: str = ""
    # A reply in its API's own form, with the reasoning that the server wants back unchanged.
    native: Sequence[Mapping[str, Any]] = ()
    # Whether an earlier message has changed since, which voids the signatures in this one.
    is_stale: bool = False

    @property
    def size(self) -> int:
        return len((self.text + "".join(it.arguments for it in self.calls)).encode(errors="ignore"))


@dataclass(frozen=True)
class ModelRequest:
    system: Sequence[str]
    tools: Sequence[Mapping[str, Any]]
    messages: Sequence[ChatMessage]
    max_tokens: int

    @property
    def size(self) -> int:
        return len(json.dumps([self.system, self.tools])) + sum(it.size for it in self.messages)

    def guess_tokens(self, reply: ChatMessage) -> Tokens:
        return Tokens(input=self.size // 4, output=reply.size // 4)


class Ending(StrEnum):
    """How a reply ended. Only the calls of a complete one are run."""

    COMPLETE = auto()
    # By `max_tokens`.
    CUT_OFF = auto()
    # By the model, or by the server's content filter.
    REFUSED = auto()
    # The context filled up.
    OVERFLOW = auto()
    # It did not match a schema, or ended for a reason that is not known here.
    INVALID = auto()


@dataclass(frozen=True)
class ModelReply:
    message: ChatMessage
    tokens: Tokens
    ending: Ending = Ending.COMPLETE


class ContextOverflow(Error):
    """The server refused a request as too long for the model."""


@dataclass(eq=False)
class TransientError(Error):
    """A request failed, and may work when repeated."""

    cause: str
    retry_after: float = 0
    tokens: Tokens = field(default_factory=Tokens)


@runtime_checkable
class Model(Protocol):
    @property
    def name(self) -> str:
        """The model's name."""

    def _describe(self) -> dict[str, Any]: ...

    def _key(self) -> str:
        """Returns the API key, if there is one. Raises if the model cannot be used."""
        return ""

    def _reply(self, request: ModelRequest, timeout: float) -> ModelReply: ...
