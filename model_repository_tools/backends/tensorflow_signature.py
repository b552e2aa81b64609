"""Runs one signature in a TensorFlow session, and says whose fault a failure is."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tritongate_core.tensor import NUMPY_DTYPES, Arrays, Tensor, to_array

from .runner import InputRejectedError, ModelFaultError, end_process_if_gpu_is_lost, gpu_memory_advice
from .tensorflow_callables import Callables
from .tensorflow_graph import Endpoint, error_text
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


class SignatureRunner:
    """One signature, run through session callables, which cost a fifth of `Session.run`."""

    def __init__(
        self,
        session: Any,
        inputs: Mapping[str, Endpoint],
        outputs: Mapping[str, Endpoint],
        defaults: Arrays,
        *,
        stateless: bool,
        on_gpu: bool,
        inline: bool = False,
    ) -> None:
        self.inputs, self.outputs, self._defaults = inputs, outputs, defaults
        self._tensors = {name: end.tensor for name, end in self.inputs.items()}
        # bfloat16 travels as float32, and the quantized types as plain integers.
        types = {name: np.dtype(end.dtype.as_numpy_dtype) for name, end in self.inputs.items() if end.dtype}
        self._casts = {name: dtype for name, dtype in types.items() if dtype not in NUMPY_DTYPES}
        self._dense_shapes = [name for name, end in self.inputs.items() if end.dense_shape is not None]
        self._on_gpu = on_gpu
        self._session, self._stateless = session, stateless
        self._make_callables = functools.partial(Callables, session, may_fetch_more=stateless, inline=inline)
        self._callables = self._make_callables()
        self._decoding: tuple[StringDecoder, Callables] | None = None
        self._takes_tensors = False

    def on(
        self, inputs: Mapping[str, Endpoint], outputs: Mapping[str, Endpoint], *, inline: bool = False
    ) -> SignatureRunner:
        """The same signature on other tensors of the session, with no defaults."""
        return SignatureRunner(
            self._session, inputs, outputs, {}, stateless=self._stateless, on_gpu=self._on_gpu, inline=inline
        )

    def decode_strings(self, *, is_rewritten: bool = False) -> None:
        """From now on, take each string input as a Tensor, and decode it inside the graph where that is possible."""
        self._takes_tensors = True
        strings = [end for end in self.inputs.values() if end.dtype == tf.string]
        ranks = {end.tensor: None if end.shape is None else len(end.shape) for end in strings}
        if ranks and not any(end.tensor in ranks for end in self.outputs.values()):
            decoder = StringDecoder(self._session.graph, ranks, is_rewritten=is_rewritten)
            self._decoding = decoder, self._make_callables(connections=decoder.connections)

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
        message = gpu_memory_advice(error) or message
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
