"""The rules for memory and time: every byte is charged and given back, and one caller cannot hurt another."""

import asyncio
import contextlib
import gzip
import json
import os
import random
import time
import tracemalloc
from functools import partial
from threading import current_thread

import numpy as np
import pytest

from gateway.cutover.plan import CutoverPlan, OldServer, Split
from gateway.dispatch import offload
from gateway.dispatch.budget import Budget, Claim
from gateway.protocols import model_side
from tests.support import eas, offline
from tests.support.models import spec
from tritongate_core.errors import InvalidArgumentError, QueueFullError, TooLargeError
from tritongate_core.wire import parse_cost, tensor_proto
from tritongate_core.wire.eas import tf_body
from tritongate_core.wire.generated import eas_pb2, mindspore_pb2, tf_serving_pb2
from tritongate_core.wire.grpc_frames import parse
from tritongate_core.wire.mindspore import grpc_codec as mindspore

MB = 1 << 20
PREDICT = "/tensorflow.serving.PredictionService/Predict"
CLASSIFY = "/tensorflow.serving.PredictionService/Classify"
GRPC = {b"content-type": b"application/grpc"}
X = [spec("x", "float32", [-1, 2])]
MORE_MODELS = [
    offline.manifest("lookup", X, [spec("y", "float32", [-1, 1024])]),
    offline.manifest("strings", [spec(f"s{number}", "string", [-1, 1]) for number in range(12)], X),
    offline.manifest("bystander", X, X),
    offline.manifest("narrow", X, [spec("y", "int8", [-1, 2 * MB])]),
    offline.manifest("hollow", X, [spec("y", "float32", [-1, 100_000, 0])]),
]


@pytest.fixture
def scenario(tmp_path, monkeypatch):
    monkeypatch.setattr(offline, "MANIFESTS", [*offline.MANIFESTS, *MORE_MODELS])

    async def main(steps, settings):
        async with offline.gateway(tmp_path, **{"max_body_bytes": 128 * MB} | settings) as gateway:
            return await steps(gateway)

    return lambda steps, **settings: asyncio.run(main(steps, settings))


def rows(count):
    return eas.encode({"x": np.ones((count, 2), np.float32)})


def filled(name, shape, inputs=("x",), **tensor):
    """A PredictRequest whose one value stands for the whole shape."""
    tensor = (tensor or {"dtype": 1, "float_val": [1]}) | {"tensor_shape": {"dim": [{"size": size} for size in shape]}}
    request = tf_serving_pb2.PredictRequest(model_spec={"name": name}, inputs=dict.fromkeys(inputs, tensor))
    return request.SerializeToString()


def framed(message):
    return len(message).to_bytes(5) + message


def cause(answer):
    return int(answer.headers.get(b"tritongate-cause", answer.status))


class Caller:
    """It can stall in its upload, or leave its reply unread, until it leaves."""

    def __init__(self, app, path, body, headers=None, stalls="nowhere"):
        self.left, self._stalls, self._chunks = (
            asyncio.Event(),
            stalls,
            [body[: len(body) // 2], body[len(body) // 2 :]],
        )
        scope = {"path": path, "raw_path": path.encode(), "query_string": b"", "method": "POST"}
        scope |= {"headers": list((headers or {}).items()), "server": ("127.0.0.1", 1), "client": ("127.0.0.1", 2)}
        self.task = asyncio.create_task(app(scope, self._receive, self._send))

    async def _receive(self):
        if self._stalls == "uploading" and len(self._chunks) == 1:
            await self.left.wait()
        if self.left.is_set():
            return {"type": "http.disconnect"}
        chunk = self._chunks.pop(0) if self._chunks else b""
        return {"type": "http.request", "body": chunk, "more_body": bool(self._chunks)}

    async def _send(self, message):
        if self._stalls == "reading" and message.get("body"):
            await self.left.wait()
        if self.left.is_set():
            raise ConnectionResetError


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


def test_a_reply_that_is_declared_past_the_limit_is_refused_before_any_call(scenario):
    async def steps(gateway):
        return cause(await gateway.grpc(PREDICT, filled("lookup", [1_000_000, 2]))), gateway.pool.calls

    assert scenario(steps) == (413, [])


def test_large_replies_are_charged_so_that_only_as_many_run_as_fit(scenario):
    async def steps(gateway):
        answers = await asyncio.gather(*(gateway.send("/api/predict/lookup", rows(5000)) for _ in range(8)))
        return sorted(map(cause, answers)), gateway.app.budget.bytes.used

    assert scenario(steps, max_flight_bytes=16 * MB) == ([200] + [450] * 7, 0)


def test_json_that_would_pass_the_limit_is_refused_although_its_tensors_fit(scenario):
    body = json.dumps({"instances": [[1, 2]] * 250}).encode()
    assert (
        scenario(lambda gateway: gateway.send("/v1/models/lookup:predict", body), max_body_bytes=250 * 4096).status
        == 413
    )


def test_the_limit_on_a_grpc_reply_leaves_out_its_length_prefix(scenario):
    def ask(gateway):
        return gateway.grpc(PREDICT, filled("lookup", [1, 2]))

    size = len(scenario(ask).body) - 5
    assert [cause(scenario(ask, max_body_bytes=limit)) for limit in (size, size - 1)] == [200, 413]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/api/predict/narrow", rows(1)),
        ("/v1/models/hollow:predict", b'{"instances": [[1, 2]]}'),
        ("/model/servable:same", b'{"instances": [{"value": {"b64": "", "type": "int8", "shape": [100000, 0]}}]}'),
    ],
    ids=["narrow numbers", "empty rows", "a servable's empty rows"],
)
def test_a_reply_of_few_bytes_and_many_items_is_written_off_the_event_loop(scenario, monkeypatch, path, body):
    threads, encode = [], model_side._encode_within
    monkeypatch.setattr(model_side, "_encode_within", lambda *args: threads.append(current_thread()) or encode(*args))
    assert cause(scenario(lambda gateway: gateway.send(path, body))) == 200
    assert threads != [current_thread()]


