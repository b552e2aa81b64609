"""Our errors. A CallError goes to a client, in its protocol's own code; a UserError goes to the command line."""

import importlib.util
from collections.abc import Iterable
from itertools import islice
from typing import ClassVar

CAUSE_HEADER = "tritongate-cause"
"""The response header, or gRPC trailer, in which the gateway gives a failed call's `status`.

gRPC and MindSpore Serving use one code for several causes. With this, our client need not read the message.
"""


class CallError(Exception):
    """Its message goes to the caller, and names the cause and the remedy."""

    status: ClassVar[int]
    """EAS's code for the cause. It stands for the cause in metrics and logs, and in each protocol's table."""


class InvalidArgumentError(CallError):
    """The caller's mistake: sending it again cannot help."""

    status = 400


class InvalidTensorError(InvalidArgumentError):
    """One tensor is malformed. A client that is decoding a reply uses the attributes to call it an output."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(name, problem)
        self.name, self.problem = name, problem

    def __str__(self) -> str:
        return f"input {quote(self.name)}: {self.problem}"


class UnknownSignatureError(InvalidArgumentError):
    """The service has no such signature."""


class UnauthenticatedError(CallError):
    status = 401


class NotServedError(CallError):
    """No such service, version or route."""

    status = 404


class MethodNotAllowedError(CallError):
    status = 405


class DeadlineExceededError(CallError):
    """Receiving, queueing and computing took longer than the service or the caller allows."""

    status = 408


class TooLargeError(CallError):
    status = 413


class RateLimitError(CallError):
    status = 429


class QueueFullError(CallError):
    """Too many requests, or too many bytes, are waiting."""

    status = 450


class AbandonedError(CallError):
    """The caller left before the answer."""

    status = 499


class InternalError(CallError):
    status = 500


class UnimplementedError(CallError):
    """The protocol has this, and we do not."""

    status = 501


class NotReadyError(CallError):
    """Triton, or the model, is not ready."""

    status = 503


class NotSentError(NotReadyError):
    """Triton is away or lacks the model, so the call never reached the model."""


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}..."


def quote(text: str) -> str:
    """A caller's text, made safe and short enough for a message."""
    return repr(shorten(text, 200))


def quote_all(texts: Iterable[str]) -> str:
    shown = [quote(text) for text in islice(texts, 41)]
    return ", ".join(shown if len(shown) <= 40 else [*shown[:40], "..."]) or "none"


class UserError(Exception):
    """Shown without a traceback. The message names the cause and the remedy."""


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Raise unless the modules that an optional part needs are installed."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise UserError(
                f"{purpose} needs {module}, which is not installed; install Tritongate with its [{extra}] extra, "
                f"as in: pip install '.[{extra}]'"
            )
