"""What `serve` decides: which files count, which version to fall back to, whose token is whose."""

import dataclasses
import os
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gateway.metrics.counts import Counts
from gateway.metrics.declared import SETTINGS_HELD
from gateway.server.settings import WorkerSettings
from model_repository_tools.build import BuildError, build
from model_repository_tools.formats.child import FrameworkProcess
from model_repository_tools.sources.service import ServiceConfig, Target, Versions
from tests.support import commands, models
from tests.support.servables import call_in_this_process, write_servable
from tests.support.settings import worker_settings
from tritongate.commands import serve
from tritongate.commands.services import Reading
from tritongate.commands.triton import WatchedRepository
from tritongate.supervisor.fleet import fleet, sources
from tritongate.supervisor.fleet.builder import Builder
from tritongate.supervisor.fleet.fleet import Fleet
from tritongate.supervisor.fleet.sources import WatchedSource
from tritongate.supervisor.gateway.config import WorkerConfig
from tritongate.supervisor.gateway.tokens import TokenSources
from tritongate.supervisor.process import file_changes
from tritongate.supervisor.triton.reconciler import Reconciler
from tritongate.supervisor.triton.repository import ModelFolder, PrivateRepository, VersionKey
from tritongate_core.errors import TransientError, UserError
from tritongate_core.processes import cuda_environment


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0.0)
    clock.monotonic = lambda: clock.now
    for module in (file_changes, sources, fleet):
        monkeypatch.setattr(module, "time", clock)
    return clock


def watch(source, own_paths=(), **settings):
    return WatchedSource(ServiceConfig("m", str(source), **settings), own_paths)


def settle(clock, poll):
    results = []
    for _ in range(2):
        clock.now += 5
        results.append(poll())
    return any(results)


@pytest.mark.parametrize("source", [".", "servable_config.py", "saved_model.pb"])
def test_our_own_files_inside_a_source_neither_start_nor_hold_up_a_build(source, tmp_path, clock):
    own = [str(tmp_path / "live.jsonl"), str(tmp_path / "builds"), str(tmp_path.parent)]
    watched, built = watch(tmp_path / source, own), []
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
    watched = watch(tmp_path / source)
    watched.include(tmp_path / "model.onnx", [tmp_path / "weights.log", tmp_path / "late"])
    assert not settle(clock, watched.changes.poll)
    for name in ("weights.log", "late"):
        (tmp_path / name).write_text("new")
        assert settle(clock, watched.changes.poll)


def test_other_weights_with_the_same_size_and_mtime_are_a_change(tmp_path, clock):
    def write(weights):
        file.write_text(weights)
        os.utime(file, (0, 0))

    file = tmp_path / "model.onnx"
    write("A")
    watched, first = watch(tmp_path), file.stat().st_ctime_ns
    while file.stat().st_ctime_ns == first:  # The kernel's clock is coarse.
        write("B")
    assert settle(clock, watched.changes.poll)


def test_a_version_that_grows_in_place_is_left_out_until_it_has_long_been_still(tmp_path, clock):
    for version in "12":
        (tmp_path / version).mkdir()
    vocabulary = tmp_path / "2/vocabulary"
    vocabulary.write_text("half")
    watched, builds = watch(tmp_path), {}
    for second in range(1, 60):
        clock.now = second
        if second == 1:
            vocabulary.write_text("half and more")
        if second == 10:
            (tmp_path / "staged").mkdir()
            (tmp_path / "staged/vocabulary").write_text("whole")
            (tmp_path / "staged").rename(tmp_path / "3")
        if watched.changes.poll():
            builds[second] = set(watched.growing)
    assert builds == {3: {2}, 12: {2}, 33: set()}


