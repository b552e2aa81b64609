"""Open-loop load at ten times what a model of 50 ms a call can take, with default settings."""

from __future__ import annotations

import asyncio
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import servers
from benchmarks.memory import peak_mb
from tests.support import commands, eas, models

_CALL_SECONDS = 0.05
_FACTOR = 10
_PEAK_SECONDS, _OVERLOAD_SECONDS = 5, 20


def table() -> Iterator[str]:
    yield "| Request | Peak answers/s | Offered/s | Answers/s | Of peak | Refusal p99 ms | Idle MB | Peak MB |"
    yield "|---|--:|--:|--:|--:|--:|--:|--:|"
    for name, values in (("One value", 1), ("600 KB", 150_000)):
        with tempfile.TemporaryDirectory() as folder, commands.serve(models.slow(Path(folder, "slow.onnx"))) as server:
            x = np.random.default_rng(0).random(values, np.float32)
            body = eas.encode({"x": x, "steps": np.array(_steps(server))})
            right = server.client().post("slow", body).body
            np.testing.assert_array_equal(eas.decode(right)["y"], x)
            (worker,), _ = servers.halves(server)
            idle = worker.memory_info().rss / 2**20
            peak, kept, refusal = asyncio.run(_measure(server.port, body, right))
            rates = f"{peak:.1f} | {peak * _FACTOR:.0f} | {kept:.1f} | {kept / peak:.0%}"
            yield f"| {name} | {rates} | {refusal * 1e3:.0f} | {idle:.0f} | {peak_mb(worker.pid):.0f} |"


def _steps(server: commands.Running) -> int:
    def seconds() -> float:
        started = time.perf_counter()
        server.client().predict("slow", {"x": np.ones(1, np.float32), "steps": np.array(200)})
        return time.perf_counter() - started

    return round(200 * _CALL_SECONDS / statistics.median(seconds() for _ in range(9)))


async def _measure(port: int, body: bytes, right: bytes) -> tuple[float, float, float]:
    """Answers a second from four patient callers; the same under overload; and the p99 of a refusal's time."""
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
            elif status == 200 and await reader.readexactly(len(right)) == right:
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
        kept = len(answers) / (time.perf_counter() - start)
        for task in calls:
            task.cancel()
    return peak, kept, float(np.percentile(refusals, 99))
