"""TensorFlow Serving's calls."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tritongate.client.description import Description, TensorInfo
from tritongate.client.endpoints import Call
from tritongate.client.errors import NotFoundError
from tritongate.client.urls import Target
from tritongate_core.errors import quote_all
from tritongate_core.manifest import DEFAULT_SIGNATURE
from tritongate_core.tensor import Tensor
from tritongate_core.wire import tensor_proto
from tritongate_core.wire.generated import tf_serving_pb2
from tritongate_core.wire.tf_serving import grpc_codec

_SERVICE = "/tensorflow.serving.PredictionService"


class TfServing:
    def __init__(self, target: Target) -> None:
        self._spec = grpc_codec.ModelSpec(target.service, "", target.version, target.label)

    def predict(self, signature: str, inputs: Mapping[str, Tensor], outputs: Sequence[str]) -> Call[dict[str, Tensor]]:
        body = grpc_codec.encode_request(self._spec._replace(signature=signature), inputs, outputs)
        return Call(
            f"{_SERVICE}/Predict", body, lambda reply: dict(sorted(grpc_codec.decode_response(reply)[1].items()))
        )

    def describe(self, signature: str) -> Call[Description]:
        name = signature or DEFAULT_SIGNATURE

        def read(reply: bytes) -> Description:
            signatures = tf_serving_pb2.MetadataResponse.FromString(reply).metadata["signature_def"].value.signature_def
            if name not in signatures:
                callable_ones = sorted(key for key in signatures if not key.startswith("__saved_model"))
                raise NotFoundError(f"there is no signature {name!r}; the model has {quote_all(callable_ones)}")
            return Description(name, _infos(signatures[name].inputs), _infos(signatures[name].outputs))

        request = tf_serving_pb2.MetadataRequest(model_spec=self._spec.as_message(), metadata_field=["signature_def"])
        return Call(f"{_SERVICE}/GetModelMetadata", request.SerializeToString(), read)


def _infos(tensors: Mapping[str, tf_serving_pb2.TensorInfo]) -> dict[str, TensorInfo]:
    def info(tensor: tf_serving_pb2.TensorInfo) -> TensorInfo:
        entry, shape = tensor_proto.BY_NUMBER.get(tensor.dtype), tensor.tensor_shape
        dims = None if shape.unknown_rank else tuple(dim.size for dim in shape.dim)
        return TensorInfo(entry.dtype.name if entry else f"dtype {tensor.dtype}", dims)

    return {name: info(tensors[name]) for name in sorted(tensors)}
