"""The EAS codec, held against ordinary protobuf and against requests recorded from the official SDK."""

import base64
import struct

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tests.support import corpus
from tests.support import eas as plain
from tritongate_core.errors import InvalidArgumentError
from tritongate_core.tensor import DTYPES, STRING, Tensor, from_array, to_array
from tritongate_core.wire import varints
from tritongate_core.wire.eas import onnx_body, tf_body
from tritongate_core.wire.generated import eas_pb2

NUMBERS = {"float_val": 3, "double_val": 4, "int_val": 5, "string_val": 6, "int64_val": 7, "bool_val": 8}
shapes = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4)
any_array = st.one_of(
    arrays.arrays(st.sampled_from([name for name in plain.TYPES if name != "object"]), shapes),
    arrays.arrays(object, shapes, elements=st.binary(max_size=5)),
)
named_arrays = st.dictionaries(st.text(max_size=4), any_array, max_size=3)


def varint(number):
    number &= 2**64 - 1
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def delimited(number, payload):
    return varint(number << 3 | 2) + varint(len(payload)) + payload


def assert_identical(actual, expected):
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (array.dtype, array.shape)
        np.testing.assert_array_equal(actual[name], array)


def decoded(body):
    return {name: to_array(tensor) for name, tensor in tf_body.decode_request(body).inputs.items()}


def ordinary(body):
    return {name: plain.read_array(array) for name, array in eas_pb2.PredictRequest.FromString(body).inputs.items()}


def write_any_way(draw, array):
    """An ArrayProto whose values are cut into runs, each packed or not."""
    dtype, field = plain.TYPES[array.dtype.name]
    number, values = NUMBERS[field], array.ravel().tolist()
    formats = {3: (5, struct.Struct("<f").pack), 4: (1, struct.Struct("<d").pack)}
    wire_type, one = formats.get(number, (0, varint))
    pieces = []
    while values:
        length = draw(st.integers(0, len(values)))
        run, values = values[:length], values[length:]
        if field == "string_val":
            pieces += [delimited(number, value) for value in run]
        elif draw(st.booleans()):
            pieces.append(delimited(number, b"".join(map(one, run))))
        else:
            pieces += [varint(number << 3 | wire_type) + one(value) for value in run]
    head = eas_pb2.ArrayProto(dtype=dtype, array_shape={"dim": array.shape}).SerializeToString()
    for extra in (head, draw(st.sampled_from([b"", delimited(99, b"unknown")]))):
        pieces.insert(draw(st.integers(0, len(pieces))), extra)
    return b"".join(pieces)


@given(named_arrays, st.data())
def test_packed_unpacked_and_split_fields_read_as_protobuf_reads_them(inputs, data):
    entries = [delimited(1, name.encode()) + delimited(2, write_any_way(data.draw, a)) for name, a in inputs.items()]
    body = b"".join(delimited(2, entry) for entry in entries)
    assert_identical(decoded(body), ordinary(body))
    assert_identical(decoded(body), inputs)


@given(named_arrays)
def test_protobuf_reads_a_response_back(outputs):
    tensors = {name: from_array(array, DTYPES.get(array.dtype.name, STRING)) for name, array in outputs.items()}
    assert_identical(plain.decode(tf_body.encode_response(tensors)), outputs)


@given(st.dictionaries(st.sampled_from("ab"), arrays.arrays("float32", shapes), min_size=1), st.data())
def test_a_changed_byte_is_read_as_protobuf_reads_it(inputs, data):
    body = bytearray(plain.encode(inputs, "sig", ["out"]))
    body[data.draw(st.integers(0, len(body) - 1))] = data.draw(st.integers(0, 255))
    try:
        request = tf_body.decode_request(bytes(body))
    except InvalidArgumentError:
        return
    message = eas_pb2.PredictRequest.FromString(bytes(body))
    assert (request.signature, list(request.output_filter)) == (message.signature_name, message.output_filter)
    assert {name: tensor.shape for name, tensor in request.inputs.items()} == {
        name: tuple(array.array_shape.dim) for name, array in message.inputs.items()
    }
    for name, tensor in request.inputs.items():
        if tensor.dtype.name == "float32":
            np.testing.assert_array_equal(to_array(tensor), plain.read_array(message.inputs[name]))


def test_the_last_of_two_entries_with_one_name_wins_every_time():
    body = plain.encode({"x": np.ones(2, np.float32)}) + plain.encode({"x": np.zeros(2, np.float32)})
    assert [decoded(body)["x"].tolist() for _ in range(2)] == [[0, 0], [0, 0]]


