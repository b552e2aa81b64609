"""Traces an ONNX graph by asking for the shape of every tensor."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from model_repository_tools.backends.runner import Runner
from model_repository_tools.row_check.facts import FIXED, MAX_NUMBERS, Op, constant
from model_repository_tools.row_check.onnx.rules import Node, rule
from model_repository_tools.row_check.trace import Trace, downstream
from tritongate_core.tensor import Arrays

_SHAPES, _END = "tritongate/shapes", -1
_GROUP_SIZE = 128
_GIVE_TENSORS = ("DynamicQuantizeLinear", "EyeLike", "NonZero")  # They have no rule, but may work on weights.


class Tracer:
    def __init__(self, model: onnx.ModelProto, inputs: Sequence[str]) -> None:
        """Add an output to `model` with each tensor's shape. `trace` needs a runner of this changed model."""
        graph = model.graph
        opset = next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), 0)
        ops = [_op(node, opset) for node in graph.node]
        ops += [_constant(tensor.name, tensor) for tensor in graph.initializer]
        self._weight_shapes = {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
        self._graph = Trace(ops, {name: name for name in inputs}, tuple(output.name for output in graph.output), {})
        # An unknown op's output may not be a tensor. Its shape can be asked for only if a known op reads it.
        read = {name for op in ops if op.rule and op.type != "Identity" for name in op.inputs}
        unknown = [name for op in ops if op.rule is None and op.type not in _GIVE_TENSORS for name in op.outputs]
        opaque = downstream(ops, unknown, lambda op: op.type == "Identity") - read
        computed = (name for node in graph.node for name in node.output if name and name not in opaque)
        self._traced = [*inputs, *computed]
        if not opset:
            model.opset_import.add(domain="", version=13)
        _add_shapes_output(graph, self._traced)

    def trace(self, runner: Runner, inputs: Arrays) -> Trace:
        sizes = iter(runner.run(inputs, [_SHAPES])[_SHAPES].tolist())
        shapes = {name: tuple(iter(sizes.__next__, _END)) for name in self._traced}
        return Trace(self._graph.ops, self._graph.inputs, self._graph.results, self._weight_shapes | shapes)


def _add_shapes_output(graph: onnx.GraphProto, tensors: Sequence[str]) -> None:
    """One vector holds all shapes. It is joined in groups, as ONNX Runtime is slow to plan for many live tensors."""
    end, groups = f"{_SHAPES}/end", []
    graph.node.append(helper.make_node("Constant", [], [end], value=numpy_helper.from_array(np.array([_END], "i8"))))
    for start in range(0, len(tensors), _GROUP_SIZE):
        parts = []
        for name in tensors[start : start + _GROUP_SIZE]:
            graph.node.append(helper.make_node("Shape", [name], [f"{_SHAPES}/of/{name}"]))
            parts += [f"{_SHAPES}/of/{name}", end]
        groups.append(f"{_SHAPES}/from/{start}")
        graph.node.append(helper.make_node("Concat", parts, groups[-1:], axis=0))
    graph.node.append(helper.make_node("Concat", [*groups, end], [_SHAPES], axis=0))
    graph.output.append(helper.make_tensor_value_info(_SHAPES, onnx.TensorProto.INT64, None))


def _op(node: onnx.NodeProto, opset: int) -> Op:
    if node.op_type == "Constant":
        return _constant(node.output[0], helper.get_attribute_value(node.attribute[0]))
    return Op(node.op_type, _sources(node), tuple(node.output), rule(node), Node(node, opset))


def _constant(name: str, value: Any) -> Op:
    if isinstance(value, onnx.TensorProto):
        small = not value.external_data and math.prod(value.dims) <= MAX_NUMBERS
        value = numpy_helper.to_array(value) if small else None
    fact = constant(np.asarray(value)) if isinstance(value, np.ndarray | list | int | float) else FIXED
    return Op("Constant", (), (name,), lambda step: fact)


def _sources(node: onnx.NodeProto) -> tuple[str, ...]:
    """A node's inputs, and whatever its subgraphs read from outside."""
    names = list(node.input)
    for graph in (graph for attribute in node.attribute for graph in (attribute.g, *attribute.graphs)):
        names += [name for inner in graph.node for name in _sources(inner)]
        names += [output.name for output in graph.output]
    return tuple(names)
