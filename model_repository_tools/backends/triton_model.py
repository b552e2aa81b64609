"""Triton's side of the backends that run a graph: reads the config, unpacks requests and packs replies."""

from __future__ import annotations

import base64
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from .batch import Job, run_batch
from .runner import (
    ENVELOPE_PARAMETER,
    MANIFEST_PARAMETER,
    NEVER_EMPTY_PARAMETER,
    PACKAGES_PARAMETER,
    SIGNATURE_PARAMETER,
    TAGS_PARAMETER,
    THREADS_PARAMETERS,
    Arrays,
    InputRejectedError,
    Runner,
    Runtime,
)


class TritonPythonModel:
    """The class that Triton's Python backend instantiates, once per model instance."""

    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        parameters = {key: value["string_value"] for key, value in config.get("parameters", {}).items()}
        self._runner = _open(config, parameters, args)
        self._batched = config["max_batch_size"] > 0
        self._outputs = tuple(sorted(output["name"] for output in config["output"]))
        self._reshaped_outputs = {out["name"] for out in config["output"] if out.get("reshape") == {"shape": []}}
        # Triton has no rank 0: a scalar travels as [1], and the manifest says which tensors those are.
        manifest = json.loads(parameters.get(MANIFEST_PARAMETER, "{}"))
        self._scalar_inputs = {spec["name"] for spec in manifest.get("inputs", []) if spec["shape"] == []}
        self._scalar_outputs = {spec["name"] for spec in manifest.get("outputs", []) if spec["shape"] == []}

    def execute(self, requests: list[Any]) -> list[Any]:
        unpacked: list[Job | Exception] = []
        for request in requests:
            try:
                unpacked.append(self._unpack(request))
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                unpacked.append(InputRejectedError(f"{ENVELOPE_PARAMETER} does not fit the inputs: {error}"))
        results = iter(run_batch(self._runner, [job for job in unpacked if isinstance(job, Job)]))
        return [
            self._pack(next(results), _with_shape if isinstance(job, _AsGiven) else self._declared)
            if isinstance(job, Job)
            else _refusal(job)
            for job in unpacked
        ]

    def _unpack(self, request: Any) -> Job:
        inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        for name in self._scalar_inputs.intersection(inputs):
            inputs[name] = inputs[name].reshape(())
        parameters = request.parameters()
        envelope = json.loads(json.loads(parameters)[ENVELOPE_PARAMETER]) if ENVELOPE_PARAMETER in parameters else {}
        kind = Job
        for name, entry in envelope.items():
            inputs[name] = _restore(inputs[name], entry)
            kind = _AsGiven if isinstance(entry, dict) else kind
        outputs = tuple(sorted(request.requested_output_names())) or self._outputs
        return kind(inputs, outputs, mergeable=self._batched and not envelope)

    def _pack(self, result: Arrays | Exception, shaped: Callable[[str, Any], Any]) -> Any:
        if isinstance(result, Exception):
            return _refusal(result)
        try:
            return triton.InferenceResponse([triton.Tensor(name, shaped(name, a)) for name, a in result.items()])
        except Exception as error:  # Triton can crash if `execute` raises.
            return _refusal(error)

    def _declared(self, name: str, array: Any) -> Any:
        if name in self._reshaped_outputs and array.ndim != 1:  # Triton would relabel it [N, 1] without looking.
            raise ValueError(f"output {name!r} is declared with rank 1, but has shape {list(array.shape)}")
        return array.reshape(1) if name in self._scalar_outputs and not array.ndim else array


class _AsGiven(Job):
    """A request whose inputs do not have their declared shapes, so its outputs may not either."""


def _with_shape(_name: str, array: Any) -> Any:
    """Flat, after its rank and sizes as int64. Among strings, those bytes are one more string."""
    shape = np.array([array.ndim, *array.shape], "<i8")
    head = np.array([shape.tobytes()], object) if array.dtype == object else shape.view(array.dtype)
    return np.concatenate([head, array.reshape(-1)])


def _refusal(error: Exception) -> Any:
    code = triton.TritonError.INVALID_ARG if isinstance(error, InputRejectedError) else triton.TritonError.INTERNAL
    text = (str(error) or type(error).__name__).encode(errors="replace").decode()
    return triton.InferenceResponse(error=triton.TritonError(text, code))


def _restore(array: Any, entry: Any) -> Any:
    """An entry of the envelope is the input's true shape, or that with the values which the input stands in for."""
    if isinstance(entry, list):
        return array.reshape(-1)[: math.prod(entry)].reshape(entry)
    data = base64.b64decode(entry["b64"])
    values = triton.deserialize_bytes_tensor(data) if array.dtype == object else np.frombuffer(data, array.dtype)
    return values.reshape(entry["shape"])


def _open(config: dict[str, Any], parameters: dict[str, str], args: dict[str, str]) -> Runner:
    runtime = _runtime(config, parameters, args)
    folder = Path(args["model_repository"], args["model_version"])
    filename = config.get("default_model_filename")
    if config["backend"] == "tensorflow":
        from .tensorflow_graph import read_meta_graph
        from .tensorflow_runner import SavedModel

        path = folder / (filename or "model.savedmodel")
        meta_graph = read_meta_graph(path, parameters.get(TAGS_PARAMETER, "serve").split(","))
        return SavedModel(path, meta_graph, runtime).runner(parameters.get(SIGNATURE_PARAMETER, "serving_default"))
    if config["backend"] == "mindir":
        from .mindir_runner import MindirRunner

        return MindirRunner(folder / (filename or "model.mindir"), runtime)
    from .onnxruntime_runner import OnnxRunner

    path = folder / (filename or "model.onnx")
    return OnnxRunner(path / "model.onnx" if path.is_dir() else path, runtime)


def _runtime(config: dict[str, Any], parameters: dict[str, str], args: dict[str, str]) -> Runtime:
    listed = config.get("optimization", {}).get("execution_accelerators", {}).get("gpu_execution_accelerator", [])
    accelerators = {entry["name"]: entry.get("parameters", {}) for entry in listed}
    half = accelerators.get("tensorrt", {}).get("precision_mode") == "FP16"
    return Runtime(
        gpu=int(args["model_instance_device_id"]) if args["model_instance_kind"] == "GPU" else None,
        tensorrt="tensorrt" in accelerators,
        mixed_precision=half or "auto_mixed_precision" in accelerators,
        op_libraries=tuple(config.get("model_operations", {}).get("op_library_filename", [])),
        packages=tuple(filter(None, parameters.get(PACKAGES_PARAMETER, "").split(","))),
        threads=int(parameters.get(THREADS_PARAMETERS.get(config["backend"], ""), 0)),
        never_empty=tuple(json.loads(parameters.get(NEVER_EMPTY_PARAMETER, "[]"))),
    )
