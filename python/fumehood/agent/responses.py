"""OpenAI's Responses API, without storing anything on the server."""

from collections.abc import Iterator, Mapping
from typing import Any

from fumehood.agent.chat_completions import tokens_of
from fumehood.agent.http_model import Events
from fumehood.agent.models import ChatMessage, Ending, ModelReply, ModelRequest, ToolCall
from fumehood.agent.server_errors import StreamError

_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed", "error")


def stream(client: Any, name: str, request: ModelRequest, options: dict[str, Any]) -> Iterator[Any]:
    if effort := options.pop("reasoning_effort", None):
        options["reasoning"] = {"effort": effort, **options.get("reasoning", {})}
    yield from client.responses.create(
        model=name,
        instructions="\n\n".join(request.system),
        input=[item for message in request.messages for item in _items(message)],
        # A strict schema would have to require every argument.
        tools=[
            {"type": "function", "name": it["name"], "description": it["description"]}
            | {"parameters": it["input_schema"], "strict": False}
            for it in request.tools
        ],
        max_output_tokens=request.max_tokens,
        store=False,
        include=["reasoning.encrypted_content"],
        stream=True,
        extra_body=options,
    )


def has_replied(request: ModelRequest) -> bool:
    """Whether an earlier reply came from this API."""
    return any("type" in part for message in request.messages for part in message.native)


def is_source_of(events: Events) -> bool:
    return any(str(it.get("type")).startswith(("response.", "error")) for it in events)


def assemble(events: Events) -> ModelReply:
    if not (last := next((it for it in events if it["type"] in _LAST_EVENTS), None)):
        raise EOFError("the stream ended early")
    response = last.get("response") or {}
    if last["type"] in ("response.failed", "error"):
        raise StreamError(response.get("error") or last)
    # An item's encrypted reasoning is whole only in the event that ends the item.
    items = [it["item"] for it in events if it["type"] == "response.output_item.done"]
    items = items or response.get("output") or []
    parts = [part for it in items if it["type"] == "message" for part in it.get("content") or ()]
    text = "".join(it.get("text") or it.get("refusal") or "" for it in parts)
    calls = [
        ToolCall(it["call_id"], it["name"], it.get("arguments") or "")
        for it in items
        if it["type"] == "function_call"
    ]
    reason = (response.get("incomplete_details") or {}).get("reason")
    if reason == "content_filter" or any(it["type"] == "refusal" for it in parts):
        ending = Ending.REFUSED
    else:
        ending = Ending.CUT_OFF if last["type"] == "response.incomplete" else Ending.COMPLETE
    usage = response.get("usage") or {}
    details = usage.get("input_tokens_details") or {}
    tokens = tokens_of(usage.get("input_tokens"), details, usage.get("output_tokens"))
    # The server refuses reasoning that lacks the item which followed it.
    is_whole = ending == Ending.COMPLETE and items and items[-1]["type"] != "reasoning"
    plain = {"type": "message", "role": "assistant", "content": text or "(nothing)"}
    message = ChatMessage("assistant", text, calls, native=items if is_whole else [plain])
    return ModelReply(message, tokens, ending)


def _items(message: ChatMessage) -> Iterator[Mapping[str, Any]]:
    if message.role == "tool":
        yield {"type": "function_call_output", "call_id": message.call_id, "output": message.text}
    elif any("type" in it for it in message.native):
        yield from message.native
    else:
        yield {"role": message.role, "content": message.text}
        for call in message.calls:
            named = {"call_id": call.id, "name": call.name, "arguments": call.arguments}
            yield {"type": "function_call", **named}
