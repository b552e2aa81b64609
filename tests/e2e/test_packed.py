"""`--target tritongate`: one Triton model for a version, several calls at once, output filters and padding."""

import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc as plain

from tests.support import commands, eas, metrics, models, native_rules, tf_serving
from tritongate import Client
from tritongate_core.contract import packed
from tritongate_core.tensor import STRING, from_array, to_array
from tritongate_core.wire.generated import eas_pb2

EXPORTS = """
import sys
import tensorflow as tf

v1 = tf.compat.v1
signature = v1.saved_model.predict_signature_def


def save(name, session, signatures):
    session.run(v1.global_variables_initializer())
    builder = v1.saved_model.Builder(f"{sys.argv[1]}/{name}")
    builder.add_meta_graph_and_variables(session, ["serve"], signatures)
    builder.save()


with tf.Graph().as_default(), v1.Session() as session:
    word, pair, mark = (v1.placeholder(tf.string, shape) for shape in ([None], [None, 2], []))
    x, label = v1.placeholder(tf.float32, [None]), v1.placeholder(tf.float32, [None])
    suffix = v1.placeholder_with_default(b"?", [])
    signatures = {
        "serving_default": signature({"word": word, "pair": pair}, {"y": pair[:, 0] + word + pair[:, 1]}),
        "marked": signature({"word": word, "mark": mark}, {"y": word + mark}),
        "optional": signature({"word": word, "suffix": suffix}, {"y": word + suffix}),
        "echo": signature({"word": word}, {"word": word, "size": tf.strings.length(word)}),
        "parse": signature({"word": word}, {"size": tf.strings.length(word), "number": tf.strings.to_number(word)}),
        "trained": signature({"x": x}, {"y": x * 2, "half": x / 2, "loss": x - label}),
    }
    save("text", session, signatures)

with tf.Graph().as_default(), v1.Session() as session:
    total, x = v1.get_variable("total", initializer=0.0), v1.placeholder(tf.float32, [])
    signatures = {
        "add": signature({"x": x}, {"total": tf.identity(v1.assign_add(total, x)), "twice": x * 2}),
        "read": signature({"x": x}, {"y": total * x}),
    }
    save("counter", session, signatures)
"""

