"""When a batcher sends a call, and what goes into it. This module does no I/O, and is told the time.

A gRPC call costs about the same whatever its size. So only as many calls are in flight as the model can run at once,
and the requests that arrive meanwhile are merged into the next. That call is sent early only if it is full and the
model is fast, to keep the instance busy. There is no batching timer: a request that finds the model free goes at once.
"""

import math
from collections.abc import Hashable, Sequence

from gateway.dispatch.batch_queue import BatchQueue, RequestPart
from gateway.dispatch.services import ServedSignature
from tritongate_core.call_cost import CallCost

MAX_PARTS = 1 << 13
OVERDUE_SECONDS = 0.02
"""A call to a trivial model that takes longer than this no longer holds the others back."""

# A long queue of large requests adds memory and delay but no throughput, so past this size a lower limit applies.
_HEAVY_QUEUE_BYTES, _HEAVY_QUEUE_REQUESTS = 48 << 20, 64
_FAST_CALL_SECONDS = 0.05  # After a slower call, the idle gap before the next one is negligible.
_TRIVIAL_CALL_SECONDS = 0.002  # A second call to such a model would cost more than waiting for the first and merging.
_MIN_PART_SECONDS = 5
_MAX_COSTS = 1024


class BatchPolicy:
    """Each `replicas` is the number of Tritons that answer."""

    def __init__(self, signature: ServedSignature) -> None:
        self._signature = signature
        manifest = signature.model.manifest
        self._deadline_seconds = manifest.policy.deadline_ms / 1000
        self.queue = BatchQueue(signature.max_rows, self._deadline_seconds)
        self.in_flight: dict[RequestPart, tuple[float, Sequence[RequestPart]]] = {}
        """By its first part: when each call was sent, and all its parts."""
        self._costs: dict[Hashable, CallCost] = {}
        # By default the concurrency depends on Triton's host, and is at least 2. Each reply corrects it.
        self._concurrency = manifest.concurrency or 2 if manifest.packed else 1
        self._last_seconds = math.inf

    def cost_of(self, merge_key: Hashable) -> CallCost:
        if (cost := self._costs.get(merge_key)) is None:
            if len(self._costs) >= _MAX_COSTS:  # Callers choose the shapes.
                del self._costs[next(iter(self._costs))]
            cost = self._costs[merge_key] = CallCost()
        return cost

    def rows_per_part(self, size: int, rows: int, cost: CallCost | None) -> int:
        """A request is also split if it would run so long that the backend's watchdog ended the model's process."""
        max_bytes = cost.max_unsplit_bytes(max(self._deadline_seconds, _MIN_PART_SECONDS)) if cost else 0
        in_time = int(max_bytes * rows / (size or 1)) if max_bytes else rows
        return min(max(in_time, math.ceil(rows / MAX_PARTS)), self._signature.max_rows)

    def is_queue_full(self, now: float, replicas: int) -> bool:
        """Requests that are about to be sent to a free instance do not count against the limit."""
        limit = self._signature.max_queue
        if self.queue.bytes > _HEAVY_QUEUE_BYTES:
            limit = min(limit, _HEAVY_QUEUE_REQUESTS)
        beyond = self.queue.requests - limit
        return beyond >= 0 and beyond >= self._max_in_flight(now, replicas) - len(self.in_flight)

    def may_send(self, now: float, replicas: int) -> bool:
        return not self.in_flight or len(self.in_flight) < self._max_in_flight(now, replicas)

    def start_call(self, now: float) -> list[RequestPart]:
        """Take the next call's parts from the queue. The call is in flight until `end_call`."""
        share = 1
        if self.queue.requests > 1:  # If one call took nearly all, the calls beside it would run the rest singly.
            requests = self.queue.requests + sum([len(parts) for _, parts in self.in_flight.values()])
            share = requests if self.is_trivial else math.ceil(requests / self._concurrency)
        parts = self.queue.take(now, share)
        self.in_flight[parts[0]] = now, parts
        return parts

    def end_call(self, parts: Sequence[RequestPart]) -> None:
        del self.in_flight[parts[0]]

    def observe(self, seconds: float, concurrency: int) -> None:
        """Learn from a reply how long the model took, and how many calls an instance runs at once."""
        self._last_seconds, self._concurrency = seconds, concurrency

    @property
    def is_trivial(self) -> bool:
        return self._last_seconds < _TRIVIAL_CALL_SECONDS

    def _max_in_flight(self, now: float, replicas: int) -> int:
        model, max_rows = self._signature.model, self._signature.max_rows
        instances = model.instances * (1 if model.manifest.stateful else replicas)
        slots = instances * self._concurrency
        if model.has_queue_delay and max_rows:
            # Triton delays a call until its batch is full, so send enough rows to fill it.
            rows = sum([part.rows or 1 for _, parts in self.in_flight.values() for part in parts])
            return len(self.in_flight) + (rows < slots * max_rows)
        if self._last_seconds >= _FAST_CALL_SECONDS:
            return slots
        if not self.queue.has_room():
            return slots + instances
        if not self.is_trivial:
            return slots
        overdue = 0
        for sent, _ in self.in_flight.values():
            overdue += now - sent > OVERDUE_SECONDS
        return min(instances + overdue, slots)
