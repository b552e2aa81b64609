"""The packed call: a whole request, or a whole reply, as one tensor of bytes.

Triton's Python backend spends Python time on each string and shared-memory work on each tensor. One UINT8 tensor avoids
both. It also lets one Triton model serve every signature, and lets tensors keep shapes that a config cannot express.

    4 bytes     the header's length
    header      a JSON object. Its `tensors` lists [name, Triton type, rank, protobuf field]
    numbers     8 bytes each: the call's or the reply's own, and then each tensor's size in bytes and its shape
    values      each tensor's, in that order, starting at a multiple of 16 bytes

All of it is little-endian. Values are in Triton's layout, unless the protobuf field is not 0: they are then
`ProtoStrings`. The header holds nothing that changes with the rows, so each side writes or parses it only once.

A call's header also has `signature` and `outputs`. The own numbers are the other fields of PackedCall and PackedReply.
The input's first axis has the call's rows, so that Triton's batcher can count them. Its bytes are read flat.
"""

import functools
import json
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

from tritongate_core.strings import ProtoStrings
from tritongate_core.tensor import TRITON_DTYPES, Buffer, DType, Tensor, new_tensor

INPUT, OUTPUT = "packed_call", "packed_reply"
"""The names of the Triton model's two tensors."""

_ALIGNMENT = 16
_PADDING = [bytes(size) for size in range(_ALIGNMENT)]
_CALL_NUMBERS, _REPLY_NUMBERS = "Q", "dQd"  # As `struct` names the types of `rows`, and of a reply's three.
_CACHED_HEADERS = 256

_Described = tuple[tuple[str, DType, int, int], ...]
"""The name, type, rank and protobuf field of each tensor."""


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
    signature, inputs, outputs, rows = call
    return _encode((("signature", signature), ("outputs", outputs)), _CALL_NUMBERS, [rows], inputs)


def decode_call(data: bytes) -> PackedCall:
    header, (rows,), inputs = _decode(data, _CALL_NUMBERS)
    return PackedCall(header["signature"], inputs, tuple(header["outputs"]), rows)


def encode_reply(reply: PackedReply) -> list[Buffer]:
    outputs, *numbers = reply
    return _encode((), _REPLY_NUMBERS, numbers, outputs)


def decode_reply(data: bytes) -> PackedReply:
    _, numbers, outputs = _decode(data, _REPLY_NUMBERS)
    return PackedReply(outputs, *numbers)


def _encode(
    keys: tuple[tuple[str, object], ...], own_types: str, numbers: list[Any], tensors: Mapping[str, Tensor]
) -> list[Buffer]:
    described = []
    parts: list[Buffer] = [b""]
    for name, (dtype, shape, values) in tensors.items():
        field, data = (values.field, values.message) if isinstance(values, ProtoStrings) else (0, values)
        size = len(data)
        described.append((name, dtype, len(shape), field))
        numbers.append(size)
        numbers += shape
        parts += (data, _PADDING[-size % _ALIGNMENT])
    header, number_layout = _write_header(keys, own_types, tuple(described))
    parts[0] = header + number_layout.pack(*numbers)
    return parts


def _decode(data: bytes, own_types: str) -> tuple[Mapping[str, Any], tuple[Any, ...], dict[str, Tensor]]:
    end = 4 + int.from_bytes(data[:4], "little")
    header, described, number_layout = _read_header(data[4:end], own_types)
    numbers = number_layout.unpack_from(data, end)
    end += number_layout.size
    view, tensors, at = memoryview(data), {}, len(own_types)
    for name, dtype, rank, field in described:
        start = end + -end % _ALIGNMENT
        end = start + numbers[at]
        at += 1 + rank
        values = ProtoStrings(field, data[start:end]) if field else view[start:end]
        tensors[name] = new_tensor((dtype, numbers[at - rank : at], values))
    if end > len(data):
        raise ValueError("it is cut short")
    return header, numbers[: len(own_types)], tensors


@functools.lru_cache(maxsize=_CACHED_HEADERS)
def _write_header(
    keys: tuple[tuple[str, object], ...], own_types: str, described: _Described
) -> tuple[bytes, struct.Struct]:
    tensors = [(name, dtype.triton, rank, field) for name, dtype, rank, field in described]
    text = json.dumps({**dict(keys), "tensors": tensors}, separators=(",", ":")).encode()
    return len(text).to_bytes(4, "little") + text, _number_layout(len(text), own_types, described)


@functools.lru_cache(maxsize=_CACHED_HEADERS)
def _read_header(text: bytes, own_types: str) -> tuple[Mapping[str, Any], _Described, struct.Struct]:
    header = json.loads(text)
    described = tuple((name, TRITON_DTYPES[label], rank, field) for name, label, rank, field in header["tensors"])
    if any(rank < 0 for _, _, rank, _ in described):
        raise ValueError("a rank is negative")
    return header, described, _number_layout(len(text), own_types, described)


def _number_layout(header_size: int, own_types: str, described: _Described) -> struct.Struct:
    """It includes the padding before the first tensor's values."""
    count = sum(1 + rank for _, _, rank, _ in described)
    padding = -(4 + header_size + 8 * (len(own_types) + count)) % _ALIGNMENT
    return struct.Struct(f"<{own_types}{count}Q{padding}x")
