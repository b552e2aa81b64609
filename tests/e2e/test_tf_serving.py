"""TensorFlow Serving's API, through its official stubs and plain REST. test_corpus.py covers the sample models."""

import gzip
import json

import grpc
import numpy as np
import pytest
import tensorflow as tf
import yaml
from google.protobuf.json_format import MessageToDict
from grpc_health.v1 import health_pb2, health_pb2_grpc
from hypothesis import given
from hypothesis import strategies as st
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow_serving.apis import (
    classification_pb2,
    get_model_metadata_pb2,
    get_model_status_pb2,
    inference_pb2,
    model_management_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_service_pb2_grpc,
    regression_pb2,
)

from tests.support import commands, corpus, eas, models
from tests.support.tf_serving import arrays, request, rest
from tritongate_core.errors import InvalidArgumentError
from tritongate_core.tensor import to_array
from tritongate_core.wire import tensor_proto
from tritongate_core.wire.tf_serving import grpc_codec as codec

Code = grpc.StatusCode
ROW = {"x": np.array([[1, 2]], np.float32)}
CLASSIFY, REGRESS = "tensorflow/serving/classify", "tensorflow/serving/regress"


def save_graph(path):
    """Element-wise ops, and the two heads of an estimator, as three signatures."""
    info = tf.compat.v1.saved_model.build_tensor_info
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x = tf.compat.v1.placeholder(tf.float32, [None, 1], "x")
        text = tf.compat.v1.placeholder(tf.string, [None], "text")
        examples = tf.compat.v1.placeholder(tf.string, [None], "examples")
        spec = {"a": tf.io.FixedLenFeature([], tf.float32, 0.0), "b": tf.io.FixedLenFeature([], tf.int64, 0)}
        parsed = tf.io.parse_example(examples, spec)
        total = parsed["a"] + tf.cast(parsed["b"], tf.float32)
        classes = tf.tile([["up", "down"]], [tf.shape(total)[0], 1])
        signatures = {
            "serving_default": ({"x": x, "text": text}, {"y": x / 2 + 2, "echo_bytes": text + "!"}, ""),
            "classify": ({"inputs": examples}, {"classes": classes, "scores": tf.stack([total, -total], 1)}, CLASSIFY),
            "regress": ({"inputs": examples}, {"outputs": total}, REGRESS),
        }
        definitions = {
            name: tf.compat.v1.saved_model.build_signature_def(
                {key: info(t) for key, t in inputs.items()}, {key: info(t) for key, t in outputs.items()}, method
            )
            for name, (inputs, outputs, method) in signatures.items()
        }
        builder = tf.compat.v1.saved_model.Builder(str(path))
        builder.add_meta_graph_and_variables(session, ["serve"], definitions)
        builder.save()


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tf_serving")
    save_graph(folder / "graph")
    for version in (1, 2, 5):
        models.times(folder / f"times/{version}/model.onnx", version)
    models.slow(folder / "slow.onnx")
    services = [
        {"source": "graph", "per_signature": {"serving_default": {"batching": True, "max_batch_size": 4}}},
        {"source": "times", "versions": "all", "labels": {"stable": 2}},
        {"name": "guarded", "source": "times", "token": "secret"},
        {"name": "slow", "source": "slow.onnx", "deadline_ms": 200},
    ]
    (folder / "fleet.yaml").write_text(yaml.safe_dump({"services": services}))
    with commands.serve(folder / "fleet.yaml", "--max-body-mb", 2) as server:
        yield server.port


@pytest.fixture(scope="module")
def opened(port):
    with commands.open_channel(port) as one:
        yield one


@pytest.fixture
def stub(opened):
    return prediction_service_pb2_grpc.PredictionServiceStub(opened)


def refusal(call, *arguments, **options):
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments, **options)
    return caught.value.code(), caught.value.details()


def example(**features):
    kinds = {float: "float_list", int: "int64_list"}
    return {"features": {"feature": {name: {kinds[type(v)]: {"value": [v]}} for name, v in features.items()}}}


EXAMPLES = {"example_list_with_context": {"context": example(b=10), "examples": [example(a=1.5), example(a=2.5)]}}


