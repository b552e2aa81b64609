"""Why a call failed: one type per kind, whatever the protocol."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

from google.protobuf.message import DecodeError

from tritongate_core.errors import CallError


class ClientError(Exception):
    def __init__(self, message: str, status: int | str | None = None, *, retryable: bool = False) -> None:
        super().__init__(message)
        self.status = status
        """EAS's HTTP status, the name of a gRPC code, or MindSpore's error code. None if no server gave one."""
        self.retryable = retryable
        """Whether the request did not run, and may succeed if it is sent again."""


class BadRequestError(ClientError):
    """The service, or its model, refuses the request as it is."""


class InputError(BadRequestError, ValueError):
    """The values cannot be sent unchanged, so nothing was sent."""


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


def tells_of_overload(text: str) -> bool:
    """Neither gRPC nor MindSpore has a code for overload alone."""
    return bool(
        re.search(r"\brate.limit|per second|\bqueue\b.* is full|enqueued|requests waiting|--max-flight", text, re.I)
    )


def proxy_lost_it(text: str) -> bool:
    """A proxy also says "unavailable" of a call that it had passed on. These are Envoy's words for that, and gRPC's."""
    return bool(
        re.search(r"reset reason: (connection termination|(remote|local) reset|protocol error)|status: 50[24]", text)
    )


@contextlib.contextmanager
def writing() -> Iterator[None]:
    """The codecs are the gateway's, and raise its errors."""
    try:
        yield
    except CallError as error:
        raise InputError(str(error)) from None
    except UnicodeEncodeError as error:
        raise InputError(f"the name {error.object[:200]!r} is not valid Unicode") from None


@contextlib.contextmanager
def reading() -> Iterator[None]:
    try:
        yield
    except (CallError, DecodeError, ValueError) as error:
        cause = str(error).replace("input '", "output '", 1)
        raise ServerError(f"the answer cannot be read: {cause}; check the URL, and eas_body for EAS") from None
