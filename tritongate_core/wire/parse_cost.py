"""Judges, without parsing a body, how many separate values parsing it would make.

A run of raw numbers costs a copy. Anything else costs time and memory for each value, and two bytes can be a value.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
from google.protobuf.message import Message

from tritongate_core.errors import InvalidArgumentError

_SMALL_JSON_BYTES, _LARGE_JSON_BYTES = 32 << 10, 4 << 20
OWN_VALUE_BYTES = 1024
"""Where our own Python code reads each value, as in an instance or an example, one counts as this many bytes."""
_SMALL_PROTOBUF_BYTES = 1 << 20
MEDIUM_PROTOBUF_BYTES = 4 << 20
"""Up to this size, looking into a ranker's hundred tensors for raw runs would cost more than parsing them does."""
_BYTES_PER_VALUE = 16  # Protobuf's parser reads this many bytes of the smallest fields while Python makes one object.
_MAX_ENTRIES = 70_000  # Above every protocol's own limit for inputs, outputs, tasks or instances.
_MAX_WALKED_MESSAGES, _MAX_WALKED_FIELDS, _MIN_WALKED_BYTES = 512, 32, 4 << 10
_LENGTH_DELIMITED, _FIXED_SIZES = 2, {1: 8, 5: 4}


def of_json(body: bytes) -> int:
    if len(body) < _SMALL_JSON_BYTES:
        return 0
    if len(body) > _LARGE_JSON_BYTES:
        return len(body) // 2
    text = np.frombuffer(body, np.uint8)  # NumPy counts several times as fast as `bytes` does.
    return int(sum([np.count_nonzero(text == mark) for mark in b",[{"]))


def of_protobuf(schema: type[Message], body: bytes) -> int:
    """`schema` must spell out the tensors. Raises InvalidArgumentError if the body has absurdly many entries."""
    if len(body) < _SMALL_PROTOBUF_BYTES:
        return 0
    fields = list(islice(_fields(body, 0, len(body)), _MAX_ENTRIES + 1))
    if len(fields) > _MAX_ENTRIES:
        raise InvalidArgumentError(f"the body has more than {_MAX_ENTRIES} inputs, outputs or instances; send fewer")
    raw = _raw_bytes(schema.DESCRIPTOR, body, fields) if len(body) > MEDIUM_PROTOBUF_BYTES else 0
    return (len(body) - raw) // _BYTES_PER_VALUE


def _raw_bytes(schema: Any, body: bytes, fields: list[tuple[int, int, int]]) -> int:
    """How many of these fields' bytes are in long runs of a tensor's values."""
    total, least = 0, max(_MIN_WALKED_BYTES, len(body) // _MAX_WALKED_MESSAGES)
    for number, start, end in fields:
        if end - start < least or (field := schema.fields_by_number.get(number)) is None:
            continue
        if field.message_type:
            total += _raw_bytes(field.message_type, body, list(islice(_fields(body, start, end), _MAX_WALKED_FIELDS)))
        elif field.type == field.TYPE_BYTES or field.name.endswith("_val"):
            total += end - start
    return total


def _fields(body: bytes, at: int, end: int) -> Iterator[tuple[int, int, int]]:
    """The number of each field, and where its value starts and ends. It stops at a malformed one."""
    while at < end:
        tag, at = _varint(body, at, end)
        if tag & 7 == _LENGTH_DELIMITED:
            size, at = _varint(body, at, end)
        elif not (size := _FIXED_SIZES.get(tag & 7, 0) if tag & 7 else _varint(body, at, end)[1] - at):
            return
        if at + size > end:
            return
        yield tag >> 3, at, at + size
        at += size


def _varint(body: bytes, at: int, end: int) -> tuple[int, int]:
    if at < end and body[at] < 0x80:
        return body[at], at + 1
    value = 0
    for index, byte in enumerate(body[at : min(at + 10, end)]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    return 0, end + 1
