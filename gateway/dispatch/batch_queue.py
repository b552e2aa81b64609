"""The queue of one batcher.

Requests that may share a call wait in one group, and the groups are served round-robin. A request with too many rows
for one call is split into parts that form a group of their own, so it takes turns with small requests.

A merged call is bounded by the signature's rows, and by what earlier calls of its group cost in time and in reply
bytes. Until one has been measured, requests go alone.
"""

import asyncio
from collections import deque
from collections.abc import Hashable, Set
from dataclasses import dataclass
from itertools import islice

from gateway.dispatch.context import RequestContext
from gateway.dispatch.inference import Tensors
from gateway.dispatch.triton_pool import ReplicaPin
from tritongate_core.call_cost import CallCost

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


@dataclass(slots=True)
class _MergeGroup:
    parts: deque[RequestPart]
    mergeable: bool
    capacity: int | None = None
    """About how many rows fit in one call, as estimated when that was first asked."""


class BatchQueue:
    def __init__(self, max_rows: int, deadline_seconds: float) -> None:
        self._max_rows = max_rows
        self._deadline_seconds = deadline_seconds
        self.requests = 0
        self.bytes = 0
        self._groups: dict[Hashable, _MergeGroup] = {}

    def add(self, key: Hashable, part: RequestPart, *, mergeable: bool) -> None:
        """Parts with the same key take one turn together, and share a call if they are `mergeable`."""
        group = self._groups.get(key)
        if group is None:
            group = self._groups[key] = _MergeGroup(deque(), mergeable, None if mergeable else 0)
        group.parts.append(part)
        self.requests += part.counted
        self.bytes += part.size

    def parts(self) -> list[RequestPart]:
        return [part for group in self._groups.values() for part in group.parts]

    def withdraw(self, contexts: Set[RequestContext]) -> None:
        """Remove these requests' parts, which frees their places and their memory."""
        for key, group in list(self._groups.items()) if contexts else ():
            self._subtract([part for part in group.parts if part.context in contexts])
            group.parts = deque([part for part in group.parts if part.context not in contexts])
            if not group.parts:
                del self._groups[key]

    def has_room(self) -> bool:
        """Whether the whole queue fits in one call, with room for one more request."""
        if len(self._groups) != 1:
            return False
        (group,) = self._groups.values()
        first = group.parts[0]
        if group.capacity is None:
            fitting = self._max_bytes(first, first.arrived) * first.rows // (first.size or 1)
            group.capacity = min(self._max_rows, int(fitting))
        return len(group.parts) * first.rows < group.capacity

    def take(self, now: float, max_parts: int) -> list[RequestPart]:
        """Remove and return the parts for the next call: as many as fit, from the next group."""
        key = next(iter(self._groups))
        group = self._groups.pop(key)
        queue = group.parts
        parts = [first := queue.popleft()]
        if queue and group.mergeable and (max_bytes := self._max_bytes(first, now)):
            # Every row is counted at the size of the largest, which is what padding makes of it.
            rows, row_bytes, max_rows = first.rows, first.size / first.rows, self._max_rows
            for part in islice(queue, max_parts - 1):
                rows += part.rows
                if part.size > row_bytes * part.rows:
                    row_bytes = part.size / part.rows
                if rows > max_rows or rows * row_bytes > max_bytes:
                    break
                parts.append(part)
            for _ in parts[1:]:
                queue.popleft()
        if queue:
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
        for part in parts:
            self.requests -= part.counted
            self.bytes -= part.size
