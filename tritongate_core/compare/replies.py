"""One reader for each protocol, from a reply as it was on the wire to an Answer.

The client, and so `tritongate compare`, and the gateway's cut-over all read replies here. No reader raises. A reply
that cannot be read, or that is or unpacks to more than `limit` bytes, counts as no answer.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, ParamSpec
from urllib.parse import unquote

import numpy as np

from tritongate_core.compare.answers import Answer, CallFailure, FailureKind, Notation, Outputs
from tritongate_core.contract.rows import Failure
from tritongate_core.errors import AbandonedError, CallError, InternalError, shorten
from tritongate_core.manifest import DECOMPRESSORS, Policy
from tritongate_core.tensor import Arrays, Tensor, to_array
from tritongate_core.wire import causes, compression, grpc_frames
from tritongate_core.wire.causes import Category
from tritongate_core.wire.eas import name_at
from tritongate_core.wire.eas.bodies import BODIES
from tritongate_core.wire.generated import eas_pb2
from tritongate_core.wire.mindspore import grpc_codec as mindspore_grpc
from tritongate_core.wire.mindspore import rest_codec as mindspore_rest
from tritongate_core.wire.mindspore.instance_values import from_value
from tritongate_core.wire.mindspore.instances import Value
from tritongate_core.wire.tf_serving import grpc_codec, rest_codec

SIDE_HEADER = "tritongate-side"
"""During a cut-over, the gateway says in this header who answered: "old" or "new"."""

_P = ParamSpec("_P")
_MAX_BYTES = 2**31 - 1  # Protobuf's limit, which holds where the caller gives none.
_CODECS = {**grpc_frames.CODECS, **{codec: codec for codec in DECOMPRESSORS}}  # EAS announces these by their names.
_GRPC_NAMES = """OK CANCELLED UNKNOWN INVALID_ARGUMENT DEADLINE_EXCEEDED NOT_FOUND ALREADY_EXISTS PERMISSION_DENIED
    RESOURCE_EXHAUSTED FAILED_PRECONDITION ABORTED OUT_OF_RANGE UNIMPLEMENTED INTERNAL UNAVAILABLE DATA_LOSS
    UNAUTHENTICATED""".split()  # The gRPC library has them too, but is slow to import for a client of HTTP.
_GRPC_CODES = {str(number): name for number, name in enumerate(_GRPC_NAMES)}
_KINDS = {
    Category.BAD_REQUEST: FailureKind.REFUSED,
    Category.NOT_FOUND: FailureKind.NOT_FOUND,
    Category.SERVER_ERROR: FailureKind.FAILED,
}


class RawReply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    """By lower-case name, with gRPC's trailers among them."""
    body: bytes
    """As on the wire: perhaps compressed, and with gRPC's prefix."""


class _FailedError(Exception):
    """The reply's status is an error. The one argument is its CallFailure."""


def failure_of(error: Exception) -> CallFailure:
    """What an error of `http_body`, `grpc_message` or a codec stands for."""
    if isinstance(error, _FailedError):
        failure: CallFailure = error.args[0]
        return failure
    return CallFailure(FailureKind.NO_ANSWER, f"the reply cannot be read: {causes.reason(error)}", InternalError.status)


def _never_raising(read: Callable[_P, Answer]) -> Callable[_P, Answer]:
    @functools.wraps(read)
    def guarded(*args: _P.args, **kwargs: _P.kwargs) -> Answer:
        try:
            answer = read(*args, **kwargs)
            if not any(answer.parts):
                raise ValueError("it holds no output")
            return answer
        except Exception as error:  # Each library has errors of its own for damaged data.
            return Answer([failure_of(error)])

    return guarded


@_never_raising
def read_eas(reply: RawReply, policy: Policy, limit: int | None, output_filter: Sequence[str] = ()) -> Answer:
    """The request's `output_filter` tells which positions the outputs in a Torch body have."""
    body, body_format = http_body(reply, limit), BODIES[policy.eas_body]
    if codec := policy.compressor or body_format.own_codec:
        body = compression.decompress(codec, body, limit or _MAX_BYTES)  # No header need say so. A plain body passes.
    outputs = _arrays(body_format.decode_response(body, output_filter))
    order = _torch_order(body) if policy.eas_body == "torch" else list(outputs) if body_format.by_position else []
    named = not output_filter and any(name != name_at(position) for position, name in enumerate(order))
    return Answer([outputs], order=tuple(order) if named else ())


def _torch_order(body: bytes) -> list[str]:
    """Our reply may hold each output twice, by position and by name, and another server's only once."""
    message = eas_pb2.TorchResponse.FromString(body)
    names: dict[bytes, list[str]] = {}
    for name, array in sorted(message.map_outputs.items()):
        names.setdefault(array.SerializeToString(), []).append(name)
    matches = [names.get(array.SerializeToString()) for array in message.outputs] if names else []
    return [found.pop(0) if found else name_at(position) for position, found in enumerate(matches)]


