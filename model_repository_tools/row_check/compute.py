"""Rules for the ops that compute new values. Most say only which axis of an input becomes which of the output."""

import functools
import string
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from model_repository_tools.row_check import sizes
from model_repository_tools.row_check.facts import (
    COUNTS_ROWS,
    FIXED,
    OWN,
    POSITIONAL,
    Fact,
    Numbers,
    Rows,
    Step,
    expect,
    is_fixed,
    numbers,
    require,
)
from model_repository_tools.row_check.sizes import Number

AxisMap = Sequence[int | None]
"""For each axis of an input, the output's axis of which place i reads only its place i. None if there is none."""


def follow(step: Step, maps: Mapping[int, AxisMap], *, moves: bool = False) -> Fact:
    """The rule behind most others: the rows of all inputs must meet on one axis of the output.

    An input without rows must be broadcast along that axis, and one without a map must be fixed. An op that only
    `moves` values may take indexes, and the caller then says what the output holds.
    """
    step.require_fixed(but=list(maps))
    present = [index for index in maps if step.has(index)]
    found: set[Rows] = set()
    for index in present:
        if not is_fixed(step.fact(index)):
            rows = step.rows(index) if moves else step.own_rows(index)
            axis = maps[index][rows.axis] if rows.axis < len(maps[index]) else None
            require(axis is not None)
            found.add(Rows(axis or 0, rows.size, rows.outer))
    if not found:
        return FIXED
    require(len(found) == 1)
    result = found.pop()
    for index in present:
        if is_fixed(step.fact(index)):
            along_rows = zip(step.shape(index), maps[index], strict=False)
            require(all(size == 1 for size, axis in along_rows if axis == result.axis), COUNTS_ROWS)
    return result


def normalized(axes: Iterable[int], rank: int) -> list[int]:
    return [axis + rank if axis < 0 else axis for axis in axes]


def except_axes(rank: int, axes: Iterable[int]) -> AxisMap:
    mixed = normalized(axes, rank)
    return [None if axis in mixed else axis for axis in range(rank)]


def with_new_axes(rank: int, axes: Collection[int]) -> AxisMap:
    added = normalized(axes, rank + len(axes))
    return [axis for axis in range(rank + len(axes)) if axis not in added]


def right_aligned(rank: int, output_rank: int) -> AxisMap:
    return range(output_rank - rank, output_rank)


def elementwise(step: Step, arithmetic: Callable[..., Number] = sizes.blur) -> Fact:
    """Inputs are broadcast against each other. `arithmetic` is what the op does to the numbers of a shape."""
    present = [index for index in range(step.arity) if step.has(index)]
    facts = [step.fact(index) for index in present]
    if not any(isinstance(fact, Rows) for fact in facts):
        if arithmetic is sizes.blur and all(map(is_fixed, facts)):
            return FIXED
        return numbers(np.frompyfunc(arithmetic, len(present), 1)(*map(step.array, present)))
    rank = max(map(step.rank, present))
    result = expect(follow(step, {index: right_aligned(step.rank(index), rank) for index in present}, moves=True), Rows)
    own = all(fact.content is OWN for fact in facts if isinstance(fact, Rows))
    return result if own else replace(result, content=POSITIONAL)


def folded(arithmetic: Callable[[Number, Number], Number]) -> Callable[..., Number]:
    """For an op that takes any number of inputs."""
    return lambda *operands: functools.reduce(arithmetic, operands)


def cast(step: Step, *, wide_integer: bool, wide_float: bool) -> Fact:
    """A type of 32 bits or more holds any size, and an integer type that wide holds any index."""
    fact = step.fact(0)
    if isinstance(fact, Numbers):
        return numbers(np.frompyfunc(sizes.whole if wide_integer or wide_float else sizes.blur, 1, 1)(step.array(0)))
    rows = step.rows(0)
    return rows if wide_integer or rows.content is OWN else replace(rows, content=POSITIONAL)


def along(step: Step, axes: Iterable[int] = ()) -> Fact:
    """The op mixes its first input's values along these axes only. Its other inputs are parameters."""
    return follow(step, {0: except_axes(step.rank(0), axes)})


def batch_first(step: Step, inputs: Iterable[int] = (0,)) -> Fact:
    """The op takes axis 0 of these inputs as a batch of examples. Given a vector, such ops see one example."""
    maps = dict.fromkeys(inputs, (0,))
    require(step.rank(min(maps)) > 1)
    return follow(step, maps)


def reduce(step: Step, axes: Iterable[int], *, keep: bool, kind: str = "") -> Fact:
    """`kind` is "Prod" for a product."""
    fact, rank = step.fact(0), step.rank(0)
    reduced = normalized(axes, rank)
    if isinstance(fact, Numbers) and kind == "Prod" and rank == 1 and reduced == [0]:
        product = sizes.product(fact.flat)
        return numbers([product] if keep else product)
    shift = [0 if keep else sum(other < axis for other in set(reduced)) for axis in range(rank)]
    return follow(step, {0: [None if axis in reduced else axis - shift[axis] for axis in range(rank)]})


def one_hot(step: Step, axis: int) -> Fact:
    return follow(step, {0: with_new_axes(step.rank(0), [axis])})


def matmul(step: Step, inputs: tuple[int, int] = (0, 1), transposed: Sequence[object] = (False, False)) -> Fact:
    return follow(step, matmul_maps(step, inputs, transposed))


def matmul_maps(step: Step, inputs: tuple[int, int], transposed: Sequence[object]) -> dict[int, AxisMap]:
    left, right = map(step.rank, inputs)
    batch = max(left, right, 2) - 2
    matrices = ([batch, None], [None, batch + (left > 1)])
    return {
        index: [*right_aligned(rank - 2, batch), *(matrix[::-1] if flip else matrix)] if rank > 1 else [None]
        for index, rank, matrix, flip in zip(inputs, (left, right), matrices, transposed, strict=True)
    }


def einsum(step: Step, equation: str) -> Fact:
    operands, arrow, output = equation.replace(" ", "").partition("->")
    terms = operands.split(",")
    if not arrow:
        output = "..." + "".join(sorted(letter for letter in string.ascii_letters if operands.count(letter) == 1))
    dots = [step.rank(index) - len(term.replace("...", "")) for index, term in enumerate(terms)]

    def labels(term: str, count: int) -> list[str | int]:
        before, _, after = term.partition("...")
        return [*before, *(range(-count, 0) if "..." in term else ()), *after]

    kept = labels(output, max(dots))
    maps = {}
    for index, term in enumerate(terms):
        own = labels(term, dots[index])
        maps[index] = [kept.index(label) if label in kept and own.count(label) == 1 else None for label in own]
    return follow(step, maps)
