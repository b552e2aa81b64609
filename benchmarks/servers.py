"""Starts every server for one workload. Tritongate is `tritongate serve` with a token and nothing else set."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil

from benchmarks.targets import TOKEN, EasTarget, Target, TfServingGrpc, TritonGrpc, TritonHttp
from benchmarks.workloads import Workload
from tests.support import commands

TRITON_HTTP, TRITON_GRPC = "Triton, binary HTTP", "Triton, gRPC"
ADAPTER, MOSEC = "Obvious adapter", "mosec"
OURS = SIGNED, PLAIN, TF_SERVING = (
    "Tritongate, EAS signed",
    "Tritongate, EAS plain token",
    "Tritongate, TF Serving gRPC",
)
_MODEL = "bench.1.serving_default"


def family(running: commands.Running) -> list[psutil.Process]:
    parent = psutil.Process(running.process.pid)
    return [parent, *parent.children(recursive=True)]


def halves(serve: commands.Running) -> tuple[list[psutil.Process], list[psutil.Process]]:
    """The gateway's worker, and all else that `tritongate serve` runs."""
    worker = [process for process in family(serve) if process.name() == "envoy"]
    return worker, [process for process in family(serve) if process not in worker]


@contextlib.contextmanager
def start(workload: Workload, export: Path, *, rivals: bool = True) -> Iterator[dict[str, Target]]:
    repository = export.with_name("repository")
    if "batching  on" not in commands.run("build", f"bench={export}", "-o", repository):
        raise RuntimeError(f"{workload.name} was not batched")
    with contextlib.ExitStack() as stack:
        http_port = commands.free_port()
        triton = stack.enter_context(commands.triton(repository, "--fixed", "--http-port", http_port))
        address, behind = f"127.0.0.1:{triton.port}", family(triton)[1:]
        gateway = stack.enter_context(commands.serve(f"bench={export}", "--token", TOKEN))
        worker, embedded = halves(gateway)
        targets: list[Target] = [
            TritonHttp(TRITON_HTTP, http_port, f"/v2/models/{_MODEL}/infer", behind, []),
            TritonGrpc(TRITON_GRPC, triton.port, "/inference.GRPCInferenceService/ModelInfer", behind, [], _MODEL),
            EasTarget(SIGNED, gateway.port, "/api/predict/bench", worker, embedded, signs=True),
            EasTarget(PLAIN, gateway.port, "/api/predict/bench", worker, embedded),
            TfServingGrpc(TF_SERVING, gateway.port, "/tensorflow.serving.PredictionService/Predict", worker, embedded),
        ]
        settings = {"BENCH_TRITON": address, "BENCH_MODEL": _MODEL, "BENCH_EXPORT": str(export)}
        settings["MOSEC_PATH"] = str(export.with_name("mosec"))
        for name, path, backing, arguments in (
            (ADAPTER, "/", behind, "uvicorn benchmarks.adapter:app --lifespan off --log-level error --host 127.0.0.1"),
            (MOSEC, "/inference", [], "benchmarks.mosec_server --timeout 60000 --log-level error --address 127.0.0.1"),
        )[: 2 * rivals]:
            port = commands.free_port()
            started = commands.start(*arguments.split(), "--port", port, command=(sys.executable, "-m"), env=settings)
            running = stack.enter_context(started)
            stack.callback(kill, running)
            commands.wait_for(lambda: _answers(EasTarget(name, port, path, [], []), workload))  # noqa: B023
            targets.append(EasTarget(name, port, path, family(running), backing))
        yield {target.name: target for target in targets}


def kill(running: commands.Running) -> None:
    """mosec can wait for ever on the requests that the load generator left behind."""
    for process in family(running):
        with contextlib.suppress(psutil.NoSuchProcess):
            if "resource_tracker" not in " ".join(process.cmdline()):  # It removes the others' files in /dev/shm.
                process.kill()
    running.process.wait()


def _answers(target: Target, workload: Workload) -> bool:
    try:
        return bool(target.send(target.encode(workload.request(np.random.default_rng(0)))))
    except (OSError, RuntimeError):
        return False
