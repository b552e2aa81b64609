"""Why a call failed, in one form for every protocol: its cause, written as EAS's HTTP status.

The gateway states the cause in a header or a gRPC trailer. For another server, it is inferred from the protocol's
error code and the message.
"""

import contextlib
import enum
import json
import re
from collections.abc import Mapping
from typing import Any

from tritongate_core.contract import rows
from tritongate_core.errors import CAUSE_HEADER, InvalidTensorError, quote

MAX_ERROR_LENGTH = 2000
NO_CODE = -1
"""The code of an error in MindSpore Serving's REST API, which gives only a message."""


class Category(enum.Enum):
    """The causes that a caller treats alike."""

    BAD_REQUEST = (400,)
    UNAUTHORIZED = (401, 403)
    NOT_FOUND = (404,)
    DEADLINE = (408, 504)
    OVERLOADED = (429, 450)
    UNAVAILABLE = (502, 503)
    SERVER_ERROR = (500,)

    @staticmethod
    def of(cause: int) -> "Category":
        other = Category.BAD_REQUEST if 400 <= cause < 500 else Category.SERVER_ERROR
        return next((category for category in Category if cause in category.value), other)


_GRPC_CAUSES = {
    "INVALID_ARGUMENT": 400,
    "FAILED_PRECONDITION": 400,
    "OUT_OF_RANGE": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "DEADLINE_EXCEEDED": 408,
    "RESOURCE_EXHAUSTED": 413,
    "UNAVAILABLE": 503,
}
_MINDSPORE_CAUSES = {rows.INVALID_INPUT: 400, rows.STAGE_FAILED: 400, rows.WORKER_LOST: 502, rows.NO_WORKER: 503}

# Messages of servers that send no cause. Each pattern is anchored, so that a name or an input that is quoted in some
# other message cannot trigger it.
_OVERLOAD = (
    r"The (batch scheduling|priority) queue to which this task was submitted is full.*"  # TensorFlow Serving
    r"|Serving Error: enqueued requests count exceeds the limit \d+"  # MindSpore Serving
)
_PROXY_RATE_LIMIT = r"local_rate_limited|(?i:[a-z ]*\brate limit[a-z .]*)"  # Envoy's, or a sentence of plain words.
# A proxy also answers "unavailable" if it loses the server after forwarding the request, which may then have run.
_LOST_BY_PROXY = (
    r"[^'\"]*(reset reason: (connection termination|(remote|local) reset|protocol error)"  # Envoy
    r"|Received http2 header with status: 50[24]).*"  # How gRPC reports a proxy's HTTP status.
)
_NO_SERVABLE = r"Request servable\(.* is not available.*"
_MESSAGES: dict[int | str, dict[str, int]] = {
    503: {_LOST_BY_PROXY: 502},
    "UNAVAILABLE": {_LOST_BY_PROXY: 502, _OVERLOAD: 429, _PROXY_RATE_LIMIT: 429},
    "RESOURCE_EXHAUSTED": {_OVERLOAD: 429, _PROXY_RATE_LIMIT: 429},
    rows.FAILED: {_OVERLOAD: 429},
    rows.INVALID_INPUT: {_NO_SERVABLE: 404},
    NO_CODE: {_NO_SERVABLE: 404, _OVERLOAD: 429},
}
"""For each HTTP, gRPC or MindSpore code that has several meanings, the cause that each message stands for."""


def _in_text(status: int | str, text: str) -> int | None:
    patterns = _MESSAGES.get(status, {})
    return next((cause for pattern, cause in patterns.items() if re.fullmatch(pattern, text, re.DOTALL)), None)


def stated(headers: Mapping[str, Any]) -> int | None:
    value = headers.get(CAUSE_HEADER, "")
    return int(value) if re.fullmatch(r"[45][0-9]{2}", value) else None


def of_http(status: int, text: str) -> int:
    return _in_text(status, text) or status


def of_grpc(code: str, text: str) -> int:
    """`code` is the status's name."""
    return _in_text(code, text) or _GRPC_CAUSES.get(code, 500)


def of_mindspore(failure: rows.Failure) -> int | None:
    """None if it has no code, and its message is not a known one."""
    code, text = failure
    return _in_text(code, text) or (None if code == NO_CODE else _MINDSPORE_CAUSES.get(code, 500))


def error_text(body: bytes) -> str:
    """The message in an HTTP error's body: plain text, or TensorFlow Serving's `{"error": ...}`."""
    text = body[:MAX_ERROR_LENGTH].decode(errors="replace").strip()
    with contextlib.suppress(ValueError, RecursionError):
        match json.loads(text):
            case {"error": str(message), **others} if not others:
                return message
    return text


def reason(error: Exception) -> str:
    """Why a reply could not be decoded. The codecs call every tensor an input."""
    return f"output {quote(error.name)}: {error.problem}" if isinstance(error, InvalidTensorError) else str(error)
