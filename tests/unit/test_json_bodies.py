"""TensorFlow Serving's REST bodies. MindSpore's are covered by its recorded exchanges."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays

from tritongate_core.errors import InvalidArgumentError
from tritongate_core.request_files import json_requests
from tritongate_core.tensor import DTYPES, STRING, from_array, to_array
from tritongate_core.wire.generated import tf_serving_pb2
from tritongate_core.wire.mindspore import rest_codec as mindspore_json
from tritongate_core.wire.mindspore.grpc_codec import ServableSpec
from tritongate_core.wire.tf_serving import rest_codec as tf_serving_json
from tritongate_core.wire.values import to_tensor


def read(body, **dtypes):
    declared = {name: (DTYPES[dtype], (-1, 2)) for name, dtype in dtypes.items()}
    tensors = tf_serving_json.read_inputs(tf_serving_json.parse(body)[1], declared)
    return {name: to_array(tensor) for name, tensor in tensors.items()}


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8", "uint16", "int64", "uint64", "bool"])
def test_numbers_read_back_exactly_as_they_were_written(dtype):
    @given(arrays(dtype, array_shapes(min_dims=0, max_side=3)))
    def check(array):
        reply = tf_serving_json.encode_outputs({"x": from_array(array, DTYPES[dtype])}, by_row=False)
        np.testing.assert_array_equal(read(reply.replace(b"outputs", b"inputs"), x=dtype)["x"], array, strict=True)

    check()


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (b'{"instances": [1, 2]}', [1, 2]),
        (b'{"instances": [{"x": 1}, {"x": 2}]}', [1, 2]),
        (b'\xef\xbb\xbf\r\n{"inputs": {"x": 7, "extra": null}, "other": 1} and more', 7),
    ],
)
def test_one_input_may_be_named_or_not(body, expected):
    assert read(body, x="int32")["x"].tolist() == expected


@pytest.mark.parametrize("text", ["aGVsbG8=\n", "aGVs\r\nbG8=", " a G V s b G 8 = ", "aGVsbG8\t"])
def test_base64_may_hold_white_space(text):
    assert read(json.dumps({"instances": [{"b64": text}]}).encode(), x="string")["x"].tolist() == [b"hello"]


def test_each_spelling_of_infinity_is_read_and_text_that_looks_like_one_is_kept():
    body = rb'{"inputs": {"s": ["Inf", "\" Inf -NaN\\"], "x": [Inf, -Inf, Infinity, -Infinity, -NaN, NaN]}}'
    inputs = read(body, x="float32", s="string")
    np.testing.assert_array_equal(inputs["x"], [np.inf, -np.inf, np.inf, -np.inf, np.nan, np.nan])
    assert inputs["s"].tolist() == [b"Inf", b'" Inf -NaN\\']


def test_a_misspelt_input_is_named():
    with pytest.raises(InvalidArgumentError, match="unknown input 'z': expected 'x'"):
        read(b'{"inputs": {"z": 7}}', x="int32")


WIDE = {f"feature_{number}": 1 for number in range(149)}


@pytest.mark.parametrize(
    "request_",
    [
        {"inputs": WIDE | {"usr_id": 1}},
        {"instances": [WIDE | {"usr_id": 1}]},
        {"instances": [WIDE | {"user_id": 1}, WIDE | {"usr_id": 1}]},
    ],
    ids=["columns", "first row", "later row"],
)
def test_among_150_inputs_only_the_misspelt_one_is_named(request_):
    declared = dict.fromkeys([*WIDE, "user_id"], (DTYPES["int32"], None))
    with pytest.raises(InvalidArgumentError, match=r"unknown input 'usr_id' \(did you mean 'user_id'\?\)$") as raised:
        tf_serving_json.read_inputs(request_, declared, declared)
    assert "feature" not in str(raised.value)


def test_an_unknown_key_is_ignored_only_beside_all_the_inputs():
    declared = dict.fromkeys(["x", "bias"], (DTYPES["int32"], None))
    whole = tf_serving_json.read_inputs({"inputs": {"x": 1, "bias": 2, "note": 3}}, declared, ["x"])
    assert list(whole) == ["x", "bias"]
    with pytest.raises(InvalidArgumentError, match="did you mean 'bias'"):
        tf_serving_json.read_inputs({"inputs": {"x": 1, "bais": 2}}, declared, ["x"])


def test_an_empty_list_gets_the_declared_axes_that_json_cannot_show():
    assert read(b'{"inputs": []}', x="float32")["x"].shape == (0, 2)


@pytest.mark.parametrize(
    ("dtype", "value", "message"),
    [
        ("int32", "[1.0]", "expected int32 values, got a float"),
        ("int32", '["1"]', "got a string"),
        ("int32", "[true]", "got a boolean"),
        ("uint8", "[256]", "out of its range"),
        ("float16", "[70000]", "cannot hold the value 70000"),
        ("float16", "[NaN, -65520.0]", "cannot hold the value -65520"),
        ("bfloat16", "[3.4e38]", "cannot hold"),
        ("float16", "[1e999]", "too large for any type"),
        ("float64", "[NaN, -1E+400]", "too large for any type"),
        ("bool", "[1]", "got an integer"),
        ("float32", "[null]", "got null"),
        ("float32", "[[1], [2, 3]]", "one length along axis 1"),
        ("float32", "[[1], 2]", "one length along axis 1"),
        ("float32", "[" * 33 + "]" * 33, "at most 32 axes"),
        ("float32", "[" * 100_000, "not valid JSON"),
        ("string", '[{"b64": "!"}]', "base64"),
        ("string", '["\\ud800"]', "surrogate"),
    ],
    ids=lambda value: value[:30],
)
def test_a_value_of_the_wrong_kind_or_shape_is_refused(dtype, value, message):
    with pytest.raises(InvalidArgumentError, match=message):
        read(b'{"inputs": %b}' % value.encode(), x=dtype)


def test_a_float_is_rounded_and_only_tf_servings_float32_may_overflow():
    assert read(b'{"inputs": [0.1, 65504, Infinity]}', x="float16")["x"].tolist() == [np.float16(0.1), 65504, np.inf]
    assert read(b'{"inputs": [1e39]}', x="float32")["x"].tolist() == [np.inf]
    with pytest.raises(InvalidArgumentError, match="float32, which cannot hold"):
        mindspore_json.decode_request(b'{"instances": [{"x": 1e39}]}', ServableSpec("s", "m"), ["x"])


@pytest.mark.parametrize("lacking", [0, 2])
def test_the_instance_that_lacks_a_key_is_named(lacking):
    rows = [{"a": 1} if number == lacking else {"a": 1, "b": 1} for number in range(3)]
    declared = dict.fromkeys("ab", (DTYPES["int32"], (-1,)))
    with pytest.raises(InvalidArgumentError, match=f"instance {lacking}: input 'b' is missing"):
        tf_serving_json.read_inputs({"instances": rows}, declared, declared)
    (sample,) = json_requests.from_json({"instances": rows})
    with pytest.raises(InvalidArgumentError, match=f"'b': .* no such key in instance {lacking}"):
        to_tensor("b", sample.values["b"], DTYPES["int32"])


@pytest.mark.parametrize("body", [b'{"instances": [1]}', b'{"instances": [{"a": 1, "b": 1}, {"a": 1}]}'])
def test_several_inputs_must_all_be_named_in_every_instance(body):
    with pytest.raises(InvalidArgumentError, match="'b'"):
        read(body, a="int32", b="int32")


def test_only_an_output_named_bytes_is_base64_and_others_keep_their_bytes():
    tensor = from_array(np.array([b'\xff"'], object), STRING)
    reply = tf_serving_json.encode_outputs({"a_bytes": tensor, "b": tensor}, by_row=True)
    assert reply == b'{"predictions":[{"a_bytes":{"b64":"/yI="},"b":"\xff\\""}]}'


@pytest.mark.parametrize("shape", [(), (3,)])
def test_rows_need_a_common_first_axis(shape):
    outputs = {name: from_array(np.zeros(s), DTYPES["float64"]) for name, s in (("a", (2,)), ("b", shape))}
    with pytest.raises(InvalidArgumentError, match="send 'inputs'"):
        tf_serving_json.encode_outputs(outputs, by_row=True)
    assert list(json.loads(tf_serving_json.encode_outputs(outputs, by_row=False))["outputs"]) == ["a", "b"]


def test_a_feature_s_kind_follows_its_spelling():
    _, (packed,) = tf_serving_json.read_examples({"examples": [{"i": [1, True], "f": 1.0, "s": ["a", {"b64": "Yg"}]}]})
    feature = tf_serving_pb2.Example.FromString(packed).features.feature
    found = (feature["i"].int64_list.value, feature["f"].float_list.value, feature["s"].bytes_list.value)
    assert found == ([1, 1], [1.0], [b"a", b"b"])
    with pytest.raises(InvalidArgumentError, match="one kind"):
        tf_serving_json.read_examples({"examples": [{"mixed": [1, 2.5]}]})
