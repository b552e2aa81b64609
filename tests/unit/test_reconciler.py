"""What is loaded and unloaded when: the rule as a table, and the reconciler in front of a stand-in for Triton."""

import asyncio
import contextlib
import json
import os
import shutil
import types
from pathlib import Path

import pytest
from tritonclient.grpc import model_config_pb2

from tritongate.supervisor.process import children
from tritongate.supervisor.triton import lifecycle, reconciler, server
from tritongate.supervisor.triton.repository import ModelFolder, PrivateRepository, VersionKey, read_models
from tritongate.supervisor.triton.server import TritonLoadError
from tritongate.supervisor.triton.states import Action, Failure, Record, State, Wanted, next_action
from tritongate_core.errors import UserError
from tritongate_core.manifest import Manifest, Method, Policy, SignatureSpec

NOW = 100


def manifest(version, names, **more):
    return Manifest("s", version, (SignatureSpec({}, (), ()),), None, names, **more)


def version(name, files="", **more):
    described = manifest(1, (name,), **more)
    return (ModelFolder(Path(name), frozenset([files]), model_config_pb2.ModelConfig(), described),)


M1, M1_NEW, M2, M3 = version("m.1"), version("m.1", "other files"), version("m.2"), version("m.3")
RENAMED, THEIRS, CALLER = version("renamed.1"), version("theirs"), version("caller.1", requires=("theirs",))
M3_BY_NAME = version("m.3", "labelled", policy=Policy(only_by_name=True))


def serving(models, **more):
    return models, Record(State.SERVING, models, **more)


def being(state, models, loaded=()):
    return models, Record(state, loaded)


def failed(models, **more):
    return models, Record(failure=Failure(models, **more))


TABLE = {
    "a new version loads": (M2, [M2], [serving(M1)], Action.LOAD),
    "a served version is left alone": (M1, [M1], [serving(M1)], Action.WAIT),
    "a load is not started twice": (M2, [M2], [being(State.LOADING, M2)], Action.WAIT),
    "other files under the same number load": (M1, [M1_NEW], [serving(M1)], Action.LOAD),
    "the old version serves while the new one loads": (M1, [M2], [serving(M1), being(State.LOADING, M2)], Action.WAIT),
    "the old version retires once the new one serves": (M1, [M2], [serving(M1), serving(M2)], Action.RETIRE),
    "the old version serves on if the new one fails": (M1, [M2], [serving(M1), failed(M2)], Action.WAIT),
    "a rollback waits for the older version": (M2, [M1], [serving(M2)], Action.WAIT),
    "a rollback retires the newer version": (M2, [M1], [serving(M1), serving(M2)], Action.RETIRE),
    "a rollback waits for its own files": (M2, [M1_NEW], [serving(M1), serving(M2)], Action.WAIT),
    "a label waits for the pin to move": (M3, [M2, M3_BY_NAME], [serving(M3)], Action.WAIT),
    "a label follows once the pin has moved": (M3, [M2, M3_BY_NAME], [serving(M2), serving(M3)], Action.LOAD),
    "a label replaces no pin": (M1, [M2, M3_BY_NAME], [serving(M1), failed(M2), serving(M3_BY_NAME)], Action.WAIT),
    "a canary keeps its old version": (M1, [M1, M2], [serving(M1), serving(M2)], Action.WAIT),
    "a canary's new side is replaced": (M2, [M1, M3], [serving(M1), serving(M2), serving(M3)], Action.RETIRE),
    "a broken older version holds up nothing": (M2, [M1, M3], [failed(M1), serving(M2), serving(M3)], Action.RETIRE),
    "a version that is held, and so not wanted, is not loaded": (M2, [M1], [serving(M1)], Action.FORGET),
    "a failure is final for the same files": (M1, [M1], [failed(M1)], Action.WAIT),
    "a failure is not held against other files": (M1, [M1_NEW], [failed(M1)], Action.LOAD),
    "a killed load waits for its pause": (M1, [M1], [failed(M1, retry_at=NOW + 1)], Action.WAIT),
    "a killed load is tried again": (M1, [M1], [failed(M1, retry_at=NOW)], Action.LOAD),
    "a version that crashed Triton loads alone": (
        M1,
        [M1, RENAMED],
        [failed(M1, retry_at=NOW, crashed_triton=True), being(State.LOADING, RENAMED)],
        Action.WAIT,
    ),
    "a dead model loads again": (M1, [M1], [being(State.DOWN, M1, M1)], Action.RELOAD),
    "a dead model loads again while it is needed": (M1, [M2], [being(State.DOWN, M1, M1), failed(M2)], Action.RELOAD),
    "a dead model gives way to new files": (M1, [M1_NEW], [being(State.DOWN, M1, M1)], Action.LOAD),
    "a retiring version is not loaded meanwhile": (M1, [M1], [being(State.RETIRING, M1)], Action.WAIT),
    "a removed service retires": (M1, [], [serving(M1)], Action.RETIRE),
    "a removed service waits for its successor": (M1, [RENAMED], [serving(M1), failed(RENAMED)], Action.WAIT),
    "a removed service gives way to its successor": (M1, [RENAMED], [serving(M1), serving(RENAMED)], Action.RETIRE),
    "a servable waits for the model that it calls": (CALLER, [CALLER, THEIRS], [], Action.WAIT),
    "a servable follows the model that it calls": (CALLER, [CALLER, THEIRS], [serving(THEIRS)], Action.LOAD),
    "a model stays while a servable calls it": (THEIRS, [CALLER], [serving(THEIRS), serving(CALLER)], Action.WAIT),
    "what is neither wanted nor loaded is forgotten": (M2, [M1], [serving(M1), failed(M2)], Action.FORGET),
}


