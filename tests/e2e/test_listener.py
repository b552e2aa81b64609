"""What only the real listener shows: slow readers, upgrades, gRPC's retries and reflection, and the helper process."""

import base64
import contextlib
import http.client
import json
import queue
import socket
import time

import grpc
import numpy as np
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory

from tests.support import commands, eas, metrics, models, traffic
from tritongate_core.wire.generated.reflection_pb2 import ReflectionRequest, ReflectionResponse

FILL = "(int64[1] size) => (float[m] y) { y = ConstantOfShape<value = float[1] {7}>(size) }"
SMALL, LARGE = ({"size": np.array([count])} for count in (1, 6_000_000))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    export = models.write_onnx(tmp_path_factory.mktemp("listener") / "fill.onnx", FILL)
    theirs = "--enable_serialization_as_tensor_content", "--grpc_channel_arguments=grpc.max_connection_age_ms=1000"
    with commands.serve(export, "--max-flight-mb", 16, "--max-body-mb", 32, *theirs) as running:
        yield running


def send(port, inputs, headers=b""):
    connection, body = socket.create_connection(("127.0.0.1", port)), eas.encode(inputs)
    head = b"POST /api/predict/fill HTTP/1.1\r\nHost: a\r\n%bContent-Length: %d\r\n\r\n" % (headers, len(body))
    connection.sendall(head + body)
    return connection


def test_a_large_reply_arrives_whole_and_an_unread_one_counts_against_the_limit(server):
    client = server.client()
    with commands.open_channel(server.port) as channel:
        for y in (traffic.over_grpc(channel, "fill", LARGE), client.predict("fill", LARGE)["y"]):
            assert (y.shape, bool((y == 7).all())) == ((6_000_000,), True)
    with send(server.port, LARGE):
        commands.wait_for(lambda: client.post("fill", eas.encode(SMALL)).status == 450, 20)
    commands.wait_for(lambda: client.post("fill", eas.encode(SMALL)).status == 200, 20)


def test_a_reply_past_the_limit_gets_a_413(server):
    answer = server.client().post("fill", eas.encode({"size": np.array([9_000_000])}))
    assert (answer.status, "--max-body-mb" in answer.text) == (413, True)


def test_a_reply_that_closes_its_connection_waits_for_a_slow_reader(server):
    """The reader pauses once the listener has been handed the last byte, and before the socket has taken it."""
    with send(server.port, {"size": np.array([1_500_000])}, b"Connection: close\r\n") as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        response = http.client.HTTPResponse(connection)
        response.begin()
        body = b""
        for _ in range(3):
            body += response.read(1 << 20)
            time.sleep(1.5)
        assert eas.decode(body + response.read())["y"].shape == (1_500_000,)
        connection.settimeout(10)
        assert connection.recv(1) == b""


@pytest.mark.parametrize("name", ["fill", "%66ill"])
@pytest.mark.parametrize("upgrade", ["TLS/1.2", "h2c", "websocket"])
def test_an_offer_to_upgrade_is_ignored(server, name, upgrade):
    headers = {"Upgrade": upgrade, "Connection": "Upgrade"}
    assert server.client().request("GET", f"/v1/models/{name}/metadata", None, headers).status == 200
    assert server.client().request("POST", f"/api/predict/{name}", eas.encode(SMALL), headers).status == 200


def test_a_grpc_clients_retry_policy_gets_all_its_attempts(server):
    def refused():
        return metrics.metric(server.client(), "tritongate_requests_total", status="404")

    policy = {"maxAttempts": 4, "initialBackoff": "0.01s", "maxBackoff": "0.01s", "backoffMultiplier": 1}
    config = {"methodConfig": [{"name": [{}], "retryPolicy": policy | {"retryableStatusCodes": ["NOT_FOUND"]}}]}
    options, before = [("grpc.enable_http_proxy", 0), ("grpc.service_config", json.dumps(config))], refused()
    with grpc.insecure_channel(f"127.0.0.1:{server.port}", options) as channel, pytest.raises(traffic.RefusedError):
        traffic.over_grpc(channel, "absent", SMALL)
    assert refused() - before == 4


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_a_client_that_knows_only_reflection_can_predict(server, version):
    questions, service = queue.SimpleQueue(), "tensorflow.serving.PredictionService"
    with commands.open_channel(server.port) as channel, contextlib.ExitStack() as stack:
        stack.callback(questions.put, None)
        call = channel.stream_stream(f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo")
        answers = call(iter(questions.get, None), timeout=60)

        def ask(**question):
            questions.put(ReflectionRequest(**question).SerializeToString())
            return ReflectionResponse.FromString(next(answers))

        assert service in [one.name for one in ask(list_services="*").list_services_response.service]
        assert ask(file_containing_symbol="no.such").error_response.error_code == 5
        pool = descriptor_pool.DescriptorPool()
        own, *imported = ask(file_containing_symbol=f"{service}.Predict").file_descriptor_response.file_descriptor_proto
        for file in (*imported, own):
            pool.Add(descriptor_pb2.FileDescriptorProto.FromString(file))
        method = pool.FindServiceByName(service).methods_by_name["Predict"]
        request, response = map(message_factory.GetMessageClass, (method.input_type, method.output_type))
        size = {"dtype": "DT_INT64", "tensor_shape": {"dim": [{"size": 1}]}, "int64_val": [2]}
        asked = json_format.ParseDict({"model_spec": {"name": "fill"}, "inputs": {"size": size}}, request())
        reply = response.FromString(channel.unary_unary(traffic.PREDICT)(asked.SerializeToString()))
    y = json_format.MessageToDict(reply)["outputs"]["y"]
    assert (y["dtype"], base64.b64decode(y["tensorContent"])) == ("DT_FLOAT", np.float32([7, 7]).tobytes())


def test_an_old_connection_is_replaced_without_a_failed_call(server):
    def peers():
        return {one.raddr.port for one in worker.net_connections() if one.laddr.port == server.port and one.raddr}

    (worker,), seen = server.processes("gateway.server.worker"), set()
    before, deadline = peers(), time.monotonic() + 60
    with commands.open_channel(server.port) as channel:
        while len(seen) < 2 and time.monotonic() < deadline:
            traffic.over_grpc(channel, "fill", SMALL)
            seen |= peers() - before
    assert len(seen) == 2
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        traffic.over_eas(connection, "fill", SMALL)
        time.sleep(1.5)
        commands.wait_for(lambda: traffic.over_eas(connection, "fill", SMALL) and connection.sock is None)


def test_a_worker_writes_a_long_json_reply_in_its_helper_process(server):
    answer = server.client().request("POST", "/v1/models/fill:predict", b'{"inputs": [1000000]}')
    assert json.loads(answer.body) == {"outputs": [7] * 1_000_000}
    assert len(server.processes("gateway.dispatch.offload")) == 1
