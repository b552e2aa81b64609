"""What the second release added: packed repositories with kept builds, the cut-over, `status`, and their names."""

import json
import re
import shutil
import zlib

import numpy as np
import pytest
import tritonclient.grpc as triton_client
import trustme
import yaml

from tests.released import calls, stored
from tests.support import commands, deploy, eas, metrics

DATA = stored.FOLDER / "8a54fc0"
NAMES, NEW_CALLS, BODIES, STATUS = (
    json.loads((DATA / f"{name}.json").read_text()) for name in ("names", "calls", "bodies", "status")
)
EARLIER_CALLS = stored.load("calls.json")
CALLS = {name: EARLIER_CALLS[name] for name in NEW_CALLS["as_in_3ac0032"]} | NEW_CALLS["new"]
TOKEN = ("--token", f"guarded: {stored.TOKEN}")


def copy_releases(folder):
    """The second release's settings name the first one's exports."""
    shutil.copytree(stored.DATA / "exports", folder / stored.DATA.name / "exports")
    return shutil.copytree(DATA, folder / DATA.name)


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    repository = shutil.copytree(DATA / "repository", tmp_path_factory.mktemp("packed") / "repository")
    metrics_port = commands.free_port()
    with commands.triton(repository, "--metrics-port", metrics_port) as running:
        running.metrics_port = metrics_port
        yield running


@pytest.fixture(scope="module")
def gateway(triton):
    with commands.serve("--triton", f"127.0.0.1:{triton.port}", *TOKEN) as running:
        yield running


@pytest.mark.parametrize("name", CALLS)
def test_the_packed_repository_gives_the_stored_answers(gateway, name):
    calls.assert_answered_as_stored(gateway.port, CALLS[name])


def test_a_torch_request_gets_its_compressed_reply(gateway):
    reply = gateway.client().request("POST", "/api/predict/torch", bytes.fromhex(BODIES["torch_request"]), {})
    assert zlib.decompress(reply.body).hex() == BODIES["torch_reply"]


def test_a_triton_client_makes_the_packed_call(triton):
    def without_times(reply):
        header_end = 4 + int.from_bytes(reply[:4], "little")
        return json.loads(reply[4:header_end]), reply[header_end + 24 : header_end + 48], reply[-16:]

    call = np.frombuffer(bytes.fromhex(BODIES["packed_call"]), np.uint8).reshape(1, -1)
    tensor = triton_client.InferInput("packed_call", call.shape, "UINT8").set_data_from_numpy(call)
    with triton_client.InferenceServerClient(f"127.0.0.1:{triton.port}") as client:
        reply = client.infer("linear.1", [tensor]).as_numpy("packed_reply").tobytes()
    assert without_times(reply) == without_times(bytes.fromhex(BODIES["packed_reply"]))


def test_the_recording_is_replayed(gateway):
    printed = commands.run("predict", f"grpc://127.0.0.1:{gateway.port}/linear", DATA / "recording.jsonl", "--json")
    assert "[[7.5,10.0],[18.5,26.0]]" in re.sub(r"\s", "", printed)


def test_the_cutover_file_gives_the_released_status_metrics_and_log(triton, gateway, tmp_path):
    trustme.CA().cert_pem.write_to_path(tmp_path / "ca.pem")
    (tmp_path / "cutover.yaml").write_text(re.sub(":850[01]", f":{gateway.port}", (DATA / "cutover.yaml").read_text()))
    options = ("--triton", f"127.0.0.1:{triton.port}", *TOKEN, "--cutover", "cutover.yaml", "--access-log", "log")
    with commands.serve(*options, cwd=tmp_path) as moving:

        def answered_by_us():
            """The old server may be left to answer until the gateway knows that it wants no token."""
            calls.assert_answered_as_stored(moving.port, CALLS["EAS: highest version"])
            return metrics.metric(moving.client(), "tritongate_compared_total", result="equal") and [
                line for line in stored.lines(tmp_path / "log") if line["side"] == "new"
            ]

        line = commands.wait_for(answered_by_us)[0]
        for name in ("TF gRPC: strings", "MindSpore REST: text and bytes"):
            calls.assert_answered_as_stored(moving.port, CALLS[name])
        status = json.loads(commands.run("status", f"http://127.0.0.1:{moving.port}", "--json"))
        samples = [*metrics.samples(moving.client()), *metrics.samples(eas.Client(triton.metrics_port))]

    stored.assert_keeps(line, NAMES["access_log"], free=("time", "id", "ms"))
    # How many calls were needed varies, and with it whether the old side has a latency.
    status["services"][2]["cutover"]["old"]["latency"] = None
    stored.assert_keeps(status, STATUS, free=("requests", "latency", "equal"))
    for name, labels in NAMES["metrics"].items():
        found = [one for one in samples if one.name.removesuffix("_count") == name]
        # Nothing differed, so there is no largest difference.
        assert name == "tritongate_largest_difference" or any(one.labels.keys() >= set(labels) for one in found), name


