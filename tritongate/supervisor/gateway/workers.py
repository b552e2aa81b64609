"""Runs the gateway's worker processes, and replaces one that dies."""

import asyncio
import contextlib
import logging
import resource
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gateway.server import listener
from gateway.server.probes import Probes
from tritongate.supervisor.gateway.config import WorkerConfig
from tritongate.supervisor.process import children, envoy
from tritongate.supervisor.process.preflight import bracketed
from tritongate_core.errors import UserError

_log = logging.getLogger(__name__)
_TO_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class WorkerPool:
    check: children.Check
    """Set while the pool runs."""

    def __init__(self, workspace: children.Workspace, config: WorkerConfig, host: str, ports: Sequence[int]) -> None:
        _raise_open_file_limit()  # First, since the listener derives its connection cap from the limit.
        self.config = config
        self.host = host
        self.url = f"{'https' if config.tls_folder else 'http'}://{bracketed(_TO_LOOPBACK.get(host, host))}:{ports[0]}"
        self._workspace = workspace
        self._bootstrap = listener.config(host, ports, config.settings, config.tls_folder)
        self._listening = threading.Event()
        self.probes = Probes(workspace.folder, config.settings.workers, self._listening.is_set)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Enters once every worker is listening. On exit, requests in flight are drained first."""
        admins = [self._workspace.folder / f"admin{index}" for index in range(self.config.settings.workers)]
        # One Python thread serves the app, so more Envoy threads would only contend for it.
        workers = [partial(self._keep_worker, envoy.command(self._bootstrap, admin, threads=1)) for admin in admins]
        with children.in_background(self.config.keep_reloading, *workers) as self.check:
            children.wait_until(lambda: all(map(envoy.is_listening, admins)), check=self.check)
            self._listening.set()
            try:
                yield
            finally:
                self._listening.clear()
                envoy.drain(admins)

    def _keep_worker(self, command: Sequence[str], stop: threading.Event) -> None:
        environment, backoff = listener.environment(self._workspace.folder), children.Backoff()
        while not stop.is_set():
            try:
                with self._workspace.run("A gateway worker", command, environment) as worker:
                    while not stop.wait(children.CHECK_SECONDS):
                        worker.kill_if_frozen()
                        worker.check()
            except UserError as error:
                if not self._listening.is_set():  # A worker that fails its first start would fail every restart too.
                    raise
                _log.warning("%s; starting another", error)
                stop.wait(backoff.next_delay())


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
