"""Which rule each ONNX op follows. An op that is not here is a doubt."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import onnx
from onnx import TensorProto, helper, numpy_helper

from model_repository_tools.row_check import compute, index, move, sizes
from model_repository_tools.row_check.compute import folded, follow, right_aligned
from model_repository_tools.row_check.facts import (
    ACROSS_ROWS,
    FIXED,
    Fact,
    Rule,
    Step,
    is_fixed,
    numbers,
    require,
)
from model_repository_tools.row_check.sizes import UNKNOWN, Number

_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft")


@dataclass(frozen=True)
class _Node:
    proto: onnx.NodeProto
    opset: int

    def get(self, name: str, default: Any = None) -> Any:
        return next((helper.get_attribute_value(a) for a in self.proto.attribute if a.name == name), default)

    def axes(self, step: Step, place: int = 1) -> list[int]:
        """Later opsets turned many attributes into inputs."""
        return list(self.get("axes") or step.integers(place))


def rule(node: onnx.NodeProto, opset: int) -> Rule | None:
    found = _RULES.get(node.op_type) if node.domain in _DOMAINS else None
    return partial(found, node=_Node(node, opset)) if found else None


def _elementwise(arithmetic: Callable[..., Number] = sizes.blur) -> "_NodeRule":
    def apply(step: Step, node: _Node) -> Fact:
        require(node.get("axis") is None)  # Before opset 7, it chose where the second input was broadcast.
        return compute.elementwise(step, arithmetic)

    return apply


def _cast(step: Step, node: _Node) -> Fact:
    integer = node.get("to") in (TensorProto.INT32, TensorProto.INT64)
    return compute.cast(
        step, wide_integer=integer, wide_float=node.get("to") in (TensorProto.FLOAT, TensorProto.DOUBLE)
    )


def _cast_like(step: Step, node: _Node) -> Fact:
    return FIXED if is_fixed(step.fact(0)) else step.own_rows(0)


def _softmax(step: Step, node: _Node) -> Fact:
    if node.opset < 13:
        return compute.along(step, range(step.rank(0))[node.get("axis", 1) :])
    return compute.along(step, [node.get("axis", -1)])


def _reduce(step: Step, node: _Node) -> Fact:
    axes = node.axes(step) or (() if node.get("noop_with_empty_axes") else range(step.rank(0)))
    return compute.reduce(step, axes, keep=node.get("keepdims", 1), kind=node.proto.op_type.removeprefix("Reduce"))


def _layer_norm(step: Step, node: _Node) -> list[Fact]:
    return step.for_all_outputs(compute.along(step, range(step.rank(0))[node.get("axis", -1) :]))


def _skip_layer_norm(step: Step, node: _Node) -> list[Fact]:
    maps = {place: right_aligned(step.rank(place), step.rank(0))[:-1] for place in (0, 1)}
    return step.for_all_outputs(follow(step, maps))


def _batch_norm(step: Step, node: _Node) -> Fact:
    require(not node.get("training_mode") and len(node.proto.output) == 1)
    return compute.along(step)


def _gemm(step: Step, node: _Node) -> Fact:
    maps = compute.matmul_maps(step, (0, 1), (node.get("transA"), node.get("transB")))
    return follow(step, maps | ({2: right_aligned(step.rank(2), 2)} if step.has(2) else {}))


def _fused_matmul(step: Step, node: _Node) -> Fact:
    require(not node.get("transBatchA") and not node.get("transBatchB"))
    return compute.matmul(step, transposed=(node.get("transA"), node.get("transB")))


def _attention(step: Step, node: _Node) -> Fact:
    if node.proto.domain == "com.microsoft":
        return compute.batch_first(step, (0, 3, 5))
    mask = {3: right_aligned(step.rank(3), 4)} if step.has(3) else {}
    require(step.rows(0).axis == 0)
    return follow(step, {**dict.fromkeys((0, 1, 2, 4, 5), (0,)), **mask})


def _recurrent(step: Step, node: _Node) -> list[Fact]:
    if node.get("layout"):
        return step.for_all_outputs(compute.batch_first(step, (0, 4, 5, 6)))
    sequence, state = (follow(step, {4: (axis,), **dict.fromkeys((0, 5, 6), (None, axis))}) for axis in (2, 1))
    return [sequence, state, state]


def _resize(step: Step, node: _Node) -> Fact:
    rows = step.own_rows(0)
    mode = node.get("coordinate_transformation_mode")
    require(mode != b"tf_crop_and_resize" and node.get("keep_aspect_ratio_policy", b"stretch") == b"stretch")
    require(mode != b"tf_half_pixel_for_nn" or node.get("nearest_mode") == b"floor")
    axes = compute.normalized(node.get("axes") or range(step.rank(0)), step.rank(0))
    target = step.vector(3)
    given = target or node.get("scales") or step.vector(2 if step.arity > 2 else 1)
    for axis, number in zip(axes, given, strict=True):
        require(number == (rows.size if target else 1) if axis == rows.axis else sizes.is_fixed(number))
    return rows


def _constant_of_shape(step: Step, node: _Node) -> Fact:
    value = 0 if node.get("value") is None else numpy_helper.to_array(node.get("value")).item()
    return move.fill(step.vector(0), value if isinstance(value, int) else UNKNOWN)


def _reshape(step: Step, node: _Node) -> Fact:
    target, own = step.vector(1), move.shape_of(step)
    copies = not node.get("allowzero")
    return move.reshape(step, [own[axis] if size == 0 and copies else size for axis, size in enumerate(target)])


def _flatten(step: Step, node: _Node) -> Fact:
    (axis,) = compute.normalized([node.get("axis", 1)], step.rank(0))
    return move.refold(step, 0, int(step.rows(0).axis >= axis))


def _slice(step: Step, node: _Node) -> Fact:
    starts, ends = node.get("starts") or step.vector(1), node.get("ends") or step.vector(2)
    axes, steps = node.axes(step, 3) or range(len(starts)), step.vector(4) or [1] * len(starts)
    items: list[move.Subscript] = [slice(None)] * step.rank(0)
    for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
        items[axis] = slice(*bounds)
    return move.subscript(step, items)


def _pad(step: Step, node: _Node) -> Fact:
    pads, axes = node.get("pads") or step.vector(1), step.integers(3) or range(step.rank(0))
    widths: list[tuple[Number, Number]] = [(0, 0)] * step.rank(0)
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        widths[axis] = (before, after)
    return move.pad(step, widths)


def _array_feature_extractor(step: Step, node: _Node) -> Fact:
    """It picks along the last axis. From a vector, such as a classifier's labels, it makes a matrix of one row."""
    if is_fixed(step.fact(0)) and step.rank(0) == 1:
        step.own_rows(1)
        return move.refold(step, 1, 1)
    return compute.along(step, [-1])


