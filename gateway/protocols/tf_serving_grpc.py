"""TensorFlow Serving's PredictionService and ModelService."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from gateway.dispatch.catalog import Catalog
from gateway.dispatch.context import LARGE_BYTES, RequestContext
from gateway.dispatch.inference import Tensors
from gateway.dispatch.offload import offload, work_on
from gateway.dispatch.services import Service, ServiceRef
from gateway.protocols import grpc_framing, tf_serving
from gateway.protocols.call import Call, Decoded, Inference, ReplyReader
from gateway.protocols.exchange import Exchange, Reply, encode_reply
from tritongate_core.compare import replies
from tritongate_core.errors import CallError, InvalidArgumentError, TooLargeError, UnimplementedError, quote
from tritongate_core.manifest import DEFAULT_SIGNATURE, Policy
from tritongate_core.tensor import size_of
from tritongate_core.wire import parse_cost, tensor_proto
from tritongate_core.wire.generated import tf_serving_pb2 as pb
from tritongate_core.wire.grpc_frames import parse
from tritongate_core.wire.tf_serving import grpc_codec
from tritongate_core.wire.tf_serving.grpc_codec import ExamplesRequest, ModelSpec, read_examples_request

_METADATA, _STATUS = "GetModelMetadata", "GetModelStatus"
_PREDICTION = "/tensorflow.serving.PredictionService/"
_CALLS: dict[str, tuple[type[Any], Callable[[bytes], Any]]] = {
    f"{_PREDICTION}Predict": (pb.PredictRequest, grpc_codec.TfServingRequest),
    f"{_PREDICTION}Classify": (pb.ExamplesRequest, partial(read_examples_request, pb.ExamplesRequest)),
    f"{_PREDICTION}Regress": (pb.ExamplesRequest, partial(read_examples_request, pb.ExamplesRequest)),
    f"{_PREDICTION}MultiInference": (
        pb.MultiInferenceRequest,
        partial(read_examples_request, pb.MultiInferenceRequest),
    ),
    f"{_PREDICTION}{_METADATA}": (pb.MetadataRequest, partial(parse, pb.MetadataRequest)),
    f"/tensorflow.serving.ModelService/{_STATUS}": (pb.StatusRequest, partial(parse, pb.StatusRequest)),
}
"""Each call's schema, and the function that reads its request."""
_ACTIONS = {path: path.rpartition("/")[2] for path in _CALLS}
_TASKS = {"tensorflow/serving/classify": "Classify", "tensorflow/serving/regress": "Regress"}
_SIGNATURES = "signature_def"
_SIGNATURES_TYPE = "type.googleapis.com/tensorflow.serving.SignatureDefMap"
_known_spec = lru_cache(maxsize=1024)(ModelSpec)  # Only for the names of what is served.
_VALUE_COST = 256  # Writing one class or value takes about as long as copying this many bytes.


class TfServingGrpcHandler(tf_serving.TfServingBase):
    name = "tf_serving_grpc"

    def __init__(self, catalog: Catalog, *, tensor_content: bool) -> None:
        super().__init__(catalog)
        self._typed = not tensor_content

    def names_service_in_body(self, exchange: Exchange) -> bool:
        return exchange.scope["path"] in _CALLS

    async def identify(self, call: Call) -> None:
        exchange = call.exchange
        path = exchange.scope["path"]
        if (action := _ACTIONS.get(path)) is None:
            served = ", ".join(_ACTIONS.values())
            raise UnimplementedError(f"the call {quote(path)} is not served; use one of {served}")
        if is_query := action in (_METADATA, _STATUS):
            exchange.body_limit = min(exchange.body_limit, grpc_framing.MAX_QUERY_BYTES)
        message = await grpc_framing.receive(exchange)
        schema, read = _CALLS[path]
        values = parse_cost.of_protobuf(schema, message)
        request = await offload(len(message), values, read, message)
        spec = ModelSpec.of(request.model_spec) if is_query else request.spec
        if not spec.name:
            raise InvalidArgumentError("the request names no model; set model_spec.name")
        # TensorFlow Serving ignores a label in a status call.
        ref = ServiceRef(spec.name, spec.version, None if action == _STATUS else spec.label)
        self._set_target(call, ref, action, runs_model=not is_query)
        call.parsed = request, len(message), values

    async def decode(self, call: Call, context: RequestContext) -> Decoded | Reply:
        (request, size, values), limit = call.take_parsed(), call.exchange.body_limit
        if call.action == "Predict":
            return await _decode_predict(request, size, values, context, limit, typed=self._typed)
        if call.action == _METADATA:
            return grpc_framing.reply(_metadata(request, context.service))
        if call.action == _STATUS:
            return grpc_framing.reply(_status(self._versions(call, context)))
        return await _decode_examples(call.action, request, context, limit)

    def error_reply(self, _call: Call, error: CallError) -> Reply:
        return grpc_framing.error_reply(error)

    def empty_request(self, call: Call) -> bytes:
        spec = ModelSpec(call.exchange.context.ref.name, "tritongate-probe").as_message()
        is_multi = call.action == "MultiInference"
        request = (
            pb.MultiInferenceRequest(tasks=[{"model_spec": spec}]) if is_multi else pb.StatusRequest(model_spec=spec)
        )
        return grpc_framing.reply(request.SerializeToString()).body

    def reply_reader(self, call: Call, _policy: Policy, limit: int) -> ReplyReader:
        return partial(replies.read_tf_serving_grpc, call=call.action, limit=limit)


