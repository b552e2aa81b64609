"""Traces a signature with TensorFlow's own step statistics, and says how each of its ops treats rows."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import config_pb2

from model_repository_tools.backends.runner import Arrays
from model_repository_tools.backends.tensorflow_runner import SignatureRunner
from model_repository_tools.batching.coupling import ALL_AXES, AXES_AFTER_FIRST, Axes, Kind, Op, Trace

_SHAPE_ONLY = {"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike", "TensorArraySizeV3", "TensorListLength"}
_CARRIERS = re.compile(
    r"(Ref)?(Identity|Enter|Exit|Switch|Merge|NextIteration)|IdentityN|_SwitchN|StopGradient|Snapshot"
    r"|TensorList(FromTensor|SetItem|PushBack)|TensorArray(Scatter|Write)V3"
)
# These cannot mix rows without it showing in a shape or at once in the probe.
_PLAIN = set(
    """
    Abs Acos Acosh Add AddN AddV2 All Any ArgMax ArgMin AsString Asin Asinh Atan Atan2 Atanh BatchMatMul BatchMatMulV2
    BatchMatMulV3 BatchToSpaceND BiasAdd Bitcast BitwiseAnd BitwiseOr BitwiseXor BroadcastTo Bucketize Cast Ceil
    CheckNumerics ClipByValue Concat ConcatV2 Cos Cosh DecodeBase64 DecodeCSV DecodeRaw DepthToSpace Dequantize
    Digamma Div DivNoNan Einsum Elu EncodeBase64 EnsureShape Equal Erf Erfc Exp ExpandDims Expm1
    FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel Floor FloorDiv FloorMod Gather
    GatherNd GatherV2 Greater GreaterEqual Invert IsFinite IsInf IsNan LeakyRelu LeftShift Less LessEqual Lgamma Log
    Log1p LogicalAnd LogicalNot LogicalOr LookupTableFind LookupTableFindV2 MatMul Max Maximum Mean Min Minimum
    MirrorPad Mod Mul MulNoNan Neg NotEqual OneHot Pack Pad PadV2 ParseExample ParseExampleV2 PlaceholderWithDefault
    Pow Prod RealDiv Reciprocal RegexFullMatch RegexReplace Relu Relu6 Reshape ResourceGather ResourceGatherNd
    RightShift Rint Round Rsqrt ScatterNd Select SelectV2 Selu Sigmoid Sign Sin Sinh Slice Softplus Softsign
    SpaceToBatchND SpaceToDepth SparseFillEmptyRows SparseReshape SparseSegmentMean SparseSegmentSqrtN
    SparseSegmentSum Split SplitV Sqrt Square SquaredDifference Squeeze StaticRegexFullMatch StaticRegexReplace
    StridedSlice StringJoin StringLength StringLower StringStrip StringToHashBucket StringToHashBucketFast
    StringToHashBucketStrong StringToNumber StringUpper Sub Substr Sum Tan Tanh TensorArrayGatherV3 TensorArrayReadV3
    TensorListGetItem TensorListStack Tile Transpose TruncateDiv TruncateMod Unpack Where Xdivy Xlog1py Xlogy
    """.split()
)
_IMAGE_OPS = re.compile(
    r"Conv([23]D)?(BackpropInput(V2)?)?|DepthwiseConv2dNative|(Avg|Max)Pool(3D|V2)?|LRN"
    r"|Resize(Area|Bicubic|Bilinear|NearestNeighbor)"
)
_ONEDNN_PREFIX = re.compile(r"^_Mkl(Native)?")


def session_config() -> Any:
    """Functions are inlined, so that a trace sees inside them, and nothing is fused or folded away."""
    config = config_pb2.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = config_pb2.OptimizerOptions.L0
    config.graph_options.optimizer_options.do_function_inlining = True
    return config


def trace(session: Any, runner: SignatureRunner, inputs: Arrays) -> Trace:
    options = config_pb2.RunOptions(trace_level=config_pb2.RunOptions.SOFTWARE_TRACE, output_partition_graphs=True)
    metadata = config_pb2.RunMetadata()
    session.run([end.tensor for end in runner.outputs.values()], runner.feeds(inputs), options, metadata)
    shapes: dict[str, tuple[int, ...]] = {}
    for device in metadata.step_stats.dev_stats:
        for node in device.node_stats:
            for output in node.output:
                shape = tuple(dim.size for dim in output.tensor_description.shape.dim)
                shapes.setdefault(f"{node.node_name}:{output.slot}", shape)
    nodes = {node.name: node for graph in metadata.partition_graphs for node in graph.node}
    sources = {name: _data_inputs(node) for name, node in nodes.items()}
    # Between devices a tensor goes from a _Send to the _Recv that names it.
    sent = {node.attr["tensor_name"].s: sources[name] for name, node in nodes.items() if node.op.endswith("Send")}
    sources |= {name: sent[node.attr["tensor_name"].s] for name, node in nodes.items() if node.op.endswith("Recv")}
    results = tuple(tensor for name, node in nodes.items() if node.op == "_Retval" for tensor in sources[name])
    outputs: dict[str, set[str]] = {name: set() for name in nodes}
    for tensors in sources.values():
        for tensor in tensors:
            outputs[tensor.rpartition(":")[0]].add(tensor)
    ops = [
        Op(name, _op_type(node), sources[name], tuple(sorted(outputs[name])), *_rule(node, nodes))
        for name, node in nodes.items()
    ]
    # The session names the node that feeds `x:0` `_arg_x_0_<index>`.
    arguments = {name.rpartition("_")[0]: f"{name}:0" for name, node in nodes.items() if node.op == "_Arg"}
    fed = {key: "_arg_" + "_".join(end.tensor.rsplit(":", 1)) for key, end in runner.inputs.items()}
    return Trace(ops, {key: arguments[name] for key, name in fed.items()}, results, shapes)


def _data_inputs(node: Any) -> tuple[str, ...]:
    return tuple(name if ":" in name else f"{name}:0" for name in node.input if not name.startswith("^"))


def _op_type(node: Any) -> str:
    return _ONEDNN_PREFIX.sub("", node.op)


def _rule(node: Any, nodes: Mapping[str, Any]) -> tuple[Kind, Axes]:
    op = _op_type(node)
    if op in _SHAPE_ONLY:
        return Kind.SHAPE_ONLY, ()
    if _CARRIERS.fullmatch(op) or op.endswith("Recv"):
        return Kind.CARRIER, ()
    if op in _PLAIN:
        return Kind.COMPUTES, ()
    if op in ("Softmax", "LogSoftmax", "TopKV2"):
        return Kind.COMPUTES, (-1,)
    if _IMAGE_OPS.fullmatch(op):
        return Kind.COMPUTES, AXES_AFTER_FIRST
    if op.startswith("FusedBatchNorm"):
        return Kind.COMPUTES, ALL_AXES if node.attr["is_training"].b else ()
    if op in ("Cumsum", "Cumprod", "ReverseV2", "Roll"):
        return Kind.COMPUTES, _constant_axes(_data_inputs(node)[-1], nodes)
    if op == "ReverseSequence":
        return Kind.COMPUTES, (node.attr["seq_dim"].i,)
    if op == "MatrixBandPart":
        return Kind.COMPUTES, (-2, -1)
    return Kind.UNKNOWN, ()


def _constant_axes(tensor: str, nodes: Mapping[str, Any]) -> Axes:
    node = nodes[tensor.rpartition(":")[0]]
    return tuple(np.ravel(tf.make_ndarray(node.attr["value"].tensor)).tolist()) if node.op == "Const" else ALL_AXES