SEQUENCE = "(float[n, k] x, float[n, k] mask) => "
MASKED = """(float[n, k] each, float[n, 1] mean) <int64[1] last = {1}> {
    each = Mul(x, mask)  total = ReduceSum(each, last)  count = ReduceSum(mask, last)  mean = Div(total, count)
}"""
UNMASKED = "(float[n, 1] y) <int64[1] last = {1}> { kept = Mul(x, mask)  y = %s(kept, last) }"
PADDABLE = {"masked": MASKED, "unasked": MASKED, "mean": UNMASKED % "ReduceMean", "largest": UNMASKED % "ReduceMax"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed")
    subprocess.run([sys.executable, "-c", EXPORTS, folder], check=True, capture_output=True)
    services = [
        {"source": "text", "per_signature": {"serving_default": {"batching": "on"}}},
        {"source": "counter", "concurrency": 8, "instances": 2},
    ]
    services += [{"source": models.slow(folder / "slow.onnx").name, "concurrency": 2}]
    services += [
        {"source": models.times(folder / "delayed.onnx", 2).name, "max_batch_size": 4, "batch_delay_ms": 50_000}
    ]
    biased = "(float[n, 2] x, float[2] bias) => (float[n, 2] y) <float[2] bias = {1, 1}> { y = Add(x, bias) }"
    services.append({"source": models.write_onnx(folder / "biased.onnx", biased).name})
    counted = "(float[n] x) => (float[n] y) { s = Shape(x) rows = Cast<to = 1>(s) y = Mul(x, rows) }"
    source = models.write_onnx(folder / "counted.onnx", counted).name
    services.append({"source": source, "batching": "on", "allowed_batch_sizes": [2, 8]})
    for name, graph in PADDABLE.items():
        source = models.write_onnx(folder / f"{name}.onnx", SEQUENCE + graph).name
        services.append({"source": source, "pad_variable_length": name != "unasked"})
    (folder / "fleet.yaml").write_text(json.dumps({"services": services}))
    commands.run("build", folder / "fleet.yaml", "--target", "tritongate", "-o", folder / "repository")
    return folder


@pytest.fixture(scope="module")
def triton(folder):
    with commands.triton(folder / "repository") as triton:
        yield triton


@pytest.fixture(scope="module")
def server(triton):
    with commands.serve("--triton", f"127.0.0.1:{triton.port}") as gateway:
        yield gateway


def record(folder, service):
    return json.loads((folder / f"repository/{service}.1/tritongate.json").read_text())


def words(*items):
    return np.array(items, object)


def test_a_value_for_a_listed_initializer_is_refused_and_not_dropped(folder, server):
    def predict(**inputs):
        return tf_serving.rest(server.port, "biased:predict", {"inputs": {"x": [[1, 2]], **inputs}})

    status, body = predict(bias=[10, 10])
    assert status == 400 and "'bias'" in body["error"]
    assert predict(note="ignored") == (200, {"outputs": [[2, 3]]})
    assert record(folder, "biased")["batching"]["enabled"]


def test_a_call_runs_at_the_next_allowed_size(server):
    seen = [server.client().predict("counted", {"x": np.ones(rows, "f")})["y"].tolist() for rows in (1, 2, 3)]
    assert seen == [[2], [2, 2], [8, 8, 8]]


def test_a_version_is_one_warmed_and_dynamically_batched_model_with_one_tensor_each_way(folder):
    assert [path.name for path in folder.glob("repository/text.*")] == ["text.1"]
    config = native_rules.read_config(folder / "repository/text.1")
    assert (len(config.input), len(config.output), config.HasField("dynamic_batching")) == (1, 1, True)
    assert {sample.batch_size for sample in config.model_warmup} == {1}
    signatures = record(folder, "text")["signatures"]
    assert len(signatures) == 6 and {one["warmup"] for one in signatures} == {"synthesised"}


@pytest.mark.parametrize("url", ["http://127.0.0.1:{}/api/predict/text", "grpc://127.0.0.1:{}/text"])
@pytest.mark.parametrize(
    ("signature", "inputs", "expected"),
    [
        ("serving_default", {"word": words(b"\0", b"2" * 300), "pair": words([b"", b"\xff"], [b"B", b"c"])}, None),
        ("serving_default", {"word": words(), "pair": words().reshape(0, 2)}, []),
        ("marked", {"word": words(b"a", b""), "mark": np.array(b"!", object)}, [b"a!", b"!"]),
        ("optional", {"word": words(b"a")}, [b"a?"]),
        ("optional", {"word": words(b"a"), "suffix": np.array(b".", object)}, [b"a."]),
        ("echo", {"word": words(b"a", b"bc")}, [b"a", b"bc"]),
    ],
)
def test_strings_of_any_rank_reach_the_graph_whole(server, url, signature, inputs, expected):
    with Client(url.format(server.port), convert=False) as client:
        answer = client.predict(inputs, signature=signature)
    expected = [b"\0\xff", b"B" + b"2" * 300 + b"c"] if expected is None else expected
    assert answer["word" if signature == "echo" else "y"].tolist() == expected


def test_values_in_another_field_of_a_string_tensor_shift_no_string(server):
    request = eas_pb2.PredictRequest.FromString(eas.encode({"word": words(b"w"), "pair": words([b"<", b">"])}))
    for tensor in request.inputs.values():
        tensor.bool_val.append(True)  # EAS gives this field the number that TensorFlow gives to strings.
    assert eas.decode(server.client().post("text", request.SerializeToString()).body)["y"].tolist() == [b"<w>"]


def test_a_plain_triton_client_can_send_a_packed_call_but_not_one_that_would_shift_other_strings(triton):
    def call(word, rows=1, outputs=()):
        inputs = {"word": word, "pair": from_array(words([b"<", b">"]), STRING)}
        data = np.frombuffer(
            b"".join(packed.encode_call(packed.PackedCall("serving_default", inputs, outputs, rows))), "u1"
        )
        tensor = plain.InferInput(packed.INPUT, [1, len(data)], "UINT8").set_data_from_numpy(data[None])
        reply = client.infer("text.1", [tensor]).as_numpy(packed.OUTPUT)
        return to_array(packed.decode_reply(reply.tobytes()).outputs["y"]).tolist()

    one, two = from_array(words(b"a"), STRING), from_array(words(b"a", b"b"), STRING)
    with plain.InferenceServerClient(f"127.0.0.1:{triton.port}") as client:
        assert call(one) == [b"<a>"]
        for arguments, problem in (
            ([two._replace(shape=(1,))], "does not hold 1 strings"),
            ([one._replace(shape=())], "in a call of 1 rows"),
            ([one, 2], "in a call of 2 rows"),
            ([one, 1, ("z",)], "no output z"),
        ):
            with pytest.raises(plain.InferenceServerException, match=problem):
                call(*arguments)


def test_requests_of_all_protocols_can_share_a_call(server):
    def call(number):
        word, pair = [f"w{number}"] * (number % 3 + 1), [["<", f"{number}>"]] * (number % 3 + 1)
        if number % 3 == 2:
            body = json.dumps({"inputs": {"word": word, "pair": pair}})
            answer = json.loads(server.client().request("POST", "/v1/models/text:predict", body).body)["outputs"]
        else:
            answer = [item.decode() for item in clients[number % 3].predict({"word": word, "pair": pair})["y"]]
        assert answer == [f"<w{number}{number}>"] * len(word)

    urls = (f"http://127.0.0.1:{server.port}/api/predict/text", f"grpc://127.0.0.1:{server.port}/text")
    with Client(urls[0]) as first, Client(urls[1]) as second, ThreadPoolExecutor(24) as pool:
        clients = (first, second)
        commands.wait_for(lambda: list(pool.map(call, range(240))) and metrics.has_merged(server.client(), "text"))


def test_an_output_that_fails_spoils_only_the_calls_that_ask_for_it(server):
    client = server.client()
    assert client.predict("text", {"word": words(b"12")}, "parse", ["number"])["number"].tolist() == [12]
    answer = client.predict("text", {"word": words(b"abc")}, "parse", ["size"])
    assert {name: array.tolist() for name, array in answer.items()} == {"size": [3]}
    assert client.post("text", eas.encode({"word": words(b"abc")}, "parse")).status == 400
    assert client.predict("text", {"x": np.float32([3])}, "trained", ["y"])["y"].tolist() == [6]


def test_signatures_share_their_state_and_a_filtered_call_has_no_other_effect(server, folder):
    client, two = server.client(), {"x": np.array(2, np.float32)}
    with ThreadPoolExecutor(8) as pool:
        totals = pool.map(lambda _: client.predict("counter", two, "add")["total"].item(), range(20))
        assert sorted(totals) == list(range(2, 42, 2))
    assert client.predict("counter", two, "add", ["twice"])["twice"] == 4
    assert client.predict("counter", two, "read")["y"] == 80
    assert record(folder, "counter")["manifest"]["concurrency"] == 1
    assert native_rules.read_config(folder / "repository/counter.1").instance_group[0].count == 1


def test_a_graph_keeps_its_state_when_a_setting_that_only_the_gateway_reads_is_edited(server, triton, folder):
    client, one = server.client(), {"x": np.array(1, np.float32)}
    total = client.predict("counter", one, "add")["total"]
    edited = {"source": "counter", "concurrency": 8, "instances": 2, "rate_limit": 1000, "labels": {"stable": 1}}
    (folder / "edited.yaml").write_text(json.dumps({"services": [edited]}))
    commands.run("build", folder / "edited.yaml", "--target", "tritongate", "-o", folder / "repository")
    triton.wait_for_output("counter.1 has its new settings, and keeps its state")
    commands.wait_for(lambda: client.get("/v1/models/counter/labels/stable").status == 200)
    assert client.predict("counter", one, "add")["total"] == total + 1


def test_a_short_call_passes_a_long_one(server):
    def call(steps):
        return client.predict("slow", {"x": np.float32([steps]), "steps": np.array(steps)})["y"].tolist()

    def calls():
        return metrics.metric(client, "tritongate_merged_requests_count", service="slow")

    client = server.client()
    assert call(1) == [1]
    with ThreadPoolExecutor(1) as pool:
        long = pool.submit(call, 5000)
        commands.wait_for(lambda: calls() == 2)
        assert [call(steps) for steps in (1, 2, 3)] == [[1], [2], [3]] and not long.done()
        assert long.result() == [5000]


def test_triton_counts_a_packed_call_by_its_rows_so_that_a_full_batch_is_not_delayed(server):
    with ThreadPoolExecutor(2) as pool:
        batches = [np.ones((rows, 2), np.float32) for rows in (3, 1)]
        answers = list(pool.map(lambda x: server.client().predict("delayed", {"x": x})["y"], batches, timeout=40))
    assert [answer.tolist() for answer in answers] == [[[2, 2]] * 3, [[2, 2]]]


def test_padded_requests_are_merged_and_cut_back(server):
    start = threading.Barrier(16)

    def call(length):
        x = np.random.default_rng(length).standard_normal((length % 2 + 1, length), np.float32)
        start.wait(60)
        answer = server.client().predict("masked", {"x": x, "mask": np.ones_like(x)})
        np.testing.assert_array_equal(answer["each"], x)
        np.testing.assert_allclose(answer["mean"], x.mean(1, keepdims=True), atol=1e-6)

    with ThreadPoolExecutor(16) as pool:  # No two lengths are equal, so only padding can merge them.
        commands.wait_for(lambda: list(pool.map(call, range(1, 17))) and metrics.has_merged(server.client(), "masked"))


def test_padding_is_used_only_if_it_is_asked_for_and_changes_no_answer(folder):
    reports = {name: record(folder, name)["signatures"][0] for name in PADDABLE}
    assert {name: report["manifest"].get("padded_outputs") for name, report in reports.items()} == {
        "masked": {"each": [1], "mean": []},
        "unasked": None,
        "mean": None,
        "largest": None,
    }
    assert "pad_variable_length would merge more" in reports["unasked"]["batching"]["reason"]
    for name in ("mean", "largest"):
        assert reports[name]["notes"] == [
            "pad_variable_length is not used: output 'y' changes when a request is padded"
        ]
