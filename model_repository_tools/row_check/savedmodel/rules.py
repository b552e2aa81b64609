"""Which rule each TensorFlow op follows. An op that is not here is a doubt."""

import functools
import math
import re
from collections.abc import Callable
from dataclasses import replace

import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from model_repository_tools.row_check import compute, index, move, sizes
from model_repository_tools.row_check.compute import except_axes, folded, follow
from model_repository_tools.row_check.facts import FIXED, MAX_NUMBERS, Fact, Rule, Step, constant, numbers, require
from model_repository_tools.row_check.savedmodel import flow_rules as flow
from model_repository_tools.row_check.savedmodel import histories
from model_repository_tools.row_check.savedmodel import sparse_rules as sparse
from model_repository_tools.row_check.sizes import UNKNOWN, Count, Number

# TensorFlow calls these stateful, but they only read weights or pass on what the graph's edges show. A signature
# that changes its weights is never batched.
_SHOW_THEIR_INPUTS = re.compile(
    r"_Arg|\w*Recv|VarHandleOp|Variable(V2|Shape)?|ReadVariableOp|ResourceGather(Nd)?|\w*HashTable\w*"
    r"|LookupTable(Find|Size)(V2)?|TensorArray\w*V3|CheckNumerics|Print"
)


def rule(op: str) -> Rule | None:
    return functools.partial(histories.follow_places, ordinary=_RULES[op]) if op in _RULES else None


@functools.cache
def is_stateful(op: str) -> bool:
    """An iterator, for one, gives values that no edge of the graph leads to."""
    definition = op_def_registry.get(op)
    return not _SHOW_THEIR_INPUTS.fullmatch(op) and (op not in _RULES if definition is None else definition.is_stateful)


def _const(step: Step) -> Fact:
    tensor = step.node.attr["value"].tensor
    small = math.prod(dim.size for dim in tensor.tensor_shape.dim) <= MAX_NUMBERS
    return constant(tf.make_ndarray(tensor)) if small else FIXED


def _elementwise(arithmetic: Callable[..., Number] = sizes.blur) -> Rule:
    return lambda step: compute.elementwise(step, arithmetic)


def _cast(step: Step) -> Fact:
    dtype = tf.as_dtype(step.node.attr["DstT"].type)
    return compute.cast(step, wide_integer=dtype in (tf.int32, tf.int64), wide_float=dtype in (tf.float32, tf.float64))


def _select(step: Step) -> Fact:
    """Unlike in SelectV2, a vector as the condition chooses along the first axis."""
    if step.rank(0) == step.rank(1):
        return compute.elementwise(step, sizes.choose)
    return follow(step, {place: range(step.rank(place)) for place in range(3)})


def _reduce(step: Step) -> Fact:
    keep = "keep_dims" in step.node.attr and step.node.attr["keep_dims"].b
    step.require_fixed(but=[0])
    return compute.reduce(step, step.integers(1), keep=keep, kind=step.op.type)


def _matmul(*flags: str) -> Rule:
    return lambda step: compute.matmul(step, transposed=[step.node.attr[flag].b for flag in flags])


def _batch_norm(step: Step) -> Fact:
    """Keras 2's layer normalization is a batch normalization in training, with the rows as its channels."""
    if not step.node.attr["is_training"].b:
        return compute.along(step)
    channels = step.node.attr["data_format"].s.index(b"C")
    return follow(step, {0: [*[None] * channels, channels], 1: [channels], 2: [channels]})


