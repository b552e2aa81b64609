"""Traces an ONNX graph by asking for the shape of every tensor."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from model_repository_tools.backends.runner import Runner
from model_repository_tools.formats.onnx.idioms import with_flat_indexes
from model_repository_tools.formats.onnx.rules import rule
from model_repository_tools.formats.rows.facts import FIXED, MAX_NUMBERS, Op, constant
from model_repository_tools.formats.trace import Trace, downstream
from tritongate_core.tensor import Arrays

_GIVE_TENSORS = ("DynamicQuantizeLinear", "EyeLike", "NonZero")  # They have no rule, but may work on weights.


class Tracer:
    def __init__(self, model: onnx.ModelProto, inputs: Sequence[str]) -> None:
        """Add an output to `model` for each tensor's shape. `trace` needs a runner of this changed model."""
        graph = model.graph
        opset = next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), 0)
        ops = [_op(node, opset) for node in graph.node]
        ops += [_constant(tensor.name, tensor) for tensor in graph.initializer]
        ops = with_flat_indexes(ops)
        self._weight_shapes = {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
        self._graph = Trace(ops, {name: name for name in inputs}, tuple(output.name for output in graph.output), {})
        # An unknown op's output may not be a tensor, so its shape cannot be asked for.
        unknown = [name for op in ops if op.rule is None and op.type not in _GIVE_TENSORS for name in op.outputs]
        opaque = downstream(ops, unknown, lambda op: op.type == "Identity")
        tensors = [*inputs, *(name for node in graph.node for name in node.output if name and name not in opaque)]
        self._shape_outputs = {f"tritongate/shape/{name}": name for name in tensors}
        if not opset:
            model.opset_import.add(domain="", version=13)
        for output, name in self._shape_outputs.items():
            graph.node.append(helper.make_node("Shape", [name], [output]))
            graph.output.append(helper.make_tensor_value_info(output, onnx.TensorProto.INT64, None))

    def recurrent_inputs(self) -> tuple[str, ...]:
        """The inputs whose values become the sequence of an LSTM or GRU."""
        graph = self._graph
        sequences = {op.inputs[0] for op in graph.ops if op.type.endswith(("LSTM", "GRU"))}
        by_value = partial(downstream, graph.ops, through=lambda op: op.type not in ("Shape", "Size"))
        return tuple(name for name in graph.inputs if sequences and sequences & by_value([name]))

    def trace(self, runner: Runner, inputs: Arrays) -> Trace:
        results = runner.run(inputs, list(self._shape_outputs))
        shapes = {self._shape_outputs[output]: tuple(shape.tolist()) for output, shape in results.items()}
        return Trace(self._graph.ops, self._graph.inputs, self._graph.results, self._weight_shapes | shapes)


def _op(node: onnx.NodeProto, opset: int) -> Op:
    if node.op_type == "Constant":
        return _constant(node.output[0], helper.get_attribute_value(node.attribute[0]))
    return Op(node.op_type, _sources(node), tuple(node.output), rule(node, opset))


def _constant(name: str, value: Any) -> Op:
    if isinstance(value, onnx.TensorProto):
        small = not value.external_data and math.prod(value.dims) <= MAX_NUMBERS
        value = numpy_helper.to_array(value) if small else None
    fact = constant(np.asarray(value)) if isinstance(value, np.ndarray | list | int | float) else FIXED
    return Op("Constant", (), (name,), lambda step: fact)


def _sources(node: onnx.NodeProto) -> tuple[str, ...]:
    """A node's inputs, and whatever its subgraphs read from outside."""
    names = list(node.input)
    for attribute in node.attribute:
        for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            names += [name for inner in graph.node for name in _sources(inner)]
            names += [output.name for output in graph.output]
    return tuple(names)
