"""Tells what an error from a model's server means for the run."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

_REFUSAL_CODES = {
    "bio_policy",
    "content_filter",
    "content_policy_violation",
    "cyber_policy",
    "invalid_prompt",
    "misalignment_policy_violation",
}
_OVERFLOW_CODES = {"context_length_exceeded", "exceed_context_size_error", "request_too_large"}
# Several servers give an overflow no code of its own.
_OVERFLOW_WORDS = re.compile(
    r"(prompt|input) is too long|maximum context length|maximum model length"
    r"|exceeds? (the )?(available |model's )?context|exceeds the maximum number of tokens",
    re.IGNORECASE,
)


class StreamError(Exception):
    """The server reported this in its stream. It has a `body`, as the SDKs' errors have."""

    def __init__(self, body: Mapping[str, Any]) -> None:
        super().__init__(body.get("message") or body)
        self.body = body


def is_refusal(error: Exception) -> bool:
    return not _REFUSAL_CODES.isdisjoint(_codes(error))


def is_overflow(error: Exception) -> bool:
    status = getattr(error, "status_code", 400)
    return (
        status == 413
        or not _OVERFLOW_CODES.isdisjoint(_codes(error))
        or (status in (400, 422) and bool(_OVERFLOW_WORDS.search(str(error))))
    )


def may_retry(error: Exception, headers: Mapping[str, str]) -> bool:
    said, status = headers.get("x-should-retry"), getattr(error, "status_code", 200)
    if said in ("true", "false"):
        return said == "true"
    return not 300 <= status < 500 or status in (408, 409, 429)


def retry_after(headers: Mapping[str, str]) -> float:
    with suppress(ValueError):
        return float(headers.get("retry-after-ms", "")) / 1000
    with suppress(ValueError):
        return float(headers.get("retry-after", ""))
    with suppress(ValueError):
        return parsedate_to_datetime(headers.get("retry-after", "")).timestamp() - time.time()
    return 0


def _codes(error: Exception) -> set[str]:
    body = getattr(error, "body", None)
    details = body.get("error", body) if isinstance(body, Mapping) else None
    return {str(details.get(it)) for it in ("code", "type")} if isinstance(details, dict) else set()
