"""Rules for the roundabout ways in which feature columns say simple things. They put a column in its plain form."""

import itertools
from typing import Any

import numpy as np
import tensorflow as tf

from .graph import PARTITIONED_GATHER, Graph, Value
from .patterns import ANY, Found, Matcher, Name, OneOf, add, column_of, gather, maybe_cast, op
from .rules import Rewriting
from .sizes import product

_ROWS, _IDS, _INDICES = Name("rows"), Name("ids"), Name("indices")
_ZEROS = Name("zeros", op.Tile([0], op.Pack(_ROWS)))
_BUCKET_INDICES = op.Cast(op.Transpose(op.Pack(op.Range(0, _ROWS, 1), _ZEROS), [1, 0]), DstT=tf.int64)
_BUCKET_IDS = add(_IDS, op.Mul(Name("buckets"), _ZEROS))


def plain_buckets(rewriting: Rewriting, value: Value) -> Value | None:
    """A bucketized column of one number a row lists the indices (r, 0), and adds 0 to each id."""
    graph = rewriting.graph
    if found := rewriting.match(_BUCKET_INDICES, value):
        return graph.add("Where", graph.add("Fill", graph.add("Pack", [found["rows"], 1]), np.array(True)))
    found = rewriting.match(_BUCKET_IDS, value)
    is_idle = found and found["buckets"].shape == () and found["ids"].shape == found["zeros"].shape is not None
    return found["ids"] if found and is_idle else None


_PLACES = column_of(_INDICES, 1)
_ENDS = Name("ends", add(_PLACES, OneOf(1, op.Fill(op.Shape(_PLACES), 1))))
_LONGEST = op.SegmentMax(_ENDS, Name("segments", column_of(_INDICES, 0)))
_STEPS = Name("steps", op.Cast(op.Ceil(op.RealDiv(op.Cast(_LONGEST, DstT=tf.float64), 1.0)), DstT=tf.int64))
_MISSING = op.Sub(_ROWS, op.StridedSlice(op.Shape(_STEPS), [0], [1], [1], begin_mask=1))
_SEQUENCE_LENGTHS = op.ConcatV2(_STEPS, op.Fill(_MISSING, 0), 0)


def plain_sequence_lengths(rewriting: Rewriting, value: Value) -> Value | None:
    """A sequence column finds the lengths up to its last row that is not empty, and appends a 0 for each other row."""
    graph, found = rewriting.graph, rewriting.match(_SEQUENCE_LENGTHS, value)
    if not found or (rows := found["rows"].facts.content) is None:
        return None
    if tuple(rows.tolist()) != found["segments"].facts.bounds:
        return None
    count = graph.add("StridedSlice", found["rows"], [0], [1], [1], shrink_axis_mask=1)
    return graph.add("Maximum", graph.add("UnsortedSegmentMax", found["ends"], found["segments"], count), np.int64(0))


_LARGER, _SMALLER, _EXTRAS = Name("larger"), Name("smaller"), Name("extras")
_DIV_PARTITION = op.Maximum(op.FloorDiv(_IDS, _LARGER), op.FloorDiv(op.Sub(_IDS, _EXTRAS), _SMALLER))
_DIV_PLACE = op.Select(
    op.Less(_DIV_PARTITION, _EXTRAS), op.FloorMod(_IDS, _LARGER), op.FloorMod(op.Sub(_IDS, _EXTRAS), _SMALLER)
)


def join_partitions(rewriting: Rewriting, value: Value) -> Value | None:
    """A lookup in a partitioned table becomes one node, so that the other rules can treat it as they do a gather."""
    if value.node.op != "ParallelDynamicStitch":
        return None
    count = value.node.attrs["N"]
    for partition, place in ((op.FloorMod(_IDS, count), op.FloorDiv(_IDS, count)), (_DIV_PARTITION, _DIV_PLACE)):
        positions, places = (
            op.DynamicPartition(data, maybe_cast(partition, tf.int32), num_partitions=ANY)
            for data in (op.Range(0, op.Size(_IDS), 1), place)
        )
        parts = [gather(Name(f"part{number}"), Name(f"places{number}", places[number])) for number in range(count)]
        found = rewriting.match(op.ParallelDynamicStitch(*(positions[n] for n in range(count)), *parts), value)
        if found and len(found["places0"].node.outputs) == count and (attrs := _partitioning(found)):
            inputs = [found["ids"], *(found[f"part{number}"] for number in range(count))]
            return rewriting.graph.node(PARTITIONED_GATHER, inputs, attrs, (), [value.dtype]).outputs[0]
    return None