@pytest.mark.parametrize(("subject", "wanted", "actual", "expected"), TABLE.values(), ids=TABLE)
def test_the_next_action_follows_from_what_is_wanted_and_what_is_actual(subject, wanted, actual, expected):
    wanted = Wanted({models[0].key: models for models in wanted}, successors=frozenset(["renamed."]))
    actual = {models[0].key: record for models, record in actual}
    assert next_action(subject[0].key, wanted, actual, NOW) is expected


def test_the_pause_before_a_retry_grows_to_five_minutes():
    assert [children.retry_pause(attempts) for attempts in (1, 2, 3, 9, 10, 10_000)] == [1, 2, 4, 256, 300, 300]


class Bench:
    """Stands in for Triton and the gateways, and notes what it is told. A model's file says how its load ends."""

    leaked_models = 0

    def __init__(self, folder, caplog):
        self.repository, self.calls, self.kills, self._caplog = folder / "repository", [], 0, caplog
        self.private = PrivateRepository(folder / "models")
        self.reconciler = reconciler.Reconciler(self.private, self)

    async def load(self, model, urgent=False):
        content = (self.private.path / model.name / "1/model").read_text()
        await asyncio.sleep(0)
        if content == "fatal":
            raise UserError("Triton was killed by SIGSEGV")
        if content == "bad":
            raise TritonLoadError(model.name, "it is bad")
        if content == "killed" and self.kills:
            self.kills -= 1
            raise TritonLoadError(model.name, f"Stub process '{model.name}_0_0' is not healthy.")
        self.calls.append(f"+{model.name}={content}")
        return []

    async def unload(self, name):
        self.calls.append(f"-{name}")

    def connected(self):
        return contextlib.nullcontext(lambda: None)

    def open_service(self, service):
        pass

    async def catch_up(self):
        self.calls.append("gateways know")

    def put(self, version, requires=(), **contents):
        names = tuple(f"s.{version}.{name}" for name in contents)
        for name, content in zip(names, contents.values(), strict=True):
            methods = {"m": Method((), ())} if name.endswith("servable") else {}
            text = json.dumps(manifest(version, names, methods=methods, requires=requires).dumps())
            self.put_plain(name, content, f'parameters {{key: "tritongate" value {{string_value: {text}}}}}')

    def put_plain(self, name, content, config=""):
        (self.repository / name / "1").mkdir(parents=True, exist_ok=True)
        (self.repository / name / "1/model").write_text(content)
        (self.repository / name / "config.pbtxt").write_text(config)

    def remove(self, pattern):
        for folder in self.repository.glob(pattern):
            shutil.rmtree(folder)

    def update(self):
        """Starts a Triton, and runs until nothing is left to do. Returns the calls after its start, and the errors."""

        def is_idle():
            wanted, actual = self.reconciler.wanted, self.reconciler.actual
            actions = {next_action(key, wanted, actual, 0) for key in {**wanted.versions, **actual}}
            resting = all(record.state in (State.ABSENT, State.SERVING) for record in actual.values())
            return actions <= {Action.WAIT} and resting and self.reconciler.is_settled()

        async def run():
            ready = asyncio.Event()
            async with asyncio.TaskGroup() as tasks:
                task = tasks.create_task(self.reconciler.run(self, ready.set))
                await ready.wait()
                self.restored, self.calls = self.calls, []
                self.reconciler.want(read_models(self.repository))
                while not is_idle():
                    await asyncio.sleep(0)
                task.cancel()

        self._caplog.clear()
        self.calls = []
        asyncio.run(run())
        return self.calls, [record.getMessage() for record in self._caplog.records if record.levelname == "ERROR"]

    def loaded(self):
        return {model.name for model in self.reconciler.loaded()}


