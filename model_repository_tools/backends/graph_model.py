"""Runs one signature of a graph for Triton requests that carry named tensors."""

import json
from typing import Any

import triton_python_backend_utils as triton

from tritongate_core.contract import parameters, shapes
from tritongate_core.manifest import DEFAULT_SIGNATURE
from tritongate_core.tensor import Arrays

from .batch import Job, TimedRunner, run_batch
from .deployment import Deployment
from .runner import InputRejectedError
from .watchdog import Watchdog


class GraphModel:
    def __init__(self, deployment: Deployment, watchdog: Watchdog) -> None:
        config, manifest = deployment.config, deployment.manifest
        signature = deployment.parameters.get(parameters.SIGNATURE, DEFAULT_SIGNATURE)
        runner = deployment.load().runner(signature, stateless=manifest is not None and not manifest.stateful)
        specs = manifest.signatures if manifest else ()
        self._runner = TimedRunner(runner, watchdog, deployment.deadline_ms, specs[0].padded_rows if specs else None)
        self._batched = config["max_batch_size"] > 0
        self._outputs = tuple(sorted(output["name"] for output in config["output"]))
        self._reshaped_outputs = {out["name"] for out in config["output"] if out.get("reshape") == {"shape": []}}
        # Triton has no rank 0: a scalar travels as [1], and only the manifest says which tensors those are.
        self._scalar_inputs = {tensor.name for spec in specs for tensor in spec.inputs if tensor.shape == ()}
        self._id_inputs = [tensor for spec in specs for tensor in spec.inputs if tensor.table_rows]
        self._scalar_outputs = {tensor.name for spec in specs for tensor in spec.outputs if tensor.shape == ()}

    def execute(self, requests: list[Any]) -> list[Any]:
        jobs = [self._read(request) for request in requests]
        valid = [job for job in jobs if isinstance(job, Job)]
        results = iter(run_batch(self._runner.run_group, valid, self._runner.max_merged_bytes()))
        return [self._respond(job, next(results)) if isinstance(job, Job) else error_response(job) for job in jobs]

    def _read(self, request: Any) -> Job | Exception:
        try:
            inputs, size = {}, 0
            for tensor in request.inputs():
                name, array = tensor.name(), tensor.as_numpy()
                inputs[name] = array.reshape(()) if name in self._scalar_inputs else array
                size += array.nbytes
            given = request.parameters()
            envelope = json.loads(json.loads(given)[parameters.ENVELOPE]) if parameters.ENVELOPE in given else {}
            for name, entry in envelope.items():
                sent, inputs[name] = inputs[name], shapes.restore_input(inputs[name], entry)
                size += inputs[name].nbytes - sent.nbytes
        except Exception as error:
            return InputRejectedError(f"{parameters.ENVELOPE} does not fit the inputs: {error}")
        for spec in self._id_inputs:  # No gateway has checked the call of a servable's stage, or of a Triton client.
            if problem := spec.find_bad_id(inputs[spec.name]):
                return InputRejectedError(f"input {spec.name!r}: {problem}")
        outputs = tuple(sorted(request.requested_output_names())) or self._outputs
        if envelope:
            return Job(inputs, outputs, False, size, undeclared_shapes=shapes.carries_values(envelope))
        return Job(inputs, outputs, self._batched, size)

    def _respond(self, job: Job, result: Arrays | Exception) -> Any:
        if isinstance(result, Exception):
            return error_response(result)
        try:
            return triton.InferenceResponse(
                [
                    triton.Tensor(
                        name, shapes.prefix_shape(array) if job.undeclared_shapes else self._shaped(name, array)
                    )
                    for name, array in result.items()
                ]
            )
        except Exception as error:
            return error_response(error)

    def _shaped(self, name: str, array: Any) -> Any:
        if name in self._reshaped_outputs and array.ndim != 1:  # Triton would label it [N, 1] without checking.
            raise ValueError(f"output {name!r} is declared with rank 1, but has shape {list(array.shape)}")
        return array.reshape(1) if name in self._scalar_outputs and not array.ndim else array


def error_response(error: Exception) -> Any:
    code = triton.TritonError.INVALID_ARG if isinstance(error, InputRejectedError) else triton.TritonError.INTERNAL
    text = (str(error) or type(error).__name__).encode(errors="replace").decode()
    return triton.InferenceResponse(error=triton.TritonError(text, code))