def _partitioning(found: Found) -> dict[str, Any] | None:
    """With `div`, each partition has `size` rows, and the first `extras` of them have one more."""
    if len(found["ids"].shape or ()) != 1:
        return None
    if "extras" not in found:
        return {"strategy": "mod"}
    larger, size, extras = (found[name].facts.content for name in ("larger", "smaller", "extras"))
    if (
        larger is None
        or size is None
        or extras is None
        or any(n.shape or n.dtype.kind != "i" for n in (larger, size, extras))
    ):
        return None
    return {"strategy": "div", "size": int(size), "extras": int(extras)} if larger - 1 == size > 0 <= extras else None


def split_partitions(rewriting: Rewriting, value: Value) -> Value | None:
    """Writes a joined lookup out again, once the other rules are done."""
    if value.node.op != PARTITIONED_GATHER:
        return None
    rewriting.match.nodes.add(value.node)
    graph, attrs, (ids, *parts) = rewriting.graph, value.node.attrs, value.node.inputs
    ids = graph.add("Cast", ids, DstT=tf.int64.as_datatype_enum)
    if attrs["strategy"] == "mod":
        partition, place = (graph.add(name, ids, np.int64(len(parts))) for name in ("FloorMod", "FloorDiv"))
    else:
        size, extras = np.int64(attrs["size"]), np.int64(attrs["extras"])
        rest = graph.add("Sub", ids, extras)
        partition = graph.add("Maximum", graph.add("FloorDiv", ids, size + 1), graph.add("FloorDiv", rest, size))
        in_larger, in_smaller = graph.add("FloorMod", ids, size + 1), graph.add("FloorMod", rest, size)
        place = graph.add("Select", graph.add("Less", partition, extras), in_larger, in_smaller)
    partition = graph.add("Cast", partition, DstT=tf.int32.as_datatype_enum)
    positions, places = (
        graph.add("DynamicPartition", data, partition, num_partitions=len(parts)).node.outputs
        for data in (graph.add("Range", 0, graph.add("Size", ids), 1), place)
    )
    rows = [gather_rows(graph, part, picked, value.dtype) for part, picked in zip(parts, places, strict=True)]
    return graph.add("ParallelDynamicStitch", positions, rows)


_MIN_JOINED_LOOKUPS = 4
_LOOKUP = gather(Name("table"), _IDS)


def join_lookups(rewriting: Rewriting, value: Value) -> Value | None:
    """Neighbours in a concat that look one id a row up in the same table become one lookup, which needs no concat."""
    graph, node = rewriting.graph, value.node
    if node.op != "ConcatV2" or node.after or len(value.shape or ()) != 2:
        return None
    *parts, axis = node.inputs
    if not rewriting.match(OneOf(1, -1), axis):
        return None

    def lookup_of(part: Value) -> tuple[Value, int] | None:
        found = None if part in rewriting.shared else Matcher()(_LOOKUP, part)
        width = (part.shape or [None])[-1]
        if not found or len(found["ids"].shape or ()) != 1 or not isinstance(width, int) or not width:
            return None
        return found["table"], found["ids"].dtype

    joined: list[Value] = []
    for lookup, group in itertools.groupby(parts, lookup_of):
        if len(run := list(group)) >= _MIN_JOINED_LOOKUPS and lookup:
            ids = graph.add("Pack", [part.node.inputs[1] for part in run], axis=1)
            width = product([len(run), *(run[0].shape or ())[1:]])
            rewriting.match.nodes |= {node, *(part.node for part in run)}
            run = [graph.add("Reshape", gather_rows(graph, lookup[0], ids, value.dtype), [-1, width])]
        joined += run
    if len(joined) == len(parts):
        return None
    return graph.add("ConcatV2", joined, axis) if len(joined) > 1 else joined[0]


def stack_by_transposing(rewriting: Rewriting, value: Value) -> Value | None:
    """TensorFlow stacks vectors side by side with a call to memcpy for each value. A transpose is far quicker.

    The facts do not follow rows through the transpose, so this rule comes after the others.
    """
    node = value.node
    if node.op != "Pack" or node.after or node.attrs["axis"] != 1 or len(value.shape or ()) != 2:
        return None
    rewriting.match.nodes.add(node)
    return rewriting.graph.add("Transpose", rewriting.graph.add("Pack", node.inputs), [1, 0])


def gather_rows(graph: Graph, table: Value, ids: Value, dtype: int) -> Value:
    if table.dtype == tf.resource:
        return graph.add("ResourceGather", table, ids, dtype=dtype)
    return graph.add("GatherV2", table, ids, 0)
