"""EAS's TorchRequest: the codec, files that hold one, and the table of body formats."""

import base64

import numpy as np
import pytest

from tests.support import corpus, eas
from tests.support.models import spec
from tests.support.packing import PACKERS
from tritongate.client import Client
from tritongate.compare.side import Side, TensorOrder
from tritongate_core.compare.answers import Answer
from tritongate_core.compare.differences import Tolerance
from tritongate_core.compare.verdict import judge_parts
from tritongate_core.errors import InvalidArgumentError, UserError
from tritongate_core.manifest import EAS_BODIES, Policy
from tritongate_core.request_files import Sample, read_samples, read_warmup
from tritongate_core.tensor import DTYPES, from_array, to_array
from tritongate_core.wire import compression
from tritongate_core.wire.eas import EasRequest, torch_body
from tritongate_core.wire.eas.bodies import BODIES
from tritongate_core.wire.generated import eas_pb2

RECORDED = {one["id"]: base64.b64decode(one["body_base64"]) for one in corpus.recorded_requests()}
ONE = {"dtype": 1, "array_shape": {"dim": [1]}, "float_val": [1]}
OUTPUTS = {
    "z": from_array(np.array([[1.5, 2]]), DTYPES["float32"]),
    "a": from_array(np.array(-7), DTYPES["int64"]),
    "m": from_array(np.zeros((0, 3)), DTYPES["uint8"]),
}


def body(**fields):
    return eas_pb2.TorchRequest(**fields).SerializeToString()


def lists(tensors):
    return {name: to_array(tensor).tolist() for name, tensor in tensors.items()}


def test_the_table_has_a_row_for_each_value_of_the_setting():
    assert tuple(BODIES) == EAS_BODIES


def test_the_sdk_s_positions_become_the_signature_s_names():
    request = torch_body.decode_request(RECORDED["torch_positional"], ["x", "n"], list(OUTPUTS))
    assert (lists(request.inputs), request.output_filter) == ({"x": [[1, 2]], "n": [7]}, ("z", "m"))


def test_the_sdk_s_named_inputs_keep_their_names():
    assert lists(torch_body.decode_request(RECORDED["torch_named"]).inputs) == {"x": [[1, 2]], "n": [-3]}


def test_a_skipped_position_may_be_given_by_name():
    request = torch_body.decode_request(body(inputs=[{}, ONE], map_inputs={"a": ONE}), ["a", "b"])
    assert lists(request.inputs) == {"a": [1], "b": [1]}


