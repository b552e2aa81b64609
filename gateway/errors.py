"""Why a call failed: one type per cause. Each protocol maps them to its own codes in one table."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice


class CallError(Exception):
    """Its message goes to the caller, and names the cause and the remedy."""


class BadRequestError(CallError):
    """The caller's mistake: sending it again cannot help."""


class UnauthorizedError(CallError):
    """The token is missing or wrong."""


class NotFoundError(CallError):
    """No such service or route."""


class MethodNotAllowedError(CallError):
    """The route exists, but not for this HTTP method."""


class TooLargeError(CallError):
    """The request is past a size limit."""


class DeadlineError(CallError):
    """Receiving, queueing and computing took longer than the service allows."""


class RateLimitError(CallError):
    """The service's requests per second are used up."""


class QueueFullError(CallError):
    """Too many requests are waiting."""


class AbandonedError(CallError):
    """The caller left before the answer."""


class UnavailableError(CallError):
    """Triton, or the model, is not ready."""


class ServerError(CallError):
    """A fault on our side."""


def quote(text: str) -> str:
    """A caller's text, made safe and short enough for a message."""
    return repr(text if len(text) <= 200 else text[:200] + "...")


def quote_all(texts: Iterable[str]) -> str:
    shown = [quote(text) for text in islice(texts, 41)]
    return ", ".join(shown if len(shown) <= 40 else [*shown[:40], "..."]) or "none"
