"""Replaces the 30 to 40 ops of a feature column's lookup by the few that do the same.

`tf.feature_column` and EasyRec both end in `safe_embedding_lookup_sparse`. That drops the negative ids, gives each
empty row the id 0, looks up the distinct ids, combines them by row, and sets the empty rows to zero again.
`_match_column` reads those ops into a `Column`, which is plain data, and `_write_column` writes the short form of that.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from .facts import ELEMENTWISE, is_all_true
from .graph import ORIGINAL, PARTITIONED_GATHER, Graph, Value
from .idioms import gather_rows
from .patterns import ANY, Found, Matcher, Name, OneOf, Op, column_of, gather, maybe_cast, op
from .rules import Rewriting
from .sizes import product, unknown

_MAX_SMALL_TABLE_VALUES = 1 << 22
_NARROW_ROWS = [(width,) for width in range(1, 32)]
_WEIGHT_OF_COUNT = {
    f"SparseSegment{combiner}WithNumSegments": weigh
    for combiner, weigh in (("Sum", None), ("Mean", "Reciprocal"), ("SqrtN", "Rsqrt"))
}


@dataclass(frozen=True)
class Column:
    """Row r combines the table's rows for the ids whose index starts with r. It is zero if there is no such id."""

    table: tuple[Value, ...]
    """A matrix, a variable's handle, or the partitions of either."""
    partitioning: Mapping[str, Any]
    """The attributes of a PARTITIONED_GATHER; empty if the table is in one piece."""
    dtype: int
    indices: Value
    ids: Value
    dense_shape: Value
    combiner: str
    weights: Value | None
    division: str
    """The op that divides a weighted sum. Releases of TensorFlow differ in what they make of a divisor of 0."""


_INDICES, _DENSE_SHAPE, _COMBINED = Name("indices"), Name("dense_shape"), Name("combined")
_TABLE, _VECTORS = Name("table"), Name("vectors")
_FILLED = op.SparseFillEmptyRows(_INDICES, Name("ids"), _DENSE_SHAPE, 0)
_FILLED_IDS = maybe_cast(_FILLED[1], tf.int64)
_DISTINCT = op.Unique(_FILLED_IDS)
_SEGMENTS = maybe_cast(column_of(_FILLED, 0), tf.int32)
_WIDTH = op.StridedSlice(op.Shape(_COMBINED), [1], [2], [1], shrink_axis_mask=1)
_ZEROED = op.Select(op.Tile(op.Reshape(_FILLED[2], [-1, 1]), op.Pack(1, _WIDTH)), op.ZerosLike(_COMBINED), _COMBINED)

_FILLED_WEIGHTS = op.SparseFillEmptyRows(_INDICES, Name("weights"), _DENSE_SHAPE, 1.0)[1]
_WEIGHTS = op.Reshape(_FILLED_WEIGHTS, op.ConcatV2(op.Shape(_FILLED_WEIGHTS), [1], 0))
_WEIGHTED_SUM = op.SegmentSum(op.Mul(op.GatherV2(_VECTORS, _DISTINCT[1], 0), _WEIGHTS), _SEGMENTS)
_DIVISORS = {
    "Mean": op.SegmentSum(_WEIGHTS, _SEGMENTS),
    "SqrtN": op.Sqrt(op.SegmentSum(op.Pow(_WEIGHTS, 2.0), _SEGMENTS)),
}
_COMBINATIONS = [
    *(
        (Op(f"SparseSegment{combiner}", (data, ids, _SEGMENTS), {"sparse_gradient": ANY}), combiner, "")
        for combiner in ("Sum", "Mean", "SqrtN")
        for data, ids in ((_VECTORS, _DISTINCT[1]), (_TABLE, _FILLED_IDS))
    ),
    (_WEIGHTED_SUM, "Sum", ""),
    *(
        (Op(division, (_WEIGHTED_SUM, divisor), {}), combiner, division)
        for combiner, divisor in _DIVISORS.items()
        for division in ("DivNoNan", "RealDiv")
    ),
]
"""Each pattern, with its combiner and its division."""

