"""What keeps a release's ONNX Runtime from loading a model that the build's newer one can: its stamps, or its kernels.

The stamps are the IR version and the opsets. Exporters write the newest that they know.
"""

from collections.abc import Iterator

import onnx
from onnx import TensorProto

from model_repository_tools.formats.onnx import files
from model_repository_tools.formats.releases import OnnxRuntime

_LOWEST_IR_VERSION = 10  # Every supported release reads it.
# The later IR versions, by the last element type that each added. Nothing else in them changes what a graph computes.
_LAST_TYPES = {_LOWEST_IR_VERSION: 22, 11: 23, 12: 24, 13: 26, 14: 28}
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


def lower(model: onnx.ModelProto, runtime: OnnxRuntime) -> list[str]:
    """Lower the stamps that are too new for `runtime`, where that changes nothing. Returns what was lowered."""
    lowered = []
    if _LOWEST_IR_VERSION < model.ir_version <= max(_LAST_TYPES):
        newest_type = max(files.element_types(model), default=0)
        needed = next((ir for ir, last in _LAST_TYPES.items() if newest_type <= last), model.ir_version)
        if needed < model.ir_version:
            lowered.append(f"IR version {model.ir_version} to {needed}")
            model.ir_version = needed
    imports = [*model.opset_import, *(entry for function in model.functions for entry in function.opset_import)]
    for domain, limit in _opset_limits(runtime).items():
        newer = [entry for entry in imports if _domain(entry.domain) == domain and entry.version > limit]
        version = max((entry.version for entry in newer), default=0)
        if newer and not _changed_ops(model, domain, version, limit):
            lowered.append(f"{_opset_name(domain)} {version} to {limit}")
            for entry in newer:
                entry.version = limit
    return lowered


def too_new(model: onnx.ModelProto, runtime: OnnxRuntime) -> Iterator[str]:
    """Why `runtime` refuses the model, and how to export it instead."""
    reads = f"ONNX Runtime {runtime.version} reads up to"
    if model.ir_version > runtime.ir_version:
        yield f"{reads} IR version {runtime.ir_version}, not {model.ir_version} (export it without the newer types)"
    versions = {_domain(entry.domain): entry.version for entry in model.opset_import}
    for domain, limit in _opset_limits(runtime).items():
        if (version := versions.get(domain, 0)) > limit:
            ops = ", ".join(_changed_ops(model, domain, version, limit)[:5])
            name = _opset_name(domain)
            yield f"{reads} {name} {limit}, and the model has {version}, for {ops} (export it with {name} {limit})"
    nodes = [node for node in files.nodes(model) if node.op_type in _LACKING and node.domain in ("", "ai.onnx")]
    if not nodes or runtime.version > _LACKING_UP_TO:
        return
    types = {name: value.type.tensor_type.elem_type for name, value in files.infer_values(model).items()}
    used = {(node.op_type, types[name]) for node in nodes for name in node.input if name in types}
    for op, element_type in sorted(used):
        if element_type in _LACKING[op]:
            kind = TensorProto.DataType.Name(element_type).lower()
            yield f"ONNX Runtime {runtime.version} has no {op} for {kind} (export it with another type or op)"


def _opset_limits(runtime: OnnxRuntime) -> dict[str, int]:
    return {"": runtime.opset, onnx.defs.ONNX_ML_DOMAIN: runtime.ml_opset}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _opset_name(domain: str) -> str:
    return f"{domain} opset".strip()


def _changed_ops(model: onnx.ModelProto, domain: str, version: int, limit: int) -> list[str]:
    """The model's ops that were added or redefined after opset `limit`, or that may have been."""
    known = onnx.defs.onnx_ml_opset_version() if domain else onnx.defs.onnx_opset_version()

    def is_unchanged(op: str) -> bool:
        if version > known or not onnx.defs.has(op, version, domain):
            return False
        return bool(onnx.defs.get_schema(op, version, domain).since_version <= limit)

    used = {node.op_type for node in files.nodes(model) if _domain(node.domain) == domain}
    return sorted(op for op in used if not is_unchanged(op))
