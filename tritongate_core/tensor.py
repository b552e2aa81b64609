"""Tensors as the gateway holds them: a type, a shape, and the values as bytes.

Numbers are little-endian and row-major, as in Triton; `strings` describes the two layouts of strings. Joining tensors
along axis 0 is joining their bytes, and the gateway never reads the values themselves.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate
from operator import mul
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tritongate_core.errors import InvalidArgumentError, InvalidTensorError
from tritongate_core.strings import LENGTH_BYTES, ProtoStrings, join_strings, pack_strings, unpack_strings

Buffer = bytes | memoryview
Arrays = dict[str, NDArray[Any]]

MAX_RANK = 32
_MAX_NAMES = 10_000
MAX_STRINGS = 1 << 21  # Lower than the limit for numbers, because each string becomes a Python object.
OBJECT_BYTES = 64
"""About what a value costs, in memory and in time, once it is a Python object of its own."""
_MAX_ELEMENTS = 2**31 - 1


@dataclass(frozen=True, slots=True, eq=False)
class DType:
    """An element type: its name in a manifest, and how its values travel to Triton."""

    name: str
    triton: str
    numpy: np.dtype[Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return dtype_named, (self.name,)  # Types are compared by identity, so a copy must not be made.


DTYPES = {
    name: DType(name, triton, np.dtype(numpy))
    for name, triton, numpy in (
        ("bool", "BOOL", "?"),
        ("int8", "INT8", "i1"),
        ("int16", "INT16", "<i2"),
        ("int32", "INT32", "<i4"),
        ("int64", "INT64", "<i8"),
        ("uint8", "UINT8", "u1"),
        ("uint16", "UINT16", "<u2"),
        ("uint32", "UINT32", "<u4"),
        ("uint64", "UINT64", "<u8"),
        ("float16", "FP16", "<f2"),
        ("float32", "FP32", "<f4"),
        ("float64", "FP64", "<f8"),
        ("string", "BYTES", "O"),
        # Triton lacks these, so each travels as a type that holds all its values.
        ("bfloat16", "FP32", "<f4"),
        ("qint8", "INT8", "i1"),
        ("qint16", "INT16", "<i2"),
        ("qint32", "INT32", "<i4"),
        ("quint8", "UINT8", "u1"),
        ("quint16", "UINT16", "<u2"),
    )
}
TRITON_DTYPES = {dtype.triton: dtype for dtype in reversed(DTYPES.values())}
CONFIG_DTYPES = {f"TYPE_{label.replace('BYTES', 'STRING')}": dtype for label, dtype in TRITON_DTYPES.items()}
NUMPY_DTYPES = {dtype.numpy: dtype for dtype in TRITON_DTYPES.values()}
STRING = DTYPES["string"]


def dtype_named(name: str) -> DType:
    return DTYPES[name]


class Tensor(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]
    data: Buffer | ProtoStrings


new_tensor: Callable[[tuple[DType, tuple[int, ...], Buffer | ProtoStrings]], Tensor] = partial(tuple.__new__, Tensor)
"""Makes a Tensor of a plain tuple in half the time, for the loops over a request's inputs."""


def element_count(name: str, shape: tuple[int, ...], dtype: DType | None = None) -> int:
    """The number of values that a caller's shape stands for."""
    if len(shape) > MAX_RANK:
        raise InvalidTensorError(name, f"expected at most {MAX_RANK} axes, got {len(shape)}")
    if shape and min(shape) < 0:
        raise InvalidTensorError(name, f"expected the real size of each axis, got shape {list(shape)}")
    count = math.prod(shape)
    if (count or math.prod(filter(None, shape))) > _MAX_ELEMENTS:
        raise InvalidTensorError(name, f"shape {list(shape)} is past the limit of 2^31-1 elements")
    if dtype is STRING and count > MAX_STRINGS:
        raise InvalidTensorError(name, f"shape {list(shape)} is past the limit of {MAX_STRINGS} strings")
    return count


def check_names(*counts: int) -> None:
    """Refuse a request with too many inputs, output names or tasks, before anything loops over them."""
    if max(counts) > _MAX_NAMES:
        raise InvalidArgumentError(f"expected at most {_MAX_NAMES} inputs, outputs or tasks, got {max(counts)}")


def size_of(tensors: Mapping[str, Tensor]) -> int:
    size = 0
    for tensor in tensors.values():  # This runs for every request, and is twice as quick as a comprehension.
        size += len(tensor.data)
    return size


@lru_cache(maxsize=1024)
def least_weight(shape: tuple[int, ...]) -> int:
    """The bytes that a tensor counts as at least, in judging how long a reply takes to write.

    A narrow number takes as long as a float32 does, and in JSON so does each row, even an empty one.
    """
    return 4 * sum(accumulate(shape, mul))


