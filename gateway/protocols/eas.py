"""PAI-EAS: predict, describe, and direct-connection discovery."""

import json
from urllib.parse import parse_qsl, urlsplit

from gateway.dispatch.checks import InputTolerance
from gateway.dispatch.dispatcher import Dispatcher
from gateway.dispatch.services import Service
from gateway.protocols.eas_auth import HASH_COST, EasCredential
from gateway.protocols.eas_routes import PREDICT, EasRoutes, called_service, split_path
from gateway.protocols.exchange import BINARY, JSON, TEXT, Exchange, ProtocolHandler, Reply, offload_if_large
from tritongate_core import errors
from tritongate_core.errors import CallError, InvalidArgumentError, MethodNotAllowedError, quote
from tritongate_core.manifest import TensorSpec
from tritongate_core.tensor import size_of
from tritongate_core.wire import compression
from tritongate_core.wire.eas import EasRequest, tf_body
from tritongate_core.wire.eas.bodies import BODIES

_DISCOVERY = ("/api/v1/servicediscovery/upstreams/", "/exported/apis/eas.alibaba-inc.k8s.io/v1/upstreams/")
_TOLERANCE = InputTolerance(tf_body.STAND_INS)
_COMPRESS_COST = 32  # Compressing a reply takes up to this many times as long as writing it.


class EasHandler(ProtocolHandler):
    name = "eas"

    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__(dispatcher)
        self._routes = EasRoutes(dispatcher)

    def error_reply(self, _exchange: Exchange, error: CallError) -> Reply:
        # Never an empty body: one client parses every body as a response, and an empty one as a success.
        return Reply(error.status, TEXT, f"{error}\n".encode(errors="replace"))

    async def handle(self, exchange: Exchange) -> Reply:
        scope = exchange.scope
        ref = called_service(scope["raw_path"])
        if ref is None:
            return self._discover(exchange)
        if scope["method"] not in ("POST", "GET"):
            raise MethodNotAllowedError("use POST to predict, or GET to describe the service")
        credential = EasCredential(scope, exchange.headers)
        service = self._routes.admit(exchange.context, ref, credential.proves)
        body = await exchange.body() if scope["method"] == "POST" else b""
        policy, body_format = service.policy, BODIES[service.policy.eas_body]
        codec = policy.decompressor or body_format.own_codec
        cost = compression.max_ratio(codec) if codec else HASH_COST if credential.signed else 1
        request = await offload_if_large(len(body) * cost, _decode, service, credential, body, exchange.body_limit)
        if request is None:
            query = dict(parse_qsl(scope["query_string"].decode("latin-1")))
            return _describe(service, query.get("signature_name", ""))
        del body
        signature, inputs, output_filter, _ = request
        outputs = await self._dispatcher.predict(exchange.context, signature, inputs, output_filter, _TOLERANCE)
        reply = await offload_if_large(size_of(outputs), body_format.encode_response, outputs, request)
        if policy.compressor:
            cost = len(reply) * _COMPRESS_COST
            reply, headers = await offload_if_large(cost, compression.compress, policy.compressor, reply)
            exchange.reply_headers += headers
        return Reply(200, BINARY, reply)

    def _discover(self, exchange: Exchange) -> Reply:
        if (name := discovered_name(exchange)) is None:
            path = quote(exchange.scope["path"])
            raise errors.NotServedError(f"there is no route {path}; predict at {PREDICT}<service>")
        self._routes.find(name)
        return discovery_reply(exchange)


def discovered_name(exchange: Exchange) -> str | None:
    """The service whose instances are asked for, if this is a discovery route."""
    return next((found[0] for route in _DISCOVERY if (found := split_path(exchange.scope, route))), None)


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


def _decode(service: Service, credential: EasCredential, body: bytes, limit: int) -> EasRequest | None:
    """Returns None for an empty body, which asks for the service's description."""
    body_format = BODIES[service.policy.eas_body]
    codec = service.policy.decompressor or body_format.own_codec
    if credential.signed:
        credential.check_body(body)
    try:
        if codec and body:
            body = compression.decompress(codec, body, limit)
        if not body:
            return None
        if body_format.by_position:
            signature = service.signature("")
            request = body_format.decode_request(body, list(signature.inputs), list(signature.outputs))
        else:
            request = body_format.decode_request(body, (), ())
            signature = service.signature(request.signature)
        if not request.inputs and not all(spec.optional for spec in signature.inputs.values()):
            raise InvalidArgumentError(f"the body holds no inputs: expected {errors.quote_all(signature.inputs)}")
    except InvalidArgumentError as error:
        # A body does not state its format, so one of another format can cause any of these errors.
        packing = f", plain or packed with {codec}" if codec else ", not compressed"
        raise InvalidArgumentError(f"{error}. This service takes {body_format.title}{packing}") from None
    return request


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
