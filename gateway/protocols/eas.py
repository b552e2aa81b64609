"""PAI-EAS: predict, describe, and direct-connection discovery."""

import json
import re
from functools import lru_cache, partial
from urllib.parse import parse_qsl, urlsplit

from gateway.dispatch.catalog import Catalog
from gateway.dispatch.checks import InputTolerance
from gateway.dispatch.context import LARGE_BYTES, RequestContext
from gateway.dispatch.inference import Tensors
from gateway.dispatch.offload import offload
from gateway.dispatch.services import Service, ServiceRef
from gateway.protocols.call import DISCOVERY, Call, Decoded, Inference, ProtocolHandler, ReplyReader, Weights
from gateway.protocols.eas_auth import EasCredential
from gateway.protocols.eas_routes import PREDICT, EasRoutes, names_of, split_path
from gateway.protocols.exchange import BINARY, JSON, TEXT, Exchange, Reply, unpack
from tritongate_core import errors
from tritongate_core.compare import replies
from tritongate_core.errors import CallError, InvalidArgumentError, MethodNotAllowedError, quote
from tritongate_core.manifest import Policy, TensorSpec
from tritongate_core.wire import compression, parse_cost
from tritongate_core.wire.eas import EasRequest, tf_body
from tritongate_core.wire.eas.bodies import BODIES

_DISCOVERY_ROUTES = ("/api/v1/servicediscovery/upstreams/", "/exported/apis/eas.alibaba-inc.k8s.io/v1/upstreams/")
_QUEUE = re.compile(rb"(^|&)_(index|watch|attrs|length|window|priority)_=")
_COMPRESS_COST = 32  # Compressing a reply takes up to this many times as long as writing it.


class EasHandler(ProtocolHandler):
    name = "eas"
    tolerance = InputTolerance(tf_body.STAND_INS)

    def __init__(self, catalog: Catalog) -> None:
        super().__init__(catalog)
        self._routes = EasRoutes(catalog)

    def identify(self, call: Call) -> None:
        scope = call.exchange.scope
        if not (target := _target(scope["raw_path"])):
            matches = (split_path(scope["raw_path"], route) for route in _DISCOVERY_ROUTES)
            if not (found := next(filter(None, matches), None)):
                raise errors.NotServedError(f"there is no route {quote(scope['path'])}; predict at {PREDICT}<service>")
            call.names, call.action = names_of(found[0]), DISCOVERY
            return
        ref, call.names, suffix = target
        call.signature, predicts = EasCredential(scope, call.exchange.headers), scope["method"] == "POST"
        if suffix in ("/sink", "/sink/") or (scope["query_string"] and _QUEUE.search(scope["query_string"])):
            raise errors.UnimplementedError("EAS's queues are not served; call the service itself, and wait for it")
        if not predicts and scope["method"] != "GET":
            raise MethodNotAllowedError("use POST to predict, or GET to describe the service")
        call.ref, call.runs_model = ref, predicts
        call.action = "predict" if predicts else "describe" if suffix in ("", "/") else ""

    def members(self, _call: Call, ref: ServiceRef) -> Weights:
        return self._routes.find(ref.name)

    async def decode(self, call: Call, context: RequestContext) -> Decoded | Reply:
        exchange = call.exchange
        if call.action == DISCOVERY and call.names:
            self._routes.find(call.names[0])
            return discovery_reply(exchange)
        service, body = context.service, await call.body()
        policy, request = service.policy, None
        if body and call.runs_model:
            body_format = BODIES[policy.eas_body]
            codec = policy.decompressor or body_format.own_codec
            try:
                if codec:
                    body = await unpack(context, codec, body, exchange.body_limit)
                if 0 < len(body) < LARGE_BYTES:
                    request = _read(service, body)
                elif body:
                    values = parse_cost.of_protobuf(body_format.schema, body)
                    request = await offload(len(body), values, _read, service, body)
            except InvalidArgumentError as error:
                # A body does not state its format, so one of another format can cause any of these errors.
                packing = f", plain or packed with {codec}" if codec else ", not compressed"
                raise InvalidArgumentError(f"{error}. This service takes {body_format.title}{packing}") from None
        if request is None:  # An empty body, also once it is unpacked, asks for the description.
            query = dict(parse_qsl(exchange.scope["query_string"].decode("latin-1")))
            return _describe(service, query.get("signature_name", ""))
        inference = Inference(request.signature, request.inputs, request.output_filter)
        return Decoded([inference], partial(_encode, request), _COMPRESS_COST if policy.compressor else 1)

    def error_reply(self, _call: Call, error: CallError) -> Reply:
        # Never an empty body: one client parses every body as a response, and an empty one as a success.
        return Reply(error.status, TEXT, f"{error}\n".encode(errors="replace"))

    def reply_reader(self, _call: Call, policy: Policy, limit: int) -> ReplyReader:
        return partial(replies.read_eas, policy=policy, limit=limit)


@lru_cache(maxsize=64)
def _target(raw_path: bytes) -> tuple[ServiceRef, tuple[str, ...], str] | None:
    """The service that a path calls, its names in a cut-over file, and the rest of the path."""
    found = split_path(raw_path)
    return (ServiceRef(found[0]), names_of(found[0]), found[1]) if found else None


def discovery_reply(exchange: Exchange) -> Reply:
    """List this gateway, at the address that the client used, as the service's only instance."""
    if exchange.scope["method"] != "GET":
        raise MethodNotAllowedError("use GET for discovery")
    try:
        host = urlsplit("//" + exchange.headers.get(b"host", b"").decode())
        item = {"ip": host.hostname or exchange.scope["server"][0], "port": host.port or 80, "weight": 100}
    except ValueError:
        raise InvalidArgumentError("the Host header is not a host and port") from None
    return Reply(200, JSON, json.dumps({"endpoints": {"items": [item]}}).encode())


def _read(service: Service, body: bytes) -> EasRequest:
    body_format = BODIES[service.policy.eas_body]
    if body_format.by_position:
        signature = service.signature("")
        request = body_format.decode_request(body, list(signature.inputs), list(signature.outputs))
    else:
        request = body_format.decode_request(body, (), ())
        signature = service.signature(request.signature)
    if not request.inputs and signature.required_inputs:
        raise InvalidArgumentError(f"the body holds no inputs: expected {errors.quote_all(signature.inputs)}")
    return request


def _encode(request: EasRequest, service: Service, outputs: Tensors) -> Reply:
    body = BODIES[service.policy.eas_body].encode_response(outputs, request)
    if not service.policy.compressor:
        return Reply(200, BINARY, body)
    body, headers = compression.compress(service.policy.compressor, body)
    return Reply(200, BINARY, body, headers=headers)


def _describe(service: Service, name: str) -> Reply:
    def tensor(spec: TensorSpec) -> dict[str, object]:
        # Clients need a list; for unknown rank, [-1] makes them send the values flat rather than fail.
        shape = [-1] if spec.shape is None else spec.shape
        return {"name": spec.name, "shape": shape, "type": tf_body.type_label(spec.dtype)}

    signature = service.signature(name)
    description = {
        "signature_name": name or service.default_signature,
        "inputs": [tensor(spec) for spec in signature.inputs.values()],
        "outputs": [tensor(spec) for spec in signature.outputs.values()],
    }
    return Reply(200, JSON, json.dumps(description).encode())
