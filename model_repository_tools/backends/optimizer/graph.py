"""A graph whose nodes never change. A rewrite adds nodes, and one op on the same inputs is always one node."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from tensorflow.core.framework import attr_value_pb2, graph_pb2, node_def_pb2
from tensorflow.python.framework import op_def_registry

from .sizes import Facts, Shape

_SCALAR_FIELDS = {"int": "i", "bool": "b", "float": "f", "string": "s", "type": "type"}
# TensorFlow calls these stateful, but they give the same result each time while no signature changes any state.
_READS = {"ReadVariableOp", "DisableCopyOnRead", "ResourceGather", "LookupTableFindV2", "LookupTableSizeV2"}
_READS |= {"Assert", "CheckNumerics"}

INPUT, ORIGINAL, PARTITIONED_GATHER = "Placeholder", "<original>", "<partitioned gather>"
"""The second stands for a node of the original graph, such as a table. The third is expanded before it is written."""


@dataclass(frozen=True)
class Serialized:
    """An attribute that is no scalar, as an AttrValue."""

    message: bytes

    def parse(self) -> Any:
        return attr_value_pb2.AttrValue.FromString(self.message)


@dataclass(eq=False)
class Value:
    """One output of a node."""

    node: Node
    index: int
    dtype: int
    """TensorFlow's number for it."""
    facts: Facts = field(default_factory=Facts)

    @property
    def shape(self) -> Shape | None:
        return self.facts.shape


@dataclass(eq=False)
class Node:
    op: str
    inputs: tuple[Value, ...]
    attrs: Mapping[str, Any]
    after: tuple[Node, ...]
    """Its control inputs."""
    number: int
    upstream: int
    """A set of bits: the numbers of this node, and of those that must have succeeded for it to run."""
    outputs: tuple[Value, ...] = ()

    @property
    def sources(self) -> tuple[Node, ...]:
        return (*(value.node for value in self.inputs), *self.after)

    @property
    def settings(self) -> dict[str, Any]:
        """The attributes that neither have their default nor follow from the inputs."""
        defaults, implied = _defaults(self.op), _implied_attrs(self.op)
        return {key: value for key, value in self.attrs.items() if key not in implied and defaults.get(key) != value}

    def depends_on(self, other: Node) -> bool:
        return bool(self.upstream >> other.number & 1)


class Graph:
    def __init__(self, infer: Callable[[Node], Sequence[Facts]]) -> None:
        self._infer = infer
        self._nodes: dict[object, Node] = {}
        self.successors: dict[Node, Node] = {}
        """For a node that a rewrite has replaced, the node that a control input on it should wait for instead."""

    def node(
        self,
        op: str,
        inputs: Sequence[Value],
        attrs: Mapping[str, Any],
        after: Iterable[Node] = (),
        dtypes: Sequence[int] | None = None,
    ) -> Node:
        """`dtypes` are those of the outputs, for an op that TensorFlow does not define."""
        attrs = {**_defaults(op), **attrs}
        upstream = functools.reduce(int.__or__, (value.node.upstream for value in inputs), 0)
        waits = tuple(node for node in dict.fromkeys(after) if node.sources and not upstream >> node.number & 1)
        key = len(self._nodes) if has_effects(op) else (op, tuple(inputs), frozenset(attrs.items()), frozenset(waits))
        if key not in self._nodes:
            number = len(self._nodes)
            # A Merge runs although the inputs from one branch were never computed.
            upstream = 0 if op == "Merge" else functools.reduce(int.__or__, (one.upstream for one in waits), upstream)
            node = self._nodes[key] = Node(op, tuple(inputs), attrs, waits, number, upstream | 1 << number)
            types = dtypes or [dtype for _, dtype in output_types(op, attrs)]
            node.outputs = tuple(Value(node, index, dtype) for index, dtype in enumerate(types))
            for value, facts in zip(node.outputs, self._infer(node), strict=False):
                value.facts = facts
        return self._nodes[key]

    def copy(self, node: Node, inputs: Sequence[Value], after: Iterable[Node]) -> Node:
        """The same op on other inputs of the same types."""
        after = tuple(after)
        if tuple(inputs) == node.inputs and after == node.after:
            return node
        return self.node(node.op, inputs, node.attrs, after, [value.dtype for value in node.outputs])

    def add(self, op: str, *arguments: Any, **attrs: Any) -> Value:
        """Return the first output. An argument is a Value, a list of them, or a constant, which is int32 if plain."""
        inputs: list[Value] = []
        for definition, argument in zip(op_def_registry.get(op).input_arg, arguments, strict=True):
            values = [self._value(one) for one in (argument if definition.number_attr else [argument])]
            attrs |= {definition.number_attr: len(values), definition.type_attr: values[0].dtype}
            inputs += values
        return self.node(op, inputs, {key: value for key, value in attrs.items() if key}).outputs[0]

    def constant(self, array: NDArray[Any]) -> Value:
        tensor = tf.make_tensor_proto(array)
        value = Serialized(attr_value_pb2.AttrValue(tensor=tensor).SerializeToString())
        return self.node("Const", (), {"dtype": tensor.dtype, "value": value}).outputs[0]

    def leaf(self, op: str, tensor: str, dtype: int, facts: Facts) -> Value:
        """An INPUT or an ORIGINAL. `tensor` is its name in the original graph."""
        value = self.node(op, (), {"tensor": tensor, "shape": facts.shape}, dtypes=[dtype]).outputs[0]
        value.facts = facts
        return value

    def _value(self, argument: Any) -> Value:
        if isinstance(argument, Value):
            return argument
        return self.constant(np.asarray(argument, None if hasattr(argument, "dtype") else np.int32))

    def replace(self, roots: Sequence[Value], change: Callable[[Value, Value], Value]) -> list[Value]:
        """Rebuild what the roots depend on, inputs first. `change` gets each value as it was and as it is rebuilt."""
        new: dict[Value, Value] = {}
        copies: dict[Node, Node] = {}
        for node in in_order(roots):
            after = [self._latest(copies[one]) for one in node.after]
            copy = copies[node] = self.copy(node, [new[value] for value in node.inputs], after)
            new |= {old: change(old, value) for old, value in zip(node.outputs, copy.outputs, strict=True)}
        return [new[root] for root in roots]

    def _latest(self, node: Node) -> Node:
        passed = set()
        while node in self.successors and node not in passed:
            passed.add(node)
            node = self.successors[node]
        return node


