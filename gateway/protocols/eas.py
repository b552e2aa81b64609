"""PAI-EAS: predict, describe, and direct-connection discovery."""

from __future__ import annotations

import json
from urllib.parse import parse_qsl, urlsplit

from gateway.dispatch.catalog import ServiceRef
from gateway.dispatch.checks import InputTolerance
from gateway.dispatch.dispatcher import Dispatcher
from gateway.dispatch.service import Service
from gateway.protocols.eas_auth import Credential
from gateway.protocols.exchange import BINARY, JSON, LARGE, TEXT, Exchange, Reply, work
from tritongate_core import errors
from tritongate_core.errors import CallError, InvalidArgumentError, MethodNotAllowedError, quote
from tritongate_core.manifest import TensorSpec
from tritongate_core.tensor import size_of
from tritongate_core.wire import compression
from tritongate_core.wire.eas import onnx_body, tf_body
from tritongate_core.wire.eas.frames import EasRequest

PREDICT = "/api/predict/"
_DISCOVERY = ("/api/v1/servicediscovery/upstreams/", "/exported/apis/eas.alibaba-inc.k8s.io/v1/upstreams/")
_LEEWAY = InputTolerance(tf_body.STAND_INS)
_BODIES = {"tensorflow": "a TensorFlow PredictRequest (the SDKs' TFRequest)", "onnx": "the SDK's OnnxRequest"}
_HASH_WEIGHT = 4  # Hashing a body takes about this many times as long as reading it.


class Eas:
    name = "eas"

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    def refusal(self, _exchange: Exchange, error: CallError) -> Reply:
        # Never an empty body: one client parses every body as a response, and an empty one as a success.
        return Reply(error.status, TEXT, f"{error}\n".encode(errors="replace"))

    async def handle(self, exchange: Exchange) -> Reply:
        scope = exchange.scope
        # Anything may precede the route, as a prefix in the client's endpoint, and anything may follow the name.
        _, found, rest = scope["path"].partition(PREDICT)
        if not found:
            return self._discover(exchange)
        if scope["method"] not in ("POST", "GET"):
            raise MethodNotAllowedError("use POST to predict, or GET to describe the service")
        credential = Credential(scope, exchange.headers)
        service = self._dispatcher.admit(exchange, ServiceRef(rest.partition("/")[0]), credential.proves)
        body = await exchange.body() if scope["method"] == "POST" else b""
        weight = LARGE if service.policy.decompressor else _HASH_WEIGHT if credential.signed else 1
        request = await work(len(body) * weight, _read, service, credential, body, exchange.body_limit)
        if request is None:
            return _describe(
                service, dict(parse_qsl(scope["query_string"].decode("latin-1"))).get("signature_name", "")
            )
        del body
        signature, inputs, output_filter = request
        outputs = await self._dispatcher.predict(exchange, signature, inputs, output_filter, _LEEWAY)
        encode = onnx_body.encode_response if service.policy.eas_body == "onnx" else tf_body.encode_response
        return Reply(200, BINARY, await work(size_of(outputs), encode, outputs))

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


def _read(service: Service, credential: Credential, body: bytes, limit: int) -> EasRequest | None:
    """None for an empty request, which asks for the description."""
    policy = service.policy
    if credential.signed:
        credential.check_body(body)
    try:
        if policy.decompressor and body:
            body = compression.unpack(policy.decompressor, body, limit)
        if not body:
            return None
        if policy.eas_body == "onnx":
            model = service.model("")
            request = onnx_body.decode_request(body, list(model.inputs))
        else:
            request = tf_body.decode_request(body)
            model = service.model(request.signature)
        if not request.inputs and not all(spec.optional for spec in model.inputs.values()):
            raise InvalidArgumentError(f"the body holds no inputs: expected {errors.quote_all(model.inputs)}")
    except InvalidArgumentError as error:
        # Nothing marks a body's format, so a Torch or string request shows up as any of these mistakes.
        packing = f", plain or packed with {policy.decompressor}" if policy.decompressor else ", not compressed"
        raise InvalidArgumentError(f"{error}. This service takes {_BODIES[policy.eas_body]}{packing}") from None
    return request


def _describe(service: Service, signature: str) -> Reply:
    def tensor(spec: TensorSpec) -> dict[str, object]:
        # Clients need a list; for unknown rank, [-1] makes them send the values flat rather than fail.
        shape = [-1] if spec.shape is None else spec.shape
        return {"name": spec.name, "shape": shape, "type": tf_body.type_label(spec.dtype)}

    model = service.model(signature)
    description = {
        "signature_name": signature or service.default_signature,
        "inputs": [tensor(spec) for spec in model.inputs.values()],
        "outputs": [tensor(spec) for spec in model.outputs.values()],
    }
    return Reply(200, JSON, json.dumps(description).encode())
