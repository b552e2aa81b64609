"""The life of a long-running child process."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from model_repository_tools.errors import UserError
from model_repository_tools.processes import describe_exit, spawn
from tritongate.supervisor import stopping

_POLL_SECONDS = 0.05
_LONGEST_TEMP_FOLDER = 60  # A Unix socket's whole path must fit in 107 bytes.


@dataclass(frozen=True)
class Child:
    name: str
    process: subprocess.Popen[bytes]
    log: Path | None

    def check(self) -> None:
        """Raise if it has ended."""
        if (code := self.process.poll()) is not None:
            lines = self.log.read_bytes()[-2000:].decode(errors="replace").splitlines()[-8:] if self.log else []
            raise UserError("\n  ".join([f"{self.name} {describe_exit(code)}", *lines]))


@contextlib.contextmanager
def run_folder() -> Iterator[Path]:
    """A private folder for sockets, settings, logs and the repository of `serve`."""
    usual = tempfile.gettempdir()
    fit = len(usual) <= _LONGEST_TEMP_FOLDER and usual.isascii() and not set(usual) & set(" %?#,")
    with tempfile.TemporaryDirectory(prefix="tritongate-", dir=usual if fit else "/tmp") as folder:
        yield Path(folder)


@contextlib.contextmanager
def running(
    name: str, command: Sequence[str], environment: Mapping[str, str], log: Path | None, grace: float
) -> Iterator[Child]:
    """On leaving: SIGTERM, up to `grace` seconds, then SIGKILL for it and for all that it started."""
    with log.open("wb") if log else contextlib.nullcontext() as output:
        try:
            # Not in the user's folder: the listener imports from where it runs.
            process = spawn(command, environment, on_orphan=signal.SIGTERM, cwd="/", stdout=output, stderr=output)
        except OSError as error:
            raise UserError(f"{name} cannot be started ({error}); install Tritongate again") from None
    try:
        yield Child(name, process, log)
    finally:
        process.terminate()
        wait_until(lambda: process.poll() is not None or stopping.hurry.is_set(), grace)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wait_until(condition: Callable[[], object], seconds: float | None = None) -> bool:
    started = time.monotonic()
    while not condition():
        if seconds is not None and time.monotonic() - started > seconds:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def watch(children: Sequence[Child]) -> NoReturn:
    """Raise once any of them ends."""
    while True:
        for child in children:
            child.check()
        time.sleep(_POLL_SECONDS * 4)