def test_a_folder_that_is_moved_into_the_place_of_another_has_not_grown(tmp_path, clock):
    for name in ("m/1/weights", "staged/weights", "staged/vocabulary"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    watched = watch(tmp_path / "m")
    (tmp_path / "m/1").rename(tmp_path / "earlier")
    (tmp_path / "staged").rename(tmp_path / "m/1")
    assert (settle(clock, watched.changes.poll), watched.growing) == (True, set())


def test_triton_waits_for_a_copy_into_its_repository_to_end(tmp_path, clock):
    def wanted():
        settle(clock, watched.follow_changes)
        return [key.version for key in reconciler.wanted.versions]

    (tmp_path / "repository/m.1").mkdir(parents=True)
    reconciler = Reconciler(PrivateRepository(tmp_path / "models"), None)
    watched = WatchedRepository(tmp_path / "repository", reconciler)
    (tmp_path / "repository/m.2").mkdir()
    with (tmp_path / "repository/m.2/vocabulary").open("w") as file:
        assert wanted() == [1]
        file.write("half")
    assert [wanted() for _ in range(4)] == [[1], [1], [1], [1, 2]]


class Parts:
    """A fleet of one service, with stand-ins for its builder and for a reconciler that loads everything at once."""

    def __init__(self, folder, build, service=None):
        self.source, self.wanted, self.actual = folder / "source", [], {}
        self.source.mkdir()
        self.service = service or ServiceConfig("m", str(self.source))
        self.gateway = WorkerConfig(worker_settings(starting=["m"]), TokenSources([], [self.service], []), None, folder)
        builder = types.SimpleNamespace(build=build, has_built=bool, release_memory=list, remove=print)
        self.fleet = Fleet(builder, self, self.gateway, ())

    def edit(self, *services):
        settings = types.SimpleNamespace(poll=lambda: True, reading=Reading(services, (), (), frozenset(), ()))
        serve._follow_edits(settings, types.SimpleNamespace(config=self.gateway, host="127.0.0.1"), self.fleet, self)

    def want(self, models):
        self.wanted.append([model.name for model in models])

    def loaded(self):
        return [model(name) for name in self.wanted[-1]] if self.wanted else []

    def is_settled(self, service):
        return True

    def will_retry(self, service=None):
        return False


def model(name):
    return ModelFolder(Path(name), frozenset(), None, None)


def test_a_servable_is_not_built_while_any_version_grows_even_after_an_edit(tmp_path, clock):
    service = ServiceConfig("m", str(write_servable(tmp_path / "m", "", {"1/vocabulary": "a", "2/vocabulary": "a"})))
    builds = iter([[model("m.1")]])
    parts = Parts(tmp_path, lambda *_, is_served: next(builds), service)
    parts.fleet.follow_sources()
    (tmp_path / "m/2/vocabulary").write_text("a b")
    settle(clock, parts.fleet.follow_sources)
    parts.edit(dataclasses.replace(service, concurrency=3))
    assert parts.wanted == [["m.1"]]


def test_a_build_from_a_source_that_changed_meanwhile_is_not_loaded(tmp_path, clock):
    outcomes = iter(["m.1", "m.2", "fails", "m.3"])

    def build(*_, is_served):
        if (outcome := next(outcomes)) in ("m.2", "fails"):
            (parts.source / outcome).touch()
        return BuildError("bad") if outcome == "fails" else [model(outcome)]

    parts = Parts(tmp_path, build)
    parts.fleet.follow_sources()
    (parts.source / "model").touch()
    for _ in range(3):
        settle(clock, parts.fleet.follow_sources)
    assert parts.wanted == [["m.1"], ["m.3"]]


def test_a_build_that_was_killed_is_tried_again_with_a_growing_pause(tmp_path, clock):
    attempts, opened = [], []

    def build(*_, is_served):
        attempts.append(clock.now)
        return [model("m.1")] if len(attempts) == 5 else BuildError("", [TransientError()])

    parts = Parts(tmp_path, build)
    for clock.now in range(60):
        parts.fleet.follow_sources()
        opened += [clock.now] * (not parts.gateway.settings.starting)
        assert parts.fleet.expects_a_model() or parts.wanted
    assert attempts == [0, 1, 3, 7, 15]
    assert (opened[0], parts.wanted) == (3, [["m.1"]])


def test_a_version_whose_build_is_killed_is_passed_over_only_from_the_third_attempt(tmp_path, clock):
    def build(service, *_, is_served):
        killed = BuildError("", [TransientError()], {2: tmp_path})
        return killed if service.versions == Versions() else [model("m.1")]

    parts = Parts(tmp_path, build)
    for clock.now in range(4):
        assert not parts.wanted
        parts.fleet.follow_sources()
    assert parts.wanted == [["m.1"]]


def test_an_edit_that_cannot_be_built_opens_no_service(tmp_path):
    guarded = ServiceConfig("m", "", tokens=("old",))
    parts = Parts(tmp_path, lambda one, *_, is_served: BuildError("") if one.location else [model("m.1")], guarded)
    parts.fleet.follow_sources()
    parts.edit(ServiceConfig("m", "other", declared_open=True))
    parts.fleet.follow_sources()
    assert WorkerSettings.load(tmp_path).service_tokens == {"m": ["old"]}


def test_a_token_is_revoked_even_by_an_edit_that_cannot_be_built(tmp_path):
    parts = Parts(tmp_path, lambda service, *_, is_served: [model("m.1")] if service.name == "m" else BuildError(""))
    parts.fleet.follow_sources()
    parts.edit(dataclasses.replace(parts.service, tokens=("new",)), ServiceConfig("broken", ""))
    assert (WorkerSettings.load(tmp_path).service_tokens, parts.wanted) == ({"m": ["new"]}, [["m.1"]])


def test_a_store_is_listed_at_its_interval_and_may_be_away(clock, monkeypatch):
    def remote_state(_):
        listed.append(clock.now)
        if 20 <= clock.now < 40:
            raise TransientError("the store is away")
        return "version 1" if clock.now < 30 else "version 2"

    monkeypatch.setattr(sources, "remote_state", remote_state)
    monkeypatch.setattr(sources.threading.Thread, "start", sources.threading.Thread.run)
    listed, watched = [], watch("s3://bucket/m", poll_seconds=15)
    watched.start_following()
    changes = []
    for clock.now in range(1, 61):
        changes += [clock.now] * watched.changes.poll()
    assert (listed, changes) == ([0, 15, 30, 45, 60], [47])


def test_a_poll_interval_of_zero_follows_nothing(tmp_path, clock):
    watched = watch(tmp_path, poll_seconds=0)
    (tmp_path / "2").mkdir()
    assert not settle(clock, watched.changes.poll)


def test_an_added_service_is_not_loaded_until_the_workers_hold_its_tokens(tmp_path):
    parts = Parts(tmp_path, lambda service, *_, is_served: [model(f"{service.name}.1")])
    parts.fleet.follow_sources()
    (worker := Counts(tmp_path)).set(SETTINGS_HELD, {(): 0})
    with ThreadPoolExecutor() as pool:
        edit = pool.submit(parts.edit, parts.service, ServiceConfig("new", "", tokens=("s3",)))
        commands.wait_for(lambda: WorkerSettings.load(tmp_path).generation)
        saved, wanted_before = WorkerSettings.load(tmp_path), list(parts.wanted)
        worker.set(SETTINGS_HELD, {(): saved.generation})
        edit.result()
    assert (saved.service_tokens, wanted_before) == ({"new": ["s3"]}, [["m.1"]])
    assert parts.wanted[-1] == ["m.1", "new.1"]


@pytest.mark.parametrize(
    ("versions", "broken", "served", "expected"),
    [
        (Versions(), {4}, (), [3]),
        (Versions(), {3, 4}, (), [2]),
        (Versions(), {1, 2, 3, 4}, (), []),
        (Versions(2), {4}, (), [2, 3]),
        (Versions(None), {2}, (), [1, 3, 4]),
        (Versions(0, (1, 4)), {4}, (), [1]),
        (Versions(0, (4,)), {4}, (), []),
        (Versions(), {4}, (2,), [3]),
        (Versions(), {4}, (4,), []),  # Its files are being replaced, and the loaded ones still answer.
        (Versions(), {4}, (5,), []),
        (Versions(1, (2,)), {2}, (4,), []),
    ],
)
def test_a_fallback_takes_the_newest_good_versions_but_never_steps_back(
    versions, broken, served, expected, tmp_path, monkeypatch
):
    monkeypatch.setattr(FrameworkProcess, "call", call_in_this_process)
    for version in (1, 2, 3, 4):
        file = models.times(tmp_path / f"m/{version}/model.onnx", version)
        if version in broken:
            file.write_text("broken")
    service = ServiceConfig("m", str(tmp_path / "m"), versions=versions)
    parts = Parts(tmp_path, Builder(None, tmp_path, 1 << 20, lambda _: None).build, service)
    parts.want([model(f"m.{version}") for version in served])
    parts.fleet.follow_sources()
    assert [VersionKey.of(name).version for names in parts.wanted[1:] for name in names] == expected


def test_serve_keeps_no_build_in_a_portable_repository_and_changes_nothing_there(tmp_path, monkeypatch):
    monkeypatch.setattr(FrameworkProcess, "call", call_in_this_process)
    service, repository = ServiceConfig("m", str(models.times(tmp_path / "m.onnx", 2))), tmp_path / "portable"
    list(build([service], repository, 1 << 20))
    before, packed = file_changes.snapshot(repository), dataclasses.replace(service, target=Target.TRITONGATE)
    builder = Builder(str(repository), tmp_path, 1 << 20, lambda _: None)
    assert [one.name for one in builder.build(packed, WatchedSource(service), 0, is_served=False)] == ["m.1"]
    builder.remove("m")
    assert file_changes.snapshot(repository) == before


def test_a_built_repository_of_only_servables_counts_as_portable_too(tmp_path, monkeypatch):
    monkeypatch.setattr(FrameworkProcess, "call", call_in_this_process)
    source = "@register.register_method(output_names=['y'])\ndef same(x): return x"
    list(build([ServiceConfig("s", str(write_servable(tmp_path / "s", source)))], tmp_path / "portable", 1 << 20))
    assert Builder(str(tmp_path / "portable"), tmp_path, 1 << 20, print).repository != tmp_path / "portable"


def test_an_empty_token_in_quotes_is_refused(tmp_path):
    (tmp_path / "tokens").write_text('m: ""')
    with pytest.raises(UserError, match="line 1: the token is empty"):
        TokenSources([], [], [tmp_path / "tokens"])


def test_a_service_stays_closed_when_its_token_is_deleted_and_until_it_has_left(tmp_path):
    guarded, bare = ServiceConfig("m", "", tokens=("old",)), ServiceConfig("m", "")
    config = WorkerConfig(worker_settings(), TokenSources([], [guarded], [], all_known=True), None, tmp_path)
    config.set_services([bare], [])
    assert WorkerSettings.load(tmp_path).service_tokens["m"] not in ([], ["old"])
    assert config.is_protected("m")
    config.set_services([], [])
    config.set_services([bare], [])
    assert WorkerSettings.load(tmp_path).service_tokens == {}


def test_the_cusolver_that_pip_installed_is_on_the_library_path_after_the_users_own(tmp_path, monkeypatch):
    (tmp_path / "nvidia/cusolver/lib").mkdir(parents=True)
    monkeypatch.setattr("sys.path", [str(tmp_path)])
    monkeypatch.setenv("LD_LIBRARY_PATH", "/own")
    assert cuda_environment() == {"LD_LIBRARY_PATH": f"/own:{tmp_path}/nvidia/cusolver/lib"}
