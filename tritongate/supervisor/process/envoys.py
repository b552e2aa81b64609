"""Talks to Envoy processes through their admin sockets."""

from __future__ import annotations

import contextlib
import http.client
import socket
import time
from collections.abc import Sequence
from pathlib import Path

from tritongate.supervisor.process import children, stopping

_DRAIN_SECONDS = 30
_QUIET_SECONDS = 1.0
_STATISTICS = ("cx_active", "rq_active", "rq_total", "cx_tx_bytes_buffered")


def is_listening(admin: Path) -> bool:
    return _ask(admin, "GET", "/ready") is not None


def drain(admins: Sequence[Path]) -> None:
    """Envoy drops the requests in flight when it gets SIGTERM, so see them answered first.

    An open connection may have a request on its way. So unless all are closed, they must be quiet for a moment.
    """
    # The first tells clients to leave their connections. The second refuses new ones.
    for path in ("/drain_listeners?graceful", "/drain_listeners"):
        for admin in admins:
            _ask(admin, "POST", path)
    seen, since = -1, time.monotonic()

    def drained() -> bool:
        nonlocal seen, since
        connections, active, total, unsent = _totals(admins)
        if active or unsent or total != seen:
            seen, since = total, time.monotonic()
            return False
        return not connections or time.monotonic() - since > _QUIET_SECONDS

    children.wait_until(lambda: stopping.hurry.is_set() or drained(), _DRAIN_SECONDS)


def _totals(admins: Sequence[Path]) -> list[int]:
    totals = dict.fromkeys(_STATISTICS, 0)
    prefix = "http.ingress_http.downstream_"
    for admin in admins:
        for line in (_ask(admin, "GET", f"/stats?filter=^{prefix}") or b"").decode().splitlines():
            name, _, value = line.removeprefix(prefix).partition(": ")
            if name in totals:
                totals[name] += int(value)
    return list(totals.values())


def _ask(admin: Path, method: str, path: str) -> bytes | None:
    """The reply's body, or None unless it is a 200."""
    connection = http.client.HTTPConnection("localhost")
    with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.settimeout(5)
        connection.sock.connect(str(admin))
        connection.request(method, path)
        response = connection.getresponse()
        return response.read() if response.status == http.client.OK else None
    return None
