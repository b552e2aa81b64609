"""Runs a SavedModel in a TensorFlow session.

The model is loaded as TensorFlow Serving loads it: import the graph, restore the variables, run the init
op. Python's own loaders also rebuild collections and objects, which fails on some TensorFlow 1 exports.
"""

from __future__ import annotations

import contextlib
import re
import tempfile
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from tensorflow.core.protobuf import config_pb2, rewriter_config_pb2
from tensorflow.python.saved_model import loader_impl

from tritongate_core.contract import parameters as keys
from tritongate_core.tensor import NUMPY_DTYPES, Arrays

from .runner import InputRejectedError, LoadError, Runtime, import_packages
from .tensorflow_callables import Callables
from .tensorflow_graph import all_nodes, endpoints, init_op, missing_ops, read_meta_graph

_SERVER_FAULTS = (tf.errors.ResourceExhaustedError, tf.errors.InternalError, tf.errors.UnavailableError)
_NODE_TAGS = re.compile(r"\s*\[\[.*?\]\]|\{\{function_node .*?\}\}\s*", re.DOTALL)


def load(path: Path, runtime: Runtime, parameters: Mapping[str, str]) -> SavedModel:
    return SavedModel(path, read_meta_graph(path, parameters.get(keys.TAGS, "serve").split(",")), runtime)


class SavedModel:
    """A loaded MetaGraph."""

    def __init__(self, path: Path, meta_graph: Any, runtime: Runtime, config: Any = None) -> None:
        _register_ops(meta_graph.graph_def, runtime)
        session_config = _session_config(runtime)
        if config is not None:
            session_config.MergeFrom(config)
        for node in all_nodes(meta_graph.graph_def):
            node.device = ""  # Triton chooses the device, whatever the graph was pinned to in training.
        self._signatures = meta_graph.signature_def
        try:
            with tf.Graph().as_default() as graph:
                tf.import_graph_def(meta_graph.graph_def, name="")
                self.session = tf.compat.v1.Session(graph=graph, config=session_config)
                self._restore(path, meta_graph)
        except (tf.errors.OpError, ValueError, KeyError) as error:
            raise LoadError(
                f"TensorFlow {tf.__version__} cannot load it: {_message(error)}. "
                "Check that the export is complete, with its variables and assets folders"
            ) from error

    def _restore(self, path: Path, meta_graph: Any) -> None:
        assets = loader_impl.get_asset_tensors(str(path), meta_graph)
        saver = meta_graph.saver_def
        checkpoint = path / "variables" / "variables"
        has_variables = any(node.op in ("VarHandleOp", "VariableV2", "Variable") for node in meta_graph.graph_def.node)
        if saver.restore_op_name and (has_variables or checkpoint.with_suffix(".index").exists()):
            with _without_glob_characters(checkpoint) as name:
                self.session.run(saver.restore_op_name, {**assets, saver.filename_tensor_name: str(name)})
        if init := init_op(meta_graph):
            self.session.run(init, assets)

    def runner(self, signature: str, *, stateless: bool = False) -> SignatureRunner:
        if signature not in self._signatures:
            raise LoadError(f"it has no signature {signature!r}; it has {', '.join(sorted(self._signatures))}")
        return SignatureRunner(self.session, self._signatures[signature], stateless=stateless)


