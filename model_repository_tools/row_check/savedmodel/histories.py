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

The idioms at the end recognise how TensorFlow's sequence columns measure, mask and zero such lists. An idiom says only
which values a tensor holds. The facts about each of its ops still show that they stay in their rows. A split is named
by the tensor with its indices.
"""

import math
from collections import ChainMap
from collections.abc import Callable, Sequence
from dataclasses import replace

import tensorflow as tf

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
from model_repository_tools.row_check.sizes import ROW, ROW_COUNT, UNKNOWN, VARIES, Count, Length, Longest, Number, Unit
from model_repository_tools.row_check.trace import closure

_MASK = -1e9
_PLACE = Unit("place", in_every_row=True)
_SHAPE_INPUT = {"BroadcastTo": 1, "Fill": 0, "Range": 1, "Reshape": 1, "Tile": 1}
_MOVE_VALUES = ("BroadcastTo", "ExpandDims", "Identity", "Reshape", "Squeeze", "StopGradient", "Tile", "Transpose")
_RESHAPE = ("ExpandDims", "Identity", "Reshape", "Squeeze", "StridedSlice")
_VALUE_INPUTS = {
    **dict.fromkeys("OnesLike Sigmoid Softmax Tanh ZerosLike".split(), slice(0)),
    **dict.fromkeys("BroadcastTo Gather GatherV2 Reshape ResourceGather Slice StridedSlice Tile".split(), slice(1)),
    **dict.fromkeys("SparseSegmentMean SparseSegmentSqrtN SparseSegmentSum".split(), slice(1)),
    **dict.fromkeys("Fill Select SelectV2".split(), slice(1, None)),
}
"""The inputs that the size of an op's values can come from, where those are not all its inputs."""


def split(step: Step) -> list[Fact]:
    if step.fact(0) != ONE_PER_ROW or not _never_empty(step):
        return sparse_rules.string_split(step)
    step.require_fixed(but=[0])
    items = Count(1, Unit(step.op.outputs[0], in_every_row=True))
    length = Longest(frozenset(step.op.outputs[:1]))
    return [Rows(0, items, content=(ROW_COUNT, OWN)), Rows(0, items), numbers([ROW_COUNT, length])]


def reshape_items(step: Step) -> list[Fact]:
    """A sequence column gives each item an axis of its own, and then makes a row of each place."""
    if not (source := _split_behind(step)):
        return sparse_rules.sparse_reshape(step)
    length = Longest(frozenset([source]))
    old, new, items = step.vector(1), step.vector(2), step.rows(0)
    lists, places = [ROW_COUNT, length], sizes.multiply(ROW_COUNT, length)
    if old[:2] == lists and set(old[2:]) <= {1} and items.columns(1)[0] == ROW_COUNT:
        if new[:2] == lists and set(new[2:]) <= {1}:
            return [replace(items, content=(ROW_COUNT, *[OWN] * (len(new) - 1))), numbers(new)]
        if new == [places, 1] and isinstance(places, Count):
            return [replace(items, content=(places, POSITIONAL)), numbers(new)]
    return sparse_rules.sparse_reshape(step)


def longest(step: Step) -> Fact | None:
    """The fact about a maximum, if it is that of the lists' lengths."""
    source = _lengths_of(step, 0)
    if source and step.fact(0) == ONE_PER_ROW and step.output_shape() == () and step.integers(1):
        return numbers(Longest(frozenset([source])))
    return None


def follow_places(step: Step, ordinary: Rule) -> Fact | list[Fact]:
    """The rule of every op. It is the ordinary one unless the op takes or makes a padded tensor."""
    kind, first = step.op.type, step.fact(0)
    shape = step.fact(_SHAPE_INPUT[kind]) if kind in _SHAPE_INPUT else None
    lengths = [size for size in shape.flat if isinstance(size, Longest)] if isinstance(shape, Numbers) else []
    lengths += [fact.length for fact in step.given if isinstance(fact, Grid | Places)]
    if not lengths:
        return ordinary(step)
    length = Longest(frozenset().union(*(one.splits for one in lengths)))
    if kind.startswith("BatchMatMul") and _sums_over_places(step):
        return ONE_PER_ROW
    # These two ops fail unless their inputs have the same number of places. Others would broadcast a single place.
    checks_lengths = kind == "ConcatV2" or (kind == "Select" and step.rank(0) == step.rank(1))
    require(checks_lengths or frozenset.intersection(*(one.splits for one in lengths)), SEES_PADDING)
    if kind == "Range":
        require(step.vector(0) == [0] and step.vector(2) == [1], SEES_PADDING)
        return Places(length)
    if isinstance(first, Places):
        require(_mask_of(step) in length.splits and step.shape(1)[1:][-1:] == (1,), SEES_PADDING)
        require(step.fact(1) == ONE_PER_ROW)
        return Grid(step.rank(1) - 1, length, padding=0)
    if kind == "Reshape" and (flat := _reshape_places(step, length)):
        return flat
    if isinstance(first, Grid) and (mixed := _mix_places(step, first)):
        return mixed
    return _along_both(step, length, ordinary, _padding(step))


def _reshape_places(step: Step, length: Longest) -> Fact | None:
    """Between [rows, places, ...] and [rows * places, ...], where each place is an entry to the ordinary rules."""
    source, target, places = step.fact(0), step.vector(1), expect(sizes.multiply(ROW_COUNT, length), Count)
    before, after = step.shape(0), step.output_shape()
    if isinstance(source, Grid):
        flattens = (source.axis, source.width) == (1, 1) and target[:1] in ([places], [-1])
        same_rest = all(map(sizes.is_fixed, target[1:])) and math.prod(before[2:]) == math.prod(after[1:])
        return Rows(0, places) if flattens and same_rest else None
    if source == Rows(0, places) and target[:2] in ([ROW_COUNT, length], [-1, length]):
        require(all(map(sizes.is_fixed, target[2:])) and math.prod(before[1:]) == math.prod(after[2:]), SEES_PADDING)
        return Grid(1, length, padding=0 if _zeroes_empty_places(step) else UNKNOWN)
    return None


