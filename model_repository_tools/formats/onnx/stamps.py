"""A model's IR version and opsets. Exporters stamp the newest that they know, which an older ONNX Runtime refuses."""

from collections.abc import Iterator

import onnx

from model_repository_tools.formats.onnx import files
from model_repository_tools.formats.releases import OnnxRuntime

_LOWEST_IR_VERSION = 10  # Every supported release reads it.
# The later IR versions, by the last element type that each added. Nothing else in them changes what a graph computes.
_LAST_TYPES = {_LOWEST_IR_VERSION: 22, 11: 23, 12: 24, 13: 26, 14: 28}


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
