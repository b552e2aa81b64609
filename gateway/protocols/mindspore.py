"""MindSpore Serving: `MSService.Predict` over gRPC, and `POST /model/NAME[/version/N]:METHOD`."""

import re
from collections.abc import Callable, Sequence
from functools import partial

from gateway.dispatch.context import RequestContext
from gateway.dispatch.offload import offload
from gateway.dispatch.services import Service, ServiceRef
from gateway.protocols import grpc_framing
from gateway.protocols.call import Call, Decoded, Inference, ProtocolHandler, ReplyReader
from gateway.protocols.exchange import JSON, JSON_EXPANSION, Reply
from tritongate_core import errors
from tritongate_core.compare import replies
from tritongate_core.contract import rows
from tritongate_core.contract.rows import Failure
from tritongate_core.errors import CallError, InvalidArgumentError, NotServedError, quote, quote_all
from tritongate_core.manifest import Policy, own_methods
from tritongate_core.wire import parse_cost
from tritongate_core.wire.generated import mindspore_pb2
from tritongate_core.wire.mindspore import grpc_codec, rest_codec
from tritongate_core.wire.mindspore.grpc_codec import ServableSpec
from tritongate_core.wire.mindspore.instances import Instance

ROUTE = "/model/"

# MindSpore Serving's code for each of our statuses. Any other is a general failure.
_CODES = {**dict.fromkeys((400, 404, 405, 413), rows.INVALID_INPUT), 503: rows.NO_WORKER}
INSTANCE_FAILED = 422  # The status in metrics and logs of a request in which some instances failed.
_VERSION = re.compile(r"version.([^/]*)|version$")
_NUMBER = re.compile(r"\+?([0-9]{1,20})")
_READ_COST, _WRITE_COST = 64, 4  # For instances of small values, over gRPC: see `Decoded.cost`.

Answers = Sequence[Instance | Failure]


class _NoMethodError(NotServedError):
    """The servable is there, and its method is not."""


class MindSporeGrpcHandler(ProtocolHandler):
    name = "mindspore_grpc"
    paths_named_in_body = (grpc_codec.PREDICT,)

    async def identify_by_body(self, call: Call) -> None:
        message = await grpc_framing.receive(call.exchange)
        values = parse_cost.of_protobuf(mindspore_pb2.PredictRequest, message)
        _set_target(call, await offload(len(message), values, grpc_codec.read_spec, message))
        call.parsed = message, values

    async def decode(self, call: Call, context: RequestContext) -> Decoded:
        (message, values), spec = call.take_parsed(), call.echoed
        cost, names = len(message) * _READ_COST, _input_names(context.service, spec)
        instances = await offload(cost, values, grpc_codec.decode_request, message, spec, names)
        encode = partial(_encode, partial(grpc_codec.encode_reply, spec), grpc_framing.reply)
        return Decoded([Inference(spec.method, {}, instances=instances)], encode, _WRITE_COST)

    def error_reply(self, call: Call, error: CallError) -> Reply:
        """MindSpore Serving reports errors in the message, under the status OK, once it has parsed the request."""
        if call.echoed is None or error.status == 401:
            return grpc_framing.error_reply(error)
        return grpc_framing.reply(grpc_codec.encode_reply(call.echoed, [_failure(call, error)]))

    def empty_request(self, call: Call) -> bytes:
        """It names no real method, since MindSpore Serving never answers a call to one that has no instances."""
        return grpc_framing.reply(grpc_codec.encode_request(call.echoed._replace(method="tritongate-probe"), [])).body

    def reply_reader(self, _call: Call, _policy: Policy, limit: int) -> ReplyReader:
        return partial(replies.read_mindspore_grpc, limit=limit)


class MindSporeRestHandler(ProtocolHandler):
    name = "mindspore_rest"

    def identify(self, call: Call) -> None:
        if call.exchange.scope["method"] != "POST":
            raise errors.MethodNotAllowedError("http message only support POST")
        _set_target(call, _parse_path(call.exchange.target))

    async def decode(self, call: Call, context: RequestContext) -> Decoded:
        spec = call.echoed
        names, body = _input_names(context.service, spec), await call.body()
        context.reserve(cost := len(body) * JSON_EXPANSION)
        cost += (values := parse_cost.of_json(body)) * parse_cost.OWN_VALUE_BYTES
        instances = await offload(cost, values, rest_codec.decode_request, body, spec, names)
        encode = partial(_encode, rest_codec.encode_reply, partial(Reply, 200, JSON))
        return Decoded([Inference(spec.method, {}, instances=instances)], encode, values_per_byte=1 / JSON_EXPANSION)

    def error_reply(self, call: Call, error: CallError) -> Reply:
        """MindSpore Serving answers 200 to everything. It has no tokens, so the 401 is our addition."""
        return Reply(401 if error.status == 401 else 200, JSON, rest_codec.encode_reply([_failure(call, error)]))

    def reply_reader(self, _call: Call, _policy: Policy, limit: int) -> ReplyReader:
        return partial(replies.read_mindspore_rest, limit=limit)


def _set_target(call: Call, spec: ServableSpec) -> None:
    call.echoed = spec
    call.set_target(ServiceRef(spec.name, spec.version or None), f":{spec.method}", runs_model=True)


def _input_names(service: Service, spec: ServableSpec) -> Sequence[str]:
    signature = service.methods.get(spec.method)
    if signature is None:
        methods = own_methods(service.methods)
        hint = f"use one of {quote_all(methods)}" if methods else "it takes EAS and TensorFlow Serving calls"
        raise _NoMethodError(f"{_describe(spec)}, method is not available; {hint}")
    return signature.model.manifest.methods[spec.method].inputs


def _encode(write: Callable[[Answers], bytes], wrap: Callable[[bytes], Reply], _: Service, answers: Answers) -> Reply:
    reply = wrap(write(answers))
    for answer in answers:
        if isinstance(answer, Failure):
            reply.outcome, reply.error = INSTANCE_FAILED, answer.text
    return reply


def _failure(call: Call, error: CallError) -> Failure:
    is_missing = call.echoed and type(error) is NotServedError
    text = f"{_describe(call.echoed)}, servable is not available" if is_missing else str(error)
    return Failure(_CODES.get(error.status, rows.FAILED), text)


def _describe(spec: ServableSpec) -> str:
    """MindSpore Serving's own wording, including its odd spacing."""
    version = f" version({spec.version}) " if spec.version else ""
    return f"Request servable({spec.name[:200]}) method({spec.method[:200]}) {version}"


def _parse_path(path: str) -> ServableSpec:
    """Like MindSpore Serving, search the path without decoding it, and treat a query as part of the method."""
    target, _, method = path.partition(":")
    before, _, rest = target.partition(ROUTE)
    name, _, after = rest.partition("/")
    if not name or not method:
        raise InvalidArgumentError(f"expected the path /model/NAME[/version/N]:METHOD, got {quote(path)}")
    version = 0
    if given := _VERSION.search(f"{before}/{after}") if before or after else None:
        if not (number := _NUMBER.match(given[1] or "")):
            raise InvalidArgumentError(
                f"expected the path's version to be a number from 0 up, got {quote(given[1] or '')}"
            )
        version = int(number[1])
    return ServableSpec(name, method, version)