class SignatureRunner:
    """One signature, run through session callables, which cost a fifth of `Session.run`."""

    def __init__(self, session: Any, signature: Any, *, stateless: bool) -> None:
        self.inputs = endpoints(signature.inputs)
        self.outputs = endpoints(signature.outputs)
        self._tensors = {name: end.tensor for name, end in self.inputs.items()}
        self._defaults = {name: tf.make_ndarray(value) for name, value in signature.defaults.items()}
        # bfloat16 travels as float32, and the quantized types as plain integers.
        types = {name: np.dtype(end.dtype.as_numpy_dtype) for name, end in self.inputs.items() if end.dtype}
        self._casts = {name: dtype for name, dtype in types.items() if dtype not in NUMPY_DTYPES}
        self._callables = Callables(session, may_fetch_more=stateless)

    def prepare(self) -> None:
        with contextlib.suppress(tf.errors.OpError):  # The first call will report it.
            feeds = tuple(dict.fromkeys(self._tensors.values()))
            self._callables.prepare(feeds, self._fetches(self.outputs, feeds))

    def run(self, inputs: Mapping[str, NDArray[Any]], outputs: Sequence[str]) -> Arrays:
        values = self.feeds(inputs)
        if fetches := self._fetches(outputs, values):
            try:
                values.update(self._callables.run(values, fetches))
            except _SERVER_FAULTS:
                raise
            except tf.errors.OpError as error:
                raise InputRejectedError(_message(error)) from error
            except UnicodeDecodeError as error:  # TensorFlow's message quoted a binary input.
                raise InputRejectedError(_NODE_TAGS.sub("", error.object.decode(errors="replace"))) from error
        return {name: _to_triton(values[self.outputs[name].tensor]) for name in outputs}

    def feeds(self, inputs: Mapping[str, NDArray[Any]]) -> dict[str, Any]:
        """The inputs by graph tensor name, with the signature's defaults filled in."""
        given = {**self._defaults, **inputs}
        given |= {name: given[name].astype(dtype) for name, dtype in self._casts.items() if name in given}
        return {tensor: given[name] for name, tensor in self._tensors.items() if name in given}

    def _fetches(self, outputs: Iterable[str], feeds: Container[str]) -> tuple[str, ...]:
        """A callable refuses a tensor that is fetched twice, or both fed and fetched."""
        return tuple(sorted({tensor for name in outputs if (tensor := self.outputs[name].tensor) not in feeds}))


@contextlib.contextmanager
def _without_glob_characters(checkpoint: Path) -> Iterator[Path]:
    """TensorFlow reads a checkpoint's path both as a glob and as a literal name, so it cannot be escaped."""
    if not re.search(r"[*?[\\]", str(checkpoint)):
        yield checkpoint
        return
    with tempfile.TemporaryDirectory() as folder:
        link = Path(folder, "variables")
        link.symlink_to(checkpoint.parent.absolute())
        yield link / checkpoint.name


def _to_triton(value: Any) -> NDArray[Any]:
    array = np.asarray(value, dtype=object if isinstance(value, bytes) else None)
    if array.dtype.kind != "V":
        return array
    return array[array.dtype.names[0]] if array.dtype.names else array.astype(np.float32)


def _message(error: Exception) -> str:
    return _NODE_TAGS.sub("", getattr(error, "message", str(error)).split("\n\nOriginal stack trace")[0]).strip()


def _register_ops(graph_def: Any, runtime: Runtime) -> None:
    import_packages(runtime.packages)
    for library in runtime.op_libraries:
        try:
            tf.load_op_library(library)
        except tf.errors.OpError as error:
            raise LoadError(
                f"the op library {library} cannot be loaded ({error.message}); build it for TensorFlow {tf.__version__}"
            ) from error
    if missing := missing_ops(graph_def):
        raise LoadError(
            f"it uses the op {', '.join(missing)}, which TensorFlow {tf.__version__} does not have; name the "
            "library or package that provides it (op_libraries or packages in the YAML), or export without it"
        )


def _session_config(runtime: Runtime) -> Any:
    config = config_pb2.ConfigProto(allow_soft_placement=True, intra_op_parallelism_threads=runtime.threads)
    if runtime.gpu is None:
        config.device_count["GPU"] = 0
        return config
    if runtime.gpu >= len(tf.config.list_physical_devices("GPU")):
        raise LoadError(
            f"Triton assigned GPU {runtime.gpu}, but TensorFlow cannot use it; "
            "install tensorflow[and-cuda], or build with --device cpu"
        )
    if runtime.tensorrt:
        raise LoadError("TensorRT for a SavedModel needs Triton's native TensorFlow backend; build without --tensorrt")
    config.gpu_options.visible_device_list = str(runtime.gpu)
    config.gpu_options.allow_growth = True
    if runtime.mixed_precision:
        config.graph_options.rewrite_options.auto_mixed_precision = rewriter_config_pb2.RewriterConfig.ON
    return config
