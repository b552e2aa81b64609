"""Finds the branches of a TensorFlow graph that no request can reach, such as those for training.

A branch is out of reach if its condition follows from constants alone. A `placeholder_with_default` that the signature
does not feed is such a constant. Whatever cannot be worked out here is unknown, and then both branches may run.
"""

import collections
import operator
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from model_repository_tools.backends.tensorflow_graph import data_inputs, node_name

Scalar = bool | int | float | bytes

_SWITCHES = ("Switch", "RefSwitch")
_PASS_VALUE = {"Identity", "PlaceholderWithDefault", "Squeeze", "ReadVariableOp", "StopGradient", "Enter", *_SWITCHES}
_OPERATORS: Mapping[str, Callable[..., Scalar]] = {
    "LogicalNot": operator.not_,
    "LogicalAnd": operator.and_,
    "LogicalOr": operator.or_,
    "Equal": operator.eq,
    "NotEqual": operator.ne,
    "Less": operator.lt,
    "LessEqual": operator.le,
    "Greater": operator.gt,
    "GreaterEqual": operator.ge,
}
_SCALAR_TYPES = {dtype.as_datatype_enum for dtype in (tf.bool, tf.int32, tf.int64, tf.float32, tf.string)}
_MAX_DEPTH = 32


class Branches:
    """Those of one body of nodes: the graph, or a function."""

    def __init__(self, nodes: Mapping[str, Any], known: Mapping[str, Scalar | None], guess: bool | None) -> None:
        """`known` has the values of nodes or arguments, with None for those that are fed.

        If `guess` is set, it stands in for every unknown condition, so that each `cond` takes one branch.
        """
        self._nodes = nodes
        self._values = dict(known)
        self._guess = guess

    def value(self, reference: str, depth: int = 0) -> Scalar | None:
        """The scalar that this tensor holds in every call; None if there is none."""
        name = node_name(reference)
        if name not in self._values and name in self._nodes and depth < _MAX_DEPTH:
            self._values[name] = self._evaluate(self._nodes[name], depth + 1)
        return self._values.get(name)

    def _evaluate(self, node: Any, depth: int) -> Scalar | None:
        if node.op == "Const":
            tensor = node.attr["value"].tensor
            is_scalar = tensor.dtype in _SCALAR_TYPES and not tensor.tensor_shape.dim
            return tf.make_ndarray(tensor).item() if is_scalar else None
        if node.op in _PASS_VALUE:
            return self.value(node.input[0], depth)
        if node.op == "Cast" and node.attr["DstT"].type == tf.bool.as_datatype_enum:
            source = self.value(node.input[0], depth)
            return None if source is None else bool(source)
        if node.op in _OPERATORS:
            operands = [self.value(reference, depth) for reference in data_inputs(node)]
            return None if None in operands else _OPERATORS[node.op](*operands)
        return None

    def _condition(self, reference: str) -> bool | None:
        value = self.value(reference)
        return self._guess if value is None else bool(value)

    def functions_run_by(self, node: Any) -> list[str]:
        """The names that may be functions which the node runs. Of TensorFlow 2's branches, those within reach."""
        if node.op in ("If", "StatelessIf") and (taken := self._condition(node.input[0])) is not None:
            return [node.attr["then_branch" if taken else "else_branch"].func.name]
        if node.op in ("Case", "StatelessCase"):
            names, index = [func.name for func in node.attr["branches"].list.func], self.value(node.input[0])
            if isinstance(index, int):
                return [names[index if 0 <= index < len(names) else -1]]
            return names if self._guess is None else names[:1] if self._guess else []
        names = [node.op]
        for attr in node.attr.values():
            names += [attr.func.name] if attr.HasField("func") else [func.name for func in attr.list.func]
        return names

    def skipped(self, nodes: Mapping[str, Any]) -> set[str]:
        """Those of `nodes` that lie in a TensorFlow 1 branch which is out of reach.

        A node that only feeds such a branch is not among them, because TensorFlow does run it.
        """
        taken = {
            name: condition
            for name, node in nodes.items()
            if node.op in _SWITCHES
            and self._op_of(node.input[1]) != "LoopCond"
            and (condition := self._condition(node.input[1])) is not None
        }
        consumers = collections.defaultdict(list)
        for node in nodes.values() if taken else ():
            for reference in node.input:
                consumers[node_name(reference)].append(node)
        skipped: set[str] = set()

        def is_dead(reference: str) -> bool:
            name, _, port = reference.partition(":")
            is_true_port = port.startswith(("1", "output_true"))
            return node_name(name) in skipped or (name in taken and is_true_port != taken[name])

        pending = [node for name in taken for node in consumers[name]]
        while pending:
            node = pending.pop()
            if node.op.endswith("Merge"):
                dead = all(is_dead(one) for one in data_inputs(node) if not self._op_of(one).endswith("NextIteration"))
            else:
                dead = node.op != "ControlTrigger" and any(map(is_dead, node.input))
            if dead and node.name not in skipped:
                skipped.add(node.name)
                pending += consumers[node.name]
        return skipped

    def _op_of(self, reference: str) -> str:
        node = self._nodes.get(node_name(reference))
        return "" if node is None else str(node.op)
