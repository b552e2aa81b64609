"""Rules for the ops that measure, make or rearrange tensors, by parameters that do not depend on the rows' values."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from model_repository_tools.row_check import sizes
from model_repository_tools.row_check.compute import AxisMap, except_axes, follow, normalized, with_new_axes
from model_repository_tools.row_check.facts import (
    COUNTS_ROWS,
    FIXED,
    MAX_NUMBERS,
    NOT_TRACED,
    OWN,
    POSITIONAL,
    Content,
    Fact,
    Numbers,
    Rows,
    Step,
    by_column,
    expect,
    is_fixed,
    numbers,
    require,
)
from model_repository_tools.row_check.sizes import ROW, Count, Length, Number

_TO_THE_END = 10**9  # Exporters write an open slice with an end at least this large.


def carry(step: Step) -> Fact:
    return step.fact(0)


def shape_of(step: Step) -> list[Number]:
    fact = step.fact(0)
    if isinstance(fact, Numbers):
        return list(fact.shape)
    shape: list[Number] = [Length(size) for size in step.shape(0)]
    if fact is not FIXED:
        rows = step.rows(0)
        shape[rows.axis] = rows.size
    return shape


def size(step: Step) -> Fact:
    return numbers(sizes.product(shape_of(step)))


def rank(step: Step) -> Fact:
    return numbers(step.rank(0))


def like(step: Step, value: int) -> Fact:
    """A constant in the shape of the input."""
    fact = step.fact(0)
    return replace(fact, content=OWN) if isinstance(fact, Rows) else fill(shape_of(step), value)


def fill(shape: Sequence[Number], value: Number) -> Fact:
    require(sizes.is_fixed(value), COUNTS_ROWS)
    if all(map(sizes.is_fixed, shape)):
        known = [size for size in shape if isinstance(size, int)]
        small = len(known) == len(shape) and math.prod(known) <= MAX_NUMBERS
        return numbers(np.full(known, value, object)) if small else FIXED
    return _only_count(shape)


def _only_count(shape: Sequence[Number]) -> Rows:
    (axis, count), *others = [(axis, size) for axis, size in enumerate(shape) if not sizes.is_fixed(size)]
    require(not others, COUNTS_ROWS)
    return Rows(axis, expect(count, Count, COUNTS_ROWS))


def require_only_rows_vary(shape: Sequence[Number], rows: Rows) -> None:
    require(_varies(shape) and _only_count(shape) == Rows(rows.axis, rows.size), COUNTS_ROWS)


def _varies(shape: Sequence[Number]) -> bool:
    return not all(map(sizes.is_fixed, shape))


def arange(step: Step) -> Fact:
    (start,), (limit,), (delta,) = map(step.vector, range(3))
    if isinstance(limit, Count) and (start, delta) == (0, 1):
        return Rows(0, limit, content=limit)
    span = range(*(step.integers(index)[0] for index in range(3)))
    return numbers(list(span)) if len(span) <= MAX_NUMBERS else FIXED


def _moved(rows: Rows, *, same_columns: bool) -> Content | tuple[Content, ...]:
    return rows.content if same_columns or not isinstance(rows.content, tuple) else POSITIONAL


def _rearrange(step: Step, axes: AxisMap, output_rank: int) -> Fact:
    rows, result = step.rows(0), expect(follow(step, {0: axes}, moves=True), Rows)
    return replace(result, content=_moved(rows, same_columns=axes[-1] == output_rank - 1))


def transpose(step: Step, order: Sequence[int]) -> Fact:
    order = normalized(order, len(order))
    if isinstance(step.fact(0), Numbers):
        return numbers(step.array(0).transpose(order))
    return _rearrange(step, [order.index(axis) for axis in range(len(order))], len(order))


def unsqueeze(step: Step, axes: Sequence[int]) -> Fact:
    if isinstance(step.fact(0), Numbers):
        return numbers(np.expand_dims(step.array(0), tuple(axes)))
    return _rearrange(step, with_new_axes(step.rank(0), axes), step.rank(0) + len(axes))


def squeeze(step: Step, axes: Sequence[int]) -> Fact:
    if isinstance(step.fact(0), Numbers):
        return numbers(step.array(0).reshape(step.output_shape()))
    shape = step.shape(0)
    # With no axes given it also drops the rows when there is one. The probe tries that, but not a lone sparse entry.
    require(axes or step.rows(0).size.unit == ROW, COUNTS_ROWS)
    dropped = normalized(axes, len(shape)) or [axis for axis, size in enumerate(shape) if size == 1]
    kept = [axis for axis in range(len(shape)) if axis not in dropped]
    return _rearrange(step, [kept.index(axis) if axis in kept else None for axis in range(len(shape))], len(kept))


def reshape(step: Step, target: Sequence[Number]) -> Fact:
    if isinstance(step.fact(0), Numbers) and not _varies(target):
        return numbers(step.array(0).reshape(step.output_shape()))
    rows = step.rows(0)
    if _varies(target):
        found = _only_count(target)
        require(found.size.unit == rows.size.unit, COUNTS_ROWS)
        return refold(step, 0, found.axis)
    require(-1 in target, NOT_TRACED)
    return refold(step, 0, target.index(-1))


def refold(step: Step, index: int, axis: int) -> Rows:
    """The output holds an input's values in the same order, and only `axis` grows with the rows.

    In memory, each tensor is a number of blocks that each run over all rows. If the two have the same number of
    blocks, every value stays in its row.
    """
    rows, before, after = step.rows(index), step.shape(index), step.output_shape()
    blocks, leading = math.prod(before[: rows.axis]) * rows.outer, math.prod(after[:axis])
    in_block = math.prod(before[rows.axis + 1 :]) * rows.size.factor // rows.outer
    trailing = math.prod(after[axis + 1 :])
    require(blocks and in_block and leading and trailing and blocks % leading == 0 and in_block % trailing == 0)
    outer = blocks // leading
    content = _moved(rows, same_columns=axis < len(after) - 1 and before[-1] == after[-1])
    return Rows(axis, Count(outer * in_block // trailing, rows.size.unit), outer, content)


def expand(step: Step, target: Sequence[Number]) -> Fact:
    """Broadcast the first input against a shape."""
    fact, own = step.fact(0), shape_of(step)
    added = max(len(target) - len(own), 0)
    padded = ([*[1] * added, *own], [*[1] * (len(own) - len(target)), *target])
    shape = [sizes.broadcast(*pair) for pair in zip(*padded, strict=True)]
    if isinstance(fact, Numbers) and len(fact.flat) == 1:
        return fill(shape, fact.flat[0])
    if isinstance(fact, Rows):
        result = replace(fact, axis=fact.axis + added)
        require_only_rows_vary(shape, result)
        return result
    require(is_fixed(fact) and _varies(shape), COUNTS_ROWS)
    result = _only_count(shape)
    require(padded[0][result.axis] in (1, Length(1)), COUNTS_ROWS)
    return result


def tile(step: Step) -> Fact:
    repeats = step.vector(1)
    if is_fixed(step.fact(0)) and _varies(repeats):  # Each row gets a whole copy.
        axis = _only_count(repeats).axis
        return _only_count([*repeats[:axis], sizes.multiply(repeats[axis], step.shape(0)[axis])])
    rows = step.rows(0)
    require(not _varies(repeats), COUNTS_ROWS)
    size = expect(sizes.multiply(rows.size, repeats[rows.axis]), Count, NOT_TRACED)
    outer = rows.outer * size.factor // rows.size.factor
    return Rows(rows.axis, size, outer, _moved(rows, same_columns=repeats[-1] == 1))


def pad(step: Step, widths: Sequence[tuple[Number, Number]]) -> Fact:
    return follow(step, {0: [axis if width == (0, 0) else None for axis, width in enumerate(widths)]})


def concat(step: Step, inputs: Sequence[int], axis: int) -> Fact:
    if not any(isinstance(step.fact(index), Rows) for index in inputs):
        return numbers(np.concatenate([step.array(index) for index in inputs], axis))
    inputs = [index for index in inputs if step.fact(index) != Numbers((), (0,))]
    parts, rank = [step.rows(index) for index in inputs], step.rank(inputs[0])
    (axis,), first = normalized([axis], rank), parts[0]
    if all(part.axis == axis for part in parts):  # As when two towers share their layers.
        require(len({(part.size.unit, part.size.factor // part.outer) for part in parts}) == 1)
        size = Count(sum(part.size.factor for part in parts), first.size.unit)
        return Rows(axis, size, sum(part.outer for part in parts), _common(parts))
    require(len({part.layout for part in parts}) == 1)
    if axis < rank - 1 or all(part.content is OWN for part in parts):
        return replace(first, content=_common(parts))
    columns = [column for index in inputs for column in step.rows(index).columns(step.shape(index)[-1])]
    return replace(first, content=by_column(columns))


def _common(parts: Sequence[Rows]) -> Content | tuple[Content, ...]:
    return parts[0].content if len({part.content for part in parts}) == 1 else POSITIONAL


def stack(step: Step, inputs: Sequence[int], axis: int) -> Fact:
    if not any(isinstance(step.fact(index), Rows) for index in inputs):
        return numbers(np.stack([step.array(index) for index in inputs], axis))
    parts, rank = [step.rows(index) for index in inputs], step.rank(inputs[0])
    require(len({part.layout for part in parts}) == 1)
    result = replace(parts[0], axis=parts[0].axis + (normalized([axis], rank + 1)[0] <= parts[0].axis))
    if axis not in (-1, rank):
        return replace(result, content=_common(parts))
    return replace(result, content=by_column([POSITIONAL if isinstance(c := p.content, tuple) else c for p in parts]))


def split(step: Step, index: int, axis: int, lengths: Sequence[Number] = ()) -> list[Fact]:
    """With no `lengths`, the parts are equal."""
    count, rank = len(step.op.outputs), step.rank(index)
    if isinstance(step.fact(index), Numbers):
        ends = np.cumsum([(step.shapes.get(output) or (0,) * rank)[axis] for output in step.op.outputs])
        require(all(isinstance(length, int) for length in lengths) and ends[-1] == step.shape(index)[axis], NOT_TRACED)
        return [numbers(part) for part in np.split(step.array(index), ends[:-1], axis)]
    rows = step.own_rows(index)
    if [rows.axis] != normalized([axis], rank):
        return step.for_all_outputs(follow(step, {index: except_axes(rank, [axis])}))
    part = Rows(rows.axis, Count(rows.size.factor // count, rows.size.unit), rows.outer // count)
    require(rows.outer % count == 0 and all(length == part.size for length in lengths))
    return step.for_all_outputs(part)


Subscript = slice | Number | None
"""As in NumPy: a range of an axis, one place on it, or a new axis."""


def subscript(step: Step, items: Sequence[Subscript]) -> Fact:
    """`items` covers every axis of the first input."""
    fact = step.fact(0)
    if isinstance(fact, Numbers):
        require(all(map(_is_constant, items)), COUNTS_ROWS)
        return numbers(step.array(0)[tuple(items)])
    rows = expect(fact, Rows, COUNTS_ROWS)
    places = [place for place, item in enumerate(items) if item is not None]
    on_rows, last = items[places[rows.axis]], items[places[-1]]
    require(isinstance(on_rows, slice) and _takes_all(on_rows, rows.size))
    for place, item in enumerate(items):
        require(place == places[rows.axis] or all(map(sizes.is_fixed, _bounds(item))), COUNTS_ROWS)
    content = _moved(rows, same_columns=False)
    if isinstance(rows.content, tuple) and items[-1] is not None and _is_constant(last):
        taken: Any = np.array(rows.content, object)[last]
        content = by_column(list(taken)) if isinstance(last, slice) else taken
    axis = sum(item is None or isinstance(item, slice) for item in items[: places[rows.axis]])
    return replace(rows, axis=axis, content=content)


def _bounds(item: Subscript) -> tuple[Number | None, ...]:
    return (item.start, item.stop, item.step) if isinstance(item, slice) else (item,)


def _is_constant(item: Subscript) -> bool:
    return all(isinstance(bound, int | None) for bound in _bounds(item))


def _takes_all(item: slice, size: Count) -> bool:
    to_the_end = item.stop in (None, size) or (isinstance(item.stop, int) and item.stop >= _TO_THE_END)
    return item.start in (None, 0) and item.step in (None, 1) and to_the_end


def on_axis(rank: int, axis: int, item: Subscript) -> list[Subscript]:
    items: list[Subscript] = [slice(None)] * rank
    items[axis] = item
    return items
