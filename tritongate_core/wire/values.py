"""Converts Python values to tensors: arrays, nested lists, numbers, text and bytes.

Conversion is lossless, with one exception. A plain Python float is rounded to the nearest value of the target float
type, as its decimal text would be. A NumPy array has a type of its own, and is cast only if no value changes.
"""

import base64
import binascii
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tritongate_core.errors import InvalidTensorError, shorten
from tritongate_core.tensor import DTYPES, MAX_RANK, STRING, DType, Tensor, cast, from_array, to_array

_PLAIN_TYPES = {"b": "bool", "i": "int64", "u": "uint64", "f": "float32"}
_MAX_EXACT_IN_DOUBLE = 2**53


def is_typed(value: Any) -> bool:
    """Whether the value has a dtype: it is an array or a list of arrays, not plain Python values."""
    item = _innermost(value)
    return hasattr(item, "__array__") and not isinstance(item, str | bytes)


def _innermost(value: Any) -> Any:
    for _ in range(MAX_RANK):
        if not (isinstance(value, list | tuple) and value):
            break
        value = value[0]
    return value


def is_b64(value: Any) -> bool:
    return isinstance(value, dict) and list(value) == ["b64"]


def to_columns(rows: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """A list of values for each name, with None for each row that lacks the name."""
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}


def to_tensor(name: str, value: Any, dtype: DType | None = None, *, rounding: bool = False) -> Tensor:
    """Without `dtype`, an array keeps its type and plain values are float32, int64, bool or strings.

    `rounding` lets an array of floats be rounded as plain floats are. Raises InvalidArgumentError.
    """
    try:
        return _to_tensor(value, dtype, rounding)
    except ValueError as error:
        problem = str(error)
        if isinstance(value, list) and (gaps := [number for number, item in enumerate(value) if item is None]):
            problem = f"expected a value in every instance, got None or no such key in instance {gaps[0]}"
        raise InvalidTensorError(name, problem) from None


def to_own_array(tensor: Tensor) -> NDArray[Any]:
    """A writable array. The one from `to_array` is a read-only view of the tensor's bytes."""
    return to_array(tensor).copy()


def _to_tensor(value: Any, dtype: DType | None, rounding: bool) -> Tensor:
    typed = is_typed(value)
    if hasattr(item := _innermost(value), "filled") and np.any(item.mask):
        raise ValueError("expected every value, got a masked array; fill it in first")
    first = _first_element(value)
    if dtype is STRING or (dtype is None and isinstance(first, str | bytes | bytearray | dict)):
        items = _rectangular(value, object)
        texts = np.empty(items.size, object)
        texts[:] = [as_bytes(item) for item in items.flat]
        return from_array(texts.reshape(items.shape), STRING)
    array = _rectangular(value, object if isinstance(first, str | bytes) else None)
    if array.dtype.name == "bfloat16":  # From ml_dtypes, which we need not import.
        array, dtype = array.astype(np.float32), dtype or DTYPES["bfloat16"]
    if dtype is None:
        if typed and not array.size and array.dtype.kind in "OSU":
            return from_array(array, STRING)
        if array.dtype.kind in "SU":
            raise ValueError("expected numbers or strings, got a mixture")
        chosen = array.dtype.name if typed and array.dtype.kind != "O" else _plain_type(value, array)
        if chosen not in DTYPES:
            raise ValueError(f"expected numbers, bools or strings, got {array.dtype.name}")
        dtype = DTYPES[chosen]
    listed = isinstance(value, list | tuple)
    if array.dtype.kind in "OSU" or (listed and (typed or dtype.numpy.kind != "f") and _may_be_rounded(array)):
        exact = listed and typed and not rounding
        return from_array(_cast_each(_rectangular(value, object), dtype, rounding=not exact), dtype)
    # A view, so that a large input is copied only once, into the request's body.
    flat = np.ascontiguousarray(cast(array, dtype, rounding=rounding or not typed)).reshape(-1)
    return Tensor(dtype, array.shape, flat.view(np.uint8).data)


def _first_element(value: Any) -> Any:
    value = _innermost(value)
    if hasattr(value, "__array__") and (array := np.asarray(value)).size:
        return array.flat[0]
    return value


def _rectangular(value: Any, dtype: type | None) -> NDArray[Any]:
    if dtype is object and isinstance(_innermost(value), bytearray | memoryview):
        value = _buffers_to_bytes(value)
    try:
        array = np.asarray(value, dtype)
        if array.dtype.kind != "O" or not any(isinstance(item, list | tuple | np.ndarray) for item in array.flat):
            return array
    except ValueError:
        pass
    raise ValueError("expected a rectangular array, got lists of different lengths; pad them to one length")


def _buffers_to_bytes(value: Any) -> Any:
    """NumPy would read a bytearray or a memoryview as a row of numbers."""
    if isinstance(value, list | tuple):
        return [_buffers_to_bytes(item) for item in value]
    return bytes(value) if isinstance(value, bytearray | memoryview) else value


def _plain_type(value: Any, array: NDArray[Any]) -> str:
    if array.dtype.kind != "O" and not _may_be_rounded(array):
        return _PLAIN_TYPES.get(array.dtype.kind, array.dtype.name)
    items = _rectangular(value, object).ravel()
    if any(item is None for item in items):
        raise ValueError("expected numbers, bools or strings, got None")
    return "int64" if all(isinstance(item, int) for item in items) else "float32"


def _may_be_rounded(array: NDArray[Any]) -> bool:
    """NumPy rounds to doubles if a list mixes large integers with floats, or with integers of the other sign."""
    return array.dtype == np.float64 and bool((np.isfinite(array) & (np.abs(array) >= _MAX_EXACT_IN_DOUBLE)).any())


def as_bytes(item: Any) -> bytes:
    """Text is sent as UTF-8, and JSON's `{"b64": ...}` is decoded. Raises ValueError."""
    if isinstance(item, str):
        return item.encode()
    if isinstance(item, bytes | bytearray | memoryview):
        return bytes(item)
    if not is_b64(item):
        raise ValueError(f"expected text or bytes, got {_show(item)}")
    try:
        text = "".join(item["b64"].split()).rstrip("=")
        return base64.b64decode(text + "=" * (-len(text) % 4), "-_", validate=True)
    except (AttributeError, binascii.Error):
        raise ValueError(f"expected base64 text under 'b64', got {_show(item['b64'])}") from None


def _cast_each(items: NDArray[Any], dtype: DType, *, rounding: bool) -> NDArray[Any]:
    """The slow path, for values that fit no numeric NumPy array: numbers in quotes, and very large integers."""
    converted = np.empty(items.size, dtype.numpy)
    for index, item in enumerate(items.flat):
        number = np.asarray(_parse_number(item) if isinstance(item, str) else item)
        if number.dtype.kind not in "biuf":
            raise ValueError(f"expected {dtype.name}, got {_show(item)}")
        converted[index] = cast(number, dtype, rounding=rounding)
    return converted.reshape(items.shape)


def _parse_number(text: str) -> Any:
    for parse in (int, float, lambda word: {"true": True, "false": False}[word.strip().lower()]):
        try:
            return parse(text)
        except (ValueError, KeyError):
            pass
    return text


def _show(item: Any) -> str:
    return shorten(repr(item), 40)
