"""Runs a SavedModel's signatures in a TensorFlow session."""

from __future__ import annotations

import math
import re
from collections.abc import Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from tensorflow.core.protobuf import config_pb2, rewriter_config_pb2

from tritongate_core.contract import parameters as keys
from tritongate_core.tensor import NUMPY_DTYPES, Arrays, Tensor, to_array

from .runner import InputRejectedError, LoadError, ModelFaultError, Runtime, end_process_if_gpu_is_lost
from .tensorflow_callables import Callables
from .tensorflow_graph import all_nodes, endpoints, error_text, read_meta_graph
from .tensorflow_loader import make_loadable, open_session
from .tensorflow_ops import raise_if_kernel_is_missing
from .tensorflow_strings import StringDecoder

# Kernels object to values and shapes under all of these: DataLoss to a corrupt string, NotFound to a path,
# Unimplemented to a rank, and Aborted is oneDNN's. Any other code is the server's.
_REJECTIONS = (
    tf.errors.InvalidArgumentError,
    tf.errors.OutOfRangeError,
    tf.errors.DataLossError,
    tf.errors.NotFoundError,
    tf.errors.UnimplementedError,
    tf.errors.AbortedError,
)
# TensorFlow tells the faults below from a caller's only by their text. On a GPU, that follows a header.
_HEADER = r"(?:\d+ root error\(s\) found\.\s+\(0\) [A-Z_a-z ]+: +)?"
_MODEL_FAULT = re.compile(
    _HEADER + r"(?:You must feed a value for placeholder|Could not find variable|Attempting to use uninitialized value"
    r"|Table not initialized|(?:Resource|Container) \S+ does not exist|GetNext\(\) failed because the iterator)"
)
_HOST_FAULT = re.compile(
    _HEADER + r"(?:No algorithm worked|DNN library|No registered '\w+' OpKernel|No OpKernel was registered"
    r"|Cannot assign a device|Operation received an exception:.*could not (?:allocate|create a memory))"
)


def load(path: Path, runtime: Runtime, parameters: Mapping[str, str]) -> SavedModel:
    return SavedModel(path, read_meta_graph(path, parameters.get(keys.TAGS, "serve").split(",")), runtime)


class SavedModel:
    """A loaded MetaGraph."""

    def __init__(self, path: Path, meta_graph: Any, runtime: Runtime, config: Any = None) -> None:
        make_loadable(meta_graph, runtime)
        # TensorFlow's default is on. The switch is for the whole process, and each model has its own.
        tf.config.experimental.enable_tensor_float_32_execution(runtime.tf32)
        self._on_gpu = runtime.gpu is not None
        session_config = _session_config(runtime)
        if config is not None:
            session_config.MergeFrom(config)
        for node in all_nodes(meta_graph.graph_def):
            node.device = ""  # Triton chooses the device, whatever the graph was pinned to in training.
        self._signatures = meta_graph.signature_def
        self.session = open_session(path, meta_graph, session_config)

    def runner(self, signature: str, *, stateless: bool = False) -> SignatureRunner:
        if signature not in self._signatures:
            raise LoadError(f"it has no signature {signature!r}; it has {', '.join(sorted(self._signatures))}")
        return SignatureRunner(self.session, self._signatures[signature], stateless=stateless, on_gpu=self._on_gpu)


