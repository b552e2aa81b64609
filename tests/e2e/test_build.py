"""What `build` does to a repository."""

import json
import os
import shutil
import signal
import subprocess

import numpy as np
import psutil
import pytest

from model_repository_tools.build import build
from model_repository_tools.formats.child import FrameworkProcess
from model_repository_tools.repository.writer import open_repository
from model_repository_tools.sources.service import ServiceConfig
from tests.support import commands, corpus, eas, models, native_rules
from tritongate_core.errors import UserError

ROW = {"x": np.array([[1, 2]], np.float32)}


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def answer(repository, service="m"):
    with commands.triton(repository) as triton, commands.serve("--triton", f"127.0.0.1:{triton.port}") as gateway:
        assert "error" not in triton.output
        return gateway.client().predict(service, ROW)["y"].tolist()


def test_two_builds_are_identical_wherever_source_and_repository_lie(tmp_path):
    samples = ("tf1_estimator_wide_deep", "tfr_ranking_dense", "onnx_sklearn_zipmap", "onnx_external_data")
    commands.run("build", *map(corpus.source, samples), "-o", tmp_path / "first")
    moved = [shutil.copytree(corpus.MODELS / name, tmp_path / "dépôt à part" / name) for name in samples[::-1]]
    commands.run("build", *moved, "-o", tmp_path / "second [copy]")
    assert contents(tmp_path / "first") == contents(tmp_path / "second [copy]")


def test_a_rebuild_skips_what_is_unchanged_and_repairs_or_replaces_the_rest(tmp_path):
    sources = [models.times(tmp_path / f"{name}.onnx", 2) for name in ("same", "m", "damaged")]
    repository = tmp_path / "repository"
    commands.run("build", *sources, "-o", repository)
    first, inode = contents(repository), (repository / "same.1.serving_default").stat().st_ino
    models.times(tmp_path / "m.onnx", 5)
    (repository / "damaged.1.serving_default/1/model.onnx").write_bytes(b"")
    output = commands.run("build", *sources, "-o", repository)
    assert [line for line in output.splitlines() if "unchanged" in line] == ["same (unchanged)"]
    assert (repository / "same.1.serving_default").stat().st_ino == inode
    assert {path.partition(".")[0] for path, data in contents(repository).items() if data != first[path]} == {"m"}
    assert answer(repository) == [[5, 10]]


def test_a_change_to_external_data_alone_is_noticed(tmp_path):
    source = shutil.copytree(corpus.MODELS / "onnx_external_data", tmp_path / "m")
    commands.run("build", source, "-o", tmp_path / "repository")
    data = source / "model.onnx.data"
    data.write_bytes(bytes(4) + data.read_bytes()[4:])
    assert "unchanged" not in commands.run("build", source, "-o", tmp_path / "repository")


def test_models_that_it_did_not_make_are_never_touched(tmp_path):
    repository = tmp_path / "repository"
    commands.run("build", models.times(tmp_path / "m/1/model.onnx", 2).parent, "-o", repository)
    shutil.copytree(repository / "m.1.serving_default", repository / "m.1.copy")
    models.times(repository / "m.3.serving_default/1/model.onnx", 7)
    models.times(tmp_path / "m/2/model.onnx", 2)
    assert "removed m.1.serving_default" in commands.run("build", tmp_path / "m", "-o", repository)
    assert names(repository) == ["m.1.copy", "m.2.serving_default", "m.3.serving_default"]
    before = contents(repository)
    models.times(tmp_path / "m/3/model.onnx", 2)
    assert "is in the way" in commands.run("build", tmp_path / "m", "-o", repository, status=1)
    assert contents(repository) == before


def test_versions_may_differ_and_the_newest_takes_the_traffic(tmp_path):
    shutil.copytree(corpus.MODELS / "onnx_mlp_dynamic", tmp_path / "m/00000001")
    models.times(tmp_path / "m/00000010/model.onnx", 10)
    archive = shutil.make_archive(tmp_path / "packed", "gztar", tmp_path, "m")
    commands.run("build", f"m={archive}", "--all-versions", "-o", tmp_path / "repository")
    assert names(tmp_path / "repository") == ["m.1.serving_default", "m.10.serving_default"]
    assert answer(tmp_path / "repository") == [[10, 20]]


