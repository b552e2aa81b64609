"""Sizes that are not known until a call arrives, as products of symbols, and what is known about a tensor."""

import enum
import itertools
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

_serial_numbers = itertools.count()


@dataclass(frozen=True)
class Symbolic:
    """A factor times some unknowns. Two sizes that compare equal are equal on every call."""

    factor: int
    row_counts: tuple[str, ...] = ()
    """The inputs whose number of rows it is multiplied by. Each has at least one row."""
    others: tuple[int, ...] = ()
    """Any other unknowns, such as the length of the longest history. They may be 0."""


Size = int | Symbolic
Shape = tuple[Size, ...]


def row_count(name: str) -> Symbolic:
    return Symbolic(1, (name,))


def unknown(like: Size = 1) -> Symbolic:
    """A size that equals no other. It grows with the rows if `like` does."""
    return Symbolic(1, _symbolic(like).row_counts, (next(_serial_numbers),))


def product(sizes: Iterable[Size]) -> Size:
    parts = [_symbolic(size) for size in sizes]
    row_counts, others = (name for part in parts for name in part.row_counts), (n for p in parts for n in p.others)
    return _size(math.prod(part.factor for part in parts), row_counts, others)


def quotient(total: Size, divisor: Size) -> Size | None:
    """None if the divisor may be 0, or has a row count that the total lacks."""
    whole, part = _symbolic(total), _symbolic(divisor)
    if part.factor <= 0 or part.others or Counter(part.row_counts) - Counter(whole.row_counts):
        return None
    row_counts = (Counter(whole.row_counts) - Counter(part.row_counts)).elements()
    if whole.factor % part.factor:
        return unknown(_size(1, row_counts, ()))
    return _size(whole.factor // part.factor, row_counts, whole.others)


def growth(size: Size) -> int:
    """0 if the size stays as it is when the rows are repeated, and 1 if it grows in proportion."""
    return len(size.row_counts) if isinstance(size, Symbolic) else 0


def _symbolic(size: Size) -> Symbolic:
    return size if isinstance(size, Symbolic) else Symbolic(int(size))


def _size(factor: int, row_counts: Iterable[str], others: Iterable[int]) -> Size:
    size = Symbolic(factor, tuple(sorted(row_counts)), tuple(sorted(others)))
    return size if factor and (size.row_counts or size.others) else factor


class Repeat(enum.Enum):
    """What becomes of a tensor when a call's one row is sent several times over.

    Each member also says that every op on the way to the tensor fails on the repeated rows only if it fails on the one.
    """

    SAME = enum.auto()
    """It does not change."""
    TILED = enum.auto()
    """It is repeated along axis 0."""
    SHIFTED = enum.auto()
    """It lists indices. They are repeated, and each copy points into its own copy of the row."""
    SIZES = enum.auto()
    """It holds sizes, which change as its `content` says."""


@dataclass(frozen=True, eq=False)
class Facts:
    """What holds for a tensor on every call in which its op succeeds. None means that nothing is known."""

    shape: Shape | None = None
    repeat: Repeat | None = None
    content: NDArray[Any] | None = None
    """Its values. Sizes among them make it an array of objects. An op whose content is known cannot fail."""
    bounds: Shape | None = None
    """If it lists indices: the shape that they all lie in. They are in row-major order."""
