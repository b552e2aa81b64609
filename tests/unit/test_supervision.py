"""The supervisor's decisions: when files have settled, and when to restart or kill a process."""

import os
import signal
import sys
import types

import pytest

from model_repository_tools.repository.writer import is_being_written, open_repository
from tritongate.supervisor.process import children, file_changes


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
