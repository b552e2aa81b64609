"""What the client makes of a PredictResponse whose tensors are shorter on the wire than in memory."""

import numpy as np
import pytest

from tritongate_core.errors import InvalidArgumentError, TooLargeError
from tritongate_core.tensor import DTYPES, from_array, to_array
from tritongate_core.wire import tensor_proto
from tritongate_core.wire.generated import tf_serving_pb2
from tritongate_core.wire.tf_serving import grpc_codec as tf_serving


def test_values_that_were_left_out_are_filled_in_up_to_a_limit():
    def sevens(count):
        tensor = {"dtype": 3, "tensor_shape": {"dim": [{"size": count}]}, "int_val": [7]}
        body = tf_serving_pb2.PredictResponse(outputs={"y": tensor}).SerializeToString()
        return to_array(tf_serving.decode_response(body)[1]["y"])

    assert sevens(3).tolist() == [7, 7, 7]
    with pytest.raises(TooLargeError, match="unpacks to 400000000 bytes"):
        sevens(100_000_000)


def test_a_reply_that_spells_every_value_out_has_no_such_limit():
    ones = np.ones(3_000_000, np.int64)  # One byte each on the wire.
    body = tf_serving.encode_response(tf_serving.ModelSpec("s"), {"y": from_array(ones, DTYPES["int64"])})
    np.testing.assert_array_equal(to_array(tf_serving.decode_response(body)[1]["y"]), ones)


def test_a_file_s_bare_bytes_in_tensor_content_are_told_to_go_in_string_val():
    image = tf_serving_pb2.PackedTensor(dtype=7, tensor_content=b"\xff\xd8\xff\xe0\x00\x10JFIF")
    with pytest.raises(InvalidArgumentError, match=r"tensor parsing error.*in string_val"):
        tensor_proto.decode({"image": image.SerializeToString()}, 1000)


@pytest.mark.parametrize(
    ("dtype", "values", "content"),
    [
        ("int32", [1, -1], b"\1\0\0\0\xff\xff\xff\xff"),
        ("bfloat16", [1, -2], b"\x80\x3f\0\xc0"),
        ("string", [b"ab", b""], b"\2\0ab"),
    ],
)
def test_a_reply_holds_its_values_in_tensor_content_if_asked(dtype, values, content):
    tensor = from_array(np.array(values, DTYPES[dtype].numpy), DTYPES[dtype])
    reply = tf_serving.encode_response(tf_serving.ModelSpec("m"), {"y": tensor}, typed=False)
    written = tf_serving_pb2.PredictResponse.FromString(reply).outputs["y"]
    assert [field.name for field, _ in written.ListFields()] == ["dtype", "tensor_shape", "tensor_content"]
    assert (written.tensor_content, to_array(tf_serving.decode_response(reply)[1]["y"]).tolist()) == (content, values)
