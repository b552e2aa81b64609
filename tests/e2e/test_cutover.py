"""`serve --cutover`. The old side is another `serve`, behind TLS, under a name that only the file resolves."""

import concurrent.futures
import contextlib
import http.client
import itertools
import json
import socket
import subprocess
import threading
from pathlib import Path

import grpc
import numpy as np
import pytest
import trustme
import yaml
from tensorflow_serving.apis import classification_pb2, inference_pb2, prediction_service_pb2_grpc

from tests.support import (
    commands,
    comparing,
    eas,
    eas_sdk,
    metrics,
    mindspore_client,
    models,
    servables,
    tf_serving,
    traffic,
)
from tritongate_core.errors import UserError

TOKEN, OLD_TOKEN = "c2VjcmV0", "b25seS1vbGQ="
X = np.array([[1, -1]], np.float32)
SERVABLE = """
@register.register_method(output_names=["y"])
def predict(x):
    return register.add_stage(lambda x: np.asarray(x, np.float32) * {factor}, x, outputs_count=1)
"""
HEAD = """(string[n] inputs) => (float[n, 2] scores) <int64[1] two = {{2}}, float k = {{{factor}}}> {{
    rows = Shape(inputs)
    shape = Concat<axis = 0>(rows, two)
    scores = Expand(k, shape)
}}"""


def write_side(folder, changed_factor):
    """On both sides, everything triples, except that on ours the services named `changed...` have another weight."""
    (folder / "tokens").write_text(f"signed: {TOKEN}\n")
    # Its calls are repeated on the old side when a test kills our Triton.
    servable = {
        "source": str(servables.write_servable(folder / "servable", SERVABLE.format(factor=3))),
        "idempotent": True,
    }
    (folder / "services.yaml").write_text(yaml.safe_dump({"services": [servable]}))
    return [
        *(f"{name}={models.times(folder / f'{name}.onnx', 3)}" for name in ("signed", "open")),
        f"changed={models.times(folder / 'changed.onnx', changed_factor)}",
        f"changed_head={models.write_onnx(folder / 'head.onnx', HEAD.format(factor=changed_factor))}",
        folder / "services.yaml",
        servables.write_servable(folder / "changed_servable", SERVABLE.format(factor=changed_factor)),
        *("--token-file", folder / "tokens"),
    ]


class Move:
    def __init__(self, folder, old_port):
        self.folder, self.file = folder, folder / "cutover.yaml"
        self.old = {"old": f"https://old.test:{old_port}", "old_address": "127.0.0.1", "old_ca": "ca.pem"}
        self.file.write_text(yaml.safe_dump(self.old))
        self._edits = itertools.count(1)

    def set(self, names=(), old=None, **split):
        """Returns once the gateway has read it."""
        marker = f"edit{next(self._edits)}"
        services = {**{name: dict(split) for name in names}, marker: {"new_percent": 1}}
        self.file.write_text(yaml.safe_dump({"format": 1, **(old or self.old), "services": services}))
        commands.wait_for(lambda: self.metric("cutover_new_percent", service=marker))

    def metric(self, name, **labels):
        return metrics.metric(self.gateway.client(), f"tritongate_{name}", **labels)

    def wait_for_more(self, count, names, metric, **labels):
        before = {name: self.metric(metric, service=name, **labels) for name in names}
        commands.wait_for(lambda: all(self.metric(metric, service=n, **labels) >= before[n] + count for n in names))


@pytest.fixture(scope="module")
def move(tmp_path_factory):
    ours, theirs, old_port = tmp_path_factory.mktemp("new"), tmp_path_factory.mktemp("old"), commands.free_port()
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ours / "ca.pem")
    authority.issue_cert("old.test").private_key_and_cert_chain_pem.write_to_path(theirs / "old.pem")
    old_sources = [f"unlisted={models.times(theirs / 'unlisted.onnx', 7)}", *write_side(theirs, 3)]
    (theirs / "tokens").write_text(f"signed: {TOKEN}\nunlisted: {OLD_TOKEN}\n")
    tls = ("--tls-cert", theirs / "old.pem", "--tls-key", theirs / "old.pem")
    move = Move(ours, old_port)
    options = ("--cutover", move.file, "--record", ours / "kept.jsonl", "--record-rate", "1e-9")
    with (
        commands.start("serve", *old_sources, *tls, "--port", old_port) as old,
        commands.serve(*write_side(ours, 3.5), *options) as move.gateway,
    ):
        old.wait_for_output("Ready on")
        move.port, move.old_export = move.gateway.port, theirs / "changed.onnx"
        yield move


