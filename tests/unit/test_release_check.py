"""Which versions a build holds back, and for how long."""

import json
import shutil

import numpy as np
import pytest

from model_repository_tools.build import BuildCache, BuildError, ServiceBuild
from model_repository_tools.formats.child import FrameworkProcess
from model_repository_tools.release_check.holds import FILE, read_holds
from model_repository_tools.repository.writer import open_repository
from model_repository_tools.sources.service import ServiceConfig, Target, Versions
from tests.support import models
from tests.support.servables import call_in_this_process, write_servable
from tritongate import cli
from tritongate_core.manifest import Policy
from tritongate_core.request_files import recording
from tritongate_core.tensor import DTYPES, from_array
from tritongate_core.wire.mindspore.instance_values import to_value

XY = "(float[n, 2] x) => (float[n, 2] y) "
GOOD, RETRAINED = (XY + f"<float k = {{{factor}}}> {{ y = Mul(x, k) }}" for factor in (2, 3))
NAN = XY + "{ zero = Sub(x, x) y = Div(zero, zero) }"
RENAMED = "(float[n, 2] features) => (float[n, 2] y) { y = Neg(features) }"
NAN_ABOVE_100 = XY + "<float k = {100}> { rest = Sub(k, x) y = Sqrt(rest) }"
LOOKUP = "(int64[n] x) => (float[n] y) <float[%d] table = {%s}> { y = Gather(table, x) }"


def lookup(size):
    return LOOKUP % (size, ", ".join(["1"] * size))


class Project:
    """A source with numbered versions, and the repository that it is built into."""

    def __init__(self, folder):
        self.source, self.repository, self.cache = folder / "m", folder / "repository", BuildCache()
        self.folder, self.settings = folder, {}

    def add(self, version, graph):
        models.write_onnx(self.source / f"{version}/model.onnx", graph)

    def remove(self, version):
        shutil.rmtree(self.source / str(version))

    def saw(self, signature="serving_default", **request):
        (file := self.folder / "recent.jsonl").write_bytes(
            recording.encode(recording.RecordedRequest("m", 1, signature, **request))
        )
        self.cache.recent_requests = lambda: [file]

    def build(self, **settings):
        """Returns the versions in the repository."""
        service = ServiceConfig("m", str(self.source), **self.settings | settings)
        with open_repository(self.repository) as writer:
            self.built = ServiceBuild(service, writer, FrameworkProcess(), 1 << 20, self.cache).run()
            assert not isinstance(self.built, BuildError), self.built
            return [version.number for version in writer.stored("m")]

    @property
    def held(self):
        return {hold.version: hold.reason for hold in read_holds(self.repository)}


def tensor(values, dtype):
    return {"x": from_array(np.array(values, dtype), DTYPES[dtype])}


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(FrameworkProcess, "call", call_in_this_process)
    return Project(tmp_path)


@pytest.fixture
def live(project):
    project.add(1, GOOD)
    project.build()
    return project


@pytest.mark.parametrize("target", Target)
@pytest.mark.parametrize(
    ("graph", "reason"),
    [
        (NAN, "it gives NaN in 'y', where version 1 does not"),
        (XY + "<float k = {1}> { zero = Sub(x, x) y = Div(k, zero) }", "it gives infinity in 'y'"),
        (RENAMED, "the input 'x' is gone"),
        ("(float[n, 2] x) => (float[n, 2] z) { z = Neg(x) }", "the output 'y' is gone"),
        ("(double[n, 2] x) => (float[n, 2] y) { y = Cast<to = 1>(x) }", "the input 'x' is float64, and was float32"),
        ("(float[n, 2] x) => (int64[n, 2] y) { y = Cast<to = 7>(x) }", "the output 'y' is int64, and was float32"),
        ("(float[n, 2] x, float[n, 2] b) => (float[n, 2] y) { y = Add(x, b) }", "the input 'b' is newly required"),
        ("(float[n, 3] x) => (float[n, 3] y) { y = Neg(x) }", "the input 'x' is float32 [-1, 3]"),
        ("(float[1, 2] x) => (float[1, 2] y) { y = Neg(x) }", "it refuses a request to 'serving_default'"),
        (RETRAINED, None),
        ("(float[n, k] x) => (float[n, k] y, float[n, k] more) { y = Neg(x) more = Abs(x) }", None),
    ],
)
def test_a_version_is_held_only_if_it_would_break_the_current_ones_clients(project, target, graph, reason):
    project.add(1, GOOD)
    project.build(target=target)
    project.add(2, graph)
    assert project.build(target=target) == [1 if reason else 2]
    if reason:
        (warning,) = project.built.warnings
        assert reason in project.held[2]
        assert f"version 2 is held: {project.held[2]}" in warning and "`versions: [latest, 2]`" in warning
    else:
        assert not (project.repository / FILE).exists()


