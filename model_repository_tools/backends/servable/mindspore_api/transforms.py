"""What the standard servables use of `mindspore.dataset.transforms.c_transforms`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

__all__ = ["Compose"]


class Compose:
    def __init__(self, transforms: Iterable[Callable[..., Any]]) -> None:
        self.transforms = list(transforms)

    def __call__(self, *values: Any) -> Any:
        for transform in self.transforms:
            result = transform(*values)
            values = result if isinstance(result, tuple) else (result,)
        return values[0] if len(values) == 1 else values
