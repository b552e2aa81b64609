"""What models shaped like a production fleet's cost, beside the framework alone. Every answer is checked."""

import contextlib
import functools
import http.client
import json
import math
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks import fleet_models
from benchmarks.servers import TRITON_MODEL, cpu_seconds, process_tree
from benchmarks.targets import as_tensors, for_triton
from tests.support import commands, eas, metrics, models
from tritongate_core.manifest import DEFAULT_SIGNATURE
from tritongate_core.tensor import Arrays, Tensor, to_array
from tritongate_core.wire import triton
from tritongate_core.wire.tf_serving import grpc_codec as tf_serving
from tritongate_core.wire.tf_serving import rest_codec

_ROWS = range(200, 451, 25)
_ROUNDS, _ROUND_CPU_MS = 5, 400
_CPU_HEADER = (
    "| Model | Server | Clients | CPU ms a request | Over the framework | p50 ms |",
    "|---|---|--:|--:|--:|--:|",
)

_MakeRequest = Callable[[Sequence[str], int], Arrays]
"""Is given the names of the inputs, and the number of rows."""


@dataclass(frozen=True)
class _Server:
    """`send` takes the number of a request that was encoded beforehand."""

    name: str
    processes: Sequence[psutil.Process]
    send: Callable[[int], Any]
    decode: Callable[[Any], Arrays]


def click() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        yield from ranker(fleet_models.click(Path(folder, "click")), {"click": fleet_models.features}, rest=True)


def columns() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        yield from ranker(fleet_models.columns(Path(folder, "columns")), {"columns": fleet_models.features}, ("ctr",))


def deepfm() -> Iterator[str]:
    traffic: dict[str, _MakeRequest] = {
        "deepfm, one user": fleet_models.candidates,
        "deepfm, a user on each row": functools.partial(fleet_models.candidates, one_user=False),
    }
    with tempfile.TemporaryDirectory() as folder:
        yield from ranker(fleet_models.deepfm(Path(folder, "deepfm")), traffic, rest=True)


def ranker(
    export: Path, traffic: Mapping[str, _MakeRequest], outputs: tuple[str, ...] = (), *, rest: bool = False
) -> Iterator[str]:
    """`traffic` has each kind of request, by the name that its rows get in the table."""
    yield from _CPU_HEADER
    with commands.serve(f"bench={export}") as served:
        first_calls = []
        for name, make_request in traffic.items():
            framework, requests, expected = _tensorflow(export, outputs, make_request)
            over_eas = _eas("Tritongate, EAS", served, requests, outputs)
            first_calls.append((_run(over_eas, expected[:1], 1, 1)[1], _run(over_eas, expected[:1], 10, 1)[1]))
            sides = [(over_eas, 1), (over_eas, 4), (_tf_serving(served, requests, outputs), 1)]
            sides += [(_rest(served, requests), 1)] if rest else []
            yield from _compare(name, framework, sides, expected, _calls_for(framework, expected))
    first, later = first_calls[0]
    yield f"\nThe first call after /readyz took {first:.0f} ms, {first / later:.1f}x a later one."


def portable() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        export = fleet_models.click(Path(folder, "click"))
        framework, requests, expected = _tensorflow(export, (), fleet_models.features)
        commands.run("build", f"bench={export}", "-o", repository := Path(folder, "repository"))
        running = stack.enter_context(commands.triton(repository, "--fixed"))
        gateway = stack.enter_context(commands.serve("--triton", f"127.0.0.1:{running.port}"))
        servers = [
            _eas("Tritongate, EAS, portable repository", gateway, requests, (), behind=running),
            _triton(running, TRITON_MODEL, requests, ()),
        ]
        yield from _CPU_HEADER
        yield from _compare("click", framework, [(server, 1) for server in servers], expected, 4 * len(requests))


def _calls_for(framework: _Server, expected: Sequence[Arrays]) -> int:
    """Whole passes over the requests, and enough of them that the 10 ms ticks of the CPU clock do not matter."""
    cpu_ms = _run(framework, expected, len(expected), 1)[0]
    return len(expected) * math.ceil(_ROUND_CPU_MS / max(cpu_ms, 1) / len(expected))


