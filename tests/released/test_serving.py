"""Today's Triton and gateway serve the repository that the release built. One pair serves all of these tests."""

import base64
import json
import ssl
import struct
import subprocess
import urllib.request
import zlib

import numpy as np
import pytest
import tritonclient.grpc as triton
import trustme
import yaml

from tests.released import calls, stored
from tests.support import commands, eas, metrics
from tritongate import Client
from tritongate.client import Description, NotFoundError, TensorInfo

CALLS, COMMANDS, NAMES = (stored.load(f"{name}.json") for name in ("calls", "commands", "names"))


@pytest.mark.parametrize("name", CALLS)
def test_a_stored_request_gets_its_stored_answer(served, name):
    calls.assert_answered_as_stored(served.port, CALLS[name])


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_reads_the_stored_requests_and_prints_its_stored_json(served, copy, name):
    released = COMMANDS[name]
    command = [*commands.COMMAND, *(word.format(port=served.port) for word in released["arguments"])]
    done = subprocess.run(command, capture_output=True, text=True, cwd=copy, env=commands.environment(), check=False)
    assert done.returncode == released["status"], done.stderr
    documents = [done.stdout] if len(released["printed"]) == 1 else done.stdout.splitlines()
    stored.assert_keeps([json.loads(text) for text in documents], released["printed"], (*stored.FREE_KEYS, "error_msg"))


def test_the_client_calls_it_over_each_protocol(served):
    address = f"127.0.0.1:{served.port}"
    for url in (f"http://{address}/api/predict/linear", f"grpc://{address}/linear/versions/2"):
        with Client(url) as client:
            assert client.predict({"x": [[1, 2]]})["y"].tolist() == [[7.5, 10]]
            pairs = TensorInfo("float32", (-1, 2))
            assert client.describe() == Description("serving_default", {"x": pairs}, {"y": pairs})
    with Client(f"http://{address}/api/predict/guarded", token=stored.TOKEN, eas_body="onnx") as client:
        assert client.predict([[1, 2]])["y"].tolist() == [[7, 10]]
    with Client(f"mindspore://{address}/calc/predict") as client:
        answered, failed = client.predict_instances([{"x": [1, 2]}, {"x": [-1, 2]}])
    assert (answered["y"].tolist(), failed.status, failed.retryable) == ([3, 7], 3, False)
    with Client(f"http://{address}/api/predict/absent") as client, pytest.raises(NotFoundError) as caught:
        client.predict([[1, 2]])
    assert caught.value.status == 404


def test_the_token_variables_of_predict_and_compare_open_a_guarded_service(served):
    url = f"grpc://127.0.0.1:{served.port}/guarded"
    request = stored.DATA / "warmup.json"
    commands.run("predict", url, request, env={"TRITONGATE_TOKEN": stored.TOKEN})
    tokens = dict.fromkeys(("TRITONGATE_OLD_TOKEN", "TRITONGATE_NEW_TOKEN"), stored.TOKEN)
    commands.run("compare", url, f"{url}/versions/1", request, "--repeat", 1, env=tokens)


def send_all(served):
    for call in CALLS.values():
        calls.send(served.port, call)


def test_the_metrics_keep_their_names_and_labels(served):
    send_all(served)
    samples = metrics.samples(eas.Client(served.port))
    for name, labels in NAMES["metrics"].items():
        assert any(one.name == name and one.labels.keys() >= set(labels) for one in samples), name
    for protocol in NAMES["protocols"]:
        assert metrics.total(samples, "tritongate_requests_total", protocol=protocol, status="200"), protocol
    assert metrics.total(samples, "tritongate_requests_total", service="calc", version="1", status="422")


def test_the_access_log_keeps_its_keys(served):
    calls.send(served.port, {**CALLS["EAS: highest version"], "headers": {"x-request-id": "this-one"}})
    (line,) = commands.wait_for(lambda: [one for one in stored.lines(served.access_log) if one["id"] == "this-one"])
    stored.assert_keeps(line, NAMES["access_log"], free=("time", "id", "ms"))


def test_the_stored_requests_are_recorded_as_the_release_recorded_them(served):
    released = stored.lines(stored.DATA / "recording.jsonl")
    send_all(served)

    def all_recorded():
        today = stored.lines(served.recording)
        return all(any(line.items() <= one.items() for one in today) for line in released)

    assert released and commands.wait_for(all_recorded, 20)


@pytest.mark.parametrize("given_as", ["yaml", "variables", "flags"])
def test_a_gateway_starts_with_every_option(served, copy, given_as):
    options = yaml.safe_load((copy / "every_option.yaml").read_text())["options"]
    authority, tls = trustme.CA(), ssl.create_default_context()
    authority.cert_pem.write_to_path(copy / "ca.pem")
    for name in ("server", "client"):
        issued = authority.issue_cert(options["host"])
        issued.cert_chain_pems[0].write_to_path(copy / f"{name}.pem")
        issued.private_key_pem.write_to_path(copy / f"{name}.key")
    authority.configure_trust(tls)
    issued.configure_cert(tls)

    # The file's own ports may be taken. Flags go over them.
    port, status_port = commands.free_port(), commands.free_port()
    arguments = ["--port", port, "--status-port", status_port, "--triton", f"127.0.0.1:{served.triton_port}"]
    variables = {"TRITONGATE_CONFIG": "every_option.yaml"} if given_as == "yaml" else {}
    for key, value in options.items():
        flag, text = "--" + key.replace("_", "-"), str(value[0] if isinstance(value, list) else value)
        if given_as == "variables":
            variables[f"TRITONGATE_{key.upper()}"] = text
        elif given_as == "flags" and flag in NAMES["options"]["serve"] and flag not in arguments:
            arguments += [flag] if value is True else [flag, text]

    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls))
    with commands.start("serve", *arguments, env=variables, cwd=copy) as gateway:
        gateway.wait_for_output(f"https://{options['host']}:{port}")
        for url in (f"https://{options['host']}:{port}/healthz", f"http://{options['host']}:{status_port}/healthz"):
            with opener.open(url, timeout=60) as response:
                assert response.status == 200


