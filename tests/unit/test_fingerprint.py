"""What makes a build write a version's models again."""

import json
import shutil
from pathlib import Path

import onnx
import pytest

import model_repository_tools
import tritongate_core
from model_repository_tools import build
from model_repository_tools.formats.child import FrameworkProcess
from model_repository_tools.repository import fingerprint
from model_repository_tools.repository.source_copy import VersionSource
from model_repository_tools.sources.exports import Export
from model_repository_tools.sources.service import Scheduling, ServiceConfig, Target
from tests.support import corpus, models
from tests.support.servables import call_in_this_process, write_servable
from tritongate_core.manifest import Policy

NO_FILES = VersionSource(Export(1, Path("absent"), "onnx"), {}, None)
SERVABLE = """
    model = register.declare_model(model_file="model.onnx", model_format="ONNX")

    @register.register_method(output_names=["y"])
    def predict(x):
        return register.add_stage(model, x, outputs_count=1)
"""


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
        return fingerprint.fingerprint_version(ServiceConfig("s", ""), NO_FILES)

    monkeypatch.setattr(fingerprint, "_digest_own_code", fingerprint._digest_own_code.__wrapped__)  # Without its cache.
    before = current()
    copy = shutil.copytree(Path(package.__file__).parent, tmp_path / "copy")
    monkeypatch.setattr(package, "__file__", str(copy / "__init__.py"))
    assert current() == before
    (copy / file).write_text("CHANGED = True\n")
    assert current() != before


@pytest.mark.parametrize(
    ("change", "is_same_model"),
    [
        ({"policy": Policy(rate_limit=5, token_required=True, group="g")}, True),
        ({"labels": {"stable": 1}}, True),
        ({"signature_scheduling": {"predict": Scheduling(max_queue=5)}}, True),
        ({"policy": Policy(deadline_ms=5)}, True),
        ({"policy": Policy(deadline_ms=90_000)}, False),
        ({"scheduling": Scheduling(max_batch_size=5)}, False),
        ({"threads": 2}, False),
    ],
)
def test_a_setting_that_only_the_gateway_reads_leaves_the_model_the_same(change, is_same_model):
    before, after = (fingerprint.fingerprint_version(ServiceConfig("s", "", **one), NO_FILES) for one in ({}, change))
    assert (before != after, before.model == after.model) == (True, is_same_model)


def test_a_servable_s_stages_need_even_a_short_deadline():
    source = VersionSource(Export(1, Path("absent"), "servable"), {}, None)
    services = (ServiceConfig("s", "", policy=Policy(deadline_ms=ms)) for ms in (5, 6))
    assert len({fingerprint.fingerprint_version(service, source).model for service in services}) == 2


@pytest.fixture
def hooks(monkeypatch):
    """Builds in this process. The next build calls the first hook before it opens an export, and the second after."""
    hooks = []

    def call(child, function, *arguments):
        builds = function.__name__.startswith("_build")
        before, after = (hooks.pop(0), hooks.pop(0)) if builds and hooks else (list, list)
        before()
        result = call_in_this_process(child, function, *arguments)
        after()
        return result

    monkeypatch.setattr(FrameworkProcess, "call", call)
    monkeypatch.setattr(build, "_RETRY_PAUSES", (0, 0))
    return hooks


def build_once(source, repository, **settings):
    (outcome,) = build.build([ServiceConfig(source.name, str(source), **settings)], repository, 1 << 20)
    return outcome


def stored_factors(repository):
    return {onnx.load(file).graph.initializer[0].float_data[0] for file in repository.glob("*/1/**/*.onnx")}


@pytest.mark.parametrize("is_servable", [False, True], ids=["model", "servable"])
@pytest.mark.parametrize("put_back", ["during the build", "after it"])
def test_an_export_that_is_replaced_during_its_build_is_never_stored_as_the_other(
    is_servable, put_back, tmp_path, hooks
):
    def swap():
        (tmp_path / "m/2").rename(tmp_path / "swapped")
        (tmp_path / "other").rename(tmp_path / "m/2")
        (tmp_path / "swapped").rename(tmp_path / "other")

    if is_servable:
        shutil.rmtree(write_servable(tmp_path / "m", SERVABLE) / "1", ignore_errors=True)
    models.times(tmp_path / "m/2/model.onnx", 2)
    models.times(tmp_path / "other/model.onnx", 3)
    hooks += [swap, swap if put_back == "during the build" else list]
    assert build_once(tmp_path / "m", tmp_path / "repository").changed
    if put_back == "after it":
        assert stored_factors(tmp_path / "repository") == {3}
        swap()
    assert build_once(tmp_path / "m", tmp_path / "repository").changed == (put_back == "after it")
    assert stored_factors(tmp_path / "repository") == {2}


def test_a_version_is_not_built_while_one_of_its_files_is_open_for_writing(tmp_path, hooks):
    models.times(write_servable(tmp_path / "m", SERVABLE) / "1/model.onnx", 2)
    with (tmp_path / "m/cache.db").open("w"), (tmp_path / "m/1/stage.log").open("w"):
        with (tmp_path / "m/1/vocabulary").open("w"):
            refused = build_once(tmp_path / "m", tmp_path / "repository")
        assert (refused.is_transient, "vocabulary is still open for writing" in str(refused)) == (True, True)
        assert build_once(tmp_path / "m", tmp_path / "repository").changed


def test_a_build_of_an_earlier_release_is_not_trusted_as_a_cache(tmp_path, hooks):
    released = corpus.ROOT / "tests/released"
    repository = shutil.copytree(released / "8a54fc0/repository", tmp_path / "repository")
    built = build_once(released / "3ac0032/exports/linear", repository, target=Target.TRITONGATE)
    record = json.loads((repository / built.reports[-1].name / "tritongate.json").read_text())
    assert built.changed
    assert record["fingerprint"] not in {path.name for path in repository.glob(".tritongate-kept/*/*")}
