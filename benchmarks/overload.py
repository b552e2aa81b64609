"""Open-loop load at ten times the capacity of a model that takes 50 ms per call, with default settings."""

import asyncio
import contextlib
import itertools
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import servers
from benchmarks.memory import peak_mb
from tests.support import commands, eas, models
from tritongate_core.tensor import Arrays

_CALL_SECONDS = 0.05
_FACTOR = 10
_PEAK_SECONDS, _OVERLOAD_SECONDS = 5, 20
_WAITING_CONFIG = """backend: "python"
input { name: "x" data_type: TYPE_FP32 dims: -1 }
output { name: "y" data_type: TYPE_FP32 dims: -1 }
instance_group { kind: KIND_CPU }
"""
_WAITING_MODEL = f"""import time
import triton_python_backend_utils as triton
class TritonPythonModel:
    def execute(self, requests):
        time.sleep({_CALL_SECONDS})
        return [triton.InferenceResponse([triton.Tensor("y", r.inputs()[0].as_numpy())]) for r in requests]
"""
_Serving = Iterator[tuple[commands.Running, Arrays]]
"""The gateway, and the inputs that the model needs beside `x`."""


def table() -> Iterator[str]:
    yield "| Model | Request | Peak answers/s | Offered/s | Answers/s | Of peak | Refusal p99 ms | Idle MB | Peak MB |"
    yield "|---|---|--:|--:|--:|--:|--:|--:|--:|"
    for (model, serve), (request, values) in itertools.product(
        (("Waits, as for a GPU", _waiting), ("Computes on every core", _computing)),
        (("One value", 1), ("600 KB", 150_000)),
    ):
        with tempfile.TemporaryDirectory() as folder, serve(Path(folder)) as (server, others):
            x = np.random.default_rng(0).random(values, np.float32)
            body = eas.encode({"x": x, **others})
            expected = server.client().post("slow", body).body
            np.testing.assert_array_equal(eas.decode(expected)["y"], x)
            (worker,), _ = servers.worker_and_rest(server)
            idle = worker.memory_info().rss / 2**20
            peak, sustained, refusal = asyncio.run(_measure(server.port, body, expected))
            rates = f"{peak:.1f} | {peak * _FACTOR:.0f} | {sustained:.1f} | {sustained / peak:.0%}"
            yield f"| {model} | {request} | {rates} | {refusal * 1e3:.0f} | {idle:.0f} | {peak_mb(worker.pid):.0f} |"


@contextlib.contextmanager
def _waiting(repository: Path) -> _Serving:
    (repository / "slow/1").mkdir(parents=True)
    (repository / "slow/config.pbtxt").write_text(_WAITING_CONFIG)
    (repository / "slow/1/model.py").write_text(_WAITING_MODEL)
    with (
        commands.triton(repository, "--fixed") as triton,
        commands.serve("--triton", f"127.0.0.1:{triton.port}") as server,
    ):
        yield server, {}


@contextlib.contextmanager
def _computing(folder: Path) -> _Serving:
    """This model competes with the load generator and the gateway for the CPU."""
    with commands.serve(models.slow(folder / "slow.onnx")) as server:
        yield server, {"steps": np.array(_steps(server))}


def _steps(server: commands.Running) -> int:
    def seconds() -> float:
        started = time.perf_counter()
        server.client().predict("slow", {"x": np.ones(1, np.float32), "steps": np.array(200)})
        return time.perf_counter() - started

    return round(200 * _CALL_SECONDS / statistics.median(seconds() for _ in range(9)))


async def _measure(port: int, body: bytes, expected: bytes) -> tuple[float, float, float]:
    """Return the throughput with four closed-loop clients, the throughput under overload, and a 450's p99 latency."""
    answers: list[float] = []
    refusals: list[float] = []

    async def call() -> None:
        started = time.perf_counter()
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        try:
            writer.write(
                b"POST /api/predict/slow HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
            )
            status = int((await reader.readuntil(b"\r\n\r\n")).split()[1])
            if status == 450:
                refusals.append(time.perf_counter() - started)
            elif status == 200 and await reader.readexactly(len(expected)) == expected:
                answers.append(time.perf_counter())
            else:
                raise RuntimeError(f"a wrong answer, with status {status}")
        finally:
            writer.close()

    async def keep_calling(until: float) -> None:
        while time.perf_counter() < until:
            await call()

    start = time.perf_counter()
    await asyncio.gather(*(keep_calling(start + _PEAK_SECONDS) for _ in range(4)))
    peak = len(answers) / (time.perf_counter() - start)
    answers.clear()
    start = time.perf_counter()
    async with asyncio.TaskGroup() as group:
        calls = []
        for number in range(int(peak * _FACTOR * _OVERLOAD_SECONDS)):
            await asyncio.sleep(start + number / (peak * _FACTOR) - time.perf_counter())
            calls.append(group.create_task(call()))
        sustained = len(answers) / (time.perf_counter() - start)
        for task in calls:
            task.cancel()
    return peak, sustained, float(np.percentile(refusals, 99))
