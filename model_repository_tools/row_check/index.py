"""Rules for the ops that read or write at indexes. Along the rows, an index has to be known to stay in its own row."""

from dataclasses import replace

import numpy as np

from model_repository_tools.row_check import move
from model_repository_tools.row_check.compute import except_axes, follow, normalized
from model_repository_tools.row_check.facts import (
    COUNTS_ROWS,
    OWN,
    Fact,
    Numbers,
    Rows,
    Step,
    expect,
    is_fixed,
    numbers,
    require,
)
from model_repository_tools.row_check.sizes import Unit


def gather(step: Step, axis: int, batch_axes: int = 0) -> Fact:
    source = step.fact(0)
    if is_fixed(source) and not batch_axes and axis == 0 and isinstance(step.fact(1), Rows):
        return step.own_rows(1)  # The table may be a resource, whose shape a trace does not show.
    rank, index_rank = step.rank(0), step.rank(1)
    (axis,), (batch_axes,) = normalized([axis], rank), normalized([batch_axes], index_rank)
    if isinstance(source, Numbers) and not batch_axes and not isinstance(step.fact(1), Rows):
        return numbers(step.array(0).take(np.array(step.integers(1), int).reshape(step.shape(1)), axis))
    if isinstance(source, Rows) and source.axis == axis and not batch_axes:
        indexes = step.rows(1)
        require(indexes.content == source.size and source.outer == 1)
        return replace(indexes, axis=axis + indexes.axis, content=source.content)
    if isinstance(source, Rows) and source.content is not OWN and not index_rank:
        return move.subscript(step, move.on_axis(rank, axis, step.vector(1)[0]))
    after = range(axis + index_rank - batch_axes, rank + index_rank - batch_axes - 1)
    of_indexes = [*range(batch_axes), *range(axis, axis + index_rank - batch_axes)]
    return follow(step, {0: [*range(axis), None, *after], 1: of_indexes})


def gather_elements(step: Step, axis: int) -> Fact:
    require(is_fixed(step.fact(0)) or isinstance(step.fact(1), Rows))
    return follow(step, {0: except_axes(step.rank(0), [axis]), 1: range(step.rank(1))})


def scatter_elements(step: Step, axis: int) -> Fact:
    require(all(isinstance(step.fact(index), Rows) for index in range(3)))
    return follow(step, dict.fromkeys(range(3), except_axes(step.rank(0), [axis])))


def gather_nd(step: Step, batch_axes: int = 0) -> Fact:
    source, (*listed, depth) = step.fact(0), step.shape(1)
    if isinstance(source, Rows) and not batch_axes and source.axis < depth:
        require(depth < step.rank(0) or not isinstance(source.content, tuple), COUNTS_ROWS)
        return replace(coordinates(step, 1, source), content=source.content)
    if is_fixed(source) and not batch_axes:
        return follow(step, {1: range(len(listed))})
    sliced = range(len(listed), len(listed) + step.rank(0) - batch_axes - depth)
    return follow(step, {0: [*range(batch_axes), *[None] * depth, *sliced], 1: range(len(listed))})


def coordinates(step: Step, index: int, target: Rows) -> Rows:
    """An input whose last axis holds coordinates in `target`, each within its own row."""
    indexes, shape = step.rows(index), step.shape(index)
    expected = tuple(target.size if column == target.axis else OWN for column in range(shape[-1]))
    require(target.outer == 1 and target.axis < shape[-1] and indexes.axis < len(shape) - 1)
    require(indexes.columns(shape[-1]) == expected)
    return indexes


def scatter_nd(step: Step, target: Fact, indexes: int, updates: int) -> Fact:
    require((target := expect(target, Rows)).content is OWN)
    *listed, depth = step.shape(indexes)
    if target.axis >= depth:
        require(is_fixed(step.fact(indexes)))
        require(step.own_rows(updates) == replace(target, axis=target.axis - depth + len(listed)))
        return target
    places = coordinates(step, indexes, target)
    require(not target.size.unit.shared)
    scalar = is_fixed(step.fact(updates)) and not step.rank(updates)
    require(scalar or step.own_rows(updates).layout == places.layout)
    return target


def entries_of(step: Step, index: int) -> Rows:
    """An input that lists its rows' entries along axis 0, row after row."""
    rows = step.rows(index)
    require((rows.axis, rows.outer) == (0, 1))
    return rows


def selection(origin: object, source: Rows) -> Unit:
    """The unit for some of the entries of `source`, or for several entries made from each."""
    require(source.content is OWN, COUNTS_ROWS)
    return Unit(origin, shared=source.size.unit.shared)
