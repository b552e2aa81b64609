"""Encodes calls to TensorFlow Serving's REST API, and decodes its replies."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from tritongate.client.calls import Description, PreparedCall, TensorInfo, Tensors
from tritongate.client.tf_serving import as_tensors, find_signature, serialized_examples
from tritongate.client.transport import TransportReply
from tritongate.client.urls import PREDICT, CallTarget
from tritongate_core.manifest import DEFAULT_SIGNATURE
from tritongate_core.wire import tensor_proto
from tritongate_core.wire.tf_serving import rest_codec

_TYPE_NAMES = {entry.label: entry.dtype.name for entry in tensor_proto.BY_NUMBER.values()}


class TfServingRestCalls:
    def __init__(self, target: CallTarget) -> None:
        self._call = target.call
        self._output_names: dict[str, list[str]] = {}
        """For each signature that was described. A reply does not name its only output."""

    def predict(self, signature: str, inputs: Tensors, outputs: Sequence[str]) -> PreparedCall[Tensors]:
        def decode(reply: TransportReply) -> Tensors:
            arrays = rest_codec.decode_reply(reply.body, self._call)
            names = self._output_names.get(signature, outputs)
            if self._call == PREDICT and len(arrays) == len(names) == 1:
                arrays = dict(zip(names, arrays.values(), strict=True))
            return as_tensors(arrays, outputs)

        if self._call == PREDICT:
            return PreparedCall(f":{PREDICT}", rest_codec.encode_inputs(signature, inputs), decode)
        body = rest_codec.encode_examples(signature, serialized_examples(self._call, inputs))
        return PreparedCall(f":{self._call}", body, decode)

    def describe(self, signature: str) -> PreparedCall[Description]:
        name = signature or DEFAULT_SIGNATURE

        def decode(reply: TransportReply) -> Description:
            try:
                found = find_signature(json.loads(reply.body)["metadata"]["signature_def"]["signature_def"], name)
                description = Description(name, _infos(found.get("inputs", {})), _infos(found.get("outputs", {})))
            except (ValueError, KeyError, TypeError, AttributeError):
                raise ValueError("it is not a model's metadata") from None
            self._output_names[signature] = list(description.outputs)
            return description

        return PreparedCall("/metadata", None, decode)


def _infos(tensors: Mapping[str, Any]) -> dict[str, TensorInfo]:
    def info(tensor: Mapping[str, Any]) -> TensorInfo:
        shape = tensor.get("tensor_shape", {})
        dims = None if shape.get("unknown_rank") else tuple(int(dim.get("size", 0)) for dim in shape.get("dim", ()))
        return TensorInfo(_TYPE_NAMES.get(tensor["dtype"], str(tensor["dtype"])), dims)

    return {name: info(tensors[name]) for name in sorted(tensors)}
