"""Declared models that are not ONNX."""

import importlib.util
import shutil

import numpy as np
import pytest

from tests.support import commands, corpus
from tests.support.servables import SAMPLES, call_triton, row, write_servable


def test_a_saved_model_runs_in_place_of_the_declared_file(tmp_path):
    case = corpus.cases("tf2_fixed_batch4")[0]
    source = """
        model = register.declare_model("net.mindir", "MindIR")
        @register.register_method("y")
        def m(x):
            return register.add_stage(model, x, outputs_count=1)
    """
    shutil.copytree(corpus.export("tf2_fixed_batch4"), write_servable(tmp_path / "s", source) / "1/net")
    commands.run("build", tmp_path / "s", "-o", tmp_path / "repository")
    with commands.triton(tmp_path / "repository") as triton:
        answers = call_triton(triton.port, "s.1.servable", [row("m", one) for one in case.inputs["x"][:3]])
    np.testing.assert_allclose([one for (one,) in answers], case.outputs["y"][:3], rtol=1e-4, atol=1e-5)


@pytest.mark.skipif(not importlib.util.find_spec("mindspore"), reason="it needs the [mindir] extra, which is large")
def test_a_mindir_file_itself_runs(tmp_path):
    folder = shutil.copytree(SAMPLES / "scale", tmp_path / "scale", ignore=shutil.ignore_patterns("*.onnx"))
    commands.run("build", folder, "-o", tmp_path / "repository")
    with commands.triton(tmp_path / "repository") as triton:
        rows = [row("run", np.float32(a), np.float32([2, 3])) for a in ([1, 2], [10, 20])]
        answers = call_triton(triton.port, "scale.1.servable", rows)
    assert np.array(answers).tolist() == [[[2, 6], [13, 26]], [[20, 60], [13, 26]]]
