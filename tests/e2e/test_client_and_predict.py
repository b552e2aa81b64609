"""`Client` and `tritongate predict`, against the gateway and the real Triton."""

import asyncio
import json

import numpy as np
import pytest

from tests.support import commands, corpus, models
from tritongate import Client
from tritongate import client as api

TOKEN = "t0ken"
SAMPLES = ("onnx_sequence_ids", "onnx_sklearn_zipmap")
SERVABLES = corpus.DATA / "mindspore_golden" / "servables"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("client")
    for version in (1, 2):
        models.times(folder / "times" / str(version) / "model.onnx", version)
    models.write_onnx(folder / "echo.onnx", "(string[n] x) => (string[n] y) { y = Identity(x) }")
    (folder / "models.config").write_text(
        f'model_config_list {{ config {{ name: "times" base_path: "{folder}/times" model_version_policy {{ all {{}} }}'
        ' version_labels { key: "old" value: 1 } } }'
    )
    (folder / "raw.json").write_text(json.dumps({"name": "raw", "processor": "onnx_cu100", "model_path": "times/2"}))
    return folder


@pytest.fixture(scope="module")
def url(folder):
    sources = [folder / name for name in ("models.config", "raw.json", "echo.onnx")]
    sources += [*map(corpus.source, SAMPLES), SERVABLES / "flow", SERVABLES / "probe"]
    with commands.serve(*sources, "--token", TOKEN, "--device=cpu") as server:
        yield lambda scheme, path: f"{scheme}://127.0.0.1:{server.port}{'/api/predict' * (scheme == 'http')}/{path}"


def predict(url, *arguments, **options):
    return commands.run("predict", url, *arguments, **{"env": {"TRITONGATE_TOKEN": TOKEN}, **options})


@pytest.mark.parametrize("scheme", ["http", "grpc"])
@pytest.mark.parametrize("name", SAMPLES)
def test_arrays_and_plain_lists_get_the_stored_answers(url, scheme, name):
    async def call_all(client, cases):
        return await asyncio.gather(*(client.predict_async(case.inputs) for case in cases))

    with Client(url(scheme, name), token=TOKEN) as client:
        cases = corpus.cases(name) * 10
        for case, answer in zip(cases, asyncio.run(call_all(client, cases)), strict=True):
            corpus.assert_same(answer, case.outputs)
        lists, output = {name: array.tolist() for name, array in cases[0].inputs.items()}, min(cases[0].outputs)
        corpus.assert_same(client.predict(lists, outputs=[output]), {output: cases[0].outputs[output]})


@pytest.mark.parametrize(("path", "factor"), [("times", 2), ("times/versions/1", 1), ("times/labels/old", 1)])
def test_the_url_chooses_the_version(url, path, factor):
    with Client(url("grpc", path), token=TOKEN) as client:
        assert client.predict([[1, 2]])["y"].tolist() == [[factor, 2 * factor]]
        assert client.describe().inputs == {"x": api.TensorInfo("float32", (-1, 2))}
        assert asyncio.run(client.describe_async()) == client.describe()
        assert client.predict([])["y"].shape == (0, 2)


def test_an_onnx_body_is_understood(url):
    with Client(url("http", "raw"), token=TOKEN, eas_body="onnx") as client:
        assert client.predict([[1, 2]])["y"].tolist() == [[2, 4]]


@pytest.mark.parametrize(
    ("scheme", "path", "token", "inputs", "kind", "status"),
    [
        ("http", "times", "wrong", [[1, 2]], api.UnauthorizedError, 401),
        ("grpc", "times", None, {"x": [[1, 2]]}, api.UnauthorizedError, "UNAUTHENTICATED"),
        ("mindspore", "flow/halve", None, {"n": 2}, api.UnauthorizedError, "UNAUTHENTICATED"),
        ("http", "absent", TOKEN, {"x": [[1, 2]]}, api.NotFoundError, 404),
        ("grpc", "times/versions/3", TOKEN, [[1, 2]], api.NotFoundError, "NOT_FOUND"),
        ("mindspore", "flow/absent", TOKEN, {"n": 2}, api.NotFoundError, 2),
        ("http", "times", TOKEN, [[1, 2, 3]], api.BadRequestError, 400),
        ("grpc", "times", TOKEN, {"z": [[1, 2]]}, api.BadRequestError, "INVALID_ARGUMENT"),
        ("mindspore", "flow/halve", TOKEN, {"n": 3}, api.BadRequestError, 3),
        ("grpc", "times", TOKEN, np.array([[0.1, 2]]), api.InputError, None),
    ],
)
def test_an_error_has_its_kind_and_the_protocols_status(url, scheme, path, token, inputs, kind, status):
    with Client(url(scheme, path), token=token) as client, pytest.raises(api.ClientError) as failure:
        client.predict(inputs)
    assert (type(failure.value), failure.value.status) == (kind, status)


