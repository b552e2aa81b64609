"""Where Triton calls in. Adds what all our backends share: the stamp check, the warm-up check and the watchdog."""

import contextlib
import importlib
import json
import shutil
import threading
from concurrent.futures import Future
from typing import Any, Protocol

import numpy as np
import triton_python_backend_utils as triton
from numpy.typing import NDArray

from tritongate_core.contract import parameters
from tritongate_core.model_formats import SERVABLE_BACKEND
from tritongate_core.strings import unpack_strings

from .deployment import Deployment
from .graph_model import GraphModel
from .packed_model import PackedModel
from .runner import LoadError
from .watchdog import Watchdog, time_limits

# A response surely fits if /dev/shm has room for it this many times, as other threads and models may be sending too.
_SAFE_COPIES = 32
_GROWTH_STEP_BYTES = 1 << 20  # Triton enlarges a model's shared memory in such steps.


class Executor(Protocol):
    def execute(self, requests: list[Any]) -> list[Any]:
        """Return a response for each request, or a Future of it. Never raises, because that can crash Triton."""


class TritonPythonModel:
    """Triton makes one of these for each model instance, in a process of its own."""

    def initialize(self, args: dict[str, str]) -> None:
        # Triton calls this for each string tensor of a request. Its own version is a Python loop over the strings.
        triton.deserialize_bytes_tensor = _string_array
        deployment = Deployment.from_triton(args)
        self._stamp = deployment.stamp
        self._usual_parameters = {"{}", json.dumps({parameters.STAMP: self._stamp}, separators=(",", ":"))}
        self._watchdog = Watchdog(time_limits(deployment.deadline_ms, deployment.config.get("model_warmup", [])))
        self._executor = _executor(deployment, self._watchdog)
        self._unanswered: set[Future[Any]] = set()
        self._all_answered = threading.Condition()
        _check_warm_up(self._executor, deployment)

    def execute(self, requests: list[Any]) -> list[Any] | None:
        self._watchdog.start_batch()
        current = list(filter(self._has_current_stamp, requests))
        responses = self._executor.execute(current) if current else []
        if len(current) < len(requests):
            answered = dict(zip(map(id, current), responses, strict=True))
            responses = [answered.get(id(request)) or _stale_response() for request in requests]
        if Future not in map(type, responses):
            return responses
        # With None, Triton goes on to its next batch, and takes these responses from their senders when they come.
        for request, response in zip(requests, responses, strict=True):
            self._send_when_done(request.get_response_sender(), response)
        return None

    def finalize(self) -> None:
        """Triton ends the process when this returns."""
        with self._all_answered:
            self._all_answered.wait_for(lambda: not self._unanswered)

    def _send_when_done(self, sender: Any, response: Any) -> None:
        def send(done: Future[Any]) -> None:
            try:
                sender.send(_fit_into_shared_memory(done.result()), triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
            finally:
                with self._all_answered:
                    self._unanswered.remove(done)
                    self._all_answered.notify()

        if isinstance(response, Future):
            self._unanswered.add(response)
            response.add_done_callback(send)
        else:
            sender.send(_fit_into_shared_memory(response), triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def _has_current_stamp(self, request: Any) -> bool:
        """A request without a stamp is not from a gateway, and is always accepted."""
        text = request.parameters() or "{}"
        return text in self._usual_parameters or json.loads(text).get(parameters.STAMP, self._stamp) == self._stamp


def _fit_into_shared_memory(response: Any) -> Any:
    """Return the response with its space in /dev/shm secured, or else an error that says that there is none.

    Triton closes a response's sender before it allocates that space, so after a failed `send` the request can never be
    answered. Only a call to another model puts tensors into shared memory earlier, and `send` then uses them as they
    are. The call here names no model, so it runs nothing.
    """
    tensors = response.output_tensors()
    size = sum([tensor.as_numpy().nbytes for tensor in tensors])
    if size and shutil.disk_usage("/dev/shm").free < _SAFE_COPIES * (size + _GROWTH_STEP_BYTES):
        with contextlib.suppress(triton.TritonModelException):  # Triton takes no such call while it unloads the model.
            outcome = triton.InferenceRequest(model_name="", inputs=tensors, requested_output_names=[]).exec()
            if "shared memory" in outcome.error().message():
                return triton.InferenceResponse(error=outcome.error())
    return response


def _string_array(data: Any) -> NDArray[np.object_]:
    strings = unpack_strings(bytes(data))
    return np.fromiter(strings, object, len(strings))


def _stale_response() -> Any:
    return triton.InferenceResponse(
        error=triton.TritonError(parameters.STALE_STAMP_ERROR, triton.TritonError.UNAVAILABLE)
    )


def _executor(deployment: Deployment, watchdog: Watchdog) -> Executor:
    if deployment.manifest and deployment.manifest.packed:
        return PackedModel(deployment, deployment.manifest, watchdog)
    if deployment.config["backend"] != SERVABLE_BACKEND:
        return GraphModel(deployment, watchdog)
    # Imported by name, like the runners: each of them builds on this package, and only one is needed in a process.
    module = importlib.import_module(".servable.servable_model", __package__)
    executor: Executor = module.ServableModel(deployment, watchdog)
    return executor


def _check_warm_up(executor: Executor, deployment: Deployment) -> None:
    """Run the warm-up samples once before Triton does.

    When a sample fails in its own warm-up, Triton 2.51 destroys the instance while the instance's thread is still busy,
    and about every second time the whole server crashes. A failure in `initialize` is safe.
    """
    name, outputs = deployment.config["name"], [entry["name"] for entry in deployment.config["output"]]
    for sample in deployment.config.get("model_warmup", []):
        try:
            tensors = [triton.Tensor(key, array) for key, array in deployment.warm_up_inputs(sample).items()]
            request = triton.InferenceRequest(model_name=name, inputs=tensors, requested_output_names=outputs)
        except Exception:  # It is not a sample of the kind that we build, or Triton will itself say what is wrong.
            continue
        for outcome in executor.execute([request] * sample["batch_size"]):
            response = outcome.result() if isinstance(outcome, Future) else outcome
            if response.has_error():
                raise LoadError(f"the warm-up sample {sample['name']!r} failed: {response.error().message()}")
