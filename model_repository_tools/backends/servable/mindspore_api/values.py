"""The values of an instance, and how they pass into and out of a stage function."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

FAILED, INVALID_INPUT, STAGE_FAILED = 1, 2, 3
"""MindSpore Serving's error codes."""

_NUMBERS = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
NAMES = {np.dtype(name): name for name in _NUMBERS.split()}
DTYPES = {name: dtype for dtype, name in NAMES.items()}


class Blob(NamedTuple):
    """One string, or one run of bytes."""

    type: str
    """`str` or `bytes`."""
    shape: tuple[int, ...]
    data: bytes | bytearray


class Failure(NamedTuple):
    code: int
    text: str


Value = NDArray[Any] | Blob
Outcome = list[Value] | Failure
"""What one step makes of one instance."""


def to_stage(value: Value) -> Any:
    if not isinstance(value, Blob):
        return value
    return value.data.decode() if value.type == "str" else np.frombuffer(value.data, np.uint8)


def from_stage(item: Any, given: Sequence[Any]) -> Value:
    """Raises ValueError for what cannot be sent. `given` holds the arguments that the function had."""
    if type(item) is np.ndarray and item.dtype in NAMES:
        # An argument that is passed on stays shared, as in MindSpore Serving. Anything else may be a buffer that
        # the function fills again for the next instance, who is another caller.
        for argument in given:
            if type(argument) is np.ndarray and np.may_share_memory(item, argument) and item.flags.carray:
                return item
        return item.copy()
    if type(item) is int:
        if not -(2**63) <= item < 2**63:
            raise ValueError("an integer beyond int64 cannot be sent")
        return np.array(item, np.int64)
    if isinstance(item, str):
        return Blob("str", (), item.encode())
    if isinstance(item, bytes):
        return Blob("bytes", (), bytearray(item))
    if callable(getattr(item, "asnumpy", None)):
        item = item.asnumpy()
    array = np.asarray(item)
    native = array.dtype.newbyteorder("=")
    if native not in NAMES:
        what = "None" if item is None else f"a {type(item).__name__} of NumPy type {array.dtype}"
        raise ValueError(f"{what} cannot be sent; use a number, a bool, a str, bytes, or an array of numbers")
    return array.astype(native, order="C")


def type_name(value: Value) -> str:
    return value.type if isinstance(value, Blob) else NAMES[value.dtype]


def serving_name(name: str) -> str:
    """A type as MindSpore Serving's messages spell it."""
    return f"kMSI_{'String' if name == 'str' else name.capitalize()}"
