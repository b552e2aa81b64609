"""Reads the part of a GraphDef that a signature runs, with its function calls inlined."""

import graphlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tensorflow.python.framework import op_def_registry

from ..runner import NotOptimizedError
from ..tensorflow_graph import all_nodes, data_inputs, node_name, tensor_name
from .graph import ORIGINAL, Graph, Node, Value, output_types, read_attr
from .sizes import Facts, Repeat, Shape

MAX_COPIED_BYTES = 4 << 20
"""The most weights that become constants. TensorFlow holds several copies of a constant, and one of a variable."""

_MAX_GRAPH_BYTES = 64 << 20
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_RECORDS = ("_output_shapes", "_class")  # They say nothing of what an op computes.
_KEEPS_CALL = ("_XlaMustCompile", "_noinline", "api_implements")


class Reader:
    def __init__(self, graph: Graph, graph_def: Any, measure: Callable[[Sequence[Any]], Mapping[str, Shape]]) -> None:
        """`measure` gives the shapes of the variables among some nodes, by name."""
        self._graph = graph
        self._nodes = {node.name: node for node in graph_def.node}
        self._functions = {function.signature.name: function for function in graph_def.library.function}
        self._measure = measure
        self._variable_shapes: Mapping[str, Shape] = {}
        if (size := _constant_bytes(all_nodes(graph_def))) > _MAX_GRAPH_BYTES:
            raise NotOptimizedError(f"its graph holds {size >> 20} MB of constants, which TensorFlow would copy")

    def read(self, inputs: Mapping[str, Value], outputs: Sequence[str]) -> list[Value]:
        """Both are by tensor name."""
        scope = _Scope(self._nodes, dict(inputs), is_function=False)
        self._variable_shapes = self._measure(scope.in_order(outputs))
        self._read_scope(scope, outputs)
        return [scope.value(output) for output in outputs]

    def _read_scope(self, scope: "_Scope", wanted: Iterable[str]) -> None:
        nodes = scope.in_order(wanted)
        # A call in a branch must not run unless the branch is taken, which its inlined body would not know.
        may_inline = not any(node.op.endswith("Switch") for node in nodes)
        for node in nodes:
            inputs = [scope.value(reference) for reference in data_inputs(node)]
            after = [one for name in node.input if name.startswith("^") for one in scope.waits.get(name[1:], ())]
            function = self._functions.get(node.attr["f"].func.name if node.op in _CALLS else node.op)
            if function and may_inline and _can_inline(node, function):
                outputs, after = self._inline(function, inputs, after)
                own_names = [(argument.name, 0) for argument in function.signature.output_arg]
                scope.define(node.name, [("output", 0)] * len(outputs) if node.op in _CALLS else own_names, outputs)
                scope.waits[node.name] = [*after, *(value.node for value in outputs)]
            else:
                self._read_node(scope, node, inputs, after)

    def _read_node(self, scope: "_Scope", node: Any, inputs: list[Value], after: list[Node]) -> None:
        definition = op_def_registry.get(node.op)
        if definition is None or node.op in ("Placeholder", "PlaceholderV2"):
            raise NotOptimizedError(f"its node {node.name!r} is neither an op nor an input of the signature")
        # An export of a later TensorFlow may have attributes that this one ignores.
        known = {attr.name for attr in definition.attr}
        keys = [key for key in node.attr if key in known or (key.startswith("_") and key not in _RECORDS)]
        stays = not scope.is_function and not node.input and len(definition.output_arg) == 1
        if stays and _constant_bytes([node]) > 1 << 16:
            tensor = node.attr["value"].tensor
            facts = Facts(tuple(dim.size for dim in tensor.tensor_shape.dim), Repeat.SAME)
            scope.define(node.name, [("", 0)], [self._graph.leaf(ORIGINAL, f"{node.name}:0", tensor.dtype, facts)])
            return
        attrs = {key: read_attr(key, node.attr[key]) for key in keys}
        if definition.is_stateful and not definition.input_arg:  # It holds state, so a copy might hold other state.
            if not stays:
                raise NotOptimizedError(f"its {node.op} is inside a function or a branch")
            ((_, dtype),) = output_types(node.op, attrs)
            facts = Facts(self._variable_shapes.get(node.name), Repeat.SAME)
            scope.define(node.name, [("", 0)], [self._graph.leaf(ORIGINAL, f"{node.name}:0", dtype, facts)])
            return
        added = self._graph.node(node.op, inputs, attrs, after)
        is_alias = node.op == "Identity" and not added.after
        scope.define(node.name, list(output_types(node.op, added.attrs)), inputs if is_alias else added.outputs)
        # Reading a variable cannot fail once the model is loaded, and nothing writes to one.
        is_free = node.op in ("NoOp", "ReadVariableOp") or (is_alias and not _is_pivot(added))
        scope.waits[node.name] = [*after, *(value.node for value in inputs)] if is_free else [added]

    def _inline(self, function: Any, inputs: list[Value], after: list[Node]) -> tuple[list[Value], list[Node]]:
        """Return the outputs, and the nodes that the call runs whether or not an output needs them."""
        arguments = {one.name: value for one, value in zip(function.signature.input_arg, inputs, strict=True)}
        scope = _Scope({node.name: node for node in function.node_def}, arguments, is_function=True)
        results = [function.ret[argument.name] for argument in function.signature.output_arg]
        required = [*function.control_ret.values(), *(node.name for node in function.node_def if node.op == "Assert")]
        self._read_scope(scope, [*results, *required])
        after = [*after, *(node for name in required for node in scope.waits[name])]
        waiting = [self._graph.node("Identity", [one], {"T": one.dtype}, after) for one in map(scope.value, results)]
        return [node.outputs[0] if node.after else node.inputs[0] for node in waiting], after


