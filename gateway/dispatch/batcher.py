"""Merges small requests for one signature into one Triton call, and splits large ones into several.

batch_policy.py decides when a call leaves and what it holds. This module waits, sends, and hands out the answers.

Requests queue here because Triton could not drop them when their callers disconnect. For the same reason, a call counts
as in flight until Triton answers, even if its callers have given up.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from itertools import compress

from gateway.dispatch import merging, retries
from gateway.dispatch.batch_policy import MAX_PARTS, OVERDUE_SECONDS, BatchPolicy
from gateway.dispatch.batch_queue import RequestPart
from gateway.dispatch.context import RequestContext, TraceHeaders
from gateway.dispatch.inference import Tensors, infer, shared_rows
from gateway.dispatch.repeats import is_cheaper_alone
from gateway.dispatch.services import ServedSignature
from gateway.dispatch.triton_pool import ReplicaPin, TritonPool
from gateway.metrics import declared
from gateway.metrics.counts import Counts
from tritongate_core import errors
from tritongate_core.call_cost import CallCost
from tritongate_core.errors import quote
from tritongate_core.tensor import size_of

SuspectReporter = Callable[[ServedSignature, Tensors, tuple[str, ...]], None]
"""Is given the inputs and output names of each request that may have crashed the model."""

_PART_OVERHEAD_BYTES = 2048
_ARRIVAL_TURNS = 12  # Under load, a call leaves once no request has arrived for this many turns of the event loop.
_POLL_AFTER_SECONDS = 0.05  # Only a request that has waited this long is worth polling for a disconnect.
_MAX_POLLS_PER_SECOND = 400  # Polling a full queue more often would take CPU from the model.


class ModelBatcher:
    def __init__(self, signature: ServedSignature, pool: TritonPool, counts: Counts, suspect: SuspectReporter) -> None:
        self.signature = signature
        self.version = signature.model.manifest.service, signature.model.manifest.version
        self._pool = pool
        self._counts = counts
        self._suspect = suspect
        self._loop = asyncio.get_running_loop()
        self._policy = BatchPolicy(signature)
        self._queue = self._policy.queue
        self._senders: set[asyncio.Task[None]] = set()
        self._will_try_again = False
        self._polled_at = 0.0

    @property
    def queued(self) -> int:
        return self._queue.requests

    @property
    def idle(self) -> bool:
        return not self._senders and not self._queue.requests

    async def run(
        self,
        inputs: Tensors,
        size: int,
        outputs: tuple[str, ...],
        context: RequestContext,
        undeclared_shapes: bool = False,
        trial: ReplicaPin | None = None,
    ) -> Tensors:
        """`size` is in bytes. With `undeclared_shapes`, the first axis may not be rows: nothing is merged or split."""
        signature, policy, now = self.signature, self._policy, self._loop.time()
        if not trial and policy.is_queue_full(now, self._pool.live_replicas):
            await self._make_room_or_raise()
        rows = shared_rows(inputs) if signature.max_rows and not undeclared_shapes else 0
        key, length = merging.merge_key(signature, inputs, outputs) if rows and signature.mergeable else (None, 0)
        cost = policy.cost_of(key) if key else None
        if rows > 1 and (part_rows := policy.rows_per_part(size, rows, cost)) < rows:
            return await self._run_split(inputs, outputs, rows, part_rows, context, cost, trial or ReplicaPin())
        answer = self._loop.create_future()
        part = RequestPart(inputs, outputs, rows, size, context, now, answer, undeclared_shapes, cost, length, trial)
        if key and rows > 1 and not self.idle and is_cheaper_alone(signature, inputs, rows):  # Else it goes at once.
            key = None
        self._queue.add(key, part)
        self._start_sender()
        try:
            return await part.answer
        except asyncio.CancelledError:
            self._queue.withdraw({context})
            raise

    async def _make_room_or_raise(self) -> None:
        now = self._loop.time()
        if now - self._polled_at > max(4 * _POLL_AFTER_SECONDS, self.queued / _MAX_POLLS_PER_SECOND):
            self._polled_at = now
            await self._drop_disconnected(self._queue.parts())
        if self._policy.is_queue_full(now, self._pool.live_replicas):
            service = quote(self.version[0])
            raise errors.QueueFullError(f"service {service} has {self.queued} requests waiting; try again later")

    async def _drop_disconnected(self, parts: Sequence[RequestPart]) -> None:
        now = self._loop.time()
        waiting = [part for part in parts if not part.answer.done() and part.context.deadline > now]
        if polled := {part.context for part in waiting if now - part.arrived > _POLL_AFTER_SECONDS}:
            gone = set(compress(polled, await asyncio.gather(*(context.is_disconnected() for context in polled))))
            _fail([part for part in parts if part.context in gone], errors.AbandonedError("the caller left"))
            self._queue.withdraw(gone)

    async def _run_split(
        self,
        inputs: Tensors,
        outputs: tuple[str, ...],
        rows: int,
        part_rows: int,
        context: RequestContext,
        cost: CallCost | None,
        pin: ReplicaPin,
    ) -> Tensors:
        if rows > (limit := part_rows * MAX_PARTS if self.signature.mergeable else part_rows):
            raise errors.TooLargeError(f"expected at most {limit} rows, got {rows}; send fewer at a time")
        counts = [min(part_rows, rows - start) for start in range(0, rows, part_rows)]
        held = context.reserved + len(counts) * _PART_OVERHEAD_BYTES

        def reserve_reply(size: int) -> None:
            if size > self._pool.max_reply_bytes:
                raise errors.ReplyTooLargeError
            if not pin.trial:  # A trial may outlast its caller's claim.
                context.reserve(held + size)

        reserve_reply(rows * merging.least_row_bytes(self.signature, outputs))
        pieces, now = await merging.split(inputs, counts), self._loop.time()
        parts = []
        for piece, count in zip(pieces, counts, strict=True):
            answer = self._loop.create_future()
            part = RequestPart(piece, outputs, count, size_of(piece), context, now, answer, cost=cost, pin=pin)
            part.whole_inputs, part.counted = inputs, piece is pieces[-1]
            parts.append(part)
            self._queue.add(None, part)
        self._start_sender()
        answers, received = [], 0
        try:
            for part in parts:
                answers.append(await part.answer)
                reserve_reply(received := received + size_of(answers[-1]))
        except errors.CallError as error:
            raise retries.error_of_split(self.signature.model, error, partly_run=pin.answered) from None
        finally:
            self._queue.withdraw({context})
            for part in parts:
                if not part.answer.cancel() and not part.answer.cancelled():
                    part.answer.exception()  # Stops asyncio from logging it. The caller gets only the first failure.
        return await merging.join_parts(answers, counts, received)

    def _may_send(self) -> bool:
        if self._policy.may_send(self._loop.time(), self._pool.live_replicas):
            return True
        if self._policy.is_trivial and not self._will_try_again:  # The calls in flight may become overdue.
            self._will_try_again = True
            self._loop.call_later(OVERDUE_SECONDS / 2, self._try_again)
        return False

    def _try_again(self) -> None:
        self._will_try_again = False
        self._start_sender()

    def _start_sender(self) -> None:
        """Start a task that sends what is queued, unless one is about to, or no more calls may be in flight."""
        if len(self._senders) == len(self._policy.in_flight) and self._queue.requests and self._may_send():
            self._senders.add(self._loop.create_task(self._send_all()))

    async def _send_all(self) -> None:
        queue, was_merged = self._queue, False
        try:
            while queue.requests and self._may_send():
                if was_merged or queue.requests > 1:
                    await self._wait_for_arrivals()
                    if not queue.requests:
                        break
                parts = self._policy.start_call(self._loop.time())
                was_merged = len(parts) > 1
                try:
                    self._start_sender()
                    await self._send(parts)
                finally:
                    self._policy.end_call(parts)
        finally:
            self._senders.discard(asyncio.current_task(self._loop))

    async def _wait_for_arrivals(self) -> None:
        """Under load, more requests are only a few turns of the event loop behind. Let them join this call."""
        idle_turns = 0
        while idle_turns < _ARRIVAL_TURNS and self._queue.has_room():
            before = self._queue.requests
            await asyncio.sleep(0)
            idle_turns = idle_turns + 1 if self._queue.requests == before else 0

    async def _send(self, parts: list[RequestPart]) -> None:
        """Give every part its result or its error."""
        if self._loop.time() - parts[0].arrived > _POLL_AFTER_SECONDS:  # The first part is the oldest.
            await self._drop_disconnected(parts)
        now = self._loop.time()
        for part in parts:
            try:
                if part.context.deadline <= now:
                    raise errors.DeadlineExceededError("the request waited in the queue past the service's deadline")
                part.context.refuse_if_overdrawn()
            except errors.CallError as error:
                _fail([part], error.with_traceback(None))
        if not (parts := [part for part in parts if not part.answer.done()]):
            return
        for part in parts:
            part.context.calls_sent += 1
            if timeline := part.context.timeline:
                timeline.leave_queue(len(parts))
        try:
            answers = await self._call(parts)
        except Exception as error:
            for part in parts:
                part.context.calls_sent -= retries.never_ran(error)
            if retries.may_have_crashed_model(error):
                self._counts.increase(declared.CRASHED_CALLS, self.version[:1])
                for part in parts:
                    self._suspect(self.signature, part.whole_inputs or part.inputs, part.outputs)
            if not retries.in_halves(self.signature.model, len(parts), error):
                _fail(parts, error)
                return
        else:
            for part, answer in zip(parts, answers, strict=True):
                if not part.answer.done():
                    part.answer.set_result(answer)
            return
        await self._send(parts[: len(parts) // 2])
        await self._send(parts[len(parts) // 2 :])

    async def _call(self, parts: Sequence[RequestPart]) -> list[Tensors]:
        first, signature = parts[0], self.signature
        if len(parts) == 1:
            inputs, rows, size, trace = first.inputs, first.rows, first.size, first.context.trace
        else:
            inputs, rows = await merging.merge_inputs(signature, parts), sum([part.rows for part in parts])
            traces = [part.context.trace for part in parts if part.context.trace]
            size, trace = size_of(inputs), max(traces, key=_is_sampled, default=())  # A call has only one trace.
        self._counts.observe(declared.MERGED, self.version, len(parts))
        self._counts.observe(declared.QUEUE_SECONDS, self.version, self._loop.time() - first.arrived)
        sent = time.perf_counter()
        try:
            result = await infer(
                self._pool, signature, inputs, size, first.outputs, rows, first.undeclared_shapes, trace, first.pin
            )
        finally:
            self._counts.observe(declared.TRITON_SECONDS, self.version, time.perf_counter() - sent)
        self._policy.observe(result.seconds, result.concurrency)
        if first.cost:
            first.cost.observe(size, result.seconds, size_of(result.outputs))
        return [result.outputs] if len(parts) == 1 else await merging.split_outputs(signature, parts, result.outputs)


def _is_sampled(trace: TraceHeaders) -> bool:
    """That is the lowest bit of the flags, with which `traceparent` ends."""
    return int(trace[0][1][-1], 16) % 2 == 1


def _fail(parts: Sequence[RequestPart], error: Exception) -> None:
    for part in parts:
        if not part.answer.done():
            part.answer.set_exception(error)
