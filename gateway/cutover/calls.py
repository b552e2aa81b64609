"""Tells which service a request calls, without running it, and how to read a reply to it."""

import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass

from gateway.dispatch.admission import TokenProof
from gateway.protocols import grpc_framing, mindspore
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
    names: tuple[str, ...] | None
    """The names under which the cut-over file may list its service, the most exact first. None if it may be any."""
    proof: TokenProof
    is_served: bool = True
    """Whether we know its route, and could read its service's name."""
    read_reply: ReplyReader | None = None
    """None unless it runs a model."""
    is_on_eas: bool = False


def names_service_in_body(exchange: Exchange, handler: ProtocolHandler) -> bool:
    if isinstance(handler, TfServingGrpcHandler):
        return handler.serves(exchange.scope["path"])
    return isinstance(handler, mindspore.MindSporeGrpcHandler)


async def from_body(exchange: Exchange, handler: ProtocolHandler, body: bytes) -> Call:
    with contextlib.suppress(CallError):
        message = await grpc_framing.unframe(exchange, body)
        if isinstance(handler, mindspore.MindSporeGrpcHandler):
            request = await offload_if_large(len(message), MindSporeRequest, message)
            return Call((request.spec.name,), exchange.has_token, read_reply=_reader(replies.read_mindspore_grpc))
        method = exchange.scope["path"].rpartition("/")[2]
        name = await offload_if_large(len(message), _model_name, method, message)
        reader = _reader(replies.read_tf_serving_grpc, method) if method in _GRPC_INFERENCES else None
        return Call((name,), exchange.has_token, read_reply=reader)
    return Call(None, exchange.has_token, is_served=False)


def from_path(exchange: Exchange, handler: ProtocolHandler) -> Call:
    scope, eas_proof = exchange.scope, EasCredential(exchange.scope, exchange.headers).proves
    is_post, on_eas = scope["method"] == "POST", split_path(scope)
    # On EAS, `<group>.<service>` calls the service.
    eas_names = tuple(dict.fromkeys((on_eas[0], on_eas[0].rpartition(".")[2]))) if on_eas else ()
    with contextlib.suppress(CallError):
        if isinstance(handler, TfServingRestHandler):
            spec, action = handler.parse_route(exchange)
            reader = _reader(replies.read_tf_serving_rest, action[1:]) if is_post else None
            if on_eas:
                return Call((f"{on_eas[0]}/{spec.name}", *eas_names), eas_proof, read_reply=reader, is_on_eas=True)
            return Call((spec.name,), exchange.has_token, read_reply=reader)
        if on_eas and (is_post or (scope["method"] == "GET" and on_eas[1] in ("", "/"))):
            return Call(eas_names, eas_proof, read_reply=replies.read_eas if is_post else None, is_on_eas=True)
        if isinstance(handler, mindspore.MindSporeRestHandler) and is_post:
            name = mindspore.parse_path(exchange.target).name
            return Call((name,), exchange.has_token, read_reply=_reader(replies.read_mindspore_rest))
    # The old server may know spellings that we do not, so any word of the path may be the service.
    return Call(eas_names or tuple(filter(None, re.split("[/:]", scope["path"]))), eas_proof, is_served=False)


def _model_name(method: str, message: bytes) -> str:
    if method == "MultiInference":
        return next((task.model_spec.name for task in parse(pb.MultiInferenceRequest, message).tasks), "")
    return parse(pb.StatusRequest, message).model_spec.name  # Every other request has its model_spec in this field.


def _reader(read: Callable[..., Answer], *call: str) -> ReplyReader:
    """Only EAS's replies depend on the service's policy."""
    return lambda reply, _policy, limit: read(reply, *call, limit)
