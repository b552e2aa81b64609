"""EAS's behaviour as a service: a gateway of two workers in front of a real Triton."""

import base64
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import yaml

from tests.support import commands, corpus, eas, models
from tests.support.metrics import has_merged, metric
from tests.support.packing import PACKERS
from tritongate_core.wire.generated import eas_pb2

IDS = "onnx_sequence_ids"
ROW = {"x": np.array([[1, 2]], np.float32)}
RECORDED = {request["id"]: request for request in corpus.recorded_requests()}
RECORDED_TOKEN = RECORDED["tf_float"]["token"]
ECHO = """(float16[n] h, uint16[n] u, uint32[n] w, bool[n] b) => (float16[n] h2, uint16[n] u2, uint32[n] w2, bool[n] b2)
    { h2 = Identity(h) u2 = Identity(u) w2 = Identity(w) b2 = Identity(b) }"""
MISDECLARED = "(float[n, 2] x) => (float[n] one, float none) { one = Relu(x) none = Abs(x) }"
RECURRENT = """(float[n, t, 1] x, float[n, k] other) => (float[1, n, 1] y, float[n, k] same)
    <float[1, 3, 1] w = {0, 0, 1}, float[1, 3, 1] r = {0, 0, 0}>
    { steps = Transpose<perm = [1, 0, 2]>(x) all, y = GRU<hidden_size = 1>(steps, w, r) same = Identity(other) }"""
BY_HAND = """backend: "onnxruntime" max_batch_size: 4 instance_group [{kind: KIND_CPU count: 1}]
    input [{name: "x" data_type: TYPE_FP32 dims: [2]}] output [{name: "y" data_type: TYPE_FP32 dims: [2]}]"""


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    models.times(folder / "double.onnx", 2)
    models.write_onnx(folder / "echo.onnx", ECHO)
    models.write_onnx(folder / "square.onnx", "(float[2, 2] x) => (float[2, 2] y) { y = Identity(x) }")
    models.write_onnx(folder / "misdeclared.onnx", MISDECLARED)
    models.write_onnx(folder / "recurrent.onnx", RECURRENT)
    models.slow(folder / "slow.onnx")
    services = [
        {"source": "double.onnx"},
        {"source": "echo.onnx"},
        {"source": "misdeclared.onnx"},
        {"source": "recurrent.onnx"},
        {"name": "demo", "source": "square.onnx", "token": RECORDED_TOKEN},
        {"name": "limited", "source": "double.onnx", "rate_limit": 2},
        {"name": "delayed", "source": "double.onnx", "batch_delay_ms": 20_000, "max_batch_size": 6},
        {"name": "hasty", "source": "slow.onnx", "deadline_ms": 300},
        {"name": "narrow", "source": "slow.onnx", "max_queue": 1},
        {"name": "patient", "source": "slow.onnx"},
        {"name": "ids", "source": str(corpus.export(IDS)), "max_batch_size": 4},
        {"name": "jpeg", "source": str(corpus.export("tf1_jpeg_batch")), "batching": True},
        *({"name": codec, "source": "double.onnx", "decompressor": codec} for codec in dict(PACKERS.values())),
    ]
    (folder / "fleet.yaml").write_text(yaml.safe_dump({"services": services}))
    commands.run("build", folder / "fleet.yaml", "-o", folder / "repository")
    models.times(folder / "repository/by_hand/1/model.onnx", 3)
    (folder / "repository/by_hand/config.pbtxt").write_text(BY_HAND)
    return folder


@pytest.fixture(scope="module")
def triton(fleet):
    with commands.triton(fleet / "repository") as running:
        yield running


@pytest.fixture(scope="module")
def client(fleet, triton):
    flags = ("--config", fleet / "fleet.yaml", "--workers", 2, "--max-body-mb", 8)
    with commands.serve("--triton", f"127.0.0.1:{triton.port}", *flags) as running:
        yield running.client()


