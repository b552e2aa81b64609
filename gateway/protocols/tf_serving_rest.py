"""TensorFlow Serving's REST API."""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any
from urllib.parse import unquote

from gateway.dispatch.catalog import Catalog
from gateway.dispatch.context import RequestContext
from gateway.dispatch.inference import Tensors
from gateway.dispatch.offload import offload
from gateway.dispatch.services import Service, ServiceRef
from gateway.protocols import tf_serving
from gateway.protocols.call import PREFLIGHT, Call, Decoded, Inference, ReplyReader
from gateway.protocols.exchange import JSON, JSON_EXPANSION, Headers, Reply, unpack
from tritongate_core.compare import replies
from tritongate_core.errors import CallError, InvalidArgumentError, quote
from tritongate_core.manifest import DEFAULT_SIGNATURE, Policy, TensorSpec
from tritongate_core.tensor import OBJECT_BYTES, Tensor
from tritongate_core.wire import parse_cost, tensor_proto
from tritongate_core.wire.tf_serving import rest_codec
from tritongate_core.wire.tf_serving.rest_codec import dumps, to_json_value

ROUTE = "/v1/models/"

_PATH = re.compile(
    r"(?i)/v1/models/([^/:]+)(?:/versions/([0-9]{1,19})|/labels/([^/:]+))?(:predict|:classify|:regress|/metadata|)"
)
_STATUS = {405: 400, 408: 504, 450: 503}  # Where TensorFlow Serving's HTTP status differs from the error's own.
_EXAMPLES_COST = 64  # Writing classes takes about this many times as long as copying their bytes.
_WRITE_ROWS, _WRITE_COLUMNS = (partial(rest_codec.encode_outputs, by_row=by_row) for by_row in (True, False))
_CORS_HEADERS = (
    (b"access-control-allow-origin", b"*"),
    (b"access-control-allow-methods", b"POST, GET"),
    (b"access-control-allow-headers", b"Content-Type, Authorization"),  # TensorFlow Serving has no tokens to allow.
)


class TfServingRestHandler(tf_serving.TfServingBase):
    name = "tf_serving_rest"

    def __init__(self, catalog: Catalog, *, cors: bool = False) -> None:
        super().__init__(catalog)
        self._headers = _CORS_HEADERS if cors else ()

    def identify(self, call: Call) -> None:
        if call.exchange.scope["method"] == "OPTIONS" and call.exchange.headers.get(b"origin"):
            call.names, call.action = call.exchange.words, PREFLIGHT
        else:
            self._identify_route(call)

    def _identify_route(self, call: Call) -> None:
        scope = call.exchange.scope
        ref, action = parse_route(scope["method"], scope["raw_path"].decode(errors="replace"))
        self._set_target(call, ref, action, runs_model=action.startswith(":"))

    async def decode(self, call: Call, context: RequestContext) -> Decoded | Reply:
        if call.action == PREFLIGHT:
            return self._reply(b"")
        if not call.runs_model:
            is_status = call.action == "status"
            return self._reply(
                dumps(_status(self._versions(call, context)) if is_status else _metadata(context.service))
            )
        body, limit = await call.body(), call.exchange.body_limit
        if call.exchange.headers.get(b"content-encoding", b"").lower() == b"gzip":
            body = await unpack(context, "gzip", body, limit)
        context.reserve(cost := len(body) * JSON_EXPANSION)
        values = parse_cost.of_json(body)
        if call.action == ":predict":
            signature, inputs, by_row = await offload(cost, values, _read_predict, body, context.service)
            inference = Inference(signature or DEFAULT_SIGNATURE, inputs)
            write, factor = _WRITE_ROWS if by_row else _WRITE_COLUMNS, JSON_EXPANSION
        else:
            signature, examples = await offload(
                cost + values * parse_cost.OWN_VALUE_BYTES, values, _read_examples, body
            )
            kind = call.action[1:].title()
            inference = await tf_serving.examples_inference(context, kind, signature, examples, limit)
            write, factor = partial(_encode_examples, kind, len(examples[1])), _EXAMPLES_COST
        return Decoded([inference], partial(_encode, write, self._headers), factor, factor / OBJECT_BYTES)

    def error_reply(self, _call: Call, error: CallError) -> Reply:
        text = str(error).encode(errors="replace").decode()
        return self._reply(dumps({"error": text}), _STATUS.get(error.status, error.status))

    def reply_reader(self, call: Call, _policy: Policy, limit: int) -> ReplyReader:
        return partial(replies.read_tf_serving_rest, call=call.action[1:], limit=limit)

    def _reply(self, body: bytes, status: int = 200) -> Reply:
        return Reply(status, JSON, body, None, self._headers)


@lru_cache(maxsize=64)
def parse_route(method: str, path: str) -> tuple[ServiceRef, str]:
    """The model, and the action: "status", "/metadata", ":predict", ":classify" or ":regress".

    `path` is still escaped, since a model's name may hold a slash.
    """
    found = _PATH.fullmatch(path)
    if not found or method != ("POST" if found[4].startswith(":") else "GET"):
        raise InvalidArgumentError(
            f"Malformed request: {method} {quote(path)}; expected POST /v1/models/NAME:predict, :classify or "
            ":regress, or GET /v1/models/NAME or /v1/models/NAME/metadata"
        )
    name, version, label, action = found.groups()
    # TensorFlow Serving ignores a label in a status call.
    ref = ServiceRef(unquote(name), int(version) if version else None, unquote(label) if label and action else None)
    return ref, action.lower() or "status"


def _encode(write: Callable[[Tensors], bytes], headers: Headers, _service: Service, outputs: Tensors) -> Reply:
    return Reply(200, JSON, write(outputs), None, headers)


def _encode_examples(kind: str, count: int, outputs: Tensors) -> bytes:
    if kind == "Regress":
        return dumps({"results": to_json_value(tf_serving.regressions_of(outputs, count))})
    rows = zip(*map(to_json_value, tf_serving.classes_of(outputs, count)), strict=True)
    return dumps({"results": [list(zip(*row, strict=True)) for row in rows]})


def _read_examples(body: bytes) -> tuple[str, tf_serving.Examples]:
    signature, request = rest_codec.parse(body)
    return signature, rest_codec.read_examples(request)


def _read_predict(body: bytes, service: Service) -> tuple[str, dict[str, Tensor], bool]:
    signature, request = rest_codec.parse(body)
    served = service.signature(signature or DEFAULT_SIGNATURE)
    unfed = served.model.manifest.unfed_inputs
    inputs = rest_codec.read_inputs(request, served.input_types, served.required_inputs, unfed)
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
        "model_spec": {"name": tf_serving.model_name(service), "signature_name": "", "version": str(service.version)},
        "metadata": {"signature_def": {"signature_def": signatures}},
    }
