"""Runs the gateway's worker processes, and replaces one that dies."""

import asyncio
import contextlib
import logging
import resource
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from gateway.server import listener
from gateway.server.probes import all_workers_ready, answers_without_triton, any_worker_running, read_readiness
from tritongate.supervisor.gateway.config import WorkerConfig
from tritongate.supervisor.process import children, envoy
from tritongate_core.errors import UserError

_log = logging.getLogger(__name__)


class _WorkerSlot:
    """One worker, and then each process that replaces it."""

    def __init__(self, workspace: children.Workspace, command: Sequence[str]) -> None:
        self._workspace = workspace
        self._command = command
        self._worker: children.Child | None = None
        self._stack = contextlib.ExitStack()
        self._backoff = children.Backoff()
        self._start_at = 0.0

    def check(self) -> None:
        """Start a worker if there is none and the backoff has passed. Raise if it has exited, or cannot start."""
        try:
            if self._worker:
                self._worker.kill_if_frozen()
                self._worker.check()
            elif time.monotonic() >= self._start_at:
                environment = listener.environment(self._workspace.folder)
                worker = self._workspace.run("A gateway worker", self._command, environment)
                self._worker = self._stack.enter_context(worker)
        except UserError:
            self.close()
            self._start_at = time.monotonic() + self._backoff.next_delay()
            raise

    def close(self) -> None:
        self._stack.close()
        self._worker = None


class WorkerPool:
    def __init__(self, workspace: children.Workspace, config: WorkerConfig, host: str, ports: Sequence[int]) -> None:
        _raise_open_file_limit()  # First, since the listener derives its connection cap from the limit.
        self._config = config
        self._folder = workspace.folder
        self._listening = threading.Event()
        self._admins = [workspace.folder / f"admin{index}" for index in range(config.settings.workers)]
        bootstrap = listener.config(host, ports, config.settings, config.tls_folder)
        # One Python thread serves the app, so more Envoy threads would only contend for it.
        commands = [envoy.command(bootstrap, admin, threads=1) for admin in self._admins]
        self._slots = [_WorkerSlot(workspace, command) for command in commands]

    def ready(self) -> bool:
        return self._listening.is_set() and all_workers_ready(self._folder, len(self._slots))

    def is_ready(self) -> bool:
        """The status port's /readyz, from what the workers report in the shared folder."""
        if answers_without_triton(self._config.settings.cutover):
            return self._listening.is_set() and any_worker_running(self._folder)
        return self.ready()

    def is_service_ready(self, name: str) -> bool:
        return self._listening.is_set() and read_readiness(self._folder).get(name, False)

    @contextlib.contextmanager
    def running(self) -> Iterator[children.Check]:
        """Enters once every worker is listening. On exit, requests in flight are drained first."""
        with children.in_background(self._supervise) as check:
            children.wait_until(self._listening.is_set, check=check)
            yield check

    def _supervise(self, stop: threading.Event) -> None:
        with contextlib.ExitStack() as stack:
            for slot in self._slots:
                stack.callback(slot.close)
            # A worker that fails its first start would fail every restart too, so that error ends the command.
            while not all(map(envoy.is_listening, self._admins)):
                for slot in self._slots:
                    slot.check()
                if stop.wait(children.WAIT_STEP_SECONDS):
                    return
            self._listening.set()
            while not stop.wait(children.CHECK_SECONDS):
                self._config.reload_if_changed()
                for slot in self._slots:
                    try:
                        slot.check()
                    except UserError as error:
                        _log.warning("%s; starting another", error)
            self._listening.clear()
            envoy.drain(self._admins)


@dataclass(frozen=True)
class LocalGateways:
    """The workers, as the reconciler sees them. They reach Triton's socket through a link, while that exists."""

    config: WorkerConfig
    link: Path
    socket: Path

    @contextlib.contextmanager
    def connected(self) -> Iterator[children.Check]:
        self.link.symlink_to(self.socket)
        try:
            yield lambda: None
        finally:
            self.link.unlink()

    def open_service(self, service: str) -> None:
        self.config.mark_started(service)

    async def catch_up(self) -> None:
        generation = self.config.publish()
        while not self.config.workers_hold(generation):
            await asyncio.sleep(children.WAIT_STEP_SECONDS)


def _raise_open_file_limit() -> None:
    """The usual soft limit of 1024 allows too few connections. The workers inherit the raised limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2 * listener.MAX_CONNECTIONS)), hard))
