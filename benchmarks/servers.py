"""Starts every server for one workload. Tritongate is `tritongate serve` with a token and default settings."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import psutil

from benchmarks.targets import TOKEN, EasTarget, LoadTarget, TfServingGrpc, TritonGrpc, TritonHttp
from benchmarks.workloads import Workload
from tests.support import commands
from tritongate_core.wire.triton import MODEL_INFER

TRITON_HTTP, TRITON_GRPC = "Triton, binary HTTP", "Triton, gRPC"
ADAPTER, MOSEC = "Obvious adapter", "mosec"
OURS = SIGNED, PLAIN, TF_SERVING = (
    "Tritongate, EAS signed",
    "Tritongate, EAS plain token",
    "Tritongate, TF Serving gRPC",
)
TRITON_MODEL = "bench.1.serving_default"


def process_tree(running: commands.Running) -> list[psutil.Process]:
    parent = psutil.Process(running.process.pid)
    return [parent, *parent.children(recursive=True)]


def worker_and_rest(serve: commands.Running) -> tuple[list[psutil.Process], list[psutil.Process]]:
    """Split the processes of `tritongate serve` into the gateway's worker and all the others."""
    worker = [process for process in process_tree(serve) if process.name() == "envoy"]
    return worker, [process for process in process_tree(serve) if process not in worker]


@contextlib.contextmanager
def start(workload: Workload, export: Path, *, baselines: bool = True) -> Iterator[dict[str, LoadTarget]]:
    repository = export.with_name("repository")
    if "batching  on" not in commands.run("build", f"bench={export}", "-o", repository):
        raise RuntimeError(f"{workload.name} was not batched")
    with contextlib.ExitStack() as stack:
        http_port = commands.free_port()
        triton = stack.enter_context(commands.triton(repository, "--fixed", "--http-port", http_port))
        address, triton_tree = f"127.0.0.1:{triton.port}", process_tree(triton)[1:]
        gateway = stack.enter_context(commands.serve(f"bench={export}", "--token", TOKEN))
        worker, embedded = worker_and_rest(gateway)
        targets: list[LoadTarget] = [
            TritonHttp(TRITON_HTTP, http_port, f"/v2/models/{TRITON_MODEL}/infer", triton_tree, []),
            TritonGrpc(TRITON_GRPC, triton.port, MODEL_INFER, triton_tree, [], TRITON_MODEL),
            EasTarget(SIGNED, gateway.port, "/api/predict/bench", worker, embedded, signs=True),
            EasTarget(PLAIN, gateway.port, "/api/predict/bench", worker, embedded),
            TfServingGrpc(TF_SERVING, gateway.port, "/tensorflow.serving.PredictionService/Predict", worker, embedded),
        ]
        settings = {"BENCH_TRITON": address, "BENCH_MODEL": TRITON_MODEL, "BENCH_EXPORT": str(export)}
        settings["MOSEC_PATH"] = str(export.with_name("mosec"))
        adapter = "uvicorn benchmarks.adapter:app --lifespan off --log-level error --host 127.0.0.1"
        mosec = "benchmarks.mosec_server --timeout 60000 --log-level error --address 127.0.0.1"
        others = [(ADAPTER, "/", triton_tree, adapter), (MOSEC, "/inference", [], mosec)] if baselines else []
        for name, path, upstream, arguments in others:
            port = commands.free_port()
            started = commands.start(*arguments.split(), "--port", port, command=(sys.executable, "-m"), env=settings)
            running = stack.enter_context(started)
            stack.callback(kill, running)
            commands.wait_for(lambda: _answers(EasTarget(name, port, path, [], []), workload))  # noqa: B023
            targets.append(EasTarget(name, port, path, process_tree(running), upstream))
        yield {target.name: target for target in targets}


def kill(running: commands.Running) -> None:
    """mosec's graceful shutdown can hang on requests that the load generator abandoned."""
    for process in process_tree(running):
        with contextlib.suppress(psutil.NoSuchProcess):
            if "resource_tracker" not in " ".join(process.cmdline()):  # It must live to clean up /dev/shm.
                process.kill()
    running.process.wait()


def _answers(target: LoadTarget, workload: Workload) -> bool:
    try:
        return bool(target.send(target.encode(workload.request(np.random.default_rng(0)))))
    except (OSError, RuntimeError):
        return False


def cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)
