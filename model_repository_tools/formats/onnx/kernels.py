"""The standard ops that our default release's ONNX Runtime cannot run, although a newer one, in the build, can."""

from collections.abc import Iterator

import onnx
from onnx import TensorProto

from model_repository_tools.formats.onnx import files
from model_repository_tools.formats.releases import OnnxRuntime

_LACKING_UP_TO = "1.22"
# The input types of each op that have a CPU kernel in 1.32 and none in 1.22, from the two versions' kernel registries.
_BYTES = (TensorProto.INT8, TensorProto.UINT8)
_LACKING: dict[str, tuple[int, ...]] = {
    "BitShift": (TensorProto.UINT16,),
    "ConvInteger": (TensorProto.INT8,),
    "Cos": (TensorProto.DOUBLE,),
    "DeformConv": (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16),
    "DepthToSpace": (TensorProto.INT8,),
    "Max": _BYTES,
    "Min": _BYTES,
    "SpaceToDepth": _BYTES,
    "SplitToSequence": (TensorProto.BOOL,),
    "TopK": (*_BYTES, TensorProto.INT16),
    "Trilu": (TensorProto.INT32,),
    "Where": (TensorProto.INT8, TensorProto.UINT32),
}


def missing_kernels(model: onnx.ModelProto, runtime: OnnxRuntime) -> Iterator[str]:
    nodes = [node for node in files.nodes(model) if node.op_type in _LACKING and node.domain in ("", "ai.onnx")]
    if not nodes or runtime.version > _LACKING_UP_TO:
        return
    types = {name: value.type.tensor_type.elem_type for name, value in files.infer_values(model).items()}
    used = {(node.op_type, types[name]) for node in nodes for name in node.input if name in types}
    for op, element_type in sorted(used):
        if element_type in _LACKING[op]:
            kind = TensorProto.DataType.Name(element_type).lower()
            yield f"ONNX Runtime {runtime.version} has no {op} for {kind} (export it with another type or op)"
