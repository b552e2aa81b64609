"""TensorFlow Serving's REST API."""

import asyncio
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from gateway.dispatch.dispatcher import Dispatcher
from gateway.dispatch.services import Service
from gateway.protocols.exchange import JSON, JSON_EXPANSION, Exchange, Reply, offload_if_large
from gateway.protocols.tf_serving import Examples, TfServingBase
from tritongate_core.errors import CallError, InvalidArgumentError, quote
from tritongate_core.manifest import DEFAULT_SIGNATURE, TensorSpec
from tritongate_core.tensor import Tensor, size_of
from tritongate_core.wire import compression, tensor_proto
from tritongate_core.wire.tf_serving import rest_codec
from tritongate_core.wire.tf_serving.grpc_codec import ModelSpec
from tritongate_core.wire.tf_serving.rest_codec import dumps, to_json_value

ROUTE = "/v1/models/"

_PATH = re.compile(
    r"(?i)/v1/models/([^/:]+)(?:/versions/([0-9]{1,19})|/labels/([^/:]+))?(:predict|:classify|:regress|/metadata|)"
)
_STATUS = {405: 400, 408: 504, 450: 503}  # Where TensorFlow Serving's HTTP status differs from the error's own.
_CORS_HEADERS = (
    (b"access-control-allow-origin", b"*"),
    (b"access-control-allow-methods", b"POST, GET"),
    (b"access-control-allow-headers", b"Content-Type, Authorization"),  # TensorFlow Serving has no tokens to allow.
)


class TfServingRestHandler(TfServingBase):
    name = "tf_serving_rest"

    def __init__(self, dispatcher: Dispatcher, *, cors: bool = False) -> None:
        super().__init__(dispatcher)
        self._headers = _CORS_HEADERS if cors else ()

    async def handle(self, exchange: Exchange) -> Reply:
        is_preflight = exchange.scope["method"] == "OPTIONS" and exchange.headers.get(b"origin")
        reply = Reply(200, JSON, b"") if is_preflight else await self._answer(exchange)
        exchange.reply_headers += self._headers
        return reply

    def parse_route(self, exchange: Exchange) -> tuple[ModelSpec, str]:
        """The model, and the action: "", "/metadata", ":predict", ":classify" or ":regress"."""
        method, path = exchange.scope["method"], self._path(exchange)
        found = _PATH.fullmatch(path)
        if not found or method != ("POST" if found[4].startswith(":") else "GET"):
            raise InvalidArgumentError(
                f"Malformed request: {method} {quote(path)}; expected POST /v1/models/NAME:predict, :classify or "
                ":regress, or GET /v1/models/NAME or /v1/models/NAME/metadata"
            )
        name, version, label, action = found.groups()
        spec = ModelSpec(unquote(name), "", int(version) if version else None, unquote(label) if label else None)
        return spec, action.lower()

    async def _answer(self, exchange: Exchange) -> Reply:
        spec, action = self.parse_route(exchange)
        if not action:
            return Reply(200, JSON, dumps(_status(self._versions(exchange, spec))))
        service = self._admit(exchange, spec)
        if action == "/metadata":
            return Reply(200, JSON, dumps(_metadata(service)))
        if action == ":predict":
            return Reply(200, JSON, await self._answer_predict(exchange))
        return Reply(200, JSON, await self._answer_examples(exchange, action))

    def error_reply(self, exchange: Exchange, error: CallError) -> Reply:
        exchange.reply_headers += self._headers
        text = str(error).encode(errors="replace").decode()
        return Reply(_STATUS.get(error.status, error.status), JSON, dumps({"error": text}))

    async def _answer_predict(self, exchange: Exchange) -> bytes:
        service = exchange.context.service
        signature, inputs, by_row = await exchange.read_json(
            _read_predict, await self._unpacked_body(exchange), service
        )
        outputs = await self._predict(exchange, signature, inputs)
        return await offload_if_large(
            size_of(outputs) * JSON_EXPANSION, rest_codec.encode_outputs, outputs, by_row=by_row
        )

    async def _answer_examples(self, exchange: Exchange, action: str) -> bytes:
        signature, examples = await exchange.read_json(_read_examples, await self._unpacked_body(exchange))
        if action == ":regress":
            return dumps({"results": to_json_value(await self._regress(exchange, signature, examples))})
        labels, scores = await self._classify(exchange, signature, examples)

        def write() -> bytes:
            rows = zip(to_json_value(labels), to_json_value(scores), strict=True)
            return dumps({"results": [list(zip(*row, strict=True)) for row in rows]})

        return await offload_if_large(256 * scores.size, write)

    def _path(self, exchange: Exchange) -> str:
        """Still escaped, since a model's name may hold a slash."""
        path: bytes = exchange.scope["raw_path"]
        return path.decode(errors="replace")

    async def _body(self, exchange: Exchange) -> bytes:
        return await exchange.body()

    async def _unpacked_body(self, exchange: Exchange) -> bytes:
        body = await self._body(exchange)
        if exchange.headers.get(b"content-encoding", b"").lower() != b"gzip":
            return body
        return await asyncio.to_thread(compression.decompress, "gzip", body, exchange.body_limit)


def _read_examples(body: bytes) -> tuple[str, Examples]:
    signature, request = rest_codec.parse(body)
    return signature, rest_codec.read_examples(request)


def _read_predict(body: bytes, service: Service) -> tuple[str, dict[str, Tensor], bool]:
    signature, request = rest_codec.parse(body)
    specs = service.signature(signature or DEFAULT_SIGNATURE).inputs.values()
    declared = {spec.name: (spec.dtype, spec.shape) for spec in specs}
    inputs = rest_codec.read_inputs(request, declared, [spec.name for spec in specs if not spec.optional])
    return signature, inputs, "instances" in request


def _status(versions: list[int]) -> dict[str, Any]:
    available = {"state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    return {"model_version_status": [{"version": str(version), **available} for version in versions]}


def _metadata(service: Service) -> dict[str, Any]:
    """Protobuf's JSON form, which prints 64-bit integers as strings."""

    def infos(specs: Mapping[str, TensorSpec]) -> dict[str, Any]:
        return {
            key: {
                "dtype": tensor_proto.BY_DTYPE[spec.dtype].label,
                "tensor_shape": {
                    "dim": [{"size": str(size), "name": ""} for size in spec.shape or ()],
                    "unknown_rank": spec.shape is None,
                },
                "name": spec.tensor or key,
            }
            for key, spec in specs.items()
        }

    signatures = {
        name: {
            "inputs": infos(signature.inputs),
            "outputs": infos(signature.outputs),
            "method_name": signature.names[name],
            "defaults": {},
        }
        for name, signature in service.signatures.items()
    }
    return {
        "model_spec": {"name": service.name, "signature_name": "", "version": str(service.version)},
        "metadata": {"signature_def": {"signature_def": signatures}},
    }
