"""Reads an HTTP or gRPC reply, as it was on the wire, as an Answer.

No reader raises. A reply that cannot be read, or that is or unpacks to more than `limit` bytes, counts as no answer.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, ParamSpec, TypeVar
from urllib.parse import unquote

from grpc import StatusCode

from tritongate_core.compare.answers import Answer, CallFailure, FailureKind, Notation, instance_outputs
from tritongate_core.contract.rows import Failure
from tritongate_core.errors import AbandonedError, CallError, quote, shorten
from tritongate_core.manifest import DECOMPRESSORS, Policy
from tritongate_core.tensor import Arrays, Tensor, to_array
from tritongate_core.wire import causes, compression, grpc_frames
from tritongate_core.wire.eas import name_at
from tritongate_core.wire.eas.bodies import BODIES
from tritongate_core.wire.generated import eas_pb2
from tritongate_core.wire.mindspore import grpc_codec as mindspore_grpc
from tritongate_core.wire.mindspore import rest_codec as mindspore_rest
from tritongate_core.wire.mindspore.instance_values import from_value
from tritongate_core.wire.tf_serving import grpc_codec, rest_codec

SIDE_HEADER = "tritongate-side"
"""During a cut-over, the gateway says in this header who answered: "old" or "new"."""

_P = ParamSpec("_P")
_T = TypeVar("_T")
_GRPC_CODES = {str(code.value[0]): code.name for code in StatusCode}
_CODECS = {**grpc_frames.CODECS, **{codec: codec for codec in DECOMPRESSORS}}  # EAS announces these by their names.
_CALLER_LEFT = AbandonedError.status


class RawReply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    """By lower-case name, with gRPC's trailers among them."""
    body: bytes
    """As on the wire: perhaps compressed, and with gRPC's prefix."""


class _FailedError(Exception):
    """The reply's status is an error."""

    def __init__(self, cause: int, text: str) -> None:
        super().__init__(text)
        self.kind = FailureKind.NO_ANSWER if cause == _CALLER_LEFT else FailureKind.of(causes.Category.of(cause))


def _never_raising(read: Callable[_P, Answer]) -> Callable[_P, Answer]:
    @functools.wraps(read)
    def guarded(*args: _P.args, **kwargs: _P.kwargs) -> Answer:
        try:
            answer = read(*args, **kwargs)
            if not any(answer.parts):
                raise ValueError("it holds no output")
            return answer
        except _FailedError as error:
            return Answer([CallFailure(error.kind, str(error))])
        except Exception as error:  # Each library has errors of its own for damaged data.
            return Answer([CallFailure(FailureKind.NO_ANSWER, f"the reply cannot be read: {causes.reason(error)}")])

    return guarded


def status_of(reply: RawReply) -> int:
    """The HTTP status or, for a gRPC error, the one that stands for its cause. The body is not looked at."""
    code = _GRPC_CODES.get(reply.headers.get("grpc-status", "0"), "UNKNOWN")
    if code == "OK":
        return reply.status
    cause = _CALLER_LEFT if code == "CANCELLED" else causes.of_grpc(code, _grpc_text(reply))
    return causes.stated(reply.headers) or cause


def _grpc_text(reply: RawReply) -> str:
    return shorten(unquote(reply.headers.get("grpc-message", "")), causes.MAX_ERROR_LENGTH)


