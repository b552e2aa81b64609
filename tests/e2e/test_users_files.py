"""A build makes no copy that is more open than its source, and deletes nothing that it did not write."""

import json
import os
import shutil
import tarfile
from pathlib import Path

import pytest

from tests.support import commands, models
from tests.support.servables import SAMPLES
from tritongate_core.permissions import create_like, folder_limit


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def private_files(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and not file.stat().st_mode & 0o077)
    return {str(file.relative_to(folder)) for file in files}


def test_only_the_copies_of_private_files_are_private(tmp_path):
    for name in ("open", "weights", "warmed", "member"):
        models.times(tmp_path / f"{name}.onnx", 2)
    (tmp_path / "requests.jsonl").write_text('{"inputs": {"x": [[1, 2]]}}\n')
    servable = shutil.copytree(SAMPLES / "mlp", tmp_path / "mlp")
    (servable / ".env").write_text("KEY=secret")
    with tarfile.open(tmp_path / "archive.tar", "w") as archive:
        archive.add(tmp_path / "member.onnx", "model.onnx")
    for name in ("weights.onnx", "requests.jsonl", "mlp/.env", "archive.tar"):
        (tmp_path / name).chmod(0o600)
    services = [{"source": name} for name in ("open.onnx", "weights.onnx", "mlp", "archive.tar")]
    services.append({"source": "warmed.onnx", "warmup": "requests.jsonl"})
    (tmp_path / "fleet.yaml").write_text(json.dumps({"services": services}))
    build = ("build", tmp_path / "fleet.yaml", "-o", tmp_path / "repository")
    assert "If Triton runs as another user" in commands.run(*build)
    expected = {
        "weights.1.serving_default/1/model.onnx",
        "archive.1.serving_default/1/model.onnx",
        "mlp.1.servable/1/servables/mlp/.env",
        "warmed.1.serving_default/warmup/sample0_input0",
        "warmed.1.serving_default/tritongate.json",
    }
    assert private_files(tmp_path / "repository") == expected
    (tmp_path / "open.onnx").chmod(0o600)
    (servable / "1").chmod(0o700)
    assert "weights (unchanged)" in commands.run(*build)
    newly_private = private_files(tmp_path / "repository") - expected
    assert {"open.1.serving_default/1/model.onnx", "mlp.1.servable/1/servables/mlp/1/mlp.onnx"} <= newly_private
    assert not any(name.endswith((".py", ".pbtxt")) for name in newly_private)


def test_a_private_folder_above_a_source_counts_only_if_the_repository_is_more_open(tmp_path):
    source = models.times(tmp_path / "home/m.onnx", 2)
    source.parent.chmod(0o700)
    assert folder_limit(source, source, source.parent) & 0o777 == 0o777
    assert folder_limit(source, source, Path("/")) == 0o700


def test_a_copy_that_only_a_group_may_read_belongs_to_that_group_or_to_its_owner_alone(tmp_path, monkeypatch):
    source = tmp_path / "source"
    source.touch(0o640)
    try:
        os.chown(source, -1, max({*os.getgroups(), 4242 * (os.getuid() == 0)} - {os.getgid()}))
    except (ValueError, PermissionError):
        pytest.skip("this user is in only one group")
    create_like(source, tmp_path / "same")
    monkeypatch.setattr(os, "chown", lambda *_: None)
    create_like(source, tmp_path / "other")
    same, other = (tmp_path / "same").stat(), (tmp_path / "other").stat()
    assert (same.st_mode & 0o777, same.st_gid, other.st_mode & 0o777) == (0o640, source.stat().st_gid, 0o600)


@pytest.mark.parametrize("lists_its_files", [True, False], ids=["today's record", "an earlier release's"])
def test_a_user_s_files_in_a_model_s_folder_outlive_the_model(tmp_path, lists_its_files):
    repository, model = tmp_path / "repository", "m.1.serving_default"

    def build(version, factor):
        models.times(tmp_path / f"m/{version}/model.onnx", factor)
        return commands.run("build", tmp_path / "m", "-o", repository)

    def texts():
        return {str(file.relative_to(repository)): file.read_text() for file in repository.rglob("*.txt")}

    build(1, 2)
    if not lists_its_files:
        record = json.loads((repository / model / "tritongate.json").read_text())
        del record["files"]
        (repository / model / "tritongate.json").write_text(json.dumps(record))
    for name in ("labels.txt", "1/notes.txt", "2/other.txt"):
        (repository / model / name).parent.mkdir(exist_ok=True)
        (repository / model / name).write_text(name)
    assert f"{model}/kept has files that no build wrote" in build(1, 3)
    assert texts() == {
        f"{model}/labels.txt": "labels.txt",
        f"{model}/1/notes.txt": "1/notes.txt",
        f"{model}/kept/{model}/2/other.txt": "2/other.txt",  # Triton would have taken it for a newer version.
    }
    build(2, 4)
    assert texts() == {
        f"m.2.serving_default/kept/{model}/{name}": name for name in ("labels.txt", "1/notes.txt", "2/other.txt")
    }
    assert len(list(repository.rglob("*.onnx"))) == 1
