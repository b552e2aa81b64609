"""The packed call: a whole request, or a whole reply, as one tensor of bytes.

Triton's Python backend spends Python time on each string and shared-memory work on each tensor. One UINT8 tensor avoids
both. It also lets one Triton model serve every signature, and lets tensors keep shapes that a config cannot express.

    4 bytes     the header's length, little-endian
    header      a JSON object. Its `tensors` lists [name, Triton type, shape, size in bytes, protobuf field]
    values      each tensor's, in that order, starting at a multiple of 16 bytes

Values are in Triton's layout, unless the protobuf field is not 0: they are then `ProtoStrings`.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from tritongate_core.strings import ProtoStrings
from tritongate_core.tensor import TRITON_DTYPES, Buffer, Tensor

INPUT, OUTPUT = "packed_call", "packed_reply"
"""The names of the Triton model's two tensors."""

_ALIGNMENT = 16
_PADDING = [bytes(size) for size in range(_ALIGNMENT)]
_encode_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class PackedCall(NamedTuple):
    signature: str
    inputs: Mapping[str, Tensor]
    outputs: tuple[str, ...] = ()
    """Empty for all of them."""
    rows: int = 0
    """The rows of every input if the call may be merged with others, else 0."""


PING = PackedCall("", {})
"""Is answered at once, with no outputs."""


class PackedReply(NamedTuple):
    outputs: Mapping[str, Tensor]
    seconds: float
    """How long the framework took for this call's share of the rows."""
    concurrency: int
    """How many calls the instance runs at once. By default that depends on its host's cores."""
    uptime: float
    """The seconds since the instance's process started to load the model."""


def encode_call(call: PackedCall) -> list[Buffer]:
    """In pieces, so that the caller can join them with its own framing and copy the values only once."""
    return _encode({"signature": call.signature, "outputs": call.outputs, "rows": call.rows}, call.inputs)


def decode_call(data: bytes) -> PackedCall:
    header, inputs = _decode(data)
    return PackedCall(header["signature"], inputs, tuple(header["outputs"]), header["rows"])


def encode_reply(reply: PackedReply) -> list[Buffer]:
    return _encode({"seconds": reply.seconds, "concurrency": reply.concurrency, "uptime": reply.uptime}, reply.outputs)


def decode_reply(data: bytes) -> PackedReply:
    header, outputs = _decode(data)
    return PackedReply(outputs, header["seconds"], header["concurrency"], header["uptime"])


def _encode(header: dict[str, Any], tensors: Mapping[str, Tensor]) -> list[Buffer]:
    header["tensors"] = described = []
    parts: list[Buffer] = [b""]
    for name, (dtype, shape, values) in tensors.items():
        field, data = (values.field, values.message) if isinstance(values, ProtoStrings) else (0, values)
        size = len(data)
        described.append((name, dtype.triton, shape, size, field))
        parts += (data, _PADDING[-size % _ALIGNMENT])
    text = _encode_json(header).encode()
    parts[0] = len(text).to_bytes(4, "little") + text + _PADDING[-(4 + len(text)) % _ALIGNMENT]
    return parts


def _decode(data: bytes) -> tuple[dict[str, Any], dict[str, Tensor]]:
    view = memoryview(data)
    end = 4 + int.from_bytes(view[:4], "little")
    header = json.loads(data[4:end].decode())
    tensors = {}
    for name, label, shape, size, field in header["tensors"]:
        start = end + -end % _ALIGNMENT
        end = start + size
        values = ProtoStrings(field, data[start:end]) if field else view[start:end]
        tensors[name] = Tensor(TRITON_DTYPES[label], tuple(shape), values)
    if end > len(view):
        raise ValueError("it is cut short")
    return header, tensors