@pytest.fixture
def bench(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(reconciler, "_STEP_SECONDS", 0)
    monkeypatch.setattr(children, "retry_pause", lambda _: 0)
    monkeypatch.setattr(children, "CHECK_SECONDS", 600)  # The stand-in's models have no process to check.
    monkeypatch.setattr(reconciler._log, "handlers", [caplog.handler])
    monkeypatch.setattr(reconciler._log, "propagate", False)
    bench = Bench(tmp_path, caplog)
    bench.put(1, servable="old", weights="old")
    assert bench.update() == (["+s.1.weights=old", "+s.1.servable=old"], [])
    return bench


RELEASE = ["gateways know", "-s.1.servable", "-s.1.weights"]
STAYS = "did not load, so its service stays as it was"


def test_a_servable_is_loaded_after_its_models_and_unloaded_before_them_once_the_gateways_know(bench):
    bench.remove("s.1.*")
    bench.put(2, servable="new", weights="new")
    assert bench.update() == (["+s.2.weights=new", "+s.2.servable=new", *RELEASE], [])
    assert set(os.listdir(bench.private.path)) == {"s.2.weights", "s.2.servable"}
    assert len(list(bench.private.path.parent.glob("model-*"))) == 2
    assert list(bench.reconciler.actual) == [VersionKey("s.", 2)]


def test_a_version_loads_as_a_whole_and_is_tried_again_only_once_it_changes(bench):
    bench.remove("s.1.*")
    bench.put(2, servable="bad", weights="new")
    assert bench.update() == (["+s.2.weights=new", "-s.2.weights"], [f"s.2.servable {STAYS}: it is bad"])
    assert bench.update() == ([], [])
    (bench.repository / "s.2.servable/1/model").write_text("mended")
    assert bench.update()[0] == ["+s.2.weights=new", "+s.2.servable=mended", *RELEASE]


def test_a_version_that_is_changed_in_place_and_fails_gets_all_its_old_files_back(bench):
    bench.put(1, servable="bad", weights="newer")
    assert bench.update() == (["+s.1.weights=newer", "+s.1.weights=old"], [f"s.1.servable {STAYS}: it is bad"])
    assert [path.read_text() for path in bench.private.path.glob("*/1/model")] == ["old", "old"]


def test_a_load_that_was_killed_is_tried_again(bench):
    bench.remove("s.1.*")
    bench.put(2, weights="killed")
    bench.kills = 2
    calls, errors = bench.update()
    assert calls == ["+s.2.weights=killed", *RELEASE]
    assert ["trying again" in error for error in errors] == [True, True]


@pytest.mark.parametrize("dead", [2, 3])
def test_a_dead_version_is_not_unloaded_while_the_gateways_would_give_its_calls_to_another(bench, dead):
    bench.remove("s.1.*")
    for number in (2, 3):
        bench.put(number, weights="new")
    bench.update()
    bench.calls = []
    del bench.reconciler._models._processes[f"s.{dead}.weights"]
    asyncio.run(bench.reconciler._reload(VersionKey("s.", dead)))
    assert bench.calls == [f"+s.{dead}.weights=new"]


def test_a_version_that_crashes_triton_is_given_up_and_the_others_load(bench):
    bench.remove("s.1.*")
    bench.put(2, weights="fatal")
    bench.put_plain("theirs", "plan")
    for _ in range(3):
        with pytest.raises(ExceptionGroup):
            bench.update()
    assert bench.update()[1] == [f"s.2.weights {STAYS}: Triton died meanwhile"]
    assert bench.loaded() == {"s.1.weights", "s.1.servable", "theirs"}
    bench.put(2, weights="mended")
    assert bench.update()[0][0] == "+s.2.weights=mended"


def test_a_version_whose_other_files_crash_triton_is_restored_from_its_old_ones(bench):
    bench.put(1, servable="fatal", weights="newer")
    with pytest.raises(ExceptionGroup):
        bench.update()
    bench.put(1, servable="mended", weights="newer")
    bench.reconciler.want(bench.reconciler.loaded())
    bench.update()
    assert bench.restored == ["+s.1.weights=old", "+s.1.servable=old"]


def test_a_packed_version_that_does_not_load_leaves_the_old_one_loaded(bench):
    bench.remove("s.1.*")
    bench.put_plain("s.2", "bad")
    assert bench.update() == ([], [f"s.2 {STAYS}: it is bad"])


def test_half_of_a_version_is_not_loaded(bench):
    bench.put(2, servable="new", weights="new")
    bench.remove("s.[12].weights")
    bench.remove("s.1.*")
    calls, (error,) = bench.update()
    assert calls == []
    assert "also needs s.2.weights" in error


def test_a_servable_waits_for_a_model_that_it_requires_and_keeps_it_loaded(bench):
    bench.put(2, requires=("theirs",), servable="new")
    assert "it calls theirs, which is not loaded" in bench.update()[1][0]
    bench.put_plain("theirs", "plan")
    assert bench.update() == (["+theirs=plan", "+s.2.servable=new"], [])
    bench.remove("theirs")
    assert bench.update() == ([], [])


def test_start_up_gives_up_if_triton_cannot_be_reached(tmp_path, monkeypatch):
    attempts = []

    def connected():
        attempts.append(1)
        raise UserError("the proxy exited")

    triton = types.SimpleNamespace(monitor=lambda: asyncio.sleep(60))
    monkeypatch.setattr(server, "running", lambda *_: contextlib.nullcontext(triton))
    monkeypatch.setattr(children.Backoff, "next_delay", lambda _: 0)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    gateways, setup = (
        types.SimpleNamespace(connected=connected),
        types.SimpleNamespace(workspace=children.Workspace(tmp_path, None, None)),
    )
    keeper = reconciler.Reconciler(PrivateRepository(tmp_path / "models"), gateways)
    with pytest.raises(UserError, match="the proxy exited"), lifecycle.running(setup, keeper):
        pass
    assert len(attempts) == 3