@_never_raising
def read_eas(reply: RawReply, policy: Policy, limit: int) -> Answer:
    body, body_format = _http_body(reply, limit), BODIES[policy.eas_body]
    if codec := policy.compressor or body_format.own_codec:
        body = compression.decompress(codec, body, limit)  # No header need announce it. A plain body passes.
    outputs = _arrays(body_format.decode_response(body, ()))
    order = _torch_order(body) if policy.eas_body == "torch" else list(outputs) if body_format.by_position else []
    named = any(name != name_at(position) for position, name in enumerate(order))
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
def read_tf_serving_grpc(reply: RawReply, call: str, limit: int) -> Answer:
    """`call` is "Predict", "Classify", "Regress" or "MultiInference", which has a part for each task."""
    message = _grpc_message(reply, limit)
    if call == "Predict":
        return Answer([_arrays(grpc_codec.decode_response(message, limit)[1])])
    if call == "MultiInference":
        return Answer(grpc_codec.decode_multi_inference(message))
    return Answer([{"Classify": grpc_codec.decode_classify, "Regress": grpc_codec.decode_regress}[call](message)])


@_never_raising
def read_tf_serving_rest(reply: RawReply, call: str, limit: int) -> Answer:
    """`call` is "predict", "classify" or "regress"."""
    return Answer([rest_codec.decode_reply(_http_body(reply, limit), call)], notation=Notation.TF_SERVING_JSON)


@_never_raising
def read_mindspore_grpc(reply: RawReply, limit: int) -> Answer:
    answers = mindspore_grpc.decode_reply(_grpc_message(reply, limit))
    return Answer(
        [
            _instance_failure(reply, answer)
            if isinstance(answer, Failure)
            else instance_outputs({name: from_value(value) for name, value in answer.items()})
            for answer in _listed(answers)
        ]
    )


@_never_raising
def read_mindspore_rest(reply: RawReply, limit: int) -> Answer:
    answers = _listed(mindspore_rest.decode_reply(_http_body(reply, limit)))
    parts = [_instance_failure(reply, answer) if isinstance(answer, Failure) else answer for answer in answers]
    return Answer(parts, notation=Notation.MINDSPORE_JSON)


def _listed(answers: Sequence[_T | Failure] | Failure) -> Sequence[_T | Failure]:
    return [answers] if isinstance(answers, Failure) else answers


def _instance_failure(reply: RawReply, failure: Failure) -> CallFailure:
    cause = causes.stated(reply.headers) or causes.of_mindspore(failure)
    return CallFailure(FailureKind.of(causes.Category.of(cause) if cause else None), failure.text)


def _arrays(tensors: Mapping[str, Tensor]) -> Arrays:
    return {name: to_array(tensor) for name, tensor in tensors.items()}


def _http_body(reply: RawReply, limit: int) -> bytes:
    encoding = reply.headers.get("content-encoding", "")
    if reply.status == 200:
        return _unpacked(reply.body, encoding, limit)
    text = ""
    with contextlib.suppress(CallError, ValueError):  # The status says enough, even if the body cannot be read.
        text = causes.error_text(_unpacked(reply.body, encoding, limit))
    cause = causes.stated(reply.headers) or causes.of_http(reply.status, text)
    raise _FailedError(cause, text or f"HTTP status {reply.status}")


def _grpc_message(reply: RawReply, limit: int) -> bytes:
    headers, body = reply.headers, reply.body
    code = _GRPC_CODES.get(headers.get("grpc-status", ""))
    if code is None:  # From a proxy, or cut short.
        raise ValueError(f"it has the HTTP status {reply.status}, and no gRPC status")
    if code != "OK":
        raise _FailedError(status_of(reply), _grpc_text(reply) or code)
    if not grpc_frames.holds_one_message(body):
        raise ValueError("it is not exactly one gRPC message")
    encoding = headers.get("grpc-encoding", "unnamed") if body[0] else ""
    return _unpacked(body[grpc_frames.PREFIX_BYTES :], encoding, limit)


def _unpacked(body: bytes, encoding: str, limit: int) -> bytes:
    if len(body) > limit:
        raise ValueError(f"it has {len(body)} bytes, past the limit of {limit}")
    encoding = encoding.strip().lower()
    if encoding in ("", "identity"):
        return body
    if encoding not in _CODECS:
        raise ValueError(f"its compression {quote(encoding)} is unknown")
    return compression.decompress(_CODECS[encoding], body, limit)
