"""Encodes a prediction, or a request for a description, in each protocol. Nothing here does I/O or keeps state."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar
from urllib.parse import quote, urlencode

from google.protobuf.json_format import MessageToDict

from tritongate.client import errors
from tritongate.client.inputs import Description, TensorInfo
from tritongate.client.urls import EAS, PREDICT, CallTarget
from tritongate_core.compare import replies
from tritongate_core.compare.answers import Answer, CallFailure, Outputs
from tritongate_core.compare.replies import RawReply
from tritongate_core.errors import quote_all
from tritongate_core.manifest import DEFAULT_SIGNATURE, Policy
from tritongate_core.strings import unpack_strings
from tritongate_core.tensor import STRING, Tensor
from tritongate_core.wire import tensor_proto
from tritongate_core.wire.eas import EasRequest
from tritongate_core.wire.eas.bodies import BODIES
from tritongate_core.wire.generated import tf_serving_pb2
from tritongate_core.wire.mindspore import grpc_codec as mindspore_grpc
from tritongate_core.wire.mindspore import rest_codec as mindspore_rest
from tritongate_core.wire.mindspore.instance_values import to_value
from tritongate_core.wire.tf_serving import grpc_codec, rest_codec

_T = TypeVar("_T")
_Tensors = Mapping[str, Tensor]
_TF_SERVING = "/tensorflow.serving.PredictionService"
_TYPE_NAMES = {
    key: entry.dtype.name for number, entry in tensor_proto.BY_NUMBER.items() for key in (number, entry.label)
}
_ABOUT_THE_SERVICE = (errors.NotFoundError, errors.UnavailableError, errors.OverloadedError)


class PreparedCall(NamedTuple, Generic[_T]):
    """An encoded request that any endpoint can be sent, and the function that reads its reply."""

    route: str
    body: bytes | None
    read: Callable[[RawReply], _T]
    """Raises ClientError if the call failed as a whole."""


@errors.encoding_request()
def predict(
    target: CallTarget, signature: str, inputs: _Tensors, outputs: Sequence[str], description: Description | None
) -> PreparedCall[Answer]:
    """For EAS and TensorFlow Serving. A REST reply does not name its only output, so the `description` does."""
    if target.protocol == EAS:
        return _predict_eas(target, signature, inputs, outputs)
    if target.rest:
        return _predict_rest(target, signature, inputs, outputs, list(description.outputs if description else outputs))
    return _predict_grpc(target, signature, inputs, outputs)


def _predict_eas(target: CallTarget, signature: str, inputs: _Tensors, outputs: Sequence[str]) -> PreparedCall[Answer]:
    policy, body_format = Policy(eas_body=target.eas_body), BODIES[target.eas_body]
    if target.by_position and signature:
        raise errors.InputError(f"{body_format.title} cannot name a signature; leave it out")
    body = body_format.encode_request(EasRequest(signature, inputs, tuple(outputs)))
    if not body:
        raise errors.InputError("the request is empty, which asks EAS for a description; give inputs, or a signature")
    selected = outputs if target.by_position else ()
    return PreparedCall("", body, lambda reply: _accepted(replies.read_eas(reply, policy, None, outputs), selected))


def _predict_grpc(target: CallTarget, signature: str, inputs: _Tensors, outputs: Sequence[str]) -> PreparedCall[Answer]:
    spec, method = grpc_codec.ModelSpec(target.service, signature, target.version, target.label), target.call.title()
    if target.call == PREDICT:
        body = grpc_codec.encode_request(spec, inputs, outputs)
    else:
        request = tf_serving_pb2.ExamplesRequest(model_spec=spec.as_message())
        request.input.example_list.examples.extend(_serialized_examples(target.call, inputs))
        body = request.SerializeToString()

    def read(reply: RawReply) -> Answer:
        return _accepted(replies.read_tf_serving_grpc(reply, method, None), () if target.call == PREDICT else outputs)

    return PreparedCall(f"{_TF_SERVING}/{method}", body, read)


def _predict_rest(
    target: CallTarget, signature: str, inputs: _Tensors, outputs: Sequence[str], names: Sequence[str]
) -> PreparedCall[Answer]:
    def named(arrays: Outputs) -> Outputs:
        is_unnamed = target.call == PREDICT and len(arrays) == len(names) == 1
        return dict(zip(names, arrays.values(), strict=True)) if is_unnamed else arrays

    def read(reply: RawReply) -> Answer:
        return _accepted(replies.read_tf_serving_rest(reply, target.call, None).map_outputs(named), outputs)

    if target.call == PREDICT:
        return PreparedCall(f":{PREDICT}", rest_codec.encode_inputs(signature, inputs), read)
    body = rest_codec.encode_examples(signature, _serialized_examples(target.call, inputs))
    return PreparedCall(f":{target.call}", body, read)


def _serialized_examples(call: str, inputs: _Tensors) -> list[bytes]:
    """The input of a classify or regress signature."""
    match list(inputs.values()):
        case [tensor] if tensor.dtype is STRING and len(tensor.shape) < 2:
            return unpack_strings(tensor.data)
    raise errors.InputError(
        f':{call} takes a list of serialized tf.Examples, or a file like {{"examples": [{{"age": 30}}]}}; '
        f"for other inputs, leave :{call} out of the URL"
    )


@errors.encoding_request()
def predict_instances(
    target: CallTarget, method: str, instances: Sequence[Mapping[str, Any]], outputs: Sequence[str]
) -> PreparedCall[Answer]:
    """For MindSpore Serving."""
    if not (method or target.method):
        form = (
            f"http://HOST:PORT/model/{target.service}:" if target.rest else f"mindspore://HOST:PORT/{target.service}/"
        )
        raise errors.InputError(f"name the method, as in {form}METHOD")
    if not all(isinstance(instance, Mapping) and all(instance) for instance in instances):
        raise errors.InputError("give each input its name: MindSpore Serving does not describe its methods")
    values = [{name: to_value(name, value) for name, value in instance.items()} for instance in instances]

    def read(reply: RawReply) -> Answer:
        answer = (replies.read_mindspore_rest if target.rest else replies.read_mindspore_grpc)(reply, None)
        match answer.parts:
            case [CallFailure() as failure]:  # A refused request looks like instances that all failed alike.
                if isinstance(error := errors.error_for(failure), _ABOUT_THE_SERVICE) or not answer.by_instance:
                    raise error
                return dataclasses.replace(answer, parts=[failure] * len(values))
            case parts if len(parts) != len(values):
                raise ValueError(f"it holds {len(parts)} instances for the {len(values)} that were sent")
        return answer.map_outputs(lambda found: select_outputs(found, outputs, "method"))

    spec = mindspore_grpc.ServableSpec(target.service, method or target.method, target.version or 0)
    if target.rest:
        return PreparedCall(f":{quote(spec.method, safe='')}", mindspore_rest.encode_request(values), read)
    return PreparedCall(mindspore_grpc.PREDICT, mindspore_grpc.encode_request(spec, values), read)


def _accepted(answer: Answer, output_filter: Sequence[str]) -> Answer:
    """Raises the error of a call that failed. Give an `output_filter` if the request could not carry it."""
    if isinstance(failure := answer.parts[0], CallFailure):
        raise errors.error_for(failure)
    return answer.map_outputs(lambda outputs: select_outputs(outputs, output_filter, "signature"))


def select_outputs(outputs: Mapping[str, _T], names: Sequence[str], owner: str) -> dict[str, _T]:
    """The output filter, for protocols whose requests cannot carry one. Empty `names` selects every output."""
    if unknown := set(names).difference(outputs):
        raise errors.NotFoundError(f"there is no output {min(unknown)!r}; the {owner} gives {list(outputs)}")
    return {name: outputs[name] for name in names or outputs}


@errors.encoding_request()
def describe(target: CallTarget, signature: str) -> PreparedCall[Description]:
    """For EAS and TensorFlow Serving."""
    if target.protocol == EAS:
        query = "?" + urlencode({"signature_name": signature}) if signature else ""
        return PreparedCall(query, None, lambda reply: _read_eas_description(reply, signature))
    if target.rest:
        return PreparedCall("/metadata", None, lambda reply: _read_metadata(reply, signature, rest=True))
    spec = grpc_codec.ModelSpec(target.service, "", target.version, target.label).as_message()
    body = tf_serving_pb2.MetadataRequest(model_spec=spec, metadata_field=["signature_def"]).SerializeToString()
    route = f"{_TF_SERVING}/GetModelMetadata"
    return PreparedCall(route, body, lambda reply: _read_metadata(reply, signature, rest=False))


def _read_eas_description(reply: RawReply, signature: str) -> Description:
    def info(label: str, shape: Sequence[int] | None) -> TensorInfo:
        return TensorInfo(_TYPE_NAMES.get(label, str(label)), None if shape is None else tuple(map(int, shape)))

    def infos(role: str) -> dict[str, TensorInfo]:
        return {tensor["name"]: info(tensor["type"], tensor.get("shape")) for tensor in value[role]}

    try:
        value = json.loads(replies.http_body(reply))
        found = Description(value["signature_name"], infos("inputs"), infos("outputs"))
    except (ValueError, KeyError, TypeError):
        raise ValueError("it is not an EAS service's description") from None
    if signature not in ("", found.signature):  # The real EAS ignores which signature is asked for.
        raise errors.NotFoundError(f"the service describes only its signature {found.signature!r}")
    return found


def _read_metadata(reply: RawReply, signature: str, *, rest: bool) -> Description:
    """TensorFlow Serving's SignatureDefs are read in their JSON form, over gRPC too."""

    def info(tensor: Mapping[str, Any]) -> TensorInfo:
        dtype, shape = tensor.get("dtype", 0), tensor.get("tensor_shape", {})
        dims = None if shape.get("unknown_rank") else tuple(int(dim.get("size", 0)) for dim in shape.get("dim", ()))
        return TensorInfo(_TYPE_NAMES.get(dtype, f"dtype {dtype}"), dims)

    def infos(role: str) -> dict[str, TensorInfo]:
        return {key: info(tensor) for key, tensor in sorted(signatures[name].get(role, {}).items())}

    body = replies.http_body(reply) if rest else replies.grpc_message(reply)
    try:
        if rest:
            signatures = json.loads(body)["metadata"]["signature_def"]["signature_def"]
        else:
            metadata = tf_serving_pb2.MetadataResponse.FromString(body).metadata["signature_def"].value
            signatures = MessageToDict(metadata, preserving_proto_field_name=True).get("signature_def", {})
        if (name := signature or DEFAULT_SIGNATURE) not in signatures:
            known = sorted(key for key in signatures if not key.startswith("__saved_model"))
            raise errors.NotFoundError(f"there is no signature {name!r}; the model has {quote_all(known)}")
        return Description(name, infos("inputs"), infos("outputs"))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ValueError("it is not a model's metadata") from None
