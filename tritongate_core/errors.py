"""Our errors. A CallError goes to a client, in its protocol's own code; a UserError goes to the command line."""

import difflib
import importlib.util
from collections.abc import Collection, Iterable
from itertools import islice
from typing import ClassVar

CAUSE_HEADER = "tritongate-cause"
"""The HTTP header, or gRPC trailer, in which the gateway gives a failed call's `status`.

gRPC and MindSpore Serving use one code for several causes. With this, our client need not read the message.
"""

_MAX_LISTED = 8
_MAX_SUGGESTIONS = 3  # Each takes a search through all known names.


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


class QuarantinedError(InvalidArgumentError):
    """The request has crashed the model twice. It is a 400, which the fewest clients repeat."""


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


class ReplyTooLargeError(TooLargeError):
    def __init__(
        self, message: str = "the reply would be larger than --max-body-mb; send fewer rows at a time"
    ) -> None:
        super().__init__(message)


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

    def __init__(self, message: str = "Triton or the model is not ready; try again later") -> None:
        super().__init__(message)


class ProcessDiedError(NotReadyError):
    """The model's process is dead. It may have died during the call, or before."""


class NotSentError(NotReadyError):
    """Triton is away or lacks the model, so the call never reached the model."""


class StaleStampError(NotSentError):
    """The model has been replaced since the gateway read its config."""


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}..."


def first_line(error: Exception) -> str:
    """A library's message, without the stack trace or the details that may follow."""
    return str(error).strip().partition("\n")[0]


def quote(text: str) -> str:
    """A caller's text, made safe and short enough for a message."""
    return repr(shorten(text, 200))


def quote_all(texts: Iterable[str]) -> str:
    """The first few, and how many more there are."""
    rest = iter(texts)
    return _listed([quote(text) for text in islice(rest, _MAX_LISTED)], sum(1 for _ in rest))


def _listed(shown: list[str], more: int) -> str:
    return (", ".join(shown) or "none") + (f" and {more} more" if more else "")


def nearest_name(name: str, known: Iterable[str]) -> str | None:
    """The known name that `name` is most likely a misspelling of. Letter case does not count."""
    folded = {one.casefold(): one for one in known}
    matches = difflib.get_close_matches(name[:200].casefold(), folded, n=1)
    return folded[matches[0]] if matches else None


def wrong_names(
    kind: str, given: Collection[str], known: Collection[str], required: Iterable[str] = ()
) -> InvalidArgumentError:
    """The error for unknown or missing names. It lists only those, since a model may have hundreds of right ones."""
    unknown = [name for name in given if name not in known]
    unused = [name for name in known if name not in given]
    meant = {name: match for name in unknown[:_MAX_SUGGESTIONS] if (match := nearest_name(name, unused))}
    missing = [name for name in required if name not in given and name not in meant.values()]
    problems = []
    if missing:
        problems.append(
            f"{kind}s {quote_all(missing)} are missing" if missing[1:] else f"{kind} {quote(missing[0])} is missing"
        )
    if unknown:
        hints = {name: f" (did you mean {quote(match)}?)" for name, match in meant.items()}
        shown = [quote(name) + hints.get(name, "") for name in unknown[:_MAX_LISTED]]
        expected = "" if meant or missing else f": expected {quote_all(known)}"
        problems.append(f"unknown {kind} {_listed(shown, len(unknown) - len(shown))}{expected}")
    return InvalidArgumentError("; ".join(problems))


class UserError(Exception):
    """Shown without a traceback. The message names the cause and the remedy."""


class TransientError(UserError):
    """The cause may pass by itself, as when a process was killed or a store is away. The work is tried again."""


class NoVersionYetError(UserError):
    """A source exists, but is empty. A server waits for its first version."""


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Raise unless the modules that an optional part needs are installed."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise UserError(
                f"{purpose} needs {module}, which is not installed; install Tritongate with its [{extra}] extra, "
                f"as in: pip install '.[{extra}]'"
            )
