"""Calls a function in another process, so that a model which crashes its framework fails only its own build."""

from __future__ import annotations

import contextlib
import gc
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any, ParamSpec, TypeVar

from tritongate_core.errors import UserError
from tritongate_core.processes import describe_exit, spawn

_P = ParamSpec("_P")
_R = TypeVar("_R")
_RUN_SECONDS = 180


class ChildDiedError(UserError):
    def __init__(self, how: str, remedy: str) -> None:
        super().__init__(f"the process that opened it {how}; {remedy}")
        self.how = how


class FrameworkProcess:
    """Starts on the first call and serves the later ones, because importing TensorFlow takes seconds."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self._environment = environment or {}
        self._running: tuple[subprocess.Popen[bytes], IO[bytes]] | None = None

    def call(self, function: Callable[_P, _R], *args: _P.args, **kwargs: _P.kwargs) -> _R:
        process, log = self._running = self._running or _start(self._environment)
        assert process.stdin and process.stdout
        try:
            pickle.dump((function, args, kwargs), process.stdin)
            process.stdin.flush()
            outcome: _R | UserError = pickle.load(process.stdout)
        except (EOFError, BrokenPipeError):
            error = _explain(process.wait(), log)
            self.stop()
            raise error from None
        if isinstance(outcome, UserError):
            raise outcome
        return outcome

    def stop(self) -> None:
        if self._running:
            process, log = self._running
            self._running = None
            with log, contextlib.suppress(BrokenPipeError), process:
                process.kill()


@contextlib.contextmanager
def time_limit(seconds: int = _RUN_SECONDS) -> Iterator[None]:
    """For use in the child, which dies if the block takes longer."""
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)


def _explain(code: int, log: IO[bytes]) -> UserError:
    if code == -signal.SIGALRM:
        return UserError(
            f"a trial run did not end within {_RUN_SECONDS} s; set batching: off, and give a real request with --warmup"
        )
    log.seek(max(log.seek(0, os.SEEK_END) - 1000, 0))
    last = log.read().decode(errors="replace").strip().rpartition("\n")[2]
    remedy = "check that this machine has the memory for it" if code == -signal.SIGKILL else "export it again"
    return ChildDiedError(describe_exit(code) + (f" after printing {last!r}" if last else ""), remedy)


def _start(environment: Mapping[str, str]) -> tuple[subprocess.Popen[bytes], IO[bytes]]:
    log = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the process
    command = [sys.executable, "-P", "-c", f"import {__name__} as child; child.serve()"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
    return spawn(command, environment, on_orphan=signal.SIGKILL, **pipes), log


def serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a framework prints must not get into the replies.
    while True:
        function, args, kwargs = pickle.load(sys.stdin.buffer)
        try:
            outcome: Any = function(*args, **kwargs)
        except UserError as error:
            outcome = UserError(str(error))
        except OSError as error:
            outcome = UserError(f"{error}; check the files' permissions and the free space")
        except Exception as error:
            outcome = UserError(f"it could not be opened ({type(error).__name__}: {error}); check the export")
        pickle.dump(outcome, replies)
        replies.flush()
        gc.collect()  # A session keeps its weights until it is collected.
