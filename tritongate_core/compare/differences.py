"""Compares one output of OLD with the same output of NEW."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tritongate_core.errors import shorten

DEFAULT_RTOL, DEFAULT_ATOL = 1e-4, 1e-5
_MAX_ID = 2**23  # From here on every float32 is a whole number, so being one says nothing.
_SCALE_OF_ZEROS = 0.01  # For an output that has only been 0. It forgives about one float32 rounding of 1.
_MAX_VALUE_LENGTH = 60


@dataclass(frozen=True)
class ValueRange:
    """What a float output has held so far. More values can only widen the default tolerance."""

    largest: float = 0
    """The largest finite magnitude on OLD. A wrong answer of NEW must not widen the tolerance."""
    only_ids: bool = True
    """Whether both sides have held only whole numbers that a float32 tells apart."""

    def including(self, old: NDArray[Any], new: NDArray[Any]) -> "ValueRange":
        largest = float(np.abs(old[np.isfinite(old)]).max(initial=0))
        return ValueRange(max(self.largest, largest), self.only_ids and _are_ids(old) and _are_ids(new))


def _are_ids(values: NDArray[Any]) -> bool:
    finite = values[np.isfinite(values)]
    return float(np.abs(finite).max(initial=0)) < _MAX_ID and np.array_equal(finite, np.rint(finite))


@dataclass(frozen=True)
class Tolerance:
    """Floats may differ by atol + rtol x |old|."""

    rtol: float = DEFAULT_RTOL
    atol: float | None = None
    """None stands for the default, which depends on the output."""

    def for_output(self, held: ValueRange) -> "Tolerance":
        """The default `atol` forgives rounding near zero, which is as small as the output's other values are.

        It shrinks with the output, so that small scores are told apart. It never grows, because one large value, such
        as a mask of -1e9, would then hide every other difference.
        """
        if self.atol is not None:
            return self
        if held.only_ids and self.rtol <= DEFAULT_RTOL:
            return Tolerance(0, 0)
        return Tolerance(self.rtol, DEFAULT_ATOL * min(held.largest or _SCALE_OF_ZEROS, 1))


@dataclass(frozen=True)
class Difference:
    problem: str | None
    """One of "name", "dtype", "shape" and "values", or None if the two count as equal."""
    size: float = 0
    """The absolute difference. Infinite if there is none to measure, as between two shapes or two strings."""
    index: tuple[int, ...] | None = None
    old: str | None = None
    new: str | None = None

    @property
    def severity(self) -> tuple[bool, float]:
        return self.problem is not None, self.size


def find_difference(old: NDArray[Any] | None, new: NDArray[Any] | None, tolerance: Tolerance) -> Difference:
    """The largest difference beyond the tolerance or, failing that, within it. None stands for a missing output.

    `tolerance` is the output's own, from `Tolerance.for_output`.
    """
    if old is None or new is None:
        return Difference("name", math.inf, None, *("missing" if one is None else "present" for one in (old, new)))
    if _dtype(old) != _dtype(new):
        return Difference("dtype", math.inf, None, _dtype(old), _dtype(new))
    if old.shape != new.shape:
        return Difference("shape", math.inf, None, str(list(old.shape)), str(list(new.shape)))
    before, after = old.reshape(-1), new.reshape(-1)
    sizes, beyond = _measure(before, after, tolerance)
    if not sizes.any():
        return Difference(None)
    wrong = bool(beyond.any())
    place = int((np.where(beyond, sizes, 0) if wrong else sizes).argmax())
    index = tuple(map(int, np.unravel_index(place, old.shape)))
    return Difference(
        "values" if wrong else None, sizes[place].item(), index, _show(before[place]), _show(after[place])
    )


def _measure(old: NDArray[Any], new: NDArray[Any], tolerance: Tolerance) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """For each element, the absolute difference and whether it is beyond the tolerance."""
    if old.dtype.kind == "O":
        unequal = np.not_equal(old, new)
        return np.where(unequal, np.inf, 0), unequal
    if old.dtype.kind != "f":
        # Doubles would lose digits, and a signed subtraction may overflow. In uint64, it wraps to the right result.
        sizes = np.maximum(old, new).astype(np.uint64) - np.minimum(old, new).astype(np.uint64)
        return sizes, sizes > 0
    with np.errstate(all="ignore"):
        old, new = old.astype(np.float64), new.astype(np.float64)
        same = (old == new) | (np.isnan(old) & np.isnan(new))
        sizes = np.where(same, 0, np.where(np.isfinite(old) & np.isfinite(new), np.abs(new - old), np.inf))
        return sizes, np.isinf(sizes) | (sizes > (tolerance.atol or 0) + tolerance.rtol * np.abs(old))


def _dtype(array: NDArray[Any]) -> str:
    if array.dtype.kind != "O":
        return array.dtype.name
    return "text" if array.size and isinstance(array.flat[0], str) else "bytes"


def _show(value: Any) -> str:
    return shorten(repr(value) if isinstance(value, str | bytes) else str(value), _MAX_VALUE_LENGTH)
