"""What can be known about a tensor's dependence on the rows, and what a rule sees of its op."""

import enum
import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from model_repository_tools.row_check import sizes
from model_repository_tools.row_check.sizes import UNKNOWN, Count, Longest, Number

_T = TypeVar("_T")
MAX_NUMBERS = 64  # Shapes, axes and paddings have fewer.

ACROSS_ROWS = "works across rows"
COUNTS_ROWS = "may depend on the number or the order of the rows"
SEES_PADDING = "may depend on the longest list in the call"
NOT_KNOWN = "is an op whose effect on rows is not known"
NOT_TRACED = "has axes or sizes that a trace does not show"
NO_TRACE = "could not be traced"


class UnprovenError(Exception):
    """A rule cannot show that its op keeps rows apart. The message continues a sentence that starts with the op."""


class Mark(enum.Enum):
    FIXED = enum.auto()
    """The same whatever the rows hold, and however many there are."""
    DEAD = enum.auto()
    """In a branch that no request takes."""


FIXED, DEAD = Mark.FIXED, Mark.DEAD


class Values(enum.Enum):
    OWN = enum.auto()
    """Each value is the one that its row would get alone."""
    POSITIONAL = enum.auto()
    """The values may depend on where the row is in the call, so only the tensor's shape may be used."""


OWN, POSITIONAL = Values.OWN, Values.POSITIONAL

Content = Values | Count
"""A Count means indexes into an axis of that size. Each points at the place that it would alone, within its own row."""


@dataclass(frozen=True)
class Rows:
    """One axis runs over the rows. No other axis has a size that depends on them."""

    axis: int
    size: Count
    outer: int = 1
    """The axis reads as [outer, rows, the rest], after a reshape has merged the rows with other axes."""
    content: Content | tuple[Content, ...] = OWN
    """A tuple gives it for each place along the last axis."""

    @property
    def layout(self) -> tuple[int, Count, int]:
        return self.axis, self.size, self.outer

    def columns(self, width: int) -> tuple[Content, ...]:
        return self.content if isinstance(self.content, tuple) else (self.content,) * width


ONE_PER_ROW = Rows(0, sizes.ROW_COUNT)
"""The fact about a signature's inputs: axis 0 has one entry for each row, with that row's own values."""


def by_column(columns: Sequence[Content]) -> Content | tuple[Content, ...]:
    return columns[0] if len(set(columns)) == 1 else tuple(columns)


@dataclass(frozen=True)
class Numbers:
    """A small tensor of which each element is followed, such as a shape."""

    flat: tuple[Number, ...]
    shape: tuple[int, ...]

    @functools.cached_property
    def fixed(self) -> bool:
        return all(map(sizes.is_fixed, self.flat))


@dataclass(frozen=True)
class Grid:
    """Axis 0 runs over the rows, and another over the places of their lists. savedmodel/histories.py explains it."""

    axis: int
    length: Longest
    width: int = 1
    """The axis reads as [places, width]."""
    padding: Number = UNKNOWN
    """The value at each place that is only there because another row's list is longer."""


@dataclass(frozen=True)
class Places:
    """The numbers of those places: 0, 1, 2 and so on."""

    length: Longest


@dataclass(frozen=True)
class Turn:
    """The counter of a loop that takes one turn for each row."""

    loop: str


@dataclass(frozen=True)
class OneRow:
    """Inside such a loop: depends on nothing but the row of this turn."""

    loop: str


@dataclass(frozen=True)
class TensorList:
    """A list of a fixed length."""

    element: Rows | Mark | None
    """None while nothing has been written."""


@dataclass(frozen=True)
class RowList:
    """A list with one element for each row."""

    filled: bool


@dataclass(frozen=True)
class OneRowWritten:
    """Such a list, in a loop over the rows, after this turn has written its element."""

    loop: str


@dataclass(frozen=True)
class Doubt:
    op: str
    problem: str

    def __str__(self) -> str:
        return f"the graph's {self.op} {self.problem}"

    @property
    def is_coupling(self) -> bool:
        """Whether a rule saw the op mix or count rows. Otherwise the check only knows too little about the op."""
        return self.problem not in (NOT_KNOWN, NOT_TRACED, NO_TRACE)


Fact = Mark | Rows | Numbers | Grid | Places | Turn | OneRow | TensorList | RowList | OneRowWritten | Doubt


def worst_doubt(facts: Iterable[Fact]) -> Doubt | None:
    """The first coupling among the facts, or else the first doubt. An unknown op must not hide a coupling."""
    return max((fact for fact in facts if isinstance(fact, Doubt)), key=lambda doubt: doubt.is_coupling, default=None)


def is_fixed(fact: Fact | None) -> bool:
    if isinstance(fact, TensorList):
        return not isinstance(fact.element, Rows)
    return fact is FIXED or (isinstance(fact, Numbers) and fact.fixed)


def numbers(elements: Any) -> Fact:
    """The fact for a number, or for a list or an array of them."""
    array = np.asarray(elements, object)
    flat = tuple(array.ravel().tolist())
    return FIXED if flat and all(number == UNKNOWN for number in flat) else Numbers(flat, array.shape)


