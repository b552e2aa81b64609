"""Caches where the floats lie in a request, so that the next request with that layout needs no parsing and no copy.

A service's requests mostly differ only in their values. A packed run of floats is opaque to protobuf, so a body that
equals a known one everywhere outside those runs has the same names, types and shapes.

This needs a small protobuf scanner of our own, because protobuf does not report offsets. It is kept for a measured
gain: a cached layout is decoded in 1 µs at any size, where protobuf takes 4 µs for 3 KB, 25 µs for 600 KB, and 56 ms
and two more copies in memory for 60 MB.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tritongate_core.tensor import DTYPES, DType, Tensor

_VALUE_FIELDS = {DTYPES["float32"]: 3, DTYPES["float64"]: 4}
_MAX_LAYOUTS = 512
_MAX_FIXED_BYTES = 2048  # bytes outside the values
_VARINT, _DELIMITED = 0, 2


class EasRequest(NamedTuple):
    signature: str
    inputs: Mapping[str, Tensor]
    output_filter: tuple[str, ...]


class _Layout(NamedTuple):
    fixed: list[tuple[bytes, int]]
    """The bytes around the values, with their offsets."""
    tensors: list[tuple[str, DType, tuple[int, ...], slice]]
    signature: str
    output_filter: tuple[str, ...]


_layouts: dict[int, _Layout] = {}  # by the body's length


def decode_if_known(body: bytes) -> EasRequest | None:
    layout = _layouts.get(len(body))
    if layout is None:
        return None
    fixed, tensors, signature, output_filter = layout
    for piece, offset in fixed:
        if not body.startswith(piece, offset):
            return None
    view = memoryview(body)
    inputs = {}
    for name, dtype, shape, span in tensors:
        inputs[name] = Tensor(dtype, shape, view[span])
    return EasRequest(signature, inputs, output_filter)


def remember(body: bytes, request: EasRequest) -> None:
    """`request` is what protobuf made of `body`. Only a request of floats, each in one run, is cached."""
    inputs = request.inputs
    if any(tensor.dtype not in _VALUE_FIELDS for tensor in inputs.values()):
        return
    if len(body) - sum(len(tensor.data) for tensor in inputs.values()) > _MAX_FIXED_BYTES:
        return
    try:
        tensors = [_locate(body, span, inputs) for number, span in _fields(body, slice(0, len(body))) if number == 2]
    except ValueError:
        return
    if len(tensors) != len(inputs):
        return
    starts = [0, *(span.stop for *_, span in tensors)]
    stops = [*(span.start for *_, span in tensors), len(body)]
    fixed = [(body[start:stop], start) for start, stop in zip(starts, stops, strict=True) if stop > start]
    if len(_layouts) >= _MAX_LAYOUTS:
        _layouts.clear()
    _layouts[len(body)] = _Layout(fixed, tensors, request.signature, request.output_filter)


def _locate(body: bytes, entry: slice, inputs: Mapping[str, Tensor]) -> tuple[str, DType, tuple[int, ...], slice]:
    """Raises ValueError unless the map entry is a key and then a tensor whose values are one packed run."""
    (first, key), (second, array) = _fields(body, entry)
    name = body[key].decode()
    if (first, second) != (1, 2) or name not in inputs:
        raise ValueError
    dtype, shape, data = inputs[name]
    (values,) = (span for number, span in _fields(body, array) if number == _VALUE_FIELDS[dtype])
    if values.stop - values.start != len(data):
        raise ValueError
    return name, dtype, shape, values


def _fields(body: bytes, message: slice) -> Iterator[tuple[int, slice]]:
    """The length-delimited fields of a message that protobuf has already accepted."""
    position = message.start
    while position < message.stop:
        tag, position = _varint(body, position)
        if tag & 7 not in (_VARINT, _DELIMITED):
            raise ValueError
        value, position = _varint(body, position)
        if tag & 7 == _DELIMITED:
            yield tag >> 3, slice(position, position + value)
            position += value


def _varint(body: bytes, position: int) -> tuple[int, int]:
    value = shift = 0
    while True:
        byte = body[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
        shift += 7