def test_a_killed_build_leaves_the_previous_repository_as_it_was(tmp_path):
    repository = tmp_path / "repository"
    commands.run("build", models.times(tmp_path / "m/1/model.onnx", 2).parent, "-o", repository)
    before = contents(repository)
    models.times(tmp_path / "m/1/model.onnx", 3)
    shutil.copytree(corpus.export("keras3_mlp"), tmp_path / "m/2")
    arguments = ("build", tmp_path / "m", "--all-versions", "-o", repository)
    with commands.start(*arguments, env={"TMPDIR": str(tmp_path)}) as running:
        commands.wait_for(lambda: list(tmp_path.glob(".repository*/m.1.*/config.pbtxt")))
        children = psutil.Process(running.process.pid).children()
        running.process.kill()
        running.process.wait()
    commands.wait_for(lambda: all(not c.is_running() or c.status() == psutil.STATUS_ZOMBIE for c in children))
    assert (contents(repository), names(repository)) == (before, ["m.1.serving_default"])
    assert answer(repository) == [[2, 4]]
    commands.run("build", tmp_path / "m/1", "-o", repository)
    assert not list(tmp_path.glob(".repository*"))


def test_a_repository_that_is_a_mount_point_is_staged_where_triton_does_not_look(tmp_path, monkeypatch):
    repository = tmp_path / "repository"
    commands.run("build", models.times(tmp_path / "m.onnx", 2), "-o", repository)
    monkeypatch.setattr("model_repository_tools.repository.writer._is_mounted", lambda _: True)
    with open_repository(repository) as writer:
        assert writer.stage().parent == repository / "m.1.serving_default"
        left = shutil.copytree(repository, tmp_path / "left")  # As a killed build leaves it, with no lock to wait for.
    assert answer(left) == [[2, 4]]
    (built,) = build([ServiceConfig("m", str(models.times(tmp_path / "m.onnx", 3)))], repository, 1 << 20)
    assert built.changed
    assert (answer(repository), list(repository.rglob(".*"))) == ([[3, 6]], [])


def test_two_builds_cannot_write_at_once(tmp_path):
    with open_repository(tmp_path / "repository"):
        output = commands.run("build", models.times(tmp_path / "m.onnx", 2), "-o", tmp_path / "repository", status=1)
    assert "another build" in output


def test_a_crash_in_the_child_fails_only_that_call():
    child = FrameworkProcess()
    try:
        with pytest.raises(UserError, match="killed by SIGSEGV"):
            child.call(signal.raise_signal, signal.SIGSEGV)
        assert child.call(os.getppid) == os.getpid()
    finally:
        child.stop()


def test_a_trial_run_that_never_ends_fails_its_build():
    child = FrameworkProcess()
    with pytest.raises(UserError, match="did not end within"):
        child.call(exec, "import model_repository_tools.formats.child as c, time\nwith c.time_limit(1): time.sleep(60)")


def test_every_failure_in_a_fleet_is_listed_and_the_rest_is_built(tmp_path):
    models.times(tmp_path / "good.onnx", 2)
    models.write_onnx(tmp_path / "list.onnx", "(float[n] x) => (seq(float[n]) y) { y = SequenceConstruct(x) }")
    lowered = 'y = StringNormalizer<case_change_action = "LOWER", stopwords = ["a"], locale = "xx_XX">(x)'
    models.write_onnx(tmp_path / "text.onnx", f"(string[n] x) => (string[m] y) {{ {lowered} }}")
    (tmp_path / "old.h5").touch()
    shutil.copy(corpus.export("onnx_external_data"), tmp_path / "bare.onnx")
    sources = ("old.h5", "list.onnx", "good.onnx", "bare.onnx", "''", "text.onnx")
    entries = ", ".join(f"{{source: {name}}}" for name in sources)
    (tmp_path / "fleet.yaml").write_text(f"services: [{entries}]")
    output = commands.run("build", tmp_path / "fleet.yaml", "-o", tmp_path / "repository", status=1)
    for text in ("Keras file", "'y' is of type sequence_type", "model.onnx.data", "services[4].source", "5 of 6"):
        assert text in output
    assert "needs the locale xx_XX, which this machine lacks; install" in output
    assert names(tmp_path / "repository") == ["good.1.serving_default"]


