"""Opens a TensorFlow SavedModel."""

import functools
from collections.abc import Iterator, Mapping, Sequence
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
from model_repository_tools.formats.savedmodel.graph import Dependencies, Graph
from model_repository_tools.row_check.savedmodel import tracer
from model_repository_tools.row_check.trace import Trace
from model_repository_tools.sources.service import ServiceConfig
from tritongate_core.contract import parameters as keys
from tritongate_core.errors import UserError
from tritongate_core.files import link_tree
from tritongate_core.manifest import PREDICT_METHOD, TensorSpec
from tritongate_core.model_formats import SAVEDMODEL
from tritongate_core.tensor import DTYPES, TRITON_DTYPES, Arrays

_PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
_COMPILED = {"XlaLaunch", "XlaCallModule"}
_AUTOTUNED = {"Conv", "Conv2D", "Conv3D", "Conv2DBackpropInput", "Conv3DBackpropInput", "Conv3DBackpropInputV2"}
"""cuDNN tries its algorithms for these on each new shape."""
_REMEDY = "export it without that, or serve only the other signatures with --signature"
_Specs = Sequence[TensorSpec]


def open_export(path: Path, service: ServiceConfig, folder: Path) -> OpenedExport:
    export = _Export(path, service, folder / SAVEDMODEL.filename)
    signatures = tuple(map(export.signature, export.runners))
    for runner in export.runners.values():
        runner.prepare()  # It refuses an op that has no kernel, even if no trial run gets as far as that op.
    return OpenedExport(SAVEDMODEL, export.artifact, signatures, {keys.TAGS: ",".join(export.tags)})


