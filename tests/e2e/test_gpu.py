"""The tier for a GPU. It needs the frameworks' GPU packages too; docs/guides/gpu.md says how to install them."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import commands, corpus
from tritongate.doctor import machine
from tritongate_core.errors import UserError

try:
    machine.check_driver()
except UserError as error:
    pytestmark = pytest.mark.skip(reason=f"this machine has no usable GPU: {str(error).partition(';')[0]}")

_DEVICE = "--device=gpu"
# Matrix products, convolutions, tables, and string ops that must stay on the CPU, in both frameworks.
_SAMPLES = (
    "keras3_mlp",
    "keras2_text_lookup",
    "tf1_jpeg_batch",
    "onnx_mlp_dynamic",
    "onnx_sequence_ids",
    "onnx_yolo_like",
)
_SOURCES = tuple(map(corpus.source, _SAMPLES))


def test_doctor_finds_the_gpu_in_order():
    output = commands.run("doctor", _DEVICE)
    assert output.count("on the GPU, with our backend: the answer is the CPU's") == 2


@pytest.mark.parametrize("target", ["tritongate", "portable"])
def test_the_samples_give_their_stored_answers_alone_and_merged(target):
    """TF32 would fail this, because the answers were stored from a CPU."""
    with commands.serve(*_SOURCES, _DEVICE, f"--target={target}") as server, ThreadPoolExecutor(16) as pool:

        def check(name, case):
            corpus.assert_same(server.client().predict(name, case.inputs, case.signature), case.outputs)

        for name in _SAMPLES:
            for case in corpus.cases(name):
                check(name, case)
            for future in [pool.submit(check, name, case) for case in corpus.cases(name) * 20]:
                future.result()


def test_what_is_batched_on_the_cpu_is_batched_on_the_gpu(tmp_path):
    def batched(device, repository):
        commands.run("build", *_SOURCES, device, "-o", repository)
        records = (json.loads(path.read_text()) for path in repository.glob("*/tritongate.json"))
        return {record["model"] for record in records if record["batching"]["enabled"]}

    assert batched(_DEVICE, tmp_path / "gpu") == batched("--device=cpu", tmp_path / "cpu") != set()
