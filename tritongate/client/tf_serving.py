"""Encodes calls to TensorFlow Serving, and decodes its replies."""

from collections.abc import Mapping, Sequence

from tritongate.client.calls import Description, PreparedCall, TensorInfo, Tensors
from tritongate.client.errors import NotFoundError
from tritongate.client.transport import RawReply
from tritongate.client.urls import Target
from tritongate_core.errors import quote_all
from tritongate_core.manifest import DEFAULT_SIGNATURE
from tritongate_core.wire import tensor_proto
from tritongate_core.wire.generated import tf_serving_pb2
from tritongate_core.wire.tf_serving import grpc_codec

_SERVICE = "/tensorflow.serving.PredictionService"


class TfServingCalls:
    def __init__(self, target: Target) -> None:
        self._spec = grpc_codec.ModelSpec(target.service, "", target.version, target.label)

    def predict(self, signature: str, inputs: Tensors, outputs: Sequence[str]) -> PreparedCall[Tensors]:
        def decode(reply: RawReply) -> Tensors:
            return dict(sorted(grpc_codec.decode_response(reply.body)[1].items()))

        body = grpc_codec.encode_request(self._spec._replace(signature=signature), inputs, outputs)
        return PreparedCall(f"{_SERVICE}/Predict", body, decode)

    def describe(self, signature: str) -> PreparedCall[Description]:
        name = signature or DEFAULT_SIGNATURE

        def decode(reply: RawReply) -> Description:
            metadata = tf_serving_pb2.MetadataResponse.FromString(reply.body).metadata
            signatures = metadata["signature_def"].value.signature_def
            if name not in signatures:
                known = sorted(key for key in signatures if not key.startswith("__saved_model"))
                raise NotFoundError(f"there is no signature {name!r}; the model has {quote_all(known)}")
            return Description(name, _infos(signatures[name].inputs), _infos(signatures[name].outputs))

        request = tf_serving_pb2.MetadataRequest(model_spec=self._spec.as_message(), metadata_field=["signature_def"])
        return PreparedCall(f"{_SERVICE}/GetModelMetadata", request.SerializeToString(), decode)


def _infos(tensors: Mapping[str, tf_serving_pb2.TensorInfo]) -> dict[str, TensorInfo]:
    def info(tensor: tf_serving_pb2.TensorInfo) -> TensorInfo:
        entry, shape = tensor_proto.BY_NUMBER.get(tensor.dtype), tensor.tensor_shape
        dims = None if shape.unknown_rank else tuple(dim.size for dim in shape.dim)
        return TensorInfo(entry.dtype.name if entry else f"dtype {tensor.dtype}", dims)

    return {name: info(tensors[name]) for name in sorted(tensors)}
