"""Inputs that are the same on every row of a request, as a user's features are for a ranker."""

import math
import struct

from google.protobuf.message import DecodeError

from tritongate_core.strings import ProtoStrings, pack_strings, unpack_strings
from tritongate_core.tensor import STRING, Tensor

MIN_REPEATED_ROWS = 16
"""With fewer rows, looking for inputs that repeat would cost more than it saves."""


def repeat_row(tensor: Tensor, rows: int) -> Tensor:
    """`tensor` has one row. Protobuf reads one message after another as their merge, so strings repeat as bytes too."""
    dtype, shape, data = tensor
    values = ProtoStrings(data.field, data.message * rows) if isinstance(data, ProtoStrings) else bytes(data) * rows
    return Tensor(dtype, (rows, *shape[1:]), values)


def repeated_row(tensor: Tensor) -> Tensor | None:
    """Its first row, if all its rows have the same bytes. Only the strings of that row are decoded."""
    dtype, shape, data = tensor
    raw = data.message if isinstance(data, ProtoStrings) else bytes(data)
    # A message may start with its type and its shape, which take fewer bytes than MIN_REPEATED_ROWS.
    row_size, head_size = divmod(len(raw), shape[0])
    row = raw[len(raw) - row_size :]
    if not raw.endswith(row + row) or raw[head_size:] != row * shape[0]:
        return None
    one = ProtoStrings(data.field, row) if isinstance(data, ProtoStrings) else row
    if dtype is STRING and not _is_whole_row(one, raw[:head_size], math.prod(shape[1:])):
        return None
    return Tensor(dtype, (1, *shape[1:]), one)


def _is_whole_row(row: bytes | ProtoStrings, head: bytes, count: int) -> bool:
    """Bytes can repeat although the strings differ, if each run of them starts in the middle of a string."""
    try:
        strings = unpack_strings(row)
        if isinstance(row, ProtoStrings):
            return len(strings) == count and not unpack_strings(ProtoStrings(row.field, head))
    except (DecodeError, struct.error):
        return False
    return len(strings) == count and not head and pack_strings(strings) == row