def in_order(roots: Iterable[Value]) -> list[Node]:
    """The nodes that the roots depend on, each after its inputs."""
    found = {root.node for root in roots}
    pending = list(found)
    while pending:
        fresh = set(pending.pop().sources) - found
        found |= fresh
        pending += fresh
    return sorted(found, key=lambda node: node.number)


@functools.cache
def has_effects(op: str) -> bool:
    """Whether two runs of the op on the same inputs may differ."""
    definition = op_def_registry.get(op)
    return definition is not None and definition.is_stateful and op not in _READS


def output_types(op: str, attrs: Mapping[str, Any]) -> Iterator[tuple[str, int]]:
    """For each output, the name of the op's argument that it belongs to, and its type."""
    for argument in op_def_registry.get(op).output_arg:
        if argument.type_list_attr:
            types = list(attrs[argument.type_list_attr].parse().list.type)
        else:
            types = [argument.type or attrs[argument.type_attr]] * attrs.get(argument.number_attr, 1)
        yield from ((argument.name, dtype) for dtype in types)


def read_attr(key: str, attr: Any) -> Any:
    """A key that starts with `_` is in no op's definition, so only the AttrValue itself says what type it has."""
    kind = attr.WhichOneof("value")
    is_scalar = kind in _SCALAR_FIELDS.values() and not key.startswith("_")
    return getattr(attr, kind) if is_scalar else Serialized(attr.SerializeToString(deterministic=True))


@functools.cache
def _defaults(op: str) -> Mapping[str, Any]:
    attrs = definition.attr if op != INPUT and (definition := op_def_registry.get(op)) else ()
    return {attr.name: read_attr(attr.name, attr.default_value) for attr in attrs if attr.HasField("default_value")}


@functools.cache
def _implied_attrs(op: str) -> set[str]:
    arguments = definition.input_arg if (definition := op_def_registry.get(op)) else ()
    return {name for one in arguments for name in (one.type_attr, one.number_attr, one.type_list_attr)}


def write(roots: Sequence[Value], graph: Any) -> dict[Value, str]:
    """Add what the roots depend on to TensorFlow's graph, which holds the original. Return each value's name there."""
    nodes = in_order(roots)
    originals = {f"{_name(node)}:0": node.attrs["tensor"] for node in nodes if node.op == ORIGINAL}
    written = [node for node in nodes if node.op != ORIGINAL]
    graph_def = graph_pb2.GraphDef(node=map(_node_def, written), versions=graph.graph_def_versions)
    input_map = {name: graph.get_tensor_by_name(tensor) for name, tensor in originals.items()}
    with graph.as_default():
        added = tf.import_graph_def(graph_def, input_map, list(map(_name, written)), "tritongate")
    return {
        value: f"{op.name}:{value.index}" for node, op in zip(written, added, strict=True) for value in node.outputs
    }


def _node_def(node: Node) -> Any:
    inputs = [*(f"{_name(value.node)}:{value.index}" for value in node.inputs), *(f"^{_name(n)}" for n in node.after)]
    written = node_def_pb2.NodeDef(name=_name(node), op=node.op, input=inputs)
    if node.op == INPUT:
        (value,) = node.outputs
        sizes = value.shape and [size if isinstance(size, int) else None for size in value.shape]
        written.attr["dtype"].type = value.dtype
        written.attr["shape"].shape.CopyFrom(tf.TensorShape(sizes).as_proto())
        return written
    kinds = {attr.name: attr.type for attr in op_def_registry.get(node.op).attr}
    for key, setting in node.attrs.items():
        if isinstance(setting, Serialized):
            written.attr[key].MergeFromString(setting.message)
        else:
            setattr(written.attr[key], _SCALAR_FIELDS[kinds[key]], setting)
    return written


def _name(node: Node) -> str:
    return f"{node.op.strip('<>')}_{node.number}"
