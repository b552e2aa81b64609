"""Which service a path calls, and with which headers it answers: groups, hosted TensorFlow Serving, and CORS."""

import asyncio
import gzip
import json
import random
import zlib
from collections import Counter

import cramjam
import numpy as np
import pytest

from tests.support import eas, offline
from tests.support.models import spec
from tritongate.client.urls import parse_url
from tritongate_core.manifest import Policy
from tritongate_core.wire import compression
from tritongate_core.wire.generated import tf_serving_pb2

ROW = eas.encode({"x": np.ones((1, 2), np.float32)})
ROWS = b'{"instances": [[1, 2]]}'
UNPACKERS = {
    "gzip": (b"gzip", gzip.decompress),
    "zlib": (b"deflate", zlib.decompress),
    "zstd": (b"zstd", cramjam.zstd.decompress),
    "lz4": (b"lz4", cramjam.lz4.decompress),
    "snappy": (b"snappy", cramjam.snappy.decompress_raw),
}
POLICIES = {
    "blue": Policy(group="shop", group_weight=3),
    "green": Policy(group="shop"),
    "stopped": Policy(group="shop", group_weight=0),
    "first": Policy(group="first"),
    "second": Policy(group="first"),
    "unweighted": Policy(group="shop", group_weight=None),
    "left": Policy(group="undecided", group_weight=None),
    "right": Policy(group="undecided", group_weight=None),
    "single": Policy(group="lone", group_weight=None),
    "alone": Policy(),
    "joiner": Policy(group="alone"),
    "idle": Policy(group="asleep", group_weight=0),
    "locked": Policy(group="vault", token_required=True),
    "team": Policy(),
    "team/ranker": Policy(),
    "multi/a": Policy(),
    "multi/c": Policy(model_name="c"),
    "hosted": Policy(model_name="alone"),
    **dict.fromkeys(("twin", "other_twin"), Policy(model_name="shared")),
    **{codec: Policy(compressor=codec) for codec in UNPACKERS},
}
TOKENS = {"blue": ["b"], "green": ["g"]}


@pytest.fixture
def send(tmp_path, monkeypatch):
    """Sends a request, maybe many times. Returns the last answer, and how often each service ran."""
    tensors = [spec("x", "float32", [-1, 2])], [spec("y", "float32", [-1, 2])]
    manifests = [offline.manifest(name, *tensors, policy=policy) for name, policy in POLICIES.items()]
    monkeypatch.setattr(offline, "MANIFESTS", manifests)
    monkeypatch.setattr("gateway.server.admission.random", random.Random(1))

    def run(path, body=ROW, headers=(), method="POST", times=1, **settings):
        encoded = {name.lower().encode(): value.encode() for name, value in dict(headers).items()}

        async def main():
            async with offline.gateway(tmp_path, **{"service_tokens": {}} | settings) as gateway:
                answers = [await gateway.send(path, body, encoded, method) for _ in range(times)]
                assert len({answer.status for answer in answers}) == 1
                return answers[-1], Counter(model.partition(".")[0] for model, _ in gateway.pool.calls)

        return asyncio.run(main())

    return run


def test_a_group_spreads_its_calls_by_weight(send):
    _, ran = send("/api/predict/shop", times=400)
    assert (set(ran), ran["blue"]) == ({"blue", "green"}, pytest.approx(300, abs=40))


@pytest.mark.parametrize(
    ("name", "services"),
    [
        ("shop.green", {"green"}),
        ("shop.stopped/any/suffix", {"stopped"}),
        ("green", {"green"}),
        ("first", {"first", "second"}),
        ("first.first", {"first"}),
        ("alone", {"alone"}),
        ("lone", {"single"}),
        ("team%2Franker", {"team/ranker"}),
        ("team/ranker", {"team"}),
    ],
)
def test_a_name_reaches_its_services_and_can_be_discovered(send, name, services):
    assert set(send(f"/api/predict/{name}", times=30)[1]) == services
    assert send(f"/api/v1/servicediscovery/upstreams/{name}", b"", method="GET")[0].status == 200


@pytest.mark.parametrize(
    ("name", "status"), [("shop.first", 404), ("none.blue", 404), ("shop.", 404), ("asleep", 503), ("undecided", 503)]
)
def test_a_name_with_no_member_behind_it_is_refused(send, name, status):
    assert send(f"/api/predict/{name}")[0].status == status
    assert send(f"/api/v1/servicediscovery/upstreams/{name}", b"", method="GET")[0].status == status


@pytest.mark.parametrize(("suffix", "body"), [("", ROW), ("/v1/models/m:predict", ROWS)])
@pytest.mark.parametrize(
    ("name", "token", "services"),
    [("shop", "g", {"green"}), ("shop", "x", set()), ("shop.blue", "g", set()), ("vault", "g", set())],
)
def test_a_group_reaches_only_the_members_whose_token_the_caller_holds(send, name, token, services, suffix, body):
    path = f"/api/predict/{name}{suffix}"
    for headers in ({"Authorization": token}, eas.signed(token, path, body)):
        answer, ran = send(path, body, headers, times=20, service_tokens=TOKENS)
        assert (answer.status, set(ran)) == (200 if services else 401, services)


def test_a_caller_with_no_token_reaches_only_a_group_s_open_members(send):
    assert set(send("/api/predict/shop", times=30, service_tokens={"blue": ["b"]})[1]) == {"green"}