@pytest.fixture
def one_worker(triton):
    """Queues belong to a worker. This one also has no token."""
    with commands.serve("--triton", f"127.0.0.1:{triton.port}") as running:
        yield running


def stats(triton, service):
    return commands.statistics(triton.port, f"{service}.1.serving_default")


def work(steps):
    return eas.encode({"x": np.ones(1, np.float32), "steps": np.array(steps)})


def start_request(port, service, body, length=None):
    connection = socket.create_connection(("127.0.0.1", port), timeout=60)
    head = f"POST /api/predict/{service} HTTP/1.1\r\nHost: a\r\nContent-Length: {length or len(body)}\r\n\r\n"
    connection.sendall(head.encode() + body)
    return connection


def status_of(connection):
    with connection, connection.makefile("rb") as reply:
        return int(reply.readline().split()[1])


def replay(client, recording):
    return client.request("POST", recording["path"], base64.b64decode(recording["body_base64"]), recording["headers"])


@pytest.mark.parametrize("name", RECORDED)
def test_a_recorded_request_is_answered_or_told_what_the_service_takes(client, name):
    response, expect = replay(client, RECORDED[name]), RECORDED[name]["expect"]
    if expect["auth"] == "none":
        assert response.status == 401
    elif expect["format"] == "empty":
        assert json.loads(response.body)["inputs"] == [{"name": "x", "shape": [2, 2], "type": "DT_FLOAT"}]
    elif expect.get("inputs") == RECORDED["tf_float"]["expect"]["inputs"]:
        assert eas.decode(response.body)["y"].ravel().tolist() == expect["inputs"]["x"]["values"]
    else:  # Meant for another model, or malformed.
        assert response.status == 400
        assert expect["format"] == "tensorflow" or "takes a TensorFlow PredictRequest" in response.text


def test_a_signed_request_with_another_body_gets_401(client):
    recording = RECORDED["tf_float"]
    body = base64.b64decode(recording["body_base64"])[:-1] + b"\x01"
    assert client.request("POST", recording["path"], body, recording["headers"]).status == 401


def test_java_s_doubled_slash_reaches_the_service(client):
    assert replay(client, RECORDED["tf_float"] | {"path": "//api/predict/demo"}).status == 200


def test_no_token_enters_the_repository_and_a_gateway_without_it_refuses_the_service(fleet, one_worker):
    files = [path for path in (fleet / "repository").rglob("*") if path.is_file()]
    assert not any(RECORDED_TOKEN.encode() in path.read_bytes() for path in files)
    response = replay(one_worker.client(), RECORDED["auth_none"])
    assert (response.status, "it requires a token" in response.text) == (401, True)


def test_half_travels_as_floats_and_uint32_as_int64(client):
    inputs = {"h": np.array([65504, -0.1], "f2"), "u": np.array([0, 65535], "u2"), "w": np.array([0, 2**32 - 1])}
    inputs["b"] = np.array([True, False])
    corpus.assert_same(client.predict("echo", inputs), {f"{name}2": array for name, array in inputs.items()})
    described = json.loads(client.get("/api/predict/echo").body)["outputs"]
    assert [output["type"] for output in described] == ["DT_HALF", "DT_UINT16", "DT_INT64", "DT_BOOL"]


@pytest.mark.parametrize(("codec", "pack"), PACKERS.values(), ids=PACKERS)
def test_a_compressing_service_takes_packed_and_plain_bodies_up_to_the_limit(client, codec, pack):
    for body in (pack(eas.encode(ROW)), eas.encode(ROW)):
        assert eas.decode(client.post(codec, body).body)["y"].tolist() == [[2, 4]]
    assert client.post(codec, pack(eas.encode(ROW).ljust(9 << 20))).status == 413


@pytest.mark.parametrize("route", ["/api/v1/servicediscovery", "/exported/apis/eas.alibaba-inc.k8s.io/v1"])
def test_discovery_lists_the_gateway_itself(client, route):
    items = json.loads(client.get(f"{route}/upstreams/demo?internal=true").body)["endpoints"]["items"]
    assert items == [{"ip": "127.0.0.1", "port": client.port, "weight": 100}]
    assert client.get(f"{route}/upstreams/absent").status == 404


