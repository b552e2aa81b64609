"""Rules for lists that a graph pads to the longest in the call, such as the history that a DIN attends to.

Theory of operation

Another request can lengthen a row's padding, so an answer must not depend on the padding. A padded tensor has the fact
Grid: each of its places holds a value that does not depend on the other rows, or on how many places there are.

An op keeps that true if its ordinary rule holds twice: along the rows, and along the places. Only three ops may mix
places. A sum and a matrix product may if the padding is zero, and a softmax may if the padding is masked.

The padding is the places that some call lacks. A softmax needs lists that come from splitting a string at a separator,
which gives every row at least one item. A row with none would be masked whole, and its weight spread over the padding.

One thing is assumed: a score that is computed from weights alone, with no number from the request, is far above the
mask's value. That value must be -1e9 or less.
"""

import math
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from model_repository_tools.row_check import sizes
from model_repository_tools.row_check.facts import (
    FIXED,
    ONE_PER_ROW,
    OWN,
    POSITIONAL,
    SEES_PADDING,
    Fact,
    Grid,
    Numbers,
    Op,
    Places,
    Rows,
    Rule,
    Step,
    UnprovenError,
    expect,
    numbers,
    require,
)
from model_repository_tools.row_check.savedmodel import sparse_rules
from model_repository_tools.row_check.savedmodel.history_idioms import Idioms
from model_repository_tools.row_check.sizes import ROW, ROW_COUNT, UNKNOWN, VARIES, Count, Length, Longest, Number, Unit

_MASK = -1e9
_PLACE = Unit("place", in_every_row=True)
_SHAPE_INPUT = {"BroadcastTo": 1, "Fill": 0, "Range": 1, "Reshape": 1, "Tile": 1}
_CONTROL_FLOW = ("loop", "Exit", "LoopCond", "Switch", "_SwitchN")
_MOVE_VALUES = ("BroadcastTo", "ExpandDims", "Identity", "Reshape", "Squeeze", "StopGradient", "Tile", "Transpose")


def with_histories(ops: Sequence[Op], nodes: Mapping[str, Any]) -> list[Op]:
    idioms = Idioms(ops, nodes)
    return [op._replace(rule=_rule(op, idioms)) for op in ops]


def _rule(op: Op, idioms: Idioms) -> Rule | None:
    if op.rule is None or not op.inputs or op.type in _CONTROL_FLOW:
        return op.rule
    if idioms.never_empty(op):
        return _split
    if op.type == "SparseReshape" and (split := idioms.split_behind(op.inputs[0])):
        return partial(_reshape_items, split=split)
    if op.type == "Max" and (split := idioms.lengths_of(op.inputs[0])):
        return partial(_longest, split=split, ordinary=op.rule)
    return partial(_follow_places, idioms=idioms, ordinary=op.rule)


def _split(step: Step) -> list[Fact]:
    if step.fact(0) != ONE_PER_ROW:
        return sparse_rules.string_split(step)
    step.require_fixed(but=[0])
    items = Count(1, Unit(step.op.outputs[0], in_every_row=True))
    longest = Longest(frozenset(step.op.outputs[:1]))
    return [Rows(0, items, content=(ROW_COUNT, OWN)), Rows(0, items), numbers([ROW_COUNT, longest])]


def _reshape_items(step: Step, split: str) -> list[Fact]:
    """A sequence column gives each item an axis of its own, and then makes a row of each place."""
    longest = Longest(frozenset([split]))
    old, new, items = step.vector(1), step.vector(2), step.rows(0)
    lists, places = [ROW_COUNT, longest], sizes.multiply(ROW_COUNT, longest)
    if old[:2] == lists and set(old[2:]) <= {1} and items.columns(1)[0] == ROW_COUNT:
        if new[:2] == lists and set(new[2:]) <= {1}:
            return [replace(items, content=(ROW_COUNT, *[OWN] * (len(new) - 1))), numbers(new)]
        if new == [places, 1] and isinstance(places, Count):
            return [replace(items, content=(places, POSITIONAL)), numbers(new)]
    return sparse_rules.sparse_reshape(step)


