"""`tritongate compare` against one real server. test_corpus.py holds every sample against its own export."""

import json
import os
import pty
import shutil
import subprocess
import termios

import numpy as np
import onnx
import pytest
import tensorflow as tf
import yaml
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from tests.support import commands, corpus, eas, models, servables
from tests.support.comparing import compare, differing, save_cases
from tritongate.client import pack_examples
from tritongate_core.wire.generated import eas_pb2

MLP = "onnx_mlp_dynamic"
MEAN = "tf2_batch_mean"
NORM = "onnx_batch_norm_live"
EXACTLY = ("--rtol", 0, "--atol", 0)
EXAMPLES = {"context": {"word": "é"}, "examples": [{"a": 1.0, "id": 2**53 + 1}, {"a": -1e20, "id": 0}]}
_SERVABLE = """
    def triple(x):
        if x.min() < 0:
            raise ValueError("negative")
        return x.astype(np.float32) * 3

    def old(x):
        return triple(x), "before"

    def new(x):
        return triple(x), "after"

    @register.register_method(output_names=["y"])
    def plain(x):
        return register.add_stage(triple, x, outputs_count=1)

    @register.register_method(output_names=["y", "note"])
    def before(x):
        return register.add_stage(old, x, outputs_count=2)

    @register.register_method(output_names=["y", "note"])
    def after(x):
        return register.add_stage(new, x, outputs_count=2)
"""


def with_one_weight_changed(path):
    model = onnx.load(corpus.export(MLP))
    bias = [tensor for tensor in model.graph.initializer if len(tensor.dims) == 1][-1]
    values = onnx.numpy_helper.to_array(bias).copy()
    values[0] += 0.01
    bias.CopyFrom(onnx.numpy_helper.from_array(values, bias.name))
    onnx.save(model, path)
    return path


def save_heads(path, weight):
    """An estimator's heads. `scores` has no labels, and `regress` gives a column."""
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        examples = v1.placeholder(tf.string, [None])
        types = {"a": tf.float32, "id": tf.int64, "word": tf.string}
        parsed = tf.io.parse_example(examples, {name: tf.io.FixedLenFeature([], one) for name, one in types.items()})
        total = (parsed["a"] * weight + tf.cast(parsed["id"] % 10, tf.float32))[:, None]
        scores, classes = tf.concat([total, -total], 1), tf.stack([parsed["word"], parsed["word"] + "!"], 1)
        heads = {
            "serving_default": {"classes": classes, "scores": scores},
            "scores": {"scores": scores},
            "regress": {"outputs": total},
            "ids": {"id": parsed["id"], "word_bytes": parsed["word"], "log": tf.math.log(total)},
        }
        info = v1.saved_model.build_tensor_info
        signatures = {
            name: v1.saved_model.build_signature_def({"inputs": info(examples)}, {k: info(v) for k, v in one.items()})
            for name, one in heads.items()
        }
        builder = v1.saved_model.Builder(str(path))
        builder.add_meta_graph_and_variables(session, ["serve"], signatures)
        builder.save()
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("compare")


@pytest.fixture(scope="module")
def server(folder):
    triple = models.times(folder / "triple.onnx", 3)
    minus = models.write_onnx(folder / "minus.onnx", "(float[n] b, float[n] a) => (float[n] y) { y = Sub(b, a) }")
    services = {
        "mlp": {"source": corpus.export(MLP)},
        "changed": {"source": with_one_weight_changed(folder / "changed.onnx")},
        "mean": {"source": corpus.export(MEAN), "signatures": ["serving_default"], "batching": "on"},
        "norm": {"source": corpus.export(NORM), "batching": "on"},
        "triple": {"source": triple, "token": "one"},
        "limited": {"source": triple, "token": "two", "rate_limit": 30},
        "minus": {"source": minus, "eas_body": "onnx"},
        "heads": {"source": save_heads(folder / "heads", 0.1)},
        "retrained": {"source": save_heads(folder / "retrained", 0.2), "signatures": ["serving_default", "regress"]},
        "stages": {"source": servables.write_servable(folder / "stages", _SERVABLE)},
    }
    entries = [{**entry, "name": name, "source": str(entry["source"])} for name, entry in services.items()]
    (folder / "services.yaml").write_text(yaml.safe_dump({"services": entries}))
    with commands.serve(folder / "services.yaml", "--record", folder / "live.jsonl", "--record-rate", 1) as running:
        assert "error:" not in running.output, running.output
        yield running