def _can_inline(call: Any, function: Any) -> bool:
    is_special = any(key in call.attr or key in function.attr for key in _KEEPS_CALL)
    return not is_special and not function.signature.attr and _constant_bytes(function.node_def) <= MAX_COPIED_BYTES


def _constant_bytes(nodes: Iterable[Any]) -> int:
    """Roughly, as if all were float32. Asking protobuf for a message's size would copy the message."""
    shapes = [node.attr["value"].tensor.tensor_shape for node in nodes if node.op == "Const"]
    return sum(4 * math.prod(dim.size for dim in shape.dim) for shape in shapes)


def _is_pivot(identity: Node) -> bool:
    """To wait for one output of a Switch is to be in that branch, and to wait for the Switch itself is not."""
    return identity.inputs[0].node.op.endswith(("Switch", "SwitchN"))


class _Scope:
    """The nodes of the graph or of one function call, and what each has become."""

    def __init__(self, nodes: Mapping[str, Any], given: dict[str, Value], *, is_function: bool) -> None:
        self.is_function = is_function
        self.waits: dict[str, list[Node]] = {name: [value.node] for name, value in given.items()}
        """For each node, what a control input on it has to wait for."""
        self._nodes = nodes
        self._values = given

    def value(self, reference: str) -> Value:
        return self._values[self._key(reference)]

    def _key(self, reference: str) -> str:
        return reference if self.is_function else tensor_name(reference)

    def define(self, name: str, arguments: Sequence[tuple[str, int]], outputs: Sequence[Value]) -> None:
        """The graph calls an output `node:2`. A function calls it `node:argument:0`, counting within the argument."""
        names = [argument for argument, _ in arguments]
        for index, (argument, value) in enumerate(zip(names, outputs, strict=True)):
            slot = f"{argument}:{index - names.index(argument)}" if self.is_function else index
            self._values.setdefault(f"{name}:{slot}", value)  # An input of the signature may be any tensor.

    def in_order(self, wanted: Iterable[str]) -> list[Any]:
        """The nodes that have to run, each after its inputs."""
        sources: dict[str, list[str]] = {}
        pending = self._producers(wanted)
        while pending:
            if (name := pending.pop()) not in sources:
                sources[name] = self._producers(self._nodes[name].input)
                pending += sources[name]
        try:
            return [self._nodes[name] for name in graphlib.TopologicalSorter(sources).static_order()]
        except graphlib.CycleError:
            raise NotOptimizedError("it has a loop in TensorFlow 1's form") from None

    def _producers(self, references: Iterable[str]) -> list[str]:
        def is_given(reference: str) -> bool:
            name = reference.lstrip("^")
            is_run = name != reference and name in self._nodes and not self._nodes[name].op.startswith("Placeholder")
            return not is_run and self._key(name) in self._values

        return [node_name(reference) for reference in references if not is_given(reference)]