def test_serve_starts_on_the_kept_builds_and_answers_from_today_s_export(tmp_path):
    """The stored builds have the fingerprints of other weights, as a fault of that release could leave them."""
    folder = copy_releases(tmp_path)
    exports, repository = tmp_path / "3ac0032/exports/linear", folder / "repository"
    for build in (repository / "linear.2", *repository.glob(".tritongate-kept/linear/*/linear.2")):
        shutil.copyfile(exports / "1/model.onnx", build / "1/model.onnx")
    settings = yaml.safe_load((folder / "services.yaml").read_text())
    settings["services"] = [one for one in settings["services"] if one["name"] != "shop"]  # TensorFlow is slow to load.
    (folder / "services.yaml").write_text(yaml.safe_dump(settings))
    with commands.serve("services.yaml", "--repository", "repository", *TOKEN, cwd=folder) as server:
        for name in ("EAS: group", "TF REST: label", "TF gRPC: token", "MindSpore gRPC: stages and a declared model"):
            calls.assert_answered_as_stored(server.port, CALLS[name])
    for name in ("linear.1", "linear.2", "guarded.1", "torch.1", "shop.3"):
        today, released = (stored.config(root / name) for root in (repository, DATA / "repository"))
        manifests = (stored.parameter(config, "tritongate") for config in (today, released))
        stored.assert_keeps(*manifests, free=("build", "max_batch_size"), at=name)


def test_tensorflow_serving_s_flags_are_still_honoured(tmp_path):
    (tmp_path / "empty").write_text("# Nothing is set.")
    (tmp_path / "models").write_text('model_config_list { config { name: "m" base_path: "nowhere" } }')
    values = {
        "--batching_parameters_file": "empty",
        "--monitoring_config_file": "empty",
        "--model_config_file": "models",
        "--rest_api_port": commands.free_port(),
        "--rest_api_timeout_in_ms": 90_000,
    }
    flags = [f"{flag}={values.get(flag, 1)}" for flag in NAMES["tensorflow_serving_flags"]]
    with commands.start("serve", *flags, "--port=0", "--absent_flag", cwd=tmp_path) as server:
        server.wait_for_output("nowhere")
        (warning,) = [line for line in server.output.splitlines() if "--absent_flag" in line]
    # One warning names all that is ignored. As on TensorFlow Serving, other flags here override the first three.
    overridden = {"--model_base_path", "--model_name", "--batching_parameters_file"}
    assert set(re.findall(r"--\w+", warning)) == {*overridden, "--absent_flag"}


def test_the_chart_s_new_values_have_their_effect():
    values = yaml.safe_load((DATA / "helm_values.yaml").read_text())
    objects = deploy.render(values)
    for part in ("gateway", "triton"):
        pod = deploy.pod(objects, part)
        stored.assert_keeps(pod, {key: values[part][key] for key in ("runtimeClassName", "serviceAccountName")})
        assert values[part]["env"][0] in pod["containers"][0]["env"]
    assert values["build"]["env"][0] in deploy.pod(objects, "triton")["initContainers"][0]["env"]
    files = {
        name: text for (kind, _), one in objects.items() if kind == "ConfigMap" for name, text in one["data"].items()
    }
    stored.assert_keeps(yaml.safe_load(files["cutover.yaml"]), values["cutover"])
    assert files["old.pem"].strip() == values["cutoverCAs"]["old.pem"]
    monitor = objects["PodMonitor", "gateway"]
    stored.assert_keeps(monitor["metadata"]["labels"], values["podMonitor"]["labels"])
    assert monitor["spec"]["podMetricsEndpoints"][0]["interval"] == values["podMonitor"]["interval"]


def test_the_alerts_keep_their_names():
    assert deploy.alert_rules().keys() >= set(NAMES["alerts"])
