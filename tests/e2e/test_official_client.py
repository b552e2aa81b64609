"""The unmodified EAS SDK against `tritongate serve`."""

import json

import numpy as np
import psutil
import pytest

from tests.support import commands, corpus, eas_sdk

TOKEN = "c2VjcmV0LXRva2Vu=="
MNIST, MLP = "tf1_mnist_softmax", "onnx_mlp_dynamic"
MLP_CASE = corpus.cases(MLP)[1]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    onnx_service = tmp_path_factory.mktemp("sdk") / "service.json"
    settings = {"name": "ids", "processor": "onnx_cu100", "model_path": str(corpus.export("onnx_sequence_ids"))}
    onnx_service.write_text(json.dumps(settings))
    sources = (corpus.source(MNIST), corpus.source(MLP), onnx_service)
    with commands.serve(*sources, "--token", TOKEN, "--device", "cpu") as running:
        yield running


def one_call(server, service, inputs, **settings):
    return eas_sdk.send(eas_sdk.call(server.port, service, inputs, **{"token": TOKEN, **settings}))[0]


@pytest.mark.parametrize("name", [MNIST, MLP])
def test_the_sdk_gets_the_stored_answers(server, name):
    cases = corpus.cases(name)
    calls = [eas_sdk.call(server.port, name, case.inputs, token=TOKEN, signature=case.signature) for case in cases]
    for result, case in zip(eas_sdk.send(*calls), cases, strict=True):
        eas_sdk.assert_answers(result, case.outputs)


def test_an_empty_signature_name_means_the_described_one(server):
    case = corpus.cases(MNIST, "predict_images")[0]
    eas_sdk.assert_answers(one_call(server, MNIST, case.inputs), case.outputs)


def test_the_output_filter_selects_outputs(server):
    case = corpus.cases(MNIST, "serving_default")[0]
    result = one_call(server, MNIST, case.inputs, signature=case.signature, outputs=["classes", "classes"])
    eas_sdk.assert_answers(result, {"classes": case.outputs["classes"]})


@pytest.mark.parametrize("habit", [{"custom_url": True}, {"direct": True}, {"prefix": "/team/a"}], ids=str)
def test_every_way_of_connecting_works(server, habit):
    eas_sdk.assert_answers(one_call(server, MLP, MLP_CASE.inputs, **habit), MLP_CASE.outputs)


def test_an_onnx_service_takes_onnx_requests_and_keeps_the_output_order(server):
    case = corpus.cases("onnx_sequence_ids")[1]
    result = one_call(server, "ids", case.inputs, onnx=True)
    eas_sdk.assert_answers(result, case.outputs)
    assert list(result) == ["last_hidden_state", "logits"]


@pytest.mark.parametrize("token", ["wrong", ""])
def test_a_wrong_or_missing_token_gets_401(server, token):
    assert one_call(server, MLP, MLP_CASE.inputs, token=token)[0] == 401


def test_an_unknown_service_gets_404(server):
    status, text = one_call(server, "absent", MLP_CASE.inputs)
    assert (status, "'absent'" in text) == (404, True)


def test_a_wrong_shape_gets_400_with_the_tensor_and_both_shapes(server):
    status, text = one_call(server, MNIST, {"images": np.zeros((1, 28, 28), np.float32)})
    assert (status, text) == (400, "input 'images': expected float32 [-1, 784], got float32 [1, 28, 28]\n")


def test_a_malformed_body_gets_400(server):
    response = server.client(TOKEN).post(MNIST, b'{"images": [1, 2]}')
    assert (response.status, "not a valid PredictRequest" in response.text) == (400, True)


def test_get_and_an_empty_post_describe_the_service(server):
    client = server.client(TOKEN)
    for response in (client.get(f"/api/predict/{MNIST}"), client.post(MNIST, b"")):
        assert json.loads(response.body) == {
            "signature_name": "predict_images",
            "inputs": [{"name": "images", "shape": [-1, 784], "type": "DT_FLOAT"}],
            "outputs": [{"name": "scores", "shape": [-1, 10], "type": "DT_FLOAT"}],
        }


def test_the_token_is_in_no_output_and_no_child_s_command_line_or_environment(server):
    children = psutil.Process(server.process.pid).children(recursive=True)
    assert len(children) >= 5
    assert not any(TOKEN in text for child in children for text in (*child.cmdline(), *child.environ().values()))
    assert TOKEN not in server.output
