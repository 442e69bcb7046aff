"""The base of the models behind an HTTP API: keys, streams and failures."""

import os
import time
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from importlib import import_module
from typing import Any, ClassVar

from fumehood import Error, InvalidRequest
from fumehood.agent import server_errors
from fumehood.agent.budget import Tokens
from fumehood.agent.models import (
    ChatMessage,
    ContextOverflow,
    Ending,
    Model,
    ModelReply,
    ModelRequest,
    TransientError,
)

Events = list[dict[str, Any]]
_JSON = {"accept": "application/json", "content-type": "application/json", "user-agent": "fumehood"}


@dataclass(frozen=True)
class HttpModel(Model):
    _provider: ClassVar[str]
    name: str = ""
    _: KW_ONLY
    base_url: str
    # The variable that holds the key. Without one, a stand-in is sent.
    key_env: str | None = None
    # Further fields of each request, such as `temperature`.
    options: Mapping[str, Any] = field(default_factory=dict)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        if not self.name or not str(self.base_url).startswith(("http://", "https://")):
            raise InvalidRequest("a model needs a name, and a base_url that begins with http(s)://")

    def _describe(self) -> dict[str, Any]:
        return {"provider": self._provider, "name": self.name, "options": dict(self.options)}

    def _key(self) -> str:
        try:
            import_module(self._provider)
        except ImportError:
            raise Error(f"the SDK is missing; pip install 'fumehood[{self._provider}]'") from None
        key = os.environ.get(self.key_env, "").strip() if self.key_env else ""
        if self.key_env and not (key and key.isascii() and key.isprintable()):
            raise InvalidRequest(f"the variable that key_env names holds no key for {self.name}")
        return key

    def _reply(self, request: ModelRequest, timeout: float) -> ModelReply:
        key, events, received = self._key(), Events(), dict[str, str]()
        try:
            events.extend(self._request(request, key or "none", timeout, received))
            reply = self._assemble(events)
        # A broken stream raises the errors of the SDK, of its HTTP library and of the parser.
        except Exception as error:
            cause = f"{self.name}: {type(error).__name__}: {error}"
            cause = (cause.replace(key, "[key]") if key else cause)[:500]
            # A reply that began is paid for.
            lost = request.guess_tokens(ChatMessage("assistant", "")) if events else Tokens()
            if server_errors.is_refusal(error):
                return ModelReply(ChatMessage("assistant", cause), lost, Ending.REFUSED)
            if server_errors.is_overflow(error):
                raise ContextOverflow(cause) from None
            if not server_errors.may_retry(error, received):
                raise Error(f"{cause}; check the model's name, base_url and key") from None
            raise TransientError(cause, server_errors.retry_after(received), lost) from None
        # A server that reports no usage must not switch the limits off.
        guessed = request.guess_tokens(reply.message)
        return reply if reply.tokens.total else replace(reply, tokens=guessed)

    def _request(
        self, request: ModelRequest, key: str, timeout: float, received: dict[str, str]
    ) -> Iterator[dict[str, Any]]:
        """Yields the reply's events, and puts its headers in `received`."""
        sdk, deadline = import_module(self._provider), time.monotonic() + timeout

        def replace_headers(sent: Any) -> None:
            # The SDKs add headers from variables of their own, which are meant for other servers.
            own = {"host": sent.url.netloc.decode(), "content-length": str(len(sent.content))}
            login = {"authorization": sent.headers["authorization"]} if sent.url.userinfo else {}
            sent.headers.clear()
            for headers in (_JSON, self._headers(key), login, self.headers, own):
                sent.headers.update(headers)

        hooks = {"request": [replace_headers], "response": [lambda it: received.update(it.headers)]}
        # A redirect would take the key to another host. Given no key, an SDK looks for one.
        with sdk.DefaultHttpxClient(follow_redirects=False, event_hooks=hooks) as http:
            settings = {"base_url": self.base_url, "api_key": key, "max_retries": 0}
            client = sdk.Client(**settings, timeout=timeout, http_client=http)
            for event in self._stream(client, request):
                yield event.to_dict(warnings=False)
                if time.monotonic() > deadline:
                    raise TimeoutError("the reply took too long")

    @abstractmethod
    def _headers(self, key: str) -> dict[str, str]: ...

    @abstractmethod
    def _stream(self, client: Any, request: ModelRequest) -> Iterator[Any]: ...

    @abstractmethod
    def _assemble(self, events: Events) -> ModelReply:
        """Raises if the stream ended before the reply did."""
