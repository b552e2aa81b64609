"""Opens an ONNX model. It has one signature, which we call `serving_default`."""

import dataclasses
import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
import onnxruntime

from model_repository_tools.backends.onnxruntime_runner import NoCpuKernelError, OnnxRunner
from model_repository_tools.backends.runner import LoadError, Runtime
from model_repository_tools.formats.export import OpenedExport, Signature
from model_repository_tools.formats.onnx import files, stamps
from model_repository_tools.formats.onnx.hazards import Hazards
from model_repository_tools.formats.releases import TritonRelease, find_release
from model_repository_tools.row_check.onnx.tracer import Tracer
from model_repository_tools.sources.service import ServiceConfig
from tritongate_core.contract import parameters as keys
from tritongate_core.errors import UserError, quote_all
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
_NARROW_FLOATS = {"bfloat16": onnx.TensorProto.BFLOAT16, "float16": onnx.TensorProto.FLOAT16}


def open_export(path: Path, service: ServiceConfig, folder: Path) -> OpenedExport:
    if service.mixed_precision and not service.tensorrt:
        raise UserError("an ONNX model gets mixed precision only through TensorRT; add --tensorrt")
    if service.signatures and DEFAULT_SIGNATURE not in service.signatures:
        raise UserError(f"an ONNX model has only the signature {DEFAULT_SIGNATURE}; name no signature")
    artifact = folder / ONNX.filename
    release = find_release(service.triton_release)
    served, working_copy, columns, lowered = _prepare(path, artifact, folder / "working_copy", release)
    model = files.read(working_copy)
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)  # So that a trace sees inside them.
    too_new = tuple(stamps.too_new(model, release.onnxruntime))
    weights = {tensor.name for tensor in model.graph.initializer}
    weights |= {tensor.values.name for tensor in model.graph.sparse_initializer}
    declared_inputs = [value for value in model.graph.input if value.name not in weights]
    declared_outputs = list({value.name: value for value in model.graph.output}.values())
    declared = {value.name: _spec(value, columns.get(value.name, ())) for value in declared_outputs}
    hazards = Hazards(model, declared_inputs)
    tables = hazards.table_rows() if service.device == "gpu" else {}
    inputs = tuple(dataclasses.replace(_spec(one), table_rows=tables.get(one.name, 0)) for one in declared_inputs)
    never_empty, divisors = hazards.never_empty(), hazards.divisors()
    for dim in (dim for value in model.graph.output for dim in value.type.tensor_type.shape.dim[:1]):
        dim.ClearField("dim_value")  # It is often wrong, and ONNX Runtime would report it to a trace as the real size.
    tracer = Tracer(model, [spec.name for spec in inputs])
    hazards.guard_divisions()
    working_copy.write_bytes(model.SerializeToString())
    runtime = Runtime(op_libraries=service.op_libraries, packages=service.packages, never_empty=never_empty)
    try:
        runner = _load(working_copy, runtime, may_use_gpu=service.device == "gpu")
    except LoadError as error:
        raise LoadError(". ".join((str(error), *too_new))) from None
    # The native backend checks a config against the shapes that ONNX Runtime infers, not those in the file.
    inferred = {argument.name: argument.shape for argument in runner.session.get_outputs()}
    outputs = tuple(_with_inferred_shape(spec, inferred[name]) for name, spec in declared.items())
    first_axes = {dim.dim_param for value in declared_inputs for dim in value.type.tensor_type.shape.dim[:1]}
    # Serving these as optional inputs would turn batching off, and many exporters list every weight.
    unfed = tuple(value.name for value in model.graph.input if value.name in weights)
    types = set(files.element_types(model))
    signature = Signature(
        name=DEFAULT_SIGNATURE,
        method=PREDICT_METHOD,
        inputs=inputs,
        outputs=outputs,
        runner=runner,
        trace=lambda arrays: tracer.trace(runner, arrays),
        rows_declared_equal=len(first_axes) == 1 and "" not in first_axes,
        narrowest_float=next((name for name, kind in _NARROW_FLOATS.items() if kind in types), "float32"),
        native_limits=(*too_new, *_native_limits(inputs, outputs)),
        crash_risks=tuple(f"it divides integers by input {name!r}, so a zero there can crash it" for name in divisors),
        notes=(*_release_notes(service, release, lowered), *_unfed_notes(unfed, model.ir_version)),
    )
    parameters = {keys.NEVER_EMPTY: json.dumps(never_empty)} if never_empty else {}
    declare_outputs = functools.partial(_declare_outputs, served, declared)
    return OpenedExport(ONNX, artifact, (signature,), parameters, declare_outputs, unfed)


