"""The client's exceptions, which are the same for every protocol."""

import contextlib
from collections.abc import Iterator

from google.protobuf.message import DecodeError

from tritongate_core.errors import CallError
from tritongate_core.wire.causes import Category, reason


class ClientError(Exception):
    """Used itself only for an error of MindSpore's REST API that does not tell its cause."""

    category: Category | None = None

    def __init__(self, message: str, status: int | str | None = None, *, retryable: bool = False) -> None:
        super().__init__(message)
        self.status = status
        """The HTTP status, the name of a gRPC code, or MindSpore's error code. None if no server gave one."""
        self.retryable = retryable
        """Whether the request did not run, and may succeed if it is sent again."""


class BadRequestError(ClientError):
    """The service, or its model, rejected the request as invalid."""

    category = Category.BAD_REQUEST


class InputError(BadRequestError, ValueError):
    """The inputs cannot be encoded without changing them, so nothing was sent."""


class UnauthorizedError(ClientError):
    """The token is missing or wrong."""

    category = Category.UNAUTHORIZED


class NotFoundError(ClientError):
    """No such service, version or method."""

    category = Category.NOT_FOUND


class OverloadedError(ClientError):
    """The service's queue is full, or its rate limit is reached."""

    category = Category.OVERLOADED


class UnavailableError(ClientError):
    """The service is not ready."""

    category = Category.UNAVAILABLE


class UnreachableError(UnavailableError):
    """No connection could be made, or it broke before the answer."""


class DeadlineError(ClientError):
    """The client's timeout, or the service's deadline, has passed."""

    category = Category.DEADLINE


class ServerError(ClientError):
    """The server failed, or its answer cannot be read."""

    category = Category.SERVER_ERROR


_ERRORS = {
    kind.category: kind
    for kind in (
        BadRequestError,
        UnauthorizedError,
        NotFoundError,
        OverloadedError,
        UnavailableError,
        DeadlineError,
        ServerError,
    )
}
_RETRYABLE = (429, 450, 503)


def error_for(cause: int, text: str, status: int | str | None) -> ClientError:
    """`status` is the code that the server answered with, in its own protocol."""
    return _ERRORS[Category.of(cause)](text, status, retryable=cause in _RETRYABLE)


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
        raise ServerError(f"the answer cannot be read: {reason(error)}; check the URL, and eas_body for EAS") from None
