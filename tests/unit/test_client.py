"""The client against scripted servers, for what a healthy gateway does not do. The servers use ordinary protobuf."""

import asyncio
import contextlib
import json
import pickle
import socket
import ssl
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import numpy as np
import pytest
import trustme

from tests.support import eas
from tests.support.commands import free_port
from tritongate import Client
from tritongate import client as api
from tritongate.client import endpoints, http_transport
from tritongate.client.urls import CallTarget, parse_url
from tritongate.commands.predict_output import format_outputs
from tritongate_core.errors import CAUSE_HEADER
from tritongate_core.wire.generated import eas_pb2, mindspore_pb2, tf_serving_pb2

X = {"x": np.array([[1, 2]], np.float32)}
DROP, HANG = "drop", "hang"


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The pauses that the client would have made."""
    made, real = [], endpoints._backoff
    monkeypatch.setattr(endpoints, "_backoff", lambda number: made.append(real(number)) or 0)
    return made


class Echo(BaseHTTPRequestHandler):
    """Answers with the inputs, once the script of other answers has run out."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.server.asked += 1
        tensors = [{"name": "x", "shape": [-1, 2], "type": self.server.type}]
        description = {"signature_name": "s", "inputs": tensors, "outputs": tensors}
        self.reply(*((200, json.dumps(description).encode()) if self.server.type else (405, b"")))

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.posts.append((self.client_address, self.path, self.headers, body))
        step = self.server.script.pop(0) if self.server.script else None
        if step in (DROP, HANG):
            self.close_connection = True
            if step == HANG:
                self.rfile.read(1)
        elif step:
            self.reply(*step if isinstance(step, tuple) else (step, b"the reason\n"))
        else:
            inputs = eas_pb2.PredictRequest.FromString(body).inputs
            self.reply(200, eas_pb2.PredictResponse(outputs=inputs).SerializeToString())

    def reply(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def eas_server(*script, type="DT_FLOAT", tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        server.socket.listen(128)
        server.script, server.type, server.posts, server.asked = list(script), type, [], 0
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}/api/predict/s"
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextlib.contextmanager
def grpc_server(*script, tls=None):
    """Each step is a status code and text, or a reply; then it echoes TensorFlow Serving's Predict."""
    steps, calls = list(script), []

    def answer(body, context):
        calls.append((body, dict(context.invocation_metadata())))
        step = steps.pop(0) if steps else None
        if isinstance(step, tuple):
            context.abort(*step)
        step = step(context) if callable(step) else step
        inputs = None if step else tf_serving_pb2.PredictRequest.FromString(body).inputs
        return (step or tf_serving_pb2.PredictResponse(outputs=inputs)).SerializeToString()

    class Handler(grpc.GenericRpcHandler):
        def service(self, details):
            return grpc.unary_unary_rpc_method_handler(answer) if details.method.endswith("/Predict") else None

    with ThreadPoolExecutor(4) as threads:
        server = grpc.server(threads, [Handler()])
        port = server.add_secure_port("127.0.0.1:0", tls) if tls else server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"127.0.0.1:{port}", calls
        finally:
            server.stop(0).wait()


@pytest.fixture(params=["sync", "async"])
def predict(request):
    def call(url, inputs=X, **settings):
        with Client(url, **settings) as client:
            return client.predict(inputs) if request.param == "sync" else asyncio.run(client.predict_async(inputs))

    return call


@pytest.mark.parametrize(
    ("url", "target", "address"),
    [
        ("HTTPS://Host/prefix/api/predict/a%20b/more?q=1", ("eas", "a b", None, None, ""), "host:443"),
        ("grpc://[::1]:8500/m/versions/007", ("tf_serving", "m", 7, None, ""), "[::1]:8500"),
        ("grpcs://h:1/v1/models/m/labels/canary/", ("tf_serving", "m", None, "canary", ""), "h:1"),
        ("mindspore://h:1/add/versions/2/add_cast", ("mindspore", "add", 2, None, "add_cast"), "h:1"),
        ("mindspore+tls://h:1/add/version/2:add_cast", ("mindspore", "add", 2, None, "add_cast"), "h:1"),
        ("mindspore://h:1/add", ("mindspore", "add", None, None, ""), "h:1"),
        ("grpc://h:1/m/versions/2:regress", ("tf_serving", "m", 2, None, "", False, "regress"), "h:1"),
        (
            "https://h/in/v1/models/a%2Fb/labels/c:classify",
            ("tf_serving", "a/b", None, "c", "", True, "classify"),
            "h:443",
        ),
        ("http://h:1/v1/models/model/", ("tf_serving", "model", None, None, "", True), "h:1"),
        ("http://h/api/predict/s/v1/models/m:predict", ("tf_serving", "s", None, None, "", True), "h:80"),
        ("http://h/api/predict/model/s:m", ("eas", "model", None, None, ""), "h:80"),
        ("http://h:1/model/add/version/2:add_cast", ("mindspore", "add", 2, None, "add_cast", True), "h:1"),
    ],
)
def test_the_url_says_the_protocol_and_the_target(url, target, address):
    assert (parse_url(url).target, parse_url(url).address) == (CallTarget(*target), address)


@pytest.mark.parametrize(
    ("url", "settings", "cause"),
    [
        ("127.0.0.1:8080", {}, "not a service's URL"),
        ("http://127.0.0.1:1/v1/models/m:explain", {}, r"grpc\[s\]://"),
        ("http://127.0.0.1:1/model/s:m?x=1", {}, "not a service's URL"),
        ("http://127.0.0.1:1/v1/models/m", {"token": "a\r\nb: c"}, "printable ASCII"),
        ("grpc://127.0.0.1/m", {}, "not a service's URL"),
        ("grpc://127.0.0.1:99999/m", {}, "not a service's URL"),
        ("grpc://127.0.0.1:1/m/versions/latest", {}, "not a service's URL"),
        ("http://me:secret@127.0.0.1:1/api/predict/s", {}, "^a service's URL takes no user"),
        ([], {}, "one or more"),
        (["grpc://127.0.0.1:1/a", "grpc://127.0.0.1:1/b"], {}, "the same protocol, service"),
        ("grpc://127.0.0.1:1/m", {"token": "a\r\nb: c"}, "printable ASCII"),
        ("grpc://127.0.0.1:1/m", {"timeout": 0}, "timeout"),
        ("grpc://127.0.0.1:1/m", {"ca": __file__}, "need TLS"),
        ("grpcs://127.0.0.1:1/m", {"ca": __file__}, "give a PEM file"),
        ("https://127.0.0.1:1/api/predict/s", {"certificate": "absent.pem"}, "absent.pem"),
    ],
)
def test_bad_settings_are_refused_at_once(url, settings, cause):
    with pytest.raises(ValueError, match=cause):
        Client(url, **settings)


def test_a_call_is_signed_as_the_sdks_sign_it_and_the_token_stays_home(monkeypatch):
    monkeypatch.setattr("tritongate.client.http_transport.formatdate", lambda usegmt: eas.DATE)
    with eas_server() as server, Client(server.url.replace("/api", "/proxy/api") + "/é?a=b c", token="t0ken") as client:
        client.predict(X)
    ((_, path, headers, body),) = server.posts
    assert path == "/proxy/api/predict/s/%C3%A9?a=b%20c"
    assert eas.signed("t0ken", path.removeprefix("/proxy"), body).items() <= dict(headers).items()
    assert "t0ken" not in str(headers)


@pytest.mark.parametrize("name", eas.TYPES)
@pytest.mark.parametrize("shape", [(), (0, 2), (3, 400)])
def test_every_type_crosses_eas_unchanged(name, shape):
    numbers = np.arange(-5, np.prod(shape, dtype=int) - 5).reshape(shape)
    array = numbers.astype(bytes).astype(object) if name == "object" else numbers.astype(name)
    with eas_server() as server, Client(server.url, convert=False) as client:
        answer = client.predict({"x": array}, signature="other", outputs="x")["x"]
    request = eas_pb2.PredictRequest.FromString(server.posts[0][3])
    assert (request.signature_name, request.output_filter, server.asked) == ("other", ["x"], 0)
    np.testing.assert_array_equal(eas.read_array(request.inputs["x"]), array, strict=True)
    np.testing.assert_array_equal(answer, array, strict=True)
    assert answer.flags.writeable


def test_one_connection_and_one_description_serve_many_calls():
    with eas_server(type="DT_INT16") as server, Client(server.url) as client:
        assert {client.predict([[1, number]])["x"].dtype.name for number in range(5)} == {"int16"}
        with pytest.raises(api.InputError, match="70000") as refusal:
            client.predict([[1, 70000]])
    assert (len({post[0] for post in server.posts}), len(server.posts), server.asked) == (1, 5, 1)
    assert refusal.value.status is None


def test_the_description_is_read_again_after_a_refusal():
    with eas_server(None, 400) as server, Client(server.url) as client:
        client.predict([[1, 2]])
        server.type = "DT_DOUBLE"
        with pytest.raises(api.BadRequestError):
            client.predict([[1, 2]])
        assert client.predict([[1, 2]])["x"].dtype == np.float64


def test_a_service_with_no_description_gets_default_types():
    with eas_server(type=None) as server, Client(server.url) as client:
        answer = client.predict({"a": [1.5], "b": [1], "c": ["text"]})
        assert [array.dtype.name for array in answer.values()] == ["float32", "int64", "object"]
        with pytest.raises(api.InputError, match="give each input its name"):
            client.predict([1])


@pytest.mark.parametrize(
    "url", ["http://127.0.0.1:1/api/predict/s", "grpc://127.0.0.1:1/m", "mindspore://127.0.0.1:1/s/m"]
)
def test_a_name_that_is_not_unicode_is_an_input_error(url):
    with Client(url, convert=False) as client, pytest.raises(api.InputError, match="Unicode"):
        client.encode({"\udcff": X["x"]})


def test_the_types_of_one_signature_are_not_used_for_another():
    with eas_server(type="DT_INT16") as server, Client(server.url) as client:
        assert client.predict({"x": [1]}, signature="other")["x"].dtype == np.int64


@pytest.mark.parametrize(
    ("step", "kind", "status", "sent"),
    [
        (400, api.BadRequestError, 400, 1),
        (401, api.UnauthorizedError, 401, 1),
        (404, api.NotFoundError, 404, 1),
        (408, api.DeadlineError, 408, 1),
        (413, api.BadRequestError, 413, 1),
        (500, api.ServerError, 500, 1),
        (502, api.UnavailableError, 502, 1),
        (307, api.ServerError, 307, 1),
        (DROP, api.UnreachableError, None, 1),
        ((200, b""), api.ServerError, None, 1),
        ((200, b"<html>"), api.ServerError, None, 1),
        (429, api.OverloadedError, 429, 3),
        (450, api.OverloadedError, 450, 3),
        (503, api.UnavailableError, 503, 3),
    ],
)
def test_eas_is_called_again_only_if_the_request_did_not_run(predict, step, kind, status, sent):
    with eas_server(*[step] * 9) as server, pytest.raises(api.ClientError) as failure:
        predict(server.url)
    error = pickle.loads(pickle.dumps(failure.value))
    assert (type(error), error.status, len(server.posts)) == (kind, status, sent)
    assert status is None or str(error) == "the reason"


def test_pauses_grow_between_retries(predict, pauses):
    with eas_server(503, 429, 450) as server:
        assert predict(server.url, retries=3, convert=False)["x"].tolist() == [[1, 2]]
    assert pauses[0] == 0 and 0.1 <= pauses[1] <= 0.2 <= pauses[2] <= 0.4 <= pauses[3] <= 0.8


def test_no_pause_outlasts_the_timeout(predict, monkeypatch):
    monkeypatch.setattr(endpoints, "_backoff", lambda number: number * 1000)
    with eas_server(503) as server, pytest.raises(api.UnavailableError):
        predict(server.url)


def test_an_idempotent_call_survives_a_broken_connection(predict):
    with eas_server(DROP, 502) as server:
        assert predict(server.url, idempotent=True)["x"].tolist() == [[1, 2]]


def test_an_output_that_is_named_twice_is_asked_for_once():
    body = Client("grpc://127.0.0.1:1/m", convert=False).encode(X, outputs=["b", "a", "b"])
    assert tf_serving_pb2.PredictRequest.FromString(body).output_filter == ["b", "a"]


def test_a_row_with_nan_has_no_largest_score():
    assert "largest 4 at index 4" in format_outputs({"y": np.arange(5.0)})
    assert "largest" not in format_outputs({"y": np.array([np.nan, 1, 2, 3, 4])})


def test_a_silent_server_is_a_deadline_error(predict):
    with eas_server(HANG) as server, pytest.raises(api.DeadlineError):
        predict(server.url, timeout=0.2, convert=False)


def test_an_upload_may_take_longer_than_connecting(predict, monkeypatch):
    def late(handler, answer=Echo.do_POST):
        time.sleep(1)
        answer(handler)

    monkeypatch.setattr(http_transport, "CONNECT_SECONDS", 0.2)
    monkeypatch.setattr(Echo, "do_POST", late)
    more_than_sockets_buffer = np.ones(1 << 22, np.float32)
    with eas_server() as server:
        assert predict(server.url, {"x": more_than_sockets_buffer}, convert=False)["x"].sum() == 1 << 22


def test_a_host_that_never_shakes_hands_was_not_reached(monkeypatch):
    monkeypatch.setattr(http_transport, "CONNECT_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as mute, pytest.raises(api.UnreachableError) as failure:
        Client(f"https://127.0.0.1:{mute.getsockname()[1]}/api/predict/s", convert=False).predict(X)
    assert failure.value.retryable


@pytest.mark.parametrize(("reason", "sent"), [("connection termination", 1), ("remote connection failure", 3)])
def test_a_proxy_that_lost_the_server_in_mid_call_is_not_asked_again(reason, sent):
    text = f"upstream connect error or disconnect/reset before headers. reset reason: {reason}"
    with eas_server(*[(503, text.encode())] * 9) as server, pytest.raises(api.UnavailableError):
        Client(server.url, convert=False).predict(X)
    script = [(grpc.StatusCode.UNAVAILABLE, text)] * 9
    with grpc_server(*script) as (address, calls), pytest.raises(api.UnavailableError):
        Client(f"grpc://{address}/m", convert=False).predict(X)
    assert len(server.posts) == len(calls) == sent


def test_endpoints_take_turns_and_a_failing_one_is_set_aside(monkeypatch):
    monkeypatch.setattr(endpoints, "_UNHEALTHY_SECONDS", 1000)
    dead = f"http://127.0.0.1:{free_port()}/api/predict/s"
    with eas_server() as one, eas_server() as two, eas_server(*[503] * 99) as unready:
        with Client([dead, one.url, unready.url, two.url], retries=0, convert=False) as client:
            for _ in range(40):
                client.predict(X)
        assert min(len(one.posts), len(two.posts)) >= 17 and len(unready.posts) == 1


def test_concurrent_calls_get_their_own_answers():
    async def call_all(client):
        return await asyncio.gather(*(client.predict_async([[n, n]]) for n in range(150)))

    with eas_server() as server, Client(server.url) as client:
        assert [answer["x"][0, 0] for answer in asyncio.run(call_all(client))] == list(range(150))
    with pytest.raises(ValueError, match="closed"):
        client.predict(X)


def test_a_forked_process_does_not_share_its_parents_connection():
    script = (
        "import os, sys; from tritongate import Client; client = Client(sys.argv[1]); client.predict([[1, 2]])\n"
        "if child := os.fork(): os.waitpid(child, 0)\n"
        "client.predict([[1, 2]])"
    )
    with eas_server() as server:
        subprocess.run([sys.executable, "-c", script, server.url], check=True)
    parent, child, parent_again = (post[0] for post in server.posts)
    assert parent == parent_again != child


@pytest.mark.parametrize(
    ("code", "text", "kind", "sent"),
    [
        ("INVALID_ARGUMENT", "why", api.BadRequestError, 1),
        ("FAILED_PRECONDITION", "why", api.BadRequestError, 1),
        ("UNAUTHENTICATED", "why", api.UnauthorizedError, 1),
        ("NOT_FOUND", "why", api.NotFoundError, 1),
        ("INTERNAL", "why", api.ServerError, 1),
        ("RESOURCE_EXHAUSTED", "Received message larger than max (9 vs. 4)", api.BadRequestError, 1),
        ("RESOURCE_EXHAUSTED", "past the rate limit", api.OverloadedError, 3),
        ("UNAVAILABLE", "why", api.UnavailableError, 3),
        ("UNAVAILABLE", "Received http2 header with status: 502", api.UnavailableError, 1),
    ],
)
def test_grpc_is_called_again_only_if_the_request_did_not_run(predict, code, text, kind, sent):
    with grpc_server(*[(grpc.StatusCode[code], text)] * 9) as (address, calls), pytest.raises(kind) as failure:
        predict(f"grpc://{address}/m")
    assert (type(failure.value), failure.value.status, str(failure.value), len(calls)) == (kind, code, text, sent)


def test_grpc_skips_a_dead_endpoint_and_sends_the_token_and_the_label(predict):
    with grpc_server() as (address, calls):
        urls = [f"grpc://{one}/m/labels/canary" for one in (f"127.0.0.1:{free_port()}", address)]
        for _ in range(4):
            assert predict(urls, token="t", retries=0)["x"].tolist() == [[1, 2]]
    body, metadata = calls[0]
    assert tf_serving_pb2.PredictRequest.FromString(body).model_spec.version_label == "canary"
    assert metadata["authorization"] == "Bearer t"


def test_a_grpc_call_is_not_sent_again_when_its_server_dies():
    script = (
        "import grpc, os; from concurrent.futures import ThreadPoolExecutor\n"
        "die = {'Predict': grpc.unary_unary_rpc_method_handler(lambda *_: os._exit(0))}\n"
        "handler = grpc.method_handlers_generic_handler('tensorflow.serving.PredictionService', die)\n"
        "server = grpc.server(ThreadPoolExecutor(), [handler]); port = server.add_insecure_port('127.0.0.1:0')\n"
        "server.start(); print(port, flush=True); server.wait_for_termination(60)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as server:
        url = f"grpc://127.0.0.1:{int(server.stdout.readline())}/m"
        with Client(url, convert=False) as client, pytest.raises(api.UnreachableError, match="broke") as failure:
            client.predict(X)
    assert not failure.value.retryable


def test_cancelling_an_async_call_cancels_it_on_the_server():
    arrived, ended = threading.Event(), threading.Event()

    def wait(context):
        context.add_callback(ended.set)
        arrived.set()
        ended.wait(60)

    async def call_and_cancel(client):
        task = asyncio.create_task(client.predict_async(X))
        await asyncio.to_thread(arrived.wait, 60)
        task.cancel()
        await asyncio.wait([task])

    with grpc_server(wait) as (address, _), Client(f"grpc://{address}/m", timeout=300) as client:
        asyncio.run(call_and_cancel(client))
        assert ended.wait(30)


def refusal(code, text):
    return mindspore_pb2.PredictReply(error_msg=[{"error_code": code, "error_msg": text.encode()}])


def with_cause(cause, step):
    """A step of `grpc_server` that also sends the gateway's trailer."""

    def answer(context):
        context.set_trailing_metadata([(CAUSE_HEADER, str(cause))])
        return context.abort(*step) if isinstance(step, tuple) else step

    return answer


def outcome(predict, scheme, step):
    """The error's type, and how many times the request was sent."""
    path = "s/m" if scheme == "mindspore" else "m"
    with grpc_server(*[step] * 9) as (address, calls), pytest.raises(api.ClientError) as failure:
        predict(f"{scheme}://{address}/{path}")
    return type(failure.value), len(calls)


@pytest.mark.parametrize("text", ["reworded", "Socket closed", "past the rate limit"])
@pytest.mark.parametrize(
    ("cause", "grpc_code", "mindspore_code", "expected"),
    [
        (404, "NOT_FOUND", 2, (api.NotFoundError, 1)),
        (408, "DEADLINE_EXCEEDED", 1, (api.DeadlineError, 1)),
        (413, "RESOURCE_EXHAUSTED", 2, (api.BadRequestError, 1)),
        (429, "RESOURCE_EXHAUSTED", 1, (api.OverloadedError, 3)),
        (450, "UNAVAILABLE", 1, (api.OverloadedError, 3)),
        (500, "INTERNAL", 1, (api.ServerError, 1)),
        (503, "UNAVAILABLE", 5, (api.UnavailableError, 3)),
    ],
)
def test_the_gateways_trailer_decides_whatever_the_message(predict, cause, grpc_code, mindspore_code, expected, text):
    assert outcome(predict, "grpc", with_cause(cause, (grpc.StatusCode[grpc_code], text))) == expected
    assert outcome(predict, "mindspore", with_cause(cause, refusal(mindspore_code, text))) == expected


def test_a_trailer_that_is_no_status_is_ignored(predict):
    assert outcome(predict, "grpc", with_cause("soon", (grpc.StatusCode.NOT_FOUND, "why"))) == (api.NotFoundError, 1)


@pytest.mark.parametrize(
    "text",
    [
        "The batch scheduling queue to which this task was submitted is full; task size is 4",
        "Serving Error: enqueued requests count exceeds the limit 10000",
    ],
)
def test_overload_is_recognized_from_servers_that_send_no_trailer(predict, text):
    assert outcome(predict, "grpc", (grpc.StatusCode.UNAVAILABLE, text)) == (api.OverloadedError, 3)
    assert outcome(predict, "mindspore", refusal(1, text)) == (api.OverloadedError, 3)


@pytest.mark.parametrize(
    "name", ["rate_limiter", "rate limit", "deadline", "enqueued", "keepalive", "reset reason: remote reset"]
)
def test_a_name_in_a_message_does_not_change_the_error(predict, name):
    text = f"servable {name!r} failed"
    assert outcome(predict, "mindspore", refusal(1, text)) == (api.ServerError, 1)
    assert outcome(predict, "mindspore", refusal(1, f"servable {name} failed")) == (api.ServerError, 1)
    assert outcome(predict, "grpc", (grpc.StatusCode.RESOURCE_EXHAUSTED, text)) == (api.BadRequestError, 1)
    assert outcome(predict, "grpc", (grpc.StatusCode.UNAVAILABLE, text)) == (api.UnavailableError, 3)


def test_a_malformed_tensor_in_a_reply_is_called_an_output():
    reply = mindspore_pb2.PredictReply(instances=[{"items": {"y": {"dtype": 99}}}])
    with grpc_server(reply) as (address, _), pytest.raises(api.ServerError, match="read: output 'y': expected a"):
        Client(f"mindspore://{address}/s/m").predict({"x": 1})


def test_a_blocking_call_works_inside_a_running_event_loop():
    async def call(client):
        return client.predict(X)

    with eas_server(503) as server, Client(server.url) as client:
        assert asyncio.run(call(client))["x"].tolist() == [[1, 2]]


def test_the_client_works_beside_a_users_own_modules_of_our_packages_names(tmp_path):
    for name in ("gateway", "model_repository_tools"):
        (tmp_path / f"{name}.py").write_text("OWNER = 'user'")
    (tmp_path / "main.py").write_text(
        "import sys, gateway, model_repository_tools\n"
        "from tritongate import Client\n"
        "print(gateway.OWNER, model_repository_tools.OWNER)\n"
        "print(*(Client(url).predict({'x': [[7, 8]]})['x'].sum(dtype=int) for url in sys.argv[1:]))"
    )
    reply = mindspore_pb2.PredictReply(instances=[{"items": {"x": {"dtype": 3, "data": b"\x0f"}}}])
    with eas_server() as server, grpc_server(None, reply) as (address, _):
        urls = [server.url, f"grpc://{address}/m", f"mindspore://{address}/s/m"]
        printed = subprocess.check_output([sys.executable, "main.py", *urls], cwd=tmp_path, text=True)
    assert printed == "user user\n15 15 15\n"


def test_mindspore_is_called_again_only_if_it_has_no_worker():
    script = (refusal(5, "no worker"), refusal(3, "it raised"), refusal(2, "Request servable(s) is not available"))
    with grpc_server(*script) as (address, calls), Client(f"mindspore://{address}/s/m") as client:
        answers = client.predict_instances([{"x": 1}, {"x": 2}])
        assert [(type(one), one.status, str(one)) for one in answers] == [(api.BadRequestError, 3, "it raised")] * 2
        with pytest.raises(api.NotFoundError):
            client.predict({"x": 1})
        assert (client.predict_instances([]), len(calls)) == ([], 3)


@pytest.mark.parametrize("protocol", ["https", "grpcs"])
def test_mutual_tls_needs_both_sides_to_be_trusted(tmp_path, protocol):
    authority = trustme.CA()
    theirs, ours = authority.issue_cert("127.0.0.1"), authority.issue_cert("client")
    files = {"ca": authority.cert_pem, "certificate": ours.cert_chain_pems[0], "private_key": ours.private_key_pem}
    paths = {name: tmp_path / name for name in files}
    for name, pem in files.items():
        pem.write_to_path(paths[name])
    with contextlib.ExitStack() as stack:
        if protocol == "https":
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            theirs.configure_cert(context)
            authority.configure_trust(context)
            context.verify_mode = ssl.CERT_REQUIRED
            url = stack.enter_context(eas_server(tls=context)).url
        else:
            pair = (theirs.private_key_pem.bytes(), theirs.cert_chain_pems[0].bytes())
            tls = grpc.ssl_server_credentials([pair], authority.cert_pem.bytes(), require_client_auth=True)
            url = f"grpcs://{stack.enter_context(grpc_server(tls=tls))[0]}/m"
        with Client(url, **paths) as client:
            assert client.predict(X)["x"].tolist() == [[1, 2]]
        for settings in ({"ca": paths["ca"]}, paths | {"ca": None}):
            with Client(url, **settings) as client, pytest.raises(api.UnreachableError):
                client.predict(X)


@pytest.mark.parametrize(
    ("statement", "absent"),
    [
        ("import tritongate.cli", {"numpy"}),
        ("Client('http://127.0.0.1:1/api/predict/s')", {"grpc", "asyncio"}),
        ("Client('grpc://127.0.0.1:1/m')", {"urllib3"}),
        ("import tritongate.commands.predict", {"grpc", "urllib3"}),
    ],
)
def test_only_what_is_used_is_imported(statement, absent):
    start = "from tritongate import Client; " if "Client" in statement else ""
    script = f"import sys; {start}{statement}; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"tensorflow", "tritonclient", "onnx", "yaml", *absent}.intersection(modules)
