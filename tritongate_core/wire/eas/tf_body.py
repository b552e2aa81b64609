"""The body of EAS's TensorFlow processor: PredictRequest and PredictResponse, as a server and as a client.

A packed `repeated float` is, on the wire, the raw array. So a request is parsed with a schema that leaves
packed runs as bytes. Protobuf also allows unpacked values, which that schema cannot see: such a tensor is
parsed the ordinary way, written out again packed, and then takes the same path.
"""

import functools
import math
from collections.abc import Iterable, Mapping

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from tritongate_core.errors import InvalidArgumentError, InvalidTensorError, quote
from tritongate_core.strings import ProtoStrings, unpack_strings
from tritongate_core.tensor import (
    DTYPES,
    STRING,
    Buffer,
    DType,
    Tensor,
    cast_input,
    check_names,
    new_tensor,
    raw_bytes,
    size_of,
)
from tritongate_core.wire import tensor_proto, varints
from tritongate_core.wire.eas import EasRequest
from tritongate_core.wire.generated import eas_pb2
from tritongate_core.wire.known_layouts import MAX_FIXED_BYTES, KnownRequests
from tritongate_core.wire.tensor_proto import TensorType
from tritongate_core.wire.varints import prefix

# TensorFlow's own numbers and labels. EAS has no field for halves, which travel as ordinary floats.
_TYPES = [
    TensorType(number, label, dtype, field.replace("half", "float"))
    for number, label, dtype, field in tensor_proto.BY_NUMBER.values()
    if not field.startswith("uint")
]
_BY_NUMBER = {entry.number: entry for entry in _TYPES}
# EAS's enum has no unsigned 32 or 64-bit type; int64 stands in for both.
_BY_DTYPE = {entry.dtype: entry for entry in _TYPES} | {DTYPES[name]: _BY_NUMBER[9] for name in ("uint32", "uint64")}
_FIELD_NUMBERS = {field.name: field.number for field in eas_pb2.ArrayProto.DESCRIPTOR.fields}
_STRING_FIELD = _FIELD_NUMBERS["string_val"]
_parse_array = eas_pb2.PackedArray.FromString
_read_shape = tensor_proto.ShapeReader(lambda packed: tuple(eas_pb2.ArrayShape.FromString(packed).dim[:]))
_FLOAT16, _FLOAT32, _INT64 = DTYPES["float16"], DTYPES["float32"], DTYPES["int64"]

# The SDKs cannot send these types, so each may come as another, provided that no value changes.
STAND_INS = {_FLOAT16: _FLOAT32, DTYPES["bfloat16"]: _FLOAT32, DTYPES["uint32"]: _INT64, DTYPES["uint64"]: _INT64}

_known_requests = KnownRequests[tuple[str, tuple[str, ...]]]()


def type_label(dtype: DType) -> str:
    return _BY_DTYPE[dtype].label


def decode_request(body: bytes) -> EasRequest:
    if known := _known_requests.read(body):
        (signature, output_filter), inputs = known
        return EasRequest(signature, inputs, output_filter)
    request = _parse(body)
    is_raw = all(tensor.dtype in tensor_proto.RAW_IN_TYPED_FIELD for tensor in request.inputs.values())
    if is_raw and len(body) - size_of(request.inputs) <= MAX_FIXED_BYTES:  # Writing it would cache its names.
        _known_requests.learn(
            body, _request_pieces(request), (request.signature, request.output_filter), request.inputs
        )
    return request


def _parse(body: bytes) -> EasRequest:
    try:
        message = eas_pb2.PackedRequest.FromString(body)
        check_names(len(message.inputs), len(message.output_filter))
        signature, output_filter = message.signature_name, tuple(message.output_filter[:])
        arrays = tensor_proto.by_name(message.inputs)
        del message  # It holds a copy of the whole body.
        return EasRequest(signature, decode_arrays(arrays), output_filter)
    except DecodeError:
        raise InvalidArgumentError(f"the body ({len(body)} bytes) is not a valid PredictRequest") from None


def decode_arrays(arrays: Mapping[str, bytes]) -> dict[str, Tensor]:
    """Takes serialized ArrayProtos. Raises DecodeError, as well as InvalidArgumentError."""
    tensors, must_repack = {}, False
    integer_runs: dict[str, bytes] = {}
    for name, serialized in arrays.items():
        array = _parse_array(serialized)
        if must_repack := must_repack or tensor_proto.has_unknown_fields(array, len(serialized)):
            array = _parse_array(serialized := tensor_proto.repacked(eas_pb2.ArrayProto, serialized))
        entry = _BY_NUMBER.get(array.dtype)
        if entry is None:
            raise InvalidTensorError(name, f"expected a number, bool or string dtype, got dtype {array.dtype}")
        _, _, dtype, field = entry
        shape, expected = _read_shape(name, array.array_shape[:], dtype)
        data: bytes | ProtoStrings
        if dtype is STRING:
            count, data = len(array.string_val), ProtoStrings(_STRING_FIELD, serialized)
        elif field == "float_val" or field == "double_val":
            count, data = _decode_floats(name, entry, getattr(array, field)[:])
        else:  # Decoded and counted below, together with the other integers.
            integer_runs[name] = varints.join_runs(getattr(array, field)[:])
            count, data = expected, b""
        if count != expected:
            raise _wrong_count(name, entry, shape, count)
        tensors[name] = new_tensor((dtype, shape, data))
    for name, values in varints.decode_each(integer_runs):
        dtype, shape, _ = tensors[name]
        tensors[name] = new_tensor((dtype, shape, _narrow(name, _BY_DTYPE[dtype], values)))
        if len(values) != math.prod(shape):
            raise _wrong_count(name, _BY_DTYPE[dtype], shape, len(values))
    return tensors


