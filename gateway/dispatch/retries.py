"""Decides whether a failed call is sent again. No other module does; they only carry out what is decided here.

As an error travels up, each layer offers the retry that it has the means for, in the order of the functions below.
A call that may have started is sent again only if its model is `repeatable`.
"""

from gateway.dispatch.services import TritonModel
from tritongate_core.errors import (
    CallError,
    InternalError,
    InvalidArgumentError,
    NotReadyError,
    NotSentError,
    QueueFullError,
    ReplyTooLargeError,
)


def on_another_replica(error: CallError) -> bool:
    """For the pool: one replica may be down, or lack the model, while another can answer."""
    return isinstance(error, NotSentError)


def never_ran(error: Exception) -> bool:
    return isinstance(error, NotSentError | QueueFullError)


def may_have_crashed_model(error: Exception) -> bool:
    """Such a call is not passed from replica to replica. Each of its requests is repeated alone: see quarantine.py."""
    return isinstance(error, NotReadyError) and not isinstance(error, NotSentError)


def in_halves(model: TritonModel, merged_requests: int, error: Exception) -> bool:
    """For the batcher: one bad request may have failed a merged call. Halving isolates it, and the others succeed."""
    is_own_fault = isinstance(error, InvalidArgumentError | InternalError | ReplyTooLargeError)
    return merged_requests > 1 and is_own_fault and model.repeatable


def error_of_split(model: TritonModel, error: CallError, *, partly_run: bool) -> CallError:
    """For the batcher: that one part never ran does not make the whole request safe to send again."""
    if partly_run and not model.repeatable and never_ran(error):
        return InternalError(f"only a part of the request has run, so it is not repeated: {error}")
    return error


def after_catalog_refresh(model: TritonModel, error: CallError, earlier_retries: int) -> bool:
    """For the dispatcher: the call lost its replica, or another version or config has just replaced the model."""
    if isinstance(error, NotSentError):
        return earlier_retries < 2
    return isinstance(error, NotReadyError) and model.repeatable and earlier_retries < 1


def error_for_client(model: TritonModel, error: CallError) -> CallError:
    """Clients retry when told "unavailable", so they must not be told that about a call that is unsafe to resend."""
    if model.repeatable or not may_have_crashed_model(error):
        return error
    if model.manifest.stateful:
        return InternalError("Triton was lost during the call, which may have changed the model's state")
    return InternalError(
        "Triton or the servable was lost during the call, whose stages may have run; "
        "if they may run twice, give the service `idempotent: true`"
    )
