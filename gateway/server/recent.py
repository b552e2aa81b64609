"""Keeps a few of each service's recent requests in the server's private folder, for the release check to replay."""

import asyncio
import contextlib
import os
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from gateway.protocols.exchange import Exchange
from gateway.server.logs import recorded_bytes
from tritongate_core.manifest import model_prefix
from tritongate_core.request_files import recording

_SLOTS = 32
_RENEWAL_SECONDS = 60
_MAX_BYTES = 2 << 20
"""Slot N takes a request of up to 1/N of this, so a service's slots hold four times as much at the very most."""


def folder_of(workspace: Path, service: str) -> Path:
    return workspace / "recent" / model_prefix(service)


@dataclass
class _Turn:
    slot: int = 0
    due_at: float = float("-inf")


class RecentRequests:
    """Takes every request until the slots are full, and then renews them once a minute. The workers share the slots."""

    def __init__(self, workspace: Path) -> None:
        self._workspace = workspace
        self._turns: dict[str, _Turn] = {}
        self.due: set[str] = set()
        """The services of which a request may be wanted now."""

    def keep_for(self, services: Collection[str]) -> None:
        self._turns = {name: self._turns.get(name, _Turn()) for name in services}
        self.due = {name for name, turn in self._turns.items() if turn.due_at <= time.monotonic()}

    def wants(self, exchange: Exchange) -> bool:
        context = exchange.context
        if not (context.is_bound and context.service.name in self.due):
            return False
        if max(exchange.bytes_received, int(exchange.headers.get(b"content-length", 0))) > 2 * _MAX_BYTES:
            return False  # It would be kept, and decoded a second time, only to be found too large.
        return context.service.policy.idempotent or not context.service.methods  # No other servable is replayed.

    def add(self, requests: Sequence[recording.RecordedRequest]) -> None:
        """`requests` are those of one call."""
        if not requests or (turn := self._turns.get(requests[0].service)) is None:
            return
        slots = min(_SLOTS, _MAX_BYTES // max(sum(map(recorded_bytes, requests)), 1))
        turn.due_at = max(turn.due_at, time.monotonic() - _RENEWAL_SECONDS) + _RENEWAL_SECONDS / max(slots, 1)
        if (wait := turn.due_at - time.monotonic()) > 0:
            self.due.discard(requests[0].service)
            asyncio.get_running_loop().call_later(wait, self._make_due, requests[0].service)
        if slots:
            turn.slot = (turn.slot + 1) % slots
            asyncio.get_running_loop().run_in_executor(None, self._write, requests, turn.slot)

    def _make_due(self, service: str) -> None:
        self.due |= {service} & self._turns.keys()

    def _write(self, requests: Sequence[recording.RecordedRequest], slot: int) -> None:
        folder = folder_of(self._workspace, requests[0].service)
        with contextlib.suppress(OSError):  # The check can do without.
            folder.mkdir(parents=True, exist_ok=True)
            (draft := folder / f"{slot}.{os.getpid()}").write_bytes(b"".join(map(recording.encode, requests)))
            draft.replace(folder / f"{slot}.jsonl")
