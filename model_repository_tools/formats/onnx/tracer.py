"""Traces an ONNX graph by asking for the shape of every tensor."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from model_repository_tools.backends.runner import Runner
from model_repository_tools.formats.onnx.rules import rule
from model_repository_tools.formats.trace import Op, OpKind, Trace
from tritongate_core.tensor import Arrays


class Tracer:
    def __init__(self, model: onnx.ModelProto, inputs: Sequence[str]) -> None:
        """Add an output to `model` for each tensor's shape. `trace` needs a runner of this changed model."""
        graph = model.graph
        opset = next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), 0)
        constants: dict[str, Any] = {tensor.name: tensor for tensor in graph.initializer}
        for node in graph.node:
            if node.op_type == "Constant":
                constants[node.output[0]] = helper.get_attribute_value(node.attribute[0])
        ops = [_op(node, opset, constants) for node in graph.node]
        self._graph = Trace(ops, {name: name for name in inputs}, tuple(output.name for output in graph.output), {})
        # An unknown op's output may not be a tensor, so its shape cannot be asked for.
        unknown = [name for op in ops if op.rule.kind is OpKind.UNKNOWN for name in op.outputs]
        opaque = self._graph.downstream(unknown, lambda op: op.inputs if op.rule.kind is OpKind.CARRIER else ())
        tensors = [*inputs, *(name for op in ops for name in op.outputs if name not in opaque)]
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

        def reads(op: Op) -> Sequence[str]:
            return () if op.rule.kind is OpKind.MEASURES else op.inputs

        return tuple(name for name in graph.inputs if sequences and sequences & graph.downstream([name], reads))

    def trace(self, runner: Runner, inputs: Arrays) -> Trace:
        results = runner.run(inputs, list(self._shape_outputs))
        shapes = {self._shape_outputs[output]: tuple(shape) for output, shape in results.items()}
        return Trace(self._graph.ops, self._graph.inputs, self._graph.results, shapes)


def _op(node: onnx.NodeProto, opset: int, constants: Mapping[str, Any]) -> Op:
    constant = functools.partial(_constant, node, constants)
    return Op(node.op_type, _sources(node), tuple(filter(None, node.output)), rule(node, opset, constant))


def _constant(node: onnx.NodeProto, constants: Mapping[str, Any], index: int) -> tuple[int, ...] | None:
    if index >= len(node.input) or not node.input[index]:
        return ()
    value = constants.get(node.input[index])
    if isinstance(value, onnx.TensorProto):
        value = None if value.external_data else numpy_helper.to_array(value)
    return None if value is None else tuple(np.ravel(value).tolist())


def _sources(node: onnx.NodeProto) -> tuple[str, ...]:
    """A node's inputs, and whatever its subgraphs read from outside."""
    names = list(node.input)
    for attribute in node.attribute:
        for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            names += [name for inner in graph.node for name in _sources(inner)]
            names += [output.name for output in graph.output]
    return tuple(names)
