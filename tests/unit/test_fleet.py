"""What `serve` decides: which files count, which version to fall back to, whose token is whose."""

import types

import pytest

from gateway.server.settings import WorkerSettings
from model_repository_tools.build import BuiltService
from model_repository_tools.sources.service import ServiceConfig, Versions
from tests.support.settings import worker_settings
from tritongate.supervisor.fleet.builder import Build, without_versions
from tritongate.supervisor.fleet.fleet import Fleet
from tritongate.supervisor.fleet.sources import WatchedSource
from tritongate.supervisor.gateway.config import WorkerConfig
from tritongate.supervisor.gateway.tokens import TokenSources
from tritongate.supervisor.process import file_changes
from tritongate.supervisor.triton.incidents import Incidents
from tritongate.supervisor.triton.services import LoadOutcome, Update
from tritongate_core.errors import UserError
from tritongate_core.processes import cuda_environment


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0.0)
    clock.monotonic = lambda: clock.now
    monkeypatch.setattr(file_changes, "time", clock)
    return clock


def settle(clock, poll):
    results = []
    for _ in range(2):
        clock.now += 5
        results.append(poll())
    return any(results)


@pytest.mark.parametrize("source", [".", "servable_config.py", "saved_model.pb"])
def test_our_own_files_inside_a_source_neither_start_nor_hold_up_a_build(source, tmp_path, clock):
    own = [str(tmp_path / "live.jsonl"), str(tmp_path / "builds"), str(tmp_path.parent)]
    watched, built = WatchedSource(str(tmp_path / source), own), []
    (tmp_path / "builds").mkdir()
    for second in range(1, 20):
        clock.now = second
        for name in ("live.jsonl", "serve.log", "builds/model") if second > 4 or second == 1 else ():
            (tmp_path / name).write_text("x" * second)
        if second == 10:
            (tmp_path / "model").touch()
        built += [second] * watched.changes.poll()
    assert built == [12]


@pytest.mark.parametrize("source", [".", "model.onnx"])
def test_a_data_file_is_watched_whatever_its_name_and_even_while_it_is_missing(source, tmp_path, clock):
    for name in ("model.onnx", "weights.log"):
        (tmp_path / name).touch()
    watched = WatchedSource(str(tmp_path / source))
    watched.include(tmp_path / "model.onnx", [tmp_path / "weights.log", tmp_path / "late"])
    assert not settle(clock, watched.changes.poll)
    for name in ("weights.log", "late"):
        (tmp_path / name).write_text("new")
        assert settle(clock, watched.changes.poll)


def test_a_build_from_a_source_that_changed_meanwhile_is_not_loaded(tmp_path, clock):
    source, outcomes, loaded = tmp_path / "source", iter(["first", "changes", "fails", "succeeds"]), []
    source.mkdir()

    def build(service, *_):
        if (outcome := next(outcomes)) in ("changes", "fails"):
            (source / outcome).touch()
        return None if outcome == "fails" else Build(BuiltService(service, (), True, [outcome]), {}, frozenset())

    def update(_, models, quiet):
        done = Update(models, quiet)
        done.loaded.set_result(LoadOutcome({"m.1": None}, {}))
        return done

    builder = types.SimpleNamespace(build=build, has_built=lambda _: False, release_memory=lambda: None)
    gateway = WorkerConfig(worker_settings(), TokenSources([], [], []), None, tmp_path)
    triton = types.SimpleNamespace(update=update, incidents=Incidents(tmp_path))
    fleet = Fleet(builder, triton, gateway, lambda one: loaded.extend(one.notes), ())
    fleet.start([ServiceConfig("m", str(source))])
    (source / "model").touch()
    for _ in range(3):
        settle(clock, fleet.follow_changes)
    assert loaded == ["first", "succeeds"]


@pytest.mark.parametrize(
    ("versions", "broken", "served", "expected"),
    [
        (Versions(), {4}, (), (3,)),
        (Versions(), {3, 4}, (), (2,)),
        (Versions(), {1, 2, 3, 4}, (), None),
        (Versions(2), {4}, (), (2, 3)),
        (Versions(None), {2}, (), (1, 3, 4)),
        (Versions(0, (1, 4)), {4}, (), (1,)),
        (Versions(0, (4,)), {4}, (), None),
        (Versions(), {4}, (2,), (3,)),
        (Versions(), {4}, (4,), None),  # Its files are being replaced, and the loaded ones still answer.
        (Versions(), {4}, (5,), None),
        (Versions(1, (2,)), {2}, (4,), None),
    ],
)
def test_a_fallback_takes_the_newest_good_versions_but_never_steps_back(versions, broken, served, expected):
    wanted = without_versions(ServiceConfig("m", "", versions=versions), [1, 2, 3, 4], frozenset(broken), served)
    assert (wanted and wanted.versions) == (expected and Versions(0, expected))


def test_a_label_of_a_broken_version_is_dropped_rather_than_moved():
    service = ServiceConfig("m", "", labels={"stable": 1, "canary": 2})
    assert without_versions(service, [1, 2], frozenset({2}), ()).labels == {"stable": 1}


def test_an_empty_token_in_quotes_is_refused(tmp_path):
    (tmp_path / "tokens").write_text('m: ""')
    with pytest.raises(UserError, match="line 1: the token is empty"):
        TokenSources([], [], [tmp_path / "tokens"])


def test_a_service_stays_closed_when_its_token_is_deleted_and_until_it_has_left(tmp_path):
    guarded, bare = ServiceConfig("m", "", tokens=("old",)), ServiceConfig("m", "")
    config = WorkerConfig(worker_settings(), TokenSources([], [guarded], [], all_known=True), None, tmp_path)
    config.set_services([bare], [])
    assert WorkerSettings.load(tmp_path).service_tokens["m"] not in ([], ["old"])
    config.set_services([], [], leaving=[bare])
    assert config.is_protected("m")
    config.forget_service("m")
    config.set_services([bare], [])
    assert WorkerSettings.load(tmp_path).service_tokens == {}


def test_the_cusolver_that_pip_installed_is_on_the_library_path_after_the_users_own(tmp_path, monkeypatch):
    (tmp_path / "nvidia/cusolver/lib").mkdir(parents=True)
    monkeypatch.setattr("sys.path", [str(tmp_path)])
    monkeypatch.setenv("LD_LIBRARY_PATH", "/own")
    assert cuda_environment() == {"LD_LIBRARY_PATH": f"/own:{tmp_path}/nvidia/cusolver/lib"}
