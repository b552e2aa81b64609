"""Walks a TensorFlow graph and the functions it calls, without the branches that no request can reach, as in training.

A branch is out of reach if its condition follows from constants alone. A `placeholder_with_default` that the signature
does not feed is such a constant. Whatever cannot be worked out here is unknown, and then both branches may run.
"""

import collections
import functools
import operator
import re
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from model_repository_tools.backends.tensorflow_graph import data_inputs, node_name, upstream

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
_RUNS_ON_ITS_INPUTS = re.compile(r"(Stateless)?(If|Case)|(Stateful)?PartitionedCall")
_SCALAR_TYPES = {dtype.as_datatype_enum for dtype in (tf.bool, tf.int32, tf.int64, tf.float32, tf.string)}
_MAX_DEPTH = 32


@dataclass(frozen=True, eq=False)
class Body:
    """The graph's own nodes, or those of one call of a function."""

    nodes: Mapping[str, Any]
    results: Collection[str]
    functions: Mapping[str, Any]
    values: dict[str, Scalar | None]
    """The values of nodes and arguments, as far as they have been worked out. None is for one that varies."""
    guess: bool | None = None
    """If it is set, it stands in for every unknown condition, and only what the results then need counts as run."""
    function: Any = None
    arguments: Mapping[str, tuple["Body", str]] = field(default_factory=dict)
    """The caller's body and tensor for each of the function's arguments."""

    @functools.cached_property
    def running(self) -> dict[str, Any]:
        skipped = self._skipped()
        if self.guess is None:
            return {name: node for name, node in self.nodes.items() if name not in skipped}
        return upstream(self.nodes, self.results, skipped=skipped)

    def walk(self, calls_above: Collection[Hashable] = ()) -> Iterator["Body"]:
        """This body, and one for each call of a function that it may lead to."""
        yield self
        for node in self.running.values():
            for function in filter(None, map(self.functions.get, self._functions_run_by(node))):
                body = self._call(node, function)
                if (call := (function.signature.name, *body.values.values())) not in calls_above:  # It may call itself.
                    yield from body.walk((*calls_above, call))

    def _call(self, node: Any, function: Any) -> "Body":
        # A function's arguments are the node's last inputs: an If or Case has its condition first.
        names = [argument.name for argument in function.signature.input_arg]
        passed = dict(zip(names[::-1], data_inputs(node)[::-1], strict=False))
        keeps_values = node.op in self.functions or _RUNS_ON_ITS_INPUTS.fullmatch(node.op)
        return Body(
            nodes={inner.name: inner for inner in function.node_def},
            results=(*function.ret.values(), *function.control_ret.values()),
            functions=self.functions,
            values={name: self._value(tensor) for name, tensor in passed.items() if keeps_values},
            guess=self.guess,
            function=function,
            arguments={name: (self, tensor) for name, tensor in passed.items()},
        )

    def _value(self, reference: str, depth: int = 0) -> Scalar | None:
        """The scalar that this tensor holds in every call; None if there is none."""
        name = node_name(reference)
        if name not in self.values and name in self.nodes and depth < _MAX_DEPTH:
            self.values[name] = self._evaluate(self.nodes[name], depth + 1)
        return self.values.get(name)

    def _evaluate(self, node: Any, depth: int) -> Scalar | None:
        if node.op == "Const":
            tensor = node.attr["value"].tensor
            is_scalar = tensor.dtype in _SCALAR_TYPES and not tensor.tensor_shape.dim
            return tf.make_ndarray(tensor).item() if is_scalar else None
        if node.op in _PASS_VALUE:
            return self._value(node.input[0], depth)
        if node.op == "Cast" and node.attr["DstT"].type == tf.bool.as_datatype_enum:
            source = self._value(node.input[0], depth)
            return None if source is None else bool(source)
        if node.op in _OPERATORS:
            operands = [self._value(reference, depth) for reference in data_inputs(node)]
            return None if None in operands else _OPERATORS[node.op](*operands)
        return None

    def _condition(self, reference: str) -> bool | None:
        value = self._value(reference)
        return self.guess if value is None else bool(value)

    def _functions_run_by(self, node: Any) -> list[str]:
        """The names that may be functions which the node runs. Of TensorFlow 2's branches, those within reach."""
        if node.op in ("If", "StatelessIf") and (taken := self._condition(node.input[0])) is not None:
            return [node.attr["then_branch" if taken else "else_branch"].func.name]
        if node.op in ("Case", "StatelessCase"):
            names, index = [func.name for func in node.attr["branches"].list.func], self._value(node.input[0])
            if isinstance(index, int):
                return [names[index if 0 <= index < len(names) else -1]]
            return names if self.guess is None else names[:1] if self.guess else []
        names = [node.op]
        for attr in node.attr.values():
            names += [attr.func.name] if attr.HasField("func") else [func.name for func in attr.list.func]
        return names

    def _skipped(self) -> set[str]:
        """The nodes that lie in a TensorFlow 1 branch which is out of reach.

        A node that only feeds such a branch is not among them, because TensorFlow does run it.
        """
        taken = {
            name: condition
            for name, node in self.nodes.items()
            if node.op in _SWITCHES
            and self._op_of(node.input[1]) != "LoopCond"
            and (condition := self._condition(node.input[1])) is not None
        }
        consumers = collections.defaultdict(list)
        for node in self.nodes.values() if taken else ():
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
        node = self.nodes.get(node_name(reference))
        return "" if node is None else str(node.op)
