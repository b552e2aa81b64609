"""Opens a TensorFlow SavedModel."""

import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from model_repository_tools.backends.runner import Runtime
from model_repository_tools.backends.tensorflow_graph import Endpoint, read_meta_graph
from model_repository_tools.backends.tensorflow_runner import SavedModel
from model_repository_tools.formats.export import OpenedExport, Signature
from model_repository_tools.formats.savedmodel import tracer
from model_repository_tools.formats.savedmodel.graph import Graph
from model_repository_tools.sources.service import ServiceConfig
from tritongate_core.contract import parameters as keys
from tritongate_core.errors import UserError
from tritongate_core.files import copy_tree
from tritongate_core.manifest import PREDICT_METHOD, TensorSpec
from tritongate_core.model_formats import SAVEDMODEL
from tritongate_core.tensor import DTYPES, TRITON_DTYPES

_PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}


def open_export(path: Path, service: ServiceConfig, folder: Path) -> OpenedExport:
    gpu = service.device == "gpu"
    meta_graph = read_meta_graph(path, service.tags, gpu=gpu)
    names = _signature_names(meta_graph, service)
    artifact = folder / SAVEDMODEL.filename
    copy_tree(path, artifact)
    # Some ops have only GPU kernels, so a build for a GPU uses one if there is one.
    device = 0 if gpu and tf.config.list_physical_devices("GPU") else None
    runtime = Runtime(device, op_libraries=service.op_libraries, packages=service.packages)
    tracer.allow_inlining(meta_graph.graph_def)
    model = SavedModel(artifact, meta_graph, runtime, tracer.session_config())
    graph = Graph(meta_graph.graph_def)
    tags = sorted(meta_graph.meta_info_def.tags)
    signatures = tuple(_signature(name, meta_graph.signature_def[name], model, graph, tags) for name in names)
    return OpenedExport(SAVEDMODEL, artifact, signatures, {keys.TAGS: ",".join(tags)})


def _signature_names(meta_graph: Any, service: ServiceConfig) -> list[str]:
    present = sorted(name for name in meta_graph.signature_def if not name.startswith("__saved_model_"))
    if not present:
        raise UserError("it has no signature; export it with tf.saved_model.save(model, path, signatures=...)")
    chosen = [name for name in present if name in service.signatures or not service.signatures]
    if not chosen:
        raise UserError(f"it has no signature {service.signatures[0]!r}; choose among {', '.join(present)}")
    return chosen


def _signature(name: str, definition: Any, model: SavedModel, graph: Graph, tags: list[str]) -> Signature:
    runner = model.runner(name)
    remedy = "export it without that, or serve only the other signatures with --signature"
    fed, fetched = ({key: end.tensor for key, end in ends.items()} for ends in (runner.inputs, runner.outputs))
    if unknown := [tensor for tensor in (*fed.values(), *fetched.values()) if not graph.has(tensor)]:
        raise UserError(f"signature {name!r} names the tensor {unknown[0]!r}, which the graph lacks; {remedy}")
    if not fetched:
        raise UserError(f"signature {name!r} has no output; {remedy}")
    needed = graph.dependencies(fed.values(), fetched.values())
    if python_ops := needed.ops & _PYTHON_OPS:
        raise UserError(f"signature {name!r} uses {min(python_ops)}, whose Python code is not in the export; {remedy}")

    def specs(ends: Mapping[str, Endpoint], optional: set[str]) -> Iterator[TensorSpec]:
        for key, end in ends.items():
            dtype = model.session.graph.get_tensor_by_name(end.tensor).dtype.base_dtype.name
            if dtype not in DTYPES:
                raise UserError(
                    f"signature {name!r} has the {dtype} tensor {key!r}, which Triton cannot carry; {remedy}"
                )
            yield TensorSpec(key, DTYPES[dtype], end.shape, key in optional, tensor=end.tensor)

    optional = {key for key, tensor in fed.items() if graph.has_default(tensor) or key in definition.defaults}
    inputs, outputs = tuple(specs(runner.inputs, optional)), tuple(specs(runner.outputs, set()))
    defaults = tuple((key, definition.defaults[key].SerializeToString()) for key in sorted(definition.defaults))
    return Signature(
        name=name,
        method=definition.method_name or PREDICT_METHOD,
        inputs=inputs,
        outputs=outputs,
        runner=runner,
        trace=functools.partial(tracer.trace, model.session, runner),
        identity=(graph.identity(fed, fetched), inputs, outputs, defaults),
        state_changed=needed.changed,
        state_used=needed.used,
        native_limits=tuple(_native_limits(definition, inputs, outputs, tags)),
        parameters={keys.SIGNATURE: name},
    )


def _native_limits(
    definition: Any, inputs: tuple[TensorSpec, ...], outputs: tuple[TensorSpec, ...], tags: list[str]
) -> Iterator[str]:
    if len(tags) > 1:
        yield f"it takes one tag, and this MetaGraph has {','.join(tags)}"
    for key, info in sorted([*definition.inputs.items(), *definition.outputs.items()], key=lambda entry: entry[0]):
        if info.WhichOneof("encoding") != "name":
            yield f"{key!r} is sparse or ragged, which it cannot feed or fetch"
    for spec in inputs:
        if spec.optional:
            yield f"input {spec.name!r} is optional, which it does not allow"
        if spec.shape == ():
            yield f"input {spec.name!r} is a scalar, which it would feed as [1]"
    for spec in (*inputs, *outputs):
        if TRITON_DTYPES[spec.dtype.triton] is not spec.dtype:
            yield f"{spec.name!r} is {spec.dtype.name}, which it cannot load"