def _wrong_count(name: str, entry: TensorType, shape: tuple[int, ...], count: int) -> InvalidArgumentError:
    hint = " (the Python SDK drops these values: send DT_FLOAT)" if entry.dtype in STAND_INS and not count else ""
    return InvalidTensorError(
        name,
        f"expected {math.prod(shape)} values in {entry.field} for {entry.label} of shape "
        f"{list(shape)}, got {count}{hint}",
    )


def _decode_floats(name: str, entry: TensorType, runs: list[bytes]) -> tuple[int, bytes]:
    size = 4 if entry.field == "float_val" else 8
    data = tensor_proto.join_floats(runs, size)
    count = len(data) // size
    if entry.dtype in STAND_INS:  # The caller asked for half precision, so rounding is intended.
        data = cast_input(name, np.frombuffer(data, "<f4"), entry.dtype, rounding=True)
    return count, data


def _narrow(name: str, entry: TensorType, values: NDArray[np.int64]) -> bytes:
    if entry.field == "int_val":  # Protobuf keeps the low 32 bits of an int32 field.
        return cast_input(name, values.astype(np.int32), entry.dtype)
    return values.astype(entry.dtype.numpy, copy=False).tobytes()


def encode_response(outputs: Mapping[str, Tensor], _request: EasRequest | None = None) -> bytes:
    return b"".join(_encode_map(1, "output", outputs))


def encode_request(request: EasRequest) -> bytes:
    return b"".join(_request_pieces(request))


def _request_pieces(request: EasRequest) -> list[Buffer]:
    """The bytes around the inputs' values and those values, in turn."""
    signature = eas_pb2.PredictRequest(signature_name=request.signature).SerializeToString()
    output_filter = eas_pb2.PredictRequest(output_filter=request.output_filter).SerializeToString()
    first, *rest = *_encode_map(2, "input", request.inputs), output_filter
    return [signature + first, *rest]


def decode_response(body: bytes) -> dict[str, Tensor]:
    try:
        message = eas_pb2.PredictResponse.FromString(body)
        return decode_ordinary_arrays(sorted(message.outputs.items()))
    except DecodeError:
        raise InvalidArgumentError(f"the body ({len(body)} bytes) is not a valid PredictResponse") from None


def decode_ordinary_arrays(arrays: Iterable[tuple[str, eas_pb2.ArrayProto]]) -> dict[str, Tensor]:
    """Each is written out again by protobuf, which leaves its values as one packed run."""
    return decode_arrays({name: array.SerializeToString() for name, array in arrays})


def _encode_map(field: int, role: str, tensors: Mapping[str, Tensor]) -> list[Buffer]:
    parts: list[Buffer] = []
    for name, tensor in tensors.items():
        entry = _BY_DTYPE[tensor.dtype]
        values = _encode_values(role, name, tensor, entry)
        parts += (_entry_head(field, name, entry.number, tensor.shape, len(values)), values)
    return parts


def encode_array(role: str, name: str, tensor: Tensor) -> tuple[bytes, Buffer]:
    """An ArrayProto, as a head and the values. `role` is "input" or "output"."""
    entry = _BY_DTYPE[tensor.dtype]
    values = _encode_values(role, name, tensor, entry)
    return _array_head(entry.number, tensor.shape, len(values)), values


@functools.lru_cache(maxsize=1024)
def _entry_head(map_field: int, name: str, number: int, shape: tuple[int, ...], length: int) -> bytes:
    return varints.map_entry_head(map_field, name, _array_head(number, shape, length), length)


@functools.lru_cache(maxsize=1024)
def _array_head(number: int, shape: tuple[int, ...], length: int) -> bytes:
    """Everything that precedes the values. `array_shape` is there for a scalar too."""
    head = eas_pb2.ArrayProto(dtype=number, array_shape=eas_pb2.ArrayShape(dim=shape)).SerializeToString()
    field = _BY_NUMBER[number].field
    return head + prefix(_FIELD_NUMBERS[field], length) if length and field != "string_val" else head


def _encode_values(role: str, name: str, tensor: Tensor, entry: TensorType) -> Buffer:
    dtype = tensor.dtype
    if dtype is STRING:
        return eas_pb2.ArrayProto(string_val=unpack_strings(tensor.data)).SerializeToString()
    data = raw_bytes(tensor.data)
    if dtype.numpy.kind == "f":
        return np.frombuffer(data, "<f2").astype("<f4").tobytes() if dtype is _FLOAT16 else data
    if dtype.name == "uint64" and (np.frombuffer(data, "<i8") < 0).any():
        remedy = "; leave it out with output_filter" if role == "output" else ""
        raise InvalidArgumentError(
            f"{role} {quote(name)} holds {dtype.name} values above 2^63-1, which EAS cannot carry{remedy}"
        )
    return varints.encode(np.frombuffer(data, dtype.numpy))