def _load(path: Path, runtime: Runtime, *, may_use_gpu: bool) -> OnnxRunner:
    """Use a GPU only for a model that needs one, since the GPU of a host that builds is often serving."""
    try:
        return OnnxRunner(path, runtime, for_build=True)
    except NoCpuKernelError:
        if may_use_gpu and "CUDAExecutionProvider" in onnxruntime.get_available_providers():
            return OnnxRunner(path, dataclasses.replace(runtime, gpu=0), for_build=True)
        raise


def data_files(path: Path) -> list[Path]:
    return [inside(path.parent, name) for name in files.external_data_names(files.read(path))]


def _prepare(
    path: Path, artifact: Path, scratch: Path, release: TritonRelease
) -> tuple[Path, Path, dict[str, tuple[str, ...]], list[str]]:
    """Write the model to serve, and a working copy for the build to run. All its weights are in memory only here.

    Returns the two files, the labels of each ZipMap's columns, and the stamps that were lowered.
    """
    model = files.read(path)
    columns = files.replace_zipmaps(model)
    lowered = stamps.lower(model, release.onnxruntime)
    served = files.lay_out(path, model, artifact, changed=bool(columns or lowered))
    return served, files.save_with_external_data(model, served.parent, scratch), columns, lowered


def _release_notes(service: ServiceConfig, release: TritonRelease, lowered: Sequence[str]) -> Iterator[str]:
    if lowered:
        yield f"lowered its {' and '.join(lowered)}, so that older releases load it; it uses nothing newer"
    serving = release.onnxruntime.version
    if service.triton_release and not onnxruntime.__version__.startswith(f"{serving}."):
        yield (
            f"it was checked with ONNX Runtime {onnxruntime.__version__}, but Triton {release.name} has {serving}, "
            f"whose kernels differ; to be certain, build with onnxruntime=={serving}.*"
        )


def _unfed_notes(names: Sequence[str], ir_version: int) -> Iterator[str]:
    if names and ir_version >= 4:  # Before that, every initializer had to be listed, and none could be fed.
        yield (
            f"the initializers {quote_all(names)} are also listed as inputs, and a request that gives one is refused; "
            "to feed one, export it with no initializer"
        )


def _declare_outputs(served: Path, declared: Mapping[str, TensorSpec], outputs: Sequence[TensorSpec]) -> None:
    """The native backend wants a config's shapes to be those that it infers, and versions differ in what they can."""
    if shapes := {s.name: s.shape for s in outputs if s.shape is not None and s.shape != declared[s.name].shape}:
        files.declare_output_shapes(served, shapes)


def _with_inferred_shape(spec: TensorSpec, inferred: Sequence[Any]) -> TensorSpec:
    shape = [size if isinstance(size, int) and size >= 0 else -1 for size in inferred]
    if spec.shape and len(shape) == len(spec.shape) and shape[0] == -1:
        shape[0] = spec.shape[0]  # The working copy does not declare it.
    return dataclasses.replace(spec, shape=tuple(shape)) if shape else spec


def _spec(value: onnx.ValueInfoProto, columns: tuple[str, ...] = ()) -> TensorSpec:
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
    return TensorSpec(value.name, _DTYPES[tensor.elem_type], files.declared_shape(value), False, columns)


def _native_limits(inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> Iterator[str]:
    for role, specs, fault in (("input", inputs, "would feed as [1]"), ("output", outputs, "cannot return")):
        for spec in specs:
            if spec.dtype is STRING and spec.shape == ():
                yield f"{role} {spec.name!r} is a string scalar, which it {fault}"