def test_nested_objects_count_towards_a_parse():
    assert parse_cost.of_json(b'{"a":' * 10_000 + b"1" + b"}" * 10_000) == 10_000


@pytest.mark.parametrize(("tensors", "fields"), [(1, 400_000), (40, 10_000)])
@pytest.mark.parametrize(
    ("decode", "unpacked"),
    [(partial(tensor_proto.decode, max_bytes=MB), b"\x50\x07"), (tf_body.decode_arrays, b"\x38\x07")],
)
def test_few_of_a_requests_unknown_fields_are_ever_listed(monkeypatch, decode, unpacked, tensors, fields):
    listed, list_fields = [], tensor_proto.UnknownFieldSet
    monkeypatch.setattr(tensor_proto, "UnknownFieldSet", lambda one: listed.append(list_fields(one)) or listed[-1])
    decoded = decode({f"x{number}": b"\x08\x09" + unpacked + b"\x78\x01" * fields for number in range(tensors)})
    assert [bytes(tensor.data) for tensor in decoded.values()] == [(7).to_bytes(8, "little")] * tensors
    assert sum(map(len, listed)) < 40_000


@pytest.mark.parametrize("piece", [b"\x2a\x00", b"\x12\x00"], ids=["values", "shape"])
def test_a_tensor_in_countless_pieces_takes_little_memory_to_join(piece):
    tracemalloc.start()
    try:
        tensors = tensor_proto.decode({"x": b"\x08\x01\x2a\x04\0\0\x80\x3f" + piece * 50_000}, MB)
        assert tracemalloc.get_traced_memory()[1] < MB
    finally:
        tracemalloc.stop()
    assert tensors["x"].data == np.float32(1).tobytes()


def test_strings_that_only_fill_a_shape_count_as_what_they_become(scenario):
    def request(count):
        return filled("strings", [count, 1], [f"s{number}" for number in range(12)], dtype=7, string_val=[b"a"])

    async def steps(gateway):
        return [cause(await gateway.grpc(PREDICT, request(count))) for count in (2_000_000, 5000)]

    assert scenario(steps) == [413, 200]


@pytest.mark.parametrize("path", ["/api/predict/plain", "/api/predict/torch", PREDICT, mindspore.PREDICT])
def test_countless_empty_entries_are_refused_without_being_parsed(scenario, path, monkeypatch):
    body = b"\x12\x00" * (2 * MB)
    monkeypatch.setattr(offload, "_helper", None)
    answer = scenario(lambda gateway: gateway.send(path, body) if "api" in path else gateway.grpc(path, body))
    assert cause(answer) == 400


