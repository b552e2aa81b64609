"""TensorFlow Serving's PredictionService and ModelService."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from gateway.dispatch.budget import Claim
from gateway.dispatch.catalog import Catalog
from gateway.dispatch.context import LARGE_BYTES, RequestContext
from gateway.dispatch.inference import Tensors
from gateway.dispatch.offload import offload
from gateway.dispatch.services import Service, ServiceRef
from gateway.protocols import grpc_framing, tf_serving
from gateway.protocols.call import Call, Decoded, Inference, ReplyReader
from gateway.protocols.exchange import Reply
from tritongate_core.compare import replies
from tritongate_core.errors import CallError, InvalidArgumentError, TooLargeError, UnimplementedError, quote
from tritongate_core.manifest import DEFAULT_SIGNATURE, Policy
from tritongate_core.wire import parse_cost, tensor_proto
from tritongate_core.wire.generated import tf_serving_pb2 as pb
from tritongate_core.wire.grpc_frames import parse
from tritongate_core.wire.tf_serving import grpc_codec
from tritongate_core.wire.tf_serving.grpc_codec import (
    ExamplesRequest,
    ModelSpec,
    TfServingRequest,
    read_examples_request,
)

_METADATA, _STATUS = "GetModelMetadata", "GetModelStatus"
_PREDICTION = "/tensorflow.serving.PredictionService/"
_CALLS: dict[str, tuple[type[Any], Callable[[bytes], Any]]] = {
    f"{_PREDICTION}Predict": (pb.PredictRequest, TfServingRequest),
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
_EXAMPLES_COST = 256  # Writing classes takes about this many times as long as copying their bytes.


class TfServingGrpcHandler(tf_serving.TfServingBase):
    name = "tf_serving_grpc"
    paths_named_in_body = _CALLS

    def __init__(self, catalog: Catalog, *, tensor_content: bool) -> None:
        super().__init__(catalog)
        self._typed = not tensor_content

    def identify(self, call: Call) -> None:
        path, served = quote(call.exchange.scope["path"]), ", ".join(_ACTIONS.values())
        raise UnimplementedError(f"the call {path} is not served; use one of {served}")

    async def identify_by_body(self, call: Call) -> None:
        exchange = call.exchange
        action = _ACTIONS[path := exchange.scope["path"]]
        if is_query := action in (_METADATA, _STATUS):
            exchange.body_limit = min(exchange.body_limit, grpc_framing.MAX_QUERY_BYTES)
        message = await grpc_framing.receive(exchange)
        schema, read = _CALLS[path]
        if (size := len(message)) < LARGE_BYTES:
            request, values = read(message), 0
        else:
            request = await offload(size, values := parse_cost.of_protobuf(schema, message), read, message)
        spec = ModelSpec.of(request.model_spec) if is_query else request.spec
        if not spec.name:
            raise InvalidArgumentError("the request names no model; set model_spec.name")
        # TensorFlow Serving ignores a label in a status call.
        ref = ServiceRef(spec.name, spec.version, None if action == _STATUS else spec.label)
        self._set_target(call, ref, action, runs_model=not is_query)
        call.parsed = request, size, values

    async def decode(self, call: Call, context: RequestContext) -> Decoded | Reply:
        (request, size, values), limit = call.take_parsed(), call.exchange.body_limit
        if call.action == "Predict":
            inputs = await _read_inputs(request, size, values, context, limit)
            signature, output_filter = request.spec.signature or DEFAULT_SIGNATURE, request.output_filter
            if len(output_filter) > 1 and len(set(output_filter)) < len(output_filter):
                raise InvalidArgumentError("output_filter names an output twice; name each once")
            return Decoded([Inference(signature, inputs, output_filter)], partial(_encode, signature, self._typed))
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


async def _read_inputs(request: TfServingRequest, size: int, values: int, claim: Claim, limit: int) -> Tensors:
    if size <= parse_cost.MEDIUM_PROTOBUF_BYTES:
        try:
            room = min(size + LARGE_BYTES, limit)
            return await offload(size, values, request.inputs, room) if values else request.inputs(room)
        except TooLargeError:
            pass  # It expands to large tensors.
    expanded, strings = await offload(size, values, request.expansion)
    if expanded > limit:
        raise TooLargeError(f"the inputs unpack to {expanded} bytes, past --max-body-mb; send fewer rows at a time")
    claim.reserve(expanded)
    return await offload(max(size, expanded), values + strings, request.inputs, limit)


def _encode(signature: str, typed: bool, service: Service, outputs: Tensors) -> Reply:
    return grpc_framing.reply(grpc_codec.encode_response(_answered_by(service, signature), outputs, typed))


async def _decode_examples(action: str, request: ExamplesRequest, context: RequestContext, limit: int) -> Decoded:
    """Classify and Regress are a MultiInference of one task, with a reply of their own."""
    if action == "MultiInference":
        tasks = _read_tasks(request)
    else:
        tasks = {request.spec.signature or DEFAULT_SIGNATURE: action}
    inferences = [
        await tf_serving.examples_inference(context, kind, signature, request.examples, limit)
        for signature, kind in tasks.items()
    ]
    encode = partial(_encode_examples, action, tasks, len(request.examples[1]))
    return Decoded(inferences, encode, _EXAMPLES_COST, values_per_byte=1 / 4)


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


def _encode_examples(action: str, tasks: dict[str, str], count: int, service: Service, *results: Tensors) -> Reply:
    response: Any = pb.MultiInferenceResponse()
    for (signature, kind), outputs in zip(tasks.items(), results, strict=True):
        result = response.results.add(model_spec=_answered_by(service, signature).as_message())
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
        response = pb.ClassificationResponse(result=result.classification_result, model_spec=result.model_spec)
    elif action == "Regress":
        response = pb.RegressionResponse(result=result.regression_result, model_spec=result.model_spec)
    return grpc_framing.reply(response.SerializeToString())


def _answered_by(service: Service, signature: str) -> ModelSpec:
    return _known_spec(tf_serving.model_name(service), signature, service.version)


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