def _longest(step: Step, split: str, ordinary: Rule) -> Fact | list[Fact]:
    if step.fact(0) == ONE_PER_ROW and step.output_shape() == () and step.integers(1):
        return numbers(Longest(frozenset([split])))
    return ordinary(step)


def _follow_places(step: Step, idioms: Idioms, ordinary: Rule) -> Fact | list[Fact]:
    """The rule of any other op. It is the ordinary one unless the op takes or makes a padded tensor."""
    kind, first = step.op.type, step.fact(0)
    shape = step.fact(_SHAPE_INPUT[kind]) if kind in _SHAPE_INPUT else None
    lengths = [size for size in shape.flat if isinstance(size, Longest)] if isinstance(shape, Numbers) else []
    lengths += [fact.length for index in range(step.arity) if isinstance(fact := step.fact(index), Grid | Places)]
    if not lengths:
        return ordinary(step)
    length = Longest(frozenset().union(*(one.splits for one in lengths)))
    if kind.startswith("BatchMatMul") and _sums_over_places(step, idioms):
        return ONE_PER_ROW
    # These two ops fail unless their inputs have the same number of places. Others would broadcast a single place.
    checks_lengths = kind == "ConcatV2" or (kind == "Select" and step.rank(0) == step.rank(1))
    require(checks_lengths or frozenset.intersection(*(one.splits for one in lengths)), SEES_PADDING)
    if kind == "Range":
        require(step.vector(0) == [0] and step.vector(2) == [1], SEES_PADDING)
        return Places(length)
    if isinstance(first, Places):
        require(idioms.mask_of(step.op.outputs[0]) in length.splits and step.shape(1)[1:][-1:] == (1,), SEES_PADDING)
        require(step.fact(1) == ONE_PER_ROW)
        return Grid(step.rank(1) - 1, length, padding=0)
    if kind == "Reshape" and (flat := _reshape_places(step, length, idioms)):
        return flat
    if isinstance(first, Grid) and (mixed := _mix_places(step, first, idioms)):
        return mixed
    return _along_both(step, length, ordinary, _padding(step, idioms))


def _reshape_places(step: Step, length: Longest, idioms: Idioms) -> Fact | None:
    """Between [rows, places, ...] and [rows * places, ...], where each place is an entry to the ordinary rules."""
    source, target, places = step.fact(0), step.vector(1), expect(sizes.multiply(ROW_COUNT, length), Count)
    before, after = step.shape(0), step.output_shape()
    if isinstance(source, Grid):
        flattens = (source.axis, source.width) == (1, 1) and target[:1] in ([places], [-1])
        same_rest = all(map(sizes.is_fixed, target[1:])) and math.prod(before[2:]) == math.prod(after[1:])
        return Rows(0, places) if flattens and same_rest else None
    if source == Rows(0, places) and target[:2] in ([ROW_COUNT, length], [-1, length]):
        require(all(map(sizes.is_fixed, target[2:])) and math.prod(before[1:]) == math.prod(after[2:]), SEES_PADDING)
        return Grid(1, length, padding=0 if idioms.zeroes_empty_places(step.op.inputs[0]) else UNKNOWN)
    return None


def _mix_places(step: Step, grid: Grid, idioms: Idioms) -> Fact | None:
    kind, rank = step.op.type, step.rank(0)
    if kind == "Shape":
        shape: list[Number] = [ROW_COUNT, *map(Length, step.shape(0)[1:])]
        shape[grid.axis] = grid.length if grid.width == 1 else VARIES
        return numbers(shape)
    if kind == "Softmax" and grid.axis == rank - 1:
        is_masked = isinstance(grid.padding, int | float) and grid.padding <= _MASK
        require(is_masked and idioms.masks_bounded_scores(step.op.inputs[0]), SEES_PADDING)
        return replace(grid, padding=0)
    if kind == "Sum" and grid.axis in (axes := {axis % rank for axis in step.integers(1)}):
        require(0 not in axes)
        require(grid.padding == 0, SEES_PADDING)
        return ONE_PER_ROW
    return None


