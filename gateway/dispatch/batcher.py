"""Merges small requests for one signature into one Triton call, and splits large ones into several.

A gRPC call costs about the same whatever its size. So only as many calls are in flight as the model can run at once,
and the requests that arrive meanwhile are merged into the next. That call is sent early only if it is full and the
model is fast, to keep the instance busy. There is no batching timer: a request that finds the model free goes at once.

Requests queue here because Triton could not drop them when their callers disconnect. For the same reason, a call counts
as in flight until Triton answers, even if its callers have given up.
"""

import asyncio
import math
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import compress

from gateway.dispatch import merging, retries
from gateway.dispatch.batch_queue import BatchQueue, RequestPart
from gateway.dispatch.context import RequestContext
from gateway.dispatch.inference import InferenceClient, Tensors, shared_rows
from gateway.dispatch.services import ServedSignature
from gateway.dispatch.triton_pool import Route
from gateway.metrics import declared
from gateway.metrics.counts import Counts
from tritongate_core import errors
from tritongate_core.call_cost import CallCost
from tritongate_core.errors import quote
from tritongate_core.tensor import size_of, split_rows

SuspectReporter = Callable[[ServedSignature, Tensors, tuple[str, ...]], None]
"""Is given the inputs and output names of each request that may have crashed the model."""

_MAX_PARTS = 1 << 13
_PART_OVERHEAD_BYTES = 2048
# A long queue of large requests adds memory and delay but no throughput, so past this size a lower limit applies.
_HEAVY_QUEUE_BYTES, _HEAVY_QUEUE_REQUESTS = 48 << 20, 64
_ARRIVAL_TURNS = 4  # The turns of the event loop that a request takes to get from the listener to here.
_FAST_CALL_SECONDS = 0.05  # After a slower call, the idle gap before the next one is negligible.
_TRIVIAL_CALL_SECONDS, _OVERDUE_SECONDS = 0.002, 0.02
_CLOCK_TICK = 0.001  # The event loop's, in seconds.
_MAX_COSTS = 1024
_MIN_PART_SECONDS = 5
_POLL_AFTER_SECONDS = 0.05  # Only a request that has waited this long is worth polling for a disconnect.
_MAX_POLLS_PER_SECOND = 400  # Polling a full queue more often would take CPU from the model.


@dataclass(slots=True, eq=False, kw_only=True)
class _RoutedPart(RequestPart):
    """Of a request that is split, or on trial. It is never merged."""

    route: Route
    whole_inputs: Tensors