@pytest.mark.parametrize("count", [0, 1, 127, 128, 256, 257, 1025, 70_000])
@pytest.mark.parametrize("bits", [1, 8, 33, 64])
def test_varints_of_any_length_agree_with_protobuf(count, bits):
    random = np.random.default_rng(count)
    values = (random.integers(0, 2**bits, count, np.uint64) >> random.integers(0, bits, count, np.uint64)).view(
        np.int64
    )
    packed = b"".join(map(varint, values.tolist()))
    assert varints.encode(values) == packed
    np.testing.assert_array_equal(varints.decode(packed), values)


@pytest.mark.parametrize("padding", [0, 2000])
@pytest.mark.parametrize("tail", [b"\x80", b"\xff" * 10 + b"\x01"], ids=["cut short", "too long"])
def test_a_broken_varint_is_refused(padding, tail):
    with pytest.raises(DecodeError):
        varints.decode(bytes(padding) + tail)


def request_with(**fields):
    return eas_pb2.PredictRequest(inputs={"x": fields}).SerializeToString()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"\xff\xff", "not a valid PredictRequest"),
        (request_with(dtype=8), "got dtype 8"),
        (request_with(dtype=1, array_shape={"dim": [-1, 2]}, float_val=[1, 2]), r"real size.*\[-1, 2\]"),
        (request_with(dtype=1, array_shape={"dim": [2**40, 2**40, 0]}), "past the limit"),
        (request_with(dtype=1, array_shape={"dim": [1] * 33}, float_val=[1]), "at most 32 axes"),
        (request_with(dtype=1, array_shape={"dim": [1]}, double_val=[1]), "1 values in float_val.*got 0"),
        (request_with(dtype=19, float_val=[1e6]), "float16, which cannot hold"),
        (request_with(dtype=6, int_val=[128]), "value 128; .* from -128 to 127"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_tensor_is_explained(body, message):
    with pytest.raises(InvalidArgumentError, match=message):
        tf_body.decode_request(body)


def test_unsigned_outputs_travel_as_int64_unless_a_value_would_change():
    fits = from_array(np.array([2**32 - 1], np.uint32), DTYPES["uint32"])
    assert plain.decode(tf_body.encode_response({"y": fits}))["y"].tolist() == [2**32 - 1]
    with pytest.raises(InvalidArgumentError, match="'y' holds uint64 values above"):
        tf_body.encode_response({"y": from_array(np.array([2**63], np.uint64), DTYPES["uint64"])})


def recorded(body_format):
    found = [request for request in corpus.recorded_requests() if request["expect"]["format"] == body_format]
    return pytest.mark.parametrize("request_", found, ids=[request["id"] for request in found])


@recorded("tensorflow")
def test_a_recorded_tensorflow_request_holds_what_it_should(request_):
    body, expect = base64.b64decode(request_["body_base64"]), request_["expect"]
    if not expect["well_formed"]:
        with pytest.raises(InvalidArgumentError, match=r"input 'x': expected .*, (got|which cannot hold) "):
            tf_body.decode_request(body)
        return
    request = tf_body.decode_request(body)
    assert (request.signature, list(request.output_filter)) == (expect["signature_name"], expect["output_filter"])
    assert {
        name: (tf_body.type_label(tensor.dtype), list(tensor.shape), to_array(tensor).ravel().tolist())
        for name, tensor in request.inputs.items()
    } == {
        name: (
            t["dtype"],
            t["shape"],
            t["values"] if "values" in t else list(map(base64.b64decode, t["values_base64"])),
        )
        for name, t in expect["inputs"].items()
    }


@recorded("onnx")
def test_a_recorded_onnx_request_holds_what_it_should_and_is_written_back_the_same(request_):
    body = base64.b64decode(request_["body_base64"])
    tensors = onnx_body.decode_request(body, []).inputs
    assert [(name, t.dtype.name, list(t.shape), to_array(t).ravel().tolist()) for name, t in tensors.items()] == [
        (t["name"], t["numpy_dtype"], t["dims"], t["values"]) for t in request_["expect"]["tensors"]
    ]
    assert onnx_body.encode_response(tensors) == body


def test_an_onnx_tensor_without_a_name_is_the_input_at_its_position():
    body = onnx_body.encode_response({"": Tensor(DTYPES["uint8"], (1,), b"\x07")})
    assert list(onnx_body.decode_request(body, ["first", "second"]).inputs) == ["first"]


def test_an_onnx_tensor_with_too_few_bytes_is_explained():
    body = onnx_body.encode_response({"x": Tensor(DTYPES["int32"], (2,), bytes(4))})
    with pytest.raises(InvalidArgumentError, match=r"'x': expected 8 bytes for int32 of shape \[2\], got 4"):
        onnx_body.decode_request(body, [])