_VARIABLE_GATHER = op.ResourceGather(_TABLE, Name("ids"), dtype=ANY)
_KEPT = Name("kept", op.Reshape(op.Where(Name("keeps")), [-1]))
_IS_VALID = op.GreaterEqual(Name("all_ids"), 0)
_IS_VALID_WITH_WEIGHT = op.LogicalAnd(_IS_VALID, op.Fill(op.Shape(Name("all_weights")), True))


def shorten_column(rewriting: Rewriting, value: Value) -> Value | None:
    column = _match_column(rewriting.match, value)
    return _write_column(rewriting.graph, rewriting.match, column) if column else None


def _match_column(match: Matcher, value: Value) -> Column | None:
    if not (zeroed := match(_ZEROED, value)):
        return None
    for pattern, combiner, division in _COMBINATIONS:
        if (found := match(pattern, zeroed["combined"], **zeroed)) and (table := _match_table(match, found)):
            sparse = found["indices"], found["ids"], found["dense_shape"]
            column = Column(table[0], table[1], value.dtype, *sparse, combiner, found.get("weights"), division)
            return column if _has_plain_shapes(column) else None
    return None


def _match_table(match: Matcher, found: Found) -> tuple[tuple[Value, ...], Mapping[str, Any]] | None:
    if lookup := found if "table" in found else match(gather(_TABLE, _DISTINCT), found["vectors"], **found):
        return (lookup["table"],), {}
    node = found["vectors"].node
    if node.op != PARTITIONED_GATHER or not match(_DISTINCT, node.inputs[0], **found):
        return None
    match.nodes.add(node)
    return node.inputs[1:], node.attrs


def _has_plain_shapes(column: Column) -> bool:
    """The original looks up the id 0 for an empty row, so the table must have that row."""
    tables = [part.shape or () for part in column.table]
    return (
        all(len(shape) == 2 and isinstance(shape[0], int) and shape[0] > 0 for shape in tables)
        and (column.indices.shape or ())[1:] == column.dense_shape.shape == (2,)
        and column.ids.dtype in (tf.int32, tf.int64)
        and len(column.ids.shape or ()) == 1
        and (not column.weights or column.weights.shape == column.ids.shape)
    )


def read_as_matrix(rewriting: Rewriting, value: Value) -> Value | None:
    """Read a variable as a matrix wherever it is gathered from, so that a column need not copy its rows first.

    Once a variable has been gathered from, TensorFlow copies all of it for a call that reads it as a matrix. So a large
    table has to be used here as it is in the original graph, which shares it. There, TensorFlow's own optimizer turns a
    gather of distinct ids that are then combined into a read of the matrix, and leaves any other gather as it is.
    """
    graph, readers, found = rewriting.graph, rewriting.readers, rewriting.match(_VARIABLE_GATHER, value)
    if not found or found["table"].node.op != ORIGINAL:
        return None
    uses = [node for node in readers[found["table"]] if node.op not in ("ReadVariableOp", "DisableCopyOnRead")]
    if not all(node.outputs and Matcher()(_VARIABLE_GATHER, node.outputs[0]) for node in uses):
        return None
    size = product(found["table"].shape or [unknown()])
    is_small = isinstance(size, int) and size <= _MAX_SMALL_TABLE_VALUES
    is_read_in_original = all(
        node.inputs[1].node.op == "Unique"
        and all(one.op.startswith("SparseSegment") for one in readers[node.outputs[0]])
        for node in uses
    )
    if not is_small and not is_read_in_original:
        return None
    without_copy = graph.node("DisableCopyOnRead", [found["table"]], {})
    (matrix,) = graph.node("ReadVariableOp", [found["table"]], {"dtype": value.dtype}, [without_copy]).outputs
    return graph.add("GatherV2", matrix, found["ids"], 0)