@pytest.fixture(scope="module")
def url(server):
    def of(service, scheme="http"):
        route = {"http": "/api/predict", "rest": "/v1/models", "mindspore rest": "/model"}.get(scheme, "")
        return f"{'http' if route else scheme}://127.0.0.1:{server.port}{route}/{service}"

    return of


def save(path, value, encoding="utf-8"):
    path.write_text(json.dumps(value), encoding)
    return path


def test_one_changed_weight_is_named_with_its_output_and_request(url, tmp_path):
    requests = save_cases(MLP, tmp_path)
    assert "Equal: both sides gave the same answers to 3 requests" in commands.run(
        "compare", corpus.export(MLP), url("mlp"), requests
    )
    printed = commands.run("compare", corpus.export(MLP), url("changed"), requests, status=1)
    assert "Different: 3 of 3 requests, in output 'output'\n" in printed
    assert "DIFFERS in 3 of 3" in printed and f"{requests}/" in printed and "median" in printed


def test_forced_batching_of_the_batch_mean_is_caught(url, tmp_path):
    requests = save_cases(MEAN, tmp_path, "serving_default")
    printed = commands.run("compare", corpus.export(MEAN), url("mean"), requests, status=1)
    assert "in output 'y'" in printed


@pytest.mark.parametrize("scheme", ["http", "grpc"])
@pytest.mark.parametrize("file", ["0.bin", "2.bin", ""], ids=["three rows", "one row", "three requests"])
def test_wrong_batching_shows_even_with_one_request_and_never_one_at_a_time(url, tmp_path, scheme, file):
    requests = save_cases(MEAN, tmp_path, "serving_default") / file
    assert differing(compare(url("mean", scheme), url("mean"), requests)) == ["y"]
    assert compare(url("mean", scheme), url("mean"), requests, "--concurrency", 1)["verdict"] == "equal"


def test_old_is_asked_one_request_at_a_time_so_its_own_wrong_batching_is_no_difference(url, tmp_path):
    assert compare(url("norm"), corpus.export(NORM), save_cases(NORM, tmp_path))["verdict"] == "equal"


def test_one_json_file_serves_sides_of_every_protocol(url, folder, tmp_path):
    request = save(tmp_path / "r.JSON", {"instances": [{"x": [1, 2]}, {"x": [3.5, 4]}]}, "utf-16")
    tokens = ("--old-token", "one", "--new-token", "one", "--repeat", 2)
    sides = [
        url("triple"),
        url("triple/v1/models/hosted:predict"),
        url("triple", "grpc"),
        url("stages/plain", "mindspore"),
        url("triple/versions/1", "rest"),
        url("stages/version/1:plain", "mindspore rest"),
        folder / "triple.onnx",
    ]
    for old, new in zip(sides, sides[1:] + sides[:1], strict=True):
        report = compare(old, new, request, *tokens)
        assert (report["verdict"], report["errors"]) == ("equal", []), report
        assert [output["name"] for output in report["outputs"]] == ["y"]
        assert report["old"]["latency_ms"]["median"] > 0 < report["new"]["latency_ms"]["max"]


def test_servables_are_compared_instance_by_instance(url, tmp_path):
    request = save(tmp_path / "r.json", {"instances": [{"x": [-1]}, {"x": [2]}]})
    stages = url("stages", "mindspore")
    same = compare(stages, stages, request, "--method", "before", "--repeat", 2)
    assert same["verdict"] == "equal"
    assert [(one["first_request"], one["new"]["kind"]) for one in same["errors"]] == [
        (f"{request}, instance 0", "refused")
    ]
    note, y = compare(f"{stages}/before", f"{stages}/after", request, "--repeat", 2)["outputs"]
    assert y["problem"] is None
    assert note["worst"] == {"request": f"{request}, instance 1", "index": [], "old": "'before'", "new": "'after'"}


