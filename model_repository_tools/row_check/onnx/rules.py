"""Which rule each ONNX op follows. An op that is not here is a doubt."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import onnx
from onnx import TensorProto, helper, numpy_helper

from model_repository_tools.row_check import compute, index, move, sizes
from model_repository_tools.row_check.compute import folded, follow, right_aligned
from model_repository_tools.row_check.facts import FIXED, Fact, Numbers, Rows, Rule, Step, is_fixed, numbers, require
from model_repository_tools.row_check.sizes import ROW_COUNT, UNKNOWN, Count, Number

_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft")
_KEEP_VALUES = ("Identity", "Reshape", "Unsqueeze")


@dataclass(frozen=True)
class Node:
    proto: onnx.NodeProto
    opset: int

    def get(self, name: str, default: Any = None) -> Any:
        return next((helper.get_attribute_value(a) for a in self.proto.attribute if a.name == name), default)


def rule(node: onnx.NodeProto) -> Rule | None:
    return _RULES.get(node.op_type) if node.domain in _DOMAINS else None


def _axes(step: Step, place: int = 1) -> list[int]:
    """Later opsets turned many attributes into inputs."""
    return list(step.node.get("axes") or step.integers(place))


def _elementwise(arithmetic: Callable[..., Number] = sizes.blur) -> Callable[[Step], Fact]:
    def apply(step: Step) -> Fact:
        require(step.node.get("axis") is None)  # Before opset 7, it chose where the second input was broadcast.
        return compute.elementwise(step, arithmetic)

    return apply


def _add(step: Step) -> Fact:
    """PyTorch exports `x[rows, columns]` as a Gather at `columns + rows * width` in a flat x.

    Hugging Face's transformers read their attention mask in this way.
    """
    result, columns, product = _elementwise(sizes.add)(step), step.source(0, _KEEP_VALUES), step.source(1)
    while columns.op.type == "Add" and columns.fact(1) == numbers(0):
        columns = columns.source(0, _KEEP_VALUES)
    if not (isinstance(result, Rows) and columns.op.type == "Range" and product.op.type == "Mul"):
        return result
    rows, width = product.fact(0), product.fact(1)
    if not (isinstance(rows, Rows) and rows.content == ROW_COUNT and isinstance(width, Numbers)):
        return result
    flat = sizes.multiply(ROW_COUNT, width.flat[0]) if len(width.flat) == 1 and width.fixed else None
    counts_up = columns.vector(0) == [0] and sizes.is_fixed(columns.vector(1)[0]) and columns.vector(2) == [1]
    if isinstance(flat, Count) and counts_up and columns.output_shape()[0] <= flat.factor:
        return replace(result, content=flat)
    return result


def _cast(step: Step) -> Fact:
    to = step.node.get("to")
    integer, floating = to in (TensorProto.INT32, TensorProto.INT64), to in (TensorProto.FLOAT, TensorProto.DOUBLE)
    return compute.cast(step, wide_integer=integer, wide_float=floating)


def _cast_like(step: Step) -> Fact:
    return FIXED if is_fixed(step.fact(0)) else step.own_rows(0)


def _softmax(step: Step) -> Fact:
    if step.node.opset < 13:
        return compute.along(step, range(step.rank(0))[step.node.get("axis", 1) :])
    return compute.along(step, [step.node.get("axis", -1)])


def _reduce(step: Step) -> Fact:
    axes = _axes(step) or (() if step.node.get("noop_with_empty_axes") else range(step.rank(0)))
    return compute.reduce(step, axes, keep=step.node.get("keepdims", 1), kind=step.op.type.removeprefix("Reduce"))


def _layer_norm(step: Step) -> list[Fact]:
    return step.for_all_outputs(compute.along(step, range(step.rank(0))[step.node.get("axis", -1) :]))


def _skip_layer_norm(step: Step) -> list[Fact]:
    maps = {place: right_aligned(step.rank(place), step.rank(0))[:-1] for place in (0, 1)}
    return step.for_all_outputs(follow(step, maps))


def _batch_norm(step: Step) -> Fact:
    require(not step.node.get("training_mode") and len(step.node.proto.output) == 1)
    return compute.along(step)


def _gemm(step: Step) -> Fact:
    maps = compute.matmul_maps(step, (0, 1), (step.node.get("transA"), step.node.get("transB")))
    return follow(step, maps | ({2: right_aligned(step.rank(2), 2)} if step.has(2) else {}))


def _fused_matmul(step: Step) -> Fact:
    require(not step.node.get("transBatchA") and not step.node.get("transBatchB"))
    return compute.matmul(step, transposed=(step.node.get("transA"), step.node.get("transB")))


def _attention(step: Step) -> Fact:
    if step.node.proto.domain == "com.microsoft":
        return compute.batch_first(step, (0, 3, 5))
    mask = {3: right_aligned(step.rank(3), 4)} if step.has(3) else {}
    require(step.rows(0).axis == 0)
    return follow(step, {**dict.fromkeys((0, 1, 2, 4, 5), (0,)), **mask})


def _recurrent(step: Step) -> list[Fact]:
    if step.node.get("layout"):
        return step.for_all_outputs(compute.batch_first(step, (0, 4, 5, 6)))
    sequence, state = (follow(step, {4: (axis,), **dict.fromkeys((0, 5, 6), (None, axis))}) for axis in (2, 1))
    return [sequence, state, state]


def _resize(step: Step) -> Fact:
    rows = step.own_rows(0)
    mode = step.node.get("coordinate_transformation_mode")
    require(mode != b"tf_crop_and_resize" and step.node.get("keep_aspect_ratio_policy", b"stretch") == b"stretch")
    require(mode != b"tf_half_pixel_for_nn" or step.node.get("nearest_mode") == b"floor")
    axes = compute.normalized(step.node.get("axes") or range(step.rank(0)), step.rank(0))
    target = step.vector(3)
    given = target or step.node.get("scales") or step.vector(2 if step.arity > 2 else 1)
    for axis, number in zip(axes, given, strict=True):
        require(number == (rows.size if target else 1) if axis == rows.axis else sizes.is_fixed(number))
    return rows


def _constant_of_shape(step: Step) -> Fact:
    value = 0 if step.node.get("value") is None else numpy_helper.to_array(step.node.get("value")).item()
    return move.fill(step.vector(0), value if isinstance(value, int) else UNKNOWN)


def _reshape(step: Step) -> Fact:
    target, own = step.vector(1), move.shape_of(step)
    copies = not step.node.get("allowzero")
    return move.reshape(step, [own[axis] if size == 0 and copies else size for axis, size in enumerate(target)])


def _flatten(step: Step) -> Fact:
    (axis,) = compute.normalized([step.node.get("axis", 1)], step.rank(0))
    return move.refold(step, 0, int(step.rows(0).axis >= axis))


def _slice(step: Step) -> Fact:
    starts, ends = step.node.get("starts") or step.vector(1), step.node.get("ends") or step.vector(2)
    axes, steps = _axes(step, 3) or range(len(starts)), step.vector(4) or [1] * len(starts)
    items: list[move.Subscript] = [slice(None)] * step.rank(0)
    for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
        items[axis] = slice(*bounds)
    return move.subscript(step, items)


def _pad(step: Step) -> Fact:
    pads, axes = step.node.get("pads") or step.vector(1), step.integers(3) or range(step.rank(0))
    widths: list[tuple[Number, Number]] = [(0, 0)] * step.rank(0)
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        widths[axis] = (before, after)
    return move.pad(step, widths)


def _array_feature_extractor(step: Step) -> Fact:
    """It picks along the last axis. From a vector, such as a classifier's labels, it makes a matrix of one row."""
    if is_fixed(step.fact(0)) and step.rank(0) == 1:
        step.own_rows(1)
        return move.refold(step, 1, 1)
    return compute.along(step, [-1])


