"""The calls to TensorFlow Serving, over gRPC and REST."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf.json_format import MessageToDict

from tritongate.client.calls import Description, PreparedCall, TensorInfo, Tensors, accepted
from tritongate.client.errors import InputError, NotFoundError
from tritongate.client.urls import PREDICT, CallTarget
from tritongate_core.compare import replies
from tritongate_core.compare.answers import Answer, Outputs
from tritongate_core.compare.replies import RawReply
from tritongate_core.errors import quote_all
from tritongate_core.manifest import DEFAULT_SIGNATURE
from tritongate_core.strings import unpack_strings
from tritongate_core.tensor import STRING
from tritongate_core.wire import tensor_proto
from tritongate_core.wire.generated import tf_serving_pb2
from tritongate_core.wire.tf_serving import grpc_codec, rest_codec

_SERVICE = "/tensorflow.serving.PredictionService"
_TYPE_NAMES = {
    key: entry.dtype.name for number, entry in tensor_proto.BY_NUMBER.items() for key in (number, entry.label)
}


class TfServingGrpcCalls:
    def __init__(self, target: CallTarget) -> None:
        self._spec = grpc_codec.ModelSpec(target.service, "", target.version, target.label)
        self._call = target.call

    def predict(self, signature: str, inputs: Tensors, outputs: Sequence[str]) -> PreparedCall[Answer]:
        spec, method = self._spec._replace(signature=signature), self._call.title()
        if self._call == PREDICT:
            body = grpc_codec.encode_request(spec, inputs, outputs)
        else:
            request = tf_serving_pb2.ExamplesRequest(model_spec=spec.as_message())
            request.input.example_list.examples.extend(_serialized_examples(self._call, inputs))
            body = request.SerializeToString()

        def read(reply: RawReply) -> Answer:
            return accepted(replies.read_tf_serving_grpc(reply, method, None), () if self._call == PREDICT else outputs)

        return PreparedCall(f"{_SERVICE}/{method}", body, read)

    def describe(self, signature: str) -> PreparedCall[Description]:
        def read(reply: RawReply) -> Description:
            metadata = tf_serving_pb2.MetadataResponse.FromString(replies.grpc_message(reply)).metadata
            as_json = MessageToDict(metadata["signature_def"].value, preserving_proto_field_name=True)
            return _description(as_json.get("signature_def", {}), signature)

        request = tf_serving_pb2.MetadataRequest(model_spec=self._spec.as_message(), metadata_field=["signature_def"])
        return PreparedCall(f"{_SERVICE}/GetModelMetadata", request.SerializeToString(), read)


class TfServingRestCalls:
    def __init__(self, target: CallTarget) -> None:
        self._call = target.call
        self._output_names: dict[str, list[str]] = {}
        """For each signature that was described. A reply does not name its only output."""

    def predict(self, signature: str, inputs: Tensors, outputs: Sequence[str]) -> PreparedCall[Answer]:
        def named(arrays: Outputs) -> Outputs:
            names = self._output_names.get(signature, outputs)
            is_unnamed = self._call == PREDICT and len(arrays) == len(names) == 1
            return dict(zip(names, arrays.values(), strict=True)) if is_unnamed else arrays

        def read(reply: RawReply) -> Answer:
            return accepted(replies.read_tf_serving_rest(reply, self._call, None).map_outputs(named), outputs)

        if self._call == PREDICT:
            return PreparedCall(f":{PREDICT}", rest_codec.encode_inputs(signature, inputs), read)
        body = rest_codec.encode_examples(signature, _serialized_examples(self._call, inputs))
        return PreparedCall(f":{self._call}", body, read)

    def describe(self, signature: str) -> PreparedCall[Description]:
        def read(reply: RawReply) -> Description:
            try:
                metadata = json.loads(replies.http_body(reply))["metadata"]
                description = _description(metadata["signature_def"]["signature_def"], signature)
            except (ValueError, KeyError, TypeError, AttributeError):
                raise ValueError("it is not a model's metadata") from None
            self._output_names[signature] = list(description.outputs)
            return description

        return PreparedCall("/metadata", None, read)


def _serialized_examples(call: str, inputs: Tensors) -> list[bytes]:
    """The input of a classify or regress signature."""
    match list(inputs.values()):
        case [tensor] if tensor.dtype is STRING and len(tensor.shape) < 2:
            return unpack_strings(tensor.data)
    raise InputError(
        f':{call} takes a list of serialized tf.Examples, or a file like {{"examples": [{{"age": 30}}]}}; '
        f"for other inputs, leave :{call} out of the URL"
    )


def _description(signatures: Mapping[str, Any], signature: str) -> Description:
    """From a model's SignatureDefs as JSON."""
    if (name := signature or DEFAULT_SIGNATURE) not in signatures:
        known = sorted(key for key in signatures if not key.startswith("__saved_model"))
        raise NotFoundError(f"there is no signature {name!r}; the model has {quote_all(known)}")
    return Description(name, _infos(signatures[name].get("inputs", {})), _infos(signatures[name].get("outputs", {})))


def _infos(tensors: Mapping[str, Any]) -> dict[str, TensorInfo]:
    def info(tensor: Mapping[str, Any]) -> TensorInfo:
        dtype, shape = tensor.get("dtype", 0), tensor.get("tensor_shape", {})
        dims = None if shape.get("unknown_rank") else tuple(int(dim.get("size", 0)) for dim in shape.get("dim", ()))
        return TensorInfo(_TYPE_NAMES.get(dtype, f"dtype {dtype}"), dims)

    return {name: info(tensors[name]) for name in sorted(tensors)}
