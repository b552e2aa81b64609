"""Runs the gateway's worker processes, and replaces one that dies."""

from __future__ import annotations

import contextlib
import os
import resource
import threading
import time
from collections.abc import Iterator, Sequence

from gateway.server import listener
from gateway.server.readiness import Marks
from tritongate.commands import console
from tritongate.supervisor.gateway.access import Access
from tritongate.supervisor.process import children, envoys, vitals
from tritongate_core.errors import UserError

_EXIT_SECONDS = 5


class _Slot:
    """The place of one worker, and of those that replace it."""

    _vitals: vitals.Vitals

    def __init__(self, run: children.Run, index: int, access: Access, host: str, ports: Sequence[int]) -> None:
        self.admin = run.folder / f"admin{index}"
        self.worker: children.Child | None = None
        self._run = run
        self._command = listener.command(host, ports, self.admin, access.settings, run.folder if access.tls else None)
        self._held = contextlib.ExitStack()
        self._backoff = children.Backoff()
        self._start_at = 0.0

    def check(self, marks: Marks) -> None:
        """Start a worker if one is due. Raise if it has ended, or cannot start."""
        try:
            if self.worker:
                self._vitals.look()
                self.worker.check()
            elif time.monotonic() >= self._start_at:
                environment = listener.environment(self._run.folder)
                starting = self._run.child("A gateway worker", self._command, environment, None, _EXIT_SECONDS)
                self.worker = self._held.enter_context(starting)
                self._vitals = vitals.Vitals(self.worker.process.pid, os.getpid())
        except UserError:
            if self.worker:
                marks.forget(self.worker.process.pid)
            self.close()
            self._start_at = time.monotonic() + self._backoff.next_delay()
            raise

    def close(self) -> None:
        self._held.close()
        self.worker = None


class Workers:
    def __init__(self, run: children.Run, access: Access, host: str, ports: Sequence[int]) -> None:
        self._access = access
        self._marks = Marks(run.folder, access.settings.workers)
        self._slots = [_Slot(run, index, access, host, ports) for index in range(access.settings.workers)]
        self._listening = threading.Event()

    def ready(self) -> bool:
        return self._listening.is_set() and self._marks.all_ready()

    @contextlib.contextmanager
    def running(self) -> Iterator[children.Check]:
        """Enters once every worker listens. On leaving, requests in flight are answered first."""
        with children.in_background(self._keep) as check:
            children.wait_until(self._listening.is_set, check=check)
            yield check

    def _keep(self, stop: threading.Event) -> None:
        with contextlib.ExitStack() as stack:
            for slot in self._slots:
                stack.callback(slot.close)
            # A worker that cannot start the first time never will, so that error ends the command.
            while not all(envoys.is_listening(slot.admin) for slot in self._slots):
                for slot in self._slots:
                    slot.check(self._marks)
                if stop.wait(children.POLL_SECONDS):
                    return
            self._listening.set()
            while not stop.wait(vitals.LOOK_SECONDS):
                self._access.tend()
                for slot in self._slots:
                    try:
                        slot.check(self._marks)
                    except UserError as error:
                        console.warn(f"{error}; starting another")
            self._listening.clear()
            envoys.drain([slot.admin for slot in self._slots])


def allow_many_connections() -> None:
    """The usual soft limit is 1024 open files. Children inherit the raised one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2 * listener.MAX_CONNECTIONS)), hard))
