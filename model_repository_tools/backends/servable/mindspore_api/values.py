"""The values of an instance, and how they pass into and out of a stage function."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tritongate_core.contract.rows import BYTES, STR, Failure

_NUMERIC_TYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
TYPE_NAMES = {np.dtype(name): name for name in _NUMERIC_TYPES.split()}
NUMPY_TYPES = {name: dtype for dtype, name in TYPE_NAMES.items()}


class Blob(NamedTuple):
    """A value that is not numeric: one string, or one byte string."""

    type: str
    """STR or BYTES."""
    shape: tuple[int, ...]
    data: bytes | bytearray


Value = NDArray[Any] | Blob
Instances = Sequence[Sequence[Value]]
Outcome = list[Value] | Failure
"""The result of one stage for one instance."""


def to_stage(value: Value) -> Any:
    if not isinstance(value, Blob):
        return value
    return value.data.decode() if value.type == STR else np.frombuffer(value.data, np.uint8)


def from_stage(item: Any, arguments: Sequence[Any]) -> Value:
    """Convert what a stage function returned for `arguments`. Raises ValueError if no client could receive it."""
    if type(item) is np.ndarray and item.dtype in TYPE_NAMES:
        # A returned argument, or a view of one, is not copied, as in MindSpore Serving. Any other array is: it may be
        # a buffer that the function reuses for the next instance, which can belong to another caller.
        for argument in arguments:
            if type(argument) is np.ndarray and np.may_share_memory(item, argument) and item.flags.carray:
                return item
        return item.copy()
    if type(item) is int:
        if not -(2**63) <= item < 2**63:
            raise ValueError("an integer beyond int64 cannot be sent")
        return np.array(item, np.int64)
    if isinstance(item, str):
        return Blob(STR, (), item.encode())
    if isinstance(item, bytes):
        return Blob(BYTES, (), bytearray(item))
    if callable(getattr(item, "asnumpy", None)):
        item = item.asnumpy()
    array = np.asarray(item)
    native = array.dtype.newbyteorder("=")
    if native not in TYPE_NAMES:
        what = "None" if item is None else f"a {type(item).__name__} of NumPy type {array.dtype}"
        raise ValueError(f"{what} cannot be sent; use a number, a bool, a str, bytes, or an array of numbers")
    return array.astype(native, order="C")


def type_name(value: Value) -> str:
    return value.type if isinstance(value, Blob) else TYPE_NAMES[value.dtype]


def mindspore_name(name: str) -> str:
    """A type as MindSpore Serving's messages spell it."""
    return f"kMSI_{'String' if name == STR else name.capitalize()}"
