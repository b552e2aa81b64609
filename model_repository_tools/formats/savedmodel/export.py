"""Opens a TensorFlow SavedModel."""

import functools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from model_repository_tools.backends.runner import Runtime
from model_repository_tools.backends.tensorflow_graph import Endpoint, node_name, read_meta_graph, used_ops
from model_repository_tools.backends.tensorflow_ops import is_unknown, linked_package
from model_repository_tools.backends.tensorflow_retired_ops import RETIRED_OPS
from model_repository_tools.backends.tensorflow_runner import SavedModel
from model_repository_tools.backends.tensorflow_signature import SignatureRunner
from model_repository_tools.formats.export import OpenedExport, Signature
from model_repository_tools.formats.savedmodel import state
from model_repository_tools.formats.savedmodel.graph import XLA_LAUNCH, Dependencies, Graph
from model_repository_tools.row_check.savedmodel import tracer
from model_repository_tools.sources.service import ServiceConfig
from tritongate_core.contract import parameters as keys
from tritongate_core.errors import UserError
from tritongate_core.files import link_tree
from tritongate_core.manifest import PREDICT_METHOD, TensorSpec
from tritongate_core.model_formats import SAVEDMODEL
from tritongate_core.tensor import DTYPES, TRITON_DTYPES

_PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
_COMPILED = re.compile(r"XlaLaunch|XlaCallModule")
_AUTOTUNED = re.compile(r"Conv([23]D(BackpropInput(V2)?)?)?")  # cuDNN tries its algorithms on each new shape.
_REMEDY = "export it without that, or serve only the other signatures with --signature"


def open_export(path: Path, service: ServiceConfig, folder: Path) -> OpenedExport:
    gpu = service.device == "gpu"
    meta_graph = read_meta_graph(path, service.tags, gpu=gpu)
    names = _signature_names(meta_graph, service)
    artifact = folder / SAVEDMODEL.filename
    link_tree(path, artifact)
    # Some ops have only GPU kernels, so a build for a GPU uses one if there is one.
    device = 0 if gpu and tf.config.list_physical_devices("GPU") else None
    runtime = Runtime(device, op_libraries=service.op_libraries, packages=service.packages)
    exported_ops = used_ops(meta_graph.graph_def)
    tracer.allow_inlining(meta_graph.graph_def)
    model = SavedModel(artifact, meta_graph, runtime, tracer.session_config())
    tags = sorted(meta_graph.meta_info_def.tags)
    graph = Graph(meta_graph.graph_def)
    runners = {name: model.runner(name) for name in names}
    needed = _dependencies(graph, model.session, runners)
    lost = _lost_state(graph, model.session, needed.values())
    limits = tuple(_export_limits(tags, exported_ops))
    definitions = meta_graph.signature_def

    @functools.cache
    def uncompiled() -> SavedModel:
        """A second copy, only to trace. Every other run of the build compiles, as the backend's will."""
        copy = read_meta_graph(artifact, service.tags, gpu=gpu)
        tracer.allow_inlining(copy.graph_def)
        tracer.drop_compilation(copy.graph_def)
        return SavedModel(artifact, copy, runtime, tracer.session_config())

    def with_device_traits(signature: Signature) -> Signature:
        ops, runner = needed[signature.name].ops, runners[signature.name]
        if XLA_LAUNCH in ops:
            signature = replace(signature, trace=lambda inputs: tracer.trace(uncompiled().session, runner, inputs))
        is_slow = any(_COMPILED.fullmatch(op) or (gpu and _AUTOTUNED.fullmatch(op)) for op in ops)
        return replace(signature, slow_on_new_shapes=is_slow)

    signatures = tuple(
        with_device_traits(_signature(name, definitions[name], runners[name], model, graph, needed[name], lost, limits))
        for name in names
    )
    for runner in runners.values():
        runner.prepare()  # It refuses an op that has no kernel, even if no trial run gets as far as that op.
    return OpenedExport(SAVEDMODEL, artifact, signatures, {keys.TAGS: ",".join(tags)})


def _signature_names(meta_graph: Any, service: ServiceConfig) -> list[str]:
    present = sorted(name for name in meta_graph.signature_def if not name.startswith("__saved_model_"))
    if not present:
        raise UserError("it has no signature; export it with tf.saved_model.save(model, path, signatures=...)")
    chosen = [name for name in present if name in service.signatures or not service.signatures]
    if not chosen:
        raise UserError(f"it has no signature {service.signatures[0]!r}; choose among {', '.join(present)}")
    return chosen


def _tensors(ends: Mapping[str, Endpoint]) -> dict[str, str]:
    return {key: end.tensor for key, end in ends.items()}


def _dependencies(graph: Graph, session: Any, runners: Mapping[str, SignatureRunner]) -> dict[str, Dependencies]:
    """What each signature may run. Tells the graph of the boolean variables that none of them changes."""

    def scan() -> dict[str, Dependencies]:
        return {
            name: graph.dependencies(_tensors(runner.inputs).values(), _tensors(runner.outputs).values())
            for name, runner in runners.items()
        }

    for name, runner in runners.items():
        ends = (*runner.inputs.values(), *runner.outputs.values())
        if unknown := [end.tensor for end in ends if not graph.has(end.tensor)]:
            raise UserError(f"signature {name!r} names the tensor {unknown[0]!r}, which the graph lacks; {_REMEDY}")
        if not runner.outputs:
            raise UserError(f"signature {name!r} has no output; {_REMEDY}")
    needed = scan()
    changed = {name for one in needed.values() for name in one.changed}
    graph.flags = state.read_flags(session, graph.state_holders(), changed)
    return scan() if graph.flags else needed