def test_wrong_routes_methods_and_signatures_are_explained(client):
    assert (client.get("/").status, client.request("DELETE", "/api/predict/double").status) == (404, 405)
    response = client.post("double", eas.encode(ROW, "other"))
    assert (response.status, "one of 'serving_default'" in response.text) == (400, True)


def test_http_1_0_is_served(client):
    connection = socket.create_connection(("127.0.0.1", client.port))
    connection.sendall(b"GET /api/predict/double HTTP/1.0\r\n\r\n")
    assert status_of(connection) == 200


def test_a_model_without_a_manifest_is_served_under_its_own_name(client):
    rows = np.arange(8, dtype=np.float32).reshape(4, 2)
    corpus.assert_same(client.predict("by_hand", {"x": rows}), {"y": rows * 3})


def test_more_rows_than_the_batch_size_are_split_and_rejoined(client):
    rows = np.arange(600_002, dtype=np.float32).reshape(-1, 2)
    np.testing.assert_array_equal(client.predict("double", {"x": rows})["y"], rows * 2)


def test_inputs_of_a_batched_model_may_still_broadcast(client):
    case = corpus.cases(IDS)[1]
    mask = case.inputs["attention_mask"][:1]
    expected = client.predict("ids", {**case.inputs, "attention_mask": mask.repeat(3, axis=0)})
    corpus.assert_same(client.predict("ids", {**case.inputs, "attention_mask": mask}), expected)


@pytest.mark.parametrize(
    ("service", "name", "bad"),
    [
        ("jpeg", "tf1_jpeg_batch", {"image_bytes": np.array([b"\xff\xd8\xff\0broken"], object)}),
        ("ids", IDS, {"input_ids": np.full((1, 5), 50), "attention_mask": np.ones((1, 5), np.int64)}),
    ],
)
def test_a_caller_s_mistake_is_400_and_fails_nobody_merged_with_it(client, triton, service, name, bad):
    case = corpus.cases(name)[0]
    with ThreadPoolExecutor(32) as pool:
        responses = list(
            pool.map(lambda inputs: client.post(service, eas.encode(inputs)), [case.inputs, case.inputs, bad] * 60)
        )
    assert [response.status for response in responses] == [200, 200, 400] * 60
    for response in responses[::3]:
        corpus.assert_same(eas.decode(response.body), case.outputs)
    commands.wait_for(lambda: has_merged(client, service))


def test_triton_s_statistics_show_merged_batches_under_load(one_worker, triton):
    before = stats(triton, "gzip")
    bodies = [eas.encode({"x": np.full((1, 2), tag, np.float32)}) for tag in range(200)]
    connections = [start_request(one_worker.port, "gzip", body) for body in bodies]
    assert [status_of(connection) for connection in connections] == [200] * 200
    after = stats(triton, "gzip")
    assert after.inference_count - before.inference_count == 200
    assert after.execution_count - before.execution_count < 200


def test_a_batch_delay_holds_requests_until_the_batch_is_full(client, triton):
    before = stats(triton, "delayed").execution_count
    connections = [start_request(client.port, "delayed", eas.encode(ROW)) for _ in range(6)]
    assert [status_of(connection) for connection in connections] == [200] * 6
    assert stats(triton, "delayed").execution_count == before + 1


def test_the_rate_limit_gives_429(client):
    statuses = [client.post("limited", eas.encode(ROW)).status for _ in range(30)]
    assert (statuses[:2], set(statuses)) == ([200, 200], {200, 429})


def test_the_deadline_gives_408_while_computing_and_while_receiving(client):
    response = client.post("hasty", work(10_000))
    assert (response.status, "deadline" in response.text) == (408, True)
    assert status_of(start_request(client.port, "hasty", b"half", length=100)) == 408


