"""The state of one request in progress, and what enforces its memory limit and its deadline."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from gateway.dispatch.services import Service, ServiceRef
from tritongate_core.errors import QueueFullError, quote
from tritongate_core.request_files.recording import RecordedRequest

TraceHeaders = tuple[tuple[str, str], ...]
"""A W3C trace context, `traceparent` first; empty if there is none."""

LARGE_BYTES = 1 << 20
_SWEEP_SECONDS = 0.01
_MAX_SHARE = 0.75


class MemoryBudget:
    """The bytes that all of a worker's requests may hold at once.

    If there are several services, each may hold three quarters of what the others leave. So however many of them are
    slow, there is room for one more.
    """

    def __init__(self, limit: int) -> None:
        self.used = 0
        self.by_service: defaultdict[str, int] = defaultdict(int)
        """A request counts under "" until it is known to be for a service."""
        self.uncontended = limit
        """The most that one service may hold. While no more than this is used, no rule needs checking."""
        self._limit = limit

    def share_among(self, services: int) -> None:
        self.uncontended = int(self._limit * _MAX_SHARE) if services > 1 else self._limit

    def add(self, service: str, size: int) -> None:
        self.used += size
        self.by_service[service] += size

    def require_room(self, service: str, held: int, size: int) -> None:
        """Raise unless a request that has `held` bytes may have `size`."""
        total = self.used - held + size
        # A large request may exceed the budget while the worker is nearly idle, or it could never be served.
        if total <= self.uncontended or size > LARGE_BYTES >= self.used - held:
            return
        if self.uncontended < self._limit:
            # That exception must not let one service shut out the rest, so they are not charged for its excess.
            largest = max([bytes_ for name, bytes_ in self.by_service.items() if name not in (service, "")], default=0)
            total -= max(largest - self.uncontended, 0)
            own = self.by_service[service] - held + size
            if service and total <= self._limit and own > (self._limit - (total - own)) * _MAX_SHARE:
                raise QueueFullError(f"service {quote(service)} holds its share of --max-flight-mb; try again later")
        if total > self._limit:
            raise QueueFullError(
                "the gateway holds as many bytes of requests as --max-flight-mb allows; try again later"
            )


@dataclass(slots=True, eq=False)
class RequestContext:
    """All that dispatching needs to know about a request, apart from its tensors. Times are the event loop's."""

    started: float
    deadline: float
    trace: TraceHeaders
    _budget: MemoryBudget
    _poll_disconnect: Callable[[], Awaitable[bool]]
    _polling: bool = False
    reserved: int = 0
    """The bytes of the memory budget that it holds."""
    _client_timeout: float = math.inf
    charged_to: str = ""
    """The service whose share of the memory budget it uses."""
    answered_by: tuple[int, str] | None = None
    """The version and build that gave its last answer. A reply may be made of several."""
    choose_again: "Callable[[RequestContext], object] | None" = None
    """For a call to a group: admits it to another member."""
    on_decoded: Callable[[RecordedRequest], None] | None = None
    """Is given each call of the request before it runs, and may raise CallError to keep it from running."""
    rate_limited: bool = True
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

    def charge_to(self, name: str) -> None:
        """Count this request against a service's share of the memory budget, or fail if that is used up."""
        held, budget = self.reserved, self._budget
        if held:
            if budget.used > budget.uncontended:
                self.release()
                self.charged_to = name
                self.reserve(held)
                return
            budget.by_service[self.charged_to] -= held
            budget.by_service[name] += held
        self.charged_to = name

    def reserve(self, size: int) -> None:
        """Raise this request's share of the memory budget to `size` bytes, or fail if there is no room."""
        if size > self.reserved:
            budget = self._budget
            if budget.used + size > budget.uncontended:
                self.require_room(size)
            budget.add(self.charged_to, size - self.reserved)
            self.reserved = size

    def require_room(self, size: int) -> None:
        if size > self.reserved:
            self._budget.require_room(self.charged_to, self.reserved, size)

    def release(self) -> None:
        self._budget.add(self.charged_to, -self.reserved)
        self.reserved = 0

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
