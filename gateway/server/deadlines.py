"""Ends requests that pass their deadline, wherever they are: receiving, queued or computing.

One sweep over the requests in progress replaces a timer for each, which would cost more than the codec does.
"""

from __future__ import annotations

import asyncio
from typing import Any

from gateway.protocols.exchange import Exchange

_SWEEP_SECONDS = 0.01


class Deadlines:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._watched: dict[Exchange, asyncio.Task[Any]] = {}
        self._sweeping = False

    def watch(self, exchange: Exchange) -> int:
        """Cancel the current task once `exchange.deadline` has passed. Returns how many are now watched."""
        task = asyncio.current_task(self._loop)
        assert task is not None
        self._watched[exchange] = task
        if not self._sweeping:
            self._sweeping = True
            self._loop.call_later(_SWEEP_SECONDS, self._sweep)
        return len(self._watched)

    def release(self, exchange: Exchange) -> bool:
        """Stop watching. Returns whether the task was cancelled for its deadline."""
        return self._watched.pop(exchange, None) is None

    def _sweep(self) -> None:
        now = self._loop.time()
        for exchange in [exchange for exchange in self._watched if exchange.deadline <= now]:
            self._watched.pop(exchange).cancel()
        self._sweeping = bool(self._watched)
        if self._sweeping:
            self._loop.call_later(_SWEEP_SECONDS, self._sweep)
