"""What a cut-over costs: passing calls through, and comparing a tenth. Another `serve` stands for the old server."""

import contextlib
import dataclasses
import json
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from benchmarks import compare, fleet_models
from benchmarks.load import Figures, measure
from benchmarks.servers import process_tree
from benchmarks.targets import EasTarget
from benchmarks.workloads import MLP, open_runner
from tests.support import commands, eas, metrics
from tritongate_core.tensor import Arrays

_PATH = "/api/predict/bench"
_DIRECT = "The old server, called directly"
_SPLITS = {
    "Old answers": (0, 0),
    "Old answers, a tenth compared": (0, 10),
    "We answer": (100, 0),
    "We answer, a tenth compared": (100, 10),
}
_CLIENTS = 8

Cases = Sequence[tuple[Arrays, Arrays]]


@dataclasses.dataclass(frozen=True)
class _FirstOutput(EasTarget):
    def decode(self, reply: bytes) -> NDArray[Any]:
        outputs: Arrays = eas.decode(reply)
        return outputs[min(outputs)]


def table(rounds: int, seconds: int) -> Iterator[str]:
    yield "| Model | Route | CPU ms a request, both sides | Over the old server | p50 ms at 1 client | Added ms |"
    yield "|---|---|--:|--:|--:|--:|"
    with tempfile.TemporaryDirectory() as folder:
        click = fleet_models.click(Path(folder, "click"))
        yield from _rows("click", click, _click_cases(click), rounds, seconds)
        mlp = MLP.export(Path(folder))
        yield from _rows(MLP.name, mlp, compare.cases(MLP, mlp), rounds, seconds)


def _click_cases(export: Path) -> Cases:
    import tensorflow as tf

    names = tf.saved_model.load(str(export)).signatures["serving_default"].structured_input_signature[1]
    runner, requests = open_runner(export), [fleet_models.features(names, rows) for rows in (300, 200, 450)]
    return [(request, {"y": runner.run(request, ["ctr"])["ctr"]}) for request in requests]


def _rows(model: str, export: Path, cases: Cases, rounds: int, seconds: int) -> Iterator[str]:
    """The routes take turns, and each ratio is from one round, because the machine's speed drifts."""
    file = export.with_name("cutover.yaml")
    runs: dict[str, list[list[Figures]]] = {name: [] for name in (_DIRECT, *_SPLITS)}
    with contextlib.ExitStack() as stack:
        old = stack.enter_context(commands.serve(f"bench={export}"))
        _write(file, old.port, 0, 0)
        gateway = stack.enter_context(commands.serve(f"bench={export}", "--cutover", file))
        direct = _FirstOutput(_DIRECT, old.port, _PATH, process_tree(old), [])
        through = _FirstOutput("Tritongate", gateway.port, _PATH, process_tree(gateway), process_tree(old))
        for _ in range(rounds):
            for name, found in runs.items():
                if name in _SPLITS:
                    _turn_dial(gateway, file, old.port, _SPLITS[name])
                target = through if name in _SPLITS else direct
                found.append([measure(target, cases, clients, seconds) for clients in (_CLIENTS, 1)])
        counts = metrics.samples(gateway.client())
    for name, found in runs.items():
        columns = [
            (busy.cpu_us / 1e3, busy.cpu_us / base_busy.cpu_us, alone.p50_ms, alone.p50_ms - base_alone.p50_ms)
            for (busy, alone), (base_busy, base_alone) in zip(found, runs[_DIRECT], strict=True)
        ]
        cpu, ratio, p50, added = map(statistics.median, zip(*columns, strict=True))
        yield f"| {model} | {name} | {cpu:.2f} | {ratio:.2f}x | {p50:.2f} | {added:.2f} |"
    # Otherwise a row would not measure what its name says.
    equal = metrics.total(counts, "tritongate_compared_total", result="equal")
    others = [metrics.total(counts, f"tritongate_{name}_total") for name in ("compared", "comparisons_dropped")]
    if equal < 0.98 * sum(others) or metrics.total(counts, "tritongate_fallbacks_total"):
        raise RuntimeError(f"{model}: {equal} of {sum(others)} comparisons were equal, or calls fell back")


def _write(file: Path, old_port: int, new_percent: int, compare_percent: int) -> None:
    split = {"new_percent": new_percent, "compare_percent": compare_percent}
    file.write_text(json.dumps({"format": 1, "old": f"http://127.0.0.1:{old_port}", "services": {"bench": split}}))


def _turn_dial(gateway: commands.Running, file: Path, old_port: int, split: tuple[int, int]) -> None:
    _write(file, old_port, *split)
    gauges = ("tritongate_cutover_new_percent", "tritongate_cutover_compare_percent")
    commands.wait_for(lambda: tuple(metrics.metric(gateway.client(), gauge) for gauge in gauges) == split)
