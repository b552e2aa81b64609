"""The requests that wait for one Triton model.

They wait in groups that may share a call, and the groups take turns. A request with more rows than the model
takes waits as several parts in a group of its own, so it takes turns with small requests instead of blocking them.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Hashable, Mapping, Set
from dataclasses import dataclass
from typing import Protocol

from tritongate_core.tensor import Tensor, size_of

Tensors = dict[str, Tensor]
Metadata = tuple[tuple[str, str], ...]

_MERGED_BYTES = 4 << 20  # Beyond this, copying costs more than a call does; Triton's own batcher takes over.


class Caller(Protocol):
    @property
    def deadline(self) -> float:
        """When the caller stops waiting, by the event loop's clock."""

    @property
    def trace(self) -> Metadata:
        """Its W3C trace context, `traceparent` first; empty if it has none."""

    def hold(self, size: int) -> None:
        """Count at least this many bytes against the worker's limit. Raises if there is no room."""

    async def has_left(self) -> bool: ...


@dataclass(slots=True, eq=False)
class Part:
    """A request, or as many of its rows as the model takes at once."""

    inputs: Mapping[str, Tensor]
    outputs: tuple[str, ...]
    rows: int
    caller: Caller
    arrived: float
    answer: asyncio.Future[Tensors]
    counted: bool = True
    """Whether it counts as a waiting request. Of a split request, only the last part does."""
    size: int = 0
    """Of the inputs, in bytes. It is set as the part joins the queue."""


@dataclass(slots=True)
class _Group:
    parts: deque[Part]
    capacity: int
    """The rows that fit in one call; 0 if each part goes alone."""


class Waiting:
    def __init__(self) -> None:
        self.requests = 0
        self.bytes = 0
        self._groups: dict[Hashable, _Group] = {}

    def add(self, key: Hashable, part: Part, max_rows: int) -> None:
        """Parts with one key may share a call of up to `max_rows` rows."""
        part.size = size_of(part.inputs)
        group = self._groups.get(key)
        if group is None:
            row_bytes = part.size // (part.rows or 1)
            group = self._groups[key] = _Group(deque(), min(max_rows, _MERGED_BYTES // (row_bytes or 1)))
        group.parts.append(part)
        self.requests += part.counted
        self.bytes += part.size

    def parts(self) -> list[Part]:
        return [part for group in self._groups.values() for part in group.parts]

    def withdraw(self, callers: Set[Caller]) -> None:
        """Forget whatever these callers still have waiting, so that it holds neither a place nor memory."""
        for key, group in list(self._groups.items()) if callers else ():
            self._count_out([part for part in group.parts if part.caller in callers])
            group.parts = deque([part for part in group.parts if part.caller not in callers])
            if not group.parts:
                del self._groups[key]

    def has_room(self) -> bool:
        """Whether all that waits fits in one call, and one more request might join it."""
        if len(self._groups) != 1:
            return False
        (group,) = self._groups.values()
        return len(group.parts) * group.parts[0].rows < group.capacity

    def take(self) -> list[Part]:
        """The next call: as much as fits of the group whose turn it is."""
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
        self._count_out(parts)
        return parts

    def _count_out(self, parts: list[Part]) -> None:
        for part in parts:
            self.requests -= part.counted
            self.bytes -= part.size
