"""The queue in front of one Triton model, where requests are merged and split.

A gRPC call costs about the same whatever its size. So only a small window of calls is in flight, and what
arrives meanwhile leaves as one call. Nothing waits on a timer: a request that finds the window open goes at once.

Requests wait in groups that may share a call (same outputs, same sizes beyond axis 0), and the groups take
turns. A request with more rows than the model takes waits as several parts in a group of its own, so it
takes turns with the small ones instead of blocking them.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from gateway.dispatch.layout import rows_of
from gateway.dispatch.model import Model
from gateway.errors import (
    AbandonedError,
    BadRequestError,
    DeadlineError,
    QueueFullError,
    ServerError,
    TooLargeError,
    quote,
)
from gateway.wire.tensor import Tensor, join_rows, split_rows

Tensors = dict[str, Tensor]
Infer = Callable[[Model, Mapping[str, Tensor], tuple[str, ...], float], Awaitable[Tensors]]
"""One call to Triton: model, inputs, outputs wanted, deadline."""

_CALLS_PER_INSTANCE = 2  # One that runs and one on its way.
_MERGED_BYTES = 4 << 20  # Beyond this, copying costs more than a call; Triton's own batcher takes over.
_MOST_PARTS = 1 << 16
_CHECK_CALLER_AFTER = 0.05  # Seconds of waiting after which it pays to ask whether the caller is still there.


class Caller(Protocol):
    @property
    def deadline(self) -> float:
        """When the caller stops waiting, by the event loop's clock."""

    async def has_left(self) -> bool: ...


@dataclass(slots=True, eq=False)
class _Part:
    """A request, or as many of its rows as the model takes at once."""

    inputs: Mapping[str, Tensor]
    outputs: tuple[str, ...]
    rows: int
    caller: Caller
    arrived: float
    answer: asyncio.Future[Tensors]
    holds_place: bool = True
    """Whether it counts against the queue limit. Of a split request, only the last part does."""


