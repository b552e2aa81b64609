"""Reading a message by the layout of an earlier one gives what parsing it gives."""

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st

from tritongate_core.errors import CallError, TooLargeError
from tritongate_core.tensor import DTYPES, from_array
from tritongate_core.wire import tensor_proto
from tritongate_core.wire.eas import EasRequest, tf_body
from tritongate_core.wire.generated import tf_serving_pb2
from tritongate_core.wire.known_layouts import KnownLayouts, KnownRequests
from tritongate_core.wire.tf_serving import grpc_codec


def tensor_message(tensor, *, typed):
    request = b"".join(tensor_proto.encode_entry(2, "x", tensor, typed=typed))
    return tensor_proto.by_name(tf_serving_pb2.PackedRequest.FromString(request).inputs)["x"]


def decode_tensor(message, limit=1 << 20):
    return tensor_proto.decode({"x": message}, limit)


def predict_request(tensor, *, typed):
    return b"".join(grpc_codec._request_pieces(grpc_codec.ModelSpec("m"), {"x": tensor, "z": tensor}, ("y",), typed))


def decode_predict(body):
    request = grpc_codec.TfServingRequest(body)
    return request.spec, request.output_filter, request.inputs(1 << 20)


FORMATS = {
    "typed request": (lambda tensor: predict_request(tensor, typed=True), decode_predict),
    "content request": (lambda tensor: predict_request(tensor, typed=False), decode_predict),
    "eas": (
        lambda tensor: tf_body.encode_request(EasRequest("s", {"x": tensor, "z": tensor}, ("y",))),
        tf_body.decode_request,
    ),
    "typed": (lambda tensor: tensor_message(tensor, typed=True), decode_tensor),
    "content": (lambda tensor: tensor_message(tensor, typed=False), decode_tensor),
}


def forget():
    tf_body._known_requests, grpc_codec._known_requests = KnownRequests(), KnownRequests()
    tensor_proto._known_tensors = KnownLayouts()


def ones(shape, name="float32"):
    return from_array(np.ones(shape), DTYPES[name])


@pytest.mark.parametrize("kind", FORMATS)
@given(
    st.sampled_from(["float16", "bfloat16", "float32", "float64", "int8", "int64", "bool"]),
    st.lists(st.integers(0, 3), max_size=2),
    st.lists(st.tuples(st.integers(0, 200), st.integers(0, 255)), max_size=3),
)
def test_an_earlier_tensor_changes_neither_an_answer_nor_an_error(kind, name, shape, changes):
    encode, decode = FORMATS[kind]
    first = encode(ones(shape, name))
    second = bytearray(first)
    for at, value in changes:
        second[at % len(second)] = value

    def last_outcome(*messages):
        forget()
        try:
            return [decode(bytes(message)) for message in messages][-1]
        except (CallError, DecodeError) as error:
            return repr(error)

    assert last_outcome(first, second) == last_outcome(second)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_known_layout_is_read_without_parsing_and_gives_the_new_values(kind, monkeypatch):
    encode, decode = FORMATS[kind]
    other = encode(from_array(np.arange(6).reshape(2, 3), DTYPES["float32"]))
    parsed = decode(other)
    forget()
    decode(encode(ones((2, 3))))
    monkeypatch.setattr(tf_body, "_parse_array", None)
    monkeypatch.setattr(tensor_proto, "_parse_tensor", None)
    assert decode(other) == parsed


def test_the_size_limit_holds_for_a_known_layout():
    message = tensor_message(ones((100,)), typed=False)
    assert decode_tensor(message, 400) == decode_tensor(message, 400)
    with pytest.raises(TooLargeError):
        tensor_proto.decode({"x": message, "y": message}, 799)
