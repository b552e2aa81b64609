"""TensorFlow's TensorProto, with its own decoding rules and no Python loop over numbers."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet
from numpy.typing import NDArray

from tritongate_core.errors import InvalidTensorError, TooLargeError, quote
from tritongate_core.strings import ProtoStrings, pack_strings, unpack_strings
from tritongate_core.tensor import (
    DTYPES,
    OBJECT_BYTES,
    STRING,
    Buffer,
    DType,
    Tensor,
    element_count,
    new_tensor,
    raw_bytes,
)
from tritongate_core.wire import varints
from tritongate_core.wire.generated import tf_serving_pb2
from tritongate_core.wire.known_layouts import KnownLayouts


class TensorType(NamedTuple):
    number: int
    label: str
    dtype: DType
    field: str


_TYPES = [
    TensorType(number, f"DT_{label}", DTYPES[name], f"{field}_val")
    for number, label, name, field in (
        (1, "FLOAT", "float32", "float"),
        (2, "DOUBLE", "float64", "double"),
        (3, "INT32", "int32", "int"),
        (4, "UINT8", "uint8", "int"),
        (5, "INT16", "int16", "int"),
        (6, "INT8", "int8", "int"),
        (7, "STRING", "string", "string"),
        (9, "INT64", "int64", "int64"),
        (10, "BOOL", "bool", "bool"),
        (11, "QINT8", "qint8", "int"),
        (12, "QUINT8", "quint8", "int"),
        (13, "QINT32", "qint32", "int"),
        (14, "BFLOAT16", "bfloat16", "half"),
        (15, "QINT16", "qint16", "int"),
        (16, "QUINT16", "quint16", "int"),
        (17, "UINT16", "uint16", "int"),
        (19, "HALF", "float16", "half"),
        (22, "UINT32", "uint32", "uint32"),
        (23, "UINT64", "uint64", "uint64"),
    )
]
BY_NUMBER = {entry.number: entry for entry in _TYPES}
BY_DTYPE = {entry.dtype: entry for entry in _TYPES}
_FIELD_NUMBERS = {field.name: field.number for field in tf_serving_pb2.TensorProto.DESCRIPTOR.fields}
_STRING_FIELD = _FIELD_NUMBERS["string_val"]
_BFLOAT16 = DTYPES["bfloat16"]
_CONTENT_FIELD = _FIELD_NUMBERS["tensor_content"]
RAW_IN_TYPED_FIELD = frozenset({DTYPES["float32"], DTYPES["float64"]})
RAW_IN_CONTENT = frozenset(DTYPES.values()) - {DTYPES["bool"], _BFLOAT16, STRING}
"""The types whose values are on the wire as they are in memory: in a field such as float_val, and in tensor_content."""
_MAX_LISTED_BYTES = 64 << 10  # The unknown fields of a longer tensor are never listed.
_known_tensors = KnownLayouts[tuple[DType, tuple[int, ...], slice]]()
_parse_tensor = tf_serving_pb2.PackedTensor.FromString


def has_unknown_fields(message: Message, size: int) -> bool:
    """For a tensor of `size` bytes in its packed schema, to which unpacked values are unknown.

    Listing such fields takes 30 times as long as parsing them. So a long tensor is measured instead, and once one
    tensor has any, a request's others should be repacked without asking.
    """
    if size <= _MAX_LISTED_BYTES:
        return len(UnknownFieldSet(message)) > 0
    message.DiscardUnknownFields()
    return bool(message.ByteSize() != size)


def repacked(ordinary: type[Message], body: bytes) -> bytes:
    """Write a tensor again through its ordinary schema, because its packed one does not read unpacked values."""
    message = ordinary.FromString(body)
    message.DiscardUnknownFields()
    return message.SerializeToString()


class ShapeReader:
    """Parses and checks a serialized shape. Most inputs of a wide request have the same one, so it keeps the last."""

    def __init__(self, parse: Callable[[bytes], tuple[int, ...]]) -> None:
        self._parse = parse
        self._last: tuple[list[bytes] | None, DType | None, tuple[tuple[int, ...], int]] = (None, None, ((), 1))

    def __call__(self, name: str, pieces: list[bytes], dtype: DType | None) -> tuple[tuple[int, ...], int]:
        """Return the shape and its number of values."""
        last_pieces, last_dtype, result = self._last
        if pieces != last_pieces or (dtype is STRING and last_dtype is not STRING):  # Strings have a lower limit.
            shape = self._parse(varints.join_pieces(pieces))
            result = shape, element_count(name, shape, dtype)
            self._last = pieces, dtype, result
        return result


def by_name(entries: Any) -> dict[str, bytes]:
    """A map of tensors, each still serialized. As in protobuf, the last entry with a name wins."""
    return {entry.key: varints.join_pieces(entry.value[:]) for entry in entries[:]}


def decode(messages: Mapping[str, bytes], max_bytes: int) -> dict[str, Tensor]:
    """TensorFlow repeats the last value to fill a shape, so a tiny message can expand hugely. `max_bytes` bounds it."""
    tensors, must_repack = {}, False
    integer_runs: dict[str, bytes] = {}
    for name, serialized in messages.items():
        if len(serialized) <= max_bytes and (known := _known_tensors.read(serialized)):
            dtype, shape, run = known
            tensors[name] = new_tensor((dtype, shape, serialized[run]))
            max_bytes -= run.stop - run.start
            continue
        message = _parse_tensor(serialized)
        if must_repack := must_repack or has_unknown_fields(message, len(serialized)):
            message = _parse_tensor(serialized := repacked(tf_serving_pb2.TensorProto, serialized))
        entry = BY_NUMBER.get(message.dtype)
        if entry is None:
            raise _TensorParsingError(name, f"expected a number, bool or string dtype, got dtype {message.dtype}")
        _, _, dtype, field = entry
        shape, count = _read_shape(name, message.tensor_shape[:], dtype)
        data: bytes | ProtoStrings = b""
        if count and dtype is STRING:
            data, size = _strings(name, message, serialized, count, max_bytes)
            max_bytes -= size
        elif count:
            _check_size(name, count * dtype.numpy.itemsize, max_bytes)
            max_bytes -= count * dtype.numpy.itemsize
            if content := message.tensor_content:
                data = _content_numbers(name, content, count, dtype)
                if dtype in RAW_IN_CONTENT:
                    _learn(serialized, entry, shape, _CONTENT_FIELD, data)
            elif field == "float_val" or field == "double_val":
                data = _filled(join_floats(getattr(message, field)[:], dtype.numpy.itemsize), count, dtype)
                _learn(serialized, entry, shape, _FIELD_NUMBERS[field], data)
            else:  # Decoded below, together with the other integers.
                integer_runs[name] = varints.join_runs(getattr(message, field)[:])
        tensors[name] = new_tensor((dtype, shape, data))
    for name, values in varints.decode_each(integer_runs):
        dtype, shape, _ = tensors[name]
        tensors[name] = Tensor(dtype, shape, _filled(_from_integers(values, dtype), math.prod(shape), dtype))
    return tensors


def _learn(serialized: bytes, entry: TensorType, shape: tuple[int, ...], values_field: int, values: bytes) -> None:
    head = _tensor_head(entry.number, shape, values_field, len(values))
    _known_tensors.learn(serialized, (head, values), lambda runs: (entry.dtype, shape, runs[0]))


def _strings(
    name: str, message: tf_serving_pb2.PackedTensor, serialized: bytes, count: int, max_bytes: int
) -> tuple[bytes | ProtoStrings, int]:
    """Also returns what they count as against `max_bytes`. Strings that are not written out count as objects."""
    content = message.tensor_content
    if not content and len(message.string_val) == count:
        _check_size(name, len(serialized), max_bytes)
        return ProtoStrings(_STRING_FIELD, serialized), len(serialized)
    _check_size(name, count * OBJECT_BYTES, max_bytes)
    items = _content_strings(name, content, count) if content else message.string_val[:count] or [b""]
    data, last, missing = pack_strings(items), pack_strings(items[-1:]), count - len(items)
    _check_size(name, size := max(len(data) + len(last) * missing, count * OBJECT_BYTES), max_bytes)
    return data + last * missing, size


def _filled(data: bytes, count: int, dtype: DType) -> bytes:
    """Exactly `count` numbers: extra ones are dropped, and the last one is repeated for those that are missing."""
    size = dtype.numpy.itemsize
    missing = count - len(data) // size
    return data + (data[-size:] or bytes(size)) * missing if missing > 0 else data[: count * size]


def expansion(messages: Mapping[str, bytes]) -> tuple[int, int]:
    """About how many bytes `decode` will make, and how many strings it will handle one by one."""
    size = strings = 0
    for name, serialized in messages.items():
        message = _parse_tensor(serialized)
        entry, (_, count) = BY_NUMBER.get(message.dtype), _read_shape(name, message.tensor_shape[:], None)
        given = message.string_val
        if entry and entry.dtype is not STRING:
            size += count * entry.dtype.numpy.itemsize
        elif len(given) != count or message.tensor_content:
            size += max(count * OBJECT_BYTES, (count - len(given)) * len(given[-1] if given else b""))
            strings += count if message.tensor_content else len(given)
    return size, strings


def _shape(packed: bytes) -> tuple[int, ...]:
    message = tf_serving_pb2.TensorShape.FromString(packed)
    return (-1,) if message.unknown_rank else tuple([dim.size for dim in message.dim[:64]])


_read_shape = ShapeReader(_shape)


class _TensorParsingError(InvalidTensorError):
    """Its text starts as TensorFlow Serving's does."""

    def __str__(self) -> str:
        return f"tensor parsing error: {super().__str__()}"


