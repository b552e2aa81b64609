"""The rest of an EAS fleet, on a real Triton: TorchRequest clients, groups, hosted TensorFlow Serving, compression."""

import json

import numpy as np
import onnxruntime
import pytest
import yaml

from tests.support import commands, corpus, eas, eas_sdk, models
from tests.support.comparing import compare
from tritongate import Client
from tritongate_core.wire.generated import eas_pb2

TOKEN = "t0ken"
# Neither the inputs nor the outputs are in alphabetical order.
NET = """(float[n, 2] x, int64[n, 1] k) => (float[n, 2] z, int64[n, 1] a, float[n, 2] m)
    { f = Cast<to = 1>(k) z = Mul(x, f) a = Neg(k) m = Sigmoid(x) }"""
INPUTS = {"x": np.array([[1, -2], [0.5, 4]], np.float32), "k": np.array([[3], [-(2**40)]])}
ROW = {"x": np.array([[1, 2]], np.float32)}
PINNED = """model_config_list { config { name: "a" base_path: "/m/a"
    model_version_policy { specific { versions: 42 } } version_labels { key: "canary" value: 43 } } }"""
CODECS = ("zlib", "zstd", "lz4", "snappy")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    models.write_onnx(folder / "net.onnx", NET)
    for factor in (2, 3):
        models.times(folder / f"times{factor}.onnx", factor)
    arrays = [eas_pb2.PredictRequest.FromString(eas.encode(INPUTS)).inputs[name] for name in INPUTS]
    (folder / "warm.bin").write_bytes(eas_pb2.TorchRequest(inputs=arrays, output_filter=[2, 1]).SerializeToString())
    net = {"name": "net", "processor": "pytorch_cpu_1.10", "model_path": "net.onnx", "warm_up_data_path": "warm.bin"}
    (folder / "net.json").write_text(json.dumps(net | {"token": TOKEN}))
    for version in (42, 43):
        (folder / f"mount/a/{version}").mkdir(parents=True)
        models.times(folder / f"mount/a/{version}/model.onnx", version)
    (folder / "mount/list").write_text(PINNED)
    container = {"image": "tensorflow-serving:2.14.1", "script": "tensorflow_model_server --model_config_file=/m/list"}
    hosted = {"name": "hosted", "containers": [container], "storage": [{"mount_path": "/m", "oss": {"path": "mount"}}]}
    (folder / "hosted.json").write_text(json.dumps(hosted))
    member = {"group": "shop", "group_weight": 1}
    services = [
        {"source": "hosted.json"},
        {"name": "blue", "source": "times2.onnx", **member, "token": "b", "compressor": "gzip"},
        {"name": "green", "source": "times3.onnx", **member, "token": "g"},
        *({"name": f"team/{codec}", "source": "times2.onnx", "compressor": codec} for codec in CODECS),
    ]
    (folder / "fleet.yaml").write_text(yaml.safe_dump({"services": services}))
    return folder


@pytest.fixture(scope="module")
def expected(folder):
    return dict(zip("zam", onnxruntime.InferenceSession(folder / "net.onnx").run(None, INPUTS), strict=True))


@pytest.fixture(scope="module")
def server(folder):
    with commands.serve(folder / "net.json", folder / "fleet.yaml", "--device=cpu", "--cors") as running:
        yield running


def url(server, name):
    return f"http://127.0.0.1:{server.port}/api/predict/{name}"


def assert_the_sdk_gets(expected, server):
    def call(**settings):
        return eas_sdk.call(server.port, "net", INPUTS, token=TOKEN, **settings)

    listed, packed, filtered, named, wrong = eas_sdk.send(
        call(torch="position"),
        call(torch="position", snappy=True),
        call(torch="position", outputs=[2, 0]),
        call(torch="name"),
        call(torch="position", outputs=[3]),
    )
    by_position = {str(position): array for position, array in enumerate(expected.values())}
    eas_sdk.assert_answers(listed, by_position)
    eas_sdk.assert_answers(packed, by_position)
    eas_sdk.assert_answers(filtered, {"0": expected["m"], "1": expected["z"]})
    eas_sdk.assert_answers(named, by_position | expected)
    assert (wrong[0], "from 0 to 2, got 3" in wrong[1]) == (400, True)


