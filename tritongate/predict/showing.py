"""A service's answers and description, as text for a person."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np

from tritongate.client import Description

_MOST_VALUES = 200
_FEWEST_CLASSES = 5
_LONGEST_STRING = 200


def outputs(values: Mapping[str, Any]) -> str:
    return "\n".join(_output(name, value) for name, value in values.items())


def _output(name: str, value: Any) -> str:
    if not isinstance(value, np.ndarray):
        return f"{name}: {_string(value)}"
    head = f"{name}: {'string' if value.dtype.kind == 'O' else value.dtype.name} {list(value.shape)}"
    text = np.array2string(
        value,
        max_line_width=110,
        precision=6,
        separator=", ",
        threshold=_MOST_VALUES,
        formatter={"object": _string},
    )
    one_row = value.size >= _FEWEST_CLASSES and value.size == value.shape[-1]
    if one_row and value.dtype.kind == "f" and not np.isnan(value).any():
        # One row of scores: what a person looks for first, and what the middle of a long row would hide.
        best = int(value.argmax())
        head += f", largest {value.flat[best]:.6g} at index {best}"
    return f"{head}\n{textwrap.indent(text, '  ')}"


def _string(value: Any) -> str:
    try:
        shown = repr(value.decode() if isinstance(value, bytes) else value)
    except UnicodeDecodeError:
        shown = repr(value)
    return shown if len(shown) <= _LONGEST_STRING else f"{shown[:_LONGEST_STRING]}... ({len(value)} in all)"


def description(found: Description) -> str:
    lines = [f"signature {found.signature}"]
    for role, infos in (("input ", found.inputs), ("output", found.outputs)):
        for name, info in infos.items():
            lines.append(f"  {role} {name}: {info.dtype} {'of any shape' if info.shape is None else list(info.shape)}")
    return "\n".join(lines)
