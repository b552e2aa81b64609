"""What makes a build write a version's models again."""

import shutil
from pathlib import Path

import pytest

import model_repository_tools
import tritongate_core
from model_repository_tools.repository import fingerprint
from model_repository_tools.sources.service import ServiceConfig


@pytest.mark.parametrize(
    ("package", "file"),
    [
        (tritongate_core, "contract/shapes.py"),
        (tritongate_core, "model_formats.py"),
        (model_repository_tools, "planning/batching.py"),
    ],
)
def test_a_change_to_our_own_code_changes_the_fingerprint_but_its_place_does_not(tmp_path, monkeypatch, package, file):
    def current():
        return fingerprint.fingerprint_version(ServiceConfig("s", ""), 1, {}, None)

    monkeypatch.setattr(fingerprint, "_digest_own_code", fingerprint._digest_own_code.__wrapped__)  # Without its cache.
    before = current()
    copy = shutil.copytree(Path(package.__file__).parent, tmp_path / "copy")
    monkeypatch.setattr(package, "__file__", str(copy / "__init__.py"))
    assert current() == before
    (copy / file).write_text("CHANGED = True\n")
    assert current() != before
