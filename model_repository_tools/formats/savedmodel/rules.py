"""How each TensorFlow op treats rows."""

import re
from typing import Any

from model_repository_tools.formats.trace import ALL_AXES, AXES_AFTER_FIRST, Axes, Constant, OpKind, Rule

_CARRIERS = re.compile(
    r"(Ref)?(Identity|Enter|Exit|Switch|Merge|NextIteration)|_SwitchN|StopGradient|Snapshot"
    r"|TensorList(FromTensor|SetItem|PushBack)|TensorArray(Scatter|Write)V3"
)
# If one of these mixes rows, that shows in a shape or on any input of the probe.
_PLAIN = set(
    """
    Abs Acos Acosh Add AddN AddV2 All Any ArgMax ArgMin AsString Asin Asinh Atan Atan2 Atanh BatchMatMul BatchMatMulV2
    BatchMatMulV3 BatchToSpaceND BiasAdd Bitcast BitwiseAnd BitwiseOr BitwiseXor BroadcastTo Bucketize Cast Ceil
    CheckNumerics ClipByValue Concat ConcatV2 Cos Cosh DecodeBase64 DecodeCSV DecodeRaw DenseBincount DepthToSpace
    Dequantize Digamma Div DivNoNan Einsum Elu EncodeBase64 EnsureShape Equal Erf Erfc Exp ExpandDims Expm1
    FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel Fill Floor FloorDiv FloorMod
    GatherNd Greater GreaterEqual Invert IsFinite IsInf IsNan LeakyRelu LeftShift Less LessEqual Lgamma Log Log1p
    LogicalAnd LogicalNot LogicalOr LookupTableFind LookupTableFindV2 MatMul Max Maximum Mean Min Minimum MirrorPad
    Mod Mul MulNoNan Neg NotEqual OneHot Pack Pad PadV2 PlaceholderWithDefault Pow Prod RealDiv Reciprocal
    RegexFullMatch RegexReplace Relu Relu6 Reshape ResourceGather ResourceGatherNd RightShift Rint Round Rsqrt
    ScatterNd Select SelectV2 Selu Sigmoid Sign Sin Sinh Softplus Softsign SpaceToBatchND SpaceToDepth
    SparseFillEmptyRows SparseReshape SparseSegmentMean SparseSegmentSqrtN SparseSegmentSum Split SplitV Sqrt Square
    SquaredDifference Squeeze StaticRegexFullMatch StaticRegexReplace StringJoin StringLength StringLower StringStrip
    StringToHashBucket StringToHashBucketFast StringToHashBucketStrong StringToNumber StringUpper Sub Substr Sum Tan
    Tanh TensorArrayGatherV3 TensorArrayReadV3 TensorListGetItem TensorListStack Tile Transpose TruncateDiv
    TruncateMod Unpack Where Xdivy Xlog1py Xlogy
    """.split()
)
_IMAGE_OPS = re.compile(
    r"Conv([23]D)?(BackpropInput(V2)?)?|DepthwiseConv2dNative|(Avg|Max)Pool(3D|V2)?|LRN"
    r"|Resize(Area|Bicubic|Bilinear|NearestNeighbor)"
    r"|Conv2DWithBias|PadWithConv2D"  # On some CPUs oneDNN merges these pairs, whatever the session's config says.
)
_SIZING: dict[str, Axes] = {
    **dict.fromkeys(("Reshape", "Tile", "BroadcastTo", "Pad", "GatherNd", "SplitV", "TensorListStack"), (1,)),
    **dict.fromkeys(("TensorListFromTensor", "TensorArrayGatherV3", "TensorArrayScatterV3"), (1,)),
    **dict.fromkeys(("Fill", "Conv2DBackpropInput", "Conv3DBackpropInputV2", "TensorListReserve"), (0,)),
    **dict.fromkeys(("SparseReshape", "Slice", "StridedSlice"), AXES_AFTER_FIRST),
    **dict.fromkeys(("ScatterNd", "SparseFillEmptyRows"), (0, 2)),
    "TensorListGetItem": (2,),
}


def rule(op: str, node: Any, constant: Constant) -> Rule:
    sizing = _SIZING.get(op, ())
    if op in ("Shape", "Size"):
        return Rule(OpKind.MEASURES, ALL_AXES)
    if op in ("Rank", "ZerosLike", "OnesLike"):
        return Rule(OpKind.MIMICS)
    if _CARRIERS.fullmatch(op) or op.endswith("Recv"):
        return Rule(OpKind.CARRIER, sizing=sizing)
    if op in ("Gather", "GatherV2"):
        axis = constant(2) if op == "GatherV2" else (0,)
        return Rule(OpKind.COMPUTES, ALL_AXES if axis is None else axis, picks=constant(1))
    if op == "StridedSlice":
        return Rule(OpKind.COMPUTES, _reversed_axes(node, constant(3)), sizing, _strided_picks(node, constant))
    if op == "Slice":
        begin, size = constant(1), constant(2)
        picks = slice(begin[0], None if size[0] < 0 else begin[0] + size[0]) if begin and size else None
        return Rule(OpKind.COMPUTES, (), sizing, picks)
    axes = _axes(op, node, constant)
    return Rule(OpKind.UNKNOWN, sizing=sizing) if axes is None else Rule(OpKind.COMPUTES, axes, sizing)


def _axes(op: str, node: Any, constant: Constant) -> Axes | None:
    """The axes of its first input along which the op mixes values; None if we do not know the op."""
    if op in _PLAIN:
        return ()
    if op in ("Softmax", "LogSoftmax", "TopKV2"):
        return (-1,)
    if _IMAGE_OPS.fullmatch(op):
        return AXES_AFTER_FIRST
    if op.startswith("FusedBatchNorm"):
        return _all_but_channels(node) if node.attr["is_training"].b else ()
    if op in ("Cumsum", "Cumprod", "ReverseV2", "Roll"):
        axes = constant(-1)
        return ALL_AXES if axes is None else axes
    if op in ("ParseExample", "ParseExampleV2"):
        # A variable-length feature is padded to the longest in the call.
        padded = any(dim.size < 0 for shape in node.attr["dense_shapes"].list.shape for dim in shape.dim)
        return ALL_AXES if padded else ()
    if op == "ReverseSequence":
        return (node.attr["seq_dim"].i,)
    return (-2, -1) if op == "MatrixBandPart" else None


def _all_but_channels(node: Any) -> Axes:
    """Keras 2's layer normalization is a batch normalization in training, with the rows as its channels."""
    return tuple(axis for axis, letter in enumerate(node.attr["data_format"].s.decode()) if letter != "C")


def _reversed_axes(node: Any, strides: tuple[int, ...] | None) -> Axes:
    if strides is not None and min(strides, default=1) > 0:
        return ()
    if strides is None or node.attr["new_axis_mask"].i:
        return ALL_AXES
    ellipsis = node.attr["ellipsis_mask"].i.bit_length() or len(strides)  # Axes after it count from the end.
    return tuple(place - len(strides) * (place >= ellipsis) for place, stride in enumerate(strides) if stride < 0)


def _strided_picks(node: Any, constant: Constant) -> Axes | None:
    begin, end, strides = constant(1), constant(2), constant(3)
    if (
        not (begin and end and strides)
        or len(begin) != 1
        or node.attr["new_axis_mask"].i | node.attr["ellipsis_mask"].i
    ):
        return None
    if node.attr["shrink_axis_mask"].i:
        return begin
    return slice(
        None if node.attr["begin_mask"].i else begin[0], None if node.attr["end_mask"].i else end[0], strides[0]
    )
