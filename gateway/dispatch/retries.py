"""Decides whether a failed call is sent again. No other module does; they only carry out what is decided here.

As an error travels up, each layer offers the retry that it has the means for, in the order of the functions below.
"""

from gateway.dispatch.services import TritonModel
from tritongate_core.errors import CallError, InternalError, InvalidArgumentError, NotReadyError, NotSentError


def on_another_replica(error: CallError) -> bool:
    """For the pool: one replica may be down, or lack the model, while another can answer."""
    return isinstance(error, NotSentError)


def may_have_crashed_model(error: Exception) -> bool:
    """Such a call is not passed from replica to replica. Each of its requests is repeated alone: see quarantine.py."""
    return isinstance(error, NotReadyError) and not isinstance(error, NotSentError)


def in_halves(merged_requests: int, error: Exception) -> bool:
    """For the batcher: one bad request may have failed a merged call. Halving isolates it, and the others succeed."""
    return merged_requests > 1 and isinstance(error, InvalidArgumentError | InternalError)


def after_catalog_refresh(model: TritonModel, error: CallError, earlier_retries: int) -> bool:
    """For the dispatcher: the call lost its replica, or another version or config has just replaced the model."""
    return _is_safe_to_resend(model, error) and earlier_retries < (2 if isinstance(error, NotSentError) else 1)


def error_for_client(model: TritonModel, error: CallError) -> CallError:
    """Clients retry when told "unavailable", so they must not be told that about a call that is unsafe to resend."""
    if isinstance(error, NotReadyError) and not _is_safe_to_resend(model, error):
        return InternalError("Triton was lost during the call, which may have changed the model's state")
    return error


def _is_safe_to_resend(model: TritonModel, error: CallError) -> bool:
    """A stateful graph must never run a call twice, so for it we must know that the call never arrived."""
    return isinstance(error, NotSentError if model.manifest.stateful else NotReadyError)
