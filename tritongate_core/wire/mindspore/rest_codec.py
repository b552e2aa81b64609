"""MindSpore Serving's REST bodies."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import orjson

from tritongate_core.contract.rows import BYTES, STR, Failure
from tritongate_core.errors import InvalidArgumentError, InvalidTensorError, TooLargeError, quote_all
from tritongate_core.tensor import DTYPES, MAX_RANK, Arrays, check_names
from tritongate_core.wire import causes, json_values
from tritongate_core.wire.mindspore.grpc_codec import ServableSpec, missing_input
from tritongate_core.wire.mindspore.instance_values import TYPE_NAMES
from tritongate_core.wire.mindspore.instances import (
    Instance,
    Value,
    check_count,
    common_failure,
    find_problem,
    validated,
)

_MAX_EMPTY_ROWS = 1 << 18
_NUMBER_TYPES = {int: DTYPES["int32"], float: DTYPES["float32"], bool: DTYPES["bool"]}


def decode_request(body: bytes, spec: ServableSpec, names: Sequence[str]) -> list[Instance]:
    request = json_values.parse(body.partition(b"\0")[0], lenient=False)  # Some C clients append a NUL.
    try:
        given = _read_instances(request, names)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"Parser request failed, {error}") from None
    try:
        instances = [{name: validated(name, instance[name]) for name in names} for instance in given]
    except KeyError as error:
        raise missing_input(error.args[0], spec) from None
    # A value with no bytes can still have billions of empty rows, and a JSON reply would print each of them.
    empty_rows = sum([math.prod(shape[:-1]) for one in instances for _, shape, data in one.values() if not data])
    if empty_rows > _MAX_EMPTY_ROWS:
        raise TooLargeError(f"expected at most {_MAX_EMPTY_ROWS} empty rows in a request; send fewer")
    return instances


def _read_instances(request: Any, names: Sequence[str]) -> list[Instance]:
    """Like MindSpore Serving, this also rejects a malformed value that the method does not take."""
    listed = request.get("instances") if isinstance(request, dict) else None
    listed = [listed] if isinstance(listed, dict) else listed
    if not isinstance(listed, list) or not all(isinstance(one, dict) and one and "" not in one for one in listed):
        raise InvalidArgumentError('expected {"instances": [{"input name": value, ...}, ...]}, with no empty instance')
    check_count(len(listed))
    check_names(*map(len, listed))
    return [{name: _read_value(name, value, used=name in names) for name, value in one.items()} for one in listed]


def _read_value(name: str, value: Any, *, used: bool) -> Value:
    flat = json_values.flatten(name, value)
    if len(flat.kinds) != 1 or type(None) in flat.kinds:
        raise InvalidTensorError(
            name,
            f"expected values of one kind, got {flat.describe_kinds() or 'none'}; write floats as 1.0, "
            'or send {"b64": ..., "type": ..., "shape": ...}',
        )
    (kind,) = flat.kinds
    if dtype := _NUMBER_TYPES.get(kind):
        return Value(dtype.name, flat.shape, json_values.pack_numbers(name, flat.items, dtype) if used else b"")
    first = flat.items[0]
    item = _read_object(name, first) if kind is dict else Value(STR, (), first.encode())
    if len(flat.items) > 1 or (flat.shape and item.type not in (STR, BYTES)):
        raise InvalidTensorError(name, "a list can hold numbers, booleans, or one string or bytes value")
    if flat.shape:
        # Inside a list, MindSpore Serving does not decode a `str` object's base64, and servables may rely on that.
        return Value(item.type, flat.shape, first["b64"].encode() if kind is dict and item.type == STR else item.data)
    if item.type in (STR, BYTES):
        expected = None if math.prod(item.shape) == 1 else f"one {item.type} value, got shape {list(item.shape)}"
    else:
        expected = find_problem(item)
    if expected:
        raise InvalidTensorError(name, f"expected {expected}")
    return item


def _read_object(name: str, value: dict[str, Any]) -> Value:
    kind, shape = value.get("type", BYTES), value.get("shape", [])
    if "b64" not in value or not value.keys() <= {"b64", "type", "shape"}:
        raise InvalidTensorError(name, f"expected b64, and type and shape at most, got {quote_all(value)}")
    if not isinstance(kind, str) or kind not in TYPE_NAMES:
        raise InvalidTensorError(name, f"expected type to be one of {', '.join(TYPE_NAMES)}")
    if not isinstance(shape, list) or len(shape) > MAX_RANK or not set(map(type, shape)) <= {int}:
        raise InvalidTensorError(name, f"expected shape to be a list of up to {MAX_RANK} whole numbers")
    return Value(TYPE_NAMES[kind], tuple(shape), json_values.from_base64(name, value["b64"]))


def encode_reply(answers: Sequence[Instance | Failure]) -> bytes:
    """For a rejected request, `answers` is a single Failure."""
    failure = common_failure(answers)
    reply = _write_answer(failure) if failure else {"instances": [_write_answer(answer) for answer in answers]}
    return orjson.dumps(reply, option=orjson.OPT_SORT_KEYS | orjson.OPT_SERIALIZE_NUMPY)


def _write_answer(answer: Instance | Failure) -> dict[str, Any]:
    if isinstance(answer, Failure):
        return {"error_msg": answer.text.encode(errors="replace").decode()}
    return {name: _write_value(value) for name, value in answer.items()}


def _write_value(value: Value) -> Any:
    kind, shape, data = value
    if kind in (STR, BYTES):
        item = data.decode(errors="replace") if kind == STR else json_values.to_base64(data)
        return [item] if shape else item
    array = np.frombuffer(data, DTYPES[kind].numpy).reshape(shape)
    if not shape or not array.size:
        return array.tolist()
    # Like MindSpore Serving, print floats as doubles. NaN and the infinities become null.
    return array.astype(np.float64) if array.dtype.kind == "f" else array


def encode_request(instances: Sequence[Instance]) -> bytes:
    listed = [{name: _write_input(value) for name, value in instance.items()} for instance in instances]
    try:
        return orjson.dumps({"instances": listed})
    except orjson.JSONEncodeError:
        raise InvalidArgumentError("expected the names of the inputs to be valid Unicode") from None


def _write_input(value: Value) -> Any:
    """Numbers go in base64, the only form that keeps their type."""
    kind, shape, data = value
    if kind in (STR, BYTES):
        return _write_value(Value(kind, (), data))
    return {**json_values.to_base64(data), "type": kind, **({"shape": shape} if shape else {})}


def decode_reply(body: bytes) -> list[Arrays | Failure] | Failure:
    """A single Failure means that the request was rejected, or that all instances had that error."""
    match json_values.parse(body, lenient=True):
        case {"instances": list(instances)} if all(isinstance(instance, dict) for instance in instances):
            return list(map(_read_answer, instances))
        case {"error_msg": str(text)}:
            return Failure(causes.NO_CODE, text)
    raise InvalidArgumentError("expected a JSON object with 'instances' or 'error_msg'")


def _read_answer(answer: dict[str, Any]) -> Arrays | Failure:
    if len(answer) == 1 and isinstance(text := answer.get("error_msg"), str):
        return Failure(causes.NO_CODE, text)
    return {name: json_values.to_array(name, value) for name, value in answer.items()}
