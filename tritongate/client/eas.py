"""EAS's calls."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import urlencode

from tritongate.client.description import Description, TensorInfo
from tritongate.client.endpoints import Call
from tritongate.client.errors import InputError, NotFoundError
from tritongate.client.outputs import pick
from tritongate_core.tensor import Tensor
from tritongate_core.wire.eas import onnx_body, tf_body
from tritongate_core.wire.eas.frames import EasRequest


class Eas:
    def __init__(self, *, onnx: bool) -> None:
        self._onnx = onnx

    def predict(self, signature: str, inputs: Mapping[str, Tensor], outputs: Sequence[str]) -> Call[dict[str, Tensor]]:
        if self._onnx and signature:
            raise InputError("an ONNX body cannot name a signature; leave it out")
        if self._onnx:
            body = onnx_body.encode_request(inputs)
        else:
            body = tf_body.encode_request(EasRequest(signature, inputs, tuple(outputs)))
        if not body:
            raise InputError("the request is empty, which asks EAS for a description; give inputs, or a signature")

        def read(reply: bytes) -> dict[str, Tensor]:
            tensors = onnx_body.decode_response(reply) if self._onnx else tf_body.decode_response(reply)
            if not tensors:
                raise ValueError("it holds no output")
            return pick(tensors, outputs, "service") if self._onnx else tensors

        return Call("", body, read)

    def describe(self, signature: str) -> Call[Description]:
        def read(reply: bytes) -> Description:
            try:
                value = json.loads(reply)
                found = Description(value["signature_name"], _infos(value["inputs"]), _infos(value["outputs"]))
            except (ValueError, KeyError, TypeError):
                raise ValueError("it is not an EAS service's description") from None
            if signature not in ("", found.signature):  # EAS itself describes one signature, whatever is asked.
                raise NotFoundError(f"the service describes only its signature {found.signature!r}")
            return found

        return Call(urlencode({"signature_name": signature}) if signature else "", None, read)


def _infos(tensors: Sequence[Mapping[str, Any]]) -> dict[str, TensorInfo]:
    def info(label: str, shape: Sequence[int] | None) -> TensorInfo:
        dtype = tf_body.labelled_type(label)
        return TensorInfo(dtype.name if dtype else str(label), None if shape is None else tuple(map(int, shape)))

    return {tensor["name"]: info(tensor["type"], tensor.get("shape")) for tensor in tensors}
