"""A GPU's default `concurrency` beside other settings, with 16 callers: on a simulated GPU, or on a real one."""

import json
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.support import commands, eas

_CALLERS, _SECONDS, _ROUNDS = 16, 2, 3
_SETTINGS = (1, 2, 4, 16)


def simulated() -> Iterator[str]:
    """The real Triton, backend and gateway. Only the framework's call is replaced, by one_stream.py."""
    return _table("Simulated stream", layers=1, width=8, entry={"packages": ["benchmarks.one_stream"]})


def real() -> Iterator[str]:
    """Its 400 MB of weights make a call's time mostly independent of its rows."""
    return _table("This GPU", layers=24, width=2048, entry={"device": "gpu"})


def _table(title: str, layers: int, width: int, entry: dict[str, Any]) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        model = _write_model(Path(folder, "model.onnx"), layers, width)
        inspected = json.loads(commands.run("inspect", model, "--json", "--target=tritongate", "--device=gpu"))
        default = inspected["services"][0]["models"][0]["manifest"]["concurrency"]
        settings = sorted({default, *_SETTINGS})
        services = [{"name": f"c{calls}", "source": model.name, "concurrency": calls, **entry} for calls in settings]
        Path(folder, "fleet.yaml").write_text(json.dumps({"services": services}))
        with commands.serve(Path(folder, "fleet.yaml")) as server:
            rounds = [[_per_second(server, f"c{calls}", width) for calls in settings] for _ in range(_ROUNDS)]
    rates = np.median(rounds, axis=0)
    yield f"| {title}: `concurrency` | Requests/s | Of the best |"
    yield "|---|--:|--:|"
    for calls, rate in zip(settings, rates, strict=True):
        yield f"| {calls}{' (the default)' * (calls == default)} | {rate:.0f} | {rate / rates.max():.0%} |"


def _write_model(path: Path, layers: int, width: int) -> Path:
    """Each layer only moves values along, so a row that holds one number comes back unchanged."""
    shift = np.roll(np.eye(width, dtype=np.float32), 1, axis=1)
    names = ["x", *(f"h{layer}" for layer in range(1, layers)), "y"]
    nodes = [helper.make_node("MatMul", [names[n], f"w{n}"], [names[n + 1]]) for n in range(layers)]
    weights = [numpy_helper.from_array(shift, f"w{n}") for n in range(layers)]
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["n", width]) for name in "xy")
    graph = helper.make_graph(nodes, "shifts", [x], [y], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9), path)
    return path


def _per_second(server: commands.Running, service: str, width: int) -> float:
    def keep_calling(caller: int) -> int:
        client, body, calls = server.client(), eas.encode({"x": np.full((1, width), caller, np.float32)}), 0
        while time.perf_counter() < start + _SECONDS:
            np.testing.assert_array_equal(eas.decode(client.post(service, body).body)["y"], caller)
            calls += 1
        return calls

    start = time.perf_counter()
    with ThreadPoolExecutor(_CALLERS) as callers:
        return sum(callers.map(keep_calling, range(_CALLERS))) / (time.perf_counter() - start)