def _sums_over_places(step: Step, idioms: Idioms) -> bool:
    """Both paddings must be zero, since zero times another one could be NaN."""
    left, right, rank = step.fact(0), step.fact(1), step.rank(0)
    if not (isinstance(left, Grid) and isinstance(right, Grid) and rank == step.rank(1) > 2):
        return False
    flags = idioms.node(step.op).attr
    summed = (rank - 1 - flags["adj_x"].b, rank - 2 + flags["adj_y"].b)
    return (left.axis, right.axis) == summed and left.width == right.width == 1 and left.padding == right.padding == 0


def _along_both(step: Step, length: Longest, ordinary: Rule, padding: Number) -> list[Fact]:
    def derive(view: Callable[[Fact], Fact]) -> list[Fact]:
        seen = {tensor: view(step.facts[tensor]) for tensor in step.op.inputs if tensor}
        derived = ordinary(replace(step, facts=ChainMap(seen, step.facts)))  # type: ignore[arg-type]
        return derived if isinstance(derived, list) else [derived]

    require(all(fact == ONE_PER_ROW for fact in derive(_as_rows)))
    try:
        places = derive(_as_places)
    except UnprovenError:
        raise UnprovenError(SEES_PADDING) from None
    along = [expect(fact, Rows, SEES_PADDING) for fact in places]
    require(all(one.axis and (one.outer, one.content) == (1, OWN) for one in along), SEES_PADDING)
    return [Grid(one.axis, length, one.size.factor, padding) for one in along]


def _as_rows(fact: Fact) -> Fact:
    """The fact among calls that all have the same number of places."""
    if isinstance(fact, Numbers):
        return replace(fact, flat=tuple(UNKNOWN if isinstance(size, Longest) else size for size in fact.flat))
    return ONE_PER_ROW if isinstance(fact, Grid) else fact


def _as_places(fact: Fact) -> Fact:
    """The fact with the places in the role of the rows, among calls that all have the same rows."""

    def swapped(size: Number) -> Number:
        return Count(1, _PLACE) if isinstance(size, Longest) else UNKNOWN if size == ROW_COUNT else size

    if isinstance(fact, Numbers):
        return replace(fact, flat=tuple(map(swapped, fact.flat)))
    if isinstance(fact, Rows):
        require(fact.size.unit == ROW and fact.content is OWN, SEES_PADDING)
        return FIXED
    return Rows(fact.axis, Count(fact.width, _PLACE)) if isinstance(fact, Grid) else fact


def _padding(step: Step, idioms: Idioms) -> Number:
    """The value in the padding of the op's output, if it is one known number."""

    def of(index: int) -> Number:
        fact = step.fact(index)
        if isinstance(fact, Numbers) and len(set(fact.flat)) == 1:
            return fact.flat[0]
        return fact.padding if isinstance(fact, Grid) else UNKNOWN

    kind, first = step.op.type, of(0)
    if kind in _MOVE_VALUES or (kind == "Cast" and (first == 0 or (first == -1 and idioms.is_wide_cast(step.op)))):
        return first
    if kind == "OneHot":  # An indicator column pads with -1, which becomes zeros, and then sums over the places.
        return of(3) if first == -1 else UNKNOWN
    if kind == "Mul" and isinstance(first, int | float) and isinstance(second := of(1), int | float):
        return first * second if {first, second} & {0, 1} else UNKNOWN  # Any other product depends on the type.
    if kind in ("Select", "SelectV2"):
        return of(2) if first == 0 else UNKNOWN
    if kind == "ConcatV2":
        return first if all(of(index) == first for index in range(step.arity - 1)) else UNKNOWN
    return of(1) if kind == "Fill" else {"OnesLike": 1, "ZerosLike": 0}.get(kind, UNKNOWN)