def test_a_signature_for_a_service_s_suffix_does_not_open_a_name_with_a_slash(send):
    signed = eas.signed("t", "/api/predict/team/ranker", ROW)
    assert send("/api/predict/team%2Franker", ROW, signed, tokens=["t"])[0].status == 401


@pytest.mark.parametrize(
    ("path", "service"),
    [
        ("/api/predict/green/v1/models/green", "green"),
        ("/prefix/api/predict/green/v1/models/blue/versions/1", "green"),
        ("/api/predict/shop.blue/v1/models/mnist", "blue"),
        ("/api/predict/multi/v1/models/a", "multi/a"),
        ("/v1/models/team%2Franker", "team/ranker"),
    ],
)
def test_tensorflow_serving_s_rest_routes_reach_the_service_that_the_path_names(send, path, service):
    answer, ran = send(f"{path}:predict", ROWS)
    assert (json.loads(answer.body), set(ran)) == ({"predictions": [[0, 0]]}, {service})
    assert json.loads(send(f"{path}/metadata", b"", method="GET")[0].body)["model_spec"]["name"] == service
    assert json.loads(send(path, b"", method="GET")[0].body)["model_version_status"][0]["state"] == "AVAILABLE"


@pytest.mark.parametrize("path", ["none/v1/models/green", "multi/v1/models/b", "green/v1/models/green/versions/2"])
def test_a_hosted_model_that_is_not_served_gets_tensorflow_serving_s_404(send, path):
    answer, _ = send(f"/api/predict/{path}:predict", ROWS)
    assert (answer.status, list(json.loads(answer.body))) == (404, ["error"])


@pytest.mark.parametrize("action", ["", "/metadata"])
def test_a_hosted_model_s_description_needs_the_token(send, action):
    path = f"/api/predict/blue/v1/models/alone{action}"
    assert send(path, b"", method="GET", service_tokens=TOKENS)[0].status == 401


def test_a_hosted_call_s_signature_covers_its_body_as_it_was_sent(send):
    path, packed = "/api/predict/blue/v1/models/m:predict", gzip.compress(ROWS)
    headers = eas.signed("b", path, packed) | {"Content-Encoding": "gzip"}
    assert send(path, packed, headers, service_tokens=TOKENS)[0].status == 200
    assert send(path, gzip.compress(ROWS + b" "), headers, service_tokens=TOKENS)[0].status == 401


def test_a_name_with_a_slash_is_served_over_grpc_and_escaped_in_our_client_s_urls(send):
    name = parse_url("grpc://127.0.0.1:1/team%2Franker/versions/1").target.service
    x = {"dtype": 1, "tensor_shape": {"dim": [{"size": 1}, {"size": 2}]}}
    message = tf_serving_pb2.PredictRequest(model_spec={"name": name}, inputs={"x": x}).SerializeToString()
    path, framed = "/tensorflow.serving.PredictionService/Predict", len(message).to_bytes(5) + message
    assert set(send(path, framed, {"content-type": "application/grpc"})[1]) == {"team/ranker"}


@pytest.mark.parametrize("cors", [False, True])
@pytest.mark.parametrize("path", ["/v1/models/blue:predict", "/api/predict/blue/v1/models/m:predict"])
def test_a_preflight_needs_no_token_and_cors_headers_come_only_if_enabled(send, path, cors):
    origin, settings = {"Origin": "https://a.example"}, {"cors": cors, "service_tokens": TOKENS}
    answers = [
        send(path, b"", origin, "OPTIONS", **settings)[0],
        send(path, b"", {}, "OPTIONS", **settings)[0],
        send(path, ROWS, origin | {"Authorization": "b"}, **settings)[0],
        send(path, ROWS, origin, **settings)[0],
    ]
    assert [answer.status for answer in answers] == [200, 400, 200, 401]
    assert {answer.headers.get(b"access-control-allow-origin") for answer in answers} == {b"*" if cors else None}


@pytest.mark.parametrize("codec", UNPACKERS)
def test_a_compressor_packs_answers_and_leaves_errors_and_descriptions_plain(send, codec):
    encoding, unpack = UNPACKERS[codec]
    answer, _ = send(f"/api/predict/{codec}")
    assert answer.headers[b"content-encoding"] == encoding
    assert eas.decode(bytes(unpack(answer.body)))["y"].tolist() == [[0, 0]]
    for body in (b"", b"\xff"):
        answer, _ = send(f"/api/predict/{codec}", body)
        assert b"content-encoding" not in answer.headers
        assert answer.body.decode().strip().isprintable()


def test_an_lz4_reply_is_what_each_of_java_s_three_modes_reads():
    frame, headers = compression.compress("lz4", bytes(300_000))
    assert frame[4] & 0x20  # The flag for independent blocks.
    assert dict(headers)[b"x-lz4-original-length"] == b"300000"


def test_a_model_name_reaches_its_service_unless_another_has_a_claim_on_it(send):
    def call(name, **settings):
        answer, ran = send(f"/v1/models/{name}:predict", ROWS, **settings)
        return answer.status, [model.partition("-")[0] for model in ran]

    assert [call("c"), call("alone"), call("shared")] == [(200, ["multi/c"]), (200, ["alone"]), (404, [])]
    assert call("c", service_tokens={"multi/c": ["t"]}) == (401, [])
