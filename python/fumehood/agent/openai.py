"""Chooses between OpenAI's two APIs."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from fumehood import InvalidRequest
from fumehood.agent import chat_completions, responses
from fumehood.agent.http_model import Events, HttpModel
from fumehood.agent.models import ModelReply, ModelRequest


@dataclass(frozen=True)
class OpenAIModel(HttpModel):
    """A model of OpenAI's, or behind a compatible server. It needs `fumehood[openai]`.

    Args:
        name: The model's name, as the server knows it. It is required.
        base_url: The server's URL. There is no default, and no redirect is followed.
        key_env: The environment variable that holds the API key. The key stays in the calling
            process. Without it, a dummy key is sent.
        options: More fields for each request, such as `temperature`.
        headers: More headers for each request. They are not recorded.
        api: `"chat"` for Chat Completions, or `"responses"` for the Responses API. The default is
            the first, unless the server answers that the model needs the second.

    Raises:
        InvalidRequest: The name is empty, `base_url` is not an HTTP or HTTPS URL, or `api` is
            unknown.
    """

    _provider = "openai"
    _: KW_ONLY
    api: Literal["chat", "responses"] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.api not in ("chat", "responses", None):
            raise InvalidRequest('api must be "chat" or "responses"')

    def _describe(self) -> dict[str, Any]:
        return super()._describe() | ({"api": self.api} if self.api else {})

    def _headers(self, key: str) -> dict[str, str]:
        return {"authorization": f"Bearer {key}"}

    def _stream(self, client: Any, request: ModelRequest) -> Iterator[Any]:
        if self.api == "chat" or not (self.api or responses.has_replied(request)):
            try:
                yield from chat_completions.stream(client, self.name, request, dict(self.options))
                return
            except Exception as error:
                is_rejected = getattr(error, "status_code", None) in (400, 404)
                if self.api or not is_rejected or "v1/responses" not in str(error):
                    raise
        yield from responses.stream(client, self.name, request, dict(self.options))

    def _assemble(self, events: Events) -> ModelReply:
        if responses.is_source_of(events):
            return responses.assemble(events)
        return chat_completions.assemble(events)
