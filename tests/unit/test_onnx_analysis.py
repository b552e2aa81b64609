"""What the build reads from an ONNX graph, and how our runner sorts its errors."""

import numpy as np
import onnx
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as state

from model_repository_tools.backends import onnxruntime_runner
from model_repository_tools.backends.runner import InputRejectedError, Runtime
from model_repository_tools.formats.onnx import stamps
from model_repository_tools.formats.onnx.hazards import Hazards
from model_repository_tools.formats.releases import find_release
from tests.support import awkward_onnx
from tests.support.awkward_onnx import parse
from tritongate_core.errors import UserError

RELU = "(float[n] x) => (float[n] y) { y = Relu(x) }"
EINSUM = 'Einsum<equation = "ij,ij->i">'


def hazards(graph):
    model = parse(graph)
    return model, Hazards(model, list(model.graph.input))


def in_branch(statement, kind):
    branch = f"b () => ({kind}[n] r) {{ r = {statement} }}"
    return f"y = If(c) <then_branch = {branch}, else_branch = {branch}>"


@pytest.mark.parametrize(
    ("graph", "names"),
    [
        *(
            (
                f"(float[t, n, 1] x, float[1, k, 1] w) => (float[1, n, 1] y) {{ s, y = {op}(x, w, w) }}",
                "x",
            )
            for op in ("LSTM", "GRU", "RNN")
        ),
        (f"(float[n, 2] a, float[n, 2] b, float[n] c) => (float[n] y) {{ e = {EINSUM}(a, b) y = Add(e, c) }}", "ab"),
        (f"(float[1, 2] a, float[n, 2] b) => (float[n] y) {{ y = {EINSUM}(a, b) }}", "b"),
        (f"(float[?, 2] a) => (float[?] y) {{ r = Relu(a) y = {EINSUM}(r, r) }}", "a"),
        (f"(float[n, 2] a) => (float[n] y) {{ s = Shape(a) z = ConstantOfShape(s) y = {EINSUM}(z, z) }}", "a"),
        (
            f"""(float[n, 2] a, float[m] h) => (float[n] y) {{
                pooled = ReduceSum<keepdims = 0>(h) s = Add(a, pooled) y = {EINSUM}(s, s)
            }}""",
            "a",
        ),
        (f"(bool c, float[n, 2] a) => (float[n] y) {{ {in_branch(f'{EINSUM}(a, a)', 'float')} }}", "a"),
        ("(int64[n] a, int64[m] b) => (int64[n] y) { s = Size(b) y = Div(a, s) }", "b"),
        ("(int64[n] a, int32[n] b) => (int64[n] y) { w = Cast<to = 7>(b) y = Div(a, w) }", ""),
        (RELU, ""),
    ],
)
def test_only_inputs_that_can_empty_a_dangerous_operand_must_not_be_empty(graph, names):
    assert hazards(graph)[1].never_empty() == tuple(names)


@pytest.mark.parametrize(
    ("graph", "names"),
    [
        ("(int64[n] a, int64[n] b) => (int64[n] y) { y = Div(a, b) }", "b"),
        ("(int32[n] a, float[n] b) => (int32[n] y) { d = Cast<to = 6>(b) y = Mod(a, d) }", "b"),
        (f"(bool c, int64[n] a, int64[n] b) => (int64[n] y) {{ {in_branch('Div(a, b)', 'int64')} }}", "b"),
        ("(float[n] a, float[n] b) => (float[n] y) { y = Div(a, b) }", ""),
        ("(int64[n] a) => (int64[n] y) <int64 k = {7}> { y = Mod(a, k) }", ""),
        ("(int64[n] a) => (int64[n] y) { s = Size(a) y = Div(a, s) }", ""),
    ],
)
def test_an_input_is_a_divisor_if_its_values_reach_an_integer_division(graph, names):
    assert hazards(graph)[1].divisors() == tuple(names)


def runner_of(model, folder):
    onnx.save(model, folder / "model.onnx")
    return onnxruntime_runner.OnnxRunner(folder / "model.onnx", Runtime())


