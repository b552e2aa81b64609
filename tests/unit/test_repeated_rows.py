"""Inputs that stand for every row, or are the same on every row: in the core, the gateway and the settings."""

import asyncio
import json
from unittest import mock

import numpy as np
import pytest
from tritonclient.grpc import service_pb2

from model_repository_tools.sources import eas_json
from tests.support import eas, offline
from tests.support.models import spec
from tritongate_core.contract import packed, parameters
from tritongate_core.manifest import Policy
from tritongate_core.repeated_rows import repeat_row, repeated_row
from tritongate_core.strings import ProtoStrings
from tritongate_core.tensor import NUMPY_DTYPES, STRING, Tensor, from_array, to_array
from tritongate_core.wire.eas import tf_body

INPUTS = [spec("user", "string", [-1]), spec("age", "float32", [-1, 2]), spec("item", "int64", [-1])]
USER = {"user": np.array([b"\xffa"], object), "age": np.float32([[1, 2]])}


def layouts(array):
    yield from_array(array, NUMPY_DTYPES[array.dtype])
    yield tf_body.decode_request(eas.encode({"x": array})).inputs["x"]


@pytest.mark.parametrize("seed", range(20))
def test_a_row_is_found_repeated_exactly_if_it_is(seed):
    random = np.random.default_rng(seed)
    choices = np.array([b"", b"2", b"B", b"2\x012", b"\0\0\0\0", b"\x01\0\0\0a", b"x" * 200], object)
    for values in (choices, np.float32([0.0, -0.0, np.nan])):
        array = values[random.integers(len(values), size=(1, random.integers(1, 4)))].repeat(random.integers(16, 70), 0)
        for tensor in layouts(array):
            assert bytes(repeat_row(repeated_row(tensor), len(array)).data) == bytes(tensor.data)
        row = random.integers(len(array))
        array[row, 0] = next(one for one in values if repr(one) != repr(array[row, 0]))
        assert [repeated_row(tensor) for tensor in layouts(array)] == [None, None]


@pytest.mark.parametrize("data", [ProtoStrings(8, b"B\x08xxB\x00" * 16), b"\x0c\0\0\0xx\0\0\0\0" * 16])
def test_bytes_that_repeat_across_the_ends_of_strings_are_not_one_row(data):
    tensor = Tensor(STRING, (16,), data)
    assert len(set(to_array(tensor))) == 2
    assert repeated_row(tensor) is None


def call_ranker(folder, requests, inputs=INPUTS, *, optimized=False, **policy):
    """Send the requests at once. Return the answers, and the inputs of each call that Triton got."""
    calls = []

    class RankerPool(offline.FakePool):
        def __init__(self):
            super().__init__()
            ranker = offline.manifest("ranker", inputs, [spec("y", "float32", [-1])], policy=Policy(**policy))
            self.manifests = {ranker.models[0]: ranker}

        async def config(self, *arguments):
            config = await super().config(*arguments)
            config.parameters[parameters.OPTIMIZE].string_value = json.dumps(["serving_default"] * optimized)
            return config

        async def infer(self, model, body, *rest):
            call = packed.decode_call(service_pb2.ModelInferRequest.FromString(body).raw_input_contents[0])
            calls.append({name: to_array(tensor).tolist() for name, tensor in call.inputs.items()})
            return await super().infer(model, body, *rest)

    async def steps():
        async with offline.gateway(folder) as gateway:
            for _ in range(2):  # From the first round, the gateway learns what a call costs.
                calls.clear()
                sent = [gateway.send("/api/predict/ranker", eas.encode(one)) for one in requests]
                answers = await asyncio.gather(*sent)
            return answers

    with mock.patch.object(offline, "FakePool", RankerPool):
        return asyncio.run(steps()), calls


def test_with_broadcast_rows_an_input_of_one_row_is_repeated(tmp_path):
    (answer,), calls = call_ranker(tmp_path, [{**USER, "item": np.arange(3)}], broadcast_rows=True)
    assert calls == [{"user": [b"\xffa"] * 3, "age": [[1, 2]] * 3, "item": [0, 1, 2]}]
    assert eas.decode(answer.body)["y"].shape == (3,)


@pytest.mark.parametrize(
    ("inputs", "policy"), [(INPUTS, {}), ([*INPUTS[:2], spec("item", "int64", [3])], {"broadcast_rows": True})]
)
def test_one_row_stays_one_by_default_and_beside_an_input_of_a_fixed_size(tmp_path, inputs, policy):
    _, (call,) = call_ranker(tmp_path, [{**USER, "item": np.arange(3)}], inputs, **policy)
    assert call["user"] == [b"\xffa"]


@pytest.mark.parametrize(
    ("change", "status", "message"),
    [
        ({"age": np.zeros((2, 2), "f")}, 400, b"one row, or as many as the others"),
        ({"user": np.array([b"x" * 30_000], object)}, 413, b"size limit"),
    ],
)
def test_rows_that_cannot_be_broadcast_are_refused(tmp_path, change, status, message):
    (answer,), calls = call_ranker(tmp_path, [{**USER, "item": np.arange(3), **change}], broadcast_rows=True)
    assert (answer.status, message in answer.body, calls) == (status, True, [])


@pytest.mark.parametrize(("rows", "optimized", "is_merged"), [(200, True, False), (20, True, True), (200, False, True)])
def test_large_requests_are_not_merged_where_the_user_is_computed_once(tmp_path, rows, optimized, is_merged):
    requests = [{**USER, "item": np.arange(rows)}] * 8
    _, calls = call_ranker(tmp_path, requests, optimized=optimized, broadcast_rows=True)
    assert (len(calls) < len(requests)) == is_merged


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ([{"name": "OTHER", "value": "1"}, {"name": "INPUT_TILE", "value": "2"}], True),
        ({"INPUT_TILE": 3}, True),
        ([{"name": "INPUT_TILE", "value": "0"}], False),
        ([{"name": "OTHER", "value": "2"}, "text"], False),
    ],
)
def test_input_tile_in_a_service_json_turns_it_on(tmp_path, variables, expected):
    path = tmp_path / "service.json"
    path.write_text(json.dumps({"name": "m", "model_path": "oss://bucket/m/", "processor_envs": variables}))
    (service,) = eas_json.read_services(path, lambda _: None)
    assert service.policy.broadcast_rows == expected
