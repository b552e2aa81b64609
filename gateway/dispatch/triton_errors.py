"""What Triton's errors mean: whose fault each is, and whether the call can have reached the model."""

import re

from grpc import StatusCode

from tritongate_core import errors
from tritongate_core.contract.parameters import STALE_STAMP_ERROR
from tritongate_core.errors import CallError

_MAX_MESSAGE_CHARS = 2000

# Triton and gRPC tell these causes apart only by their text. A model's own error can quote any input, so each pattern
# is matched from the start of the text, and only under the status codes that Triton or gRPC use for it.
_PREFIX = r"(?:in ensemble '[^']*', |\[request id: [^]]*\] )*"
_QUEUE_FULL = re.compile(_PREFIX + "Exceeds maximum queue size")
_QUEUE_TIMEOUT = re.compile(_PREFIX + "Request timeout expired")
_NOT_SENT = re.compile(
    _PREFIX + "(?:Request for unknown model|Server is stopping|Server not ready|failed to connect"
    "|GRPC server is shutting down and has stopped accepting new requests"
    # From Envoy, in front of a Triton that is down.
    r"|upstream connect error or disconnect/reset before headers\. reset reason: (?:remote |local )?connection failure)"
)
_REPLY_TOO_LARGE = re.compile(r"(?:Stream removed \()?(?:CLIENT: )?Received message larger than max")
_BACKEND_DIED = re.compile(
    _PREFIX + r"(?:Failed to process the request\(s\) for model (?:instance )?'[^']*', message: )?"
    r"Stub process (?:'[^']*' )?is not healthy\.\Z"
)
# These come after a node's name or a source path, so they are searched for. An input that quotes one can at worst turn
# its own 400 into a 500.
_SHARED_MEMORY_FULL = "Failed to increase the shared memory pool size"
_HOST_FAULT = re.compile(
    r"(?i:failed to allocate|unable to allocate|out of memory)|bad_alloc|OOM when allocating|than requested bytes"
    r"|\b(?i:cu(?:da|dnn|dnn_fe|blas|fft|rand|sparse)|nccl) (?:failure|error)"
    r"|\bcudaError|\bCUDA_ERROR_|\bCU(?:DNN|BLAS)_STATUS_"
    r"|\bTensorRT EP\b|\Aonnx runtime error (?:5|9|11):"  # ENGINE_ERROR, NOT_IMPLEMENTED and EP_FAIL
)


def is_refused_by_config(code: StatusCode, details: str) -> bool:
    """Whether Triton itself found that the call does not fit the model's config. It checks that before our stamp."""
    return code is StatusCode.INVALID_ARGUMENT and details.startswith("[request id: ")


def translate_error(code: StatusCode, details: str, *, native: bool) -> CallError:
    """`native` says that the model runs on one of Triton's C++ backends."""
    unavailable = code in (StatusCode.UNAVAILABLE, StatusCode.NOT_FOUND, StatusCode.CANCELLED)
    if code is StatusCode.DEADLINE_EXCEEDED or (unavailable and _QUEUE_TIMEOUT.match(details)):
        return errors.DeadlineExceededError("the model did not answer within the service's deadline")
    if unavailable and _QUEUE_FULL.match(details):
        return errors.QueueFullError("Triton's queue for this model is full; try again later")
    if code is StatusCode.RESOURCE_EXHAUSTED and _REPLY_TOO_LARGE.match(details):
        return errors.ReplyTooLargeError()
    if code is StatusCode.INTERNAL and _BACKEND_DIED.match(details):
        return errors.ProcessDiedError()
    if unavailable and details == STALE_STAMP_ERROR:
        return errors.StaleStampError()
    if unavailable:
        kind = errors.NotSentError if _NOT_SENT.match(details) else errors.NotReadyError
        return kind()
    if code is not StatusCode.INVALID_ARGUMENT and _SHARED_MEMORY_FULL in details:
        return errors.InternalError(
            "/dev/shm is full on Triton's host; give it more space, or send fewer rows at a time"
        )
    text = errors.shorten(details, _MAX_MESSAGE_CHARS)
    # The native backends report bad values as INTERNAL too. EAS answers 400 whenever its processor raises.
    if code is StatusCode.INVALID_ARGUMENT or (
        code is StatusCode.INTERNAL and native and not _HOST_FAULT.search(details)
    ):
        return errors.InvalidArgumentError(f"the model refused the request: {text}")
    return errors.InternalError(f"Triton failed the call ({code.name}): {text}")
