"""Where Triton calls in. Adds what all our backends share: the stamp check, the warm-up check and the watchdog."""

import importlib
import json
from typing import Any, Protocol

import numpy as np
import triton_python_backend_utils as triton

from tritongate_core.contract import parameters
from tritongate_core.model_formats import SERVABLE_BACKEND

from .deployment import Deployment
from .graph_model import GraphModel
from .runner import LoadError
from .watchdog import Watchdog, time_limits


class Executor(Protocol):
    def execute(self, requests: list[Any]) -> list[Any]:
        """Return a response for each request. Never raises, because that can crash Triton."""


class TritonPythonModel:
    """Triton makes one of these for each model instance, in a process of its own."""

    def initialize(self, args: dict[str, str]) -> None:
        deployment = Deployment.from_triton(args)
        self._stamp = deployment.stamp
        self._executor = _executor(deployment)
        _check_warm_up(self._executor, deployment)
        deadline_ms = deployment.manifest.policy.deadline_ms if deployment.manifest else None
        self._watchdog = Watchdog(time_limits(deadline_ms, deployment.config.get("model_warmup", [])))

    def execute(self, requests: list[Any]) -> list[Any]:
        is_current = [self._has_current_stamp(request) for request in requests]
        current = [request for request, keep in zip(requests, is_current, strict=True) if keep]
        with self._watchdog.timing():
            responses = self._executor.execute(current) if current else []
        if len(current) == len(requests):
            return responses
        stale, answered = (
            triton.TritonError(parameters.STALE_STAMP_ERROR, triton.TritonError.UNAVAILABLE),
            iter(responses),
        )
        return [next(answered) if keep else triton.InferenceResponse(error=stale) for keep in is_current]

    def _has_current_stamp(self, request: Any) -> bool:
        """A request without a stamp is not from a gateway, and is always accepted."""
        return bool(json.loads(request.parameters() or "{}").get(parameters.STAMP, self._stamp) == self._stamp)


def _executor(deployment: Deployment) -> Executor:
    if deployment.config["backend"] != SERVABLE_BACKEND:
        return GraphModel(deployment)
    # Imported by name, like the runners: each of them builds on this package, and only one is needed in a process.
    executor: Executor = importlib.import_module(".servable.servable_model", __package__).ServableModel(deployment)
    return executor


def _check_warm_up(executor: Executor, deployment: Deployment) -> None:
    """Run the warm-up samples once before Triton does.

    When a sample fails in its own warm-up, Triton 2.51 destroys the instance while the instance's thread is still busy,
    and about every second time the whole server crashes. A failure in `initialize` is safe.
    """
    for sample in deployment.config.get("model_warmup", []):
        try:
            request = _warm_up_request(deployment, sample)
        except Exception:  # It is not a sample of the kind that we build, or Triton will itself say what is wrong.
            continue
        for response in executor.execute([request] * sample["batch_size"]):
            if response.has_error():
                raise LoadError(f"the warm-up sample {sample['name']!r} failed: {response.error().message()}")


def _warm_up_request(deployment: Deployment, sample: dict[str, Any]) -> Any:
    """One row of the sample, as Triton would hand it over."""
    config = deployment.config
    reshapes = {entry["name"]: entry["reshape"]["shape"] for entry in config["input"] if "reshape" in entry}
    tensors = []
    for name, entry in sample["inputs"].items():
        data = (deployment.version_folder.parent / "warmup" / entry["input_data_file"]).read_bytes()
        if entry["data_type"] == "TYPE_STRING":
            values = triton.deserialize_bytes_tensor(data)
        else:
            values = np.frombuffer(data, triton.triton_string_to_numpy(entry["data_type"])).copy()
        shape = [1] * (config["max_batch_size"] > 0) + [int(size) for size in reshapes.get(name, entry["dims"])]
        tensors.append(triton.Tensor(name, values.reshape(shape)))
    outputs = [entry["name"] for entry in config["output"]]
    return triton.InferenceRequest(model_name=config["name"], inputs=tensors, requested_output_names=outputs)