class _Export:
    """A loaded SavedModel, and what its graph shows about the signatures that are served."""

    def __init__(self, path: Path, service: ServiceConfig, artifact: Path) -> None:
        self.artifact, self._service, self._gpu = artifact, service, service.device == "gpu"
        meta_graph = read_meta_graph(path, service.tags, gpu=self._gpu)
        names = _signature_names(meta_graph, service)
        link_tree(path, artifact)
        self.tags, self._definitions = sorted(meta_graph.meta_info_def.tags), meta_graph.signature_def
        self._exported_ops = used_ops(meta_graph.graph_def)  # Loading drops some, and replaces others.
        self._model = self._load(meta_graph)
        self._graph = Graph(meta_graph.graph_def)
        self.runners = {name: self._model.runner(name) for name in names}
        holders, self._needed = self._graph.state_holders(), self._dependencies()
        changed = {name for one in self._needed.values() for name in one.changed}
        if flags := state.read_flags(self._model.session, holders, changed):
            self._graph.flags = flags
            self._needed = self._dependencies()
        needed = self._needed.values()
        used = {name for one in needed for name in one.used}.difference(*(one.initialised for one in needed))
        self._lost = state.find_uninitialised(self._model.session, {name: holders[name] for name in used & {*holders}})
        """The state that has no value after loading, and gets none from a request. Each with its cause and remedy."""

    def _load(self, meta_graph: Any) -> SavedModel:
        # Some ops have only GPU kernels, so a build for a GPU uses one if there is one.
        device = 0 if self._gpu and tf.config.list_physical_devices("GPU") else None
        runtime = Runtime(device, op_libraries=self._service.op_libraries, packages=self._service.packages)
        tracer.allow_inlining(meta_graph.graph_def)
        return SavedModel(self.artifact, meta_graph, runtime, tracer.session_config())

    @functools.cached_property
    def _uncompiled(self) -> SavedModel:
        """A second copy, only to trace. Every other run of the build compiles, as the backend's will."""
        meta_graph = read_meta_graph(self.artifact, self._service.tags, gpu=self._gpu)
        tracer.drop_compilation(meta_graph.graph_def)
        return self._load(meta_graph)

    def _dependencies(self) -> dict[str, Dependencies]:
        """What each signature may run."""
        needed = {}
        for name, runner in self.runners.items():
            fed, fetched = _tensors(runner.inputs).values(), _tensors(runner.outputs).values()
            if unknown := [tensor for tensor in (*fed, *fetched) if not self._graph.has(tensor)]:
                raise _refusal(name, f"names the tensor {unknown[0]!r}, which the graph lacks")
            if not fetched:
                raise _refusal(name, "has no output")
            needed[name] = self._graph.dependencies(fed, fetched)
        return needed

    def signature(self, name: str) -> Signature:
        definition, runner, needed = self._definitions[name], self.runners[name], self._needed[name]
        fed, fetched = _tensors(runner.inputs), _tensors(runner.outputs)
        if python_ops := needed.ops & _PYTHON_OPS:
            raise _refusal(name, f"uses {min(python_ops)}, whose Python code is not in the export")

        def specs(ends: Mapping[str, Endpoint], optional: set[str]) -> Iterator[TensorSpec]:
            for key, end in ends.items():
                dtype = self._model.session.graph.get_tensor_by_name(end.tensor).dtype.base_dtype.name
                if dtype not in DTYPES:
                    raise _refusal(name, f"has the {dtype} tensor {key!r}, which Triton cannot carry")
                yield TensorSpec(key, DTYPES[dtype], end.shape, key in optional, tensor=end.tensor)

        def trace(inputs: Arrays) -> Trace:
            return tracer.trace((self._uncompiled if needed.has_jit_compile else self._model).session, runner, inputs)

        dense_shapes = _dense_shapes(runner, self._graph, needed)
        # `sparse_placeholder` makes the declared shape the default, -1 and all. Some kernels abort the process on that.
        unusable = {key for key, sizes in dense_shapes.items() if -1 in sizes}
        optional = {key for key, tensor in fed.items() if self._graph.default(tensor) is not None} - unusable
        optional.update(definition.defaults)
        inputs, outputs = tuple(specs(runner.inputs, optional)), tuple(specs(runner.outputs, set()))
        suspect = "Placeholder" in needed.ops or needed.used.intersection(self._lost)
        defaults = tuple((key, definition.defaults[key].SerializeToString()) for key in sorted(definition.defaults))
        narrow_floats = (dtype.name for dtype in (tf.bfloat16, tf.float16) if dtype.as_datatype_enum in needed.types)
        slow_ops = _COMPILED | _AUTOTUNED if self._gpu else _COMPILED
        return Signature(
            name=name,
            method=definition.method_name or PREDICT_METHOD,
            inputs=inputs,
            outputs=outputs,
            runner=runner,
            trace=trace,
            optimize=functools.partial(self._model.optimized_runner, name),
            identity=(self._graph.identity(fed, fetched), inputs, outputs, defaults),
            state_changed=needed.changed,
            state_used=needed.used,
            uncomputable=dict(self._uncomputable(runner)) if suspect else {},
            suggested_inputs={key: np.maximum(sizes, 1) for key, sizes in dense_shapes.items() if sizes},
            narrowest_float=next(narrow_floats, "float32"),
            slow_on_new_shapes=needed.has_jit_compile or bool(needed.ops & slow_ops),
            native_limits=tuple(self._native_limits(definition, inputs, outputs)),
            keeps_declared_shapes=True,
            parameters={keys.SIGNATURE: name},
        )

    def _uncomputable(self, runner: SignatureRunner) -> Iterator[tuple[str, str]]:
        """Something counts as needed only if it is so both when every unknown condition is true, and when none is."""
        fed = _tensors(runner.inputs).values()
        for key, end in runner.outputs.items():
            one, other = (self._graph.dependencies(fed, [end.tensor], guess) for guess in (True, False))
            if names := one.state_read() & other.state_read() & self._lost.keys():
                yield key, self._lost[min(names)]
            elif names := one.placeholders() & other.placeholders():
                cause = f"it needs the placeholder {min(names)!r}, which is no input of the signature"
                yield key, f"{cause}; export it as an input, or give it a default"

    def _native_limits(self, definition: Any, inputs: _Specs, outputs: _Specs) -> Iterator[str]:
        """What keeps a signature off the native backend, which loads the whole graph as it was exported."""
        if len(self.tags) > 1:
            yield f"it takes one tag, and this MetaGraph has {','.join(self.tags)}"
        if lacking := [op for op in self._exported_ops if op in RETIRED_OPS or linked_package(op) or is_unknown(op)]:
            yield f"it cannot run the op {lacking[0]}"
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


def _refusal(signature: str, cause: str) -> UserError:
    return UserError(f"signature {signature!r} {cause}; {_REMEDY}")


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


def _dense_shapes(runner: SignatureRunner, graph: Graph, needed: Dependencies) -> dict[str, list[int]]:
    """The inputs that give the dense shape of a sparse tensor, with the sizes that the export declares.

    A signature may list the three parts of a `sparse_placeholder` as plain tensors. Its default then gives it away.
    """
    found, consumed = {}, needed.consumed()
    for key, end in runner.inputs.items():
        node = graph.default(end.tensor)
        is_vector = end.dtype == tf.int64 and node is not None and node.op == "Const" and len(end.shape or ()) == 1
        default = tf.make_ndarray(node.attr["value"].tensor).tolist() if is_vector else []
        if node_name(end.tensor) not in consumed:
            continue
        if end.dense_shape is not None:
            found[key] = default or list(end.dense_shape)
        elif -1 in default and any("Sparse" in op for op in needed.ops):
            found[key] = default
    return found
