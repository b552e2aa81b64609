"""Merges small requests for one signature into one Triton call, and splits large ones into several.

A gRPC call costs about the same whatever its size. So each model instance has one call in flight, and the requests that
arrive meanwhile are merged into the next. That call is sent early only if it is full and the model is fast, to keep the
instance was_merged. There is no batching timer: a request that finds an instance free is sent at once.

Requests queue here because Triton could not drop them when their callers disconnect. For the same reason, a call counts
as in flight until Triton answers, even if its callers have given up.
"""

import asyncio
from collections.abc import Callable, Sequence
from itertools import compress

from gateway.dispatch import retries
from gateway.dispatch.batch_queue import BatchQueue, RequestPart
from gateway.dispatch.context import RequestContext
from gateway.dispatch.inference import InferenceClient, Tensors, shared_rows
from gateway.dispatch.services import ServedSignature
from tritongate_core import errors
from tritongate_core.errors import InternalError, quote
from tritongate_core.tensor import join_rows, size_of, split_rows

CallCounter = Callable[[tuple[str, int], int], None]
"""Counts a call to Triton, given its service and version, and the number of requests merged into it."""

_MAX_PARTS = 1 << 13
_PART_OVERHEAD_BYTES = 2048
# A long queue of large requests adds memory and delay but no throughput, so past this size a lower limit applies.
_HEAVY_QUEUE_BYTES, _HEAVY_QUEUE_REQUESTS = 48 << 20, 64
_ARRIVAL_TURNS = 4  # The turns of the event loop that a request takes to get from the listener to here.
_FAST_CALL_SECONDS = 0.05  # After a slower call, the idle gap before the next one is negligible.
_POLL_AFTER_SECONDS = 0.05  # Only a request that has waited this long is worth polling for a disconnect.
_MAX_POLLS_PER_SECOND = 400  # Polling a full queue more often would take CPU from the model.


