"""Adapts a servable to Triton's Python backend: its process, its requests, and its calls to the declared models."""

import codecs
import contextlib
import functools
import io
import json
import locale
import os
import re
import signal
import sys
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton
from numpy.typing import NDArray

from tritongate_core.contract import parameters, rows, shapes
from tritongate_core.manifest import own_methods

from ..deployment import Deployment
from ..runner import LoadError
from ..watchdog import Watchdog
from . import binding, loading
from .deadline import Deadline
from .models import ModelError
from .pipeline import StagePipeline

# Triton's texts for a model that is not loaded, or whose process has died. The error code is always INTERNAL, so the
# text is all we have. It must match as a whole, because a model's own error can quote a caller's input.
_MODEL_UNAVAILABLE = re.compile(
    r"(Model \S+ - Error when running inference: )?"
    r"(Failed for execute the inference request\. Model '[^']*' is not ready\.|Request for unknown model ?: .*)"
    r"|(Failed to process the request\(s\) for model (instance )?'[^']*', message: )?"
    r"Stub process ('[^']*' )?is not healthy\."
)


class ServableModel:
    """One of the servable's workers."""

    def __init__(self, deployment: Deployment, watchdog: Watchdog) -> None:
        self._watchdog = watchdog
        _normalize_process()
        manifest = deployment.manifest
        if manifest is None:
            raise LoadError("its config has no manifest; build the servable with `tritongate build`")
        bound = binding.Binding.loads(deployment.parameters[parameters.BINDING])
        directory = deployment.version_folder / binding.DIRECTORY / bound.parent
        registry = loading.load(directory, bound.name)
        own = own_methods(manifest.methods)
        built = {name: (m.inputs, m.outputs) for name, m in manifest.methods.items() if name in own}
        found = {name: (m.input_names, m.output_names) for name, m in registry.definition.methods.items()}
        if found != built or set(registry.definition.models) != set(bound.models):
            raise LoadError("the servable declares other methods or models than when it was built; build it again here")
        deadline = Deadline(manifest.policy.deadline_ms / 1000)
        result_width = int(deployment.config["output"][0]["dims"][0])
        self._pipeline = StagePipeline(registry, bound, functools.partial(infer, deadline), deadline, result_width)

    def execute(self, requests: list[Any]) -> list[Any]:
        try:
            tables = [request.inputs()[0].as_numpy().tolist() for request in requests]
            instances = [row for table in tables for row in table]
            answers = np.array(self._watchdog.run(0, self._pipeline.answer, instances), object)
        except BaseException as error:  # Triton can crash if `execute` raises.
            text = f"the servable's worker failed: {error!a}"
            return [triton.InferenceResponse(error=triton.TritonError(text)) for _ in requests]
        responses, start = [], 0
        for table in tables:
            results = triton.Tensor(rows.OUTPUT, answers[start : start + len(table)])
            responses.append(triton.InferenceResponse([results]))
            start += len(table)
        return responses


def infer(deadline: Deadline, graph: binding.BoundGraph, arrays: list[NDArray[Any]]) -> list[NDArray[Any]]:
    """Call a declared model. Triton does not batch it: `models` has already made the batch."""
    tensors, envelope = [], {}
    for port, array in zip(graph.inputs, arrays, strict=True):
        # A model that we did not build reads no envelope, so it gets the array's own shape.
        declared = port.tensor_shape if port.type else array.shape
        if declared is None:
            envelope[port.name] = array.shape
        sent = array.reshape(shapes.sent_shape(declared, array.shape, batched=False))
        tensors.append(triton.Tensor(port.name, sent))
    options = {"parameters": {parameters.ENVELOPE: json.dumps(envelope)}} if envelope else {}
    request = triton.InferenceRequest(
        model_name=graph.model,
        inputs=tensors,
        requested_output_names=[port.name for port in graph.outputs],
        preferred_memory=triton.PreferredMemory(triton.TRITONSERVER_MEMORY_CPU, 0),
        **options,
    )
    response = deadline.call_uninterrupted(request.exec)
    if response.has_error():
        text = response.error().message()
        unavailable = _MODEL_UNAVAILABLE.fullmatch(text) is not None
        raise ModelError(f"Model {graph.model} failed: {text}", unavailable=unavailable)
    # Copied, because Triton frees the response's shared memory.
    outputs = {tensor.name(): tensor.as_numpy().copy() for tensor in response.output_tensors()}
    received = [(port, outputs[port.name]) for port in graph.outputs]
    return [y.reshape(shapes.received_shape(port.tensor_shape, y.shape, batched=False)) for port, y in received]


def _normalize_process() -> None:
    """Undo the ways in which Triton's Python process differs from the ordinary one that servables expect."""
    _use_utf8()
    _free_module_name_model()
    # Triton's process ignores SIGTERM. If children inherited that, multiprocessing could not terminate its workers.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))


def _free_module_name_model() -> None:
    """Triton imports the backend as `model`, which is also what many servables call a module of their own."""
    if entry := sys.modules.pop("model", None):
        folder = Path(entry.__file__ or "").parent
        sys.path[:] = [path for path in sys.path if Path(path) != folder]


def _use_utf8() -> None:
    """Use UTF-8 for `open`, `print` and file names. Triton always starts Python in the C locale."""
    for name in ("", "C.UTF-8"):
        if codecs.lookup(locale.getencoding()).name == "ascii":
            with contextlib.suppress(locale.Error):
                locale.setlocale(locale.LC_CTYPE, name)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)
    if sys.getfilesystemencoding() == "ascii":
        # The file system encoding cannot change after start-up, but its error handler can be replaced.
        handler = sys.getfilesystemencodeerrors()
        original = codecs.lookup_error(handler)

        def as_utf8(error: Any) -> tuple[str | bytes, int]:
            if isinstance(error, UnicodeEncodeError) and error.encoding == "ascii":
                return error.object[error.start : error.end].encode("utf-8", handler), error.end
            return original(error)

        codecs.register_error(handler, as_utf8)
