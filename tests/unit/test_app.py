"""What surrounds every protocol: limits, tokens, version changes, traces, logs and recordings."""

import asyncio
import dataclasses
import json

import numpy as np
import pytest

from gateway.server.settings import WorkerSettings
from tests.support import eas, offline
from tritongate_core import errors
from tritongate_core.contract.rows import Failure
from tritongate_core.errors import CAUSE_HEADER, NotReadyError, NotSentError
from tritongate_core.request_files import recording
from tritongate_core.tensor import DTYPES, from_array, to_array
from tritongate_core.wire.generated import tf_serving_pb2
from tritongate_core.wire.mindspore import grpc_codec as mindspore
from tritongate_core.wire.mindspore.instances import Value
from tritongate_core.wire.tf_serving import grpc_codec as tf_serving

X = np.array([[1, 2]], np.float32)
ROW = eas.encode({"x": X})
PREDICT = "/tensorflow.serving.PredictionService/Predict"
TRACE = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
INSTANCE = {"value": Value("str", (), b"a")}


@pytest.fixture
def scenario(tmp_path):
    def run(steps, **settings):
        async def main():
            async with offline.gateway(tmp_path, **settings) as gateway:
                return await steps(gateway)

        return asyncio.run(main())

    return run


def predict(name, **spec):
    return tf_serving.encode_request(tf_serving.ModelSpec(name, **spec), {"x": from_array(X, DTYPES["float32"])})


def method(name="servable"):
    return mindspore.encode_request(mindspore.ServableSpec(name, "same"), [INSTANCE])


async def until(condition):
    while not await condition():
        await asyncio.sleep(0.05)


@pytest.mark.parametrize("limit", [{"max_flight_requests": 4}, {"max_flight_bytes": 4 * len(ROW)}], ids=str)
def test_past_a_limit_in_flight_requests_are_refused_until_there_is_room(scenario, limit):
    async def steps(gateway):
        gate = asyncio.Event()
        gateway.pool.before_answer = lambda _: gate.wait()
        held = [asyncio.create_task(gateway.send("/api/predict/plain", ROW)) for _ in range(3)]
        await asyncio.sleep(0)
        refused = [
            (await gateway.send("/api/predict/plain", ROW)).status,
            (await gateway.send("/v1/models/plain:predict", b"{}")).status,
            (await gateway.grpc(PREDICT, predict("plain"))).headers[b"grpc-status"],
            (await gateway.send("/healthz", method="GET")).status,
        ]
        gate.set()
        answered = [*await asyncio.gather(*held), await gateway.send("/api/predict/plain", ROW)]
        return refused, [answer.status for answer in answered]

    assert scenario(steps, **limit) == ([450, 503, b"14", 200], [200] * 4)


def test_an_oversized_grpc_message_is_refused_by_its_prefix(scenario):
    async def steps(gateway):
        chunks = [(offline.LIMIT + 1).to_bytes(5), None]  # The second would fail if it were read.
        return await gateway.send(PREDICT, chunks, {b"content-type": b"application/grpc"})

    assert scenario(steps).headers[b"grpc-status"] == b"8"


def test_a_grpc_caller_s_own_deadline_ends_its_call(scenario):
    async def steps(gateway):
        gateway.pool.before_answer = lambda _: asyncio.Event().wait()
        return await gateway.grpc(PREDICT, predict("plain"), {b"grpc-timeout": b"20m"})

    assert scenario(steps).headers[b"grpc-message"] == b"no answer within the deadline of 20 ms"


def test_a_fault_of_ours_is_never_sent_as_a_grpc_success(scenario):
    async def steps(gateway):
        gateway.pool.before_answer = None
        return await gateway.grpc(PREDICT, predict("plain"))

    answer = scenario(steps)
    assert (answer.headers[b"grpc-status"], answer.body) == (b"13", b"")


@pytest.mark.parametrize(
    ("settings", "headers", "statuses"),
    [
        ({}, {}, (401, b"16")),
        ({}, {b"authorization": b"Bearer common"}, (200, b"0")),
        ({"clients_verified": True}, {}, (200, b"0")),
    ],
)
def test_a_servable_takes_a_token_or_a_verified_certificate(scenario, settings, headers, statuses):
    async def steps(gateway):
        rest = await gateway.send("/model/servable:same", b'{"instances": {"value": 1}}', headers)
        return rest.status, (await gateway.grpc(mindspore.PREDICT, method(), headers)).headers[b"grpc-status"]

    assert scenario(steps, tokens=["common"], **settings) == statuses