class ModelBatcher:
    def __init__(
        self, signature: ServedSignature, client: InferenceClient, counts: Counts, suspect: SuspectReporter
    ) -> None:
        self.signature = signature
        self._client = client
        self._counts = counts
        self._suspect = suspect
        self._loop = asyncio.get_running_loop()
        manifest = signature.model.manifest
        self._deadline_seconds = manifest.policy.deadline_ms / 1000
        self._queue = BatchQueue(signature.max_rows, self._deadline_seconds)
        self._costs: dict[Hashable, CallCost] = {}
        # By default it depends on Triton's host, and is at least 2. Each reply corrects it.
        self._concurrency = manifest.concurrency or 2 if manifest.packed else 1
        self._senders: set[asyncio.Task[None]] = set()
        self._in_flight = 0
        self._rows_in_flight = 0
        self._parts_in_flight = 0
        self._sent_at: dict[RequestPart, float] = {}
        """By its first part, when each call in flight was sent. A call is removed once it is overdue."""
        self._watches_overdue = False
        self._last_seconds = math.inf
        self._polled_at = 0.0

    @property
    def version(self) -> tuple[str, int]:
        manifest = self.signature.model.manifest
        return manifest.service, manifest.version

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
        trial: Route | None = None,
    ) -> Tensors:
        """`size` is in bytes. With `undeclared_shapes`, the first axis may not be rows: nothing is merged or split."""
        signature, queue = self.signature, self._queue
        if queue.requests >= self._max_queued() and not trial:
            await self._require_room()
        rows = shared_rows(inputs) if signature.max_rows and not undeclared_shapes else 0
        key, length = merging.merge_key(signature, inputs, outputs) if rows and signature.mergeable else (None, 0)
        cost = (self._costs.get(key) or self._new_cost(key)) if key else None
        if rows > 1 and (part_rows := self._rows_per_part(size, rows, cost)) < rows:
            return await self._run_split(inputs, outputs, rows, part_rows, context, cost, trial or Route())
        answer = self._loop.create_future()
        now = self._loop.time()
        if trial:
            fields = inputs, outputs, rows, size, context, now, answer, undeclared_shapes
            part: RequestPart = _RoutedPart(*fields, route=trial, whole_inputs=inputs)
            queue.add(trial, part, mergeable=False)
        else:
            part = RequestPart(inputs, outputs, rows, size, context, now, answer, undeclared_shapes, cost, length)
            queue.add(key, part, mergeable=key is not None)
        self._start_sender()
        try:
            return await part.answer
        except asyncio.CancelledError:
            queue.withdraw({context})
            raise

    def _new_cost(self, key: Hashable) -> CallCost:
        if len(self._costs) >= _MAX_COSTS:  # Callers choose the shapes.
            del self._costs[next(iter(self._costs))]
        return self._costs.setdefault(key, CallCost())

    def _rows_per_part(self, size: int, rows: int, cost: CallCost | None) -> int:
        """A request is also split if it would run so long that the backend's watchdog ended the model's process."""
        max_bytes = cost.max_unsplit_bytes(max(self._deadline_seconds, _MIN_PART_SECONDS)) if cost else 0
        in_time = int(max_bytes * rows / (size or 1)) if max_bytes else rows
        return min(max(in_time, math.ceil(rows / _MAX_PARTS)), self.signature.max_rows)

    def _max_queued(self) -> int:
        limit = self.signature.max_queue
        return min(limit, _HEAVY_QUEUE_REQUESTS) if self._queue.bytes > _HEAVY_QUEUE_BYTES else limit

    async def _require_room(self) -> None:
        """Drop the requests whose callers have disconnected, and raise if the queue is still full."""
        now = self._loop.time()
        if now - self._polled_at > max(4 * _POLL_AFTER_SECONDS, self.queued / _MAX_POLLS_PER_SECOND):
            self._polled_at = now
            await self._drop_disconnected(self._queue.parts())
        # Requests that are about to be sent to a free instance do not count against the limit.
        if self.queued >= self._max_queued() + max(self._max_in_flight() - self._in_flight, 0):
            service = quote(self.signature.model.manifest.service)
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
        size: int,
        context: RequestContext,
        cost: CallCost | None,
        route: Route,
    ) -> Tensors:
        if rows > (limit := size * _MAX_PARTS if self.signature.mergeable else size):
            raise errors.TooLargeError(f"expected at most {limit} rows, got {rows}; send fewer at a time")
        context.reserve(size_of(inputs) + rows // size * _PART_OVERHEAD_BYTES)
        counts = [min(size, rows - start) for start in range(0, rows, size)]
        pieces = zip(*(split_rows(tensor, counts) for tensor in inputs.values()), strict=True)
        now = self._loop.time()
        parts: list[RequestPart] = []
        for piece, count in zip(pieces, counts, strict=True):
            part_inputs, last = dict(zip(inputs, piece, strict=True)), len(parts) == len(counts) - 1
            answer = self._loop.create_future()
            fields = part_inputs, outputs, count, size_of(part_inputs), context, now, answer
            parts.append(_RoutedPart(*fields, cost=cost, counted=last, route=route, whole_inputs=inputs))
            self._queue.add(route, parts[-1], mergeable=False)
        self._start_sender()
        try:
            answers = [await part.answer for part in parts]
        finally:
            self._queue.withdraw({context})
            for part in parts:
                if not part.answer.cancel() and not part.answer.cancelled():
                    part.answer.exception()  # Stops asyncio from logging it. The caller gets only the first failure.
        return merging.join_parts(answers, counts)

    def _max_in_flight(self) -> int:
        model = self.signature.model
        instances = model.instances * self._client.pool.live_replicas
        slots = instances * self._concurrency
        if model.has_queue_delay and self.signature.max_rows:
            # Triton delays a call until its batch is full, so send enough rows to fill it.
            return self._in_flight + (self._rows_in_flight < slots * self.signature.max_rows)
        if self._last_seconds >= _FAST_CALL_SECONDS:
            return slots
        if not self._queue.has_room():
            return slots + instances
        # For a trivial model, a second call would cost more than waiting for the first and merging.
        overdue = self._in_flight - len(self._sent_at)
        return min(instances + overdue, slots) if self._last_seconds < _TRIVIAL_CALL_SECONDS else slots

    def _may_send(self) -> bool:
        return not self._in_flight or self._in_flight < self._max_in_flight()

    def _fair_share(self) -> int:
        """The most requests for one call. If it took nearly all, the calls beside it would run the rest singly."""
        at_once = 1 if self._last_seconds < _TRIVIAL_CALL_SECONDS else self._concurrency
        return math.ceil((self._queue.requests + self._parts_in_flight) / at_once)

    def _watch_overdue(self) -> None:
        """Let others pass the calls that turn out not to be trivial. A timer for each call would cost more."""
        overdue_if_sent = self._loop.time() - _OVERDUE_SECONDS
        self._sent_at = {first: sent for first, sent in self._sent_at.items() if sent > overdue_if_sent}
        self._watches_overdue = bool(self._sent_at)
        if self._watches_overdue:
            self._loop.call_later(min(self._sent_at.values()) - overdue_if_sent + _CLOCK_TICK, self._watch_overdue)
        if self._queue.requests:
            self._start_sender()

    def _start_sender(self) -> None:
        """Start a task that sends what is queued, unless one is about to, or no more calls may be in flight."""
        if len(self._senders) == self._in_flight and self._may_send():
            self._senders.add(self._loop.create_task(self._send_all()))

    async def _send_all(self) -> None:
        queue = self._queue
        was_merged = False
        try:
            while queue.requests and self._may_send():
                if was_merged or queue.requests > 1:
                    await self._wait_for_arrivals()
                    if not queue.requests:
                        break
                now = self._loop.time()
                parts = queue.take(now, self._fair_share() if queue.requests > 1 else 1)
                was_merged = len(parts) > 1
                rows = sum([part.rows or 1 for part in parts])
                self._sent_at[parts[0]] = now
                if not self._watches_overdue and self._concurrency > 1:
                    self._watches_overdue = True
                    self._loop.call_later(_OVERDUE_SECONDS, self._watch_overdue)
                self._in_flight += 1
                self._rows_in_flight += rows
                self._parts_in_flight += len(parts)
                try:
                    if queue.requests:
                        self._start_sender()
                    await self._send(parts)
                finally:
                    self._in_flight -= 1
                    self._rows_in_flight -= rows
                    self._parts_in_flight -= len(parts)
                    self._sent_at.pop(parts[0], None)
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
            if part.context.deadline <= now:
                late = errors.DeadlineExceededError("the request waited in the queue past the service's deadline")
                _fail([part], late)
        parts = [part for part in parts if not part.answer.done()]
        if not parts:
            return
        try:
            answers = await self._call(parts)
        except Exception as error:
            if retries.may_have_crashed_model(error):
                self._counts.increase(declared.CRASHED_CALLS, self.version[:1])
                for part in parts:
                    inputs = part.whole_inputs if isinstance(part, _RoutedPart) else part.inputs
                    self._suspect(self.signature, inputs, part.outputs)
            if not retries.in_halves(len(parts), error):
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
            inputs, rows = merging.merge_inputs(signature, parts), sum([part.rows for part in parts])
            size = size_of(inputs)
            # A call can belong to only one trace. Prefer a sampled one, whose `traceparent` ends in the flags 01.
            traces = [part.context.trace for part in parts if part.context.trace]
            trace = max(traces, key=lambda headers: headers[0][1][-2:], default=())
        route = first.route if isinstance(first, _RoutedPart) else None
        version, sent = self.version, time.perf_counter()
        self._counts.observe(declared.MERGED, version, len(parts))
        self._counts.observe(declared.QUEUE_SECONDS, version, self._loop.time() - first.arrived)
        try:
            result = await self._client.infer(
                signature, inputs, first.outputs, rows, first.undeclared_shapes, trace, route
            )
        finally:
            self._counts.observe(declared.TRITON_SECONDS, version, time.perf_counter() - sent)
        self._concurrency, self._last_seconds = result.concurrency, result.seconds
        if first.cost:
            first.cost.observe(size, result.seconds, size_of(result.outputs))
        return [result.outputs] if len(parts) == 1 else merging.split_outputs(signature, parts, result.outputs)


def _fail(parts: Sequence[RequestPart], error: Exception) -> None:
    for part in parts:
        if not part.answer.done():
            part.answer.set_exception(error)
