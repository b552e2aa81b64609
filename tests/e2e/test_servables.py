"""Servables inside the real Triton, called through its own gRPC."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

from tests.support import commands
from tests.support.models import write_onnx
from tests.support.servables import SAMPLES, Failed, call_triton, row, write_servable

UNRULY = """
    import multiprocessing, os, sys, time
    from model import shout

    def act(how):
        if how == "sleep":
            time.sleep(3600)
        if how == "read":
            print("标签")
            how = open(os.path.join(os.path.dirname(__file__), "标签.txt")).read()
        if how == "pool":
            with multiprocessing.get_context("fork").Pool(1) as pool:
                how = pool.apply(os.path.basename, ["a/b"])
        if how == "exit":
            sys.exit(3)
        return None if how == "none" else (shout(how), os.getpid())

    @register.register_method(output_names=["text", "process"])
    def run(how):
        return register.add_stage(act, how, outputs_count=2)
"""
LOOKUP = """
    table = register.declare_model("table.onnx", "ONNX")
    total = register.declare_model("total.onnx", "ONNX", with_batch_dim=False)

    @register.register_method(output_names=["value"])
    def find(index):
        return register.add_stage(table, index, outputs_count=1)
"""
SPLIT = """
    from mindspore_serving.server import distributed
    model = distributed.declare_servable(rank_size=8, stage_size=1)

    @register.register_method(output_names=["y"])
    def predict(x):
        y = register.call_servable(x)
        return y
"""
IN_A_PROJECT = """
    import sys
    from pathlib import Path
    from mindspore_serving.worker import register

    ROOT = Path(__file__).absolute().parents[2]
    sys.path.append(str(ROOT))
    import project

    def shift(x):
        return x * project.FACTOR + float((ROOT / "offset.txt").read_text())

    @register.register_method(output_names=["y"])
    def run(x):
        return register.add_stage(shift, x, outputs_count=1)
"""
FLEET = """
services:
  - {source: unruly, deadline_ms: 3000}
  - {source: lookup, instances: 2}
  - source: shop/deploy/shifted
  - source: split
    distributed: {model: mlp.1.model0_mlp, inputs: [inputs0], outputs: ["3"], batch_size: 32}