def test_each_kind_of_service_tells_the_other_kind_s_clients_what_it_takes(scenario):
    async def steps(gateway):
        return await gateway.send("/api/predict/servable", ROW), await gateway.grpc(mindspore.PREDICT, method("plain"))

    eas_answer, mindspore_answer = scenario(steps)
    assert (eas_answer.status, b"use a MindSpore Serving client" in eas_answer.body) == (400, True)
    text = "Request servable(plain) method(same) , method is not available; it takes EAS and TensorFlow Serving calls"
    assert mindspore.decode_reply(mindspore_answer.body[5:]) == Failure(2, text)


@pytest.mark.parametrize(
    ("path", "message", "failure", "status", "cause"),
    [
        (PREDICT, predict("plain"), None, b"0", None),
        (PREDICT, predict("guarded"), None, b"16", b"401"),
        (PREDICT, predict("plain"), errors.QueueFullError, b"14", b"450"),
        (PREDICT, predict("plain"), errors.NotReadyError, b"14", b"503"),
        ("/grpc.health.v1.Health/Check", b"\n\1?", None, b"5", b"404"),
        (mindspore.PREDICT, method(), None, b"0", None),
        (mindspore.PREDICT, b"\xff", None, b"3", b"400"),
        (mindspore.PREDICT, method("absent"), None, b"0", b"404"),
        (mindspore.PREDICT, method(), errors.QueueFullError, b"0", b"450"),
        (mindspore.PREDICT, method(), errors.DeadlineExceededError, b"0", b"408"),
    ],
)
def test_every_grpc_refusal_and_no_success_names_its_cause_in_a_trailer(
    scenario, path, message, failure, status, cause
):
    async def fail(_model):
        if failure:
            raise failure("no")

    async def steps(gateway):
        gateway.pool.before_answer = fail
        return (await gateway.grpc(path, message)).headers

    trailers = scenario(steps)
    assert (trailers[b"grpc-status"], trailers.get(CAUSE_HEADER.encode())) == (status, cause)


def test_a_version_s_queue_is_reported_until_it_is_both_unloaded_and_idle(scenario):
    async def steps(gateway):
        async def reported():
            await gateway.app.wait_for_catalog()
            return b'queued_requests{service="plain"' in (await gateway.send("/metrics", method="GET")).body

        gate = asyncio.Event()
        gateway.pool.before_answer = lambda _: gate.wait()
        call = asyncio.create_task(gateway.send("/api/predict/plain", ROW))
        await until(lambda: asyncio.sleep(0, gateway.pool.calls))
        del gateway.pool.manifests["plain.1.m"]
        while_busy = await reported()
        gate.set()
        return while_busy, (await call).status, await reported()

    assert scenario(steps) == (True, 200, False)


def test_saved_tokens_replace_the_old_ones(scenario, tmp_path):
    async def steps(gateway):
        async def takes(token):
            return (await gateway.send("/api/predict/guarded", ROW, {b"authorization": token})).status == 200

        dataclasses.replace(WorkerSettings.load(tmp_path), service_tokens={"guarded": ["new"]}).save(tmp_path)
        await until(lambda: takes(b"new"))
        return await takes(b"secret")

    assert scenario(steps) is False


def replace_version(gateway, error, *, stateful):
    """Version 2 takes the place of version 1 just as a call reaches it."""
    pool = gateway.pool

    async def swap(model):
        if model.manifest.version == 1:
            del pool.manifests[model.name]
            pool.manifests["plain.2.m"] = dataclasses.replace(model.manifest, version=2, models=("plain.2.m",))
            raise error("gone")

    plain = pool.manifests["plain.1.m"]
    signature = dataclasses.replace(plain.signatures[0], stateful=stateful)
    pool.manifests["plain.1.m"] = dataclasses.replace(plain, signatures=(signature,))
    pool.before_answer = swap


@pytest.mark.parametrize(
    ("spec", "error", "stateful", "status", "calls"),
    [
        ({}, NotReadyError, False, b"0", 2),
        ({"label": "stable"}, NotSentError, False, b"0", 2),
        ({"version": 1}, NotSentError, False, b"5", 1),
        ({}, NotSentError, True, b"0", 2),
        ({}, NotReadyError, True, b"13", 1),
    ],
)
def test_a_call_follows_its_service_to_the_next_version_if_that_is_safe(scenario, spec, error, stateful, status, calls):
    async def steps(gateway):
        replace_version(gateway, error, stateful=stateful)
        await gateway.app.wait_for_catalog()
        return await gateway.grpc(PREDICT, predict("plain", **spec)), len(gateway.pool.calls)

    answer, made = scenario(steps)
    assert (answer.headers[b"grpc-status"], made) == (status, calls)
    assert status != b"0" or tf_serving.decode_response(answer.body[5:])[0].version == 2


