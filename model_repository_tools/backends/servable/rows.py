"""Converts between an instance's values and its row in Triton's tensor. `contract.rows` defines the format."""

from collections.abc import Sequence

import numpy as np

from tritongate_core.contract import rows as contract
from tritongate_core.contract.rows import BYTES, STR, Failure

from .mindspore_api.values import NUMPY_TYPES, TYPE_NAMES, Blob, Outcome, Value


def decode_instance(row: Sequence[bytes]) -> tuple[str, list[Value]]:
    """Return the method's name and its inputs. Raises ValueError for a malformed row."""
    method, layout = contract.decode_instance_header(row[0])
    if len(row) <= len(layout):
        raise ValueError(f"it describes {len(layout)} inputs, and holds {len(row) - 1}")
    values: list[Value] = []
    for column, (kind, shape) in enumerate(layout, 1):
        data = row[column]
        if kind in NUMPY_TYPES:  # Copied into a bytearray, because a stage may write to its arguments.
            values.append(np.frombuffer(bytearray(data), NUMPY_TYPES[kind]).reshape(shape))
        elif kind == BYTES:
            values.append(Blob(kind, shape, bytearray(data)))
        elif kind == STR:
            data.decode()  # Reject invalid UTF-8 here, as the caller's mistake.
            values.append(Blob(kind, shape, data))
        else:
            raise ValueError(f"its first column is not as specified (there is no type {kind!r:.80})")
    return method, values


def encode_outcome(outcome: Outcome, width: int) -> list[bytes]:
    row = [b""] * width
    if isinstance(outcome, Failure):
        return [contract.encode_failure_header(outcome), *row[1:]]
    layout = []
    for column, value in enumerate(outcome, 1):
        if isinstance(value, Blob):
            layout.append((value.type, value.shape))
            row[column] = bytes(value.data)
        else:
            layout.append((TYPE_NAMES[value.dtype], value.shape))
            row[column] = value.tobytes()
    row[0] = contract.encode_result_header(tuple(layout))
    return row
