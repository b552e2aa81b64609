"""The state of one request in progress, and what enforces its memory limit and its deadline."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from gateway.dispatch.services import Service, ServiceRef
from tritongate_core.errors import QueueFullError

TraceHeaders = tuple[tuple[str, str], ...]
"""A W3C trace context, `traceparent` first; empty if there is none."""

LARGE_BYTES = 1 << 20
_SWEEP_SECONDS = 0.01


@dataclass(slots=True)
class MemoryBudget:
    """The bytes that all of a worker's requests may hold at once."""

    limit: int
    used: int = 0


@dataclass(slots=True, eq=False)
class RequestContext:
    """All that dispatching needs to know about a request, apart from its tensors. Times are the event loop's."""

    started: float
    deadline: float
    trace: TraceHeaders
    _budget: MemoryBudget
    _poll_disconnect: Callable[[], Awaitable[bool]]
    _polling: bool = False
    _reserved: int = 0
    _client_timeout: float = math.inf
    is_bound: bool = False
    """Whether `bind` has set the two fields below."""
    ref: ServiceRef = field(init=False)
    service: Service = field(init=False)

    def bind(self, ref: ServiceRef, service: Service) -> None:
        self.ref, self.service, self.is_bound = ref, service, True
        self.deadline = self.started + min(service.policy.deadline_ms / 1000, self._client_timeout)

    def set_client_timeout(self, seconds: float) -> None:
        self._client_timeout = seconds
        self.deadline = min(self.deadline, self.started + seconds)

    def reserve(self, size: int) -> None:
        """Raise this request's share of the memory budget to `size` bytes, or fail if there is no room."""
        if size > self._reserved:
            budget = self._budget
            if budget.used + size > budget.limit:
                self.require_room(size)
            budget.used += size - self._reserved
            self._reserved = size

    def require_room(self, size: int) -> None:
        """A large request may exceed the budget while the worker is nearly idle, or it could never be served."""
        others = self._budget.used - self._reserved
        is_alone = size > LARGE_BYTES >= others
        if others + size > self._budget.limit and size > self._reserved and not is_alone:
            raise QueueFullError(
                "the gateway holds as many bytes of requests as --max-flight-mb allows; try again later"
            )

    def release(self) -> None:
        self._budget.used -= self._reserved
        self._reserved = 0

    async def is_disconnected(self) -> bool:
        if self._polling:  # Several parts of a split request may ask at once.
            return False
        self._polling = True
        try:
            return await self._poll_disconnect()
        finally:
            self._polling = False


class DeadlineWatcher:
    """Cancels requests that pass their deadline, whether they are being received, queued or computed.

    It sweeps over all of them periodically, because a timer for each would cost more than decoding the request does.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._tasks: dict[RequestContext, asyncio.Task[Any]] = {}
        self._sweeping = False

    def watch(self, context: RequestContext) -> int:
        """Cancel the current task once the deadline has passed. Returns how many requests are now watched."""
        task = asyncio.current_task(self._loop)
        assert task is not None
        self._tasks[context] = task
        if not self._sweeping:
            self._sweeping = True
            self._loop.call_later(_SWEEP_SECONDS, self._sweep)
        return len(self._tasks)

    def unwatch(self, context: RequestContext) -> bool:
        """Returns whether the task had already been cancelled for its deadline."""
        return self._tasks.pop(context, None) is None

    def _sweep(self) -> None:
        now = self._loop.time()
        for context in [context for context in self._tasks if context.deadline <= now]:
            self._tasks.pop(context).cancel()
        self._sweeping = bool(self._tasks)
        if self._sweeping:
            self._loop.call_later(_SWEEP_SECONDS, self._sweep)
