"""Runs every signature of a graph, on one copy of its weights, for Triton requests that carry packed calls.

Several calls run at once, each on a thread, since the frameworks release the GIL. `execute` returns as soon as its
calls have their threads. While it waits for a free one, Triton's dynamic batcher gathers the next batch.
"""

import math
import os
import queue
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
import triton_python_backend_utils as triton

from tritongate_core.contract import packed, parameters
from tritongate_core.manifest import Manifest, SignatureSpec
from tritongate_core.strings import unpack_strings
from tritongate_core.tensor import NUMPY_DTYPES, STRING, Arrays, from_array, to_array

from .batch import Job, TimedRunner, group_jobs
from .deployment import Deployment
from .graph_model import error_response
from .runner import InputRejectedError, ServingRunner
from .watchdog import Watchdog

_MIN_CONCURRENCY, _MAX_CONCURRENCY = 2, 16  # Of the default. With more threads, the GIL is the limit.


@runtime_checkable
class _DecodesStrings(Protocol):
    def decode_strings(self) -> None:
        """From now on, take each string input as a Tensor. This is called before `prepare`."""


@dataclass(frozen=True, eq=False)
class _LoadedSignature:
    runner: TimedRunner
    decodes_strings: bool
    input_types: Mapping[str, str]
    outputs: tuple[str, ...]
    max_rows: int
    predictable: bool
    """Whether a call's time follows from its size: it is batched, and its rows are numbers of a fixed shape."""


class PackedModel:
    def __init__(self, deployment: Deployment, manifest: Manifest, watchdog: Watchdog) -> None:
        self._started = time.monotonic()
        export = deployment.load()
        self._signatures: dict[str, _LoadedSignature] = {}
        for signature in manifest.signatures:
            runner = export.runner(signature.name, stateless=not signature.stateful)
            loaded = _loaded(signature, runner, watchdog, manifest.policy.deadline_ms)
            self._signatures |= dict.fromkeys(signature.names, loaded)
        cores = len(os.sched_getaffinity(0))
        self._concurrency = manifest.concurrency or min(max(cores, _MIN_CONCURRENCY), _MAX_CONCURRENCY)
        self._free_slots = queue.SimpleQueue[None]()  # As a semaphore, since threading's is written in Python.
        for _ in range(self._concurrency):
            self._free_slots.put(None)
        self._threads = ThreadPoolExecutor(self._concurrency)

    def execute(self, requests: list[Any]) -> list[Any]:
        responses: list[Any] = [None] * len(requests)
        jobs: dict[_LoadedSignature, dict[int, Job]] = {}
        for number, request in enumerate(requests):
            try:
                # A copy, because the tensor lies in memory that Triton may take back once `execute` returns.
                data = request.inputs()[0].as_numpy().tobytes()
                call = packed.decode_call(data)
                if call.signature:
                    signature = self._signatures[call.signature]
                    if parameters.STAMP not in request.parameters():
                        _check_call(signature, call)
                    jobs.setdefault(signature, {})[number] = _job(signature, call, len(data))
                else:
                    responses[number] = self._respond({}, 0)
            except Exception as error:
                responses[number] = error_response(InputRejectedError(f"it is not a valid packed call ({error!r})"))
        for signature, numbered in jobs.items():
            for group in group_jobs(numbered, signature.runner.max_merged_bytes(), signature.max_rows):
                for number, response in zip(group, self._start(signature, list(group.values())), strict=True):
                    responses[number] = response
        return responses

    def _start(self, signature: _LoadedSignature, jobs: Sequence[Job]) -> list[Any]:
        """Return each job's response, or a future of it."""
        size = sum([job.size for job in jobs])
        self._free_slots.get()
        if self._concurrency == 1 or (signature.predictable and size <= signature.runner.quick_bytes):
            return self._run(signature, jobs, size)
        futures: list[Future[Any]] = [Future() for _ in jobs]

        def run() -> None:
            for future, response in zip(futures, self._run(signature, jobs, size), strict=True):
                future.set_result(response)

        self._threads.submit(run)
        return futures

    def _run(self, signature: _LoadedSignature, jobs: Sequence[Job], size: int) -> list[Any]:
        started = time.monotonic()
        try:
            results = signature.runner.run_group(jobs)
        finally:
            self._free_slots.put(None)
        seconds_per_byte = (time.monotonic() - started) / size
        return [self._respond(result, seconds_per_byte * job.size) for job, result in zip(jobs, results, strict=True)]

    def _respond(self, result: Arrays | Exception, seconds: float) -> Any:
        if isinstance(result, Exception):
            return error_response(result)
        try:
            outputs = {name: from_array(array, NUMPY_DTYPES[array.dtype]) for name, array in result.items()}
            reply = packed.PackedReply(outputs, seconds, self._concurrency, time.monotonic() - self._started)
            data = np.frombuffer(b"".join(packed.encode_reply(reply)), np.uint8)
            return triton.InferenceResponse([triton.Tensor(packed.OUTPUT, data[None])])
        except Exception as error:
            return error_response(error)


def _check_call(signature: _LoadedSignature, call: packed.PackedCall) -> None:
    """What a gateway has checked already. A wrong count would shift the values of the calls merged with this one."""
    if unknown := set(call.outputs) - set(signature.outputs):
        raise ValueError(f"there is no output {min(unknown)}")
    for name, (dtype, shape, values) in call.inputs.items():
        if call.rows and shape[:1] != (call.rows,):
            raise ValueError(f"input {name} has the shape {list(shape)}, in a call of {call.rows} rows")
        if dtype is STRING and len(unpack_strings(values)) != math.prod(shape):
            raise ValueError(f"input {name} does not hold {math.prod(shape)} strings")


def _job(signature: _LoadedSignature, call: packed.PackedCall, size: int) -> Job:
    inputs = {}
    for name, tensor in call.inputs.items():
        if tensor.dtype.triton != signature.input_types[name]:
            raise TypeError(f"input {name} is not {signature.input_types[name]}")
        inputs[name] = tensor if tensor.dtype is STRING and signature.decodes_strings else to_array(tensor)
    return Job(inputs, call.outputs or signature.outputs, bool(call.rows and signature.max_rows), size)


def _loaded(signature: SignatureSpec, runner: ServingRunner, watchdog: Watchdog, deadline_ms: int) -> _LoadedSignature:
    if isinstance(runner, _DecodesStrings):
        runner.decode_strings()
    fixed_rows = all(spec.dtype is not STRING and -1 not in (spec.shape or ())[1:] for spec in signature.inputs)
    return _LoadedSignature(
        TimedRunner(runner, watchdog, deadline_ms, signature.padded_rows),
        decodes_strings=isinstance(runner, _DecodesStrings),
        input_types={spec.name: spec.dtype.triton for spec in signature.inputs},
        outputs=tuple(spec.name for spec in signature.outputs),
        max_rows=signature.max_batch_size,
        predictable=bool(signature.max_batch_size) and fixed_rows,
    )
