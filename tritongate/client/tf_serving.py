"""Encodes gRPC calls to TensorFlow Serving, and decodes its replies."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from tritongate.client.calls import Description, PreparedCall, TensorInfo, Tensors, select_outputs
from tritongate.client.errors import InputError, NotFoundError
from tritongate.client.transport import TransportReply
from tritongate.client.urls import CLASSIFY, PREDICT, CallTarget
from tritongate_core.errors import quote_all
from tritongate_core.manifest import DEFAULT_SIGNATURE
from tritongate_core.strings import unpack_strings
from tritongate_core.tensor import NUMPY_DTYPES, STRING, Arrays, from_array
from tritongate_core.wire import tensor_proto
from tritongate_core.wire.generated import tf_serving_pb2
from tritongate_core.wire.tf_serving import grpc_codec

_T = TypeVar("_T")
_SERVICE = "/tensorflow.serving.PredictionService"


class TfServingCalls:
    def __init__(self, target: CallTarget) -> None:
        self._spec = grpc_codec.ModelSpec(target.service, "", target.version, target.label)
        self._call = target.call

    def predict(self, signature: str, inputs: Tensors, outputs: Sequence[str]) -> PreparedCall[Tensors]:
        if self._call != PREDICT:
            return self._run_examples(signature, inputs, outputs)

        def decode(reply: TransportReply) -> Tensors:
            return dict(sorted(grpc_codec.decode_response(reply.body)[1].items()))

        body = grpc_codec.encode_request(self._spec._replace(signature=signature), inputs, outputs)
        return PreparedCall(f"{_SERVICE}/Predict", body, decode)

    def _run_examples(self, signature: str, inputs: Tensors, outputs: Sequence[str]) -> PreparedCall[Tensors]:
        def decode(reply: TransportReply) -> Tensors:
            read = grpc_codec.decode_classify if self._call == CLASSIFY else grpc_codec.decode_regress
            return as_tensors(read(reply.body), outputs)

        request = tf_serving_pb2.ExamplesRequest(model_spec=self._spec._replace(signature=signature).as_message())
        request.input.example_list.examples.extend(serialized_examples(self._call, inputs))
        return PreparedCall(f"{_SERVICE}/{self._call.title()}", request.SerializeToString(), decode)

    def describe(self, signature: str) -> PreparedCall[Description]:
        name = signature or DEFAULT_SIGNATURE

        def decode(reply: TransportReply) -> Description:
            metadata = tf_serving_pb2.MetadataResponse.FromString(reply.body).metadata
            found = find_signature(metadata["signature_def"].value.signature_def, name)
            return Description(name, _infos(found.inputs), _infos(found.outputs))

        request = tf_serving_pb2.MetadataRequest(model_spec=self._spec.as_message(), metadata_field=["signature_def"])
        return PreparedCall(f"{_SERVICE}/GetModelMetadata", request.SerializeToString(), decode)


def serialized_examples(call: str, inputs: Tensors) -> list[bytes]:
    """The input of a classify or regress signature."""
    match list(inputs.values()):
        case [tensor] if tensor.dtype is STRING and len(tensor.shape) < 2:
            return unpack_strings(tensor.data)
    raise InputError(
        f':{call} takes a list of serialized tf.Examples, or a file like {{"examples": [{{"age": 30}}]}}; '
        f"for other inputs, leave :{call} out of the URL"
    )


def as_tensors(arrays: Arrays, outputs: Sequence[str]) -> Tensors:
    """For a call that cannot carry the output filter."""
    selected = select_outputs(dict(sorted(arrays.items())), outputs, "signature")
    return {name: from_array(array, NUMPY_DTYPES[array.dtype]) for name, array in selected.items()}


def find_signature(signatures: Mapping[str, _T], name: str) -> _T:
    if name not in signatures:
        known = sorted(key for key in signatures if not key.startswith("__saved_model"))
        raise NotFoundError(f"there is no signature {name!r}; the model has {quote_all(known)}")
    return signatures[name]


def _infos(tensors: Mapping[str, tf_serving_pb2.TensorInfo]) -> dict[str, TensorInfo]:
    def info(tensor: tf_serving_pb2.TensorInfo) -> TensorInfo:
        entry, shape = tensor_proto.BY_NUMBER.get(tensor.dtype), tensor.tensor_shape
        dims = None if shape.unknown_rank else tuple(dim.size for dim in shape.dim)
        return TensorInfo(entry.dtype.name if entry else f"dtype {tensor.dtype}", dims)

    return {name: info(tensors[name]) for name in sorted(tensors)}