def test_a_guarded_division_gives_the_same_answers_and_refuses_zero(tmp_path):
    model, found = hazards(f"(bool c, int32[n] a, int32[n] b) => (int32[n] y) {{ {in_branch('Div(a, b)', 'int32')} }}")
    found.guard_divisions()
    runner, inputs = runner_of(model, tmp_path), {"c": np.array(True), "a": np.int32([9, 8])}
    assert runner.run({**inputs, "b": np.int32([-3, 2])}, ["y"])["y"].tolist() == [-3, 4]
    with pytest.raises(InputRejectedError, match="integer division by zero"):
        runner.run({**inputs, "b": np.int32([3, 0])}, ["y"])


@pytest.mark.parametrize(
    ("graph", "given", "release", "expected", "refusals"),
    [
        (RELU, (14, 18), "25.07", (10, 18), 0),
        (RELU, (10, 23), "25.07", (10, 22), 0),
        (RELU, (10, 23), "25.02", (10, 21), 0),
        (RELU, (10, 23), "25.08", (10, 23), 0),
        (RELU, (8, 17), "25.07", (8, 17), 0),
        (RELU, (99, 99), "25.07", (99, 99), 2),
        (awkward_onnx.GRAPHS["new_op"][2], (11, 23), "25.07", (10, 23), 1),
        (awkward_onnx.GRAPHS["new_op"][2], (11, 23), "27.01", (10, 23), 0),
        ("(float[n] x) => (float[n] y) { q = Cast<to = 23>(x) y = Cast<to = 1>(q) }", (14, 23), "25.07", (11, 23), 2),
    ],
)
def test_a_stamp_is_lowered_only_where_that_changes_nothing(graph, given, release, expected, refusals):
    model, runtime = parse(graph, *given), find_release(release).onnxruntime
    assert bool(stamps.lower(model, runtime)) == (given != expected)
    assert (model.ir_version, model.opset_import[0].version) == expected
    assert len(list(stamps.too_new(model, runtime))) == refusals


def test_a_release_older_than_the_table_is_refused():
    with pytest.raises(UserError, match=r"use 24\.12 or newer"):
        find_release("23.04")


@pytest.mark.parametrize(
    ("error", "callers_fault"),
    [
        (state.Fail("Gather: indices element out of data bounds"), True),
        (state.Fail("CUDNN failure 2000: CUDNN_STATUS_BAD_PARAM"), True),
        (state.RuntimeException("cannot parse 'CUDA failure 700'"), True),
        (state.RuntimeException("Failed to allocate memory for requested buffer of size 8"), False),
        (state.Fail("Available memory of 0 is smaller than requested bytes of 256"), False),
        (state.Fail("CUBLAS failure 3: CUBLAS_STATUS_ALLOC_FAILED"), False),
        (state.Fail("CUDA error cudaErrorNoKernelImageForDevice"), False),
        (state.EPFail("TensorRT EP execution context enqueue failed."), False),
    ],
)
def test_faults_of_memory_and_cuda_are_not_the_callers(tmp_path, error, callers_fault):
    def fail(*_):
        raise error

    runner = runner_of(parse(awkward_onnx.GRAPHS["text"][2]), tmp_path)
    runner.session.run = fail  # A real fault of a GPU cannot be had on demand.
    with pytest.raises(InputRejectedError if callers_fault else type(error)):
        runner.run({"x": np.array([b"CUDA failure 700"], object)}, ["y"])


@pytest.mark.parametrize("tf32", [False, True])
def test_our_backend_gives_a_gpu_the_same_settings_as_the_native_one(monkeypatch, tf32):
    names = ["TensorrtExecutionProvider", "CUDAExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(onnxruntime_runner.ort, "get_available_providers", lambda: names)
    runtime = Runtime(gpu=1, tensorrt=True, tf32=tf32)
    tensorrt, cuda, _ = dict(onnxruntime_runner._providers(runtime, {"trt_profile_max_shapes": "x:8x2"})).values()
    assert cuda == {"device_id": 1, "use_tf32": int(tf32), "cudnn_conv_algo_search": "HEURISTIC"}
    assert tensorrt["trt_profile_max_shapes"] == "x:8x2"
