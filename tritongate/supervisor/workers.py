"""Runs the gateway's worker processes."""

from __future__ import annotations

import contextlib
import http.client
import re
import socket
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from gateway.server import listener
from gateway.server.readiness import Marks
from tritongate.supervisor import children, ports, stopping
from tritongate.supervisor.access import Access

_EXIT_SECONDS = 5
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True)
class Workers:
    children: Sequence[children.Child]
    url: str
    marks: Marks

    def wait_until_ready(self, seconds: float | None = None) -> bool:
        def ready() -> bool:
            for child in self.children:
                child.check()
            return self.marks.all_ready()

        return children.wait_until(ready, seconds)


@contextlib.contextmanager
def run_workers(access: Access, host: str, port_numbers: Sequence[int], folder: Path) -> Iterator[Workers]:
    """Enters once every worker listens. On leaving, requests in flight are answered first."""
    settings = access.settings
    admins = [folder / f"admin{index}" for index in range(settings.workers)]
    with contextlib.ExitStack() as stack:
        started = []
        for admin in admins:
            command = listener.command(host, port_numbers, admin, settings, folder if access.tls else None)
            running = children.running("A gateway worker", command, listener.environment(folder), None, _EXIT_SECONDS)
            started.append(stack.enter_context(running))
        for child, admin in zip(started, admins, strict=True):
            _wait_until_listening(child, admin)
        stack.callback(_drain, admins)
        url = f"{'https' if access.tls else 'http'}://{ports.bracketed(_LOOPBACK.get(host, host))}:{port_numbers[0]}"
        yield Workers(started, url, Marks(folder, settings.workers))


def _wait_until_listening(child: children.Child, admin: Path) -> None:
    def listening() -> bool:
        child.check()
        return _ask(_AdminConnection(admin), "GET", "/ready") is not None

    children.wait_until(listening)


def _drain(admins: Sequence[Path]) -> None:
    """Envoy drops the requests in flight when it gets SIGTERM, so wait for them first."""

    def busy(admin: Path) -> bool:
        stats = _ask(_AdminConnection(admin), "GET", "/stats?filter=ingress_http.downstream_rq_active")
        return bool(re.search(rb": [1-9]", stats or b""))

    for admin in admins:
        _ask(_AdminConnection(admin), "POST", "/drain_listeners?graceful")
    children.wait_until(lambda: stopping.hurry.is_set() or not any(map(busy, admins)), listener.DRAIN_SECONDS)


class _AdminConnection(http.client.HTTPConnection):
    def __init__(self, path: Path) -> None:
        super().__init__("localhost")
        self._path = path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(2)
        self.sock.connect(str(self._path))


def _ask(connection: http.client.HTTPConnection, method: str, path: str) -> bytes | None:
    """The reply's body, or None unless it is a 200."""
    with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
        connection.request(method, path)
        response = connection.getresponse()
        return response.read() if response.status == http.client.OK else None
    return None