"""


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    folder = tmp_path_factory.mktemp("servables") / "模型"
    write_servable(folder / "unruly", UNRULY, {"../model.py": "shout = str.upper", "标签.txt": "é猫"})
    project = {"../../project.py": "FACTOR = 2", "../../offset.txt": "100"}
    write_servable(folder / "shop/deploy/shifted", IN_A_PROJECT, project)
    write_servable(folder / "split", SPLIT)
    write_servable(folder / "lookup", LOOKUP)
    write_onnx(
        folder / "lookup/1/table.onnx",
        "(int64[N] i) => (float[N] v) <float[3] t = {10, 20, 30}> { v = Gather(t, i) }",
    )
    write_onnx(
        folder / "lookup/1/total.onnx",
        "(float[N] x, float k, string[1] s) => (float y, string[1] t)"
        "{ sum = ReduceSum<keepdims = 0>(x) y = Mul(sum, k) t = Identity(s) }",
    )
    (folder / "fleet.yaml").write_text(FLEET)
    samples = [SAMPLES / name for name in ("add", "mlp", "scale")]
    commands.run("build", folder / "fleet.yaml", *samples, "-o", folder / "repository")
    (folder / "model.py").unlink()  # The repository must hold all that it needs.
    shutil.rmtree(folder / "shop")
    with commands.triton(folder / "repository") as running:
        yield running.port


def mlp_scores(x):
    session = onnxruntime.InferenceSession(SAMPLES / "mlp/1/mlp.onnx")
    return np.array([session.run(None, {"inputs0": np.tile(one, (32, 1))})[0][0] for one in x])


def test_instances_of_several_methods_share_a_call_and_fill_the_model_s_batches(port):
    images = np.random.default_rng(0).integers(0, 256, (40, 784), np.uint8)
    x = images.astype(np.float32) / np.float32(255)
    before = commands.statistics(port, "mlp.1.model0_mlp").execution_count
    rows = [*(row("classify", image) for image in images), row("predict", x[0]), row("predict", x[0, :3])]
    *labels, (scores,), short = call_triton(port, "mlp.1.servable", rows)
    assert [int(label) for (label,) in labels] == mlp_scores(x).argmax(axis=1).tolist()
    np.testing.assert_allclose(scores, mlp_scores(x[:1])[0], rtol=1e-4, atol=1e-5)
    assert short == Failed(2, "Given model input 0 size 12 not match the size 3136 defined in model")
    assert commands.statistics(port, "mlp.1.model0_mlp").execution_count - before == 3


def test_the_newest_version_answers_by_every_kind_of_call(port):
    a, b = np.full((2, 2), 5, np.float32), np.eye(2, dtype=np.float32)
    rows = [
        row("add_common", a, b),
        row("legacy", a.astype(np.int32), b),
        row("@call_tensor_add.mindir_0", a.ravel(), b),
        row("called", a, b),
    ]
    (plain,), (legacy,), (direct,), (called,) = call_triton(port, "add.2.servable", rows)
    assert plain.tolist() == direct.tolist() == (-legacy).tolist() == (a - b).tolist()
    assert called == "ndarray (2, 2) | tuple 2 tuple 1"


def test_requests_share_no_fixed_batch_whose_rows_affect_each_other(port):
    def column_sums(number):
        ((_, sums),) = call_triton(port, "scale.1.servable", [row("run", *np.float32([[number, 1], [2, 2]]))])
        return sums.tolist()

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(column_sums, range(64))) == [[4 * number, 4] for number in range(64)]


def test_instances_that_differ_in_an_input_without_batch_axis_are_not_mixed(port):
    pairs = [([1, 2], [2, 2]), ([10, 20], [3, 3]), ([100, 200], [2, 2])]
    results = call_triton(port, "scale.1.servable", [row("run", *np.float32(pair)) for pair in pairs])
    assert [y.tolist() for y, _ in results] == [[2, 4], [30, 60], [200, 400]]
    assert [total.tolist() for _, total in results] == [[103, 206], [40, 80], [103, 206]]  # The padding shows here.


def test_an_instance_that_the_model_rejects_fails_alone(port):
    first, rejected, last = call_triton(port, "lookup.1.servable", [row("find", index) for index in (2, 7, 0)])
    assert (first, last) == ([30], [10])
    assert rejected.code == 1 and "out of data bounds" in rejected.text


def test_scalars_and_strings_pass_through_a_model(port):
    asked = row("@call_total.onnx_0", np.float32([1, 2, 3]), np.float32([2]), "naïve")
    ((y, text),) = call_triton(port, "lookup.1.servable", [asked])
    assert (y.shape, y, text) == ((), 12, "naïve")


def test_a_distributed_model_is_the_triton_model_that_the_settings_name(port):
    x = np.random.default_rng(1).random((2, 784), np.float32)
    *good, wrong = call_triton(port, "split.1.servable", [row("predict", one) for one in (*x, x[0, :5])])
    np.testing.assert_allclose([y for (y,) in good], mlp_scores(x), rtol=1e-4, atol=1e-5)
    assert isinstance(wrong, Failed) and "unexpected shape" in wrong.text


def test_a_stage_reads_and_prints_utf_8(port):
    assert call_triton(port, "unruly.1.servable", [row("run", "read")])[0][0] == "É猫"


def test_a_stage_can_start_and_end_processes(port):
    assert call_triton(port, "unruly.1.servable", [row("run", "pool")])[0][0] == "B"


@pytest.mark.parametrize("how", ["exit", "none", "sleep"])
def test_the_worker_outlives_an_unruly_stage(port, how):
    ((_, process),) = call_triton(port, "unruly.1.servable", [row("run", "before")])
    (failed,) = call_triton(port, "unruly.1.servable", [row("run", how)])
    assert failed.code == 3 and failed.text.startswith("Call Function 'unruly.act' Failed, method: 'run'")
    assert call_triton(port, "unruly.1.servable", [row("run", "after")]) == [["AFTER", process]]


def test_a_servable_imports_and_reads_from_its_project(port):
    ((y,),) = call_triton(port, "shifted.1.servable", [row("run", [1.0, 2.0])])
    assert y.tolist() == [102, 104]
