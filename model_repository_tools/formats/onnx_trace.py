"""Traces an ONNX graph by asking for the shape of every tensor, and says how each of its ops treats rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from model_repository_tools.backends.runner import Arrays, Runner
from model_repository_tools.batching.coupling import ALL_AXES, AXES_AFTER_FIRST, Axes, Kind, Op, Trace

# These cannot mix rows without it showing in a shape or at once in the probe.
_PLAIN = set(
    """
    Abs Acos Acosh Add And ArgMax ArgMin ArrayFeatureExtractor Asin Asinh Atan Atanh BiasGelu Binarizer BitShift
    BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast CastLike CategoryMapper Ceil Celu Clip Concat Constant
    ConstantOfShape Cos Cosh DepthToSpace DequantizeLinear Div Dropout DynamicQuantizeLinear Einsum Elu Equal Erf Exp
    Expand FastGelu FeatureVectorizer Flatten Floor FusedGemm FusedMatMul Gather GatherElements GatherND Gelu Gemm
    Greater GreaterOrEqual HardSigmoid HardSwish Imputer IsInf IsNaN LabelEncoder LeakyRelu Less LessOrEqual Log
    MatMul MatMulInteger MatMulNBits Max Mean Min Mish Mod Mul Neg Not OneHot OneHotEncoder Or PRelu Pad Pow
    QLinearMatMul QuantizeLinear QuickGelu Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax
    ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape Round Scaler ScatterND Selu Shrink Sigmoid
    Sign Sin Sinh Slice Softplus Softsign SpaceToDepth Split Sqrt Squeeze Sub Sum Swish Tan Tanh ThresholdedRelu Tile
    Transpose Unsqueeze Where Xor
    """.split()
)
# These work on whole rows: axis 0 is their batch.
_PER_ROW = set(
    """
    Attention AveragePool Conv ConvInteger ConvTranspose EmbedLayerNormalization FusedConv GlobalAveragePool
    GlobalLpPool GlobalMaxPool GridSample GroupNormalization InstanceNormalization LRN LinearClassifier
    LinearRegressor LpPool MaxPool MultiHeadAttention Normalizer QLinearConv Resize SVMClassifier SVMRegressor
    SkipLayerNormalization TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor Upsample
    """.split()
)
_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft")


class Tracer:
    def __init__(self, model: onnx.ModelProto, inputs: Sequence[str]) -> None:
        """Adds outputs to `model`, which must then be the one that is run."""
        graph = model.graph
        opset = next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), 0)
        constants = {tensor.name: tensor for tensor in graph.initializer}
        constants |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
        self._ops = [
            Op(
                node.name or node.output[0],
                node.op_type,
                _sources(node),
                tuple(filter(None, node.output)),
                *_rule(node, opset, constants),
            )
            for node in graph.node
        ]
        self._inputs = {name: name for name in inputs}
        self._results = tuple(output.name for output in graph.output)
        # What an op that we do not know puts out may not be a tensor, and so may have no shape.
        opaque: set[str] = set()
        for op in self._ops:
            if op.kind is Kind.UNKNOWN or (op.kind is Kind.CARRIER and opaque.intersection(op.inputs)):
                opaque.update(op.outputs)
        tensors = [*inputs, *(name for op in self._ops for name in op.outputs if name not in opaque)]
        self._probes = {f"tritongate/shape/{name}": name for name in tensors}
        if not opset:
            model.opset_import.add(domain="", version=13)
        for probe, name in self._probes.items():
            graph.node.append(helper.make_node("Shape", [name], [probe]))
            graph.output.append(helper.make_tensor_value_info(probe, onnx.TensorProto.INT64, None))

    def trace(self, runner: Runner, inputs: Arrays) -> Trace:
        shapes = runner.run(inputs, list(self._probes))
        return Trace(self._ops, self._inputs, self._results, {self._probes[k]: tuple(v) for k, v in shapes.items()})


def _sources(node: onnx.NodeProto) -> tuple[str, ...]:
    """A node's inputs, and whatever its subgraphs read from outside."""
    names = list(node.input)
    for attribute in node.attribute:
        for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            names += [name for inner in graph.node for name in _sources(inner)]
            names += [output.name for output in graph.output]
    return tuple(filter(None, names))


def _rule(node: onnx.NodeProto, opset: int, constants: Mapping[str, onnx.TensorProto]) -> tuple[Kind, Axes]:
    op = node.op_type if node.domain in _DOMAINS else ""
    if op in ("Shape", "Size"):
        return Kind.SHAPE_ONLY, ()
    if op == "Identity":
        return Kind.CARRIER, ()
    axes = _axes(op, node, opset, constants)
    return (Kind.UNKNOWN, ()) if axes is None else (Kind.COMPUTES, axes)


def _axes(op: str, node: onnx.NodeProto, opset: int, constants: Mapping[str, onnx.TensorProto]) -> Axes | None:
    """The axes of its first input along which the op mixes values; None if we do not know the op."""

    def attribute(name: str, default: int) -> Any:
        return next((entry.i for entry in node.attribute if entry.name == name), default)

    if op in _PLAIN:
        return ()
    if op in _PER_ROW:
        return AXES_AFTER_FIRST
    if op in ("Softmax", "LogSoftmax", "Hardmax") and opset < 13:
        return slice(attribute("axis", 1), None)
    if op in ("Softmax", "LogSoftmax", "Hardmax", "TopK", "LpNormalization"):
        return (attribute("axis", -1),)
    if op in ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"):
        return slice(attribute("axis", -1), None)
    if op == "BatchNormalization":
        return ALL_AXES if attribute("training_mode", 0) or len(node.output) > 1 else AXES_AFTER_FIRST
    if op in ("LSTM", "GRU", "RNN"):
        return (1, 2) if attribute("layout", 0) else (0, 2)
    if op == "Trilu":
        return (-2, -1)
    if op == "CumSum":
        axis = constants.get(node.input[1])
        known = axis is not None and axis.data_type and not axis.external_data
        return tuple(np.ravel(numpy_helper.to_array(axis)).tolist()) if axis and known else ALL_AXES
    return None