@pytest.mark.parametrize("over_grpc", [False, True], ids=["eas", "grpc"])
def test_stalled_uploads_to_one_service_leave_slots_for_another(scenario, over_grpc, monkeypatch):
    async def steps(gateway):
        call = (PREDICT, framed(filled("plain", [1, 2])), GRPC) if over_grpc else ("/api/predict/plain", rows(1))
        stalled = [Caller(gateway.app, *call, stalls="uploading") for _ in range(40)]
        await asyncio.sleep(0)
        answers = await gateway.send("/api/predict/bystander", rows(1)), await gateway.grpc(PREDICT, small)
        for caller in stalled:
            caller.left.set()
        await asyncio.gather(*(caller.task for caller in stalled))
        return list(map(cause, answers)), gateway.app.budget.slots.used

    small = filled("bystander", [1, 2])
    monkeypatch.setattr("gateway.dispatch.budget._STALLED_SECONDS", 0)
    assert scenario(steps, max_flight_requests=32) == ([200, 200], 0)


def test_an_overdrawn_service_sends_no_more_calls_and_the_others_go_on():
    budget = Budget(64 * MB, 100)
    budget.share_among(4)
    waiting, bystander = Claim(budget, "a"), Claim(budget, "c")
    waiting.reserve(100)
    for name in "ab":
        Claim(budget, name).resize(100 * MB)
    with pytest.raises(QueueFullError, match="'a' holds its share"):
        waiting.refuse_if_overdrawn()
    bystander.reserve(MB)
    bystander.refuse_if_overdrawn()


def test_only_what_is_not_a_run_of_raw_values_counts_towards_a_parse():
    def cost(**tensor):
        body = eas_pb2.PredictRequest(inputs={"x": tensor}).SerializeToString()
        return parse_cost.of_protobuf(eas_pb2.PredictRequest, body)

    assert cost(float_val=[1] * MB) < 10
    assert cost(string_val=[bytes(MB)] * 5) < 10
    assert min(cost(string_val=[b""] * MB), cost(array_shape={"dim": [1] * 2 * MB})) >= MB // 8
    assert parse_cost.of_protobuf(mindspore_pb2.PredictRequest, b"\xff" * MB) == MB // 16


def test_every_protocol_gives_the_same_answers_through_the_helper_process(scenario, monkeypatch):
    texts = {f"s{number}": np.full((5000, 1), b"a", object) for number in range(12)}
    examples = {"model_spec": {"name": "head"}, "input": {"example_list": {"examples": [b""] * 3}}}
    instance = {"items": {"value": {"dtype": 14, "bytes_val": [b"a"]}}}
    method = mindspore_pb2.PredictRequest(
        servable_spec={"name": "servable", "method_name": "same"}, instances=[instance]
    )

    async def answers(gateway):
        calls = [
            gateway.send("/api/predict/strings", eas.encode(texts)),
            gateway.send("/api/predict/plain", b"\x12\x00"),
            gateway.send("/v1/models/plain:predict", b'{"instances": [[1, 2]]}'),
            gateway.send("/v1/models/plain:predict", b'{"instances": [[1, "a"]]}'),
            gateway.send("/v1/models/head:classify", b'{"examples": [{"a": 1}]}'),
            gateway.send("/model/servable:same", b'{"instances": [{"value": [1.5]}]}'),
            gateway.grpc(PREDICT, filled("plain", [200_000, 2])),
            gateway.grpc(CLASSIFY, tf_serving_pb2.ExamplesRequest(**examples).SerializeToString()),
            gateway.grpc(mindspore.PREDICT, method.SerializeToString()),
        ]
        return [(cause(answer), answer.body) for answer in await asyncio.gather(*calls)]

    async def steps(gateway):
        here = await answers(gateway)
        for name in ("of_json", "of_protobuf"):
            monkeypatch.setattr(parse_cost, name, lambda *_: 1)
        monkeypatch.setattr(model_side, "_QUICK_BYTES", 0)
        monkeypatch.setattr(offload, "_MAX_INLINE_VALUES", 0)
        monkeypatch.setattr(offload, "_MAX_THREAD_VALUES", 0)
        assert [status for status, _ in here] == [200, 400, 200, 400, 200, 200, 200, 200, 200]
        assert await answers(gateway) == here

    scenario(steps)


def test_the_helper_is_ended_if_it_grows_too_far_or_its_caller_leaves_and_is_then_replaced(monkeypatch):
    def run(function, *args):
        return offload.offload(0, 1 << 30, function, *args)

    async def steps():
        first = await run(os.getpid)
        with pytest.raises(InvalidArgumentError, match="not valid protobuf"):
            await run(parse, tf_serving_pb2.StatusRequest, b"\xff")
        assert await run(os.getpid) == first != os.getpid()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(run(time.sleep, 600), 0.1)
        assert await run(os.getpid) != first
        monkeypatch.setattr(offload, "_HELPER_BASE_BYTES", MB)
        with pytest.raises(TooLargeError):
            await run(time.sleep, 600)

    asyncio.run(steps())