@pytest.mark.parametrize(
    ("spec", "path", "version"),
    [
        ({}, "", 5),
        ({"version": {"value": 1}}, "/versions/1", 1),
        ({"version_label": "stable"}, "/labels/stable", 2),
    ],
)
def test_a_version_is_chosen_by_number_by_label_or_as_the_highest(port, stub, spec, path, version):
    response = stub.Predict(request("times", ROW, **spec))
    assert arrays(response)["y"].tolist() == [[version, 2 * version]]
    resolved = response.model_spec
    assert (resolved.name, resolved.version.value, resolved.signature_name) == ("times", version, "serving_default")
    assert rest(port, f"times{path}:predict", {"instances": [[1, 2]]}) == (
        200,
        {"predictions": [[version, 2 * version]]},
    )


@pytest.mark.parametrize(
    ("call", "code", "text"),
    [
        (request("", ROW), Code.INVALID_ARGUMENT, "names no model"),
        (request("né%\n", ROW), Code.NOT_FOUND, r"no service 'né%\n'"),
        (request("times", ROW, version={"value": 0}), Code.NOT_FOUND, "it serves 5, 2, 1"),
        (request("times", ROW, version_label="canary"), Code.INVALID_ARGUMENT, "labelled 'canary'"),
        (request("times", ROW, "other"), Code.FAILED_PRECONDITION, "no signature 'other'"),
        (request("times", {}), Code.INVALID_ARGUMENT, "'x' is missing"),
        (request("times", {**ROW, "z": ROW["x"]}), Code.INVALID_ARGUMENT, "unknown input 'z'"),
        (request("times", {"x": np.ones((1, 2))}), Code.INVALID_ARGUMENT, "got float64"),
        (request("times", {"x": np.ones(2, np.float32)}), Code.INVALID_ARGUMENT, "expected float32 [-1, 2]"),
        (request("times", ROW, outputs=["y", "y"]), Code.INVALID_ARGUMENT, "twice"),
        (request("times", ROW, outputs=["z"]), Code.INVALID_ARGUMENT, "unknown output 'z'"),
        (request("times", {"x": tf.make_tensor_proto(1.0, shape=[10**9, 2])}), Code.RESOURCE_EXHAUSTED, "unpack to"),
        (request("times", {"x": np.ones((300_000, 2), np.float32)}), Code.RESOURCE_EXHAUSTED, "--max-body-mb"),
        (request("guarded", ROW), Code.UNAUTHENTICATED, "token"),
        (request("slow", {"x": ROW["x"][0], "steps": np.array(3000)}), Code.DEADLINE_EXCEEDED, "200 ms"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_mistake_has_the_original_s_grpc_code(stub, call, code, text):
    found, details = refusal(stub.Predict, call)
    assert (found, text in details) == (code, True), details


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("absent:predict", {"instances": [1]}, 404),
        ("times/versions/3:predict", {"instances": [[1, 2]]}, 404),
        ("times/labels/canary:predict", {"instances": [[1, 2]]}, 400),
        ("times:predict", {"signature_name": "other", "instances": [[1, 2]]}, 400),
        ("times:predict", b"{", 400),
        ("times:predict", {"instances": [[1, 2]], "inputs": [[1, 2]]}, 400),
        ("times:predict", None, 400),
        ("times:train", {}, 400),
        ("times:classify", {"examples": [{"a": 1}]}, 400),
        ("absent", None, 404),
        ("guarded", None, 401),
        ("guarded/metadata", None, 401),
        ("guarded:predict", {"instances": [[1, 2]]}, 401),
        ("slow:predict", {"inputs": {"x": [1], "steps": 3000}}, 504),
    ],
)
def test_each_mistake_has_the_original_s_http_status(port, path, body, status):
    found, reply = rest(port, path, body)
    assert (found, list(reply)) == (status, ["error"])


def test_a_token_opens_a_service_on_every_protocol(port, stub):
    response = stub.Predict(request("guarded", ROW), metadata=[("authorization", "Bearer secret")])
    assert arrays(response)["y"].tolist() == [[5, 10]]
    assert rest(port, "guarded:predict", {"inputs": [[1, 2]]}, "secret") == (200, {"outputs": [[5, 10]]})
    assert eas.Client(port, "secret").predict("guarded", ROW)["y"].tolist() == [[5, 10]]


@pytest.mark.parametrize(
    ("x", "text"),
    [((3,), (3,)), ((3,), (3, 1)), ((), ()), ((2, 2, 2), (1,)), ((50,), (0, 2)), ((9, 1), (9,))],
    ids=str,
)
def test_an_undeclared_shape_gets_the_shape_that_the_graph_gives(stub, x, text):
    inputs = {"x": np.arange(np.prod(x), dtype=np.float32).reshape(x), "text": np.full(text, b"\0a", object)}
    expected = {"y": np.asarray(inputs["x"] / 2 + 2, np.float32), "echo_bytes": np.full(text, b"\0a!", object)}
    corpus.assert_same(arrays(stub.Predict(request("graph", inputs))), expected)


def test_eas_still_holds_a_request_to_the_declared_shape(port):
    body = eas.encode({"x": np.ones(3, np.float32), "text": np.full(3, b"", object)})
    assert eas.Client(port).post("graph", body).status == 400


def test_a_shape_that_the_graph_refuses_is_named(stub):
    code, details = refusal(stub.Predict, request("graph", {"inputs": np.full((1, 1), b"", object)}, "regress"))
    assert (code, "input 'inputs': expected string [-1], got string [1, 1]" in details) == (Code.INVALID_ARGUMENT, True)


def test_only_the_filtered_outputs_come_back(stub):
    inputs = {"x": np.ones((1, 1), np.float32), "text": np.array([b"a"], object)}
    assert list(stub.Predict(request("graph", inputs, outputs=["y"])).outputs) == ["y"]


def test_rest_carries_nan_and_base64_both_ways(port):
    body = b'{"instances": [{"x": NaN, "text": {"b64": "/w=="}}, {"x": -Infinity, "text": "a"}]} trailing'
    response = eas.Client(port).request("POST", "/v1/models/graph:predict", body)
    rows = '{"echo_bytes":{"b64":"/yE="},"y":NaN},{"echo_bytes":{"b64":"YSE="},"y":-Infinity}'
    assert response.text == f'{{"predictions":[{rows}]}}'


def test_compressed_requests_are_read(port, stub):
    many = {"x": np.ones((500, 2), np.float32)}
    for compression in (grpc.Compression.Gzip, grpc.Compression.Deflate):
        assert (arrays(stub.Predict(request("times", many), compression=compression))["y"] == 5).all()
    body = gzip.compress(b'{"inputs": [[1, 2]]}')
    response = eas.Client(port).request("POST", "/v1/models/times:predict", body, {"Content-Encoding": "gzip"})
    assert json.loads(response.body) == {"outputs": [[5, 10]]}


def test_classify_and_regress_merge_the_context_into_each_example(port, stub):
    spec = {"name": "graph", "signature_name": "classify"}
    response = stub.Classify(classification_pb2.ClassificationRequest(model_spec=spec, input=EXAMPLES))
    classes = [[[one.label, one.score] for one in row.classes] for row in response.result.classifications]
    assert classes == [[["up", 11.5], ["down", -11.5]], [["up", 12.5], ["down", -12.5]]]
    spec["signature_name"] = "regress"
    response = stub.Regress(regression_pb2.RegressionRequest(model_spec=spec, input=EXAMPLES))
    assert ([one.value for one in response.result.regressions], response.model_spec.version.value) == ([11.5, 12.5], 1)
    body = {"context": {"b": 10}, "examples": [{"a": 1.5}, {"a": [2.5]}]}
    assert rest(port, "graph:classify", {"signature_name": "classify", **body}) == (200, {"results": classes})
    assert rest(port, "graph:regress", {"signature_name": "regress", **body}) == (200, {"results": [11.5, 12.5]})


@pytest.mark.parametrize(("signature", "examples"), [("absent", EXAMPLES), ("classify", EXAMPLES), ("regress", {})])
def test_regress_refuses_another_signature_and_no_examples(stub, signature, examples):
    call = regression_pb2.RegressionRequest(model_spec={"name": "graph", "signature_name": signature}, input=examples)
    assert refusal(stub.Regress, call)[0] == Code.INVALID_ARGUMENT


def test_multi_inference_answers_in_the_order_of_its_tasks(stub):
    def call(*tasks):
        listed = [{"model_spec": {"name": "graph", "signature_name": s}, "method_name": m} for s, m in tasks]
        return stub.MultiInference(inference_pb2.MultiInferenceRequest(tasks=listed, input=EXAMPLES))

    first, second = call(("regress", REGRESS), ("classify", CLASSIFY)).results
    assert (first.model_spec.signature_name, first.regression_result.regressions[1].value) == ("regress", 12.5)
    assert second.classification_result.classifications[0].classes[1].label == "down"
    assert refusal(call, ("regress", REGRESS), ("regress", REGRESS))[0] == Code.INVALID_ARGUMENT
    assert refusal(call, ("regress", "tensorflow/serving/predict"))[0] == Code.UNIMPLEMENTED


def test_metadata_is_the_export_s_own_on_both_transports(port, stub):
    ask = get_model_metadata_pb2.GetModelMetadataRequest(model_spec={"name": "graph"})
    assert refusal(stub.GetModelMetadata, ask)[0] == Code.INVALID_ARGUMENT
    ask.metadata_field.append("signature_def")
    signatures = get_model_metadata_pb2.SignatureDefMap()
    assert stub.GetModelMetadata(ask).metadata["signature_def"].Unpack(signatures)
    x = signatures.signature_def["serving_default"].inputs["x"]
    assert (x.name, x.dtype, [dim.size for dim in x.tensor_shape.dim]) == ("x:0", 1, [-1, 1])
    assert signatures.signature_def["classify"].method_name == CLASSIFY
    status, reply = rest(port, "graph/metadata")
    assert (status, reply["model_spec"]) == (200, {"name": "graph", "signature_name": "", "version": "1"})
    assert reply["metadata"]["signature_def"] == MessageToDict(
        signatures, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
    )


def test_status_lists_the_versions_that_are_served(port, opened):
    stub = model_service_pb2_grpc.ModelServiceStub(opened)
    found = stub.GetModelStatus(get_model_status_pb2.GetModelStatusRequest(model_spec={"name": "times"}))
    assert [(one.version, one.state) for one in found.model_version_status] == [(5, 30), (2, 30), (1, 30)]
    entry = {"version": "2", "state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    assert rest(port, "times/versions/2") == (200, {"model_version_status": [entry]})
    assert refusal(stub.HandleReloadConfigRequest, model_management_pb2.ReloadConfigRequest())[0] == Code.UNIMPLEMENTED


def test_the_standard_health_service_answers(opened):
    check = health_pb2_grpc.HealthStub(opened).Check
    for name in ("", "times", "tensorflow.serving.PredictionService"):
        assert check(health_pb2.HealthCheckRequest(service=name)).status == health_pb2.HealthCheckResponse.SERVING
    assert refusal(check, health_pb2.HealthCheckRequest(service="absent"))[0] == Code.NOT_FOUND


@st.composite
def tensor_protos(draw):
    """With too few values, too many, none, or tensor_content of any length."""
    entry = draw(st.sampled_from([entry for entry in tensor_proto.BY_NUMBER.values() if "Q" not in entry.label]))
    shape = draw(st.lists(st.integers(0, 3), max_size=3))
    proto = TensorProto(dtype=entry.number, tensor_shape={"dim": [{"size": size} for size in shape]})
    values = {
        "float_val": st.floats(width=32, allow_nan=False),
        "double_val": st.floats(allow_nan=False),
        "string_val": st.binary(max_size=3),
        "bool_val": st.booleans(),
        "half_val": st.integers(0, 0x7BFF),
        "int_val": st.integers(-(2**31), 2**31 - 1),
        "int64_val": st.integers(-(2**63), 2**63 - 1),
        "uint32_val": st.integers(0, 2**32 - 1),
        "uint64_val": st.integers(0, 2**64 - 1),
    }[entry.field]
    getattr(proto, entry.field).extend(draw(st.lists(values, max_size=8)))
    if draw(st.booleans()):
        size = int(np.prod(shape)) * (1 if entry.label == "DT_STRING" else tf.as_dtype(entry.number).size)
        proto.tensor_content = bytes(draw(st.lists(st.integers(0, 1), min_size=size, max_size=size + 2)))
    return proto


@given(tensor_protos())
def test_a_tensor_proto_means_what_tensorflow_s_runtime_takes_it_to_mean(proto):
    decode = codec.TfServingRequest(request("s", {"x": proto}).SerializeToString()).inputs
    try:
        expected = np.asarray(tf.io.parse_tensor(proto.SerializeToString(), proto.dtype).numpy(), order="C")
    except tf.errors.InvalidArgumentError:
        with pytest.raises(InvalidArgumentError):
            decode(1 << 20)
        return
    tensor = decode(1 << 20)["x"]
    if proto.dtype == tf.string.as_datatype_enum and not tensor.shape:  # NumPy would drop trailing NULs.
        expected = np.array(tf.io.parse_tensor(proto.SerializeToString(), tf.string).numpy(), object)
    assert to_array(tensor).tolist() == expected.astype(tensor.dtype.numpy).tolist()
    reply = predict_pb2.PredictResponse.FromString(codec.encode_response(codec.ModelSpec("s"), {"x": tensor}))
    assert tf.make_ndarray(reply.outputs["x"]).tolist() == expected.tolist()