class SignatureRunner:
    """One signature, run through session callables, which cost a fifth of `Session.run`."""

    def __init__(self, session: Any, signature: Any, *, stateless: bool, on_gpu: bool) -> None:
        self.inputs = endpoints(signature.inputs)
        self.outputs = endpoints(signature.outputs)
        self._tensors = {name: end.tensor for name, end in self.inputs.items()}
        self._defaults = {name: tf.make_ndarray(value) for name, value in signature.defaults.items()}
        # bfloat16 travels as float32, and the quantized types as plain integers.
        types = {name: np.dtype(end.dtype.as_numpy_dtype) for name, end in self.inputs.items() if end.dtype}
        self._casts = {name: dtype for name, dtype in types.items() if dtype not in NUMPY_DTYPES}
        self._dense_shapes = [name for name, end in self.inputs.items() if end.dense_shape is not None]
        self._on_gpu = on_gpu
        self._session, self._stateless = session, stateless
        self._callables = Callables(session, may_fetch_more=stateless)
        self._decoding: tuple[StringDecoder, Callables] | None = None
        self._takes_tensors = False

    def decode_strings(self) -> None:
        """From now on, take each string input as a Tensor, and decode it inside the graph where that is possible."""
        self._takes_tensors = True
        strings = [end for end in self.inputs.values() if end.dtype == tf.string]
        ranks = {end.tensor: None if end.shape is None else len(end.shape) for end in strings}
        if ranks and not any(end.tensor in ranks for end in self.outputs.values()):
            decoder = StringDecoder(self._session.graph, ranks)
            callables = Callables(self._session, may_fetch_more=self._stateless, connections=decoder.connections)
            self._decoding = decoder, callables

    def prepare(self) -> None:
        try:
            feeds = tuple(dict.fromkeys(self._tensors.values()))
            fetches = self._fetches(self.outputs, feeds)
            if self._decoding:
                self._decoding[1].prepare(self._decoding[0].feed_names(feeds), fetches)
            else:
                self._callables.prepare(feeds, fetches)
        except tf.errors.OpError as error:  # The first call will report any other error.
            raise_if_kernel_is_missing(error)

    def run(self, inputs: Mapping[str, NDArray[Any]], outputs: Sequence[str]) -> Arrays:
        for name in self._dense_shapes:
            if name in inputs:
                _check_dense_shape(name, inputs[name].ravel().tolist())
        values, callables = self.feeds(inputs), self._callables
        if self._decoding and (encoded := self._decoding[0].encode(values)):
            values, callables = encoded, self._decoding[1]
        elif self._takes_tensors:
            values = {name: to_array(value) if isinstance(value, Tensor) else value for name, value in values.items()}
        if fetches := self._fetches(outputs, values):
            try:
                values.update(callables.run(values, fetches))
            except tf.errors.OpError as error:
                raise blame(error, on_gpu=self._on_gpu) from error
            except UnicodeDecodeError as error:  # TensorFlow's message quoted a binary input.
                raise InputRejectedError(error_text(error.object.decode(errors="replace"))) from error
        return {name: _to_triton(values[self.outputs[name].tensor]) for name in outputs}

    def feeds(self, inputs: Mapping[str, NDArray[Any]]) -> dict[str, Any]:
        """The inputs by graph tensor name, with the signature's defaults filled in."""
        given = {**self._defaults, **inputs}
        given |= {name: given[name].astype(dtype) for name, dtype in self._casts.items() if name in given}
        return {tensor: given[name] for name, tensor in self._tensors.items() if name in given}

    def _fetches(self, outputs: Iterable[str], feeds: Container[str]) -> tuple[str, ...]:
        """A callable refuses a tensor that is fetched twice, or both fed and fetched."""
        return tuple(sorted({tensor for name in outputs if (tensor := self.outputs[name].tensor) not in feeds}))


def blame(error: Any, *, on_gpu: bool) -> Exception:
    """Our error for one of TensorFlow's. It is the caller's only if other values or shapes could succeed."""
    message = error_text(error)
    if _MODEL_FAULT.match(message):
        return ModelFaultError(message)
    if isinstance(error, _REJECTIONS) and not _HOST_FAULT.match(message):
        return InputRejectedError(message)
    if on_gpu:
        end_process_if_gpu_is_lost(error)
    return RuntimeError(message)


def _check_dense_shape(name: str, sizes: Sequence[int]) -> None:
    """Some sparse kernels abort the process instead of rejecting it."""
    if min(sizes, default=0) < 0 or math.prod(filter(None, sizes)) >= 1 << 63:
        raise InputRejectedError(f"input {name!r} is {sizes[:8]}, which is no tensor's shape; send the real sizes")


def _to_triton(value: Any) -> NDArray[Any]:
    array = np.asarray(value, dtype=object if isinstance(value, bytes) else None)
    if array.dtype.kind != "V":
        return array
    return array[array.dtype.names[0]] if array.dtype.names else array.astype(np.float32)


def _session_config(runtime: Runtime) -> Any:
    config = config_pb2.ConfigProto(allow_soft_placement=True, intra_op_parallelism_threads=runtime.threads)
    # Threads that spin while they wait for an op take the cores that Triton and the gateway need.
    config.experimental.disable_thread_spinning = True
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