def test_mindspores_rest_api_is_compared_with_its_grpc_and_with_itself(url, tmp_path):
    request = save(tmp_path / "r.json", {"instances": [{"x": [-1]}, {"x": [0.1]}]})
    before, after = (url(f"stages:{method}", "mindspore rest") for method in ("before", "after"))
    same = compare(before, url("stages/before", "mindspore"), request, "--repeat", 2, *EXACTLY)
    assert (same["verdict"], [one["old"]["kind"] for one in same["errors"]]) == ("equal", ["error"])
    assert differing(compare(before, after, request, "--repeat", 2)) == ["note"]
    assert "at NEW" in compare(before, url("stages:absent", "mindspore rest"), request, "--repeat", 1)["reason"]


def test_a_changed_weight_is_named_over_rest(url, tmp_path):
    requests = save_cases(MLP, tmp_path)
    assert compare(url("mlp", "rest"), url("mlp"), requests, "--concurrency", 1, *EXACTLY)["verdict"] == "equal"
    assert differing(compare(url("mlp", "rest"), url("changed", "rest"), requests, "--repeat", 1)) == ["output"]


@pytest.mark.parametrize(
    ("call", "signature", "output"),
    [
        ("classify", "serving_default", "scores"),
        ("classify", "scores", "scores"),
        ("regress", "regress", "outputs"),
        ("predict", "ids", "word_bytes"),
    ],
)
def test_each_call_on_examples_equals_the_others_and_a_predict(url, tmp_path, call, signature, output):
    request = save(tmp_path / "r.json", {"signature_name": signature, **EXAMPLES})
    sides = [url(f"heads:{call}", "rest"), url(f"heads:{call}", "grpc"), url("heads", "rest"), url("heads")]
    for old, new in zip(sides, sides[1:] + sides[:1], strict=True):
        report = compare(old, new, request, "--concurrency", 1, *EXACTLY)
        assert (report["verdict"], report["errors"]) == ("equal", []), report
        assert output in [one["name"] for one in report["outputs"]]


def test_classify_and_regress_are_replayed_from_a_recording_and_from_warm_up_records(url, folder, tmp_path):
    request = save(tmp_path / "r.json", EXAMPLES)
    printed = commands.run("predict", url("retrained:classify", "rest"), request, "--json")
    assert json.loads(printed)["outputs"]["classes"] == [["é", "é!"]] * 2
    commands.wait_for(lambda: '"retrained"' in (folder / "live.jsonl").read_text())
    recording = shutil.copy(folder / "live.jsonl", tmp_path)
    sides = url("retrained:classify", "grpc"), url("heads:classify", "rest")
    assert differing(compare(*sides, recording, "--repeat", 1)) == ["scores"]

    examples = [tf.train.Example.FromString(one) for one in pack_examples(EXAMPLES["examples"])]
    context = tf.train.Example.FromString(pack_examples([EXAMPLES["context"]])[0])
    given = {"example_list_with_context": {"examples": examples, "context": context}}
    log = PredictionLog(regress_log={"request": {"model_spec": {"signature_name": "regress"}, "input": given}})
    with tf.io.TFRecordWriter(str(warmup := tmp_path / "tf_serving_warmup_requests")) as writer:
        writer.write(log.SerializeToString())
    assert compare(folder / "heads", url("heads:regress", "rest"), warmup, "--repeat", 2)["verdict"] == "equal"
    sides = url("heads:regress", "rest"), url("retrained:regress", "grpc")
    assert differing(compare(*sides, warmup, "--repeat", 1)) == ["outputs"]
    assert "leave :regress out" in compare(*sides, save(request, {"x": [1]}), "--repeat", 1)["reason"]


