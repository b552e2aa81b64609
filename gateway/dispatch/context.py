"""The state of one request in progress, and what enforces its deadline."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from typing import Any

from gateway.dispatch.budget import Budget, Claim
from gateway.dispatch.services import Service, ServiceRef
from gateway.dispatch.timeline import Timeline

TraceHeaders = tuple[tuple[str, str], ...]
"""A W3C trace context, `traceparent` first; empty if there is none."""

LARGE_BYTES = 1 << 20
_SWEEP_SECONDS = 0.01


class RequestContext(Claim):
    """All that dispatching needs to know about a request, apart from its tensors. Times are the event loop's."""

    ref: ServiceRef
    service: Service

    def __init__(
        self, started: float, deadline: float, budget: Budget, poll_disconnect: Callable[[], Awaitable[bool]]
    ) -> None:
        Claim.__init__(self, budget)
        self.started = started
        self.deadline = deadline
        self.trace: TraceHeaders = ()
        self.timeline: Timeline | None = None
        """It is kept only for the access log and for traces."""
        self.is_bound = False
        """Whether `bind` has set `ref` and `service`."""
        self.answered_by: tuple[int, str] | None = None
        """The version and build that gave its last answer. A reply may be made of several."""
        self.choose_again: Callable[[RequestContext], object] | None = None
        """For a call to a group: admits it to another member."""
        self.calls_sent = 0
        """How many calls with its rows may have reached a model."""
        self.result_weight = 0
        """The bytes that the models' answers count as, in judging how long the reply takes to write."""
        self.client_timeout = math.inf
        self._poll_disconnect = poll_disconnect
        self._polling = False

    @property
    def may_have_run(self) -> bool:
        return self.calls_sent > 0

    def fork(self, *, for_caller: bool) -> "RequestContext":
        """A context for one more run of this request. Only a run for the caller ends when the caller leaves."""
        now, poll = asyncio.get_running_loop().time(), self.is_disconnected if for_caller else _never
        other = RequestContext(now, math.inf, self.budget, poll)
        other.charged_to, other.choose_again, other.trace = self.charged_to, self.choose_again, self.trace
        if for_caller:
            other.client_timeout, other.timeline = self.client_timeout, self.timeline
        if self.is_bound:
            other.bind(self.ref, self.service)
        return other

    def bind(self, ref: ServiceRef, service: Service) -> None:
        self.ref, self.service, self.is_bound = ref, service, True
        seconds = service.policy.deadline_ms / 1000
        self.deadline = self.started + (seconds if seconds < self.client_timeout else self.client_timeout)

    def set_client_timeout(self, seconds: float) -> None:
        self.client_timeout = seconds
        self.deadline = min(self.deadline, self.started + seconds)

    def give_way(self) -> None:
        super().give_way()
        self.deadline = asyncio.get_running_loop().time()

    async def is_disconnected(self) -> bool:
        if self._polling:  # Several parts of a split request may ask at once.
            return False
        self._polling = True
        try:
            return await self._poll_disconnect()
        finally:
            self._polling = False


async def _never() -> bool:
    return False


class DeadlineWatcher:
    """Cancels requests that pass their deadline, whether they are being received, queued or computed.

    It sweeps over all of them periodically, because a timer for each would cost more than decoding the request does.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._tasks: dict[RequestContext, asyncio.Task[Any]] = {}
        self._sweeping = False

    def watch(self, context: RequestContext) -> None:
        """Cancel the current task once the deadline has passed."""
        task = asyncio.current_task(self._loop)
        assert task is not None
        self._tasks[context] = task
        if not self._sweeping:
            self._sweeping = True
            self._loop.call_later(_SWEEP_SECONDS, self._sweep)

    def unwatch(self, context: RequestContext) -> None:
        self._tasks.pop(context, None)
        context.choose_again = None  # It refers to the call, and the cycle would outlive the request.

    def has_expired(self, context: RequestContext) -> bool:
        """For a context that is being watched: whether its task was cancelled for its deadline."""
        return context not in self._tasks

    def _sweep(self) -> None:
        now = self._loop.time()
        for context in [context for context in self._tasks if context.deadline <= now]:
            self._tasks.pop(context).cancel()
        self._sweeping = bool(self._tasks)
        if self._sweeping:
            self._loop.call_later(_SWEEP_SECONDS, self._sweep)