@_never_raising
def read_tf_serving_grpc(reply: RawReply, call: str, limit: int | None) -> Answer:
    """`call` is "Predict", "Classify", "Regress" or "MultiInference", which has a part for each task."""
    message = grpc_message(reply, limit)
    if call == "Predict":
        return Answer([_arrays(grpc_codec.decode_response(message, limit)[1])])
    if call == "MultiInference":
        return Answer(grpc_codec.decode_multi_inference(message))
    return Answer([{"Classify": grpc_codec.decode_classify, "Regress": grpc_codec.decode_regress}[call](message)])


@_never_raising
def read_tf_serving_rest(reply: RawReply, call: str, limit: int | None) -> Answer:
    """`call` is "predict", "classify" or "regress"."""
    return Answer([rest_codec.decode_reply(http_body(reply, limit), call)], notation=Notation.TF_SERVING_JSON)


@_never_raising
def read_mindspore_grpc(reply: RawReply, limit: int | None) -> Answer:
    return _instances(reply, mindspore_grpc.decode_reply(grpc_message(reply, limit)), Notation.TYPED)


@_never_raising
def read_mindspore_rest(reply: RawReply, limit: int | None) -> Answer:
    return _instances(reply, mindspore_rest.decode_reply(http_body(reply, limit)), Notation.MINDSPORE_JSON)


def _instances(reply: RawReply, answers: Sequence[Mapping[str, Any] | Failure] | Failure, notation: Notation) -> Answer:
    parts: list[Outputs | CallFailure] = []
    for answer in [answers] if isinstance(answers, Failure) else answers:
        if isinstance(answer, Failure):
            cause = causes.stated(reply.headers) or causes.of_mindspore(answer)
            parts.append(_failure(cause, answer.text, None if answer.code == causes.NO_CODE else answer.code))
        else:
            values = {name: from_value(one) if isinstance(one, Value) else one for name, one in answer.items()}
            parts.append({name: _as_array(value) for name, value in values.items()})
    return Answer(parts, notation=notation, by_instance=True)


def _as_array(value: Any) -> Any:
    return np.array(value, object) if isinstance(value, str | bytes) else value


def _arrays(tensors: Mapping[str, Tensor]) -> Arrays:
    return {name: to_array(tensor) for name, tensor in tensors.items()}


def _failure(cause: int | None, text: str, status: int | str | None) -> CallFailure:
    kind = _KINDS.get(Category.of(cause), FailureKind.NO_ANSWER) if cause else FailureKind.UNSPECIFIED
    return CallFailure(FailureKind.NO_ANSWER if cause == AbandonedError.status else kind, text, cause, status)


def http_body(reply: RawReply, limit: int | None = None) -> bytes:
    """Raises if the reply is an error, or cannot be unpacked."""
    encoding = reply.headers.get("content-encoding", "")
    if reply.status == 200:
        return _unpacked(reply.body, encoding, limit)
    text = ""
    with contextlib.suppress(CallError, ValueError):  # The status says enough, even if the body cannot be read.
        text = causes.error_text(_unpacked(reply.body, encoding, limit))
    cause = causes.stated(reply.headers) or causes.of_http(reply.status, text)
    raise _FailedError(_failure(cause, text or f"HTTP status {reply.status}", reply.status))


def grpc_message(reply: RawReply, limit: int | None = None) -> bytes:
    """Raises if the reply is an error, or cannot be unpacked."""
    headers, body = reply.headers, reply.body
    code = _GRPC_CODES.get(headers.get("grpc-status", ""))
    if code is None:  # From a proxy, or cut short.
        raise ValueError(f"it has the HTTP status {reply.status}, and no gRPC status")
    if code != "OK":
        raise _FailedError(_failure(status_of(reply), _grpc_text(reply) or code, code))
    if not grpc_frames.holds_one_message(body):
        raise ValueError("it is not exactly one gRPC message")
    return _unpacked(body[grpc_frames.PREFIX_BYTES :], headers.get("grpc-encoding", "") if body[0] else "", limit)


def status_of(reply: RawReply) -> int:
    """The HTTP status or, for a gRPC error, the one that stands for its cause. The body is not looked at."""
    code = _GRPC_CODES.get(reply.headers.get("grpc-status", "0"), "UNKNOWN")
    if code == "OK":
        return reply.status
    cause = AbandonedError.status if code == "CANCELLED" else causes.of_grpc(code, _grpc_text(reply))
    return causes.stated(reply.headers) or cause


def _grpc_text(reply: RawReply) -> str:
    return shorten(unquote(reply.headers.get("grpc-message", "")), causes.MAX_ERROR_LENGTH)


def _unpacked(body: bytes, encoding: str, limit: int | None) -> bytes:
    """A body in an unknown encoding is left as it is, and its codec then refuses it."""
    if limit and len(body) > limit:
        raise ValueError(f"it has {len(body)} bytes, past the limit of {limit}")
    codec = _CODECS.get(encoding.strip().lower())
    return compression.decompress(codec, body, limit or _MAX_BYTES) if codec else body
