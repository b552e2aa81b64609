"""Converts between Python values and the values of a servable's instance.

A method declares no input types, so plain values get the types that MindSpore Serving would give them. A single number
is typed as in its Python client. A list, which that client rejects, is typed as in its REST API.
"""

from typing import Any

import numpy as np

from tritongate_core.contract.rows import BYTES, STR
from tritongate_core.errors import InvalidTensorError
from tritongate_core.tensor import DTYPES, STRING, Tensor, to_array
from tritongate_core.wire.mindspore.grpc_codec import TYPES
from tritongate_core.wire.mindspore.instances import Value, validated
from tritongate_core.wire.values import as_bytes, is_typed, to_own_array, to_tensor

TYPE_NAMES = {name: name for name in TYPES.values()} | {f"fp{bits}": f"float{bits}" for bits in (16, 32, 64)}
"""The names that `type` may have in JSON, and the type that each stands for."""


def to_value(name: str, value: Any) -> Value:
    """Raises InvalidArgumentError."""
    if isinstance(value, str | bytes | bytearray | memoryview):
        return Value(STR if isinstance(value, str) else BYTES, (1,), bytes(to_tensor(name, value, STRING).data)[4:])
    if isinstance(value, np.generic):
        value = np.asarray(value)
    if isinstance(value, bool | int | float):
        tensor = to_tensor(name, [value], DTYPES["float64"] if isinstance(value, float) else None)
    else:
        tensor = _with_rest_types(name, value)
    if tensor.dtype is STRING and tensor.shape in ((), (1,)):
        return to_value(name, np.asarray(value, object).flat[0])
    if tensor.dtype.name not in TYPES.values():
        got = f"{tensor.dtype.name} {list(tensor.shape)}"
        raise InvalidTensorError(
            name, f"expected numbers, or one string or bytes value, got {got}; send an instance for each"
        )
    return Value(tensor.dtype.name, tensor.shape, bytes(tensor.data))


def _with_rest_types(name: str, value: Any) -> Tensor:
    if isinstance(value, dict) or (isinstance(value, list) and value and isinstance(value[0], dict)):
        raise InvalidTensorError(name, "expected an array, a list, a number, text or bytes, got a dict")
    tensor = to_tensor(name, value)
    plain_integers = tensor.dtype.numpy.kind in "iu" and not is_typed(value)
    return to_tensor(name, value, DTYPES["int32"]) if plain_integers else tensor


def from_value(value: Value) -> Any:
    """Returns an array, a str or bytes."""
    kind, shape, data = value
    if kind in (STR, BYTES):
        return data.decode() if kind == STR else data
    return to_own_array(Tensor(DTYPES[kind], shape, data))


def from_json(name: str, value: Any) -> Any:
    """For a request file: the REST API's types, with more lenient syntax. Raises InvalidArgumentError."""
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], dict):
        value = value[0]
    if isinstance(value, dict):
        return _from_object(name, value)
    tensor = _with_rest_types(name, value)
    return value if tensor.dtype is STRING else to_array(tensor)


def _from_object(name: str, value: dict[str, Any]) -> Any:
    given = {key.lower(): item for key, item in value.items()}
    try:
        kind, shape = TYPE_NAMES[given.pop("type", BYTES).lower()], given.pop("shape", [])
        if isinstance(shape, list):
            return from_value(validated(name, Value(kind, tuple(int(str(size)) for size in shape), as_bytes(given))))
    except (KeyError, ValueError, AttributeError):
        pass
    raise InvalidTensorError(
        name,
        "expected an object with base64 under 'b64', perhaps a 'type' such as float32 and a "
        "'shape' of whole numbers, and nothing else",
    )
