"""Decides where a graph's ops run, and makes a GPU refuse the ids that a CPU would."""

import copy
import functools
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from .tensorflow_graph import all_nodes, node_name

_CPU = "/device:CPU:0"
_LOOKUPS = ("Gather", "GatherV2", "ResourceGather", "SparseSegmentMean", "SparseSegmentSqrtN", "SparseSegmentSum")
_WEIGHTS = ("Const", "ReadVariableOp", "VarHandleOp", "Variable", "VariableV2")


def place(graph_def: Any, *, on_gpu: bool) -> None:
    """Edit the graph in place. Triton chooses the GPU, so only a pin to the CPU stays: a table may not fit a GPU."""
    for node in all_nodes(graph_def):
        node.device = _CPU if on_gpu and "CPU:" in node.device.upper() else ""
    if not on_gpu:
        return
    for function in graph_def.library.function:
        if "_traced_restore_" in function.signature.name:  # It assigns every variable under a pin to the CPU.
            for node in function.node_def:
                node.device = ""
    checks = {*_check_ids(graph_def.node, in_function=False)}
    for function in graph_def.library.function:
        checks |= _check_ids(function.node_def, in_function=True)
    graph_def.library.function.extend(_id_check(*types) for types in sorted(checks))


def _check_ids(body: Any, *, in_function: bool) -> set[tuple[int, int]]:
    """Pass the ids of each lookup in a table through a check, since a GPU's kernels give zeros for a bad one.

    Returns the types of the ids and of the axis, for each check that is called.
    """
    nodes, called = {node.name: node for node in body}, set()

    def add(name: str, op: str, inputs: list[str], device: str = "", **attributes: Any) -> str:
        attr = {key: tf.compat.v1.AttrValue(**value) for key, value in attributes.items()}
        body.add(name=name, op=op, input=inputs, device=device, attr=attr)
        return f"{name}:output:0" if in_function else name

    for node in nodes.values():
        if node.op.removesuffix("WithNumSegments") not in _LOOKUPS or node.device:
            continue
        table, ids = node.input[:2]
        if _source_op(table, nodes) not in (*_WEIGHTS, None) or _source_op(ids, nodes) == "Const":
            continue
        int64, prefix = {"type": tf.int64.as_datatype_enum}, f"{node.name}/tritongate"
        if node.op == "ResourceGather":
            shape = add(f"{prefix}_shape", "VariableShape", [table], out_type=int64)
        else:
            table_type = _type(node, "Tparams", "T")
            shape = add(f"{prefix}_shape", "Shape", [table], T={"type": table_type}, out_type=int64)
        if node.op == "GatherV2":
            axis = node.input[2]
        else:
            value = tf.make_tensor_proto(node.attr["batch_dims"].i if "batch_dims" in node.attr else 0, tf.int32)
            after = [f"^{prefix}_shape"]  # A constant needs an input to be inside a loop.
            axis = add(f"{prefix}_axis", "Const", after, value={"tensor": value}, dtype={"type": value.dtype})
        called.add(types := (_type(node, "Tindices", "Tidx"), _type(node, "Taxis")))
        node.input[1] = add(f"{prefix}_ids", _id_check(*types).signature.name, [ids, shape, axis], _CPU)
    return called


def _source_op(reference: str, nodes: Mapping[str, Any]) -> str | None:
    """None for a function's argument."""
    while (node := nodes.get(node_name(reference))) is not None and node.op in ("Enter", "Identity", "Switch"):
        reference = node.input[0]
    return None if node is None else str(node.op)


def _type(node: Any, *keys: str) -> int:
    return int(next((node.attr[key].type for key in keys if key in node.attr), tf.int32.as_datatype_enum))


@functools.cache
def _id_check(ids_type: int, axis_type: int) -> Any:
    """A FunctionDef that returns its ids if they are all in the table."""

    def check_ids(ids: Any, shape: Any, axis: Any) -> Any:
        wide, size = tf.reshape(tf.cast(ids, tf.int64), [-1]), shape[axis]
        bad = (wide < 0) | (wide >= size)
        message = [
            "the id",
            tf.reduce_max(tf.where(bad, wide, wide.dtype.min)),
            "is not in a table of this size:",
            size,
        ]
        with tf.control_dependencies([tf.raw_ops.Assert(condition=~tf.reduce_any(bad), data=message)]):
            return tf.identity(ids)

    specs = tf.TensorSpec(None, tf.as_dtype(ids_type)), tf.TensorSpec([None], tf.int64), tf.TensorSpec([], axis_type)
    function = copy.deepcopy(tf.function(check_ids, autograph=False).get_concrete_function(*specs).function_def)
    (result,) = function.signature.output_arg
    function.ret["output"], result.name = function.ret.pop(result.name), "output"  # As the other added ops name theirs.
    return function
