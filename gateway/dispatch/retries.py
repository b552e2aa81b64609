"""Decides whether a failed call is sent again. No other module does; they only carry out what is decided here.

As an error travels up, each layer offers the retry that it has the means for, in the order of the functions below.
"""

from gateway.dispatch.services import TritonModel
from tritongate_core.errors import CallError, InternalError, InvalidArgumentError, NotReadyError, NotSentError


def on_another_replica(model: TritonModel, error: CallError) -> bool:
    """For the pool: one replica may be down, or lack the model, while another can answer."""
    return _is_safe_to_resend(model, error)


def in_halves(merged_requests: int, error: Exception) -> bool:
    """For the batcher: one bad request may have failed a merged call. Halving isolates it, and the others succeed."""
    return merged_requests > 1 and isinstance(error, InvalidArgumentError | InternalError)


def after_catalog_refresh(model: TritonModel, error: CallError, earlier_retries: int) -> bool:
    """For the dispatcher: another version or config may just have replaced the model."""
    return _is_safe_to_resend(model, error) and earlier_retries < (2 if isinstance(error, NotSentError) else 1)


def error_for_client(model: TritonModel, error: CallError) -> CallError:
    """Clients retry when told "unavailable", so they must not be told that about a call that is unsafe to resend."""
    if isinstance(error, NotReadyError) and not _is_safe_to_resend(model, error):
        return InternalError("Triton was lost during the call, which may have changed the model's state")
    return error


def _is_safe_to_resend(model: TritonModel, error: CallError) -> bool:
    """A stateful graph must never run a call twice, so for it we must know that the call never arrived."""
    return isinstance(error, NotSentError if model.manifest.stateful else NotReadyError)
