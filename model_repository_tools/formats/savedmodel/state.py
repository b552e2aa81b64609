"""Asks a loaded SavedModel's session about its variables and tables. No signature is run."""

from collections.abc import Collection, Mapping
from typing import Any

import tensorflow as tf

# TensorFlow refuses to initialise such a table with no entries, so one of size 0 has not been initialised.
_TABLE_SIZE = {"HashTable": tf.raw_ops.LookupTableSize, "HashTableV2": tf.raw_ops.LookupTableSizeV2}


def find_uninitialised(session: Any, holders: Mapping[str, Any]) -> dict[str, str]:
    """`holders` are nodes, by the name of their state. Return each state that has no value, with cause and remedy."""
    with session.graph.as_default():
        checks = {name: check for name, node in holders.items() if (check := _is_filled(session, node)) is not None}
        found = {}
        for name in (name for name, filled in (session.run(checks) if checks else {}).items() if not filled):
            if holders[name].op not in _TABLE_SIZE:
                found[name] = (
                    f"it reads the variable {name!r}, which the export does not restore; export a Keras 3 model with "
                    "model.export(), and otherwise make sure that every variable is saved"
                )
            else:
                found[name] = (
                    f"it reads the table {name!r}, which the export never initialises; export it with "
                    "main_op=tf.compat.v1.tables_initializer(), or keep the table as an attribute of the saved object"
                )
    return found


def read_flags(session: Any, holders: Mapping[str, Any], changed: Collection[str]) -> dict[str, bool]:
    """The values of the boolean variables, such as `is_training`, that no request changes. By the name of the node."""
    nodes = {name: node for name, node in holders.items() if name not in changed and _is_flag(node)}
    with session.graph.as_default():
        tensors = {}
        for name in nodes.keys() - find_uninitialised(session, nodes).keys():
            node, handle = nodes[name], _handle(session, nodes[name])
            is_resource = node.op == "VarHandleOp"
            tensors[node.name] = tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.bool) if is_resource else handle
    return {name: bool(value) for name, value in (session.run(tensors) if tensors else {}).items()}


def _is_flag(node: Any) -> bool:
    if node.op not in ("VarHandleOp", "VariableV2"):
        return False
    shape = node.attr["shape"].shape
    return bool(node.attr["dtype"].type == tf.bool.as_datatype_enum and not shape.dim and not shape.unknown_rank)


def _handle(session: Any, node: Any) -> Any:
    return session.graph.get_tensor_by_name(f"{node.name}:0")


def _is_filled(session: Any, node: Any) -> Any:
    """A tensor that is true if the node's state has a value. None for state that needs none, such as a queue."""
    if node.op == "VarHandleOp":
        return tf.raw_ops.VarIsInitializedOp(resource=_handle(session, node))
    if node.op in ("Variable", "VariableV2"):
        return tf.raw_ops.IsVariableInitialized(ref=_handle(session, node))
    return _TABLE_SIZE[node.op](table_handle=_handle(session, node)) if node.op in _TABLE_SIZE else None
