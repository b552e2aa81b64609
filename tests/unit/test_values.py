import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tritongate.client import InputError, Sparse
from tritongate_core.errors import InvalidArgumentError
from tritongate_core.tensor import DTYPES, to_array
from tritongate_core.wire.mindspore.instance_values import from_json, from_value, to_value
from tritongate_core.wire.values import to_tensor

NUMBERS = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64".split()


def convert(value, dtype=None):
    return to_array(to_tensor("x", value, dtype and DTYPES[dtype]))


@given(st.sampled_from(NUMBERS).flatmap(lambda name: arrays.arrays(name, (1,))), st.sampled_from(NUMBERS))
def test_an_array_is_converted_if_and_only_if_its_value_survives(array, target):
    (value,) = array.tolist()  # Python compares an int with a float exactly.
    with np.errstate(all="ignore"):
        (cast,) = array.astype(target).tolist()
    if cast == value or (cast != cast and value != value):
        np.testing.assert_array_equal(convert(array, target), np.array([cast], target), strict=True)
    else:
        with pytest.raises(InvalidArgumentError, match="cannot hold"):
            convert(array, target)


@pytest.mark.parametrize(
    ("value", "dtype", "expected"),
    [
        ([[1, 2.5]], "float32", np.array([[1, 2.5]], np.float32)),
        ([0.1], "float32", np.array([0.1], np.float32)),
        ([0.1], "float64", np.array([0.1])),
        ([0.1], "bfloat16", np.array([0.1], ml_dtypes.bfloat16).astype(np.float32)),
        (np.array([0.1], ml_dtypes.bfloat16), None, np.array([0.1], ml_dtypes.bfloat16).astype(np.float32)),
        ([1.0, 2**60 + 1], "int64", np.array([1, 2**60 + 1])),
        ([2**64 - 1, 1], "uint64", np.array([2**64 - 1, 1], np.uint64)),
        (["1.5", 2, "NaN"], "float32", np.array([1.5, 2, np.nan], np.float32)),
        ([1, str(2**60 + 1)], "int64", np.array([1, 2**60 + 1])),
        ([1, "FALSE"], "bool", np.array([True, False])),
        (3, "uint8", np.array(3, np.uint8)),
        (np.arange(4, dtype=">i4").reshape(2, 2).T, None, np.array([[0, 2], [1, 3]], np.int32)),
        ([[1.5]], None, np.array([[1.5]], np.float32)),
        ([1], None, np.array([1], np.int64)),
        (np.float64(0.1), None, np.array(0.1)),
        (["é", b"\0a\0", {"b64": "/w=="}], None, np.array([b"\xc3\xa9", b"\0a\0", b"\xff"], object)),
        (np.array([["a"], ["bc"]]), "string", np.array([[b"a"], [b"bc"]], object)),
        (np.empty((0, 2), object), None, np.empty((0, 2), object)),
        ([], "string", np.empty(0, object)),
    ],
)
def test_values_take_the_wanted_type(value, dtype, expected):
    np.testing.assert_array_equal(convert(value, dtype), expected, strict=True)


@pytest.mark.parametrize(
    ("value", "dtype", "cause"),
    [
        ([1.5], "int32", "value 1.5"),
        ([300], "uint8", "value 300"),
        ([-1], "uint64", "value -1"),
        ([2], "bool", "value 2"),
        ([float("nan")], "int64", "value nan"),
        ([2**70], "int64", "got 1180591620717411303424"),
        ([2**63, -1], None, "value 9223372036854775808"),
        ([2**24 + 1], "float32", "value 16777217"),
        ([1e39], "float32", r"value 1e\+39"),
        (np.array([0.1]), "float32", "convert the array to float32 first"),
        ([np.array([0.1])], "float32", "convert the array to float32 first"),
        (np.array([0.1], np.float32), "bfloat16", "cannot hold"),
        ([[1, 2], [3]], "float32", "different lengths"),
        ([["a", "b"], ["c"]], "string", "different lengths"),
        ([1, None], "float32", "got None"),
        (["one"], "float32", "got 'one'"),
        ([1], "string", "expected text or bytes"),
        ([1, "a"], None, "mixture"),
        ([{"b64": "*"}], "string", "base64"),
        (np.array([1j]), None, "complex128"),
        (np.array([1j]), "float32", "complex128"),
    ],
)
def test_a_value_that_would_change_is_refused(value, dtype, cause):
    with pytest.raises(InvalidArgumentError, match=f"input 'x': .*{cause}"):
        convert(value, dtype)