def _reverse_sequence(step: Step) -> Fact:
    time, batch = step.node.get("time_axis", 0), step.node.get("batch_axis", 1)
    return follow(step, {0: compute.except_axes(step.rank(0), [time]), 1: [batch]})


def _dropout(step: Step) -> Fact:
    require(not any(step.integers(2)))
    return compute.along(step)


_GROUPS: dict[str, Rule] = {
    """Acos Acosh And Asin Asinh Atan Atanh BiasGelu Binarizer BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor
    CategoryMapper Celu Clip Cos Cosh Elu Erf Exp FastGelu Gelu GreaterOrEqual HardSigmoid HardSwish IsInf IsNaN
    LabelEncoder LeakyRelu LessOrEqual Log Mean Mish Not Or PRelu Pow QuickGelu Reciprocal RegexFullMatch Relu Selu
    Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt StringConcat Swish Tan Tanh ThresholdedRelu
    Xor""": _elementwise(),
    "Add": _add,
    "Sum": _elementwise(folded(sizes.add)),
    "Sub": _elementwise(sizes.subtract),
    "Neg": _elementwise(partial(sizes.subtract, 0)),
    "Mul": _elementwise(sizes.multiply),
    "Div": _elementwise(sizes.divide),
    "Mod": _elementwise(sizes.remainder),
    "Max": _elementwise(folded(sizes.maximum)),
    "Min": _elementwise(folded(sizes.minimum)),
    "Abs": _elementwise(sizes.absolute),
    "Ceil Floor Round": _elementwise(sizes.whole),
    "Equal": _elementwise(sizes.equal),
    "Less": _elementwise(sizes.less),
    "Greater": _elementwise(sizes.greater),
    "Where": _elementwise(sizes.choose),
    "Cast": _cast,
    "CastLike": _cast_like,
    "Dropout": _dropout,
    "DequantizeLinear Imputer OneHotEncoder QuantizeLinear Scaler": compute.along,
    "Hardmax LogSoftmax Softmax": _softmax,
    "LpNormalization TopK": lambda step: step.for_all_outputs(compute.along(step, [step.node.get("axis", -1)])),
    "CumSum": lambda step: compute.along(step, step.integers(1)),
    "Trilu": lambda step: compute.along(step, [-2, -1]),
    "ReverseSequence": _reverse_sequence,
    "LayerNormalization RMSNormalization SimplifiedLayerNormalization": _layer_norm,
    "SkipLayerNormalization SkipSimplifiedLayerNormalization": _skip_layer_norm,
    "BatchNormalization": _batch_norm,
    """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare""": _reduce,
    "ArgMax ArgMin": lambda step: compute.reduce(step, [step.node.get("axis", 0)], keep=step.node.get("keepdims", 1)),
    "OneHot": lambda step: compute.one_hot(step, step.node.get("axis", -1)),
    "MatMul MatMulInteger": compute.matmul,
    "QLinearMatMul": lambda step: compute.matmul(step, (0, 3)),
    "MatMulNBits": lambda step: compute.along(step, [-1]),
    "FusedMatMul": _fused_matmul,
    "FusedGemm Gemm": _gemm,
    "Einsum": lambda step: compute.einsum(step, step.node.get("equation").decode()),
    # MaxPool's second output counts places from the start of the batch.
    """AveragePool Conv ConvInteger ConvTranspose DepthToSpace GlobalAveragePool GlobalLpPool GlobalMaxPool
    GroupNormalization InstanceNormalization LRN LpPool MaxPool QLinearConv
    SpaceToDepth""": compute.batch_first,
    """LinearClassifier LinearRegressor Normalizer SVMClassifier SVMRegressor TreeEnsemble TreeEnsembleClassifier
    TreeEnsembleRegressor""": lambda step: step.for_all_outputs(compute.batch_first(step)),
    "FeatureVectorizer": lambda step: compute.batch_first(step, range(step.arity)),
    "FusedConv": lambda step: compute.batch_first(step, (0, 3)),
    "GridSample": lambda step: compute.batch_first(step, (0, 1)),
    "EmbedLayerNormalization": lambda step: step.for_all_outputs(compute.batch_first(step, (0, 1, 7, 8))),
    "MultiHeadAttention": lambda step: compute.batch_first(step, (0, 1, 2, 4, 5)),
    "Attention": _attention,
    "GRU LSTM RNN": _recurrent,
    "Resize Upsample": _resize,
    "Identity": move.carry,
    "Shape": lambda step: numbers(move.shape_of(step)[step.node.get("start") : step.node.get("end")]),
    "Size": move.size,
    "ConstantOfShape": _constant_of_shape,
    "Range": move.arange,
    "Transpose": lambda step: move.transpose(step, step.node.get("perm") or range(step.rank(0))[::-1]),
    "Unsqueeze": lambda step: move.unsqueeze(step, _axes(step)),
    "Squeeze": lambda step: move.squeeze(step, _axes(step)),
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Expand": lambda step: move.expand(step, step.vector(1)),
    "Tile": move.tile,
    "Pad": _pad,
    "Concat": lambda step: move.concat(step, range(step.arity), step.node.get("axis")),
    "Split": lambda step: move.split(step, 0, step.node.get("axis", 0), step.node.get("split") or step.vector(1)),
    "Slice": _slice,
    "Gather": lambda step: index.gather(step, step.node.get("axis", 0)),
    "GatherElements": lambda step: index.gather_elements(step, step.node.get("axis", 0)),
    "GatherND": lambda step: index.gather_nd(step, step.node.get("batch_dims", 0)),
    "ArrayFeatureExtractor": _array_feature_extractor,
    "ScatterElements": lambda step: index.scatter_elements(step, step.node.get("axis", 0)),
    "ScatterND": lambda step: index.scatter_nd(step, step.fact(0), 1, 2),
}
_RULES = {op: group_rule for ops, group_rule in _GROUPS.items() for op in ops.split()}
