"""Reads the values in a JSON reply as arrays. JSON has no types, so each gets the widest one of its kind."""

import contextlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tritongate_core.errors import InvalidTensorError
from tritongate_core.wire import json_values
from tritongate_core.wire.values import is_b64


def to_array(name: str, value: Any) -> NDArray[Any]:
    """null becomes NaN, a string stays `str`, and `{"b64": ...}` becomes `bytes`. Raises InvalidArgumentError."""
    flat = json_values.flatten(name, value)
    return _flat_array(name, flat).reshape(flat.shape)


def _flat_array(name: str, flat: json_values.FlatValue) -> NDArray[Any]:
    _, items, kinds = flat
    if kinds == {bool}:
        return np.array(items, bool)
    if kinds == {int}:
        with contextlib.suppress(OverflowError):
            return np.array(items, np.int64)
        if min(items) >= 0 and max(items) < 2**64:
            return np.array(items, np.uint64)
    if kinds <= {int, float, type(None)}:
        return np.array(items, np.float64)
    if kinds <= {str, dict}:
        return np.array([_string(name, item) for item in items] if dict in kinds else items, object)
    raise InvalidTensorError(name, f"expected values of one kind, got {flat.describe_kinds()}")


def _string(name: str, item: str | dict[str, Any]) -> str | bytes:
    if isinstance(item, str):
        return item
    if not is_b64(item):
        raise InvalidTensorError(name, 'expected a string or {"b64": "..."}, got another object')
    return json_values.from_base64(name, item["b64"])
