"""Opens an ONNX model. It has one signature, which we call `serving_default`."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner

from model_repository_tools.backends.onnxruntime_runner import OnnxRunner
from model_repository_tools.backends.runner import Runtime
from model_repository_tools.formats.export import OpenedExport, Signature
from model_repository_tools.formats.onnx import files
from model_repository_tools.formats.onnx.tracer import Tracer
from model_repository_tools.sources.service import ServiceConfig
from tritongate_core.contract import parameters as keys
from tritongate_core.errors import UserError
from tritongate_core.files import inside
from tritongate_core.manifest import DEFAULT_SIGNATURE, PREDICT_METHOD, TensorSpec
from tritongate_core.model_formats import ONNX
from tritongate_core.tensor import DTYPES, STRING

_ONNX_NAMES = {"float32": "FLOAT", "float64": "DOUBLE"}
_DTYPES = {
    onnx.TensorProto.DataType.Value(_ONNX_NAMES.get(name, name.upper())): dtype
    for name, dtype in DTYPES.items()
    if not name.startswith(("q", "bfloat"))
}
# Prepacking keeps a second copy of the weights for speed, which the few runs of a build do not need.
_SETTINGS = {"session.disable_prepacking": "1"}


def open_export(path: Path, service: ServiceConfig, folder: Path) -> OpenedExport:
    if service.mixed_precision and not service.tensorrt:
        raise UserError("an ONNX model gets mixed precision only through TensorRT; add --tensorrt")
    if service.signatures and DEFAULT_SIGNATURE not in service.signatures:
        raise UserError(f"an ONNX model has only the signature {DEFAULT_SIGNATURE}; name no signature")
    artifact = folder / ONNX.filename
    working_copy, columns = _prepare(path, artifact, folder / "working_copy")
    model = files.read(working_copy)
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)  # So that a trace sees inside them.
    weights = {tensor.name for tensor in model.graph.initializer}
    weights |= {tensor.values.name for tensor in model.graph.sparse_initializer}
    declared_inputs = [value for value in model.graph.input if value.name not in weights]
    inputs = tuple(_spec(value) for value in declared_inputs)
    declared_outputs = list({value.name: value for value in model.graph.output}.values())
    for value in declared_outputs:
        _spec(value)  # Reject an unsupported type before the tracer changes the graph.
    tracer = Tracer(model, [spec.name for spec in inputs])
    working_copy.write_bytes(model.SerializeToString())
    never_empty = tracer.recurrent_inputs()  # ONNX Runtime aborts on an empty batch or sequence there.
    runtime = Runtime(op_libraries=service.op_libraries, packages=service.packages, never_empty=never_empty)
    runner = OnnxRunner(working_copy, runtime, _SETTINGS)
    # The native backend checks a config against the shapes that ONNX Runtime infers, not those in the file.
    inferred = {argument.name: argument.shape for argument in runner.session.get_outputs()}
    outputs = tuple(_spec(v, inferred[v.name], columns.get(v.name, ())) for v in declared_outputs)
    first_axes = {dim.dim_param for value in declared_inputs for dim in value.type.tensor_type.shape.dim[:1]}
    # Before IR version 4, every initializer had to be listed. Since then, a listed one is an optional input.
    fixed = [value.name for value in model.graph.input if value.name in weights and model.ir_version >= 4]
    signature = Signature(
        name=DEFAULT_SIGNATURE,
        method=PREDICT_METHOD,
        inputs=inputs,
        outputs=outputs,
        runner=runner,
        trace=lambda arrays: tracer.trace(runner, arrays),
        rows_declared_equal=len(first_axes) == 1 and "" not in first_axes,
        native_limits=tuple(_native_limits(inputs)),
        notes=(f"the initializers {', '.join(fixed[:5])} are listed as inputs, but cannot be fed",) if fixed else (),
    )
    parameters = {keys.NEVER_EMPTY: json.dumps(never_empty)} if never_empty else {}
    return OpenedExport(ONNX, artifact, (signature,), parameters)


def data_files(path: Path) -> list[Path]:
    return [inside(path.parent, name) for name in files.external_data_names(files.read(path))]


def _prepare(path: Path, artifact: Path, scratch: Path) -> tuple[Path, dict[str, tuple[str, ...]]]:
    """Write the artifact, and a working copy for the build to run. Only this call holds all the weights in memory."""
    model = files.read(path)
    columns = files.replace_zipmaps(model)
    copied = files.copy(path, model, artifact, changed=bool(columns))
    return files.save_with_external_data(model, copied.parent, scratch), columns


def _spec(value: onnx.ValueInfoProto, inferred: Sequence[Any] = (), columns: tuple[str, ...] = ()) -> TensorSpec:
    tensor = value.type.tensor_type
    if tensor.elem_type not in _DTYPES:
        kind = (
            onnx.TensorProto.DataType.Name(tensor.elem_type)
            if tensor.elem_type
            else value.type.WhichOneof("value") or "undeclared"
        )
        raise UserError(
            f"{value.name!r} is of type {kind}, which Triton cannot carry; export the model with a plain tensor there"
        )
    sizes = inferred or [dim.dim_value if dim.HasField("dim_value") else None for dim in tensor.shape.dim]
    shape = tuple(size if isinstance(size, int) and size >= 0 else -1 for size in sizes)
    return TensorSpec(
        value.name, _DTYPES[tensor.elem_type], shape if shape or tensor.HasField("shape") else None, False, columns
    )


def _native_limits(inputs: Sequence[TensorSpec]) -> Iterator[str]:
    for spec in inputs:
        if spec.dtype is STRING:
            yield f"input {spec.name!r} is a string, which it cuts at the first NUL byte"
            if spec.shape == ():
                yield f"input {spec.name!r} is a string scalar, which it would feed as [1]"