def test_the_build_command_ends_by_naming_what_is_held_and_fails_only_if_strict(live, capsys):
    live.add(2, NAN)
    command = ["build", str(live.source), "-o", str(live.repository)]
    assert cli.main(command) == 0
    assert "the release check holds version 2 of m" in capsys.readouterr().err
    assert cli.main([*command, "--strict"]) == 1


def test_nan_that_the_current_version_gives_too_holds_nothing(project):
    project.add(1, NAN)
    project.build()
    project.add(2, NAN.replace("zero", "nothing"))
    assert project.build() == [2]


def test_a_hold_for_a_real_request_outlasts_that_request_and_quotes_none_of_it(project):
    project.add(1, lookup(900))
    project.build()
    project.add(2, lookup(500))
    project.saw(inputs=tensor([777], "int64"))
    assert project.build() == [1]
    assert "777" in project.built.warnings[0] and "777" not in project.held[2]
    project.cache = BuildCache()
    assert project.build() == [1]
    project.add(2, lookup(901))
    assert (project.build(), project.held) == ([2], {})


def test_a_later_good_version_goes_live_and_a_rollback_passes_over_the_held_ones(live):
    live.add(2, RENAMED)
    live.add(3, NAN)
    assert (live.build(), set(live.held)) == ([1], {2, 3})
    live.add(4, RETRAINED)
    assert (live.build(), live.built.warnings) == ([4], [])
    live.remove(4)
    assert live.build() == [1]
    live.remove(3)
    assert (live.build(), set(live.held)) == ([1], {2})


@pytest.mark.parametrize(
    "setting", [{"versions": Versions(1, (2,))}, {"labels": {"new": 2}}, {"release_check": False}], ids=str
)
def test_a_setting_releases_a_held_version_for_good(live, setting):
    live.add(2, RENAMED)
    assert live.build() == [1]
    assert (live.build(**setting), live.held) == ([2], {})
    assert live.build() == [2]


def test_of_versions_that_arrive_together_each_is_checked_that_could_load_first(live):
    live.add(2, NAN)
    live.add(3, RETRAINED)
    for _ in range(2):
        assert (live.build(versions=Versions(None)), set(live.held)) == ([1, 3], {2})


def test_a_rollback_may_change_the_interface_but_not_give_nan(project):
    for version, graph in enumerate((RENAMED, NAN, GOOD), 1):
        project.add(version, graph)
    assert project.build() == [3]
    project.remove(3)
    assert (project.build(), set(project.held)) == ([1], {2})


def test_other_files_under_the_same_number_may_change_the_interface_but_not_give_nan(live):
    live.add(0, RETRAINED)
    before = (live.repository / "m.1.serving_default/1/model.onnx").read_bytes()
    live.add(1, NAN)
    assert (live.build(), set(live.held)) == ([1], {1})
    assert (live.repository / "m.1.serving_default/1/model.onnx").read_bytes() == before
    live.add(1, RENAMED)
    assert (live.build(), live.built.changed, live.held) == ([1], True, {})


def test_the_current_version_stays_even_if_the_held_one_has_replaced_it_in_the_source(live):
    live.add(2, NAN)
    live.remove(1)
    assert (live.build(), set(live.held)) == ([1], {2})


def test_the_current_version_can_be_rolled_back_while_a_later_one_is_held(live):
    live.add(2, RETRAINED)
    live.build()
    live.add(3, NAN)
    assert live.build() == [2]
    live.remove(2)
    assert (live.build(), set(live.held)) == ([1], {3})


