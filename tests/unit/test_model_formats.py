"""A model format is one row of the table, one folder in formats/ and one runner in backends/."""

import ast
import dataclasses
from pathlib import Path

import pytest

import model_repository_tools
from model_repository_tools.formats.export import open_export
from model_repository_tools.servable_build.declared import find_model
from model_repository_tools.sources.exports import find_exports
from model_repository_tools.sources.service import ServiceConfig
from tests.support import models
from tritongate_core import model_formats
from tritongate_core.model_formats import FORMATS, ONNX

TOOLS = Path(model_repository_tools.__file__).parent


def functions(path):
    """The number of parameters of each top-level function. The file is parsed, as its framework may be absent."""
    body = ast.parse(path.read_bytes()).body
    return {node.name: len(node.args.args) for node in body if isinstance(node, ast.FunctionDef)}


@pytest.mark.parametrize("row", FORMATS, ids=lambda row: row.name)
def test_each_row_has_its_folder_and_its_runner(row):
    exported = functions(TOOLS / "formats" / row.name / "export.py")
    assert exported["open_export"] == 3
    assert exported.get("data_files") == (1 if row.standalone and not row.marker_files else None)
    assert functions(TOOLS / "backends" / f"{row.backend}_runner.py")["load"] == 3


def test_each_folder_and_each_runner_has_its_row():
    folders = sorted(path.parent.name for path in TOOLS.glob("formats/*/export.py"))
    runners = sorted(path.name.removesuffix("_runner.py") for path in TOOLS.glob("backends/*_runner.py"))
    assert (folders, runners) == (sorted(row.name for row in FORMATS), sorted(row.backend for row in FORMATS))


def test_the_build_compares_nothing_with_a_format_s_name_outside_that_format_s_folder():
    names = {text for row in FORMATS for text in (row.name, row.backend, row.suffix)}
    found = []
    for path in {*TOOLS.glob("*.py"), *TOOLS.glob("*/*.py")} - {*TOOLS.glob("backends/*")}:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Compare) and "eas_body" not in ast.unparse(node):  # EAS names its bodies alike.
                found += [(path.name, one.value) for one in ast.walk(node) if getattr(one, "value", None) in names]
    assert found == []


@pytest.mark.parametrize(
    ("columns", "file", "export"),
    [({}, "2/net.NEW", "2/net.NEW"), ({"marker_files": ("graph.json",)}, "2/net/graph.json", "2/net")],
)
def test_a_new_row_is_enough_to_find_its_exports(tmp_path, monkeypatch, columns, file, export):
    row = dataclasses.replace(ONNX, name="new", filename="model.new", **columns)
    for module in (model_formats.__name__, find_model.__module__):
        monkeypatch.setattr(f"{module}.STANDALONE", (*model_formats.STANDALONE, row))
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).touch()
    (found,), _ = find_exports(ServiceConfig("s", str(tmp_path)), tmp_path, tmp_path / "unpacked", 1 << 20)
    assert (found.version, found.path, found.format) == (2, tmp_path / export, "new")
    assert find_model(tmp_path / "2", "net.mindir") == (tmp_path / export, "new")


def test_an_onnx_file_is_linked_and_not_copied_again_but_is_never_rewritten_in_place(tmp_path):
    path = models.times(tmp_path / "export/m.onnx", 2)
    (scratch := tmp_path / "scratch").mkdir()
    before, opened = path.read_bytes(), open_export("onnx", path, ServiceConfig("m", ""), scratch)
    assert opened.artifact.samefile(path)
    opened.declare_outputs([dataclasses.replace(opened.signatures[0].outputs[0], shape=(-1, 7))])
    assert path.read_bytes() == before != opened.artifact.read_bytes()
