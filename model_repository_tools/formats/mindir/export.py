"""Opens a MindIR file that a servable declares."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from google.protobuf.message import DecodeError
from mindspore.train import mind_ir_pb2

from model_repository_tools.backends.mindir_runner import MindirRunner
from model_repository_tools.backends.runner import Runtime
from model_repository_tools.formats.child import time_limit
from model_repository_tools.formats.export import OpenedExport, Signature
from model_repository_tools.sources.service import ServiceConfig
from tritongate_core.errors import UserError, first_line
from tritongate_core.files import link_file
from tritongate_core.manifest import DEFAULT_SIGNATURE, PREDICT_METHOD, TensorSpec
from tritongate_core.model_formats import MINDIR
from tritongate_core.tensor import DTYPES, STRING, Arrays, DType

_DTYPE_ALIASES = {"float": "float32", "double": "float64"}
_STATE_CHANGING_OPS = ("Assign", "Scatter", "InplaceUpdate")


def open_export(path: Path, service: ServiceConfig, folder: Path) -> OpenedExport:
    if service.device == "gpu":
        raise UserError("a MindIR file runs only on the CPU here; convert it to ONNX, or build with --device cpu")
    model = _read(path)
    artifact = folder / MINDIR.filename
    link_file(path, artifact)
    runner = MindirRunner(artifact, Runtime(packages=service.packages))
    declared = [tensor for value in model.graph.input for tensor in value.tensor]
    inputs = tuple(TensorSpec(f"x{index}", _dtype(one), _shape(one)) for index, one in enumerate(declared))
    try:
        with time_limit():
            results = runner.run_all([np.zeros(np.abs(_shape(one), dtype=int), _dtype(one).numpy) for one in declared])
    except (RuntimeError, ValueError, TypeError) as error:
        raise UserError(f"MindSpore cannot run it on the CPU ({first_line(error)}); convert it to ONNX") from None
    shapes = [shape for value in model.graph.output for shape in _output_shapes(value)]
    outputs = tuple(
        TensorSpec(f"y{index}", DTYPES[array.dtype.name], shapes[index] if len(shapes) == len(results) else None)
        for index, array in enumerate(results)
    )
    ops = {node.op_type.rpartition("::")[2] for graph in (model.graph, *model.functions) for node in graph.node}
    state = frozenset(op for op in ops if op.startswith(_STATE_CHANGING_OPS))
    signature = Signature(DEFAULT_SIGNATURE, PREDICT_METHOD, inputs, outputs, runner, _no_trace, state_changed=state)
    return OpenedExport(MINDIR, artifact, (signature,))


def _read(path: Path) -> Any:
    model = mind_ir_pb2.ModelProto()
    try:
        model.ParseFromString(path.read_bytes())
    except DecodeError:
        model.Clear()
    if not model.graph.output:
        raise UserError("it is damaged, encrypted or not a MindIR file; copy or export it again, without a key")
    if any(parameter.external_data.location for parameter in model.graph.parameter):
        raise UserError("it keeps its weights in other files, which is not supported; convert it to ONNX")
    return model


def _dtype(tensor: Any) -> DType:
    name = mind_ir_pb2.TensorProto.DataType.Name(tensor.data_type).lower()
    dtype = DTYPES.get(_DTYPE_ALIASES.get(name, name))
    if dtype is None or dtype is STRING or name == "bfloat16":
        raise UserError(f"it has an input of type {name}, which a servable cannot give; export it with plain numbers")
    return dtype


def _shape(tensor: Any) -> tuple[int, ...]:
    return tuple(max(size, -1) for size in tensor.dims)


def _output_shapes(value: Any) -> Iterator[tuple[int, ...] | None]:
    """Several outputs are recorded as one tuple. A size of -2 means any rank."""
    for tensor in value.tensor or [tensor for item in value.attr_info.values for tensor in item.tensors]:
        yield None if -2 in tensor.dims else _shape(tensor)


def _no_trace(_: Arrays) -> NoReturn:
    raise NotImplementedError