def count_strings(tensors: Mapping[str, Tensor]) -> int:
    count = 0
    for dtype, shape, _ in tensors.values():
        if dtype is STRING:
            count += math.prod(shape)
    return count


def raw_bytes(data: Buffer | ProtoStrings) -> Buffer:
    """A tensor's values in Triton's layout."""
    return bytes(data) if isinstance(data, ProtoStrings) else data


def join_rows(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenate along axis 0. The other axes must agree."""
    dtype, shape, _ = tensors[0]
    rows = sum([tensor.shape[0] for tensor in tensors])
    parts: list[Any] = [tensor.data for tensor in tensors]
    return Tensor(dtype, (rows, *shape[1:]), join_strings(parts) if dtype is STRING else b"".join(parts))


def split_rows(tensor: Tensor, counts: Iterable[int]) -> list[Tensor]:
    """Cut consecutive runs of rows off axis 0."""
    dtype, shape, data = tensor
    rest = shape[1:]
    width = math.prod(rest)
    raw = raw_bytes(data)
    offsets: Sequence[int]  # Of each value, and of the end.
    if dtype is STRING:
        offsets = list(accumulate(map(LENGTH_BYTES.__add__, map(len, unpack_strings(raw))), initial=0))
    else:
        offsets = range(0, len(raw) + 1, dtype.numpy.itemsize)
    view, parts, start = memoryview(raw), [], 0
    for count in counts:
        end = start + count * width
        parts.append(new_tensor((dtype, (count, *rest), view[offsets[start] : offsets[end]])))
        start = end
    return parts


def resize(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    return tensor if shape == tensor.shape else from_array(resize_array(to_array(tensor), shape), tensor.dtype)


def resize_array(array: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    """Cut each axis to its size in `shape`, or pad it at the end with zeros or empty strings."""
    resized = np.full(shape, b"" if array.dtype == object else 0, array.dtype)
    common = tuple(map(slice, map(min, shape, array.shape)))
    resized[common] = array[common]
    return resized


def to_array(tensor: Tensor) -> NDArray[Any]:
    if tensor.dtype is STRING:
        items = unpack_strings(tensor.data)
        return np.fromiter(items, object, len(items)).reshape(tensor.shape)
    return np.frombuffer(raw_bytes(tensor.data), tensor.dtype.numpy).reshape(tensor.shape)


def from_array(array: NDArray[Any], dtype: DType) -> Tensor:
    """Wrap an array that already holds `dtype`'s values."""
    data = pack_strings(array.flat) if dtype is STRING else array.astype(dtype.numpy, copy=False).tobytes()
    return Tensor(dtype, array.shape, data)


def cast(array: NDArray[Any], dtype: DType, *, rounding: bool = False) -> NDArray[Any]:
    """The same numbers as `dtype`. Raises ValueError, naming a value, if any of them would change.

    With `rounding`, a float becomes the nearest one of the new type, but never an infinity.
    """
    target = dtype.numpy
    if array.dtype == target and dtype.name != "bfloat16":
        return array
    if array.dtype.kind not in "biuf":
        raise ValueError(f"expected {dtype.name}, got {array.dtype.name}")
    between_floats = array.dtype.kind == target.kind == "f"
    with np.errstate(all="ignore"):
        result = array.astype(target)
        if dtype.name == "bfloat16":
            result = _nearest_bfloat16(result)
        if between_floats:
            lost = np.isinf(result) & np.isfinite(array) if rounding else (result != array) & ~np.isnan(array)
        else:  # Casting back reveals lost digits, but not a flipped sign or a value clamped at the type's maximum.
            lost = (result.astype(array.dtype) != array) | ((result < 0) != (array < 0))
            if array.dtype.kind == "f" and target.kind in "iu":
                lost |= array.astype(np.float64) >= float(np.iinfo(target).max + 1)
    if lost.any():
        problem = f"expected {dtype.name}, which cannot hold the value {array[lost].flat[0]}"
        if target.kind in "iu":
            problem += f"; it holds whole numbers from {np.iinfo(target).min} to {np.iinfo(target).max}"
        elif not (between_floats and rounding):
            problem += f" exactly; if rounding is meant, convert the array to {dtype.name} first"
        raise ValueError(problem)
    return result


def cast_input(name: str, array: NDArray[Any], dtype: DType, *, rounding: bool = False) -> bytes:
    """`cast`, for the values of a caller's input."""
    try:
        return cast(array, dtype, rounding=rounding).tobytes()
    except ValueError as error:
        raise InvalidTensorError(name, str(error)) from None


def _nearest_bfloat16(array: NDArray[np.float32]) -> NDArray[np.float32]:
    bits = array.reshape(-1).view("<u4")
    rounded = (bits + np.uint32(0x7FFF) + (bits >> 16 & 1)) & np.uint32(0xFFFF0000)
    return np.where(np.isnan(array), np.float32("nan"), rounded.view("<f4").reshape(array.shape))
