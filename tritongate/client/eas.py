"""Encodes calls to EAS, and decodes its replies."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

from tritongate.client.calls import Description, PreparedCall, TensorInfo, Tensors, select_outputs
from tritongate.client.errors import InputError, NotFoundError
from tritongate.client.transport import RawReply
from tritongate_core.wire.eas import EasRequest, onnx_body, tf_body


@dataclass(frozen=True)
class EasCalls:
    onnx: bool

    def predict(self, signature: str, inputs: Tensors, outputs: Sequence[str]) -> PreparedCall[Tensors]:
        if self.onnx and signature:
            raise InputError("an ONNX body cannot name a signature; leave it out")
        if self.onnx:
            body = onnx_body.encode_request(inputs)
        else:
            body = tf_body.encode_request(EasRequest(signature, inputs, tuple(outputs)))
        if not body:
            raise InputError("the request is empty, which asks EAS for a description; give inputs, or a signature")

        def decode(reply: RawReply) -> Tensors:
            tensors = (onnx_body if self.onnx else tf_body).decode_response(reply.body)
            if not tensors:
                raise ValueError("it holds no output")
            return select_outputs(tensors, outputs, "service") if self.onnx else tensors

        return PreparedCall("", body, decode)

    def describe(self, signature: str) -> PreparedCall[Description]:
        def decode(reply: RawReply) -> Description:
            try:
                value = json.loads(reply.body)
                found = Description(value["signature_name"], _infos(value["inputs"]), _infos(value["outputs"]))
            except (ValueError, KeyError, TypeError):
                raise ValueError("it is not an EAS service's description") from None
            if signature not in ("", found.signature):  # The real EAS ignores which signature is asked for.
                raise NotFoundError(f"the service describes only its signature {found.signature!r}")
            return found

        return PreparedCall(urlencode({"signature_name": signature}) if signature else "", None, decode)


def _infos(tensors: Sequence[Mapping[str, Any]]) -> dict[str, TensorInfo]:
    def info(label: str, shape: Sequence[int] | None) -> TensorInfo:
        dtype = tf_body.labelled_type(label)
        return TensorInfo(dtype.name if dtype else str(label), None if shape is None else tuple(map(int, shape)))

    return {tensor["name"]: info(tensor["type"], tensor.get("shape")) for tensor in tensors}
