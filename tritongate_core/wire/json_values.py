"""Parses JSON bodies, and turns their nested lists into tensor bytes without a Python loop over the numbers."""

import binascii
import contextlib
import json
import math
import re
import struct
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import orjson
from numpy.typing import NDArray

from tritongate_core.errors import InvalidArgumentError, InvalidTensorError, quote
from tritongate_core.tensor import MAX_RANK, DType, cast_input
from tritongate_core.wire.values import is_b64

_NOUNS = {bool: "a boolean", int: "an integer", float: "a float", str: "a string", dict: "an object", list: "a list"}
_STRUCT_CODES = {"i1": "b", "u1": "B", "i2": "h", "u2": "H", "i4": "i", "u4": "I", "i8": "q", "u8": "Q", "b1": "?"}
# TensorFlow Serving's parser has two more spellings than Python's. A string is matched so that it is left alone.
_OTHER_SPELLINGS = {b"Inf": b"Infinity", b"-NaN": b"NaN"}
_OTHER_SPELLING = re.compile(rb"Inf\b|-NaN")
_LONG_EXPONENT = re.compile(rb"[eE]\+?[0-9]{3}")
_STRING_OR_SPELLING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|' + _OTHER_SPELLING.pattern, re.DOTALL)


def parse(body: bytes, *, lenient: bool) -> Any:
    """`lenient` allows NaN, Inf and Infinity, strings that are not UTF-8, and text after the value."""
    body = body.removeprefix(b"\xef\xbb\xbf")
    try:
        return orjson.loads(body)
    except orjson.JSONDecodeError as error:
        cause = f"{error.msg} at line {error.lineno}, column {error.colno}"
    if lenient:
        if _OTHER_SPELLING.search(body):
            body = _STRING_OR_SPELLING.sub(lambda found: _OTHER_SPELLINGS.get(found[0], found[0]), body)
        with contextlib.suppress(ValueError, RecursionError):
            decoder = json.JSONDecoder(parse_float=_finite if _LONG_EXPONENT.search(body) else None)
            return decoder.raw_decode(body.decode(errors="surrogateescape").lstrip())[0]
    raise InvalidArgumentError(f"the body is not valid JSON: {cause}")


def _finite(text: str) -> float:
    """Python reads 1e999 as infinity, and TensorFlow Serving refuses it."""
    if math.isinf(number := float(text)):
        raise InvalidArgumentError(
            f"the number {quote(text)} is too large for any type; write Infinity if that is meant"
        )
    return number


class FlatValue(NamedTuple):
    shape: tuple[int, ...]
    items: list[Any]
    kinds: set[type]

    def describe_kinds(self) -> str:
        return " and ".join(sorted(_NOUNS.get(kind, "null") for kind in self.kinds))


def flatten(name: str, value: Any) -> FlatValue:
    shape: list[int] = []
    items = [value]
    while list in (kinds := set(map(type, items))):
        if len(kinds) > 1 or len(set(map(len, items))) > 1:
            raise InvalidTensorError(name, f"expected lists of one length along axis {len(shape)}")
        if len(shape) == MAX_RANK:
            raise InvalidTensorError(name, f"expected at most {MAX_RANK} axes")
        shape.append(len(items[0]))
        items = items[0] if len(items) == 1 else list(chain.from_iterable(items))
    return FlatValue(tuple(shape), items, kinds)


def pack_numbers(name: str, items: list[Any], dtype: DType, *, overflowing: bool = False) -> bytes:
    """Floats are rounded, since JSON writes them as decimals. A number that is out of the type's range is rejected.

    With `overflowing`, such a float becomes an infinity instead.
    """
    try:
        if dtype.numpy.kind != "f":
            return struct.pack(f"<{len(items)}{_STRUCT_CODES[dtype.numpy.str[1:]]}", *items)
        if overflowing:
            try:
                return struct.pack(f"<{len(items)}{dtype.numpy.char}", *items)
            except (struct.error, OverflowError):
                pass  # NumPy, which costs several times as much on a short list, makes the infinities.
        doubles = np.frombuffer(struct.pack(f"<{len(items)}d", *items))
    except (struct.error, OverflowError):
        raise InvalidTensorError(name, f"expected {dtype.name} values, got one out of its range") from None
    if not overflowing:
        return cast_input(name, doubles, dtype, rounding=True)
    with np.errstate(over="ignore"):
        return doubles.astype(dtype.numpy).tobytes()


def shortest_floats(array: NDArray[Any]) -> NDArray[np.float64]:
    """Doubles that print with the fewest digits that parse back to the array's own floats."""
    text = orjson.dumps(np.ascontiguousarray(array).reshape(-1), option=orjson.OPT_SERIALIZE_NUMPY)
    return np.where(np.isfinite(array), np.array(orjson.loads(text), np.float64).reshape(array.shape), array)


def to_array(name: str, value: Any) -> NDArray[Any]:
    """For a reply, whose types JSON does not show: each kind of value gets its widest type.

    null becomes NaN, a string stays `str`, and `{"b64": ...}` becomes `bytes`.
    """
    shape, items, kinds = flat = flatten(name, value)
    dtype: type
    if kinds == {bool}:
        dtype = bool
    elif kinds == {int} and -(2**63) <= min(items) <= max(items) < 2**63:
        dtype = np.int64
    elif kinds == {int} and 0 <= min(items) <= max(items) < 2**64:
        dtype = np.uint64
    elif kinds <= {int, float, type(None)}:
        dtype = np.float64
    elif kinds <= {str, dict} and all(isinstance(item, str) or is_b64(item) for item in items):
        dtype, items = object, [item if isinstance(item, str) else from_base64(name, item["b64"]) for item in items]
    else:
        raise InvalidTensorError(name, f"expected numbers, booleans or strings alone, got {flat.describe_kinds()}")
    return np.array(items, dtype).reshape(shape)


def from_base64(name: str, text: Any) -> bytes:
    if isinstance(text, str) and len(text) % 4 == 0:
        with contextlib.suppress(ValueError):
            return binascii.a2b_base64(text, strict_mode=True)
    raise InvalidTensorError(name, "expected b64 to be padded base64 in the standard alphabet")


def to_base64(data: bytes) -> dict[str, str]:
    return {"b64": binascii.b2a_base64(data, newline=False).decode()}
