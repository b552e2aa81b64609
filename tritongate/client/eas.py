"""Encodes calls to EAS, and decodes its replies."""

import importlib.util
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

from tritongate.client.calls import Description, PreparedCall, TensorInfo, Tensors, select_outputs
from tritongate.client.errors import InputError, NotFoundError
from tritongate.client.transport import TransportReply
from tritongate_core.wire.eas import EasRequest, tf_body
from tritongate_core.wire.eas.bodies import EasBody

_OWN_CODECS = ("zstd", "lz4", "snappy")  # urllib3 undoes gzip and deflate.
_MAX_REPLY_BYTES = 2**31 - 1  # Protobuf's limit.


@dataclass(frozen=True)
class EasCalls:
    body_format: EasBody

    def predict(self, signature: str, inputs: Tensors, outputs: Sequence[str]) -> PreparedCall[Tensors]:
        body_format = self.body_format
        if body_format.by_position and signature:
            raise InputError(f"{body_format.title} cannot name a signature; leave it out")
        body = body_format.encode_request(EasRequest(signature, inputs, tuple(outputs)))
        if not body:
            raise InputError("the request is empty, which asks EAS for a description; give inputs, or a signature")

        def decode(reply: TransportReply) -> Tensors:
            tensors = body_format.decode_response(_decompressed(reply), outputs)
            if not tensors:
                raise ValueError("it holds no output")
            return select_outputs(tensors, outputs, "service") if body_format.by_position else tensors

        return PreparedCall("", body, decode)

    def describe(self, signature: str) -> PreparedCall[Description]:
        def decode(reply: TransportReply) -> Description:
            try:
                value = json.loads(reply.body)
                found = Description(value["signature_name"], _infos(value["inputs"]), _infos(value["outputs"]))
            except (ValueError, KeyError, TypeError):
                raise ValueError("it is not an EAS service's description") from None
            if signature not in ("", found.signature):  # The real EAS ignores which signature is asked for.
                raise NotFoundError(f"the service describes only its signature {found.signature!r}")
            return found

        return PreparedCall("?" + urlencode({"signature_name": signature}) if signature else "", None, decode)


def _decompressed(reply: TransportReply) -> bytes:
    if reply.encoding not in _OWN_CODECS:
        return reply.body
    if not importlib.util.find_spec("cramjam"):
        raise ValueError(f"it is compressed with {reply.encoding}, which needs: pip install cramjam")
    from tritongate_core.wire import compression

    return compression.decompress(reply.encoding, reply.body, _MAX_REPLY_BYTES)


def _infos(tensors: Sequence[Mapping[str, Any]]) -> dict[str, TensorInfo]:
    def info(label: str, shape: Sequence[int] | None) -> TensorInfo:
        dtype = tf_body.labelled_type(label)
        return TensorInfo(dtype.name if dtype else str(label), None if shape is None else tuple(map(int, shape)))

    return {tensor["name"]: info(tensor["type"], tensor.get("shape")) for tensor in tensors}