def constant(array: NDArray[Any]) -> Fact:
    if array.size > MAX_NUMBERS or array.dtype.kind not in "biuf":
        return FIXED
    flat = [int(value) if float(value).is_integer() else value for value in array.ravel().tolist()]
    return Numbers(tuple(flat), array.shape)


Rule = Callable[["Step"], Fact | list[Fact]]
"""Gives the fact for an op's first output, or a list for its first few. Any other output is in doubt."""


class Op(NamedTuple):
    type: str
    inputs: tuple[str, ...]
    """An input that is omitted has an empty name, and so has an output."""
    outputs: tuple[str, ...]
    rule: Rule | None
    node: Any = None
    """The framework's own record of the op, from which its format's rules read the attributes."""
    conditions: tuple[str, ...] = ()
    """The tensors that tie it to a branch."""
    stateful: bool = False
    """Whether its outputs may depend on more than its inputs and the weights."""
    joins_branches: bool = False
    """Whether it runs although some inputs are dead."""
    feedback: str = ""
    """If it is a loop's variable: the tensor that holds its value for the next turn."""
    after: tuple[str, ...] = ()
    """If it leaves a loop: all feedback of that loop, which has to settle first."""


Shapes = Mapping[str, tuple[int, ...] | None]
"""A tensor that was never computed is missing. One whose shape changed from turn to turn of a loop has None."""


@dataclass(frozen=True)
class Step:
    """An op, with what is known so far. Each method raises UnprovenError unless its input is of the kind asked for."""

    op: Op
    facts: Mapping[str, Fact]
    shapes: Shapes
    producers: Mapping[str, Op]
    slot: int = 0
    """For a step that `source` gave: which of the op's outputs led to it."""

    @property
    def node(self) -> Any:
        return self.op.node

    def source(self, index: int, through: Collection[str] = ()) -> "Step":
        """The op that gives an input, or the first one behind it whose type is not in `through`.

        An idiom is a rule that holds only because of such earlier ops.
        """
        tensor = self.op.inputs[index]
        op = self.producers.get(tensor) or Op("input", (), (tensor,), None)
        found = replace(self, op=op, slot=op.outputs.index(tensor))
        return found.source(0, through) if op.type in through and not found.slot else found

    @property
    def arity(self) -> int:
        return len(self.op.inputs)

    def has(self, index: int) -> bool:
        return index < self.arity and bool(self.op.inputs[index])

    def fact(self, index: int) -> Fact:
        return self.facts[self.op.inputs[index]] if self.has(index) else FIXED

    @property
    def given(self) -> list[Fact]:
        return [self.fact(index) for index in range(self.arity)]

    def shape(self, index: int) -> tuple[int, ...]:
        return self._shape(self.op.inputs[index])

    def rank(self, index: int) -> int:
        return len(self.shape(index))

    def output_shape(self) -> tuple[int, ...]:
        return self._shape(self.op.outputs[0])

    def _shape(self, tensor: str) -> tuple[int, ...]:
        if (shape := self.shapes.get(tensor)) is None:
            raise UnprovenError(NOT_TRACED)
        return shape

    def for_all_outputs(self, fact: Fact) -> list[Fact]:
        return [fact] * len(self.op.outputs)

    def require_fixed(self, *, but: Sequence[int]) -> None:
        for index in range(self.arity):
            if index not in but and not is_fixed(fact := self.fact(index)):
                raise _unexpected(fact)

    def rows(self, index: int) -> Rows:
        if not isinstance(fact := self.fact(index), Rows):
            raise _unexpected(fact)
        return fact

    def own_rows(self, index: int) -> Rows:
        if (rows := self.rows(index)).content is not OWN:
            raise UnprovenError(COUNTS_ROWS)
        return rows

    def array(self, index: int) -> NDArray[Any]:
        fact = self.fact(index)
        if isinstance(fact, Numbers):
            return np.array(fact.flat, object).reshape(fact.shape)
        if fact is not FIXED:
            raise _unexpected(fact)
        if math.prod(self.shape(index)) > MAX_NUMBERS:
            raise UnprovenError(COUNTS_ROWS)
        return np.full(self.shape(index), UNKNOWN, object)

    def vector(self, index: int) -> list[Number]:
        return list(self.array(index).ravel()) if self.has(index) else []

    def integers(self, index: int) -> list[int]:
        found = self.vector(index)
        if len(known := [number for number in found if isinstance(number, int)]) < len(found):
            raise UnprovenError(NOT_TRACED)
        return known


def _unexpected(fact: Fact) -> UnprovenError:
    problems = {Numbers: COUNTS_ROWS, Turn: COUNTS_ROWS, Grid: SEES_PADDING, Places: SEES_PADDING}
    return UnprovenError(problems.get(type(fact), ACROSS_ROWS))


def expect(value: object, kind: type[_T], problem: str = ACROSS_ROWS) -> _T:
    if not isinstance(value, kind):
        raise UnprovenError(problem)
    return value


def require(condition: object, problem: str = ACROSS_ROWS) -> None:
    if not condition:
        raise UnprovenError(problem)