@pytest.mark.parametrize(
    ("name", "flags", "accelerator"),
    [
        ("onnx_mlp_dynamic", [], ("cuda", {"use_tf32": "0"})),
        ("onnx_mlp_dynamic", ["--tensorrt", "--mixed-precision"], ("tensorrt", {"precision_mode": "FP16"})),
        ("keras3_mlp", ["--mixed-precision"], ("auto_mixed_precision", {})),
    ],
)
def test_a_gpu_build_needs_no_gpu(tmp_path, name, flags, accelerator):
    commands.run("build", corpus.source(name), "--device", "GPU", *flags, "-o", tmp_path)
    (folder,) = tmp_path.iterdir()
    native_rules.check_core(folder)
    config = native_rules.read_config(folder)
    assert config.instance_group[0].kind == native_rules.triton.ModelInstanceGroup.KIND_GPU
    listed = config.optimization.execution_accelerators.gpu_execution_accelerator
    assert [(entry.name, dict(entry.parameters)) for entry in listed] == [accelerator]


def test_warm_up_comes_from_a_sample_that_works_and_never_from_one_that_does_not(tmp_path):
    ids = {"input_ids": np.full((2, 7), 9), "attention_mask": np.ones((2, 7), np.int64)}
    (tmp_path / "eas.bin").write_bytes(eas.encode(ids))
    (tmp_path / "rest.json").write_text(json.dumps({"instances": [{k: v[0].tolist() for k, v in ids.items()}]}))
    np.savez(tmp_path / "numpy.npz", **ids)
    (tmp_path / "failing.bin").write_bytes(eas.encode({**ids, "input_ids": ids["input_ids"] * 9}))
    (tmp_path / "damaged.npz").write_bytes(b"PK")
    good, bad = ("eas.bin", "rest.json", "numpy.npz"), ("failing.bin", "damaged.npz", "absent.bin")
    for name in (*good, *bad):
        service = {"name": name.partition(".")[0], "model_path": str(corpus.export("onnx_sequence_ids"))}
        (tmp_path / f"{name}.service.json").write_text(json.dumps(service | {"warm_up_data_path": name}))
    output = commands.run("build", *tmp_path.glob("*.service.json"), "-o", tmp_path / "repository")
    for name in (*good, *bad):
        folder = tmp_path / "repository" / f"{name.partition('.')[0]}.1.serving_default"
        assert json.loads((folder / "tritongate.json").read_text())["warmup"] == (
            name if name in good else "synthesised"
        )
        assert ((folder / "warmup/sample0_input0").read_bytes() == ids["input_ids"][0].tobytes()) == (name in good)
        assert (f"{name} is not used" in output) == (name in bad)
    with commands.triton(tmp_path / "repository") as triton:
        assert "6 of 6" in triton.output


def test_triton_runs_the_warm_up_before_a_model_is_ready(tmp_path):
    """Spoiling the sample shows it: the model then never becomes ready."""
    for name in ("sound", "spoilt"):
        commands.run("build", f"{name}={corpus.export('onnx_sequence_ids')}", "-o", tmp_path)
    sample = tmp_path / "spoilt.1.serving_default/warmup/sample0_input0"
    sample.write_bytes(b"\x7f" * sample.stat().st_size)
    with commands.triton(tmp_path) as triton:
        assert "spoilt.1.serving_default did not load" in triton.output
        assert "1 of 2" in triton.output
        warmed = commands.statistics(triton.port, "sound.1.serving_default")
    assert [(entry.batch_size, entry.compute_infer.count) for entry in warmed.batch_stats] == [(1, 1), (32, 1)]


def test_inspect_prints_a_table_or_json_and_writes_nothing(tmp_path):
    source = corpus.source("onnx_batch_norm_live")
    table = commands.run("inspect", source, cwd=tmp_path)
    for line in ("input     x  float32 [-1, 4]", "batching  off: the probe failed", "warm-up   synthesised"):
        assert line in table
    (service,) = json.loads(subprocess.check_output([*commands.COMMAND, "inspect", source, "--json"]))["services"]
    (model,) = service["models"]
    assert (model["batching"]["enabled"], model["manifest"]["outputs"][0]["shape"]) == (False, [-1, 3])
    assert names(tmp_path) == []