def test_without_conversion_the_server_judges_the_types(url):
    with Client(url("http", "times"), token=TOKEN, convert=False) as client:
        with pytest.raises(api.BadRequestError, match="got float64"):
            client.predict(np.ones((1, 2)))
        assert client.predict([[1, 2]])["y"].tolist() == [[2, 4]]


def test_each_instance_has_its_own_answer_or_error(url):
    with Client(url("mindspore", "flow"), token=TOKEN) as client:
        good, odd = asyncio.run(client.predict_instances_async([{"n": 4}, {"n": 3}], method="halve"))
    assert (good, odd.status) == ({"half": 2}, 3) and "odd: 3" in str(odd)
    with Client(url("mindspore", "probe/no_stage"), token=TOKEN) as client:
        text, data, array = client.predict_instances({"value": v} for v in ("é", b"\xff", np.eye(2, dtype="f2")))
    assert (text["same"], data["same"]) == ("é", b"\xff")
    np.testing.assert_array_equal(array["same"], np.eye(2, dtype="f2"), strict=True)


def test_predict_describes_a_service_and_prints_its_answers(url, tmp_path):
    np.save(tmp_path / "x.npy", np.array([[1, 2]], np.float32))
    (tmp_path / "token").write_bytes(f"\ufeff{TOKEN}\r\n".encode())
    assert "input  x: float32 [-1, 2]" in predict(url("http", "times"))
    printed = predict(url("grpc", "times"), "x.npy", "--token-file", "token", env={}, cwd=tmp_path)
    assert printed == "y: float32 [1, 2]\n  [[2., 4.]]\n"
    assert json.loads(predict(url("http", "times"), "x=[[0.1, 2]]", "--json")) == {"outputs": {"y": [[0.2, 4]]}}
    assert "(HTTP 401); give the token" in predict(url("http", "times"), "[[1, 2]]", "--token=wrong", status=1)


def test_predict_sends_files_as_bytes_and_prints_no_control_character(url, tmp_path):
    (tmp_path / "a.txt").write_bytes(b"\x1b[2J")
    (tmp_path / "b.txt").write_bytes("é".encode())
    assert predict(url("http", "echo"), "a.txt", cwd=tmp_path) == "y: string [1]\n  ['\\x1b[2J']\n"
    both = predict(url("grpc", "echo"), "a.txt", "b.txt", "--json", cwd=tmp_path)
    assert json.loads(both) == {"outputs": {"y": [{"b64": "G1sySg=="}, "é"]}}


def test_predict_fails_if_an_instance_does(url):
    printed = predict(url("mindspore", "flow/halve"), '{"instances": [{"n": 4}, {"n": 3}]}', "--json", status=1)
    good, odd = json.loads(printed.splitlines()[0])["instances"]
    assert good == {"half": 2} and "odd: 3" in odd["error_msg"]


def test_a_saved_request_warms_a_build_up(url, folder, tmp_path):
    predict(url("http", "times"), "[[7, 9]]", "--save-warmup", tmp_path / "warm.bin")
    commands.run("build", folder / "times", "--warmup", tmp_path / "warm.bin", "-o", tmp_path / "repository")
    saved = tmp_path / "repository/times.2.serving_default/warmup/sample0_input0"
    assert np.fromfile(saved, np.float32).tolist() == [7, 9]
    predict(url("mindspore", "flow/halve"), "n=8", "--save-warmup", tmp_path / "flow.jsonl")
    assert predict(url("mindspore", "flow"), tmp_path / "flow.jsonl") == "half: int64 []\n  4\n"