def _pool(step: Step) -> Fact:
    window = step.integers(1) + step.integers(2) or [*step.node.attr["ksize"].list.i, *step.node.attr["strides"].list.i]
    require(window[0] == window[len(window) // 2] == 1)
    return compute.batch_first(step)


def _transposed_convolution(step: Step) -> Fact:
    step.require_fixed(but=[0, 2])
    require((rows := step.own_rows(2)).axis == 0)
    move.require_only_rows_vary(step.vector(0), rows)
    return rows


def _space_and_batch(step: Step) -> Fact:
    """A dilated convolution moves blocks of each image to the first axis, where they come before the rows, and back."""
    step.require_fixed(but=[0])
    rows, blocks = step.own_rows(0), math.prod(step.integers(1))
    times, parts = (blocks, 1) if step.op.type == "SpaceToBatchND" else (1, blocks)
    require(rows.axis == 0 and rows.outer % parts == 0)
    return replace(
        rows, size=Count(rows.size.factor * times // parts, rows.size.unit), outer=rows.outer * times // parts
    )


def _reverse_sequence(step: Step) -> Fact:
    return follow(
        step, {0: except_axes(step.rank(0), [step.node.attr["seq_dim"].i]), 1: [step.node.attr["batch_dim"].i]}
    )


def _pad(step: Step) -> Fact:
    pads = step.vector(1)
    return move.pad(step, list(zip(pads[::2], pads[1::2], strict=True)))


def _slice(step: Step) -> Fact:
    bounds = zip(step.vector(1), step.vector(2), strict=True)
    return move.subscript(step, [slice(at, None if size == -1 else sizes.add(at, size)) for at, size in bounds])


def _strided_slice(step: Step) -> Fact:
    def flagged(mask: str, place: int) -> bool:
        return bool(step.node.attr[f"{mask}_mask"].i >> place & 1)

    items: list[move.Subscript] = []
    ellipsis = None
    for place, (begin, end, stride) in enumerate(zip(*map(step.vector, (1, 2, 3)), strict=True)):
        if flagged("ellipsis", place):
            ellipsis = place
        elif flagged("new_axis", place):
            items.append(None)
        elif flagged("shrink_axis", place):
            items.append(begin)
        else:
            items.append(
                slice(None if flagged("begin", place) else begin, None if flagged("end", place) else end, stride)
            )
    at = len(items) if ellipsis is None else ellipsis
    items[at:at] = [slice(None)] * (step.rank(0) - sum(item is not None for item in items))
    return move.subscript(step, items)


def _unpack(step: Step) -> list[Fact]:
    places = range(step.node.attr["num"].i)
    return [move.subscript(step, move.on_axis(step.rank(0), step.node.attr["axis"].i, place)) for place in places]


def _split(step: Step) -> list[Fact]:
    require(len(step.op.outputs) == step.node.attr["num_split"].i)
    if step.op.type == "Split":
        return move.split(step, 1, step.integers(0)[0])
    return move.split(step, 0, step.integers(2)[0], step.vector(1))


def _gather(step: Step) -> Fact:
    batch_axes = step.node.attr["batch_dims"].i if "batch_dims" in step.node.attr else 0
    return index.gather(step, step.integers(2)[0] if step.has(2) else batch_axes, batch_axes)


def _bincount(step: Step) -> Fact:
    return compute.batch_first(step, (0,) if 0 in step.shape(2) else (0, 2))


def _broadcast_shapes(step: Step) -> Fact:
    left, right = step.vector(0), step.vector(1)
    padded: list[list[Number]] = [[1] * (len(right) - len(left)), [1] * (len(left) - len(right))]
    return numbers(list(map(sizes.broadcast, padded[0] + left, padded[1] + right)))


_GROUPS: dict[str, Rule] = {
    """Acos Acosh AsString Asin Asinh Atan Atan2 Atanh BitwiseAnd BitwiseOr BitwiseXor Bucketize CheckNumerics
    ClipByValue Cos Cosh DecodeBase64 Digamma DivNoNan Elu EncodeBase64 Erf Erfc Exp Expm1 FakeQuantWithMinMaxArgs
    GreaterEqual Inv Invert IsFinite IsInf IsNan LeakyRelu LeftShift LessEqual Lgamma Log Log1p LogicalAnd LogicalNot
    LogicalOr MulNoNan NotEqual Pow Reciprocal RegexFullMatch RegexReplace Relu Relu6 RightShift Rsqrt Selu Sigmoid Sign
    Sin Sinh Softplus Softsign Sqrt Square SquaredDifference StaticRegexFullMatch StaticRegexReplace StringJoin
    StringLength StringLower StringStrip StringToHashBucket StringToHashBucketFast StringToHashBucketStrong
    StringToNumber StringUpper Substr Tan Tanh Xdivy Xlog1py Xlogy""": _elementwise(),
    "Add AddN AddV2": _elementwise(folded(sizes.add)),
    "Sub": _elementwise(sizes.subtract),
    "Neg": _elementwise(functools.partial(sizes.subtract, 0)),
    "Mul": sparse.multiply,
    "Div RealDiv TruncateDiv": _elementwise(sizes.divide),
    "FloorDiv": _elementwise(sizes.floor_divide),
    "Mod TruncateMod": _elementwise(sizes.remainder),
    "FloorMod": _elementwise(sizes.floor_remainder),
    "Maximum": _elementwise(sizes.maximum),
    "Minimum": _elementwise(sizes.minimum),
    "Abs": _elementwise(sizes.absolute),
    "Ceil Floor Rint Round": _elementwise(sizes.whole),
    "Equal": _elementwise(sizes.equal),
    "Less": _elementwise(sizes.less),
    "Greater": _elementwise(sizes.greater),
    "SelectV2": _elementwise(sizes.choose),
    "Select": _select,
    "Cast": _cast,
    """BiasAdd DecodeRaw DecodePaddedRaw Dequantize FakeQuantWithMinMaxVars
    FakeQuantWithMinMaxVarsPerChannel""": compute.along,
    "DecodeCSV": lambda step: step.for_all_outputs(compute.along(step)),
    "Bitcast": lambda step: follow(step, {0: range(len(step.output_shape()))}),
    "LookupTableFind LookupTableFindV2": lambda step: follow(step, {1: range(len(step.output_shape()))}),
    "LowerBound UpperBound": lambda step: follow(step, {0: [0, None], 1: [0, 1]}),
    "LogSoftmax Softmax TopKV2": lambda step: step.for_all_outputs(compute.along(step, [-1])),
    "Cumprod Cumsum ReverseV2 Roll": lambda step: compute.along(step, step.integers(step.arity - 1)),
    "MatrixBandPart": lambda step: compute.along(step, [-2, -1]),
    "ReverseSequence": _reverse_sequence,
    "All Any ArgMax ArgMin EuclideanNorm Mean Min Prod ReduceJoin Sum": _reduce,
    "Max": lambda step: histories.longest(step) or _reduce(step),
    "OneHot": lambda step: compute.one_hot(step, step.node.attr["axis"].i),
    "DenseBincount": _bincount,
    "MatMul": _matmul("transpose_a", "transpose_b"),
    "BatchMatMul BatchMatMulV2 BatchMatMulV3": _matmul("adj_x", "adj_y"),
    "Einsum": lambda step: compute.einsum(step, step.node.attr["equation"].s.decode()),
    # On some CPUs oneDNN makes Conv2DWithBias and PadWithConv2D of two ops, whatever the session's config says.
    """Conv Conv2D Conv2DWithBias Conv3D DepthToSpace DepthwiseConv2dNative LRN PadWithConv2D ResizeArea ResizeBicubic
    ResizeBilinear ResizeNearestNeighbor SpaceToDepth""": compute.batch_first,
    "AvgPool AvgPool3D MaxPool MaxPool3D MaxPoolV2": _pool,
    "Conv2DBackpropInput Conv3DBackpropInputV2": _transposed_convolution,
    "BatchToSpaceND SpaceToBatchND": _space_and_batch,
    "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3": _batch_norm,
    "Const": _const,
    """EnsureShape Enter Identity NextIteration PlaceholderWithDefault PreventGradient Print Snapshot StopGradient
    _HostRecv _Recv""": move.carry,
    "Shape": lambda step: numbers(move.shape_of(step)),
    "Size": move.size,
    "Rank": move.rank,
    "BroadcastArgs": _broadcast_shapes,
    "ZerosLike": lambda step: move.like(step, 0),
    "OnesLike": lambda step: move.like(step, 1),
    "Fill": lambda step: move.fill(step.vector(0), step.vector(1)[0]),
    "Range": move.arange,
    "Transpose": sparse.transpose,
    "ExpandDims": lambda step: move.unsqueeze(step, step.integers(1)),
    "Squeeze": lambda step: move.squeeze(step, step.node.attr["squeeze_dims"].list.i),
    "Reshape": lambda step: move.reshape(step, step.vector(1)),
    "BroadcastTo": lambda step: move.expand(step, step.vector(1)),
    "Tile": move.tile,
    "MirrorPad Pad PadV2": _pad,
    "Concat": lambda step: move.concat(step, range(1, step.arity), step.integers(0)[0]),
    "ConcatV2": lambda step: move.concat(step, range(step.arity - 1), step.integers(step.arity - 1)[0]),
    "Pack": lambda step: move.stack(step, range(step.arity), step.node.attr["axis"].i),
    "Unpack": _unpack,
    "Split SplitV": _split,
    "Slice": _slice,
    "StridedSlice": _strided_slice,
    "Gather GatherV2 ResourceGather": _gather,
    "GatherNd ResourceGatherNd": index.gather_nd,
    "ScatterNd": lambda step: index.scatter_nd(step, move.fill(step.vector(2), UNKNOWN), 0, 1),
    "TensorScatterAdd TensorScatterUpdate": lambda step: index.scatter_nd(step, step.fact(0), 1, 2),
    "Where": sparse.where,
    "StringSplit": sparse.string_split,
    "StringSplitV2": histories.split,
    "ParseExample ParseExampleV2": sparse.parse_example,
    "SparseReshape": histories.reshape_items,
    "SparseFillEmptyRows": sparse.fill_empty_rows,
    "SparseCross SparseCrossHashed SparseCrossV2": sparse.cross,
    "Unique": sparse.unique,
    """SegmentMax SegmentMean SegmentMin SegmentProd SegmentSum UnsortedSegmentMax UnsortedSegmentMin
    UnsortedSegmentProd UnsortedSegmentSum""": sparse.segment_reduce,
    """SparseSegmentMean SparseSegmentMeanWithNumSegments SparseSegmentSqrtN SparseSegmentSqrtNWithNumSegments
    SparseSegmentSum SparseSegmentSumWithNumSegments""": sparse.sparse_segment_reduce,
    "SparseToDense": sparse.to_dense,
    "SparseTensorDenseMatMul": sparse.dense_matmul,
    "RaggedTensorToTensor": sparse.ragged_to_dense,
    "DynamicPartition": sparse.partition,
    "DynamicStitch ParallelDynamicStitch": sparse.stitch,
    "Merge": flow.merge,
    "TensorListReserve": lambda step: flow.new_list(step, 1),
    "TensorArrayV3": lambda step: flow.new_list(step, 0),
    "TensorListLength": lambda step: flow.list_length(step, 0),
    "TensorArraySizeV3": lambda step: flow.list_length(step, 1),
    "TensorListFromTensor": lambda step: flow.unstack(step, 0),
    "TensorArrayScatterV3": lambda step: flow.unstack(step, 2, places=1),
    "TensorListStack": lambda step: flow.stack(step, 0),
    "TensorArrayGatherV3": lambda step: flow.stack(step, 2, places=1),
    "TensorListGetItem": lambda step: flow.read(step, 0, 1),
    "TensorArrayReadV3": lambda step: flow.read(step, 2, 1),
    "TensorListSetItem": lambda step: flow.write(step, 0, 1, 2),
    "TensorArrayWriteV3": lambda step: flow.write(step, 3, 1, 2),
}
_RULES = {op: group_rule for ops, group_rule in _GROUPS.items() for op in ops.split()}
