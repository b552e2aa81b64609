"""Throughput and latency of every server on every workload, in interleaved rounds."""

import dataclasses
import statistics
import sys
import tempfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np

from benchmarks import servers
from benchmarks.load import Figures, measure
from benchmarks.targets import LoadTarget
from benchmarks.workloads import Workload, open_runner
from tritongate_core.tensor import Arrays

CLIENTS = (1, 64)
Results = dict[tuple[str, int, str], Figures]
"""Keyed by workload, number of clients and server."""


def cases(workload: Workload, export: Path) -> list[tuple[Arrays, Arrays]]:
    """Requests, with the answers that the framework gives for them."""
    runner, random = open_runner(export), np.random.default_rng(0)
    return [(inputs, runner.run(inputs, ["y"])) for inputs in (workload.request(random) for _ in range(5))]


def run(workloads: Sequence[Workload], rounds: int, seconds: int) -> Results:
    results: Results = {}
    for workload in workloads:
        with tempfile.TemporaryDirectory() as folder:
            export = workload.export(Path(folder))
            with servers.start(workload, export) as targets:
                results |= interleave(workload.name, targets.values(), cases(workload, export), rounds, seconds)
    return results


def interleave(
    name: str, targets: Collection[LoadTarget], checked: Sequence[tuple[Arrays, Arrays]], rounds: int, seconds: int
) -> Results:
    """Each figure is the median of its rounds."""
    runs: dict[tuple[str, int, str], list[Figures]] = {}
    for number in range(rounds):
        print(f"{name}: round {number + 1} of {rounds}", file=sys.stderr)
        for clients in CLIENTS:
            for target in targets:
                runs.setdefault((name, clients, target.name), []).append(measure(target, checked, clients, seconds))
    return {
        key: Figures(*map(statistics.median, zip(*map(dataclasses.astuple, found), strict=True)))
        for key, found in runs.items()
    }


def table(results: Results) -> Iterator[str]:
    yield "| Workload | Clients | Server | Requests/s | p50 ms | p99 ms | CPU µs/request | Memory MB |"
    yield "|---|--:|---|--:|--:|--:|--:|--:|"
    for (workload, clients, server), f in results.items():
        figures = f"{f.per_second:,.0f} | {f.p50_ms:.2f} | {f.p99_ms:.2f} | {f.cpu_us:,.0f} | {f.memory_mb:,.0f}"
        yield f"| {workload} | {clients} | {server} | {figures} |"


def ratios(results: Results) -> Iterator[str]:
    measures = {
        "Requests/s at 64 clients, over Triton's HTTP": (64, servers.TRITON_HTTP, "per_second"),
        "over Triton's gRPC": (64, servers.TRITON_GRPC, "per_second"),
        "over the adapter": (64, servers.ADAPTER, "per_second"),
        "over mosec": (64, servers.MOSEC, "per_second"),
        "p50 at 1 client, over Triton's HTTP": (1, servers.TRITON_HTTP, "p50_ms"),
    }
    yield f"| Workload | Server | {' | '.join(measures)} |"
    yield "|---|---|" + "--:|" * len(measures)
    for workload in dict.fromkeys(key[0] for key in results):
        for ours in servers.OURS:
            cells = (
                getattr(results[workload, clients, ours], field) / getattr(results[workload, clients, other], field)
                for clients, other, field in measures.values()
            )
            yield f"| {workload} | {ours} | {' | '.join(f'{cell:.2f}x' for cell in cells)} |"


def chart(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    workloads = list(dict.fromkeys(key[0] for key in results))
    figure = Figure(figsize=(3 * len(workloads) + 2, 3), layout="constrained")
    figure.suptitle("Requests per second at 64 clients")
    for axes, workload in zip(
        figure.subplots(1, len(workloads), sharey=True, squeeze=False)[0], workloads, strict=True
    ):
        rates = {key[2]: found.per_second for key, found in reversed(results.items()) if key[:2] == (workload, 64)}
        colours = ["#1f6fb2" if name in servers.OURS else "#b0b7bf" for name in rates]
        axes.bar_label(axes.barh(list(rates), list(rates.values()), color=colours), fmt="{:,.0f}", padding=3)
        axes.set(title=workload, xticks=[], xlim=(0, max(rates.values()) * 1.3))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)