class Lane:
    def __init__(self, model: Model, infer: Infer, replicas: int, on_call: Callable[[Model, int], None]) -> None:
        self.model = model
        self.waiting = 0
        self._infer = infer
        self._replicas = replicas
        self._on_call = on_call
        self._loop = asyncio.get_running_loop()
        self._groups: dict[Hashable, deque[_Part]] = {}
        self._senders: set[asyncio.Task[None]] = set()
        self._starting = 0

    async def run(self, inputs: Tensors, outputs: tuple[str, ...], caller: Caller) -> Tensors:
        model = self.model
        window = _CALLS_PER_INSTANCE * model.instances * self._replicas
        if model.waits:
            window *= model.max_rows or 1  # Triton holds a call until its batch fills, so let enough in to fill it.
        # Requests that are about to go through the open window are not waiting for anything.
        if self.waiting >= model.manifest.policy.max_queue + window - len(self._senders) + self._starting:
            raise QueueFullError(
                f"service {quote(model.manifest.service)} has {self.waiting} requests waiting; try again later"
            )
        rows = rows_of(inputs) if model.max_rows else 0
        if rows > model.max_rows:
            return await self._run_split(inputs, outputs, rows, caller, window)
        key = None
        if rows and model.merges:
            key = (outputs, *inputs, *[tensor.shape[1:] for tensor in inputs.values()])
        part = _Part(inputs, outputs, rows, caller, self._loop.time(), self._loop.create_future())
        self._enqueue(key, (part,), window)
        try:
            return await part.answer
        finally:
            if part.holds_place:
                self._withdraw(key, part)

    async def _run_split(
        self, inputs: Tensors, outputs: tuple[str, ...], rows: int, caller: Caller, window: int
    ) -> Tensors:
        size = self.model.max_rows
        if rows > size * _MOST_PARTS:
            raise TooLargeError(f"expected at most {size * _MOST_PARTS} rows, got {rows}; send fewer at a time")
        counts = [min(size, rows - start) for start in range(0, rows, size)]
        pieces = zip(*(split_rows(tensor, counts) for tensor in inputs.values()), strict=True)
        now = self._loop.time()
        parts = [
            _Part(dict(zip(inputs, piece, strict=True)), outputs, count, caller, now, self._loop.create_future(), False)
            for piece, count in zip(pieces, counts, strict=True)
        ]
        parts[-1].holds_place = True
        key = object()
        self._enqueue(key, parts, window)
        try:
            answers = [await part.answer for part in parts]
        finally:
            self._groups.pop(key, None)
            self._release(parts[-1])
            for part in parts:
                if not part.answer.cancel() and not part.answer.cancelled():
                    part.answer.exception()  # Marks it as seen: the caller gets only the first failure.
        return _rejoin(answers, counts)

    def _enqueue(self, key: Hashable, parts: Sequence[_Part], window: int) -> None:
        group = self._groups.get(key)
        if group is None:
            self._groups[key] = deque(parts)
        else:
            group.extend(parts)
        self.waiting += 1
        self._start_sender(window)

    def _start_sender(self, window: int) -> None:
        if len(self._senders) < window and not self._starting:
            self._starting = 1
            self._senders.add(self._loop.create_task(self._send_all(window)))

    def _withdraw(self, key: Hashable, part: _Part) -> None:
        self._release(part)
        group = self._groups[key]
        group.remove(part)
        if not group:
            del self._groups[key]

    def _release(self, part: _Part) -> None:
        if part.holds_place:
            part.holds_place = False
            self.waiting -= 1

    async def _send_all(self, window: int) -> None:
        self._starting = 0
        try:
            while self._groups:
                parts = self._take()
                if self._groups:
                    self._start_sender(window)
                await self._send(parts)
        finally:
            self._senders.discard(asyncio.current_task())

    def _take(self) -> list[_Part]:
        """The next call: as much of the group whose turn it is as fits."""
        key = next(iter(self._groups))
        group = self._groups.pop(key)
        parts = [group.popleft()]
        if key is not None and group:
            first = parts[0]
            row_bytes = sum([len(tensor.data) for tensor in first.inputs.values()]) // first.rows
            room = min(self.model.max_rows, _MERGED_BYTES // max(row_bytes, 1)) - first.rows
            while group and group[0].rows <= room:
                room -= group[0].rows
                parts.append(group.popleft())
        if group:
            self._groups[key] = group
        for part in parts:
            self._release(part)
        return parts

    async def _send(self, parts: list[_Part]) -> None:
        """Settle every part's answer."""
        now = self._loop.time()
        for part in parts:
            if part.caller.deadline <= now:
                _fail([part], DeadlineError("the request waited in the queue past the service's deadline"))
            elif now - part.arrived > _CHECK_CALLER_AFTER and not part.answer.done() and await part.caller.has_left():
                _fail([part], AbandonedError("the caller left"))
        parts = [part for part in parts if not part.answer.done()]
        if not parts:
            return
        self._on_call(self.model, len(parts))
        try:
            answers = await self._call(parts)
        except Exception as error:
            if len(parts) == 1 or not isinstance(error, BadRequestError | ServerError):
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

    async def _call(self, parts: Sequence[_Part]) -> list[Tensors]:
        first = parts[0]
        if len(parts) == 1:
            return [await self._infer(self.model, first.inputs, first.outputs, first.caller.deadline)]
        merged = {name: join_rows([part.inputs[name] for part in parts]) for name in first.inputs}
        outputs = await self._infer(self.model, merged, first.outputs, max([part.caller.deadline for part in parts]))
        counts = [part.rows for part in parts]
        _require_rows(outputs, sum(counts))
        answers: list[Tensors] = [{} for _ in parts]
        for name, tensor in outputs.items():
            for answer, piece in zip(answers, split_rows(tensor, counts), strict=True):
                answer[name] = piece
        return answers


def _fail(parts: Sequence[_Part], error: Exception) -> None:
    for part in parts:
        if not part.answer.done():
            part.answer.set_exception(error)


def _require_rows(outputs: Tensors, rows: int) -> None:
    for name, tensor in outputs.items():
        if tensor.shape[:1] != (rows,):
            raise ServerError(
                f"output {quote(name)} has shape {list(tensor.shape)} for {rows} rows, so this signature cannot be "
                "batched; build it with batching off"
            )


def _rejoin(answers: Sequence[Tensors], counts: Sequence[int]) -> Tensors:
    for answer, count in zip(answers, counts, strict=True):
        _require_rows(answer, count)
    for name, first in answers[0].items():
        if any(answer[name].shape[1:] != first.shape[1:] for answer in answers):
            raise ServerError(
                f"the width of output {quote(name)} depends on the rows sent, so this signature cannot be batched; "
                "build it with batching off"
            )
    return {name: join_rows([answer[name] for answer in answers]) for name in answers[0]}
