"""Reads and writes the rows of `instances` and `results`, which docs/servables.md specifies."""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from .mindspore_api.values import DTYPES, NAMES, Blob, Failure, Value

INPUT, OUTPUT = "instances", "results"
_LONGEST_ERROR = 8000  # characters

_Layout = tuple[tuple[Any, tuple[int, ...]], ...]


def read(row: Sequence[bytes]) -> tuple[str, list[Value]]:
    """Return the method and its inputs. Raises ValueError."""
    method, layout = _read_header(row[0])
    if len(row) <= len(layout):
        raise ValueError(f"it describes {len(layout)} inputs, and holds {len(row) - 1}")
    values: list[Value] = []
    for column, (kind, shape) in enumerate(layout, 1):
        data = row[column]
        if type(kind) is not str:
            values.append(np.frombuffer(bytearray(data), kind).reshape(shape))  # A copy, since stages may write.
        elif kind == "str":
            data.decode()
            values.append(Blob(kind, shape, data))
        else:
            values.append(Blob(kind, shape, bytearray(data)))
    return method, values


@functools.lru_cache(maxsize=1024)
def _read_header(header: bytes) -> tuple[str, _Layout]:
    try:
        fields = json.loads(header)
        layout = tuple(
            (name if name in ("str", "bytes") else DTYPES[name], tuple(map(int, shape)))
            for name, shape in fields["inputs"]
        )
        if any(size < 0 for _, shape in layout for size in shape):
            raise ValueError("a shape is negative")
        return str(fields["method"]), layout
    except (KeyError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"its first column is not as specified ({error!r})") from None


def write(values: Sequence[Value], width: int) -> list[bytes]:
    row = [b""] * width
    layout = []
    for column, value in enumerate(values, 1):
        if isinstance(value, Blob):
            layout.append((value.type, value.shape))
            row[column] = bytes(value.data)
        else:
            layout.append((NAMES[value.dtype], value.shape))
            row[column] = value.tobytes()
    row[0] = _write_header(tuple(layout))
    return row


@functools.lru_cache(maxsize=1024)
def _write_header(layout: _Layout) -> bytes:
    return json.dumps({"outputs": layout}).encode()


def write_failure(failure: Failure, width: int) -> list[bytes]:
    text = failure.text[:_LONGEST_ERROR].encode(errors="backslashreplace").decode()
    return [json.dumps({"code": failure.code, "error": text}).encode(), *[b""] * (width - 1)]
