"""Starts, checks and stops long-running child processes."""

import contextlib
import fcntl
import logging
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NoReturn

from tritongate.supervisor.process import cleanup, preflight, signals
from tritongate_core.errors import UserError
from tritongate_core.processes import describe_exit, spawn

Check = Callable[[], None]
"""Raises if something that runs in the background has failed permanently."""

WAIT_STEP_SECONDS = 0.05
CHECK_SECONDS = 0.2
"""The interval between two checks of a running process."""
MAX_STOPPED_CHECKS = 25
"""A process that is stopped, as by SIGSTOP, for this many checks in a row is frozen, and is killed.

The limit counts checks rather than seconds, so that suspending the whole machine kills nothing.
"""

_log = logging.getLogger(__name__)
_LOG_TAIL_BYTES = 1 << 16
_MAX_BACKOFF_SECONDS = 10
_BACKOFF_RESET_SECONDS = 60
_MAX_RETRY_PAUSE_SECONDS = 300


class Child:
    def __init__(self, name: str, process: subprocess.Popen[bytes], log: Path | None) -> None:
        self.process = process
        self._name = name
        self._log = log
        self._stopped_checks = 0

    def check(self) -> None:
        """Raise if the process has exited."""
        if (code := self.process.poll()) is not None:
            lines = self.log_tail()[-8:] if code != -signal.SIGKILL else []  # A log cannot explain a SIGKILL.
            raise UserError("\n  ".join([f"{self._name} {describe_exit(code)}", *(line[:250] for line in lines)]))

    def kill_if_frozen(self) -> None:
        """Call this every CHECK_SECONDS."""
        if sys.platform == "linux" and self.process.poll() is None:
            # WNOWAIT only peeks, which leaves the exit status for `poll`.
            state = os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT)
            self._stopped_checks = self._stopped_checks + 1 if state and state.si_code == os.CLD_STOPPED else 0
            if self._stopped_checks >= MAX_STOPPED_CHECKS:
                self.process.kill()

    def log_tail(self) -> list[str]:
        if not self._log or not self._log.is_file():
            return []
        with self._log.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES, 0))
            return file.read().decode(errors="replace").splitlines()


@dataclass(frozen=True)
class Workspace:
    """One command's child processes and temporary files. They are removed when it ends, even by SIGKILL."""

    folder: Path
    """A private folder for sockets, settings, logs and repositories."""
    shm_prefix: Path
    """The prefix of our files in /dev/shm."""
    _cleanup_pipe: IO[bytes]

    @contextlib.contextmanager
    def run(
        self, name: str, command: Sequence[str], environment: Mapping[str, str], log: Path | None = None, grace: int = 5
    ) -> Iterator[Child]:
        """Start a child. On exit, send it SIGTERM, wait up to `grace` seconds, then kill its whole process group."""
        try:
            with _open_log(log) if log else contextlib.nullcontext() as output:
                # The listener imports from its working directory, so that must not be the user's.
                # The child ignores SIGPIPE and SIGXFSZ as Python does, so that a log it cannot write does not kill it.
                options = {"cwd": "/", "stdout": output, "stderr": output, "restore_signals": False}
                process = spawn(command, environment, on_orphan=signal.SIGKILL, **options)
        except OSError as error:
            raise UserError(f"{name} cannot be started ({error}); check the installation and free memory") from None
        try:
            self._notify_cleanup(f"+{process.pid}")
            yield Child(name, process, log)
        finally:
            process.terminate()
            wait_until(lambda: process.poll() is not None or signals.is_stop_forced(), grace)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            self._notify_cleanup(f"-{process.pid}")

    def _notify_cleanup(self, line: str) -> None:
        with contextlib.suppress(BrokenPipeError):  # Serving goes on even if the clean-up process has died.
            self._cleanup_pipe.write(f"{line}\n".encode())


def _open_log(log: Path) -> IO[bytes]:
    try:
        return log.open("ab")
    except OSError as error:
        _log.warning("cannot write to %s, so that log is lost: %s", log, error.strerror)
        return open(os.devnull, "wb")


@contextlib.contextmanager
def open_workspace(*, runs_triton: bool = True) -> Iterator[Workspace]:
    parent = preflight.check_temp_folder(runs_triton=runs_triton)
    if runs_triton:
        preflight.check_system_temp()
        preflight.check_shared_memory()
    shm_prefix = preflight.SHARED_MEMORY / f"tritongate_{os.getpid()}_{secrets.token_hex(4)}_"
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="tritongate-", dir=parent))
        lock = os.open(folder, os.O_RDONLY)
        stack.callback(os.close, lock)
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_SH)  # systemd's periodic clean-up of /tmp skips a locked folder.
        command = [sys.executable, "-I", "-S", cleanup.__file__, folder, str(shm_prefix)]
        process = stack.enter_context(spawn(command, {}, on_orphan=None, cwd="/", stdin=subprocess.PIPE, bufsize=0))
        assert process.stdin
        yield Workspace(Path(folder), shm_prefix, process.stdin)


@contextlib.contextmanager
def in_background(*jobs: Callable[[threading.Event], None]) -> Iterator[Check]:
    """Run each job in a thread, and yield a check that raises a job's error. On exit, set their event and wait.

    A job must stop its own children before it returns, since the kernel kills them when its thread ends.
    """
    stop = threading.Event()
    with ThreadPoolExecutor(len(jobs)) as pool:
        try:
            outcomes = [pool.submit(job, stop) for job in jobs]
            yield lambda: next((outcome.result() for outcome in outcomes if outcome.done()), None)
        finally:
            stop.set()


class Backoff:
    """Exponential backoff. The first restart is immediate, and so is one after a minute without failures."""

    def __init__(self) -> None:
        self._failures = 0
        self._failed_at = float("-inf")

    def next_delay(self) -> float:
        now = time.monotonic()
        self._failures = self._failures + 1 if now - self._failed_at < _BACKOFF_RESET_SECONDS else 0
        self._failed_at = now
        return min(retry_pause(self._failures), _MAX_BACKOFF_SECONDS) if self._failures else 0


def retry_pause(attempts: int) -> float:
    """The seconds before a build or a load is tried again, after it was cut short this many times in a row."""
    return min(2.0 ** min(attempts - 1, 10), _MAX_RETRY_PAUSE_SECONDS)


def wait_until(condition: Callable[[], object], seconds: float | None = None, check: Check = lambda: None) -> bool:
    started = time.monotonic()
    while not condition():
        check()
        if seconds is not None and time.monotonic() - started > seconds:
            return False
        time.sleep(WAIT_STEP_SECONDS)
    return True


def check_forever(*checks: Check) -> NoReturn:
    while True:
        for check in checks:
            check()
        time.sleep(CHECK_SECONDS)