def _reverse_sequence(step: Step, node: _Node) -> Fact:
    return follow(
        step, {0: compute.except_axes(step.rank(0), [node.get("time_axis", 0)]), 1: [node.get("batch_axis", 1)]}
    )


def _dropout(step: Step, node: _Node) -> Fact:
    require(not any(step.integers(2)), ACROSS_ROWS)
    return compute.along(step)


_NodeRule = Callable[..., Fact | list[Fact]]
_GROUPS: dict[str, _NodeRule] = {
    """Acos Acosh And Asin Asinh Atan Atanh BiasGelu Binarizer BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor
    CategoryMapper Celu Clip Cos Cosh Elu Erf Exp FastGelu Gelu GreaterOrEqual HardSigmoid HardSwish IsInf IsNaN
    LabelEncoder LeakyRelu LessOrEqual Log Mean Mish Not Or PRelu Pow QuickGelu Reciprocal RegexFullMatch Relu Selu
    Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt StringConcat Swish Tan Tanh ThresholdedRelu
    Xor""": _elementwise(),
    "Add Sum": _elementwise(folded(sizes.add)),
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
    "DequantizeLinear Imputer OneHotEncoder QuantizeLinear Scaler": lambda step, node: compute.along(step),
    "Hardmax LogSoftmax Softmax": _softmax,
    "LpNormalization TopK": lambda step, node: step.for_all_outputs(compute.along(step, [node.get("axis", -1)])),
    "CumSum": lambda step, node: compute.along(step, step.integers(1)),
    "Trilu": lambda step, node: compute.along(step, [-2, -1]),
    "ReverseSequence": _reverse_sequence,
    "LayerNormalization RMSNormalization SimplifiedLayerNormalization": _layer_norm,
    "SkipLayerNormalization SkipSimplifiedLayerNormalization": _skip_layer_norm,
    "BatchNormalization": _batch_norm,
    """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare""": _reduce,
    "ArgMax ArgMin": lambda step, node: compute.reduce(step, [node.get("axis", 0)], keep=node.get("keepdims", 1)),
    "OneHot": lambda step, node: compute.one_hot(step, node.get("axis", -1)),
    "MatMul MatMulInteger": lambda step, node: compute.matmul(step),
    "QLinearMatMul": lambda step, node: compute.matmul(step, (0, 3)),
    "MatMulNBits": lambda step, node: compute.along(step, [-1]),
    "FusedMatMul": _fused_matmul,
    "FusedGemm Gemm": _gemm,
    "Einsum": lambda step, node: compute.einsum(step, node.get("equation").decode()),
    # MaxPool's second output counts places from the start of the batch.
    """AveragePool Conv ConvInteger ConvTranspose DepthToSpace GlobalAveragePool GlobalLpPool GlobalMaxPool
    GroupNormalization InstanceNormalization LRN LpPool MaxPool QLinearConv
    SpaceToDepth""": lambda step, node: compute.batch_first(step),
    """LinearClassifier LinearRegressor Normalizer SVMClassifier SVMRegressor TreeEnsemble TreeEnsembleClassifier
    TreeEnsembleRegressor""": lambda step, node: step.for_all_outputs(compute.batch_first(step)),
    "FeatureVectorizer": lambda step, node: compute.batch_first(step, range(step.arity)),
    "FusedConv": lambda step, node: compute.batch_first(step, (0, 3)),
    "GridSample": lambda step, node: compute.batch_first(step, (0, 1)),
    "EmbedLayerNormalization": lambda step, node: step.for_all_outputs(compute.batch_first(step, (0, 1, 7, 8))),
    "MultiHeadAttention": lambda step, node: compute.batch_first(step, (0, 1, 2, 4, 5)),
    "Attention": _attention,
    "GRU LSTM RNN": _recurrent,
    "Resize Upsample": _resize,
    "Identity": lambda step, node: move.carry(step),
    "Shape": lambda step, node: numbers(move.shape_of(step)[node.get("start") : node.get("end")]),
    "Size": lambda step, node: move.size(step),
    "ConstantOfShape": _constant_of_shape,
    "Range": lambda step, node: move.arange(step),
    "Transpose": lambda step, node: move.transpose(step, node.get("perm") or range(step.rank(0))[::-1]),
    "Unsqueeze": lambda step, node: move.unsqueeze(step, node.axes(step)),
    "Squeeze": lambda step, node: move.squeeze(step, node.axes(step)),
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Expand": lambda step, node: move.expand(step, step.vector(1)),
    "Tile": lambda step, node: move.tile(step),
    "Pad": _pad,
    "Concat": lambda step, node: move.concat(step, range(step.arity), node.get("axis")),
    "Split": lambda step, node: move.split(step, 0, node.get("axis", 0), node.get("split") or step.vector(1)),
    "Slice": _slice,
    "Gather": lambda step, node: index.gather(step, node.get("axis", 0)),
    "GatherElements": lambda step, node: index.gather_elements(step, node.get("axis", 0)),
    "GatherND": lambda step, node: index.gather_nd(step, node.get("batch_dims", 0)),
    "ArrayFeatureExtractor": _array_feature_extractor,
    "ScatterElements": lambda step, node: index.scatter_elements(step, node.get("axis", 0)),
    "ScatterND": lambda step, node: index.scatter_nd(step, step.fact(0), 1, 2),
}
_RULES = {op: group_rule for ops, group_rule in _GROUPS.items() for op in ops.split()}
