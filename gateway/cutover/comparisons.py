"""The work that follows a caller's reply: calling the other side, comparing the two, and recording the request.

No caller waits for it. It is bounded, and is dropped when our side is busy.
"""

import asyncio
import logging
import math
from collections import Counter
from collections.abc import Coroutine, Iterable
from typing import Protocol

from gateway.cutover.new_side import Attempt, ListedRequest, NewSide, is_comparable
from gateway.cutover.old_side import OldSide
from gateway.dispatch.budget import Budget
from gateway.dispatch.dispatcher import Dispatcher
from gateway.metrics import declared
from gateway.metrics.counts import Counts
from gateway.protocols.exchange import JSON_EXPANSION, offload_if_large
from tritongate_core.compare.answers import CallFailure
from tritongate_core.compare.differences import Tolerance
from tritongate_core.compare.replies import RawReply
from tritongate_core.compare.verdict import Judgement, Verdict, judge
from tritongate_core.errors import CallError
from tritongate_core.request_files.recording import RecordedRequest

_log = logging.getLogger(__name__)

_MAX_REPLY_BYTES = 16 << 20
_MAX_PER_SERVICE, _MAX_TASKS, _MAX_HELD_BYTES = 16, 256, 64 << 20
_OLD_COPY_SECONDS = 60
_MAX_OUTPUT_NAME = 200
_INCONCLUSIVE = Judgement(Verdict.INCONCLUSIVE)


class RequestRecorder(Protocol):
    def wants_sample(self) -> bool: ...

    def add_sample(self, requests: Iterable[RecordedRequest]) -> None: ...

    def add_difference(self, requests: Iterable[RecordedRequest]) -> None: ...


class Comparisons:
    def __init__(
        self,
        old: OldSide,
        new: NewSide,
        dispatcher: Dispatcher,
        budget: Budget,
        counts: Counts,
        recorder: RequestRecorder | None,
    ) -> None:
        self._old = old
        self._new = new
        self._dispatcher = dispatcher
        self._budget = budget
        self._counts = counts
        self._recorder = recorder
        self._tasks: set[asyncio.Task[None]] = set()
        self._running: Counter[str] = Counter()
        self._held_bytes = 0

    def follow(
        self, request: ListedRequest, old: RawReply | None, new: Attempt | None, *, compare: bool, answered: bool
    ) -> None:
        """`old` and `new` are the sides that have been called, and `answered` says that the caller got no error."""
        record = answered and self._recorder is not None and self._recorder.wants_sample()
        if record and new and new.decoded and self._recorder:
            self._recorder.add_sample(new.decoded)
            record = False
        if not (compare or record):
            return
        size = len(request.body) + (len(old.body) if old else 0) + (len(new.reply.body) if new else 0)
        if self._has_room(request, size):
            self._start(request.name, size, self._finish(request, old, new, compare=compare, record=record))
        elif compare:
            self._counts.increase(declared.DROPPED, (request.name,))

    def _has_room(self, request: ListedRequest, size: int) -> bool:
        if self._running[request.name] >= _MAX_PER_SERVICE or len(self._tasks) >= _MAX_TASKS:
            return False
        if self._held_bytes + size > _MAX_HELD_BYTES or self._budget.bytes.used > self._budget.bytes.uncontended // 2:
            return False
        services = self._dispatcher.catalog.services
        return not any(
            self._dispatcher.is_congested(one) for name in request.call.names or () for one in services.get(name, ())
        )

    def _start(self, name: str, size: int, work: Coroutine[None, None, None]) -> None:
        def release(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            self._running[name] -= 1
            self._held_bytes -= size
            if not task.cancelled() and task.exception():
                _log.error("A comparison for %r failed", name, exc_info=task.exception())

        self._running[name] += 1
        self._held_bytes += size
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(release)

    async def _finish(
        self, request: ListedRequest, old: RawReply | None, new: Attempt | None, *, compare: bool, record: bool
    ) -> None:
        new = new or await self._new.copy(request, decode_only=not compare)
        judgement = await self._compare(request, old, new) if compare else None
        if judgement:
            self._counts.increase(declared.COMPARED, (request.name, judgement.verdict.name.lower()))
            if difference := judgement.difference:
                size = math.inf if math.isnan(difference.size) else float(difference.size)
                cells = [bool(difference.problem), size, judgement.output[:_MAX_OUTPUT_NAME]]
                self._counts.merge(declared.DIFFERENCE, (request.name,), cells)
        if self._recorder and judgement and judgement.verdict is Verdict.DIFFERENT:
            self._recorder.add_difference(new.decoded)
        elif self._recorder and record:
            self._recorder.add_sample(new.decoded)

    async def _compare(self, request: ListedRequest, old: RawReply | None, new: Attempt) -> Judgement:
        read, split = request.call.read_reply, request.split
        if read is None or not is_comparable(new.exchange.context):
            return _INCONCLUSIVE
        try:
            async with asyncio.timeout(_OLD_COPY_SECONDS):
                old = old or await self._old.copy(split.old, request.exchange, request.body)
        except (CallError, TimeoutError):
            return _INCONCLUSIVE
        replies = old, new.raw_reply()

        def run() -> Judgement:
            before, after = (read(reply, new.policy, _MAX_REPLY_BYTES) for reply in replies)
            if all(isinstance(part, CallFailure) for part in (*before.parts, *after.parts)):
                return _INCONCLUSIVE  # Two sides that both lack the service, say, prove nothing about its model.
            return judge(before, after, Tolerance(split.rtol, split.atol))

        return await offload_if_large(sum(len(reply.body) for reply in replies) * JSON_EXPANSION, run)