@pytest.mark.parametrize(
    ("headers", "passed"),
    [
        ({b"traceparent": TRACE.encode(), b"tracestate": b"a=b"}, (("traceparent", TRACE), ("tracestate", "a=b"))),
        ({b"traceparent": TRACE.encode(), b"tracestate": b"\xff"}, (("traceparent", TRACE),)),
        ({b"traceparent": b"00-nonsense"}, ()),
    ],
)
def test_a_valid_trace_context_goes_on_to_triton_even_in_a_merged_call(scenario, headers, passed):
    async def steps(gateway):
        await gateway.send("/api/predict/plain", ROW)  # Nothing is merged until a call has been measured.
        gateway.pool.calls.clear()
        await asyncio.gather(*(gateway.send("/api/predict/plain", ROW, given) for given in ({}, headers, {})))
        return gateway.pool.calls

    assert scenario(steps) == [("plain.1.m", passed)]


def test_the_access_log_keeps_a_caller_s_text_as_text_and_no_secret(scenario, tmp_path):
    async def steps(gateway):
        headers = {b"authorization": b"secret", b"x-request-id": b"mine", b"traceparent": TRACE.encode()}
        first = await gateway.send("/api/predict/guarded", ROW, headers, query=b"token=secret")
        return first, await gateway.send('/model/a\n"\x1b:m', b"{}", {b"x-request-id": b"a b"})

    answers = scenario(steps, access_log=str(tmp_path / "log"))
    text = (tmp_path / "log").read_text()
    first, second = map(json.loads, text.splitlines())
    assert "secret" not in text and "\x1b" not in text
    assert [answer.headers[b"x-request-id"].decode() for answer in answers] == ["mine", second["id"]]
    keys = ("protocol", "service", "version", "status", "trace", "bytes_in")
    assert [first[key] for key in keys] == ["eas", "guarded", 1, 200, TRACE[3:35], len(ROW)]
    assert (second["path"], second["service"], second["status"]) == ('/model/a\n"\x1b:m', None, 404)


def test_metrics_count_the_cause_on_every_protocol_and_no_unknown_name(scenario):
    async def steps(gateway):
        await gateway.grpc(PREDICT, predict("plain", signature="other"))
        await gateway.grpc(mindspore.PREDICT, method("stranger"))
        return (await gateway.send("/metrics", method="GET")).body.decode()

    text = scenario(steps)
    assert 'requests_total{protocol="tf_serving_grpc",service="plain",status="400",version="1"} 1.0' in text
    assert 'requests_total{protocol="mindspore_grpc",service="",status="404",version=""} 1.0' in text
    assert 'tritongate_queued_requests{service="plain",version="1"} 0.0' in text
    assert "stranger" not in text


def test_a_recording_holds_answered_requests_without_credentials_and_stops_at_its_size(scenario, tmp_path):
    async def steps(gateway):
        await gateway.grpc(mindspore.PREDICT, method())
        await gateway.send("/api/predict/guarded", ROW)
        for _ in range(50):
            await gateway.send("/api/predict/guarded", ROW, {b"authorization": b"secret"})

    path = tmp_path / "recording.jsonl"
    scenario(steps, record=str(path), record_rate=1, record_max_bytes=2000)
    first, *others = recording.decode(path.read_bytes().splitlines(keepends=True))
    assert (first.service, first.signature, first.instances) == ("servable", "same", [INSTANCE])
    assert {(one.service, one.signature, str(to_array(one.inputs["x"]))) for one in others} == {
        ("guarded", "serving_default", str(X))
    }
    assert 1800 < path.stat().st_size <= 2000
    assert (path.stat().st_mode & 0o777, b"secret" in path.read_bytes()) == (0o600, False)


def filled(shape):
    """A few bytes that stand for a large tensor."""
    tensor = {"dtype": 1, "tensor_shape": {"dim": [{"size": size} for size in shape]}}
    return tf_serving_pb2.PredictRequest(model_spec={"name": "plain"}, inputs={"x": tensor}).SerializeToString()


@pytest.mark.parametrize(
    ("path", "message", "text"),
    [
        (PREDICT, predict("plain") + b"\x1a\0" * 10_001, b"at most 10000"),
        ("/tensorflow.serving.PredictionService/MultiInference", b"\n\0" * 10_001, b"at most 10000"),
    ],
    ids=["names", "tasks"],
)
def test_a_request_of_countless_names_is_refused_before_they_are_read(scenario, path, message, text):
    assert text in scenario(lambda gateway: gateway.grpc(path, message)).headers[b"grpc-message"]