def towers() -> Iterator[str]:
    yield "| Signatures | Target | concurrency | Memory of all processes, MB | Over one signature |"
    yield "|--:|---|--:|--:|--:|"
    with tempfile.TemporaryDirectory() as folder:
        export = fleet_models.towers(Path(folder, "towers"))
        names = [DEFAULT_SIGNATURE, "tower1", "tower2", "tower3"]
        runs = [
            (names[:1], "tritongate", 2),
            (names, "tritongate", 2),
            (names, "tritongate", 16),
            (names, "portable", 1),
        ]
        single = 0.0
        for signatures, target, concurrency in runs:
            settings = _yaml(Path(folder), export, signatures=signatures, concurrency=concurrency)
            with commands.serve(settings, "--target", target) as served:
                for signature in signatures:
                    _, requests, expected = _tensorflow(export, (), fleet_models.features, signature)
                    _run(_eas("", served, requests, (), signature), expected, 100, 16)
                memory = sum(process.memory_full_info().pss for process in process_tree(served)) / 2**20
            single = single or memory
            yield f"| {len(signatures)} | {target} | {concurrency} | {memory:,.0f} | {memory / single:.2f}x |"


def minilm() -> Iterator[str]:
    import onnxruntime

    requests = [fleet_models.tokens(length) for length in np.random.default_rng(0).permutation(np.arange(5, 43))]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        export = models.minilm(Path(folder))
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Spinning would count as its CPU.
        session = onnxruntime.InferenceSession(export, options)
        framework = _Server(
            "ONNX Runtime alone",
            [psutil.Process()],
            lambda number: session.run(None, requests[number]),
            lambda results: {"last_hidden_state": results[0]},
        )
        expected = [framework.decode(framework.send(number)) for number in range(len(requests))]
        gateways = {
            name: stack.enter_context(commands.serve(_yaml(Path(folder), export, pad_variable_length=pad)))
            for name, pad in (("Tritongate, EAS", False), ("Tritongate, EAS, padding on", True))
        }
        commands.run("build", f"bench={export}", "-o", repository := Path(folder, "repository"))
        direct = _triton(stack.enter_context(commands.triton(repository, "--fixed")), TRITON_MODEL, requests, ())
        servers = [*(_eas(name, gateway, requests, ()) for name, gateway in gateways.items()), direct]
        yield from _CPU_HEADER
        yield from _compare("MiniLM", framework, [(server, 16) for server in servers], expected, 4 * len(requests))
        for name, gateway in gateways.items():
            total, calls = (
                metrics.metric(gateway.client(), f"tritongate_merged_requests_{n}") for n in ("sum", "count")
            )
            yield f"\n{name}: {total / calls:.2f} requests a call."


def _yaml(folder: Path, export: Path, **settings: object) -> Path:
    """A new file each time, because a running server follows edits to its own."""
    path = folder / f"{len(list(folder.iterdir()))}.yaml"
    path.write_text(json.dumps({"services": [{"name": "bench", "source": str(export), **settings}]}))
    return path


def _compare(
    model: str, framework: _Server, servers: Sequence[tuple[_Server, int]], expected: Sequence[Arrays], calls: int
) -> Iterator[str]:
    """Each server comes with its number of clients.

    The sides take turns, and each ratio is from one round, because the machine's speed drifts.
    """
    sides = [(framework, 1), *servers]
    rounds = [[_run(server, expected, calls, clients) for server, clients in sides] for _ in range(_ROUNDS + 1)][1:]
    for place, (server, clients) in enumerate(sides):
        cpu, p50 = (statistics.median(figures[place][kind] for figures in rounds) for kind in (0, 1))
        ratio = statistics.median(figures[place][0] / figures[0][0] for figures in rounds)
        yield f"| {model} | {server.name} | {clients} | {cpu:.1f} | {ratio:.2f}x | {p50:.1f} |"


def _run(server: _Server, expected: Sequence[Arrays], calls: int, clients: int) -> tuple[float, float]:
    """Return the CPU of a request and the median latency, in ms. The answers are checked after the clock stops."""

    def timed(number: int) -> tuple[Any, float]:
        started = time.perf_counter()
        return server.send(number % len(expected)), time.perf_counter() - started

    before = cpu_seconds(server.processes)
    with ThreadPoolExecutor(clients) as pool:
        results = list(pool.map(timed, range(calls)) if clients > 1 else map(timed, range(calls)))
    cpu = cpu_seconds(server.processes) - before
    for number, (reply, _) in enumerate(results):
        answer = server.decode(reply)
        for name, right in expected[number % len(expected)].items():
            np.testing.assert_allclose(answer[name].reshape(right.shape), right, rtol=1e-4, atol=1e-5)
    return cpu / calls * 1e3, statistics.median(seconds for _, seconds in results) * 1e3