def test_the_sdk_s_torch_request_gets_onnx_runtime_s_answers(server, expected):
    assert_the_sdk_gets(expected, server)


def test_a_portable_repository_answers_the_same_and_is_warmed_by_a_torch_request(folder, expected):
    printed = commands.run("build", folder / "net.json", "-o", folder / "repository", "--strict")
    assert "warm.bin" in printed
    assert "not used" not in printed
    with (
        commands.triton(folder / "repository") as triton,
        commands.serve("--triton", f"127.0.0.1:{triton.port}", "--token", TOKEN) as gateway,
    ):
        assert_the_sdk_gets(expected, gateway)


def test_our_client_gives_a_torch_service_names_or_positions(server, expected):
    with Client(url(server, "net"), token=TOKEN, eas_body="torch") as client:
        corpus.assert_same(client.predict(INPUTS), expected)
        corpus.assert_same(client.predict(INPUTS, outputs=["a"]), {"a": expected["a"]})
        positions = {"#0": INPUTS["x"].tolist(), "#1": INPUTS["k"].tolist()}
        corpus.assert_same(client.predict(positions, outputs=["#2"]), {"#2": expected["m"]})


def test_predict_sends_a_torch_file_once_it_is_told_the_body(server, folder, expected):
    arguments = ("predict", url(server, "net"), folder / "warm.bin", "--token", TOKEN, "--json")
    assert "--eas-body torch" in commands.run(*arguments, status=1)
    assert json.loads(commands.run(*arguments, "--eas-body", "torch"))["outputs"]["#1"] == expected["a"].tolist()


def test_compare_matches_a_torch_file_s_positions_with_the_export_s_names(server, folder):
    report = compare(folder / "net.json", url(server, "net"), folder / "warm.bin", "--new-token", TOKEN, "--repeat", 2)
    assert (report["verdict"], {output["name"] for output in report["outputs"]}) == ("equal", {"m", "a"})


def test_the_sdk_reaches_a_group_s_member_whose_token_it_holds(server):
    blue, green, member, other = eas_sdk.send(
        eas_sdk.call(server.port, "shop", ROW, token="b"),  # Its replies are gzipped.
        eas_sdk.call(server.port, "shop", ROW, token="g", direct=True),
        eas_sdk.call(server.port, "shop.green", ROW, token="g"),
        eas_sdk.call(server.port, "shop.blue", ROW, token="g"),
    )
    assert [answer["y"].tolist() for answer in (blue, green, member)] == [[[2, 4]], [[3, 6]], [[3, 6]]]
    assert other[0] == 401


@pytest.mark.parametrize("codec", CODECS)
def test_our_client_reads_a_compressed_reply(server, codec):
    with Client(url(server, f"team%2F{codec}")) as client:
        assert client.predict(ROW)["y"].tolist() == [[2, 4]]


def test_tensorflow_serving_s_routes_are_served_below_a_service_and_for_a_name_with_a_slash(server):
    body, hosted = b'{"instances": [[1, -Inf]]}', "/api/predict/green/v1/models/mnist:predict"
    request = server.client().request
    assert request("POST", hosted, body, eas.signed("g", hosted, body)).text == '{"predictions":[[3.0,-Infinity]]}'
    assert request("POST", hosted, body).status == 401
    assert request("OPTIONS", hosted, headers={"Origin": "https://a.example"}).status == 200
    assert request("POST", "/v1/models/team%2Flz4:predict", body).text == '{"predictions":[[2.0,-Infinity]]}'
    with Client(f"grpc://127.0.0.1:{server.port}/team%2Flz4") as client:
        assert client.predict(ROW)["y"].tolist() == [[2, 4]]


@pytest.mark.parametrize(
    ("address", "version"),
    [("grpc://{}/a", 42), ("grpc://{}/a/labels/canary", 43), ("http://{}/api/predict/hosted/v1/models/a:predict", 42)],
)
def test_a_hosted_model_answers_under_its_own_name_and_keeps_its_pin(server, address, version):
    with Client(address.format(f"127.0.0.1:{server.port}")) as client:
        assert client.predict(ROW)["y"].tolist() == [[version, 2 * version]]
