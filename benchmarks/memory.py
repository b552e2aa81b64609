"""How time and memory grow: with the request's size, over many requests, and with the model's size in a build."""

import concurrent.futures
import multiprocessing
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import servers, workloads
from benchmarks.compare import cases
from benchmarks.load import measure, memory_mb
from benchmarks.targets import LoadTarget, Request
from tests.support import commands


def large_requests() -> Iterator[str]:
    yield "| Body MB | Median ms | Worker's peak above idle, MB | Slowest small request meanwhile, ms |"
    yield "|--:|--:|--:|--:|"
    for rows in (10, 100):
        with tempfile.TemporaryDirectory() as folder:
            export = workloads.IMAGE.export(Path(folder))
            inputs, outputs = cases(workloads.IMAGE, export)[0]
            with servers.start(workloads.IMAGE, export, baselines=False) as targets:
                target = targets[servers.SIGNED]
                small, large = target.encode(inputs), target.encode({"x": inputs["x"].repeat(rows, axis=0)})
                target.send(small)
                idle = memory_mb(target)
                times = []
                for _ in range(7):
                    reply, taken = _timed(target, large)
                    np.testing.assert_allclose(target.decode(reply), outputs["y"].repeat(rows, 0), rtol=1e-4, atol=1e-5)
                    times.append(taken)
                peak = peak_mb(target.processes[0].pid) - idle
                with concurrent.futures.ThreadPoolExecutor(1) as pool:
                    busy = pool.submit(lambda: [target.send(large) for _ in range(3)])  # noqa: B023
                    slowest = 0.0
                    while not busy.done():
                        slowest = max(slowest, _timed(target, small)[1])
                    busy.result()
        yield f"| {len(large[1]) / 1e6:.0f} | {statistics.median(times):.0f} | {peak:.0f} | {slowest:.0f} |"


def many_requests() -> Iterator[str]:
    yield "| Requests so far | Worker's memory, MB |"
    yield "|--:|--:|"
    with tempfile.TemporaryDirectory() as folder:
        export = workloads.MLP.export(Path(folder))
        checked = cases(workloads.MLP, export)
        with servers.start(workloads.MLP, export, baselines=False) as targets:
            sent = 0.0
            for mark in (100_000, 500_000, 1_000_000):
                while sent < mark:
                    sent += measure(targets[servers.SIGNED], checked, 64, 3).requests
                yield f"| {sent:,.0f} | {memory_mb(targets[servers.SIGNED]):.1f} |"


def large_builds() -> Iterator[str]:
    yield "| Export with 1 GiB of weights | Build seconds | Peak of the command and its child, MB |"
    yield "|---|--:|--:|"
    for name, export in (("ONNX, weights inside", workloads.mlp_onnx), ("SavedModel", workloads.mlp_savedmodel)):
        with tempfile.TemporaryDirectory() as folder:
            with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                path = pool.submit(export, Path(folder), 16384, 16384).result()
            started, peak = time.monotonic(), 0.0
            command = [*commands.COMMAND, "build", str(path), "-o", f"{folder}/repository"]
            with subprocess.Popen(command, stdout=subprocess.DEVNULL) as build:
                while build.poll() is None:
                    peak = max(peak, peak_mb(build.pid, children=True))
                    time.sleep(0.02)
            if build.returncode:
                raise RuntimeError(f"the build of {name} failed")
        yield f"| {name} | {time.monotonic() - started:.0f} | {peak:,.0f} |"


def _timed(target: LoadTarget, request: Request) -> tuple[bytes, float]:
    started = time.perf_counter()
    return target.send(request), (time.perf_counter() - started) * 1e3


def peak_mb(pid: int, *, children: bool = False) -> float:
    """Peak resident memory, from the kernel's VmHWM. Sampling could miss a peak, and psutil does not report it."""
    try:
        own = int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024
        others = Path(f"/proc/{pid}/task/{pid}/children").read_text().split() if children else []
    except (OSError, IndexError):
        return 0
    return own + sum(peak_mb(int(child)) for child in others)