def _lost_state(graph: Graph, session: Any, needed: Collection[Dependencies]) -> dict[str, str]:
    """The state that has no value after loading, and gets none from a request. Each with its cause and remedy."""
    used = {name for one in needed for name in one.used}.difference(*(one.initialised for one in needed))
    return state.find_uninitialised(session, {name: n for name, n in graph.state_holders().items() if name in used})


def _uncomputable(runner: SignatureRunner, graph: Graph, lost: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    for key, end in runner.outputs.items():
        required = graph.requirements(_tensors(runner.inputs).values(), [end.tensor])
        if names := required.state.intersection(lost):
            yield key, lost[min(names)]
        elif required.placeholders:
            cause = f"it needs the placeholder {min(required.placeholders)!r}, which is no input of the signature"
            yield key, f"{cause}; export it as an input, or give it a default"


def _dense_shapes(runner: SignatureRunner, graph: Graph, needed: Dependencies) -> dict[str, list[int]]:
    """The inputs that give the dense shape of a sparse tensor, with the sizes that the export declares.

    A signature may list the three parts of a `sparse_placeholder` as plain tensors. Its default then gives it away.
    """
    found = {}
    for key, end in runner.inputs.items():
        node = graph.default(end.tensor)
        is_vector = end.dtype == tf.int64 and node is not None and node.op == "Const" and len(end.shape or ()) == 1
        default = tf.make_ndarray(node.attr["value"].tensor).tolist() if is_vector else []
        if node_name(end.tensor) not in needed.consumed:
            continue
        if end.dense_shape is not None:
            found[key] = default or list(end.dense_shape)
        elif -1 in default and any("Sparse" in op for op in needed.ops):
            found[key] = default
    return found


def _signature(
    name: str,
    definition: Any,
    runner: SignatureRunner,
    model: SavedModel,
    graph: Graph,
    needed: Dependencies,
    lost: Mapping[str, str],
    export_limits: tuple[str, ...],
) -> Signature:
    fed, fetched = _tensors(runner.inputs), _tensors(runner.outputs)
    if python_ops := needed.ops & _PYTHON_OPS:
        raise UserError(f"signature {name!r} uses {min(python_ops)}, whose Python code is not in the export; {_REMEDY}")

    def specs(ends: Mapping[str, Endpoint], optional: set[str]) -> Iterator[TensorSpec]:
        for key, end in ends.items():
            dtype = model.session.graph.get_tensor_by_name(end.tensor).dtype.base_dtype.name
            if dtype not in DTYPES:
                raise UserError(
                    f"signature {name!r} has the {dtype} tensor {key!r}, which Triton cannot carry; {_REMEDY}"
                )
            yield TensorSpec(key, DTYPES[dtype], end.shape, key in optional, tensor=end.tensor)

    dense_shapes = _dense_shapes(runner, graph, needed)
    # `sparse_placeholder` makes the declared shape the default, -1 and all. Some kernels abort the process on that.
    unusable = {key for key, sizes in dense_shapes.items() if -1 in sizes}
    optional = {key for key, tensor in fed.items() if graph.default(tensor) is not None and key not in unusable}
    optional.update(definition.defaults)
    suspect = "Placeholder" in needed.ops or needed.used.intersection(lost)
    inputs, outputs = tuple(specs(runner.inputs, optional)), tuple(specs(runner.outputs, set()))
    defaults = tuple((key, definition.defaults[key].SerializeToString()) for key in sorted(definition.defaults))
    return Signature(
        name=name,
        method=definition.method_name or PREDICT_METHOD,
        inputs=inputs,
        outputs=outputs,
        runner=runner,
        trace=functools.partial(tracer.trace, model.session, runner),
        optimize=functools.partial(model.optimized_runner, name),
        identity=(graph.identity(fed, fetched), inputs, outputs, defaults),
        state_changed=needed.changed,
        state_used=needed.used,
        uncomputable=dict(_uncomputable(runner, graph, lost)) if suspect else {},
        suggested_inputs={key: np.maximum(sizes, 1) for key, sizes in dense_shapes.items() if sizes},
        narrowest_float=next(
            (t.name for t in (tf.bfloat16, tf.float16) if t.as_datatype_enum in needed.types), "float32"
        ),
        native_limits=(*export_limits, *_signature_limits(definition, inputs, outputs)),
        keeps_declared_shapes=True,
        parameters={keys.SIGNATURE: name},
    )


def _export_limits(tags: list[str], ops: Iterable[str]) -> Iterator[str]:
    """What keeps every signature off the native backend, which loads the graph as it was exported."""
    if len(tags) > 1:
        yield f"it takes one tag, and this MetaGraph has {','.join(tags)}"
    if lacking := sorted(op for op in ops if op in RETIRED_OPS or linked_package(op) or is_unknown(op)):
        yield f"it cannot run the op {lacking[0]}"


def _signature_limits(definition: Any, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> Iterator[str]:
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
