"""The queue of one batcher.

Requests that may share a call wait in one group, and the groups are served round-robin. A request with too many rows
for one call is split into parts that form a group of their own, so it takes turns with small requests.
"""

import asyncio
from collections import deque
from collections.abc import Hashable, Set
from dataclasses import dataclass

from gateway.dispatch.context import RequestContext
from gateway.dispatch.inference import Tensors
from tritongate_core.tensor import size_of

_MAX_MERGED_BYTES = 4 << 20  # Beyond this, copying costs more than another call. Triton's own batcher takes over.


@dataclass(slots=True, eq=False)
class RequestPart:
    """A whole request, or one slice of its rows."""

    inputs: Tensors
    outputs: tuple[str, ...]
    rows: int
    context: RequestContext
    arrived: float
    answer: asyncio.Future[Tensors]
    undeclared_shapes: bool = False
    counted: bool = True
    """Whether it counts as a waiting request. Of a split request, only the last part does."""
    size: int = 0
    """Of the inputs, in bytes. The queue sets it."""


@dataclass(slots=True)
class _MergeGroup:
    parts: deque[RequestPart]
    capacity: int
    """The rows that fit in one call; 0 if its parts cannot be merged."""


class BatchQueue:
    def __init__(self) -> None:
        self.requests = 0
        self.bytes = 0
        self._groups: dict[Hashable, _MergeGroup] = {}

    def add(self, key: Hashable, part: RequestPart, max_rows: int) -> None:
        """Parts with the same key may share a call of up to `max_rows` rows."""
        part.size = size_of(part.inputs)
        group = self._groups.get(key)
        if group is None:
            row_bytes = part.size // (part.rows or 1)
            group = self._groups[key] = _MergeGroup(deque(), min(max_rows, _MAX_MERGED_BYTES // (row_bytes or 1)))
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
        return len(group.parts) * group.parts[0].rows < group.capacity

    def take(self) -> list[RequestPart]:
        """Remove and return the parts for the next call: as many as fit, from the next group."""
        key = next(iter(self._groups))
        group = self._groups.pop(key)
        queue = group.parts
        parts = [queue.popleft()]
        room = group.capacity - parts[0].rows
        while queue and 0 < queue[0].rows <= room:
            room -= queue[0].rows
            parts.append(queue.popleft())
        if queue:
            self._groups[key] = group
        self._subtract(parts)
        return parts

    def _subtract(self, parts: list[RequestPart]) -> None:
        for part in parts:
            self.requests -= part.counted
            self.bytes -= part.size
