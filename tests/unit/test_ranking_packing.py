import numpy as np
import pytest

from tritongate.client import InputError, pack_examples, pack_list
from tritongate_core.wire.generated.tf_serving_pb2 import Example, ExampleList


def features(serialized):
    kinds = {name: (f, f.WhichOneof("kind")) for name, f in Example.FromString(serialized).features.feature.items()}
    return {name: (kind, getattr(feature, kind).value[:]) for name, (feature, kind) in kinds.items()}


def test_a_feature_has_one_kind_in_all_examples_and_may_be_missing_from_some():
    first, second, third = map(features, pack_examples([{"a": 1, "b": [2**62]}, {"a": 2.5, "b": []}, {}], {"c": "é"}))
    shared = {"c": ("bytes_list", ["é".encode()])}
    assert first == {"a": ("float_list", [1]), "b": ("int64_list", [2**62]), **shared}
    assert (second, third) == ({"a": ("float_list", [2.5]), **shared}, shared)


def test_rows_may_be_arrays_of_different_lengths():
    rows = [np.array([1, -2], np.int8), np.array([]), np.array([2**40])]
    assert [features(one).get("a") for one in pack_examples({"a": rows})] == [
        ("int64_list", [1, -2]),
        None,
        ("int64_list", [2**40]),
    ]


@pytest.mark.parametrize("examples", [[], {}, {"a": []}, {"a": np.empty((0, 3), np.float32)}])
def test_a_list_may_be_empty(examples):
    packed = ExampleList.FromString(pack_list(examples, {"q": 1}))
    assert (packed.examples, features(packed.context)) == ([], {"q": ("int64_list", [1])})


@pytest.mark.parametrize(
    ("examples", "context", "cause"),
    [
        ({"a": [1, 2], "b": [1]}, {}, "'a': 2, 'b': 1"),
        ({"a": "text"}, {}, "a row per example"),
        ({"a": [1]}, {"a": 1}, "in both"),
        ({"a": np.array([0.1])}, {}, "float32 first"),
        ({"a": [1]}, {"b": np.array([0.1])}, "float32 first"),
        ({"a": np.array([2**63], np.uint64)}, {}, "cannot hold"),
        ({"a": [1, "2"]}, {}, "'a'"),
        ({"a": ["1", 2]}, {}, "expected text"),
        ([1, 2], {}, "columns by name"),
    ],
)
def test_features_that_cannot_be_packed_as_they_are_are_refused(examples, context, cause):
    with pytest.raises(InputError, match=cause):
        pack_examples(examples, context)


def test_rows_of_different_types_and_shapes_keep_their_values():
    rows = [np.array([2**60 + 1]), [np.array([1], np.uint64), np.array([2, 3])]]
    assert pack_list({"id": rows}) == pack_list({"id": [[2**60 + 1], [1, 2, 3]]})


@pytest.mark.parametrize("examples", [{"a": [np.array([1]), np.array(["x"])]}, {1: [1]}])
def test_a_mixture_or_a_number_for_a_name_is_an_input_error(examples):
    with pytest.raises(InputError):
        pack_list(examples)
