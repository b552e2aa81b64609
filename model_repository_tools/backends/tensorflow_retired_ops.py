"""Replaces ops that older servers ran, and that today's TensorFlow cannot, with functions that give the same values."""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import graph_to_function_def

from .tensorflow_graph import node_name

_Tensors = list[Any]


def _boosted_trees_bucketize(node: Any) -> tuple[_Tensors, _Tensors]:
    """tf.Transform's bucketize. A value's bucket is the first boundary that is not below it, or else the last one."""
    count = node.attr["num_features"].i
    inputs = [tf.compat.v1.placeholder(tf.float32) for _ in range(2 * count)]
    outputs = []
    for values, boundaries in zip(inputs[:count], inputs[count:], strict=True):
        found = tf.raw_ops.LowerBound(sorted_inputs=_as_row(boundaries), values=_as_row(values))
        last = tf.maximum(tf.size(boundaries) - 1, 0)
        outputs.append(tf.reshape(tf.minimum(found, last), tf.shape(values)[:1]))
    return inputs, outputs


def _bucketize_with_input_boundaries(node: Any) -> tuple[_Tensors, _Tensors]:
    """The op of tf.contrib that tf.Transform used before 0.14. The bucket is the first boundary above the value."""
    values, boundaries = tf.compat.v1.placeholder(node.attr["T"].type), tf.compat.v1.placeholder(tf.float32)
    found = tf.raw_ops.UpperBound(sorted_inputs=_as_row(tf.cast(boundaries, values.dtype)), values=_as_row(values))
    return [values, boundaries], [tf.reshape(found, tf.shape(values))]


def _as_row(tensor: Any) -> Any:
    return tf.expand_dims(tf.reshape(tensor, [-1]), 0)


RETIRED_OPS: Mapping[str, Callable[[Any], tuple[_Tensors, _Tensors]]] = {
    "BoostedTreesBucketize": _boosted_trees_bucketize,
    "BucketizeWithInputBoundaries": _bucketize_with_input_boundaries,
}
"""Each builds the replacement for a node in the default graph, and returns its inputs and outputs."""


def replace_retired_ops(graph_def: Any) -> None:
    """Each node keeps its name, its inputs and the numbers of its outputs."""
    for function in list(graph_def.library.function):
        if replaced := _replace(function.node_def, graph_def.library):
            for node in function.node_def:
                node.input[:] = [_of_call(reference, replaced) for reference in node.input]
            function.ret.update({key: _of_call(reference, replaced) for key, reference in function.ret.items()})
    _replace(graph_def.node, graph_def.library)


def _replace(nodes: Any, library: Any) -> set[str]:
    """Turn each retired op into a call of a new function in `library`. Return the names of those nodes."""
    retired = [node for node in nodes if node.op in RETIRED_OPS]
    for node in retired:
        with tf.Graph().as_default() as graph:
            inputs, outputs = RETIRED_OPS[node.op](node)
        function = graph_to_function_def.graph_to_function_def(graph, graph.get_operations(), inputs, outputs)
        function.signature.name = f"tritongate_{node.op}_{len(library.function)}"
        library.function.append(function)
        node.op = "PartitionedCall"
        node.attr.clear()
        node.attr["f"].func.name = function.signature.name
        node.attr["Tin"].list.type[:] = [tensor.dtype.as_datatype_enum for tensor in inputs]
        node.attr["Tout"].list.type[:] = [tensor.dtype.as_datatype_enum for tensor in outputs]
    return {node.name for node in retired}


def _of_call(reference: str, replaced: set[str]) -> str:
    """Inside a function, a reference also has the name that the op gives its outputs: `node:buckets:0`."""
    name = node_name(reference)
    if name not in replaced or reference.startswith("^"):
        return reference
    return f"{name}:output:{reference.rpartition(':')[2]}"
