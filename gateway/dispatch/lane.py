"""The way to one Triton model, where requests are merged and split.

A gRPC call costs about the same whatever its size. So each model instance has one call in flight, and what
arrives meanwhile leaves as one call after it. Only when that next call could hold no more, and the model is quick,
does it leave early, to keep the instance busy. Nothing waits on a timer: a request that finds an instance free
goes at once.

Requests wait here and not in Triton, where nothing could take them back. So a call keeps its place until Triton
answers, even if its callers have given up.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from itertools import compress

from gateway.dispatch.layout import rows_of
from gateway.dispatch.model import TritonModel
from gateway.dispatch.waiting import Caller, Metadata, Part, Tensors, Waiting
from tritongate_core.errors import (
    AbandonedError,
    DeadlineExceededError,
    InternalError,
    InvalidArgumentError,
    QueueFullError,
    TooLargeError,
    quote,
)
from tritongate_core.tensor import Tensor, join_rows, size_of, split_rows

Infer = Callable[[TritonModel, Mapping[str, Tensor], tuple[str, ...], float, Metadata], Awaitable[Tensors]]
"""One call to Triton: model, inputs, outputs wanted, seconds allowed, trace context."""

_MOST_PARTS = 1 << 13
_PART_BYTES = 2048  # What a part takes beside its values.
# A long queue of large requests adds memory and delay, and no throughput.
_HEAVY_QUEUE_BYTES, _HEAVY_QUEUE_REQUESTS = 48 << 20, 64
_QUIET_TURNS = 4  # Turns of the event loop that a request takes from the listener to here.
_QUICK_SECONDS = 0.05  # For a slower call, the gap before the next one does not matter.
_HUNG_SECONDS = 60  # How long past the deadline a call keeps its place.
_CHECK_CALLER_AFTER = 0.05  # Seconds of waiting after which it pays to ask whether the caller is still there.
_CHECKS_PER_SECOND = 400  # Asking a whole full queue more often would take the CPU that the model needs.


class Lane:
    def __init__(
        self, model: TritonModel, infer: Infer, replicas: int, on_call: Callable[[TritonModel, int], None]
    ) -> None:
        self.model = model
        self._infer = infer
        self.replicas = replicas
        self._on_call = on_call
        self._loop = asyncio.get_running_loop()
        self._waiting = Waiting()
        self._senders: set[asyncio.Task[None]] = set()
        self._in_flight = 0
        self._rows_in_flight = 0
        self._quick = False
        self._swept = 0.0

    @property
    def waiting(self) -> int:
        return self._waiting.requests

    @property
    def idle(self) -> bool:
        return not self._senders and not self._waiting.requests

    async def run(self, inputs: Tensors, outputs: tuple[str, ...], caller: Caller) -> Tensors:
        model = self.model
        waiting = self._waiting
        if waiting.requests >= self._most_waiting():
            await self._make_room()
        rows = rows_of(inputs) if model.max_rows else 0
        if rows > model.max_rows:
            return await self._run_split(inputs, outputs, rows, caller)
        part = Part(inputs, outputs, rows, caller, self._loop.time(), self._loop.create_future())
        key = (outputs, *inputs, *[tensor.shape[1:] for tensor in inputs.values()]) if rows and model.merges else None
        waiting.add(key, part, model.max_rows if key else 0)
        self._start_sender()
        try:
            return await part.answer
        except asyncio.CancelledError:
            waiting.withdraw({caller})
            raise

    def _most_waiting(self) -> int:
        most = self.model.manifest.policy.max_queue
        return min(most, _HEAVY_QUEUE_REQUESTS) if self._waiting.bytes > _HEAVY_QUEUE_BYTES else most

    async def _make_room(self) -> None:
        """Raise if the queue is full of callers who are still there."""
        now = self._loop.time()
        if now - self._swept > max(4 * _CHECK_CALLER_AFTER, self._waiting.requests / _CHECKS_PER_SECOND):
            self._swept = now
            await self._drop_leavers(self._waiting.parts())
        waiting, manifest = self._waiting.requests, self.model.manifest
        # Those that are about to leave for a free instance are not waiting for anything.
        if waiting >= self._most_waiting() + max(self._window() - self._in_flight, 0):
            raise QueueFullError(f"service {quote(manifest.service)} has {waiting} requests waiting; try again later")

    async def _drop_leavers(self, parts: Sequence[Part]) -> None:
        oldest = self._loop.time() - _CHECK_CALLER_AFTER
        asked = {part.caller: part for part in parts if part.arrived < oldest and not part.answer.done()}
        if asked:
            answers = await asyncio.gather(*(caller.has_left() for caller in asked))
            left = set(compress(asked, answers))
            _fail([part for part in parts if part.caller in left], AbandonedError("the caller left"))
            self._waiting.withdraw(left)

    async def _run_split(self, inputs: Tensors, outputs: tuple[str, ...], rows: int, caller: Caller) -> Tensors:
        size = self.model.max_rows
        # Without dynamic batching, nothing says that the rows are independent.
        if rows > (most := size * _MOST_PARTS if self.model.merges else size):
            raise TooLargeError(f"expected at most {most} rows, got {rows}; send fewer at a time")
        caller.hold(size_of(inputs) + rows // size * _PART_BYTES)
        counts = [min(size, rows - start) for start in range(0, rows, size)]
        pieces = zip(*(split_rows(tensor, counts) for tensor in inputs.values()), strict=True)
        now, key = self._loop.time(), object()
        parts: list[Part] = []
        for piece, count in zip(pieces, counts, strict=True):
            part_inputs, last = dict(zip(inputs, piece, strict=True)), len(parts) == len(counts) - 1
            parts.append(Part(part_inputs, outputs, count, caller, now, self._loop.create_future(), counted=last))
            self._waiting.add(key, parts[-1], 0)
        self._start_sender()
        try:
            answers = [await part.answer for part in parts]
        finally:
            self._waiting.withdraw({caller})
            for part in parts:
                if not part.answer.cancel() and not part.answer.cancelled():
                    part.answer.exception()  # Marks it as seen: the caller gets only the first failure.
        return _rejoin(answers, counts)

    def _window(self) -> int:
        """How many calls may be in flight now."""
        model = self.model
        instances = model.instances * self.replicas
        if model.waits:  # Triton holds a call until its batch fills, so let enough in to fill it.
            return self._in_flight + (self._rows_in_flight < instances * model.max_rows)
        return 2 * instances if self._quick and not self._waiting.has_room() else instances

    def _start_sender(self) -> None:
        """Unless one is already about to take what waits."""
        if len(self._senders) == self._in_flight < self._window():
            self._senders.add(self._loop.create_task(self._send_all()))

    async def _send_all(self) -> None:
        waiting = self._waiting
        busy = False
        try:
            while waiting.requests and self._in_flight < self._window():
                if busy or waiting.requests > 1:
                    await self._let_arrivals_in()
                    if not waiting.requests:
                        break
                parts = waiting.take()
                busy = len(parts) > 1
                rows, started = sum([part.rows or 1 for part in parts]), self._loop.time()
                self._in_flight += 1
                self._rows_in_flight += rows
                try:
                    if waiting.requests:
                        self._start_sender()
                    await self._send(parts)
                finally:
                    self._in_flight -= 1
                    self._rows_in_flight -= rows
                    self._quick = self._loop.time() - started < _QUICK_SECONDS
        finally:
            self._senders.discard(asyncio.current_task())

    async def _let_arrivals_in(self) -> None:
        """Under load, more requests are already in this process, a few steps behind. They can share the call."""
        quiet = 0
        while quiet < _QUIET_TURNS and self._waiting.has_room():
            before = self._waiting.requests
            await asyncio.sleep(0)
            quiet = quiet + 1 if self._waiting.requests == before else 0

    async def _send(self, parts: list[Part]) -> None:
        """Settle every part's answer."""
        await self._drop_leavers(parts)
        now = self._loop.time()
        if expired := [part for part in parts if part.caller.deadline <= now]:
            _fail(expired, DeadlineExceededError("the request waited in the queue past the service's deadline"))
        parts = [part for part in parts if not part.answer.done()]
        if not parts:
            return
        self._on_call(self.model, len(parts))
        try:
            answers = await self._call(parts)
        except Exception as error:
            if len(parts) == 1 or not isinstance(error, InvalidArgumentError | InternalError):
                _fail(parts, error)
                return
        else:
            for part, answer in zip(parts, answers, strict=True):
                if not part.answer.done():
                    part.answer.set_result(answer)
            return
        # One request may have failed them all. Halve until it stands alone.
        half = len(parts) // 2
        await self._send(parts[:half])
        await self._send(parts[half:])

    async def _call(self, parts: Sequence[Part]) -> list[Tensors]:
        first = parts[0]
        seconds = self.model.manifest.policy.deadline_ms / 1000 + _HUNG_SECONDS
        if len(parts) == 1:
            return [await self._infer(self.model, first.inputs, first.outputs, seconds, first.caller.trace)]
        merged = {name: join_rows([part.inputs[name] for part in parts]) for name in first.inputs}
        # A call can belong to one trace only. The flags end `traceparent`, and 01 marks a trace that is kept.
        traces = [part.caller.trace for part in parts if part.caller.trace]
        trace = max(traces, key=lambda headers: headers[0][1][-2:], default=())
        outputs = await self._infer(self.model, merged, first.outputs, seconds, trace)
        counts = [part.rows for part in parts]
        _require_rows(outputs, sum(counts))
        answers: list[Tensors] = [{} for _ in parts]
        for name, tensor in outputs.items():
            for answer, piece in zip(answers, split_rows(tensor, counts), strict=True):
                answer[name] = piece
        return answers


def _fail(parts: Sequence[Part], error: Exception) -> None:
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


def _rejoin(answers: Sequence[Tensors], counts: Sequence[int]) -> Tensors:
    for answer, count in zip(answers, counts, strict=True):
        _require_rows(answer, count)
    for name, first in answers[0].items():
        if any(answer[name].shape[1:] != first.shape[1:] for answer in answers):
            raise InternalError(
                f"the width of output {quote(name)} depends on the rows sent, so this signature cannot be batched; "
                "build it with batching off"
            )
    return {name: join_rows([answer[name] for answer in answers]) for name in answers[0]}