def test_what_a_small_message_stands_for_needs_room_before_it_is_made(scenario, monkeypatch):
    async def steps(gateway):
        gate = asyncio.Event()
        gateway.pool.before_answer = lambda _: gate.wait()
        first = asyncio.create_task(gateway.grpc(PREDICT, filled([200_000, 2])))
        await until(lambda: asyncio.sleep(0, gateway.pool.calls))
        monkeypatch.setattr("tritongate_core.wire.tensor_proto._filled", lambda *_: pytest.fail("it was made"))
        second = await gateway.grpc(PREDICT, filled([200_000, 2]))
        monkeypatch.undo()
        gate.set()
        return [answer.headers[b"grpc-status"] for answer in (await first, second)]

    assert scenario(steps, max_body_bytes=2 << 20, max_flight_bytes=3 << 20) == [b"0", b"14"]


@pytest.mark.parametrize("path", [PREDICT, mindspore.PREDICT])
def test_a_stranger_s_grpc_body_is_not_read_if_every_service_is_guarded(scenario, path):
    answer = scenario(lambda gateway: gateway.send(path, [None], {b"content-type": b"application/grpc"}), tokens=["t"])
    assert answer.headers[b"grpc-status"] == b"16"


@pytest.mark.parametrize(
    ("body", "reply"),
    [
        (b'{"value": 1}}\0junk', {"same": 1}),
        (b'{"value": [{"b64": "YQ==", "type": "str"}]}}', {"same": ["YQ=="]}),
        (b'{"value": [{"b64": "YQ==", "shape": [7]}]}}', {"same": [{"b64": "YQ=="}]}),
        (b'{"value": 1, "a": 4294967298, "b": [["c"]], "d": {"b64": "/w==", "type": "str"}}}', {"same": 1}),
        (b'{"value": 1, "extra": {"b64": "", "type": "int8", "shape": [0, 2]}}}', "Parser request failed"),
        (b'{"value": {"b64": "", "type": "int8", "shape": [2147483647, 0]}}}', "expected at most 262144 empty rows"),
    ],
)
def test_mindspore_s_rest_oddities_are_kept_and_bounded(scenario, body, reply):
    answer = json.loads(scenario(lambda gateway: gateway.send("/model/servable:same", b'{"instances": ' + body)).body)
    assert answer["error_msg"].startswith(reply) if isinstance(reply, str) else answer == {"instances": [reply]}


@pytest.mark.parametrize("prefix", ["/api/predict%2Fplain", "/%61pi/predict/plain/x"])
def test_an_escaped_route_in_the_prefix_does_not_take_a_signature_to_another_service(scenario, prefix):
    signed = {name.lower().encode(): value.encode() for name, value in eas.signed("t", "/api/predict/any", ROW).items()}
    path = f"{prefix}/api/predict/any"
    answer = scenario(lambda gateway: gateway.send(path, ROW, signed), tokens=["t"])
    assert (answer.status, b"unknown input 'x'" in answer.body) == (400, True)  # From `any`; `plain` takes an x.


@pytest.mark.parametrize(
    ("path", "status"),
    [("/v1/models/guarded/versions/7", 401), ("/v1/models/plain/versions/7", 404), ("/v1/other", 400)],
)
def test_only_a_service_s_callers_learn_its_versions(scenario, path, status):
    assert scenario(lambda gateway: gateway.send(path, method="GET")).status == status


def test_a_mindspore_path_may_have_any_prefix(scenario):
    answer = scenario(lambda gateway: gateway.send("/v1/model/servable:same", b'{"instances": {"value": 1}}'))
    assert answer.body == b'{"instances":[{"same":1}]}'


def test_the_catalog_outlives_a_refresh_that_fails_in_an_unforeseen_way(scenario):
    async def steps(gateway):
        async def ready(status):
            return (await gateway.send("/readyz", method="GET")).status == status

        gateway.pool.index = None
        await until(lambda: ready(503))
        del gateway.pool.index
        await until(lambda: ready(200))
        return (await gateway.send("/api/predict/plain", ROW)).status

    assert scenario(steps) == 200


@pytest.mark.parametrize(
    ("path", "query"), [("/plain/sink", b"_index_=0"), ("/plain/sink", b""), ("/plain", b"_attrs_=true")]
)
def test_an_eas_queue_client_is_told_that_queues_are_not_served(scenario, path, query):
    answer = scenario(lambda gateway: gateway.send(f"/api/predict{path}", method="GET", query=query))
    assert (answer.status, b"queues are not served" in answer.body) == (501, True)
