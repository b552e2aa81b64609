"""The life of a long-running child process."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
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

from tritongate.supervisor.process import janitor, stopping
from tritongate_core.errors import UserError
from tritongate_core.processes import describe_exit, spawn

Check = Callable[[], None]
"""Raises if something that runs in the background has failed for good."""

POLL_SECONDS = 0.05

_LONGEST_TEMP_FOLDER = 60  # A Unix socket's whole path must fit in 107 bytes.
_LOG_TAIL_BYTES = 1 << 16
_LONGEST_DELAY_SECONDS = 10
_RECOVERED_SECONDS = 60


@dataclass(frozen=True)
class Child:
    name: str
    process: subprocess.Popen[bytes]
    log: Path | None

    def check(self) -> None:
        """Raise if it has ended."""
        if (code := self.process.poll()) is not None:
            lines = self.last_lines()[-8:] if code != -signal.SIGKILL else []  # That one comes from outside.
            raise UserError("\n  ".join([f"{self.name} {describe_exit(code)}", *(line[:250] for line in lines)]))

    def last_lines(self) -> list[str]:
        if not self.log or not self.log.is_file():
            return []
        with self.log.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES, 0))
            return file.read().decode(errors="replace").splitlines()


@dataclass(frozen=True)
class Run:
    """What one command owns. All of it goes when the command ends, even by SIGKILL."""

    folder: Path
    """Private: for sockets, settings, logs and repositories."""
    shared_memory: Path
    """What the names of our files in /dev/shm start with."""
    _janitor: IO[bytes]

    @contextlib.contextmanager
    def child(
        self, name: str, command: Sequence[str], environment: Mapping[str, str], log: Path | None, grace: float
    ) -> Iterator[Child]:
        """On leaving: SIGTERM, up to `grace` seconds, then SIGKILL for it and for all that it started."""
        try:
            with log.open("ab") if log else contextlib.nullcontext() as output:
                # Not in the user's folder: the listener imports from where it runs.
                process = spawn(command, environment, on_orphan=signal.SIGKILL, cwd="/", stdout=output, stderr=output)
        except OSError as error:
            raise UserError(f"{name} cannot be started ({error}); check the installation and free memory") from None
        try:
            self._tell(f"+{process.pid}")
            yield Child(name, process, log)
        finally:
            process.terminate()
            wait_until(lambda: process.poll() is not None or stopping.hurry.is_set(), grace)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            self._tell(f"-{process.pid}")

    def _tell(self, line: str) -> None:
        with contextlib.suppress(BrokenPipeError):  # Serving goes on without a janitor.
            self._janitor.write(f"{line}\n".encode())


@contextlib.contextmanager
def open_run() -> Iterator[Run]:
    usual = tempfile.gettempdir()
    # The path goes into gRPC addresses, and unquoted into the shell command that starts a model's process.
    fit = len(usual) <= _LONGEST_TEMP_FOLDER and re.fullmatch(r"[\w/.+-]+", usual, re.ASCII)
    shared_memory = Path(f"/dev/shm/tritongate_{os.getpid()}_{secrets.token_hex(4)}_")
    with tempfile.TemporaryDirectory(prefix="tritongate-", dir=usual if fit else "/tmp") as folder:
        command = [sys.executable, "-I", "-S", janitor.__file__, folder, str(shared_memory)]
        with (
            _locked(folder),
            spawn(command, {}, on_orphan=None, cwd="/", stdin=subprocess.PIPE, bufsize=0) as process,
        ):
            assert process.stdin
            yield Run(Path(folder), shared_memory, process.stdin)


@contextlib.contextmanager
def _locked(folder: str) -> Iterator[None]:
    """systemd removes old files from /tmp, but not from a folder that is locked."""
    lock = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_SH)
        yield
    finally:
        os.close(lock)


@contextlib.contextmanager
def in_background(job: Callable[[threading.Event], None]) -> Iterator[Check]:
    """Run a job in a thread until its event is set, which leaving does. Yields a check that raises its error.

    A job must stop the children that it starts: the kernel kills them when its thread ends.
    """
    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        try:
            outcome = pool.submit(job, stop)
            yield lambda: outcome.result() if outcome.done() else None
        finally:
            stop.set()


class Backoff:
    """The first restart comes at once. Failures in quick succession wait longer each time."""

    def __init__(self) -> None:
        self._failures = 0
        self._failed_at = float("-inf")

    def next_delay(self) -> float:
        now = time.monotonic()
        self._failures = self._failures + 1 if now - self._failed_at < _RECOVERED_SECONDS else 0
        self._failed_at = now
        return min(2.0 ** min(self._failures, 10) // 2, _LONGEST_DELAY_SECONDS)


def wait_until(condition: Callable[[], object], seconds: float | None = None, check: Check = lambda: None) -> bool:
    started = time.monotonic()
    while not condition():
        check()
        if seconds is not None and time.monotonic() - started > seconds:
            return False
        time.sleep(POLL_SECONDS)
    return True


def watch(*checks: Check) -> NoReturn:
    while True:
        for check in checks:
            check()
        time.sleep(POLL_SECONDS * 4)