def test_an_edit_reaches_the_current_version_while_another_is_held(live):
    live.add(2, NAN)
    assert live.build(policy=Policy(rate_limit=5)) == [1]
    assert live.built.reports[0].manifest.policy.rate_limit == 5


def test_the_old_side_of_a_canary_stays_even_if_its_folder_is_deleted(live):
    live.add(2, RETRAINED)
    live.remove(1)
    assert live.build(versions=Versions(retained=1)) == [1, 2]
    assert live.built.warnings == []
    assert live.build() == [2]


@pytest.mark.parametrize(
    ("previous", "newest", "warmup", "served"),
    [
        (GOOD, NAN, None, 2),
        (GOOD, RENAMED, [[1, 2]], 2),
        (GOOD, NAN_ABOVE_100, [[1, 2]], 2),
        (GOOD, NAN_ABOVE_100, [[1, 200]], 1),
        (NAN, NAN_ABOVE_100, [[1, 200]], 2),
    ],
)
def test_a_first_build_holds_the_newest_only_for_nan_on_the_users_own_requests(
    project, previous, newest, warmup, served
):
    project.add(1, previous)
    project.add(2, newest)
    (project.folder / "warmup.json").write_text(json.dumps({"x": warmup}))
    project.settings["warmup"] = warmup and str(project.folder / "warmup.json")
    assert project.build() == project.build() == [served]


SERVABLE = """
    model = register.declare_model(model_file="model.onnx", model_format="ONNX")

    def note(x):
        open({marker!r}, "a").close()
        return x

    @register.register_method(output_names=[{output!r}])
    def predict(x):
        return register.add_stage(model, register.add_stage(note, x, outputs_count=1), outputs_count=1)
"""


@pytest.mark.parametrize(
    ("idempotent", "graph", "output", "reason"),
    [
        (False, NAN, "y", None),
        (False, RETRAINED, "z", "in its method 'predict', the output 'y' is gone"),
        (True, NAN, "y", "it gives NaN in 'y', where version 1 does not"),
        (True, RETRAINED, "y", None),
    ],
)
def test_a_servables_stages_are_run_only_if_it_is_idempotent(project, idempotent, graph, output, reason):
    marker, project.settings["policy"] = project.folder / "ran", Policy(idempotent=idempotent)
    write_servable(project.source, SERVABLE.format(marker=str(marker), output="y"))
    project.add(1, GOOD)
    project.build()
    project.saw("predict", instances=[{"x": to_value("x", np.ones(2, np.float32))}])
    write_servable(project.source, SERVABLE.format(marker=str(marker), output=output))
    project.add(2, graph)
    assert project.build() == [1 if reason else 2]
    assert (project.held.get(2), marker.exists()) == (reason, idempotent)
    assert project.built.reports[0].manifest.methods["predict"].outputs == ("y",)


@pytest.mark.parametrize(("idempotent", "served"), [(True, 1), (False, 2)])
def test_a_first_build_tries_an_idempotent_servable_on_the_users_own_requests(project, idempotent, served):
    write_servable(project.source, SERVABLE.format(marker=str(marker := project.folder / "ran"), output="y"))
    project.add(1, GOOD)
    project.add(2, NAN)
    project.saw("predict", instances=[{"x": to_value("x", np.ones(2, np.float32))}])
    assert project.build(policy=Policy(idempotent=idempotent), warmup=str(project.folder / "recent.jsonl")) == [served]
    assert marker.exists() == idempotent


def test_a_servable_that_reads_from_its_project_is_checked_too(project):
    project.source, project.settings["policy"] = project.folder / "servables/m", Policy(idempotent=True)
    (project.folder / "labels.txt").touch()
    reading = "    import pathlib\n    (pathlib.Path(__file__).parents[2] / 'labels.txt').read_text()\n"
    write_servable(project.source, SERVABLE.format(marker=str(project.folder / "ran"), output="y") + reading)
    project.add(1, GOOD)
    project.build()
    project.saw("predict", instances=[{"x": to_value("x", np.ones(2, np.float32))}])
    project.add(2, NAN)
    assert project.build() == [1]