def _tensorflow(
    export: Path, outputs: Sequence[str], make_request: _MakeRequest, name: str = DEFAULT_SIGNATURE
) -> tuple[_Server, list[Arrays], list[Arrays]]:
    """A session callable with TensorFlow's default settings, fed arrays that already exist; those; and its answers."""
    import tensorflow as tf
    from tensorflow.core.protobuf import config_pb2

    session = tf.compat.v1.Session(graph=tf.Graph())
    with session.graph.as_default():
        signature = tf.compat.v1.saved_model.load(session, ["serve"], str(export)).signature_def[name]
    inputs, fetched = sorted(signature.inputs), list(outputs or signature.outputs)
    options = config_pb2.CallableOptions(
        feed=[signature.inputs[key].name for key in inputs], fetch=[signature.outputs[key].name for key in fetched]
    )
    call = session._make_callable_from_options(options)
    requests = [make_request(inputs, rows) for rows in _ROWS]
    server = _Server(
        "TensorFlow alone",
        [psutil.Process()],
        lambda number: call(*requests[number].values()),
        lambda results: dict(zip(fetched, results, strict=True)),
    )
    return server, requests, [server.decode(server.send(number)) for number in range(len(requests))]


def _eas(
    name: str,
    gateway: commands.Running,
    requests: Sequence[Arrays],
    outputs: Sequence[str],
    signature: str = "",
    behind: commands.Running | None = None,
) -> _Server:
    send = _poster(gateway, "/api/predict/bench", [eas.encode(request, signature, outputs) for request in requests])
    return _Server(name, process_tree(gateway) + (process_tree(behind) if behind else []), send, eas.decode)


def _rest(gateway: commands.Running, requests: Sequence[Arrays]) -> _Server:
    """The row form, which most clients send, and which costs more to read than the columnar one."""

    def body(request: Arrays) -> bytes:
        columns = [rest_codec.to_json_value(array) for array in request.values()]
        return rest_codec.dumps(
            {"instances": [dict(zip(request, row, strict=True)) for row in zip(*columns, strict=True)]}
        )

    send = _poster(gateway, "/v1/models/bench:predict", list(map(body, requests)))
    decode = functools.partial(rest_codec.decode_reply, call="predict")
    return _Server("Tritongate, TF Serving REST", process_tree(gateway), send, decode)


def _poster(gateway: commands.Running, path: str, bodies: Sequence[bytes]) -> Callable[[int], bytes]:
    this_thread = threading.local()

    def send(number: int) -> bytes:
        connection = vars(this_thread).setdefault("connection", http.client.HTTPConnection("127.0.0.1", gateway.port))
        connection.request("POST", path, bodies[number])
        response = connection.getresponse()
        body: bytes = response.read()
        if response.status != http.client.OK:
            raise RuntimeError(f"{path} answered {response.status}: {body[:200]!r}\n{gateway.output}")
        return body

    return send


def _tf_serving(gateway: commands.Running, requests: Sequence[Arrays], outputs: Sequence[str]) -> _Server:
    bodies = [tf_serving.encode_request(tf_serving.ModelSpec("bench"), as_tensors(one), outputs) for one in requests]
    call = commands.open_channel(gateway.port).unary_unary("/tensorflow.serving.PredictionService/Predict")
    return _Server(
        "Tritongate, TF Serving gRPC",
        process_tree(gateway),
        lambda number: call(bodies[number]),
        lambda reply: _arrays(tf_serving.decode_response(reply)[1]),
    )


def _triton(running: commands.Running, model: str, requests: Sequence[Arrays], outputs: tuple[str, ...]) -> _Server:
    bodies = [triton.encode_request(model, for_triton(request), outputs, {}) for request in requests]
    call = commands.open_channel(running.port).unary_unary(triton.MODEL_INFER)
    return _Server(
        "Triton called directly, portable repository",
        process_tree(running),
        lambda number: call(bodies[number]),
        lambda reply: _arrays(triton.decode_response(reply)),
    )


def _arrays(tensors: Mapping[str, Tensor]) -> Arrays:
    return {name: to_array(tensor) for name, tensor in tensors.items()}
