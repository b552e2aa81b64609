"""Triton's side of the servable backend: requests in, replies out, and calls to the declared models."""

from __future__ import annotations

import contextlib
import json
from typing import Any

import numpy as np
import triton_python_backend_utils as triton
from numpy.typing import NDArray

from tritongate_core.contract import parameters

from ..deployment import Deployment
from ..runner import LoadError
from . import binding, loading, rows
from .deadline import Deadline
from .models import ModelError
from .process import make_ordinary
from .worker import StagePipeline

_ABSENT = ("is not ready", "is not healthy", "unknown model", "Failed for execute the inference request")


class ServableModel:
    """One of the servable's workers."""

    def __init__(self, deployment: Deployment) -> None:
        make_ordinary()
        manifest = deployment.manifest
        if manifest is None:
            raise LoadError("its config has no manifest; build the servable with `tritongate build`")
        bound = binding.Binding.loads(deployment.parameters[parameters.BINDING])
        directory = deployment.version_folder / binding.DIRECTORY
        self._loaded = contextlib.ExitStack()  # Never closed: stages may import more at any time.
        registry = self._loaded.enter_context(loading.load(directory, bound.name))
        built = {name: (m.inputs, m.outputs) for name, m in manifest.methods.items() if not name.startswith("@")}
        found = {name: (m.input_names, m.output_names) for name, m in registry.definition.methods.items()}
        if found != built or set(registry.definition.models) != set(bound.models):
            raise LoadError("the servable declares other methods or models than when it was built; build it again here")
        self._deadline = Deadline(manifest.policy.deadline_ms / 1000)
        self._worker = StagePipeline(
            registry, bound, self._infer, self._deadline, int(deployment.config["output"][0]["dims"][0])
        )

    def execute(self, requests: list[Any]) -> list[Any]:
        try:
            tables = [request.inputs()[0].as_numpy().tolist() for request in requests]
            answers = np.array(self._worker.answer([row for table in tables for row in table]), object)
        except BaseException as error:  # Triton can crash if `execute` raises.
            text = f"the servable's worker failed: {error!a}"
            return [triton.InferenceResponse(error=triton.TritonError(text)) for _ in requests]
        responses, start = [], 0
        for table in tables:
            responses.append(
                triton.InferenceResponse([triton.Tensor(rows.OUTPUT, answers[start : start + len(table)])])
            )
            start += len(table)
        return responses

    def _infer(self, graph: binding.BoundGraph, arrays: list[NDArray[Any]]) -> list[NDArray[Any]]:
        """gateway/dispatch/layout.py has the rules by which scalars and unknown ranks travel."""
        tensors, shapes = [], {}
        for port, array in zip(graph.inputs, arrays, strict=True):
            if unranked := port.type is not None and port.shape is None:
                shapes[port.name] = array.shape
            tensors.append(triton.Tensor(port.name, array.reshape(-1) if unranked or not array.ndim else array))
        envelope = {"parameters": {parameters.ENVELOPE: json.dumps(shapes)}} if shapes else {}
        request = triton.InferenceRequest(
            model_name=graph.model,
            inputs=tensors,
            requested_output_names=[port.name for port in graph.outputs],
            preferred_memory=triton.PreferredMemory(triton.TRITONSERVER_MEMORY_CPU, 0),
            **envelope,
        )
        with self._deadline.deferred():
            response = request.exec()
        if response.has_error():
            text = response.error().message()  # Its code is always INTERNAL.
            raise ModelError(f"Model {graph.model} failed: {text}", unavailable=any(sign in text for sign in _ABSENT))
        # Copies, since the originals lie in memory that Triton takes back.
        outputs = {tensor.name(): tensor.as_numpy().copy() for tensor in response.output_tensors()}
        return [
            outputs[port.name].reshape(()) if port.shape == () and not port.stacked else outputs[port.name]
            for port in graph.outputs
        ]