@pytest.mark.parametrize(
    ("value", "kind", "shape"),
    [
        (1, "int64", (1,)),
        (0.1, "float64", (1,)),
        (True, "bool", (1,)),
        (np.float64(1), "float64", ()),
        ([[1, 2]], "int32", (1, 2)),
        ([1, 0.5], "float32", (2,)),
        (np.zeros((2, 3), np.uint16).T, "uint16", (3, 2)),
        ("é", "str", (1,)),
        (["é"], "str", (1,)),
        (b"\xff\0", "bytes", (1,)),
    ],
)
def test_an_instance_is_typed_as_mindspore_serving_types_it(value, kind, shape):
    sent = to_value("x", value)
    assert sent[:2] == (kind, shape)
    assert np.array(from_value(sent), object).ravel().tolist() == np.array(value, object).ravel().tolist()


@pytest.mark.parametrize("value", [[2**31], ["a", "b"], None, {"a": 1}])
def test_what_an_instance_cannot_hold_is_refused(value):
    with pytest.raises(InvalidArgumentError, match="input 'x'"):
        to_value("x", value)


def test_an_instance_in_json_is_read_as_by_the_rest_api():
    np.testing.assert_array_equal(from_json("x", 3), np.array(3, np.int32), strict=True)
    halves = from_json("x", {"b64": "ADwAQA==", "type": "fp16", "shape": [2]})
    np.testing.assert_array_equal(halves, np.array([1, 2], np.float16), strict=True)
    assert (from_json("x", {"b64": "/w=="}), from_json("x", [{"b64": "YQ==", "type": "str"}])) == (b"\xff", "a")


@pytest.mark.parametrize("other", [np.float64(1), 1.0, np.uint64(1)])
def test_a_large_integer_is_not_rounded_to_suit_its_neighbour_in_a_list(other):
    large = 2**60 + 1
    for value in ([np.int64(large), other], [np.array([large]), np.array([other])]):
        assert convert(value, "int64").ravel().tolist() == [large, 1]
        for dtype in ("float64", None):
            with pytest.raises(InvalidArgumentError, match="exactly"):
                convert(value, dtype)


def test_what_lies_under_a_mask_is_not_sent():
    with pytest.raises(InvalidArgumentError, match="masked"):
        convert(np.ma.array([1.0, 2.0], mask=[False, True]))


def test_buffers_in_a_list_are_strings():
    assert convert([bytearray(b"ab"), memoryview(b"cd")], "string").tolist() == [b"ab", b"cd"]


def test_a_base64_object_may_be_spelt_loosely():
    value = from_json("x", {"B64": "ADwAQA==", "Type": "FP16", "shape": ["2"]})
    np.testing.assert_array_equal(value, np.array([1, 2], np.float16), strict=True)


@pytest.mark.parametrize(
    "more", [{"dtype": "int8"}, {"type": "int8", "shape": [1.5]}, {"type": "int8", "shape": "11"}, {"type": "half"}]
)
def test_nothing_in_a_base64_object_is_passed_over(more):
    with pytest.raises(InvalidArgumentError, match="input 'x'"):
        from_json("x", {"b64": "YQ==", **more})


def test_nested_lists_become_a_sparse_triple():
    sparse = Sparse.from_lists([[["a", "b"], [], ["c"]]])
    assert sparse.indices.tolist() == [[0, 0, 0], [0, 0, 1], [0, 2, 0]]
    assert (sparse.values, sparse.dense_shape.tolist()) == (["a", "b", "c"], [1, 3, 2])
    assert Sparse.from_lists([[[], []]]).dense_shape.tolist() == [1, 2, 0]
    assert Sparse.from_lists([[]], rank=3).indices.shape == (0, 3)
    with pytest.raises(InputError, match="equally deep"):
        Sparse.from_lists([["a", ["b"]]])
