"""Tells which service a request calls, without running it, and how to read a reply to it."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from gateway.dispatch.admission import TokenProof
from gateway.protocols import eas, eas_tf_serving, grpc_framing, mindspore
from gateway.protocols.eas_auth import EasCredential
from gateway.protocols.eas_routes import split_path
from gateway.protocols.exchange import Exchange, ProtocolHandler, offload_if_large
from gateway.protocols.tf_serving_grpc import TfServingGrpcHandler
from gateway.protocols.tf_serving_rest import TfServingRestHandler
from tritongate_core.compare import replies
from tritongate_core.compare.answers import Answer
from tritongate_core.compare.replies import RawReply
from tritongate_core.errors import CallError
from tritongate_core.manifest import Policy
from tritongate_core.wire.generated import tf_serving_pb2 as pb
from tritongate_core.wire.mindspore.grpc_codec import MindSporeRequest
from tritongate_core.wire.tf_serving.grpc_codec import parse

ReplyReader = Callable[[RawReply, Policy, int], Answer]
"""Takes the service's policy, and the most bytes that the reply may unpack to."""

_GRPC_INFERENCES = ("Predict", "Classify", "Regress", "MultiInference")


@dataclass(frozen=True)
class Call:
    names: tuple[str, ...] = ()
    """The names under which the cut-over file may list its service, the most exact first."""
    proof: TokenProof | None = None
    """None if we do not serve this route."""
    read_reply: ReplyReader | None = None
    """None unless it runs a model."""


def names_service_in_body(exchange: Exchange, handler: ProtocolHandler) -> bool:
    if isinstance(handler, TfServingGrpcHandler):
        return handler.serves(exchange.scope["path"])
    return isinstance(handler, mindspore.MindSporeGrpcHandler)


def is_on_eas(handler: ProtocolHandler) -> bool:
    return isinstance(handler, eas.EasHandler | eas_tf_serving.HostedTfServingHandler)


async def from_body(exchange: Exchange, handler: ProtocolHandler, body: bytes) -> Call:
    with contextlib.suppress(CallError):
        message = await grpc_framing.unframe(exchange, body)
        if isinstance(handler, mindspore.MindSporeGrpcHandler):
            request = await offload_if_large(len(message), MindSporeRequest, message)
            return Call((request.spec.name,), exchange.has_token, partial(_untyped, replies.read_mindspore_grpc))
        method = exchange.scope["path"].rpartition("/")[2]
        name = await offload_if_large(len(message), _model_name, method, message)
        reader = partial(_of_call, replies.read_tf_serving_grpc, method) if method in _GRPC_INFERENCES else None
        return Call((name,), exchange.has_token, reader)
    return Call()


def from_path(exchange: Exchange, handler: ProtocolHandler) -> Call:
    on_eas = split_path(exchange.scope)
    # On EAS, `<group>.<service>` calls the service.
    eas_names = tuple(dict.fromkeys((on_eas[0], on_eas[0].rpartition(".")[2]))) if on_eas else ()
    method = exchange.scope["method"]
    if isinstance(handler, eas.EasHandler) and on_eas:
        if method == "POST" or (method == "GET" and on_eas[1] in ("", "/")):
            proof = EasCredential(exchange.scope, exchange.headers).proves
            return Call(eas_names, proof, replies.read_eas if method == "POST" else None)
    elif isinstance(handler, TfServingRestHandler):
        with contextlib.suppress(CallError):
            spec, action = handler.parse_route(exchange)
            reader = partial(_of_call, replies.read_tf_serving_rest, action[1:]) if method == "POST" else None
            if is_on_eas(handler):
                names = (f"{eas_names[0]}/{spec.name}", *eas_names)
                return Call(names, EasCredential(exchange.scope, exchange.headers).proves, reader)
            return Call((spec.name,), exchange.has_token, reader)
    elif isinstance(handler, mindspore.MindSporeRestHandler) and method == "POST":
        with contextlib.suppress(CallError):
            name = mindspore.parse_path(exchange.target).name
            return Call((name,), exchange.has_token, partial(_untyped, replies.read_mindspore_rest))
    return Call(eas_names)


def _model_name(method: str, message: bytes) -> str:
    if method == "MultiInference":
        return next((task.model_spec.name for task in parse(pb.MultiInferenceRequest, message).tasks), "")
    return parse(pb.StatusRequest, message).model_spec.name  # Every other request has its model_spec in this field.


def _untyped(read: Callable[[RawReply, int], Answer], reply: RawReply, _policy: Policy, limit: int) -> Answer:
    return read(reply, limit)


def _of_call(
    read: Callable[[RawReply, str, int], Answer], call: str, reply: RawReply, _policy: Policy, limit: int
) -> Answer:
    return read(reply, call, limit)
