"""The client's REST calls, against a server that replies as the original ones do."""

import asyncio
import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

from gateway.dispatch.budget import Claim
from tests.support import offline
from tritongate import client as api
from tritongate.client import Client, TensorInfo, endpoints, pack_examples
from tritongate_core.request_files.json_requests import from_json

GOLDEN = {
    one["id"]: one for one in json.loads((Path(__file__).parents[1] / "data/mindspore_golden/cases.json").read_text())
}
SIGNATURES = {
    "__saved_model_init_op": {"inputs": {}, "outputs": {"op": {"dtype": "DT_INVALID"}}},
    "serving_default": {
        "inputs": {"x": {"dtype": "DT_FLOAT", "tensor_shape": {"dim": [{"size": "-1"}], "unknown_rank": False}}},
        "outputs": {"y": {"dtype": "DT_INT64", "tensor_shape": {"dim": [], "unknown_rank": True}}},
    },
}
METADATA = json.dumps({"metadata": {"signature_def": {"signature_def": SIGNATURES}}})


@contextlib.contextmanager
def serving(path, *replies, metadata=(200, METADATA), **settings):
    """Yields a client, and the list of its posts."""
    script, posts = list(replies), []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(*metadata if self.path.endswith("/metadata") else (400, ""))

        def do_POST(self):
            posts.append((self.path, self.headers, self.rfile.read(int(self.headers["Content-Length"]))))
            self.reply(*script.pop(0))

        def reply(self, status, text, headers=()):
            self.send_response(status)
            for name, value in headers:
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            with Client(f"http://127.0.0.1:{server.server_port}{path}", **settings) as client:
                yield client, posts
        finally:
            server.shutdown()


def test_predict_takes_its_types_and_its_only_outputs_name_from_the_metadata():
    with serving("/in/v1/models/m/labels/a", (200, '{"outputs": [9007199254740993]}'), token="t") as (client, posts):
        assert client.predict([1, float("nan")])["y"].tolist() == [2**53 + 1]
        assert client.describe().outputs == {"y": TensorInfo("int64", None)}
        with pytest.raises(api.NotFoundError, match=r"has 'serving_default'$"):
            client.describe("absent")
    ((path, headers, body),) = posts
    assert (path, headers["Authorization"]) == ("/in/v1/models/m/labels/a:predict", "Bearer t")
    assert body == b'{"inputs":{"x":[1.0,NaN]}}'


@pytest.mark.parametrize("metadata", [(404, ""), (200, "<html>"), (200, '{"metadata": []}')])
def test_predict_works_without_metadata_and_gives_the_servers_message(metadata):
    replies = (200, '{"outputs": 1.5}'), (400, '{\n    "error": "why"\n}')
    with serving("/v1/models/m", *replies, metadata=metadata) as (client, _):
        assert client.predict({"x": [1]}) == {"outputs": 1.5}
        with pytest.raises(api.BadRequestError, match=r"^why$"):
            client.predict({"x": [1]})


def test_examples_keep_the_kind_of_each_feature_in_json():
    examples = pack_examples([{"f": [1.0, 1e20], "n": 2**60, "s": b"\xff"}])
    with serving("/v1/models/m:regress", (200, '{"results": [2.0]}'), metadata=(404, "")) as (client, posts):
        assert client.predict(examples, signature="r")["outputs"].tolist() == [2]
        for wrong in ([b"\xff"], [1.0]):
            with pytest.raises(api.InputError, match=r"serialized tf.Examples"):
                client.predict(wrong)
    ((path, _, body),) = posts
    sent = json.loads(body)
    assert path == "/v1/models/m:regress"
    assert sent == {"signature_name": "r", "examples": [{"f": [1, 1e20], "n": [2**60], "s": [{"b64": "/w=="}]}]}
    assert list(map(type, sent["examples"][0]["f"])) == [float, float]


@pytest.mark.parametrize("name", ["b64-int8", "b64-uint64", "b64-float64", "b64-bytes", "str"])
def test_mindspore_is_sent_what_the_real_server_accepted(name):
    request, reply = (GOLDEN[f"rest-in-{name}"][key] for key in ("request", "reply"))
    (sample,) = from_json(json.loads(request["body"]))
    with serving(request["path"], (200, reply["body"])) as (client, posts):
        (answer,) = client.predict_instances(sample.instances())
    assert (posts[0][0], json.loads(posts[0][2])) == (request["path"], json.loads(request["body"]))
    (expected,) = json.loads(reply["body"])["instances"]
    assert (np.asarray(answer["back"]).tolist(), answer["seen"]) == (expected["back"], expected["seen"])


def test_mindspores_errors_are_told_apart_by_their_text(monkeypatch):
    monkeypatch.setattr(endpoints, "_backoff", lambda _: 0)
    busy = json.dumps({"error_msg": "Serving Error: enqueued requests count exceeds the limit 10000"})
    bodies = (busy, *(GOLDEN[name]["reply"]["body"] for name in ("rest-one-fails", "rest-unknown-method")))
    with serving("/model/s", *((200, body) for body in bodies)) as (client, posts):
        answers = client.predict_instances([{"n": 1}] * 3, method="halve")
        assert list(map(type, answers)) == [dict, api.ClientError, dict]
        with pytest.raises(api.NotFoundError):
            client.predict({"n": 1}, signature="../a?b")
    assert [path for path, _, _ in posts] == ["/model/s:halve"] * 2 + ["/model/s:..%2Fa%3Fb"]


def test_a_service_past_its_share_of_the_budget_is_overloaded_over_mindspores_rest(tmp_path, monkeypatch):
    async def refusal():
        async with offline.gateway(tmp_path, max_flight_bytes=1000) as gateway:
            Claim(gateway.app.budget, "servable").resize(1000)
            return await gateway.send("/model/servable:same", b'{"instances": [{"value": 1}]}')

    answer = asyncio.run(refusal())
    reply = answer.status, answer.body.decode(), [(key.decode(), one.decode()) for key, one in answer.headers.items()]
    monkeypatch.setattr(endpoints, "_backoff", lambda _: 0)
    with serving("/model/servable", *[reply] * 3) as (client, _), pytest.raises(api.OverloadedError, match="its share"):
        client.predict({"value": 1}, signature="same")
