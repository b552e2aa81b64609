"""Prints Markdown tables, and draws the chart."""

import argparse
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from benchmarks import bounds, clients, compare, cutover, fleet, gpu, memory, overload, servable
from benchmarks.workloads import WORKLOADS

_FLEET = {
    "click": fleet.click,
    "columns": fleet.columns,
    "deepfm": fleet.deepfm,
    "portable": fleet.portable,
    "towers": fleet.towers,
    "minilm": fleet.minilm,
}
_PARTS = {
    "large-requests": memory.large_requests,
    "many-requests": memory.many_requests,
    "large-builds": memory.large_builds,
    "bounds": bounds.table,
    "overload": overload.table,
    "gpu-stream": gpu.simulated,
    "client-start": clients.start,
    "client-encode": clients.encode,
    "client-ranking": clients.ranking,
}


def main() -> None:
    parts = [*_FLEET, *(workload.name for workload in WORKLOADS), "servable", "cutover", *_PARTS]
    parser = argparse.ArgumentParser(prog="make bench ARGS=")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=2, help="of each timed run")
    parser.add_argument("--chart", type=Path, default=Path("build/throughput.png"))
    arguments = parser.parse_args()
    if not set(arguments.only) <= set(_FLEET) and not (shutil.which("wrk") and shutil.which("h2load")):
        raise SystemExit("The benchmark needs wrk and h2load; run: apt install wrk nghttp2-client")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    for name, part in _FLEET.items():
        if name in arguments.only:
            _print(part())
    if workloads := [workload for workload in WORKLOADS if workload.name in arguments.only]:
        results = compare.run(workloads, arguments.rounds, arguments.seconds)
        _print(compare.ratios(results))
        _print(compare.table(results))
        compare.chart(results, arguments.chart)
    if "servable" in arguments.only:
        results = servable.run(arguments.rounds, arguments.seconds)
        _print(servable.ratios(results))
        _print(compare.table(results))
    if "cutover" in arguments.only:
        _print(cutover.table(arguments.rounds, arguments.seconds))
    for name, part in _PARTS.items():
        if name in arguments.only:
            _print(part())


def _print(lines: Iterable[str]) -> None:
    print("\n".join(lines), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
