"""How each ONNX op treats rows."""

from typing import Any

import onnx

from model_repository_tools.formats.trace import ALL_AXES, AXES_AFTER_FIRST, Axes, Constant, OpKind, Rule

# If one of these mixes rows, that shows in a shape or on any input of the probe.
_PLAIN = set(
    """
    Abs Acos Acosh Add And ArgMax ArgMin ArrayFeatureExtractor Asin Asinh Atan Atanh BiasGelu Binarizer BitShift
    BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast CastLike CategoryMapper Ceil Celu Clip Concat Constant
    ConstantOfShape Cos Cosh DepthToSpace DequantizeLinear Div Dropout DynamicQuantizeLinear Einsum Elu Equal Erf Exp
    Expand FastGelu FeatureVectorizer Flatten Floor FusedGemm FusedMatMul GatherND Gelu Gemm
    Greater GreaterOrEqual HardSigmoid HardSwish Imputer IsInf IsNaN LabelEncoder LeakyRelu Less LessOrEqual Log
    MatMul MatMulInteger MatMulNBits Max Mean Min Mish Mod Mul Neg Not OneHot OneHotEncoder Or PRelu Pad Pow
    QLinearMatMul QuantizeLinear QuickGelu Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax
    ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape Round Scaler ScatterND Selu Shrink Sigmoid
    Sign Sin Sinh Softplus Softsign SpaceToDepth Split Sqrt Squeeze Sub Sum Swish Tan Tanh ThresholdedRelu Tile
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
_SIZING: dict[str, Axes] = {
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Pad", "Split", "GatherND", "ScatterND"), (1,)),
    **dict.fromkeys(("Slice", "Resize"), AXES_AFTER_FIRST),
    "ConstantOfShape": (0,),
}


def rule(node: onnx.NodeProto, opset: int, constant: Constant) -> Rule:
    op = node.op_type if node.domain in _DOMAINS else ""
    if op in ("Shape", "Size"):
        return Rule(OpKind.MEASURES, slice(_attribute(node, "start", None), _attribute(node, "end", None)))
    if op == "Identity":
        return Rule(OpKind.CARRIER)
    if op in ("Gather", "GatherElements"):
        return Rule(OpKind.COMPUTES, (_attribute(node, "axis", 0),), picks=constant(1))
    if op == "Slice":
        starts, ends, axes, steps = map(constant, range(1, 5))
        if steps is None or min(steps, default=1) < 0:  # It may reverse.
            return Rule(OpKind.COMPUTES, axes or ALL_AXES, _SIZING[op])
        return Rule(OpKind.COMPUTES, (), _SIZING[op], slice(starts[0], ends[0]) if starts and ends else None)
    mixed = _axes(op, node, opset, constant)
    return Rule(OpKind.UNKNOWN) if mixed is None else Rule(OpKind.COMPUTES, mixed, _SIZING.get(op, ()))


def _attribute(node: onnx.NodeProto, name: str, default: int | None) -> Any:
    return next((entry.i for entry in node.attribute if entry.name == name), default)


def _axes(op: str, node: onnx.NodeProto, opset: int, constant: Constant) -> Axes | None:
    """The axes of its first input along which the op mixes values; None if we do not know the op."""
    if op in _PLAIN:
        return ()
    if op in _PER_ROW:
        return AXES_AFTER_FIRST
    if op in ("Softmax", "LogSoftmax", "Hardmax") and opset < 13:
        return slice(_attribute(node, "axis", 1), None)
    if op in ("Softmax", "LogSoftmax", "Hardmax", "TopK", "LpNormalization"):
        return (_attribute(node, "axis", -1),)
    if op in ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"):
        return slice(_attribute(node, "axis", -1), None)
    if op == "BatchNormalization":
        return ALL_AXES if _attribute(node, "training_mode", 0) or len(node.output) > 1 else AXES_AFTER_FIRST
    if op in ("LSTM", "GRU", "RNN"):
        return (1, 2) if _attribute(node, "layout", 0) else (0, 2)
    if op == "Trilu":
        return (-2, -1)
    return constant(1) or ALL_AXES if op == "CumSum" else None
