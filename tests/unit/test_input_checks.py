"""What the gateway says about a wide model's names, and what it keeps from a native backend."""

import numpy as np
import pytest
from tritonclient.grpc import model_config_pb2

from gateway.dispatch.checks import InputTolerance, check_inputs, check_outputs, refuse_nul
from gateway.dispatch.services import read_model, signatures_of
from tests.support import eas
from tests.support.models import served, spec
from tritongate_core.contract import parameters
from tritongate_core.errors import InvalidArgumentError
from tritongate_core.manifest import ManifestError
from tritongate_core.tensor import DTYPES, STRING, from_array
from tritongate_core.wire.eas import tf_body

NAMES = [*(f"feature_{number}" for number in range(148)), "user_id", "item_price"]
WIDE = served([spec(name, "float32", [-1]) for name in NAMES], [spec(name, "float32", [-1]) for name in NAMES])
FIRST = ", ".join(map(repr, NAMES[:8]))


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([*NAMES[:-1], "itemprice"], "unknown input 'itemprice' (did you mean 'item_price'?)"),
        ([*NAMES[:-2], "USER_ID"], "input 'item_price' is missing; unknown input 'USER_ID' (did you mean 'user_id'?)"),
        (NAMES[:-2], "inputs 'user_id', 'item_price' are missing"),
        (NAMES[-1:], f"inputs {FIRST} and 141 more are missing"),
        ([*NAMES, "clicked"], f"unknown input 'clicked': expected {FIRST} and 142 more"),
    ],
)
def test_an_error_about_a_wide_model_names_only_the_inputs_that_matter(names, message):
    with pytest.raises(InvalidArgumentError) as caught:
        check_inputs(WIDE, dict.fromkeys(names, from_array(np.ones(1), DTYPES["float32"])), InputTolerance())
    assert str(caught.value) == message


def test_a_misspelt_output_gets_its_nearest_match():
    with pytest.raises(InvalidArgumentError, match=r"^unknown output 'userid' \(did you mean 'user_id'\?\)$"):
        check_outputs(WIDE, ["feature_1", "userid"])


def onnx_signature(data_type, runtime="", never_empty=None):
    tensor = {"name": "x", "data_type": data_type, "dims": [-1, -1]}
    config = model_config_pb2.ModelConfig(name="m", backend="onnxruntime", runtime=runtime, input=[tensor])
    if never_empty:
        config.parameters[parameters.NEVER_EMPTY].string_value = never_empty
    return signatures_of(read_model(config, 1))[0]


@pytest.mark.parametrize("shape", [(0, 3), (2, 0)])
def test_an_empty_tensor_is_refused_only_for_an_input_that_the_config_lists(shape):
    empty, full = ({"x": from_array(np.ones(size), DTYPES["float32"])} for size in (shape, (2, 3)))
    listed = onnx_signature("TYPE_FP32", never_empty='["x"]')
    assert check_inputs(onnx_signature("TYPE_FP32"), empty, InputTolerance())[0] == empty
    assert check_inputs(listed, full, InputTolerance())[0] == full
    with pytest.raises(InvalidArgumentError, match="input 'x': expected at least one value"):
        check_inputs(listed, empty, InputTolerance())


@pytest.mark.parametrize("text", ["x", '"x"'])
def test_a_model_with_a_damaged_list_of_such_inputs_is_not_served(text):
    with pytest.raises(ManifestError, match="not a JSON list"):
        onnx_signature("TYPE_FP32", never_empty=text)


@pytest.mark.parametrize(
    "layout",
    [lambda x: {"x": from_array(x, STRING)}, lambda x: tf_body.decode_request(eas.encode({"x": x})).inputs],
    ids=["triton", "protobuf"],
)
def test_a_nul_is_refused_only_inside_a_string_and_only_for_the_native_onnx_backend(layout):
    clean, cut = (layout(np.array([[b"", b"a" * 256, last]], object)) for last in (b"b", b"b\0c"))
    native, ours = onnx_signature("TYPE_STRING"), onnx_signature("TYPE_STRING", parameters.OUR_RUNTIME)
    assert (native.model.cuts_strings_at_nul, ours.model.cuts_strings_at_nul) == (True, False)
    refuse_nul(clean)
    with pytest.raises(InvalidArgumentError, match="input 'x': a string holds a NUL"):
        refuse_nul(cut)