def test_values_that_are_not_packed_are_read():
    array = b"\x08\x09\x12\x02\x08\x02\x38\x05\x38\x06"
    assert lists(torch_body.decode_request(b"\x0a\x0a" + array + b"\x10\x00", ["n"], ["y"]).inputs) == {"n": [5, 6]}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"inputs": [ONE], "map_inputs": {"a": ONE}}, "both by position and by name"),
        ({"inputs": [ONE], "output_filter": [2]}, "from 0 to 1, got 2"),
        ({"inputs": [ONE], "output_filter": [-1]}, "from 0 to 1, got -1"),
        ({"inputs": [ONE], "output_filter": [1, 1]}, "twice"),
        ({"inputs": [ONE | {"float_val": [1, 2]}]}, "input 'a': expected 1 values"),
        ({"inputs": [{}] * 10_001}, "at most 10000"),
    ],
)
def test_a_malformed_request_is_told_its_cause(fields, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        torch_body.decode_request(body(**fields), ["a"], ["y", "z"])


@pytest.mark.parametrize(("wanted", "named"), [((), False), (("m", "z"), False), (("a",), True), ((), True)])
def test_a_reply_follows_the_filter_s_order_and_has_names_if_the_request_had(wanted, named):
    reply = eas_pb2.TorchResponse.FromString(torch_body.encode_response(OUTPUTS, EasRequest("", {}, wanted, named)))
    expected = lists({name: OUTPUTS[name] for name in wanted or OUTPUTS})
    assert [eas.read_array(array).tolist() for array in reply.outputs] == list(expected.values())
    by_name = {name: eas.read_array(array).tolist() for name, array in reply.map_outputs.items()}
    assert by_name == (expected if named else {})


def test_our_client_writes_what_the_sdk_writes():
    inputs = {"#1": np.array([7]), "#0": np.array([[1, 2]], np.float32)}
    with Client("http://127.0.0.1:1/api/predict/s", eas_body="torch", convert=False) as client:
        assert client.encode(inputs, outputs=["#0", "#2"]) == RECORDED["torch_positional"]


def test_a_filtered_reply_s_outputs_are_called_by_their_places_in_the_graph():
    reply = torch_body.encode_response(OUTPUTS, EasRequest("", {}, ("m", "a")))
    assert lists(torch_body.decode_response(reply, ["#2", "#1"])) == {"#2": [], "#1": -7}
    with pytest.raises(InvalidArgumentError, match="the filter's 1 outputs, got 2"):
        torch_body.decode_response(reply, ["#2"])


@pytest.mark.parametrize(("name", "dtype"), [("torch", "bool"), ("onnx", "bool"), ("onnx", "string")])
def test_a_build_learns_which_tensor_a_body_cannot_carry(name, dtype):
    specs = [spec("x", "float32", [1]), spec("mask", dtype, [1])]
    BODIES["tensorflow"].check_carries(specs)
    with pytest.raises(UserError, match=f"'mask' is {dtype}.*eas_body: tensorflow"):
        BODIES[name].check_carries(specs)


def test_a_file_s_positions_are_matched_with_the_signature(tmp_path):
    (path := tmp_path / "warm.bin").write_bytes(RECORDED["torch_positional"])
    (sample,) = read_samples(path, Policy(eas_body="torch"))
    arrays = sample.arrays([spec("x", "float32", [-1, 2]), spec("n", "int64", [-1])])
    assert {name: array.tolist() for name, array in arrays.items()} == {"x": [[1, 2]], "n": [7]}


def test_a_file_that_the_sdk_compressed_needs_no_setting(tmp_path):
    (path := tmp_path / "warm.bin").write_bytes(RECORDED["torch_snappy"])
    assert read_warmup(path, Policy(eas_body="torch"), ["x"], "")[0].values["x"].tolist() == [[1] * 16]


def test_a_plain_request_that_is_a_snappy_block_by_chance_stays_as_it_is():
    plain = b"\x0a\x24" + b"\x08" * 10
    assert compression.decompress("snappy", plain, 100) == plain
    assert compression.decompress("snappy", PACKERS["snappy"][1](plain[:10]), 100) == plain[:10]


WELL_FORMED = [
    (one["id"], one["expect"]["format"])
    for one in corpus.recorded_requests()
    if one["expect"]["format"] in BODIES and one["expect"]["well_formed"]
    if one["expect"]["format"] == "torch" or (one["expect"].get("inputs") and not one["expect"].get("compression"))
]


@pytest.mark.parametrize(("name", "actual"), WELL_FORMED)
def test_a_file_of_another_body_names_the_flag(tmp_path, name, actual):
    (path := tmp_path / "request.bin").write_bytes(RECORDED[name])
    for assumed in BODIES.keys() - {actual}:
        with pytest.raises(UserError, match=f"--eas-body {actual}"):
            read_samples(path, Policy(eas_body=assumed))


class EchoSide(Side):
    order = TensorOrder(["x", "n"], ["y", "z"])

    def __init__(self, takes_positions):
        self.takes_positions = takes_positions

    def tensor_order(self):
        return None

    def call(self, sample):
        self.sent = sample
        return Answer([dict.fromkeys(sample.outputs, np.ones(1))])


def test_a_service_that_cannot_describe_itself_is_compared_by_the_other_side_s_names():
    old, new = EchoSide(True), EchoSide(False)
    answers = [one.answer(Sample("", {"#0": 1, "#1": 2}, ("#1",))) for one in (old, new)]
    assert (old.sent.values, new.sent.values) == ({"#0": 1, "#1": 2}, {"x": 1, "n": 2})
    (part,) = judge_parts(*answers, Tolerance(), {})
    assert {name: one.problem for name, one in part.differences.items()} == {"z": None}
