"""The agent that is made of a model and tools."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

from fumehood import InvalidRequest
from fumehood.agent import prompts
from fumehood.agent.budget import Limits, Price
from fumehood.agent.conversation import Conversation, Settings
from fumehood.agent.models import Model, ModelRequest
from fumehood.agent.runs import BaseAgent, Outcome, Run
from fumehood.agent.tools import BUILT_IN, Tool
from fumehood.agent.validation import require_amounts

_SETTINGS = ("reply_tokens", "context_tokens", "output_characters", "command_seconds")


@dataclass(frozen=True)
class Loop(BaseAgent):
    """An agent that asks a model, runs its tool calls in the sandbox, and repeats.

    The model has the tools `shell`, `read`, `edit` and `submit`. An attempt ends when it calls
    `submit`, or replies twice in a row without a call.

    Args:
        model: An `AnthropicModel`, `OpenAIModel`, `ScriptedModel` or `RecordedModel`.
        instructions: Text to put after the fixed system prompt.
        tools: More tools, besides the four that are built in.
        price: The model's prices, without which cost is not counted.
        reply_tokens: The longest reply. A longer one is cut off, and none of its calls run.
        context_tokens: The size of the model's context. When the input nears it, the oldest tool
            outputs are dropped.
        output_characters: The longest tool output. A longer one loses its middle.
        command_seconds: The timeout of one command.
        retries: How often to repeat a request after a 408, 409, 429, 5xx or a broken stream.

    Raises:
        InvalidRequest: A number is out of range, or two tools have the same name.

    Example:
        ```python
        model = ScriptedModel([{"tool": "submit", "answer": "42", "success": True}])
        outcome = Loop(model).run(box, "What is the answer?", limits=Limits(steps=10))
        print(outcome.stop, outcome.answer)
        ```
    """

    model: Model
    _: KW_ONLY
    instructions: str = ""
    tools: Sequence[Tool] = ()
    price: Price | None = None
    reply_tokens: int = 8192
    context_tokens: int = 128_000
    output_characters: int = 16_000
    command_seconds: float = 120
    retries: int = 6

    def __post_init__(self) -> None:
        require_amounts(**{name: getattr(self, name) for name in (*_SETTINGS, "retries")})
        if not 0 < self.reply_tokens < self.context_tokens:
            raise InvalidRequest("reply_tokens must be above 0 and below context_tokens")
        if len({spec["name"] for spec in self._specs}) < len(self._specs):
            raise InvalidRequest("two tools have one name; shell, read, edit and submit are taken")

    def describe(self) -> dict[str, Any]:
        """Return the model, prompts, tools and settings as JSON values, with no key or address."""
        return {
            "model": self.model._describe(),
            "system": self._system,
            "notices": [
                prompts.REMINDER,
                prompts.CUT_OFF,
                prompts.DISCARDED,
                prompts.DROPPED,
                prompts.DENIED,
            ],
            "tools": self._specs,
            "commands": {tool.name: list(tool.command) for tool in self.tools},
            "settings": {name: getattr(self, name) for name in _SETTINGS},
        }

    @property
    def _system(self) -> list[str]:
        return [section for section in (prompts.SYSTEM, self.instructions) if section.strip()]

    @property
    def _specs(self) -> list[dict[str, Any]]:
        keys = ("name", "description", "input_schema")
        return [*BUILT_IN, *({key: getattr(tool, key) for key in keys} for tool in self.tools)]

    def _prepare(self, limits: Limits) -> tuple[Price | None, str]:
        if limits.cost is not None and self.price is None:
            raise InvalidRequest(f"a cost limit needs a price; give one for {self.model.name}")
        return self.price, self.model._key()

    def _begin(self, run: Run) -> Callable[[str], Outcome]:
        prefix = ModelRequest(self._system, self._specs, [], self.reply_tokens)
        settings = Settings(**{it.name: getattr(self, it.name) for it in fields(Settings)})
        return Conversation(settings, run, prefix).attempt
