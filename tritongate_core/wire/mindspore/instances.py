"""A servable's instances: their validation, and their encoding as the rows of one string tensor for Triton."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tritongate_core.contract import rows
from tritongate_core.contract.rows import BYTES, STR, Failure
from tritongate_core.errors import InvalidArgumentError, TooLargeError, quote
from tritongate_core.strings import pack_strings, unpack_strings
from tritongate_core.tensor import DTYPES, MAX_RANK, STRING, Tensor

_MAX_INSTANCES = 1 << 16


class Value(NamedTuple):
    type: str
    """NumPy's name for a number or bool, or STR, or BYTES."""
    shape: tuple[int, ...]
    data: bytes


Instance = dict[str, Value]


def check_count(count: int) -> None:
    if not count:
        raise InvalidArgumentError("the request has no instance; send at least one")
    if count > _MAX_INSTANCES:
        raise TooLargeError(f"expected at most {_MAX_INSTANCES} instances, got {count}; send fewer at a time")


def validated(name: str, value: Value) -> Value:
    """Returns the value, or raises if MindSpore Serving would reject it."""
    if expected := find_problem(value):
        raise InvalidArgumentError(
            f"Instances input value check failed, detail: input {quote(name)}: expected {expected}"
        )
    return value


def find_problem(value: Value) -> str | None:
    """None if the value is valid. Otherwise what was expected, worded to follow "expected" in a message."""
    kind, shape, data = value
    if len(shape) > MAX_RANK:
        return f"at most {MAX_RANK} axes, got {len(shape)}"
    if kind in (STR, BYTES):
        if shape not in ((), (1,)):
            return f"one {kind} value of shape [] or [1], got shape {list(shape)}"
        utf8 = kind == BYTES or data.decode(errors="ignore").encode() == data
        return None if utf8 else "a string in UTF-8; send other data as bytes"
    if shape and min(shape) <= 0 and (min(shape) < 0 or 0 in shape[:-1] or math.prod(shape[:-1]) >= 2**31):
        return f"sizes above 0, or 0 for the last axis only, got shape {list(shape)}"
    size = math.prod(shape) * DTYPES[kind].numpy.itemsize
    return None if size == len(data) else f"{size} bytes for {kind} {list(shape)}, got {len(data)}"


def pack(method: str, instances: Sequence[Instance]) -> Tensor:
    """Each instance must hold exactly the method's inputs, in the method's order."""
    items: list[bytes] = []
    for instance in instances:
        items.append(rows.encode_instance_header(method, tuple([value[:2] for value in instance.values()])))
        items += [value.data for value in instance.values()]
    return Tensor(STRING, (len(instances), len(items) // len(instances)), pack_strings(items))


def unpack(results: Tensor, names: Sequence[str]) -> list[Instance | Failure]:
    items, width = unpack_strings(results.data), results.shape[1]
    answers: list[Instance | Failure] = []
    for start in range(0, len(items), width):
        header = rows.decode_result_header(items[start])
        if isinstance(header, Failure):
            answers.append(header)
        else:
            columns = zip(names, header, items[start + 1 : start + width], strict=False)
            answers.append({name: Value(kind, shape, data) for name, (kind, shape), data in columns})
    return answers


def common_failure(answers: Sequence[Instance | Failure]) -> Failure | None:
    """If all instances failed with the same error, MindSpore Serving reports it once, for the whole request."""
    first = answers[0]
    return first if isinstance(first, Failure) and answers.count(first) == len(answers) else None
