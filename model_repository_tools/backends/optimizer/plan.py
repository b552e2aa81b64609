"""Rewrites one signature, and adds the result to the session that holds the original."""

import functools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from ..runner import NotOptimizedError
from ..tensorflow_graph import Endpoint
from . import attention, columns, facts, idioms, rules
from .graph import INPUT, ORIGINAL, PARTITIONED_GATHER, Graph, Value, in_order, write
from .reader import MAX_COPIED_BYTES, Reader
from .repeats import MAX_BROADCAST_RANK, allow_single_rows
from .sizes import Facts, Repeat, Shape, product, row_count, unknown

_RULES = (
    rules.drop_idle_op,
    columns.read_as_matrix,
    idioms.plain_buckets,
    idioms.plain_sequence_lengths,
    idioms.join_partitions,
    columns.shorten_column,
)
_LAYER_RULES = (idioms.join_lookups, rules.join_layer, rules.fold_batch_norm)
_ATTENTION_RULES = (attention.factor_attention, attention.measure_pairs)
_LAST_RULES = (idioms.split_partitions, idioms.stack_by_transposing, columns.combine_by_product)
_LOOKUPS = ("Gather", "ResourceGather", "SparseSegment", PARTITIONED_GATHER)


@dataclass(frozen=True)
class Plan:
    """Each mapping goes from a tensor of the original graph to the one that stands for it."""

    inputs: Mapping[str, str]
    outputs: Mapping[str, str]
    outputs_for_single_rows: Mapping[str, str]
    """For a call in which some of `row_inputs` have one row for all. Empty if that would save nothing."""
    row_inputs: tuple[str, ...]
    """The original inputs whose first axis has any size."""
    row_counts: str
    """The tensor that takes the number of rows of each of those, and then the call's."""
    summary: str


def rewrite_signature(
    session: Any, graph_def: Any, inputs: Mapping[str, Endpoint], outputs: Mapping[str, Endpoint]
) -> Plan:
    """Raises NotOptimizedError. Nothing may change the session's variables or tables afterwards."""
    graph = Graph(facts.infer)
    ends = {end.tensor: end for end in inputs.values()}
    fetched = list(dict.fromkeys(end.tensor for end in outputs.values()))
    fed = {name: _input(graph, session, end, name) for name, end in ends.items()}
    original = Reader(graph, graph_def, functools.partial(_variable_shapes, session)).read(fed, fetched)
    roots, applied = rules.rewrite(graph, original, _RULES)
    _refuse_fixed_row_counts(roots)
    roots, layers = rules.rewrite(graph, _freeze(graph, session, roots), _LAYER_RULES)

    # Only from here on is it assumed that all inputs have the same number of rows.
    row_inputs = {name: _input(graph, session, end, "") for name, end in ends.items() if (end.shape or ())[:1] == (-1,)}
    counts = graph.leaf(INPUT, "", tf.int32.as_datatype_enum, Facts((len(row_inputs) + 1,)))
    single: list[Value] = []
    if len(row_inputs) > 1 and all(len(value.shape or ()) <= MAX_BROADCAST_RANK for value in row_inputs.values()):
        aligned = {fed[name]: value for name, value in row_inputs.items()}
        single, _ = rules.rewrite(graph, graph.replace(roots, aligned.get), _ATTENTION_RULES)
        single = allow_single_rows(graph, single, list(aligned.values()), counts)
        separate = {value: old for old, value in aligned.items()}
        single = graph.replace(single, separate.get)

    roots, attentions = rules.rewrite(graph, roots, _ATTENTION_RULES)

    # An output needs a node of its own, since a callable cannot fetch what it feeds, nor one tensor twice.
    results, _ = rules.rewrite(graph, [*roots, *single], _LAST_RULES)
    results = [graph.node("Identity", [value], {"T": value.dtype}).outputs[0] for value in results]
    names = write([*results, *fed.values(), counts], session.graph)
    return Plan(
        inputs={name: names[value] for name, value in fed.items()},
        outputs={name: names[value] for name, value in zip(fetched, results, strict=False)},
        outputs_for_single_rows={name: names[one] for name, one in zip(fetched, results[len(fetched) :], strict=False)},
        row_inputs=tuple(row_inputs),
        row_counts=names[counts],
        summary=_summary(original, results[: len(fetched)], applied + layers + attentions, bool(single)),
    )