async def old_server(recovered, reader, writer):
    """By the size of the request, it hangs or sends a reply of up to 3 MB."""
    with (
        contextlib.closing(writer),
        contextlib.suppress(OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError),
    ):
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        if b"bystander" not in head and len(head) % 3 == 0:
            await recovered.wait()
        elif head.startswith(b"post"):
            await reader.readexactly(int(head.partition(b"content-length: ")[2].partition(b"\r")[0] or 0))
            size = 10 if b"bystander" in head else 3 * MB
            writer.write(b"HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: %d\r\n\r\n%b" % (size, bytes(size)))
            await writer.drain()


@pytest.mark.parametrize("cutover", [False, True], ids=["alone", "cut-over"])
@pytest.mark.parametrize("seed", range(3))
def test_under_any_mix_a_bystander_is_answered_and_the_budget_returns_to_zero(tmp_path, monkeypatch, seed, cutover):
    chance, callers, recovered = random.Random(seed), [], asyncio.Event()
    instances = [{"value": [1] * 100}] * 300
    calls = [
        *(("/api/predict/" + name, rows(count)) for name in ("plain", "lookup") for count in (1, 400, 100_000)),
        *(
            (PREDICT, framed(filled(name, [count, 2])), GRPC)
            for name in ("plain", "lookup")
            for count in (700, 300_000)
        ),
        (PREDICT, framed(filled("plain", [1, 2], dtype=1, tensor_content=bytes(3 * MB))), GRPC),
        *(("/api/predict/gzip", gzip.compress(body, 1)) for body in (rows(200_000), bytes(20 * MB))),
        ("/v1/models/lookup:predict", json.dumps({"instances": [[1, 2]] * 50}).encode()),
        ("/v1/models/plain:predict", json.dumps({"instances": [[1, 2]] * 20_000}).encode()),
        ("/model/servable:same", json.dumps({"instances": instances}).encode()),
        ("/api/predict/unknown", rows(100_000)),
    ]

    async def mix(gateway):
        budget, model_runs = gateway.app.budget, asyncio.Event()
        gateway.pool.before_answer = lambda model: asyncio.sleep(0) if "bystander" in model.name else model_runs.wait()
        for _ in range(30):
            for _ in range(chance.randrange(6)):
                path, body, *headers = chance.choice(calls)
                headers = {
                    b"content-length": b"%d" % len(body),
                    b"padding": b"a" * chance.randrange(1, 4),
                    **dict(*headers),
                }
                callers.append(
                    Caller(gateway.app, path, body, headers, chance.choice(["uploading", "reading", "nowhere"]))
                )
            for caller in chance.sample(callers, min(len(callers), 2)):
                caller.left.set()
            chance.choice([model_runs.set, model_runs.clear])()
            over_http = await gateway.send("/api/predict/bystander", rows(1))
            assert (cause(over_http), cause(await gateway.grpc(PREDICT, filled("bystander", [1, 2])))) == (200, 200)
            assert budget.bytes.used < 2 * budget.bytes.limit + 4 * 4 * MB
        model_runs.set()
        for caller in callers:
            caller.left.set()
        await until(lambda: all(caller.task.done() for caller in callers))
        assert {type(caller.task.exception()).__name__ for caller in callers} <= {"NoneType", "CutShortError"}
        recovered.set()  # No caller waits for a copy that is only compared, so that has a minute.
        await until(lambda: not budget.bytes.used)
        assert not any([*budget.bytes.by_service.values(), *budget.slots.by_service.values(), *budget.unnamed])

    async def main():
        async with await asyncio.start_server(partial(old_server, recovered), "127.0.0.1", 0) as listening:
            old = OldServer(*[f"http://127.0.0.1:{listening.sockets[0].getsockname()[1]}"] * 2, is_open=True)
            splits = {name: Split(old, 50, 50, 1e-4, None) for name in ("plain", "lookup", "gzip", "servable")}
            plan = CutoverPlan(old, splits | {"bystander": Split(old, 100, 0, 1e-4, None)}) if cutover else None
            limits = {"max_body_bytes": 4 * MB, "max_flight_bytes": 8 * MB, "max_flight_requests": 128}
            async with offline.gateway(tmp_path, cutover=plan, **limits) as gateway:
                try:
                    await mix(gateway)
                finally:
                    for caller in callers:
                        caller.left.set()

    monkeypatch.setattr(offline, "MANIFESTS", [*offline.MANIFESTS, *MORE_MODELS])
    asyncio.run(main())