def test_a_recording_is_replayed_for_the_service_that_is_compared(server, url, folder, tmp_path):
    server.client("one").predict("triple", {"x": np.array([[7, 8]], np.float32)})
    server.client().predict("mlp", corpus.cases(MLP)[0].inputs)
    commands.wait_for(lambda: all(f'"{name}"' in (folder / "live.jsonl").read_text() for name in ("triple", "mlp")))
    recording = shutil.copy(folder / "live.jsonl", tmp_path)
    report = compare(folder / "triple.onnx", url("triple"), recording, "--new-token", "one", "--repeat", 1)
    assert (report["verdict"], report["errors"]) == ("equal", [])
    assert differing(compare(url("mlp"), url("changed"), recording, "--repeat", 1)) == ["output"]


def test_tf_servings_warm_up_records_are_requests(url, tmp_path):
    request = save(tmp_path / "r.json", {"inputs": corpus.cases(MLP)[1].inputs["input"].tolist()})
    commands.run("predict", url("mlp"), request, "--save-warmup", tmp_path / "extra" / "tf_serving_warmup_requests")
    assert compare(url("mlp", "grpc"), url("mlp"), tmp_path / "extra", "--repeat", 1)["verdict"] == "equal"


def test_an_onnx_body_may_give_its_inputs_by_position(url, folder, tmp_path):
    body = eas_pb2.OnnxData()
    for value in (5, 3):
        body.tensors.add(dims=[1], data_type=1, raw_data=np.float32(value).tobytes())
    (tmp_path / "r.bin").write_bytes(body.SerializeToString())
    service = save(tmp_path / "s.json", {"name": "s", "model_path": str(folder / "minus.onnx"), "processor": "onnx"})
    assert compare(service, url("minus"), tmp_path / "r.bin", "--repeat", 2)["verdict"] == "equal"


def test_each_side_has_its_own_token_and_a_rate_limit_is_waited_out(url, tmp_path):
    request = save(tmp_path / "r.json", {"x": [[1, 2]]})
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfone\r\n")
    arguments = ("compare", url("triple"), url("limited"), request, "--old-token-file", tmp_path / "token")
    commands.run(*arguments, "--repeat", 30, env={"TRITONGATE_NEW_TOKEN": "two"})
    printed = commands.run(*arguments, env={"TRITONGATE_TOKEN": "two"}, status=2)
    assert "got no answer from NEW" in printed and "TRITONGATE_NEW_TOKEN" in printed


def test_a_request_that_both_refuse_is_equal_only_beside_one_that_both_answer(url, tmp_path):
    (tmp_path / "bad.bin").write_bytes(eas.encode({"input": np.zeros((1, 16))}))
    sides = (corpus.export(MLP), url("mlp", "grpc"))
    assert "no request was answered by both sides" in compare(*sides, tmp_path, "--repeat", 1)["reason"]
    report = compare(*sides, save_cases(MLP, tmp_path), "--repeat", 1)
    assert (report["verdict"], [one["verdict"] for one in report["errors"]]) == ("equal", ["equal"])


def test_a_side_that_is_not_there_is_never_a_pass_or_a_difference(url, tmp_path):
    requests = save_cases(MLP, tmp_path)
    closed = f"http://127.0.0.1:{commands.free_port()}/api/predict/mlp"
    for old, new, reason in (
        (closed, closed, "got no answer from OLD"),
        (url("mlp"), url("absent"), "no such service, version or method at NEW"),
        (url("absent", "grpc"), url("absent/m", "mindspore"), "at OLD or NEW"),
    ):
        report = compare(old, new, requests, "--repeat", 1, "--timeout", 30 if old != closed else 0.5)
        assert report["verdict"] == "inconclusive" and reason in report["reason"], report


def test_a_terminal_gets_a_progress_bar_that_stays_out_of_the_json(url, tmp_path):
    ours, theirs = pty.openpty()
    command = [*commands.COMMAND, "compare", url("mlp"), url("mlp"), save_cases(MLP, tmp_path), "--json", "--repeat=2"]
    termios.tcsetwinsize(theirs, (24, 80))
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=theirs, check=True)
    shown = os.read(ours, 1 << 16)
    os.close(ours)
    os.close(theirs)
    assert b"0/6" in shown and json.loads(done.stdout)["format"] == 1