def infer(served, model, inputs, **parameters):
    """A call as any Triton client makes it."""
    tensors = [
        triton.InferInput(name, array.shape, triton.np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in inputs.items()
    ]
    with triton.InferenceServerClient(f"127.0.0.1:{served.triton_port}") as client:
        result = client.infer(model, tensors, parameters=parameters)
    return {output.name: result.as_numpy(output.name) for output in result.get_response().outputs}


def listed(outputs):
    return {name: array.tolist() for name, array in outputs.items()}


def test_a_triton_client_calls_the_models_by_their_released_names(served):
    x = np.float32([[1, 2], [3, 5]])
    assert listed(infer(served, "linear.1.serving_default", {"x": x})) == {"y": [[7, 10], [18, 26]]}
    assert listed(infer(served, "calc.1.model0_net", {"x": x})) == {"y": [[3, 7], [7, 16]]}
    outputs = infer(served, "shop.3.serving_default", {"x": x, "word": np.array([[b"a"], [b"b"]], object)})
    assert listed(outputs) == {"score": [[3], [8.5]], "echo": [[b"a!"], [b"b!"]]}


def test_the_envelope_gives_a_flat_tensor_its_true_shape(served):
    inputs = {"values": np.float32([1, 2, 3, 4]), "factor": np.float32([2])}
    outputs = infer(served, "shop.3.rank_any-e1fa0e8c", inputs, tritongate_shapes='{"values": [2, 1, 2]}')
    assert listed(outputs) == {"scaled": [[[2, 4]], [[6, 8]]], "rank": [3]}


def test_the_envelope_takes_the_padding_off_a_batched_input(served):
    inputs = {"x": np.float32([[1, 2], [0, 0]]), "word": np.array([[b"a"], [b"b"]], object)}
    outputs = infer(served, "shop.3.serving_default", inputs, tritongate_shapes='{"x": [1, 2], "word": [2]}')
    assert (outputs["score"].tolist(), outputs["echo"].ravel().tolist()) == ([[3]], [b"a!", b"b!"])


def test_an_envelope_with_values_gets_flat_outputs_after_their_shapes(served):
    envelope = {
        "x": {"shape": [2, 2], "b64": base64.b64encode(struct.pack("<4f", 1, 2, 3, 5)).decode()},
        "word": {"shape": [], "b64": base64.b64encode(struct.pack("<I", 1) + b"a").decode()},
    }
    zeros = {"x": np.float32([[0, 0]]), "word": np.array([[b""]], object)}
    outputs = infer(served, "shop.3.serving_default", zeros, tritongate_shapes=json.dumps(envelope))
    assert outputs["score"].tobytes() == struct.pack("<3q2f", 2, 2, 1, 3, 8.5)
    assert outputs["echo"].ravel().tolist() == [struct.pack("<q", 0), b"a!"]


def test_a_call_is_taken_only_with_the_stamp_of_the_models_config(served):
    model, inputs = "linear.1.serving_default", {"x": np.float32([[1, 2]])}
    config = stored.config(stored.DATA / "repository" / model)
    stamp = zlib.crc32(f"{config.max_batch_size} {config.parameters['tritongate'].string_value}".encode())
    assert listed(infer(served, model, inputs, tritongate_stamp=f"{stamp:08x}")) == {"y": [[7, 10]]}
    with pytest.raises(triton.InferenceServerException):
        infer(served, model, inputs, tritongate_stamp=f"{stamp ^ 1:08x}")


def test_a_triton_client_calls_a_servable_with_rows(served):
    predict = b'{"method": "predict", "inputs": [["float32", [2]]]}'
    rows = [
        [predict, struct.pack("<2f", 1, 2), b""],
        [predict, struct.pack("<2f", -1, 2), b""],
        [b'{"method": "greet", "inputs": [["str", [1]], ["bytes", [1]]]}', "é".encode(), b"\x00\xff"],
    ]
    numbers, failure, strings = infer(served, "calc.1.servable", {"instances": np.array(rows, object)})["results"]
    stored.assert_keeps(json.loads(numbers[0]), {"outputs": [["float32", [2]], ["int64", []]]})
    assert numbers[1:].tolist() == [struct.pack("<2f", 3, 7), struct.pack("<q", 1)]
    stored.assert_keeps(json.loads(failure[0]), {"code": 3, "error": "any text"}, free=("error",))
    assert failure[1:].tolist() == [b"", b""]
    stored.assert_keeps(json.loads(strings[0]), {"outputs": [["str", []], ["bytes", []]]})
    assert strings[1:].tolist() == ["hello é".encode(), b"\xff\x00"]
