"""The client's exceptions, which are the same for every protocol.

A failure is classified by its cause, written as EAS's HTTP status. Over gRPC, the gateway sends the cause in a
trailer. For a server that does not, it is inferred from the protocol's error code and the message.
"""

import contextlib
import re
from collections.abc import Iterator

from google.protobuf.message import DecodeError

from tritongate_core.contract.rows import FAILED, INVALID_INPUT
from tritongate_core.errors import CallError, InvalidTensorError, quote


class ClientError(Exception):
    def __init__(self, message: str, status: int | str | None = None, *, retryable: bool = False) -> None:
        super().__init__(message)
        self.status = status
        """EAS's HTTP status, the name of a gRPC code, or MindSpore's error code. None if no server gave one."""
        self.retryable = retryable
        """Whether the request did not run, and may succeed if it is sent again."""


class BadRequestError(ClientError):
    """The service, or its model, rejected the request as invalid."""


class InputError(BadRequestError, ValueError):
    """The inputs cannot be encoded without changing them, so nothing was sent."""


class UnauthorizedError(ClientError):
    """The token is missing or wrong."""


class NotFoundError(ClientError):
    """No such service, version or method."""


class OverloadedError(ClientError):
    """The service's queue is full, or its rate limit is reached."""


class UnavailableError(ClientError):
    """The service is not ready."""


class UnreachableError(UnavailableError):
    """No connection could be made, or it broke before the answer."""


class DeadlineError(ClientError):
    """The client's timeout, or the service's deadline, has passed."""


class ServerError(ClientError):
    """The server failed, or its answer cannot be read."""


_ERRORS: dict[int, type[ClientError]] = {
    401: UnauthorizedError,
    403: UnauthorizedError,
    404: NotFoundError,
    408: DeadlineError,
    429: OverloadedError,
    450: OverloadedError,
    502: UnavailableError,
    503: UnavailableError,
    504: DeadlineError,
}
_RETRYABLE = (429, 450, 503)

# Messages of servers that send no cause. Each pattern is anchored, so that a name or an input that is quoted in some
# other message cannot trigger it. The "old gateway" is our first release, which had no trailer.
_OVERLOAD = (
    r"The (batch scheduling|priority) queue to which this task was submitted is full.*"  # TensorFlow Serving
    r"|Serving Error: enqueued requests count exceeds the limit \d+"  # MindSpore Serving
    r"|service ['\"].*['\"] takes \d+ requests per second; slow down"  # From here on, the old gateway.
    r"|(service ['\"].*['\"] has \d+ requests waiting|Triton's queue for this model is full"
    r"|the gateway [a-z ]+ --max-flight-(mb|requests) allows); try again later"
)
_PROXY_RATE_LIMIT = r"local_rate_limited|(?i:[a-z ]*\brate limit[a-z .]*)"  # Envoy's, or a sentence of plain words.
_OLD_GATEWAY_DEADLINE = (
    r"no answer within the deadline of [\d.]+ ms"
    r"|the (request waited in the queue past|model did not answer within) the service's deadline"
)
# A proxy also answers "unavailable" if it loses the server after forwarding the request, which may then have run.
_LOST_BY_PROXY = (
    r"[^'\"]*(reset reason: (connection termination|(remote|local) reset|protocol error)"  # Envoy
    r"|Received http2 header with status: 50[24]).*"  # How gRPC reports a proxy's HTTP status.
)
_MESSAGES: dict[int | str, dict[str, int]] = {
    503: {_LOST_BY_PROXY: 502},
    "UNAVAILABLE": {_LOST_BY_PROXY: 502, _OVERLOAD: 429, _PROXY_RATE_LIMIT: 429},
    "RESOURCE_EXHAUSTED": {_OVERLOAD: 429, _PROXY_RATE_LIMIT: 429},
    FAILED: {_OVERLOAD: 429, _OLD_GATEWAY_DEADLINE: 408},
    INVALID_INPUT: {r"Request servable\(.* is not available.*": 404},
}
"""For each HTTP, gRPC or MindSpore code that has several meanings, the cause that each message stands for."""


def cause_in_text(status: int | str, text: str) -> int | None:
    patterns = _MESSAGES.get(status, {})
    return next((cause for pattern, cause in patterns.items() if re.fullmatch(pattern, text, re.DOTALL)), None)


def error_for(cause: int, text: str, status: int | str) -> ClientError:
    """`status` is the code that the server answered with, in its own protocol."""
    kind = _ERRORS.get(cause, BadRequestError if 400 <= cause < 500 else ServerError)
    return kind(text, status, retryable=cause in _RETRYABLE)


@contextlib.contextmanager
def encoding_request() -> Iterator[None]:
    """Turns the errors of the codecs, which the client shares with the gateway, into InputError."""
    try:
        yield
    except CallError as error:
        raise InputError(str(error)) from None
    except UnicodeEncodeError as error:
        raise InputError(f"the name {error.object[:200]!r} is not valid Unicode") from None


@contextlib.contextmanager
def decoding_reply() -> Iterator[None]:
    try:
        yield
    except (CallError, DecodeError, ValueError) as error:
        cause = f"output {quote(error.name)}: {error.problem}" if isinstance(error, InvalidTensorError) else error
        raise ServerError(f"the answer cannot be read: {cause}; check the URL, and eas_body for EAS") from None
