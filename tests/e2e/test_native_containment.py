"""Faults on NVIDIA's native ONNX backend, which runs inside Triton's own process and ignores the stamp.

It runs under the same variable as test_native_backend.py.
"""

import contextlib
import json
import os

import numpy as np
import pytest

from tests.support import commands, eas, models, traffic

VARIABLE = "TRITONGATE_NATIVE_BACKENDS"
DIVIDE = "(int64[n] a, int64[n] b) => (int64[n] y) { y = Div(a, b) }"
FILL = "(int64[1] size) => (float[m] y) { y = ConstantOfShape<value = float[1] {7}>(size) }"

pytestmark = pytest.mark.skipif(
    not os.environ.get(VARIABLE), reason=f"{VARIABLE} names no folder that holds onnxruntime/libtriton_onnxruntime.so"
)


def build(folder):
    services = [{"source": "divide.onnx"}, {"source": "fill.onnx"}, {"source": "scale.onnx", "max_batch_size": 2}]
    (folder / "fleet.yaml").write_text(json.dumps({"services": services}))
    commands.run("build", folder / "fleet.yaml", "--triton-release", "25.07", "-o", folder / "repository")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("native_containment")
    models.write_onnx(root / "divide.onnx", DIVIDE)
    models.write_onnx(root / "fill.onnx", FILL)
    models.times(root / "scale.onnx", 2)
    build(root)
    return root


@pytest.fixture(scope="module")
def tritons(folder):
    with contextlib.ExitStack() as stack:
        started = []
        for port in (commands.free_port() for _ in range(3)):
            arguments = ("triton", folder / "repository", "--grpc-port", port)
            env = {VARIABLE: os.environ[VARIABLE]}
            started.append(stack.enter_context(commands.start(*arguments, port=port, env=env)))
            started[-1].wait_for_output("Triton serves")
        yield started


@pytest.fixture(scope="module")
def gateway(tritons):
    addresses = [word for triton in tritons for word in ("--triton", f"127.0.0.1:{triton.port}")]
    with commands.serve(*addresses, "--workers", 2) as running:
        yield running


def test_running_out_of_memory_is_a_server_error_and_a_bad_value_is_not(gateway):
    huge, negative = (gateway.client().post("fill", eas.encode({"size": np.array([size])})) for size in (1 << 50, -1))
    assert (huge.status, negative.status) == (500, 400), (huge, negative)


def test_a_division_by_zero_ends_two_replicas_at_most_and_no_other_call_is_lost(gateway, tritons):
    before = [triton.processes("--model-repository")[0] for triton in tritons]
    with traffic.steady(gateway.port, "scale") as load:
        for _ in range(10):
            refusal = gateway.client().post("divide", eas.encode({"a": np.array([1]), "b": np.array([0])}))
            assert (refusal.status, "crashed service 'divide' twice" in refusal.text) == (400, True), refusal
        load.wait_for_factor(2)
    assert sum(process.is_running() and process.status() != "zombie" for process in before) == 1
    assert (set(load.factors), load.failures) == ({2}, [])
    assert gateway.client().predict("divide", {"a": np.array([6]), "b": np.array([3])})["y"].tolist() == [2]


def test_a_split_request_gets_one_set_of_weights_while_replicas_take_a_new_file(gateway, folder):
    def factors():
        return np.unique(gateway.client().predict("scale", {"x": np.ones((400, 2), np.float32)})["y"]).tolist()

    seen = [factors()]
    models.times(folder / "scale.onnx", 3)
    build(folder)
    commands.wait_for(lambda: seen.append(factors()) or seen[-10:] == [[3]] * 10)
    assert {tuple(one) for one in seen} == {(2,), (3,)}