@contextlib.contextmanager
def official_client(python, *arguments):
    driver = Path(eas_sdk.__file__).with_name("steady_driver.py")
    command = [python, "-I", driver, *map(str, arguments)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "started\n"
        yield
        calls, wrong = json.loads(process.communicate()[0].splitlines()[-1])
    assert calls > 50 and wrong == []


def over_grpc_stub(channel, service, inputs):
    stub = prediction_service_pb2_grpc.PredictionServiceStub(channel)
    return tf_serving.arrays(stub.Predict(tf_serving.request(service, inputs), timeout=90))["y"]


def over_rest(connection, service, inputs):
    connection.request("POST", f"/v1/models/{service}:predict", json.dumps({"instances": inputs["x"].tolist()}))
    return np.array(json.loads(connection.getresponse().read())["predictions"], np.float32)


def test_turning_the_dial_and_killing_our_triton_lose_no_request(move):
    names = ("signed", "open", "servable")
    move.set(names)
    with (
        official_client(eas_sdk.python(), "eas", move.port, "signed", TOKEN),
        official_client(mindspore_client.python(), "mindspore", move.port, "servable", ""),
        traffic.steady(move.port, "open", (over_grpc_stub, over_rest)) as tf_clients,
    ):
        for percent in (0, 5, 50, 100, 0):
            move.set(names, new_percent=percent, compare_percent=20)
            sides = [side for side, share in (("new", percent), ("old", 100 - percent)) if share]
            for side in sides:
                move.wait_for_more(2, names, "cutover_requests_total", side=side)
            ours = move.metric("cutover_requests_total", side="new")
            move.wait_for_more(10, names, "cutover_requests_total", side=sides[-1])
            assert percent or move.metric("cutover_requests_total", side="new") == ours
            if percent == 50:
                assert move.metric("fallbacks_total", status="503") == 0
                move.gateway.processes("tritonserver")[0].kill()
                move.wait_for_more(3, names, "fallbacks_total", status="503")
                assert move.gateway.client().get("/readyz").status == 200
                move.wait_for_more(3, names, "cutover_requests_total", side="new")
    assert (set(tf_clients.factors), tf_clients.failures) == ({3}, [])
    assert all(move.metric("compared_total", service=name, result="equal") for name in names)
    assert not any(move.metric("compared_total", service=name, result="different") for name in names)


def test_a_changed_weight_shows_on_every_protocol_while_callers_get_the_old_answers(move):
    move.set(("changed", "changed_head", "changed_servable"), compare_percent=100)
    examples = {"example_list": {"examples": [{}]}}
    task = {"model_spec": {"name": "changed_head"}, "method_name": "tensorflow/serving/classify"}
    link = http.client.HTTPConnection("127.0.0.1", move.port)
    with commands.open_channel(move.port) as channel, contextlib.closing(link):
        stub = prediction_service_pb2_grpc.PredictionServiceStub(channel)
        answers = [
            traffic.over_eas(link, "changed", {"x": X}),
            over_rest(link, "changed", {"x": X}),
            over_grpc_stub(channel, "changed", {"x": X}),
            traffic.over_mindspore(link, "changed_servable", {"x": X}),
        ]
        classified = stub.Classify(
            classification_pb2.ClassificationRequest(model_spec=task["model_spec"], input=examples)
        )
        (multi,) = stub.MultiInference(inference_pb2.MultiInferenceRequest(tasks=[task], input=examples)).results
    assert all(np.array_equal(answer, 3 * X) for answer in answers)
    assert {one.classifications[0].classes[0].score for one in (classified.result, multi.classification_result)} == {3}
    assert tf_serving.rest(move.port, "changed_head:classify", {"examples": [{"a": 1}]})[1]["results"][0][0][1] == 3
    ((answer, _),) = mindspore_client.send(
        mindspore_client.call(move.port, "changed_servable", "predict", [{"x": X[0]}])
    )
    assert answer == [{"y": ["float32", [3, -3]]}]

    for name in ("changed", "changed_head", "changed_servable"):
        commands.wait_for(lambda name=name: move.metric("compared_total", service=name) == 3)
        assert move.metric("compared_total", service=name, result="different") == 3
    assert move.metric("largest_difference", service="changed_servable", output="y") == 0.5
    assert "0.5 in y" in commands.run("status", f"http://127.0.0.1:{move.port}")

    kept = move.folder / "kept.jsonl"
    commands.wait_for(lambda: kept.exists() and kept.read_text().count("\n") == 9)
    assert "3 of 3 requests, in output 'y'" in commands.run(
        "compare", move.old_export, move.folder / "changed.onnx", kept, status=1
    )


def test_compare_judges_the_gateway_only_on_the_answers_of_our_side(move, tmp_path):
    (good := tmp_path / "good.json").write_text('{"x": [[1, 2]]}')
    (refused := tmp_path / "refused.json").write_text('{"x": [[1, 2, 3]]}')
    urls = [f"http://127.0.0.1:{move.port}/api/predict/signed", f"grpc://127.0.0.1:{move.port}/signed"]
    for percent, request in ((0, good), (100, refused)):
        move.set(["signed"], new_percent=percent, fallback_after_ms=60_000)
        for url in urls:
            with pytest.raises(UserError, match="the old server answered"):
                comparing.compare(
                    urls[0] if percent == 0 else move.old_export,
                    url,
                    request,
                    "--old-token",
                    TOKEN,
                    "--new-token",
                    TOKEN,
                )
    assert comparing.compare(move.old_export, urls[1], good, "--new-token", TOKEN)["verdict"] == "equal"


def test_a_service_that_is_not_listed_checks_its_own_signature(move):
    move.set()
    calls = [eas_sdk.call(move.port, "unlisted", {"x": X}, token=OLD_TOKEN, direct=direct) for direct in (False, True)]
    *answers, refused = eas_sdk.send(*calls, eas_sdk.call(move.port, "unlisted", {"x": X}, token=TOKEN))
    assert [answer["y"].tolist() for answer in answers] == [[[7, -7]]] * 2 and refused[0] == 401


def test_a_frozen_triton_loses_no_call_that_has_a_deadline(move):
    move.set(["open"], new_percent=100)
    triton = move.gateway.processes("tritonserver")[0]
    triton.suspend()
    try:
        with commands.open_channel(move.port) as channel:
            stub = prediction_service_pb2_grpc.PredictionServiceStub(channel)
            answers = [stub.Predict(tf_serving.request("open", {"x": X}), timeout=20) for _ in range(3)]
    finally:
        triton.resume()
    assert [tf_serving.arrays(answer)["y"].tolist() for answer in answers] == [[[3, -3]]] * 3
    assert move.metric("fallbacks_total", service="open", status="408")


def test_a_request_to_upgrade_is_answered_as_a_plain_one(move):
    move.set(["open"])
    for path in ("/v1/models/open", "/v1/models/changed"):
        response = move.gateway.client().request("GET", path, None, {"Connection": "Upgrade", "Upgrade": "websocket"})
        assert response.status == 200


def test_a_broken_edit_changes_nothing(move):
    move.set(["changed"], new_percent=100)
    move.file.write_text("old: https://elsewhere\nservices: {changed: {new_percent: lots}}")
    move.gateway.wait_for_output("at services.changed.new_percent: expected a plain number")
    assert move.gateway.client().predict("changed", {"x": X})["y"].tolist() == [[3.5, -3.5]]


def test_an_edit_ends_a_proven_move_and_loses_no_request(move):
    names = ("signed", "open", "changed", "changed_head", "servable", "changed_servable")
    move.set(["changed"])
    with traffic.steady(move.port, "changed") as callers:
        move.file.write_text("services: {}")
        move.gateway.wait_for_output("the move of 'changed' cannot finish, because it is at 0%")
        assert "Note: the move of 'open' cannot finish" in commands.run("status", f"http://127.0.0.1:{move.port}")
        assert set(callers.factors) <= {3}
        move.set(names, new_percent=100, open=True)
        callers.wait_for_factor(3.5)
        move.gateway.client().predict("open", {"x": X})  # Its latest call fell back, in an earlier test.
        move.file.write_text("services: {}")
        move.gateway.wait_for_output("are answered here")
        commands.wait_for(lambda: move.gateway.client().request("POST", "/api/predict/unlisted", b"").status == 404)
    assert (set(callers.factors), callers.failures) == ({3, 3.5}, [])


def test_an_old_server_with_another_certificate_is_not_called(move):
    trustme.CA().cert_pem.write_to_path(move.folder / "other.pem")
    move.set(old={**move.old, "old_ca": "other.pem"})
    assert move.gateway.client().request("POST", "/api/predict/open", eas.encode({"x": X})).status == 503
    move.gateway.wait_for_output("certificate")


def test_grpc_calls_that_we_do_not_know_keep_their_streams_metadata_and_status(move):
    def chat(requests, context):
        context.set_trailing_metadata([("said-bin", dict(context.invocation_metadata())["who-bin"])])
        yield from (request.upper() for request in requests)

    handlers = {
        "Chat": grpc.stream_stream_rpc_method_handler(chat),
        "Fail": grpc.unary_unary_rpc_method_handler(lambda _, context: context.abort(grpc.StatusCode.ABORTED, "né")),
    }
    server = grpc.server(
        concurrent.futures.ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler("a.B", handlers)]
    )
    port, heard = server.add_insecure_port("127.0.0.1:0"), threading.Semaphore(0)
    server.start()

    def taking_turns():
        for word in (b"one", b"two"):
            yield word
            assert heard.acquire(timeout=30)

    try:
        move.set(old={"old": f"http://127.0.0.1:{port}"})
        with commands.open_channel(move.port) as channel:
            call = channel.stream_stream("/a.B/Chat")(taking_turns(), metadata=[("who-bin", b"\xff")], timeout=30)
            assert [(word, heard.release())[0] for word in call] == [b"ONE", b"TWO"]
            assert dict(call.trailing_metadata()) == {"said-bin": b"\xff"}
            with pytest.raises(grpc.RpcError) as caught:
                channel.unary_unary("/a.B/Fail")(b"", timeout=30)
            assert (caught.value.code(), caught.value.details()) == (grpc.StatusCode.ABORTED, "né")
    finally:
        server.stop(0)


def test_a_streamed_reply_arrives_as_it_comes_and_one_that_is_cut_short_shows_it(move):
    with socket.create_server(("127.0.0.1", 0)) as server:
        move.set(old={"old": f"http://127.0.0.1:{server.getsockname()[1]}"})
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", move.port, timeout=30)) as link:
            link.request("POST", "/api/predict/chat/v1/completions", b"{}")
            with server.accept()[0] as old:
                old.recv(1 << 16)
                old.sendall(b"HTTP/1.1 200 OK\r\nserver: old\r\ntransfer-encoding: chunked\r\n\r\n5\r\nfirst\r\n")
                response = link.getresponse()
                assert (response.getheader("server"), response.read(5)) == ("old", b"first")
            with pytest.raises(http.client.IncompleteRead):
                response.read()
    # The listener breaks a reply off only for an exception, which it prints. No other may be in the log.
    assert "the old server's reply was cut short" in move.gateway.output
    move.gateway.log.write_text(move.gateway.output.replace("Traceback", "traceback", 1))
