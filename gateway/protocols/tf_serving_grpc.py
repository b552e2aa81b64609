"""TensorFlow Serving's PredictionService and ModelService."""

import asyncio
import contextlib

from gateway.dispatch.context import LARGE_BYTES
from gateway.dispatch.dispatcher import Dispatcher
from gateway.protocols import grpc_framing
from gateway.protocols.exchange import Exchange, Reply, offload_if_large
from gateway.protocols.tf_serving import Examples, TfServingBase
from tritongate_core.errors import CallError, InvalidArgumentError, TooLargeError, UnimplementedError, quote
from tritongate_core.manifest import DEFAULT_SIGNATURE
from tritongate_core.tensor import check_names, size_of
from tritongate_core.wire import tensor_proto
from tritongate_core.wire.generated import tf_serving_pb2 as pb
from tritongate_core.wire.tf_serving import grpc_codec
from tritongate_core.wire.tf_serving.grpc_codec import ModelSpec, examples_of

_CLASSIFY, _REGRESS = "tensorflow/serving/classify", "tensorflow/serving/regress"
_SIGNATURES = "signature_def"
_SIGNATURES_TYPE = "type.googleapis.com/tensorflow.serving.SignatureDefMap"


class TfServingGrpcHandler(TfServingBase):
    name = "tf_serving_grpc"

    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__(dispatcher)
        self._calls = {
            "/tensorflow.serving.PredictionService/Predict": self._call_predict,
            "/tensorflow.serving.PredictionService/Classify": self._call_classify,
            "/tensorflow.serving.PredictionService/Regress": self._call_regress,
            "/tensorflow.serving.PredictionService/MultiInference": self._call_multi_inference,
            "/tensorflow.serving.PredictionService/GetModelMetadata": self._call_metadata,
            "/tensorflow.serving.ModelService/GetModelStatus": self._call_status,
        }

    def serves(self, path: str) -> bool:
        return path in self._calls

    async def handle(self, exchange: Exchange) -> Reply:
        call = self._calls.get(exchange.scope["path"])
        if call is None:
            served = ", ".join(path.rpartition("/")[2] for path in self._calls)
            raise UnimplementedError(f"the call {quote(exchange.scope['path'])} is not served; use one of {served}")
        self._dispatcher.precheck_token(exchange.headers.get(b"authorization", b""))
        return grpc_framing.reply(await call(exchange))

    def error_reply(self, _exchange: Exchange, error: CallError) -> Reply:
        return grpc_framing.error_reply(error)

    async def _call_predict(self, exchange: Exchange) -> bytes:
        message = await grpc_framing.receive(exchange)
        request = await offload_if_large(len(message), grpc_codec.TfServingRequest, message)
        spec, output_filter = request.spec, request.output_filter
        self._admit(exchange, spec)
        inputs, limit = None, exchange.body_limit
        if len(message) <= LARGE_BYTES:
            with contextlib.suppress(TooLargeError):
                inputs = request.inputs(min(LARGE_BYTES, limit))
        if inputs is None:  # The message is large, or expands to large tensors.
            if (size := request.least_size()) <= limit:
                exchange.context.reserve(size)
            inputs = await asyncio.to_thread(request.inputs, limit)
        del message, request
        outputs = await self._predict(exchange, spec.signature, inputs, output_filter)
        return await offload_if_large(
            size_of(outputs), grpc_codec.encode_response, _resolved_spec(exchange, spec), outputs
        )

    async def _receive_examples(self, exchange: Exchange) -> tuple[ModelSpec, Examples]:
        request = await grpc_framing.receive_as(pb.ExamplesRequest, exchange)
        spec = ModelSpec.of(request.model_spec)
        self._admit(exchange, spec)
        return spec, examples_of(request.input)

    async def _call_classify(self, exchange: Exchange) -> bytes:
        spec, examples = await self._receive_examples(exchange)
        result = await self._classification(exchange, spec, examples)
        resolved = _resolved_spec(exchange, spec).as_message()
        return pb.ClassificationResponse(result=result, model_spec=resolved).SerializeToString()

    async def _call_regress(self, exchange: Exchange) -> bytes:
        spec, examples = await self._receive_examples(exchange)
        result = await self._regression(exchange, spec, examples)
        resolved = _resolved_spec(exchange, spec).as_message()
        return pb.RegressionResponse(result=result, model_spec=resolved).SerializeToString()

    async def _classification(self, exchange: Exchange, spec: ModelSpec, examples: Examples) -> pb.ClassificationResult:
        labels, scores = await self._classify(exchange, spec.signature, examples)

        def write() -> pb.ClassificationResult:
            result = pb.ClassificationResult()
            for row in zip(labels.tolist(), scores.tolist(), strict=True):
                add = result.classifications.add().classes.add
                for label, score in zip(*row, strict=True):
                    add(label=label, score=score)
            return result

        return await offload_if_large(256 * scores.size, write)

    async def _regression(self, exchange: Exchange, spec: ModelSpec, examples: Examples) -> pb.RegressionResult:
        values = await self._regress(exchange, spec.signature, examples)
        return await offload_if_large(
            256 * values.size, lambda: pb.RegressionResult(regressions=[{"value": v} for v in values])
        )

    async def _call_multi_inference(self, exchange: Exchange) -> bytes:
        request = await grpc_framing.receive_as(pb.MultiInferenceRequest, exchange)
        check_names(len(request.tasks))
        if not request.tasks:
            raise InvalidArgumentError("the request has no task; add one")
        name = self._admit(exchange, ModelSpec.of(request.tasks[0].model_spec)).name
        tasks: dict[str, str] = {}
        for task in request.tasks:
            signature = task.model_spec.signature_name or DEFAULT_SIGNATURE
            if task.model_spec.name != name or signature in tasks:
                raise InvalidArgumentError(
                    "expected every task to name the same model, and each a signature of its own"
                )
            if task.method_name not in (_CLASSIFY, _REGRESS):
                raise UnimplementedError(
                    f"expected method_name {_CLASSIFY} or {_REGRESS}, got {quote(task.method_name)}"
                )
            tasks[signature] = task.method_name
        response, examples = pb.MultiInferenceResponse(), examples_of(request.input)
        for signature, method in tasks.items():
            spec, result = ModelSpec(name, signature), response.results.add()
            if method == _CLASSIFY:
                result.classification_result.CopyFrom(await self._classification(exchange, spec, examples))
            else:
                result.regression_result.CopyFrom(await self._regression(exchange, spec, examples))
            result.model_spec.CopyFrom(_resolved_spec(exchange, spec).as_message())
        return response.SerializeToString()

    async def _call_metadata(self, exchange: Exchange) -> bytes:
        request = await grpc_framing.receive_as(pb.MetadataRequest, exchange, grpc_framing.MAX_QUERY_BYTES)
        service = self._admit(exchange, ModelSpec.of(request.model_spec))
        if set(request.metadata_field) != {_SIGNATURES}:
            raise InvalidArgumentError(f"expected metadata_field to be {_SIGNATURES!r}, the only one there is")
        response = pb.MetadataResponse(model_spec=ModelSpec(service.name, version=service.version).as_message())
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

    async def _call_status(self, exchange: Exchange) -> bytes:
        request = await grpc_framing.receive_as(pb.StatusRequest, exchange, grpc_framing.MAX_QUERY_BYTES)
        response = pb.StatusResponse()
        for version in self._versions(exchange, ModelSpec.of(request.model_spec)):
            response.model_version_status.add(version=version, state=pb.StatusResponse.AVAILABLE).status.SetInParent()
        return response.SerializeToString()


def _resolved_spec(exchange: Exchange, spec: ModelSpec) -> ModelSpec:
    return ModelSpec(spec.name, spec.signature or DEFAULT_SIGNATURE, exchange.context.service.version)
