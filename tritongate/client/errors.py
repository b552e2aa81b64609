"""The client's exceptions, which are the same for every protocol."""

import contextlib
from collections.abc import Iterator

from tritongate_core.compare.answers import CallFailure
from tritongate_core.errors import CallError
from tritongate_core.wire.causes import Category


class ClientError(Exception):
    """Used itself only for an error of MindSpore's REST API that does not tell its cause."""

    failure: CallFailure | None = None
    """What the server's reply was read as. None if there was no reply."""

    def __init__(self, message: str, status: int | str | None = None, *, retryable: bool = False) -> None:
        super().__init__(message)
        self.status = status
        """The HTTP status, the name of a gRPC code, or MindSpore's error code. None if no server gave one."""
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


_ERRORS = {
    Category.BAD_REQUEST: BadRequestError,
    Category.UNAUTHORIZED: UnauthorizedError,
    Category.NOT_FOUND: NotFoundError,
    Category.OVERLOADED: OverloadedError,
    Category.UNAVAILABLE: UnavailableError,
    Category.DEADLINE: DeadlineError,
    Category.SERVER_ERROR: ServerError,
}
_RETRYABLE = (429, 450, 503)


def error_for(failure: CallFailure, *, of_instance: bool = False) -> ClientError:
    """An instance's error is never retryable, since the request's other instances have run."""
    kind = _ERRORS[Category.of(failure.cause)] if failure.cause else ClientError
    kind = ServerError if failure.status == "CANCELLED" else kind  # Not by us, or we would not be reading the reply.
    error = kind(failure.text, failure.status, retryable=failure.cause in _RETRYABLE and not of_instance)
    error.failure = failure
    return error


@contextlib.contextmanager
def encoding_request() -> Iterator[None]:
    """Turns the errors of the codecs, which the client shares with the gateway, into InputError."""
    try:
        yield
    except CallError as error:
        raise InputError(str(error)) from None
    except UnicodeEncodeError as error:
        raise InputError(f"the name {error.object[:200]!r} is not valid Unicode") from None
