"""What a service says that it takes and gives."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class TensorInfo:
    dtype: str
    """NumPy's name for it, or "string"."""
    shape: tuple[int, ...] | None
    """An axis of -1 has any size; None is any rank."""


@dataclass(frozen=True)
class Description:
    signature: str
    inputs: Mapping[str, TensorInfo]
    outputs: Mapping[str, TensorInfo]
