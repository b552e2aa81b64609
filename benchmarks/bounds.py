"""A worker's memory, and a bystander's latency, beside calls that are large, expand, stall or go unread."""

import contextlib
import gzip
import http.client
import multiprocessing
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import grpc
import numpy as np
import psutil

from benchmarks import servers
from benchmarks.memory import peak_mb
from tests.support import commands, eas, models, traffic
from tritongate_core.wire.generated import tf_serving_pb2

_FLIGHT_MB, _BODY_MB = 64, 128
_STALLED_UPLOADS, _UNREAD_REPLIES = 100, 6
_STRING_INPUTS = [f"s{number}" for number in range(12)]
_GRAPHS = {
    "lookup": "(int64[n] x) => (float[n, 1024] y) <int64[2] size = {100, 1024}> "
    "{ table = ConstantOfShape(size) y = Gather(table, x) }",
    "strings": f"({', '.join(f'string[n, 1] {name}' for name in _STRING_INPUTS)}) => (string[n] y) "
    f"<int64 first = {{0}}> {{ all = Concat<axis = 1>({', '.join(_STRING_INPUTS)}) y = Gather<axis = 1>(all, first) }}",
}


def table() -> Iterator[str]:
    yield f"With `--max-flight-mb {_FLIGHT_MB}`.\n"
    yield "| Mix | Cut-over | Worker's peak above idle, MB | Helper's peak, MB | Bystander's p99, ms | Its failures |"
    yield "|--:|---|--:|--:|--:|--:|"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        exports = [models.write_onnx(folder / f"{service}.onnx", graph) for service, graph in _GRAPHS.items()]
        exports += [models.times(folder / f"{service}.onnx", 2) for service in ("double", "bystander")]
        for times in (1, 10):
            with commands.serve(*exports, "--max-flight-mb", _FLIGHT_MB) as server:
                yield f"| {times}x | No | {_measure(server, times)} |"
            with commands.serve(*exports) as old:
                shares = "{new_percent: 50, compare_percent: 50}"
                services = ", ".join(f"{export.stem}: {shares}" for export in exports[:-1])
                plan = f"old: http://127.0.0.1:{old.port}\nopen: true\n"
                plan += f"services: {{{services}, bystander: {{new_percent: 100}}}}\n"
                (file := folder / "cutover.yaml").write_text(plan)
                with commands.serve(*exports, "--max-flight-mb", _FLIGHT_MB, "--cutover", file) as server:
                    yield f"| {times}x | Yes | {_measure(server, times)} |"


def _measure(server: commands.Running, times: int) -> str:
    (worker,), _ = servers.worker_and_rest(server)
    calls, idle = _heavy_calls(server.port) * times, worker.memory_info().rss / 2**20
    spawn = multiprocessing.get_context("spawn")  # In this process, the bystander would wait for the callers' GIL.
    ours, theirs = spawn.Pipe()
    spawn.Process(target=_stand_by, args=(server.port, worker.pid, theirs), daemon=True).start()
    theirs.close()
    ours.recv()
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(8 * times) as pool:
        for _ in range(_STALLED_UPLOADS * times):
            _open(stack, server.port, "double", bytes(10_000), 1 << 20)
        list(pool.map(lambda call: call(), calls))
        for _ in range(_UNREAD_REPLIES * times):
            _open(stack, server.port, "lookup", body := eas.encode({"x": np.zeros(2500, np.int64)}), len(body))
        list(pool.map(lambda call: call(), calls))
    ours.send("stop")
    return f"{peak_mb(worker.pid) - idle:.0f} | {ours.recv()}"


def _stand_by(port: int, worker: int, pipe: Connection) -> None:
    """Call a small model until told to stop, and then send the rest of the table's row."""
    bystander, helper, seconds = traffic.Traffic(), 0.0, []
    pipe.send("started")
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        while not pipe.poll(0.01):
            started = time.perf_counter()
            bystander.send(traffic.over_eas, connection, "bystander")
            seconds.append(time.perf_counter() - started)
            with contextlib.suppress(psutil.Error):
                helper = max([helper, *(peak_mb(child.pid) for child in psutil.Process(worker).children())])
    pipe.recv()
    assert set(bystander.factors) == {2}
    pipe.send(f"{helper:.0f} | {np.percentile(seconds, 99) * 1e3:.0f} | {len(bystander.failures)}")


def _heavy_calls(port: int) -> list[Callable[[], object]]:
    client, rest = eas.Client(port), "/v1/models/double:predict"
    numbers = b'{"instances": [' + b"[0,1]," * 2_000_000 + b"[0,1]]}"
    texts = eas.encode(dict.fromkeys(_STRING_INPUTS, np.full((200_000, 1), b"a", object)))
    return [
        partial(_predict, port, _filled("lookup", ["x"], [1_000_000], dtype=9, int64_val=[1])),
        partial(_predict, port, _filled("strings", _STRING_INPUTS, [2_000_000, 1], dtype=7, string_val=[b"a"])),
        partial(_predict, port, b"\x12\x00" * 30_000_000),
        partial(client.post, "strings", texts),
        partial(client.request, "POST", rest, numbers),
        partial(
            client.request, "POST", rest, gzip.compress(bytes(2 * _BODY_MB << 20), 1), {"Content-Encoding": "gzip"}
        ),
        *[partial(client.post, "lookup", eas.encode({"x": np.zeros(20_000, np.int64)}))] * 8,
    ]


def _filled(service: str, inputs: list[str], shape: list[int], **tensor: object) -> bytes:
    tensor["tensor_shape"] = {"dim": [{"size": size} for size in shape]}
    request = tf_serving_pb2.PredictRequest(model_spec={"name": service}, inputs=dict.fromkeys(inputs, tensor))  # type: ignore[arg-type]
    return request.SerializeToString()


def _predict(port: int, message: bytes) -> None:
    with commands.open_channel(port) as channel, contextlib.suppress(grpc.RpcError):
        channel.unary_unary(traffic.PREDICT)(message, timeout=120)


def _open(stack: contextlib.ExitStack, port: int, service: str, body: bytes, length: int) -> None:
    """Send this much of a request, and never read."""
    connection = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
    connection.sendall(
        b"POST /api/predict/%b HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % (service.encode(), length)
    )
    connection.sendall(body)