def _input(graph: Graph, session: Any, end: Endpoint, rows_name: str) -> Value:
    """Inputs with the same `rows_name` are taken to have the same number of rows."""
    dtype = session.graph.get_tensor_by_name(end.tensor).dtype.base_dtype.as_datatype_enum
    if end.shape is None:
        return graph.leaf(INPUT, end.tensor, dtype, Facts())
    has_rows = end.shape[:1] == (-1,)
    shape = [unknown() if size == -1 else size for size in end.shape]
    shape[:has_rows] = [row_count(rows_name)] * has_rows
    return graph.leaf(INPUT, end.tensor, dtype, Facts(tuple(shape), Repeat.TILED if has_rows else Repeat.SAME))


def _refuse_fixed_row_counts(roots: Sequence[Value]) -> None:
    """TensorFlow's own optimizer drops a reshape, and its error, wherever it could be idle.

    It sees more shapes in the rewritten graph than in the original, so it might drop one there that the original keeps.
    """
    for node in (node for node in in_order(roots) if node.op == "Reshape"):
        before, after = (product(value.shape or ()) for value in (node.inputs[0], node.outputs[0]))
        if node.outputs[0].shape is not None and isinstance(after, int) and not isinstance(before, int):
            raise NotOptimizedError("it reshapes a tensor whose size varies to a fixed size")


def _variable_shapes(session: Any, nodes: Sequence[Any]) -> dict[str, Shape]:
    """A checkpoint may hold another shape than the graph declares, so the session is asked."""
    handles = {node.name: node.op for node in nodes if node.op in ("VarHandleOp", "VariableV2")}
    with session.graph.as_default():
        shapes = {
            name: (tf.raw_ops.VariableShape if op == "VarHandleOp" else tf.raw_ops.Shape)(
                input=session.graph.get_tensor_by_name(f"{name}:0"), out_type=tf.int64
            )
            for name, op in handles.items()
        }
    return {name: tuple(shape.tolist()) for name, shape in (session.run(shapes) if shapes else {}).items()}


def _freeze(graph: Graph, session: Any, roots: Sequence[Value]) -> list[Value]:
    """Make constants of the smallest weights, so that what is computed from them alone is computed once.

    A table gains nothing from that, and is never copied.
    """
    nodes = in_order(roots)
    tables = {value for node in nodes if node.op.startswith(_LOOKUPS) for value in node.inputs}
    reads = [node.outputs[0] for node in nodes if node.op in ("ReadVariableOp", ORIGINAL)]
    sizes = {
        value: math.prod(value.shape) * tf.as_dtype(value.dtype).size  # type: ignore[arg-type]
        for value in reads
        if value.shape is not None and value.dtype in (tf.float32, tf.float64) and value not in tables
    }
    tensors, left = {}, MAX_COPIED_BYTES
    with session.graph.as_default():
        for value in sorted(sizes, key=sizes.__getitem__):
            holder = value.node.inputs[0].node if value.node.inputs else value.node
            if holder.op == ORIGINAL and (left := left - sizes[value]) >= 0:
                tensor = session.graph.get_tensor_by_name(holder.attrs["tensor"])
                is_handle = tensor.dtype == tf.resource
                tensors[value] = tf.raw_ops.ReadVariableOp(resource=tensor, dtype=value.dtype) if is_handle else tensor
    arrays = dict(zip(tensors, session.run(list(tensors.values())) if tensors else (), strict=True))
    return graph.replace(roots, lambda old, value: graph.constant(arrays[old]) if old in arrays else value)


def _summary(before: Sequence[Value], after: Sequence[Value], applied: Counter[rules.Rule], once: bool) -> str:
    old, new = (
        [node.op for node in in_order(roots) if node.inputs and node.op != "Identity"] for roots in (before, after)
    )
    counts = {
        "feature column(s) shortened": applied[columns.shorten_column],
        "feature column(s) of another form left": new.count("Unique") or new.count("SparseFillEmptyRows"),
        "concat(s) of lookups joined": applied[idioms.join_lookups],
        "attention layer(s) factored": applied[attention.factor_attention],
        "batch norm(s) folded": applied[rules.fold_batch_norm],
    }
    parts = [f"{count} {what}" for what, count in counts.items() if count]
    parts += [f"{len(old)} ops became {len(new)}"] * (len(new) < len(old))
    parts += ["inputs that repeat on every row are computed once"] * once
    return "; ".join(parts) or "no op was saved, but calls may run inline"
