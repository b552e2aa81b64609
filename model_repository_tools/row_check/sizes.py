"""Arithmetic on the numbers from which a graph computes its shapes and axes.

A number is a constant (an int or a float), a Length, a Count, a Longest or VARIES. Each function returns what it can
show, and otherwise UNKNOWN if no operand depends on the rows, and VARIES if one does.
"""

import enum
import operator
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Unit:
    """What an axis lists: the rows, or the entries of a sparse tensor, of which each row has its own number."""

    origin: Hashable
    """Two axes with the same origin list the same entries in the same order."""
    in_every_row: bool = False
    """Whether each row has at least one."""
    shared: bool = False
    """Whether rows share entries, as they do the distinct ids of a call. Rows may read these but not write to them.

    The places of padded lists count as shared too, since their number depends on the other rows.
    """


ROW = Unit("row", in_every_row=True)


@dataclass(frozen=True)
class Count:
    """`factor` times the number of units in the call."""

    factor: int
    unit: Unit


ROW_COUNT = Count(1, ROW)


@dataclass(frozen=True)
class Length:
    """The same for all requests that are merged, but perhaps not for other ones, as a text's length is."""

    traced: int | None


class _Varies(enum.Enum):
    VARIES = enum.auto()


UNKNOWN = Length(None)
VARIES = _Varies.VARIES
"""Depends on the other rows of the call."""


@dataclass(frozen=True)
class Longest:
    """The most items that any row of the call has in a list."""

    splits: frozenset[str]
    """What made the list. If there are several, every call that succeeds has the same number for each."""


Number = int | float | Length | Count | Longest | _Varies


def is_fixed(number: Number | None) -> bool:
    return not isinstance(number, Count | Longest | _Varies)


def blur(*numbers: Number) -> Number:
    """The result of any function of the numbers."""
    return UNKNOWN if all(map(is_fixed, numbers)) else VARIES


def _traced(number: Number) -> int | None:
    return number.traced if isinstance(number, Length) else number if isinstance(number, int) else None


def lifted(function: Callable[[int, int], int | None]) -> Callable[[Number, Number], Number]:
    """Extend a function of integers to all numbers."""

    def apply(left: Number, right: Number) -> Number:
        first, second = _traced(left), _traced(right)
        if first is None or second is None or (result := function(first, second)) is None:
            return blur(left, right)
        return int(result) if isinstance(left, int) and isinstance(right, int) else Length(int(result))

    return apply


def add(left: Number, right: Number) -> Number:
    if isinstance(left, Count) and isinstance(right, Count) and left.unit == right.unit:
        return Count(left.factor + right.factor, left.unit)
    return right if left == 0 else left if right == 0 else lifted(operator.add)(left, right)


def subtract(left: Number, right: Number) -> Number:
    if isinstance(left, Count) and left == right:
        return 0
    return left if right == 0 else lifted(operator.sub)(left, right)


def multiply(left: Number, right: Number) -> Number:
    for count, other in ((left, right), (right, left)):
        if isinstance(count, Count) and (factor := _traced(other) or 0) > 0:
            return Count(count.factor * factor, count.unit)
        if count == ROW_COUNT and isinstance(other, Longest):
            return Count(1, Unit(other, shared=True))
    return lifted(operator.mul)(left, right)


def product(factors: Iterable[Number]) -> Number:
    result: Number = 1
    for factor in factors:
        result = multiply(result, factor)
    return result


def divide(left: Number, right: Number) -> Number:
    """Only where nothing remains, because ops differ in how they round."""
    if isinstance(left, Count):
        if isinstance(right, Count) and left.unit == right.unit == ROW and left.factor % right.factor == 0:
            return Length(left.factor // right.factor)
        if (divisor := _traced(right) or 0) > 0 and left.factor % divisor == 0:
            return Count(left.factor // divisor, left.unit)
    return lifted(lambda a, b: a // b if b and a % b == 0 else None)(left, right)


def floor_divide(left: Number, right: Number) -> Number:
    return divide(left, right) if isinstance(left, Count) else lifted(lambda a, b: a // b if b else None)(left, right)


def equal(left: Number, right: Number) -> Number:
    for count, other in ((left, right), (right, left)):
        if isinstance(count, Count) and other == count:
            return 1
        if isinstance(count, Count) and isinstance(other, int) and other < count.unit.in_every_row:
            return 0
    return lifted(operator.eq)(left, right)


def maximum(left: Number, right: Number) -> Number:
    for count, other in ((left, right), (right, left)):
        if isinstance(count, Count) and (other in (count, 0) or (other == 1 and count.unit.in_every_row)):
            return count
        if isinstance(count, Longest) and other == 0:
            return count
    return lifted(max)(left, right)


def broadcast(left: Number, right: Number) -> Number:
    """The size that two sizes broadcast to. A fixed size that fits any number of rows is 1."""
    if isinstance(left, Count) or isinstance(right, Count):
        return left if is_fixed(right) or left == right else right if is_fixed(left) else VARIES
    return lifted(lambda a, b: b if a == 1 else a)(left, right)


def absolute(number: Number) -> Number:
    return number if isinstance(number, Count) else lifted(lambda a, _: abs(a))(number, 0)


def whole(number: Number) -> Number:
    """The number as a type of 32 bits or more, or rounded."""
    return UNKNOWN if isinstance(number, float) else number


def choose(condition: Number, chosen: Number, otherwise: Number) -> Number:
    if isinstance(condition, int):
        return chosen if condition else otherwise
    return blur(condition, chosen, otherwise)


minimum, less, greater = lifted(min), lifted(operator.lt), lifted(operator.gt)
remainder = lifted(lambda a, b: a % b if a >= 0 and b > 0 else None)
floor_remainder = lifted(lambda a, b: a % b if b else None)