async def _decode_predict(
    request: grpc_codec.TfServingRequest, size: int, values: int, context: RequestContext, limit: int, *, typed: bool
) -> Decoded:
    inputs, output_filter = None, request.output_filter
    if size <= LARGE_BYTES:
        try:  # noqa: SIM105 - contextlib.suppress would cost every call a microsecond
            inputs = request.inputs(min(LARGE_BYTES, limit))
        except TooLargeError:
            pass
    if inputs is None:  # The message is large, or expands to large tensors.
        expanded, strings = await offload(size, values, request.expansion)
        if expanded > limit:
            raise TooLargeError(f"the inputs unpack to {expanded} bytes, past --max-body-mb; send fewer rows at a time")
        context.reserve(expanded)
        inputs = await offload(max(size, expanded), values + strings, request.inputs, limit)
    if len(output_filter) > 1 and len(set(output_filter)) < len(output_filter):
        raise InvalidArgumentError("output_filter names an output twice; name each once")
    signature = request.spec.signature or DEFAULT_SIGNATURE

    async def encode(outputs: Tensors) -> Reply:
        spec, (size, strings) = _answered_by(context, signature), work_on(outputs)
        message = await encode_reply(limit, size, strings, grpc_codec.encode_response, spec, outputs, typed)
        return grpc_framing.reply(message)

    return Decoded([Inference(signature, inputs, output_filter)], encode)


async def _decode_examples(action: str, request: ExamplesRequest, context: RequestContext, limit: int) -> Decoded:
    """Classify and Regress are a MultiInference of one task, with a reply of their own."""
    if action == "MultiInference":
        tasks = _read_tasks(request)
    else:
        tasks = {request.spec.signature or DEFAULT_SIGNATURE: action}
    examples = request.examples
    count = len(examples[1])
    inferences = [
        await tf_serving.examples_inference(context, kind, signature, examples, limit)
        for signature, kind in tasks.items()
    ]

    async def encode(*results: Tensors) -> Reply:
        done = [
            (_answered_by(context, name), kind, out) for (name, kind), out in zip(tasks.items(), results, strict=True)
        ]
        cost = _VALUE_COST * sum(map(size_of, results)) // 4
        return grpc_framing.reply(
            await encode_reply(limit, cost, cost // _VALUE_COST, _encode_examples, action, done, count)
        )

    return Decoded(inferences, encode)


def _read_tasks(request: ExamplesRequest) -> dict[str, str]:
    """Whether each signature is to "Classify" or to "Regress"."""
    tasks: dict[str, str] = {}
    for spec, method in request.tasks:
        signature = spec.signature or DEFAULT_SIGNATURE
        if spec.name != request.spec.name or signature in tasks:
            raise InvalidArgumentError("expected every task to name the same model, and each a signature of its own")
        if method not in _TASKS:
            raise UnimplementedError(f"expected method_name {' or '.join(_TASKS)}, got {quote(method)}")
        tasks[signature] = _TASKS[method]
    return tasks


def _encode_examples(action: str, tasks: list[tuple[ModelSpec, str, Tensors]], count: int) -> bytes:
    response = pb.MultiInferenceResponse()
    for spec, kind, outputs in tasks:
        result = response.results.add(model_spec=spec.as_message())
        if kind == "Regress":
            for value in tf_serving.regressions_of(outputs, count).tolist():
                result.regression_result.regressions.add(value=value)
            continue
        labels, scores = tf_serving.classes_of(outputs, count)
        for row in zip(labels.tolist(), scores.tolist(), strict=True):
            add = result.classification_result.classifications.add().classes.add
            for label, score in zip(*row, strict=True):
                add(label=label, score=score)
    if action == "Classify":
        return pb.ClassificationResponse(
            result=result.classification_result, model_spec=result.model_spec
        ).SerializeToString()
    if action == "Regress":
        return pb.RegressionResponse(result=result.regression_result, model_spec=result.model_spec).SerializeToString()
    return response.SerializeToString()


def _answered_by(context: RequestContext, signature: str) -> ModelSpec:
    return _known_spec(tf_serving.model_name(context.service), signature, context.service.version)


def _metadata(request: pb.MetadataRequest, service: Service) -> bytes:
    if set(request.metadata_field) != {_SIGNATURES}:
        raise InvalidArgumentError(f"expected metadata_field to be {_SIGNATURES!r}, the only one there is")
    response = pb.MetadataResponse(
        model_spec=ModelSpec(tf_serving.model_name(service), version=service.version).as_message()
    )
    packed = response.metadata[_SIGNATURES]
    packed.type_url = _SIGNATURES_TYPE
    for name, signature in service.signatures.items():
        definition = packed.value.signature_def[name]
        definition.method_name = signature.names[name]
        for infos, specs in ((definition.inputs, signature.inputs), (definition.outputs, signature.outputs)):
            for key, spec in specs.items():
                infos[key].name, infos[key].dtype = spec.tensor or key, tensor_proto.BY_DTYPE[spec.dtype].number
                infos[key].tensor_shape.CopyFrom(tensor_proto.shape_message(spec.shape))
    return response.SerializeToString()


def _status(versions: list[int]) -> bytes:
    response = pb.StatusResponse()
    for version in versions:
        response.model_version_status.add(version=version, state=pb.StatusResponse.AVAILABLE).status.SetInParent()
    return response.SerializeToString()