def test_a_full_queue_gives_450(one_worker):
    connections = [start_request(one_worker.port, "narrow", work(2000)) for _ in range(6)]
    assert sorted(map(status_of, connections)) == [200, 200, 450, 450, 450, 450]


def test_an_abandoned_request_is_not_sent_on(one_worker, triton):
    client, before = one_worker.client(), stats(triton, "patient").inference_count
    held = start_request(client.port, "patient", work(4000))
    commands.wait_for(lambda: metric(client, "tritongate_merged_requests_count"))
    leaving = [start_request(client.port, "patient", work(1)) for _ in range(5)]
    client.get("/healthz")
    for connection in leaving:
        connection.close()
    assert status_of(held) == 200
    assert client.post("patient", work(1)).status == 200
    assert stats(triton, "patient").inference_count == before + 2


def test_stopping_answers_the_requests_in_flight(one_worker):
    connection = start_request(one_worker.port, "patient", work(3000))
    commands.wait_for(lambda: metric(one_worker.client(), "tritongate_merged_requests_count"))
    one_worker.process.terminate()
    assert (status_of(connection), one_worker.process.wait(60)) == (200, 0)


def test_an_oversized_body_gets_413_before_it_is_sent(client):
    assert status_of(start_request(client.port, "double", b"", length=9 << 20)) == 413


@pytest.mark.parametrize(("service", "size", "status"), [("demo", 6, 401), ("absent", 6, 404), ("double", 30, 413)])
def test_a_client_that_sends_a_large_body_before_reading_still_gets_its_refusal(client, service, size, status):
    assert client.post(service, bytes(size << 20)).status == status


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("%ff", 400),
        ("%C4%E3", 400),
        ("%ed%a0%80", 400),
        ("%", 400),
        ("%C3%A9%20%e4%bd%a0%F0%9F%98%80", 200),
        ("?q=%ff", 200),
    ],
)
def test_a_path_must_be_utf_8(client, path, status):
    assert client.get(f"/api/predict/double/{path}").status == status


def test_a_packed_empty_body_asks_for_the_description(client):
    assert client.post("gzip", PACKERS["gzip"][1](b"")).body == client.get("/api/predict/gzip").body


def test_a_token_for_a_misspelt_service_is_reported(triton, tmp_path):
    (tmp_path / "tokens.yaml").write_text("services: [{name: duoble, token: a}, {name: echo, token: b}]")
    with commands.serve("--triton", f"127.0.0.1:{triton.port}", "--config", tmp_path / "tokens.yaml") as gateway:
        gateway.wait_for_output("are closed; did you mean 'double'?")
        assert gateway.client().get("/api/predict/double").status == 401
        assert [gateway.client(token).get("/api/predict/echo").status for token in "ab"] == [401, 200]


def test_an_output_with_another_rank_than_declared_keeps_its_true_shape(client):
    corpus.assert_same(client.predict("misdeclared", ROW), {"one": ROW["x"], "none": ROW["x"]})


def test_metrics_add_up_over_the_workers_and_unknown_names_add_no_label(client):
    request = eas_pb2.PredictRequest(signature_name="absent").SerializeToString()
    for _ in range(20):
        client.post("by_hand", request)
        client.post("stranger", request)
    commands.wait_for(lambda: metric(client, "tritongate_requests_total", service="by_hand", status="400") == 20)
    assert "stranger" not in client.get("/metrics").text


@pytest.mark.parametrize("shape", [(0, 1, 1), (1, 0, 1)], ids=["no rows", "no steps"])
def test_an_empty_input_to_a_recurrent_op_is_refused_and_the_model_lives_on(client, shape):
    other = np.ones((1, 0), np.float32)
    response = client.post("recurrent", eas.encode({"x": np.ones(shape, np.float32), "other": other}))
    assert (response.status, "cannot take an empty tensor" in response.text) == (400, True)
    answer = client.predict("recurrent", {"x": np.ones((1, 1, 1), np.float32), "other": other})
    assert (answer["y"].item(), answer["same"].shape) == (pytest.approx(np.tanh(1) / 2), (1, 0))