def _check_size(name: str, size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise TooLargeError(f"input {quote(name)} unpacks to {size} bytes, past the limit; send fewer rows at a time")


def _content_numbers(name: str, content: bytes, count: int, dtype: DType) -> bytes:
    expected = count * (2 if dtype is _BFLOAT16 else dtype.numpy.itemsize)
    if len(content) != expected:
        raise _TensorParsingError(name, f"expected {expected} bytes in tensor_content, got {len(content)}")
    if dtype is _BFLOAT16:
        return bytes(np.frombuffer(content, "<u2").astype("<u4") << 16)
    return np.frombuffer(content, "u1").astype(bool).tobytes() if dtype.name == "bool" else content


def _content_strings(name: str, content: bytes, count: int) -> list[bytes]:
    """All the lengths come first, as varints, and then all the bytes."""
    ends = np.flatnonzero(np.frombuffer(content, np.uint8)[: 5 * count] < 0x80)
    start = int(ends[count - 1]) + 1 if len(ends) >= count else 0
    lengths = varints.decode(content[:start])
    if not start or not 0 <= lengths.min() <= lengths.max() <= len(content) or lengths.sum() != len(content) - start:
        raise _TensorParsingError(
            name,
            f"expected the lengths and bytes of {count} strings in tensor_content; "
            "put each string, such as an image file's bytes, in string_val instead",
        )
    stops = (np.cumsum(lengths) + start).tolist()
    return list(map(content.__getitem__, map(slice, [start, *stops], stops)))


def join_floats(runs: Sequence[bytes], itemsize: int) -> bytes:
    for run in runs:
        if len(run) % itemsize:
            raise DecodeError
    return varints.join_pieces(runs)


def _from_integers(values: NDArray[np.int64], dtype: DType) -> bytes:
    if dtype.numpy.kind != "f":
        return values.astype(dtype.numpy, copy=False).tobytes()  # TensorFlow also narrows without a check.
    return bytes(values.astype("<u4") << 16 if dtype is _BFLOAT16 else values.astype("<u2"))  # A half, as its bits.


def encode_entry(field: int, name: str, tensor: Tensor, *, typed: bool) -> tuple[bytes, Buffer]:
    """One entry of the map in `field`, as a head and the values.

    Many clients read a reply's typed fields directly. Unless `typed`, values go in tensor_content, which is cheaper.
    """
    dtype, shape, values = tensor
    data = raw_bytes(values)
    entry = BY_DTYPE[dtype]
    values_field = _FIELD_NUMBERS[entry.field]
    if dtype is STRING and not typed:
        items, values_field = unpack_strings(data), _CONTENT_FIELD
        data = b"".join([varints.encode(np.fromiter(map(len, items), np.int64, len(items))), *items])
    elif dtype is STRING:
        data, values_field = tf_serving_pb2.TensorProto(string_val=unpack_strings(data)).SerializeToString(), 0
    elif dtype is _BFLOAT16:
        bits = (np.frombuffer(data, "<u4") >> 16).astype("<u2")
        data, values_field = (varints.encode(bits), values_field) if typed else (bits.tobytes(), _CONTENT_FIELD)
    elif not typed:
        values_field = _CONTENT_FIELD
    elif entry.field not in ("float_val", "double_val"):
        data = varints.encode(np.frombuffer(data, "<u2" if entry.field == "half_val" else dtype.numpy))
    return _entry_head(field, name, entry.number, shape, values_field, len(data)), data


def shape_message(shape: Sequence[int] | None) -> tf_serving_pb2.TensorShape:
    dims = [tf_serving_pb2.TensorShape.Dim(size=size) for size in shape or ()]
    return tf_serving_pb2.TensorShape(dim=dims, unknown_rank=shape is None)


@functools.lru_cache(maxsize=1024)
def _entry_head(field: int, name: str, number: int, shape: tuple[int, ...], values_field: int, length: int) -> bytes:
    return varints.map_entry_head(field, name, _tensor_head(number, shape, values_field, length), length)


@functools.lru_cache(maxsize=1024)
def _tensor_head(number: int, shape: tuple[int, ...], values_field: int, length: int) -> bytes:
    head: bytes = tf_serving_pb2.TensorProto(dtype=number, tensor_shape=shape_message(shape)).SerializeToString()
    return head + varints.prefix(values_field, length) if length and values_field else head
