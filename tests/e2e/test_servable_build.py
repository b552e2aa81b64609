"""`build` and `inspect` on servables."""

import json
import os
import shutil

from tests.support import commands
from tests.support.models import write_onnx
from tests.support.servables import RECORDED, SAMPLES, write_servable

CALLS = """
    model = register.declare_model("a.mindir", "MindIR"{})
    @register.register_method("y")
    def m(x, s):
        return register.add_stage(model, {}, outputs_count=1)
"""


def test_only_what_changed_is_built_again(tmp_path):
    folder, repository = shutil.copytree(RECORDED / "twins", tmp_path / "twins"), tmp_path / "repository"
    build = ("build", f"other={folder}", "--all-versions", "-o", repository)
    (folder / "1").mkdir()
    commands.run(*build)
    first = (repository / "other.1.servable").stat().st_ino
    assert (repository / "other.1.servable/1/servables/twins/1").is_dir()
    assert "(unchanged)" in commands.run(*build)
    (folder / "3").mkdir()
    assert "other.3.servable" in commands.run(*build) and (repository / "other.1.servable").stat().st_ino == first
    (folder / "labels.txt").write_text("new")
    commands.run(*build)
    assert (repository / "other.1.servable/1/servables/twins/labels.txt").read_text() == "new"
    (folder / "labels.txt").chmod(0o500)
    (folder / "logs").mkdir()
    commands.run(*build)
    assert os.access(repository / "other.1.servable/1/servables/twins/labels.txt", os.X_OK)
    assert (repository / "other.1.servable/1/servables/twins/logs").is_dir()
    assert not list(folder.rglob("*.pyc"))


def test_a_dynamic_batch_axis_is_used_unless_rows_affect_each_other(tmp_path):
    rarely = "k = Constant<value_float = 777.0>() rare = Equal(x, k) top = ReduceMax(x) y = Where(rare, top, x)"
    bodies = {"apart": "y = Mul(x, s)", "coupled": "m = Softmax<axis = 0>(x) y = Sub(x, m)", "rarely": rarely}
    for name, body in bodies.items():
        write_servable(tmp_path / name, CALLS.format(", without_batch_dim_inputs=[0]", "s, x"))
        write_onnx(tmp_path / name / "1/a.onnx", f"(float[2] s, float[N, 2] x) => (float[N, 2] y) {{ {body} }}")
    (tmp_path / "fleet.yaml").write_text(
        "services: [{source: apart}, {source: coupled, instances: 4}, {source: rarely}]"
    )
    printed = commands.run("inspect", tmp_path / "fleet.yaml", SAMPLES / "mlp", "--json")
    apart, coupled, rare, (stages, model) = (service["models"] for service in json.loads(printed)["services"])
    assert apart[1]["batching"]["reason"].startswith("a run takes up to 256 instances: nothing in the graph")
    assert coupled[1]["batching"]["reason"].startswith("each instance is one run: the probe failed")
    assert rare[1]["batching"]["reason"].startswith("each instance is one run: in doubt: the graph's ReduceMax")
    assert [one["batching"]["max_batch_size"] for one in (apart[0], coupled[0], stages)] == [256, 1, 64]
    assert stages["manifest"]["methods"]["@call_mlp.mindir_0"] == {"inputs": ["x0"], "outputs": ["y0"]}
    assert stages["manifest"]["models"] == [stages["model"], model["model"]]
    assert model["manifest"]["internal"] and model["warmup"] == "synthesised"


def test_each_faulty_servable_gets_its_own_message_and_stops_no_other(tmp_path):
    sources = {
        "counts": (
            CALLS.format(", False", "x"),
            "line 6: this stage has 1 inputs and 1 outputs, but model a.mindir has 2",
        ),
        "axes": (CALLS.format("", "x, s"), "line 3: model a.mindir: its tensors share no batch axis"),
        "split": (
            "from mindspore_serving.server import distributed\ndistributed.declare_servable(8, 1)\n"
            "@register.register_method('x')\ndef m(x): return x",
            "line 4: a distributed model runs as a Triton model of yours",
        ),
        "asks": ("input()", "line 3: RuntimeError"),
        "crashes": ("import os; os.abort()", None),
    }
    for name, (source, _) in sources.items():
        write_servable(tmp_path / name, source)
        write_onnx(tmp_path / name / "1/a.onnx", "(float[4, 2] x, float[2] s) => (float[4, 2] y) { y = Mul(x, s) }")
    printed = commands.run("inspect", *(tmp_path / name for name in sources), RECORDED / "twins", status=1)
    for name, (_, message) in sources.items():
        assert message is None or f"{name}/servable_config.py, {message}" in printed
    assert "the process that imported servable_config.py was killed by SIGABRT" in printed
    assert "upper(text) -> text" in printed
