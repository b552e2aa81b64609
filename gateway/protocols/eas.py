"""PAI-EAS: predict, describe, and direct-connection discovery."""

import json
from urllib.parse import parse_qsl, urlsplit

from gateway.dispatch.checks import InputTolerance
from gateway.dispatch.context import LARGE_BYTES
from gateway.dispatch.services import Service, ServiceRef
from gateway.protocols.eas_auth import EasCredential
from gateway.protocols.exchange import BINARY, JSON, TEXT, Exchange, ProtocolHandler, Reply, offload_if_large
from tritongate_core import errors
from tritongate_core.errors import CallError, InvalidArgumentError, MethodNotAllowedError, quote
from tritongate_core.manifest import TensorSpec
from tritongate_core.tensor import size_of
from tritongate_core.wire import compression
from tritongate_core.wire.eas import EasRequest, onnx_body, tf_body

PREDICT = "/api/predict/"
_DISCOVERY = ("/api/v1/servicediscovery/upstreams/", "/exported/apis/eas.alibaba-inc.k8s.io/v1/upstreams/")
_TOLERANCE = InputTolerance(tf_body.STAND_INS)
_BODY_FORMATS = {"tensorflow": "a TensorFlow PredictRequest (the SDKs' TFRequest)", "onnx": "the SDK's OnnxRequest"}
_HASH_COST = 4  # Hashing a body takes about this many times as long as reading it.


class EasHandler(ProtocolHandler):
    name = "eas"

    def error_reply(self, _exchange: Exchange, error: CallError) -> Reply:
        # Never an empty body: one client parses every body as a response, and an empty one as a success.
        return Reply(error.status, TEXT, f"{error}\n".encode(errors="replace"))

    async def handle(self, exchange: Exchange) -> Reply:
        scope = exchange.scope
        # The client's endpoint may add any prefix to the route, and anything may follow the service's name.
        _, found, rest = scope["path"].partition(PREDICT)
        if not found:
            return self._discover(exchange)
        if scope["method"] not in ("POST", "GET"):
            raise MethodNotAllowedError("use POST to predict, or GET to describe the service")
        credential = EasCredential(scope, exchange.headers)
        service = self._dispatcher.admit(exchange.context, ServiceRef(rest.partition("/")[0]), credential.proves)
        body = await exchange.body() if scope["method"] == "POST" else b""
        cost = LARGE_BYTES if service.policy.decompressor else _HASH_COST if credential.signed else 1
        request = await offload_if_large(len(body) * cost, _decode, service, credential, body, exchange.body_limit)
        if request is None:
            query = dict(parse_qsl(scope["query_string"].decode("latin-1")))
            return _describe(service, query.get("signature_name", ""))
        del body
        signature, inputs, output_filter = request
        outputs = await self._dispatcher.predict(exchange.context, signature, inputs, output_filter, _TOLERANCE)
        encode = onnx_body.encode_response if service.policy.eas_body == "onnx" else tf_body.encode_response
        return Reply(200, BINARY, await offload_if_large(size_of(outputs), encode, outputs))

    def _discover(self, exchange: Exchange) -> Reply:
        """List this gateway, at the address that the client used, as the service's only instance."""
        path = exchange.scope["path"]
        name = next((path.partition(route)[2] for route in _DISCOVERY if route in path), None)
        if name is None:
            raise errors.NotServedError(f"there is no route {quote(path)}; predict at {PREDICT}<service>")
        self._dispatcher.catalog.find(ServiceRef(name.partition("/")[0]))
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
    policy = service.policy
    if credential.signed:
        credential.check_body(body)
    try:
        if policy.decompressor and body:
            body = compression.decompress(policy.decompressor, body, limit)
        if not body:
            return None
        if policy.eas_body == "onnx":
            signature = service.signature("")
            request = onnx_body.decode_request(body, list(signature.inputs))
        else:
            request = tf_body.decode_request(body)
            signature = service.signature(request.signature)
        if not request.inputs and not all(spec.optional for spec in signature.inputs.values()):
            raise InvalidArgumentError(f"the body holds no inputs: expected {errors.quote_all(signature.inputs)}")
    except InvalidArgumentError as error:
        # A body does not state its format, so a Torch or string request can cause any of these errors.
        packing = f", plain or packed with {policy.decompressor}" if policy.decompressor else ", not compressed"
        raise InvalidArgumentError(f"{error}. This service takes {_BODY_FORMATS[policy.eas_body]}{packing}") from None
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
