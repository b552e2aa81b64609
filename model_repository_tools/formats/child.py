"""Calls a function in another process, so that a model which crashes its framework fails only its own build."""

import contextlib
import gc
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, Any, ParamSpec, Self, TypeVar

from model_repository_tools.sources.service import ServiceConfig
from tritongate_core.errors import TransientError, UserError, shorten
from tritongate_core.processes import describe_exit, spawn

_P = ParamSpec("_P")
_R = TypeVar("_R")
_MAX_RUN_SECONDS = 180
_LARGE_EXPORT_BYTES = 64 << 20
_CRASH_REMEDY = "export it again or, if made-up inputs are the cause, set batching: off and give --warmup"
_LOG_TAIL_BYTES = 64 << 10
# The cause in a fatal line of Abseil, TensorFlow, MindSpore, C++, C or Python. A stack trace often follows it.
_FATAL_LINE = re.compile(
    r"^(?:F\d{4} [^\]\n]*\]|[-\d]+ [:.\d]+ F [^\]\n]*\]|\[CRITICAL\]|  what\(\):|Fatal Python error:"
    r"|(?=.*: Assertion .* failed\.$))\s*(.+)",
    re.MULTILINE,
)
_STACK_LINE = re.compile(r"\s+(@|File |\[\w+\] )|\*\*\* |PC: @")


class ChildDiedError(UserError):
    def __init__(self, how: str, remedy: str) -> None:
        super().__init__(f"the process that opened it {how}; {remedy}")
        self.how = how


class FrameworkProcess:
    """The child starts on the first call. Later calls reuse it, because importing TensorFlow takes seconds."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self._environment = environment or {}
        self._running: tuple[subprocess.Popen[bytes], IO[bytes]] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def call(self, function: Callable[_P, _R], *args: _P.args, **kwargs: _P.kwargs) -> _R:
        process, log = self._running = self._running or _start(self._environment)
        assert process.stdin and process.stdout
        log_start = os.fstat(log.fileno()).st_size
        try:
            pickle.dump((function, args, kwargs), process.stdin)
            process.stdin.flush()
            outcome: _R | UserError = pickle.load(process.stdout)
        except (EOFError, BrokenPipeError):
            error = _explain_exit(process.wait(), log, log_start)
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

    def isolated_if_needed(self, service: ServiceConfig, files: Iterable[Path]) -> AbstractContextManager[object]:
        """Give the block a process of its own if this model would affect others.

        A framework cannot unregister custom ops, and it does not release all the memory of a large model.
        """
        if service.op_libraries or service.packages or sum(file.stat().st_size for file in files) > _LARGE_EXPORT_BYTES:
            self.stop()
            return self
        return contextlib.nullcontext()


@contextlib.contextmanager
def time_limit(seconds: int = _MAX_RUN_SECONDS) -> Iterator[None]:
    """Kill this process, the child, if the block takes longer. Nothing else can interrupt a framework."""
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)


def _explain_exit(code: int, log: IO[bytes], log_start: int) -> UserError:
    """What is in the log before `log_start` is from earlier calls, and so about other models."""
    if code == -signal.SIGALRM:
        return UserError(
            f"a trial run did not end within {_MAX_RUN_SECONDS} s; "
            "set batching: off, and give a real request with --warmup"
        )
    log.seek(max(log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES, log_start))
    printed = log.read().decode(errors="replace")
    lines = [line for line in printed.splitlines() if line.strip() and not _STACK_LINE.match(line)]
    last = shorten(next(iter(_FATAL_LINE.findall(printed) or lines[-1:]), "").strip(), 500)
    how = describe_exit(code) + (f" after printing {last!r}" if last else "")
    if -code in (signal.SIGKILL, signal.SIGTERM):  # These come from outside. A crash has another signal.
        return TransientError(f"the process that opened it {how}; check that this machine has the memory for it")
    return ChildDiedError(how, _CRASH_REMEDY)


def _start(environment: Mapping[str, str]) -> tuple[subprocess.Popen[bytes], IO[bytes]]:
    log = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the process
    command = [sys.executable, "-P", "-c", f"import {__name__} as child; child.serve()"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
    return spawn(command, environment, on_orphan=signal.SIGKILL, **pipes), log


def serve() -> None:
    calls, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a framework prints must not get into the replies.
    sys.stdin = None  # A servable's `input()` would wait on the parent's calls for ever.
    while True:
        function, args, kwargs = pickle.load(calls)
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
        gc.collect()  # A framework's session holds its weights until it is collected.