def _mix_places(step: Step, grid: Grid) -> Fact | None:
    kind, rank = step.op.type, step.rank(0)
    if kind == "Shape":
        shape: list[Number] = [ROW_COUNT, *map(Length, step.shape(0)[1:])]
        shape[grid.axis] = grid.length if grid.width == 1 else VARIES
        return numbers(shape)
    if kind == "Softmax" and grid.axis == rank - 1:
        is_masked = isinstance(grid.padding, int | float) and grid.padding <= _MASK
        require(is_masked and _masks_bounded_scores(step), SEES_PADDING)
        return replace(grid, padding=0)
    if kind == "Sum" and grid.axis in (axes := {axis % rank for axis in step.integers(1)}):
        require(0 not in axes)
        require(grid.padding == 0, SEES_PADDING)
        return ONE_PER_ROW
    return None


def _sums_over_places(step: Step) -> bool:
    """Both paddings must be zero, since zero times another one could be NaN."""
    left, right, rank = step.fact(0), step.fact(1), step.rank(0)
    if not (isinstance(left, Grid) and isinstance(right, Grid) and rank == step.rank(1) > 2):
        return False
    flags = step.node.attr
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


def _padding(step: Step) -> Number:
    """The value in the padding of the op's output, if it is one known number."""

    def of(index: int) -> Number:
        fact = step.fact(index)
        if isinstance(fact, Numbers) and len(set(fact.flat)) == 1:
            return fact.flat[0]
        return fact.padding if isinstance(fact, Grid) else UNKNOWN

    kind, first = step.op.type, of(0)
    if kind in _MOVE_VALUES or (kind == "Cast" and (first == 0 or (first == -1 and _is_wide_cast(step)))):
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


def _never_empty(step: Step) -> bool:
    """Whether the op splits at a separator, so that even an empty string gives one item."""
    if step.op.type != "StringSplitV2" or (separator := step.source(1, ["Identity"])).op.type != "Const":
        return False
    return any(separator.node.attr["value"].tensor.string_val)


def _is_wide_cast(step: Step) -> bool:
    return step.op.type == "Cast" and step.node.attr["DstT"].type in (tf.int32, tf.int64, tf.float32, tf.float64)


def _split_behind(step: Step) -> str | None:
    """The split whose indices, perhaps reshaped, are the op's first input."""
    source = step.source(0, ("Identity", "SparseReshape"))
    return source.op.outputs[0] if _never_empty(source) and source.slot == 0 else None


def _lengths_of(reader: Step, index: int) -> str | None:
    """The split of which an input counts each row's items, as the last item's place plus one."""
    step = reader.source(index, (*_RESHAPE, "Ceil"))
    # `sequence_length` appends a zero for each row after the last that has an item. Here there is no such row.
    pads = step.op.type == "ConcatV2" and step.source(1).op.type == "Fill" and _others_are(step, 2, [0])
    if pads or _is_wide_cast(step) or (step.op.type == "RealDiv" and _others_are(step, 1, [1])):
        return _lengths_of(step, 0)
    if step.op.type != "SegmentMax" or (add := step.source(0)).op.type not in ("Add", "AddV2"):
        return None
    places, adds_one = add.source(0), sparse_rules.is_ones(add.source(1)) or _others_are(add, 1, [1])
    is_column_1 = places.op.type == "StridedSlice" and _others_are(places, 1, [[0, 1], [0, 2], [1, 1]])
    return _split_behind(places) if adds_one and is_column_1 else None


def _others_are(step: Step, first: int, constants: Sequence[object]) -> bool:
    """Whether the op's inputs, from `first` on, are these constants."""
    return step.given[first:] == list(map(numbers, constants))


def _mask_of(step: Step) -> str | None:
    """The split whose items the op marks, as `tf.sequence_mask` does."""
    if step.op.type != "Less" or (places := step.source(0)).op.type != "Range":
        return None
    return _lengths_of(step, 1) if places.fact(0) == numbers(0) else None


def _masks_bounded_scores(softmax: Step) -> bool:
    """Whether each row's first place holds a score that no number in a request can make arbitrarily low."""

    def value_inputs(tensor: str) -> Sequence[str]:
        op = softmax.producers[tensor]
        if op.type.endswith("DynamicStitch"):
            return op.inputs[len(op.inputs) // 2 :]
        return (*op.inputs[_VALUE_INPUTS.get(op.type, slice(None))], op.feedback)

    select = softmax.source(0, ("Identity", "Transpose"))
    if select.op.type not in ("Select", "SelectV2") or not _mask_of(select.source(0, _RESHAPE)):
        return False
    return all(softmax.producers[one].type != "_Arg" for one in closure(select.op.inputs[1:2], value_inputs))


def _zeroes_empty_places(step: Step) -> bool:
    """Whether the first input is zero wherever a sparse lookup found no item, as in TensorFlow's "safe" lookup."""
    select = step.source(0, ["Identity"])
    if select.op.type not in ("Select", "SelectV2") or select.source(1).op.type != "ZerosLike":
        return False
    is_empty = select.source(0, (*_RESHAPE, "Tile"))
    return is_empty.op.type == "SparseFillEmptyRows" and is_empty.slot == 2
