"""MindSpore Serving's clients: the exchanges recorded from the real server, and its official client."""

import base64
import json
import shutil

import grpc
import numpy as np
import onnxruntime
import pytest
import trustme
import yaml
from tritonclient.grpc import service_pb2

from tests.support import commands, eas, mindspore_client, servables
from tests.support.mindspore_client import call
from tritongate_core.wire.generated import mindspore_pb2
from tritongate_core.wire.mindspore.grpc_codec import PREDICT

CASES = {case["id"]: case for case in json.loads((servables.RECORDED.parent / "cases.json").read_text())}
# For the original's defects: the right answer, or None for a clear error.
MENDED = {
    "grpc-no-instances": None,
    "rest-in-int-overflow": None,
    "rest-in-int-overflow-negative": None,
    "rest-in-b64-urlsafe": None,
    "rest-out-array-0x2": {"instances": [{"value": []}]},
    "rest-url-name-contains-version": {"instances": [{"value": 1}]},
}
# The original took these paths for its own, only to refuse them.
OTHER_ROUTES = {"rest-url-models-plural": 400, "rest-url-no-model": 404, "rest-bad-body-and-path": 404}
WORDED_ALIKE = ("Call Function", "Request servable", "Cannot find input")


def recorded(transport):
    return [name for name, case in CASES.items() if case["transport"] == transport and name not in OTHER_ROUTES]


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mindspore")
    shutil.copytree(servables.RECORDED, folder / "recorded")
    for version in "13":
        (folder / "recorded/twins" / version).mkdir()
    sources = [*(folder / "recorded").iterdir(), *filter(lambda path: path.is_dir(), servables.SAMPLES.iterdir())]
    (folder / "fleet.yaml").write_text(yaml.safe_dump({"services": [{"source": str(path)} for path in sources]}))
    commands.run("build", folder / "fleet.yaml", "--all-versions", "-o", folder / "repository")
    with commands.triton(folder / "repository") as running:
        yield f"127.0.0.1:{running.port}"


@pytest.fixture(scope="module")
def port(triton):
    with commands.serve("--triton", triton, "--max-body-mb", 1) as server:
        yield server.port


def predict(port, message):
    with commands.open_channel(port) as channel:
        try:
            return "OK", mindspore_pb2.PredictReply.FromString(channel.unary_unary(PREDICT)(message, timeout=60))
        except grpc.RpcError as error:
            return error.code().name, None


def post(port, request):
    more = request.get("append", {"text": "", "times": 0})
    body = ((request.get("body") or "") + more["text"] * more["times"]).encode()
    return eas.Client(port).request(request["method"], request["path"], body or None)


def gist(ours, theirs):
    """Our wording may differ, except where clients are likely to search it."""
    return ours[: len(theirs)] if theirs.startswith(WORDED_ALIKE) or not theirs else ours and theirs


@pytest.mark.parametrize("name", recorded("grpc"))
def test_a_recorded_grpc_exchange_is_repeated(port, name):
    request, expected = CASES[name]["request"], CASES[name]["reply"]
    more = request.get("append", {"base64": "", "times": 0})
    status, reply = predict(
        port, base64.b64decode(request["base64"]) + base64.b64decode(more["base64"]) * more["times"]
    )
    if name in MENDED:
        assert (status, [error.error_code for error in reply.error_msg]) == ("OK", [2])
        return
    assert status == expected["status"]
    if status == "OK":
        original = mindspore_pb2.PredictReply.FromString(base64.b64decode(expected["base64"]))
        for ours, theirs in zip(reply.error_msg, original.error_msg, strict=True):
            ours.error_msg = gist(ours.error_msg.decode(), theirs.error_msg.decode()).encode()
        assert meaning(reply) == meaning(original)


def meaning(reply):
    """Whether an empty field is present carries none."""
    instances = [
        {name: (t.dtype, t.shape.dims[:], t.data, t.bytes_val[:]) for name, t in instance.items.items()}
        for instance in reply.instances
    ]
    return reply.servable_spec, instances, [(error.error_code, error.error_msg) for error in reply.error_msg]


@pytest.mark.parametrize("name", recorded("rest"))
def test_a_recorded_rest_exchange_is_repeated(port, name):
    response = post(port, CASES[name]["request"])
    reply = json.loads(response.body)
    assert response.status == 200
    if name in MENDED:
        assert reply == MENDED[name] if MENDED[name] else list(reply) == ["error_msg"]
        return
    original = json.loads(CASES[name]["reply"]["body"])
    for ours, theirs in zip(reply.get("instances", [reply]), original.get("instances", [original]), strict=True):
        if "error_msg" in theirs:
            ours["error_msg"] = gist(ours["error_msg"], theirs["error_msg"])
    assert json.dumps(reply) == json.dumps(original)  # As text, so that 1, 1.0 and true differ, and so does the order.


@pytest.mark.parametrize("name", OTHER_ROUTES)
def test_a_path_outside_the_model_route_gets_a_clear_error(port, name):
    response = post(port, CASES[name]["request"])
    assert (response.status, "/api/predict/" in response.text or "/v1/models/" in response.text) == (
        OTHER_ROUTES[name],
        True,
    )


