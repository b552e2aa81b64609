"""The tier for a GPU. It needs the frameworks' GPU packages too; docs/guides/gpu.md says how to install them."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support import commands, corpus, eas, gpu_models, models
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


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """A server with a model for each of the defaults that tests/unit/test_gpu_defaults.py checks with stand-ins."""
    import tensorflow as tf

    tf.config.set_visible_devices([], "GPU")  # This process would take the GPU's memory.
    folder, table = tmp_path_factory.mktemp("gpu"), tf.Variable([1.0, 2.0, 3.0])

    def pinned(ids):
        with tf.device("/cpu:0"):
            return tf.gather(table, ids)

    def convolve(x):
        return tf.nn.conv2d(x[..., None, None], tf.ones((1, 1, 1, 1)), 1, "SAME")[..., 0, 0]

    ids, rows = tf.TensorSpec([None], tf.int32), tf.TensorSpec([None, 2])
    gpu_models.save_tensorflow(folder / "table", lambda x: tf.gather(table, x), ids, table)
    gpu_models.save_tensorflow(folder / "pinned", pinned, ids, table)
    gpu_models.save_tensorflow(folder / "compiled", tf.function(tf.abs, jit_compile=True), rows)
    gpu_models.save_tensorflow(folder / "convolution", convolve, rows)
    gpu_models.save_tensorflow(folder / "greedy", lambda x: tf.reduce_sum(tf.tile(x, [1, 1 << 16]) * 2, 1), rows)
    gpu_models.half_precision(folder / "half.onnx", 0)
    models.write_onnx(folder / "lookup.onnx", gpu_models.LOOKUP)
    services = [{"source": path.name, "gpus": [0]} for path in sorted(folder.iterdir()) if path.name != "greedy"]
    services.append({"source": "greedy", "gpu_memory_mb": 256, "batching": "off", "optimize": "off"})
    (folder / "fleet.yaml").write_text(json.dumps({"services": services}))
    with commands.serve(folder / "fleet.yaml", _DEVICE, "--repository", folder / "repository") as server:
        yield server, lambda name: json.loads((folder / f"repository/{name}.1/tritongate.json").read_text())


@pytest.mark.parametrize("name", ["table", "pinned", "lookup"])
def test_a_bad_id_is_refused_as_on_a_cpu(fleet, name):
    client = fleet[0].client()
    assert client.predict(name, {"x": np.int32([2, 0])})["y"].tolist() == [3, 1]
    assert client.post(name, eas.encode({"x": np.int32([0, 3])})).status == 400


@pytest.mark.parametrize("name", ["compiled", "convolution"])
def test_padded_rows_do_not_show_in_the_answers(fleet, name):
    server, record = fleet
    assert "rows are padded to 1, 2, 4" in record(name)["batching"]["reason"]
    for count in (1, 3, 100, 300):
        rows = np.arange(count * 2, dtype=np.float32).reshape(count, 2)
        np.testing.assert_allclose(server.client().predict(name, {"x": rows})["y"], rows, rtol=1e-5)


def test_a_float16_model_is_batched_and_runs_one_call_at_a_time(fleet):
    record = fleet[1]("half")
    assert (record["batching"]["enabled"], record["manifest"]["concurrency"]) == (True, 1)


def test_a_call_that_passes_gpu_memory_mb_fails_alone_and_says_so(fleet):
    client = fleet[0].client()
    refused = client.post("greedy", eas.encode({"x": np.ones((2048, 2), np.float32)}))  # It needs 1 GB.
    assert refused.status == 500 and b"ran out of GPU memory" in refused.body
    assert client.predict("greedy", {"x": np.ones((1, 2), np.float32)})["y"].tolist() == [1 << 18]
    assert client.predict("table", {"x": np.int32([0])})["y"].tolist() == [1]


def test_an_op_that_only_a_gpu_has_is_built(tmp_path):
    """It needs compute capability 8, as on an A100."""
    commands.run("build", models.write_onnx(tmp_path / "m.onnx", gpu_models.BFLOAT16), _DEVICE, "-o", tmp_path / "out")