class ModelBatcher:
    def __init__(self, signature: ServedSignature, client: InferenceClient, count_call: CallCounter) -> None:
        self.signature = signature
        self._client = client
        self._count_call = count_call
        self._loop = asyncio.get_running_loop()
        self._queue = BatchQueue()
        self._senders: set[asyncio.Task[None]] = set()
        self._in_flight = 0
        self._rows_in_flight = 0
        self._last_call_was_fast = False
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
        self, inputs: Tensors, outputs: tuple[str, ...], context: RequestContext, undeclared_shapes: bool = False
    ) -> Tensors:
        """A request with `undeclared_shapes` is never merged or split, since its first axis may not be rows."""
        signature, queue = self.signature, self._queue
        if queue.requests >= self._max_queued():
            await self._require_room()
        rows = shared_rows(inputs) if signature.max_rows and not undeclared_shapes else 0
        if rows > signature.max_rows:
            return await self._run_split(inputs, outputs, rows, context)
        answer = self._loop.create_future()
        part = RequestPart(inputs, outputs, rows, context, self._loop.time(), answer, undeclared_shapes)
        if rows and signature.mergeable:
            queue.add((outputs, *inputs, *[tensor.shape[1:] for tensor in inputs.values()]), part, signature.max_rows)
        else:
            queue.add(None, part, 0)
        self._start_sender()
        try:
            return await part.answer
        except asyncio.CancelledError:
            queue.withdraw({context})
            raise

    def _max_queued(self) -> int:
        limit = self.signature.model.manifest.policy.max_queue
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
        cutoff = self._loop.time() - _POLL_AFTER_SECONDS
        if polled := {part.context for part in parts if part.arrived < cutoff and not part.answer.done()}:
            gone = set(compress(polled, await asyncio.gather(*(context.is_disconnected() for context in polled))))
            _fail([part for part in parts if part.context in gone], errors.AbandonedError("the caller left"))
            self._queue.withdraw(gone)

    async def _run_split(
        self, inputs: Tensors, outputs: tuple[str, ...], rows: int, context: RequestContext
    ) -> Tensors:
        size = self.signature.max_rows
        if rows > (limit := size * _MAX_PARTS if self.signature.mergeable else size):
            raise errors.TooLargeError(f"expected at most {limit} rows, got {rows}; send fewer at a time")
        context.reserve(size_of(inputs) + rows // size * _PART_OVERHEAD_BYTES)
        counts = [min(size, rows - start) for start in range(0, rows, size)]
        pieces = zip(*(split_rows(tensor, counts) for tensor in inputs.values()), strict=True)
        now, key = self._loop.time(), object()
        parts: list[RequestPart] = []
        for piece, count in zip(pieces, counts, strict=True):
            part_inputs, last = dict(zip(inputs, piece, strict=True)), len(parts) == len(counts) - 1
            answer = self._loop.create_future()
            parts.append(RequestPart(part_inputs, outputs, count, context, now, answer, counted=last))
            self._queue.add(key, parts[-1], 0)
        self._start_sender()
        try:
            answers = [await part.answer for part in parts]
        finally:
            self._queue.withdraw({context})
            for part in parts:
                if not part.answer.cancel() and not part.answer.cancelled():
                    part.answer.exception()  # Stops asyncio from logging it. The caller gets only the first failure.
        return _join_answers(answers, counts)

    def _max_in_flight(self) -> int:
        model = self.signature.model
        instances = model.instances * self._client.pool.live_replicas
        if model.has_queue_delay:  # Triton delays a call until its batch is full, so send enough rows to fill it.
            return self._in_flight + (self._rows_in_flight < instances * self.signature.max_rows)
        return 2 * instances if self._last_call_was_fast and not self._queue.has_room() else instances

    def _start_sender(self) -> None:
        """Start a task that sends what is queued, unless one is about to, or no more calls may be in flight."""
        if len(self._senders) == self._in_flight < self._max_in_flight():
            self._senders.add(self._loop.create_task(self._send_all()))

    async def _send_all(self) -> None:
        queue = self._queue
        was_merged = False
        try:
            while queue.requests and self._in_flight < self._max_in_flight():
                if was_merged or queue.requests > 1:
                    await self._wait_for_arrivals()
                    if not queue.requests:
                        break
                parts = queue.take()
                was_merged = len(parts) > 1
                rows, started = sum([part.rows or 1 for part in parts]), self._loop.time()
                self._in_flight += 1
                self._rows_in_flight += rows
                try:
                    if queue.requests:
                        self._start_sender()
                    await self._send(parts)
                finally:
                    self._in_flight -= 1
                    self._rows_in_flight -= rows
                    self._last_call_was_fast = self._loop.time() - started < _FAST_CALL_SECONDS
        finally:
            self._senders.discard(asyncio.current_task())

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
        if expired := [part for part in parts if part.context.deadline <= now]:
            _fail(expired, errors.DeadlineExceededError("the request waited in the queue past the service's deadline"))
        parts = [part for part in parts if not part.answer.done()]
        if not parts:
            return
        self._count_call(self.version, len(parts))
        try:
            answers = await self._call(parts)
        except Exception as error:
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
        first, signature, infer = parts[0], self.signature, self._client.infer
        if len(parts) == 1:
            trace = first.context.trace
            return [await infer(signature, first.inputs, first.outputs, first.rows, first.undeclared_shapes, trace)]
        merged = {name: join_rows([part.inputs[name] for part in parts]) for name in first.inputs}
        # A call can belong to only one trace. Prefer a sampled one, whose `traceparent` ends in the flags 01.
        traces = [part.context.trace for part in parts if part.context.trace]
        trace = max(traces, key=lambda headers: headers[0][1][-2:], default=())
        counts = [part.rows for part in parts]
        rows = sum(counts)
        outputs = await infer(signature, merged, first.outputs, rows, False, trace)
        _require_rows(outputs, rows)
        answers: list[Tensors] = [{} for _ in parts]
        for name, tensor in outputs.items():
            for answer, piece in zip(answers, split_rows(tensor, counts), strict=True):
                answer[name] = piece
        return answers


def _fail(parts: Sequence[RequestPart], error: Exception) -> None:
    for part in parts:
        if not part.answer.done():
            part.answer.set_exception(error)


def _require_rows(outputs: Tensors, rows: int) -> None:
    for name, tensor in outputs.items():
        if tensor.shape[:1] != (rows,):
            raise InternalError(
                f"output {quote(name)} has shape {list(tensor.shape)} for {rows} rows, so this signature cannot be "
                "batched; build it with batching off"
            )


def _join_answers(answers: Sequence[Tensors], counts: Sequence[int]) -> Tensors:
    for answer, count in zip(answers, counts, strict=True):
        _require_rows(answer, count)
    for name, first in answers[0].items():
        if any(answer[name].shape[1:] != first.shape[1:] for answer in answers):
            raise InternalError(
                f"the width of output {quote(name)} depends on the rows sent, so this signature cannot be batched; "
                "build it with batching off"
            )
    return {name: join_rows([answer[name] for answer in answers]) for name in answers[0]}