def _write_column(graph: Graph, match: Matcher, column: Column) -> Value:
    indices, ids, weights = column.indices, column.ids, column.weights
    if unpruned := _before_pruning(match, column):
        if not weights and (single := _write_single_id(graph, match, column, *unpruned[:2])):
            return single
        if _is_never_negative(unpruned[1]):
            indices, ids, weights = unpruned
    segments = graph.add("StridedSlice", indices, [0, 0], [0, 1], [1, 1], begin_mask=1, end_mask=1, shrink_axis_mask=2)
    rows = graph.add("StridedSlice", column.dense_shape, [0], [1], [1], shrink_axis_mask=1)

    def combine(combiner: str, data: Value, picked: Value | None = None) -> Value:
        picked = picked or graph.add("Range", 0, graph.add("Size", ids), 1)
        return graph.add(f"SparseSegment{combiner}WithNumSegments", data, picked, segments, rows)

    if not weights:
        is_matrix = not column.partitioning and column.table[0].dtype != tf.resource
        return combine(column.combiner, *((column.table[0], ids) if is_matrix else [_look_up(graph, column, ids)]))
    weights = graph.add("ExpandDims", weights, 1)
    total = combine("Sum", graph.add("Mul", _look_up(graph, column, ids), weights))
    if column.combiner == "Sum":
        return total
    divisor = combine("Sum", weights if column.combiner == "Mean" else graph.add("Square", weights))
    quotient = graph.add(column.division, total, divisor if column.combiner == "Mean" else graph.add("Sqrt", divisor))
    if column.division == "DivNoNan":
        return quotient
    counts = graph.add("Reshape", combine("Sum", graph.add("OnesLike", weights)), [-1])
    return _zero_unless(graph, graph.add("Cast", counts, DstT=tf.bool.as_datatype_enum), quotient)


def combine_by_product(rewriting: Rewriting, value: Value) -> Value | None:
    """For narrow rows, a product with a sparse matrix is a third quicker than TensorFlow's own sum of segments.

    The facts do not follow rows through that product, so this rule comes after the others.
    """
    graph, node, width = rewriting.graph, value.node, (value.shape or ())[1:]
    if node.op not in _WEIGHT_OF_COUNT or node.after or value.dtype != tf.float32 or width not in _NARROW_ROWS:
        return None
    table, ids, segments, rows = node.inputs
    height, count = (table.shape or [None])[0], rows.facts.content
    # Only the sum of segments is sure to refuse those that are out of order, or past the last row.
    if not isinstance(height, int) or not height or count is None or segments.facts.bounds != (count.tolist(),):
        return None
    rewriting.match.nodes.add(node)
    ids, segments, rows = (
        one if one.dtype == tf.int64 else graph.add("Cast", one, DstT=tf.int64.as_datatype_enum)
        for one in (ids, segments, rows)
    )
    if weigh := _WEIGHT_OF_COUNT[node.op]:
        counts = graph.add("DenseBincount", segments, rows, np.zeros(0, np.float32))
        weights = graph.add("GatherV2", graph.add(weigh, counts), segments, 0)
    else:
        weights = graph.add("Fill", graph.add("Shape", ids), np.float32(1))
    places = graph.add("Transpose", graph.add("Pack", [segments, ids]), [1, 0])
    return graph.add("SparseTensorDenseMatMul", places, weights, graph.add("Pack", [rows, np.int64(height)]), table)


def _before_pruning(match: Matcher, column: Column) -> tuple[Value, Value, Value | None] | None:
    """The indices, ids and weights as they were before those with a negative id were dropped."""
    found = match(op.GatherV2(Name("all_ids"), _KEPT, 0), column.ids)
    found = found and match(op.GatherV2(Name("all_indices"), _KEPT, 0), column.indices, **found)
    if found and column.weights:
        found = match(op.GatherV2(Name("all_weights"), _KEPT, 0), column.weights, **found)
    is_valid = OneOf(_IS_VALID, _IS_VALID_WITH_WEIGHT) if column.weights else _IS_VALID
    if not found or not match(is_valid, found["keeps"], **found):
        return None
    indices, ids, weights = found["all_indices"], found["all_ids"], found.get("all_weights")
    are_aligned = ids.shape == (indices.shape or ())[:1] and (not weights or weights.shape == ids.shape)
    return (indices, ids, weights) if are_aligned else None