@pytest.mark.parametrize(
    "instance",
    [
        {"items": {"value": {"dtype": 3, "shm_data": b"\n\x01k"}}},
        {"items": {"value": {"dtype": 3, "data": b"\1"}}, "output_buffers": [b"\n\x04same"]},
    ],
    ids=["input", "output"],
)
def test_shared_memory_is_refused(port, instance):
    request = mindspore_pb2.PredictRequest(
        servable_spec={"name": "probe", "method_name": "no_stage"}, instances=[instance]
    )
    (error,) = predict(port, request.SerializeToString())[1].error_msg
    assert (error.error_code, b"shared-memory tensors are not supported" in error.error_msg) == (2, True)


def test_more_instances_than_a_batch_holds_keep_their_order(port):
    body = json.dumps({"instances": [{"n": 2 * n} for n in range(3000)]})
    response = post(port, {"method": "POST", "path": "/model/flow:halve", "body": body})
    assert json.loads(response.body) == {"instances": [{"half": n} for n in range(3000)]}


def test_a_servable_s_inner_model_cannot_be_called_around_it(triton, port):
    with commands.triton_stub(triton.rpartition(":")[2]) as stub:
        names = [model.name for model in stub.RepositoryIndex(service_pb2.RepositoryIndexRequest()).models]
    inner = [name for name in names if name.startswith("mlp.")]
    assert [eas.Client(port).get(f"/api/predict/{name}").status for name in (*inner, "mlp")] == [404, 404, 400]


def test_the_official_client_gets_right_answers_from_the_sample_servables(port):
    random = np.random.default_rng(0)
    x1, x2 = random.random((2, 2, 2), np.float32)
    images = random.integers(256, size=(40, 784), dtype=np.uint8)
    session = onnxruntime.InferenceSession(servables.SAMPLES / "mlp/1/mlp.onnx")
    rows = np.resize(images / np.float32(255), (2, 32, 784))
    labels = np.concatenate([session.run(None, {session.get_inputs()[0].name: batch})[0] for batch in rows]).argmax(1)
    a, factors = np.ones(2, np.float32), np.float32([2, 3, 2])
    scaled = [{"a": a, "s": np.full(2, factor)} for factor in factors]
    results = mindspore_client.send(
        call(port, "add", "add_common", [{"x1": x1, "x2": x2}], version=1),
        call(port, "add", "add_common", [{"x1": x1, "x2": x2}]),
        call(port, "add", "legacy", [{"x1": x1.astype(np.float64), "x2": x2}], version=1),
        call(port, "add", "called", [{"x1": x1, "x2": x2}]),
        call(port, "add", "add_common", [{"x1": x1, "x2": x2}, {"x1": x1[0], "x2": x2}], version=1),
        call(port, "scale", "run", scaled),
        call(port, "mlp", "classify", [{"x": image} for image in images]),
        call(port, "mlp", "absent", [{"x": images[0]}]),
    )
    assert all(now == later for now, later in results)
    added, subtracted, legacy, called, mixed, scale, mlp, absent = (now for now, _ in results)
    for answer, expected in ((added, x1 + x2), (subtracted, x1 - x2), (legacy, -(x1 + x2))):
        assert answer == [{"y": ["float32", expected.tolist()]}]
    assert called == [{"y": "ndarray (2, 2) | tuple 2 tuple 1"}]
    assert (mixed[0], "size 8 not match the size 16" in mixed[1]["error"]) == (added[0], True)
    assert [one["y"] for one in scale] == [["float32", (a * factor).tolist()] for factor in factors]
    assert [one["label"] for one in mlp] == [["int64", label] for label in labels[:40].tolist()]
    assert "method is not available" in absent["error"]


def test_a_client_certificate_stands_in_for_the_token_that_the_official_client_cannot_send(triton, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca := str(tmp_path / "ca.pem"))
    files = {}
    for side in ("server", "client"):
        issued = authority.issue_cert("localhost")
        files[side] = (str(tmp_path / f"{side}.pem"), str(tmp_path / f"{side}.key"))
        issued.cert_chain_pems[0].write_to_path(files[side][0])
        issued.private_key_pem.write_to_path(files[side][1])
    tls = ("--tls-cert", files["server"][0], "--tls-key", files["server"][1], "--tls-client-ca", ca)
    port, instances = commands.free_port(), [{"n": np.array(4)}]
    with commands.start("serve", "--triton", triton, "--token", "secret", *tls, "--port", port) as server:
        server.wait_for_output("Serving the models")
        identity = dict(zip(("certificate", "private_key"), files["client"], strict=True))
        known, unknown = mindspore_client.send(
            call(port, "flow", "halve", instances, tls={"custom_ca": ca, **identity}),
            call(port, "flow", "halve", instances, tls={"custom_ca": ca}),
        )
    assert (known, unknown[1]) == ([[{"half": ["int64", 2]}]] * 2, {"error": "UNAVAILABLE"})
