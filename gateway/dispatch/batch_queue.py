"""The queue of one batcher.

Requests that may share a call wait in one group, and the groups are served round-robin. A request with too many rows
for one call is split into parts that form a group of their own, so it takes turns with small requests.

A merged call is bounded by the signature's rows, and by what earlier calls of its group cost in time and in reply
bytes. Until one has been measured, requests go alone.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import Hashable, Set
from dataclasses import dataclass

from gateway.dispatch.context import RequestContext
from gateway.dispatch.inference import Tensors
from gateway.dispatch.triton_pool import ReplicaPin
from tritongate_core.call_cost import CallCost

MergeKey = tuple[Hashable, ...]

_MAX_MERGED_BYTES = 4 << 20  # Each way. Beyond this, copying costs more than another call.
# A merged call should end within its first request's deadline. The lower bound keeps calls large under overload, when
# that request has little time left, and small calls would only lower the throughput.
_MIN_SHARE_OF_DEADLINE, _MAX_SHARE_OF_DEADLINE = 0.25, 0.5


@dataclass(slots=True, eq=False)
class RequestPart:
    """A whole request, or one slice of its rows."""

    inputs: Tensors
    outputs: tuple[str, ...]
    rows: int
    size: int
    """Of the inputs, in bytes."""
    context: RequestContext
    arrived: float
    answer: asyncio.Future[Tensors]
    undeclared_shapes: bool = False
    cost: CallCost | None = None
    """Of calls like this one; None if its signature cannot be merged."""
    length: int = 0
    """The size of its dynamic axes, if it may be padded along them."""
    pin: ReplicaPin | None = None
    """Of a request that is split, or on trial. Such a part is never merged."""
    whole_inputs: Tensors | None = None
    """Of a request that is split."""
    counted: bool = True
    """Whether it counts as a waiting request. Of a split request, only the last part does."""


class BatchQueue:
    def __init__(self, max_rows: int, deadline_seconds: float) -> None:
        self._max_rows = max_rows
        self._deadline_seconds = deadline_seconds
        self.requests = 0
        self.bytes = 0
        self._capacity: float | None = None
        """How many requests like the first leave room in a call. It is worked out anew once a part has left."""
        self._groups: dict[MergeKey | ReplicaPin | None, deque[RequestPart]] = defaultdict(deque)

    def add(self, key: MergeKey | None, part: RequestPart) -> None:
        """Parts with the same key may share a call. One with no key, or with a pin, goes alone."""
        self._groups[part.pin or key].append(part)
        self.requests += part.counted
        self.bytes += part.size

    def parts(self) -> list[RequestPart]:
        return [part for group in self._groups.values() for part in group]

    def withdraw(self, contexts: Set[RequestContext]) -> None:
        """Remove these requests' parts, which frees their places and their memory."""
        for key, group in list(self._groups.items()) if contexts else ():
            self._subtract([part for part in group if part.context in contexts])
            self._groups[key] = deque([part for part in group if part.context not in contexts])
            if not self._groups[key]:
                del self._groups[key]

    def has_room(self) -> bool:
        """Whether the whole queue fits in one call, with room for about one more request."""
        if len(self._groups) != 1:
            return False
        if self._capacity is None:  # This is asked for every request that finds the model busy.
            ((key, (first, *_)),) = self._groups.items()
            by_bytes = self._max_bytes(first, first.arrived) / (first.size or 1) - 1 / (first.rows or 1)
            self._capacity = min(by_bytes, (self._max_rows - 1) / first.rows) if isinstance(key, tuple) else 0
        return 0 < self.requests <= self._capacity

    def take(self, now: float, max_parts: int) -> list[RequestPart]:
        """Remove and return the parts for the next call: as many as fit, from the next group."""
        key = next(iter(self._groups))
        group = self._groups.pop(key)
        parts = [first := group.popleft()]
        if group and isinstance(key, tuple) and (max_bytes := self._max_bytes(first, now)):
            # Every row is counted at the size of the largest, which is what padding makes of it.
            rows, row_bytes = first.rows, first.size / first.rows
            while group and len(parts) < max_parts:
                part = group[0]
                rows += part.rows
                if part.size > row_bytes * part.rows:
                    row_bytes = part.size / part.rows
                if rows > self._max_rows or rows * row_bytes > max_bytes:
                    break
                parts.append(group.popleft())
        if group:
            self._groups[key] = group
        self._subtract(parts)
        return parts

    def _max_bytes(self, first: RequestPart, now: float) -> float:
        """The input that a merged call may have if it starts with this part."""
        if first.cost is None:
            return 0
        share_left = (first.context.deadline - now) / self._deadline_seconds
        seconds = self._deadline_seconds * min(max(share_left, _MIN_SHARE_OF_DEADLINE), _MAX_SHARE_OF_DEADLINE)
        return min(first.cost.max_input_bytes(seconds, _MAX_MERGED_BYTES), _MAX_MERGED_BYTES)

    def _subtract(self, parts: list[RequestPart]) -> None:
        self._capacity = None
        for part in parts:
            self.requests -= part.counted
            self.bytes -= part.size