def _is_never_negative(ids: Value) -> bool:
    if ids.node.op == "Reshape":
        return _is_never_negative(ids.node.inputs[0])
    return ids.node.op.startswith("StringToHashBucket") or ids.node.op in ("Bucketize", "SparseCross")


def _write_single_id(graph: Graph, match: Matcher, column: Column, indices: Value, ids: Value) -> Value | None:
    """For an input with one value a row, or none: compute an id for every row, and zero the rows that have none."""
    found, sizes = match(op.Where(Name("present")), indices), column.dense_shape.facts.content
    if not found or sizes is None or found["present"].shape != tuple(sizes.tolist()) or sizes[1] != 1:
        return None
    conditions = []
    if is_all_true(found["present"]):
        match.nodes.add(found["present"].node)
    elif every_id := _for_every_row(graph, match, ids, indices):
        present = match(op.NotEqual(Name("dense"), Name("absent")), found["present"])
        if not present or present["absent"].shape != ():
            return None
        ids = every_id
        conditions.append(graph.add("NotEqual", _flatten(graph, present["dense"]), present["absent"]))
    else:
        return None
    if not _is_never_negative(ids):
        conditions.append(graph.add("GreaterEqual", ids, np.zeros((), tf.as_dtype(ids.dtype).as_numpy_dtype)))
    if not conditions:
        return _look_up(graph, column, ids)
    is_kept = graph.add("LogicalAnd", *conditions) if len(conditions) > 1 else conditions[0]
    if not ids.node.op.startswith("StringToHashBucket"):  # The id of an absent value may be outside the table.
        ids = _zero_unless(graph, is_kept, ids)
    return _zero_unless(graph, is_kept, _look_up(graph, column, ids))


def _for_every_row(graph: Graph, match: Matcher, ids: Value, indices: Value) -> Value | None:
    """If each id is a function of the input's value at its index: the same function of the input's every value."""
    node = ids.node
    if found := match(op.GatherNd(Name("dense"), _INDICES), ids, indices=indices):
        return _flatten(graph, found["dense"]) if found["dense"].shape == indices.facts.bounds else None
    if ids.shape == ():
        return ids
    if found := match(op.Fill(op.Shape(Name("like")), Name("filling")), ids):
        like = _for_every_row(graph, match, found["like"], indices) if found["filling"].shape == () else None
        return like and graph.add("Fill", graph.add("Shape", like), found["filling"])
    is_lookup = node.op == "LookupTableFindV2"
    divisor = node.inputs[1].facts.content if node.op == "FloorMod" else None
    is_total = node.op in ELEMENTWISE or node.op == "Select" or is_lookup or (divisor is not None and divisor.all())
    if not is_total or node.after or ids.shape != (indices.shape or ())[:1]:
        return None
    inputs = [node.inputs[0]] if is_lookup else []
    for value in node.inputs[len(inputs) :]:
        if not (mapped := _for_every_row(graph, match, value, indices)):
            return None
        inputs.append(mapped)
    match.nodes.add(node)
    return graph.copy(node, inputs, ()).outputs[0]


def _flatten(graph: Graph, column: Value) -> Value:
    if column.node.op == "ExpandDims" and column.node.inputs[0].shape == (column.shape or ())[:1]:
        return column.node.inputs[0]
    return graph.add("Reshape", column, [-1])


def _zero_unless(graph: Graph, is_kept: Value, rows: Value) -> Value:
    return graph.add("Select", is_kept, rows, graph.add("ZerosLike", rows))


def _look_up(graph: Graph, column: Column, ids: Value) -> Value:
    if column.partitioning:
        return graph.node(PARTITIONED_GATHER, [ids, *column.table], column.partitioning, (), [column.dtype]).outputs[0]
    return gather_rows(graph, column.table[0], ids, column.dtype)
