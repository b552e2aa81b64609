"""The supervisor's decisions: when files have settled, what is loaded in which order, and when to try again."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import sys
import types

import pytest

from model_repository_tools.repository.writer import is_being_written, open_repository
from tritongate.supervisor.process import children, file_changes
from tritongate.supervisor.triton import lifecycle, server, updates
from tritongate.supervisor.triton.incidents import Incidents
from tritongate.supervisor.triton.models import LoadedModels
from tritongate.supervisor.triton.repository import PrivateRepository, read_models
from tritongate.supervisor.triton.server import TritonLoadError
from tritongate_core.errors import UserError
from tritongate_core.manifest import Manifest, Method, SignatureSpec


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0.0)
    clock.monotonic = lambda: clock.now
    for module in (file_changes, children):
        monkeypatch.setattr(module, "time", clock)
    return clock


def test_a_change_is_reported_once_and_only_when_the_writing_has_stopped(tmp_path, clock):
    (tmp_path / "loop").symlink_to(tmp_path)
    watched, reports = file_changes.ChangeDetector(lambda: file_changes.snapshot(tmp_path), 2), []
    for second in range(1, 9):
        clock.now = second
        if second <= 4:
            (tmp_path / "model").write_text("x" * second)
        reports += [second] * watched.poll()
    assert reports == [6]


def test_restarts_slow_down_and_start_afresh_after_a_quiet_minute(clock):
    backoff = children.Backoff()
    assert [backoff.next_delay() for _ in range(7)] == [0, 1, 2, 4, 8, 10, 10]
    clock.now += 61
    assert backoff.next_delay() == 0


def test_a_child_is_killed_only_if_it_stays_stopped():
    def check_often(times):
        for _ in range(times):
            child.kill_if_frozen()

    command = [sys.executable, "-S", "-c", "import time; time.sleep(600)"]
    with children.open_workspace() as workspace, workspace.run("It", command, {}) as child:
        for number, times in ((signal.SIGSTOP, children.MAX_STOPPED_CHECKS - 1), (signal.SIGCONT, 100)):
            child.process.send_signal(number)
            os.waitid(os.P_PID, child.process.pid, os.WSTOPPED | os.WCONTINUED | os.WNOWAIT)
            check_often(times)
            child.check()
        child.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, child.process.pid, os.WSTOPPED | os.WNOWAIT)
        check_often(children.MAX_STOPPED_CHECKS)
        assert child.process.wait(30) == -signal.SIGKILL


def test_a_build_shows_while_it_lasts(tmp_path):
    with open_repository(tmp_path / "repository"):
        assert is_being_written(tmp_path / "repository")
    assert not is_being_written(tmp_path / "repository")


class Bench:
    """Stands in for Triton, and notes what it is told. A model whose file says "bad" does not load."""

    def __init__(self, folder):
        self.repository, self.calls = folder / "repository", []
        self.private = PrivateRepository(folder)
        self.models = LoadedModels(self.private, Incidents(folder))
        self.updater = updates.Updater(self.private, self.models)

    async def load(self, name, urgent=False):
        content = (self.private.path / name / "1/model").read_text()
        await asyncio.sleep(0.02)
        if content == "fatal":
            raise UserError("Triton was killed by SIGSEGV")
        if content == "bad":
            raise TritonLoadError("it is bad")
        self.calls.append(f"+{name}={content}")
        return []

    async def unload(self, name):
        self.calls.append(f"-{name}")

    def record_leaked_model(self):
        pass

    def put(self, version, requires=(), **contents):
        names = tuple(f"s.{version}.{name}" for name in contents)
        for name, content in zip(names, contents.values(), strict=True):
            methods = {"m": Method((), ())} if name.endswith("servable") else {}
            signatures = (SignatureSpec({}, (), ()),)
            manifest = Manifest("s", version, signatures, None, names, methods=methods, requires=requires).dumps()
            self.put_plain(
                name, content, f'parameters {{key: "tritongate" value {{string_value: {json.dumps(manifest)}}}}}'
            )

    def put_plain(self, name, content, config=""):
        (self.repository / name / "1").mkdir(parents=True, exist_ok=True)
        (self.repository / name / "1/model").write_text(content)
        (self.repository / name / "config.pbtxt").write_text(config)

    def remove(self, pattern):
        for folder in self.repository.glob(pattern):
            shutil.rmtree(folder)

    def update(self):
        async def run():
            await self.models.restore(self)
            self.calls = []
            found = read_models(self.repository)
            failures = await self.updater.load(found)
            await self.updater.unload_removed(found)
            return self.calls, failures

        return asyncio.run(run())


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setattr(updates, "_UNLOAD_DELAY_SECONDS", 0)
    bench = Bench(tmp_path)
    bench.put(1, servable="old", weights="old")
    assert bench.update() == (["+s.1.weights=old", "+s.1.servable=old"], {})
    return bench


def test_a_servable_is_loaded_after_its_models_and_unloaded_before_them(bench):
    bench.remove("s.1.*")
    bench.put(2, servable="new", weights="new")
    assert bench.update() == (["+s.2.weights=new", "+s.2.servable=new", "-s.1.servable", "-s.1.weights"], {})
    assert bench.private.names() == {"s.2.weights", "s.2.servable"}


def test_a_version_loads_as_a_whole_and_is_tried_again_only_once_it_changes(bench):
    bench.remove("s.1.*")
    bench.put(2, servable="bad", weights="new")
    assert bench.update() == (["+s.2.weights=new", "-s.2.weights"], {"s.2.servable": "it is bad"})
    assert bench.update() == ([], {})
    (bench.repository / "s.2.servable/1/model").write_text("mended")
    assert bench.update()[0] == ["+s.2.weights=new", "+s.2.servable=mended", "-s.1.servable", "-s.1.weights"]


def test_a_version_that_is_changed_in_place_and_fails_gets_all_its_old_files_back(bench):
    bench.put(1, servable="bad", weights="newer")
    assert bench.update() == (["+s.1.weights=newer", "+s.1.weights=old"], {"s.1.servable": "it is bad"})
    assert [path.read_text() for path in bench.private.path.glob("*/1/model")] == ["old", "old"]


def test_a_version_that_crashes_triton_is_given_up_and_the_others_load(bench):
    bench.remove("s.1.*")
    bench.put(2, weights="fatal")
    bench.put_plain("theirs", "plan")
    for _ in range(3):
        with pytest.raises((ExceptionGroup, UserError)):
            bench.update()
    assert "Triton died 3 times" in bench.update()[1]["s.2.weights"]
    assert bench.update() == ([], {})
    assert bench.models.served.keys() == {"s.1.weights", "s.1.servable", "theirs"}
    bench.put(2, weights="mended")
    assert bench.update()[0][0] == "+s.2.weights=mended"


def test_start_up_gives_up_if_triton_cannot_be_exposed(tmp_path, monkeypatch):
    attempts = []

    def expose():
        attempts.append(1)
        raise UserError("the proxy exited")

    triton = types.SimpleNamespace(monitor=lambda: asyncio.sleep(60), leaked_models=0)
    monkeypatch.setattr(server, "running", lambda *_: contextlib.nullcontext(triton))
    monkeypatch.setattr(children.Backoff, "next_delay", lambda _: 0)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    repository = lifecycle.WatchedRepository(tmp_path / "repository", tmp_path, expose)
    with pytest.raises(UserError, match="the proxy exited"), lifecycle.running(None, repository):
        pass
    assert len(attempts) == 3


def test_a_packed_version_that_does_not_load_leaves_the_old_one_loaded(bench):
    bench.remove("s.1.*")
    bench.put_plain("s.2", "bad")
    assert bench.update() == ([], {"s.2": "it is bad"})


def test_half_of_a_version_is_not_loaded(bench):
    bench.put(2, servable="new", weights="new")
    bench.remove("s.[12].weights")
    bench.remove("s.1.*")
    calls, failures = bench.update()
    assert calls == []
    assert "also needs s.2.weights" in failures["s.2.servable"]


def test_a_servable_waits_for_a_model_that_it_requires_and_keeps_it_loaded(bench):
    bench.put(2, requires=("theirs",), servable="new")
    assert "it calls theirs, which is not loaded" in bench.update()[1]["s.2.servable"]
    bench.put_plain("theirs", "plan")
    assert bench.update() == (["+theirs=plan", "+s.2.servable=new"], {})
    bench.remove("theirs")
    assert bench.update() == ([], {})
