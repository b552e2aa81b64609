"""Which calls to make, so that a side which batches wrongly shows it.

Such a side errs only while different requests share a batch. So a few requests are sent many times over, mixed. And
since copies of one request have the same mean and the same longest row as it has alone, a request that could share
a batch with no other gets a made-up neighbour, whose own answers are not looked at.
"""

from __future__ import annotations

import dataclasses
import math
import random
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tritongate.compare.requests import Request
from tritongate_core.errors import CallError
from tritongate_core.tensor import Tensor, to_array
from tritongate_core.wire.values import is_typed, to_tensor

_CALLS_PER_THREAD = 16


@dataclass(frozen=True)
class Schedule:
    requests: Sequence[Request]
    repeat: int
    concurrency: int
    neighbours: Sequence[Request] = ()
    lonely: Sequence[Request] = ()
    """Those for which no neighbour could be made up."""

    def __len__(self) -> int:
        return (len(self.requests) + len(self.neighbours)) * self.repeat

    def __iter__(self) -> Iterator[Request]:
        calls, shuffler = [*self.requests, *self.neighbours], random.Random(0)
        for _ in range(self.repeat):
            yield from calls
            if self.concurrency > 1:
                shuffler.shuffle(calls)


def make_schedule(requests: Sequence[Request], repeat: int | None, concurrency: int) -> Schedule:
    repeat = repeat or (math.ceil(_CALLS_PER_THREAD * concurrency / len(requests)) if concurrency > 1 else 1)
    if repeat == 1 or concurrency == 1:
        return Schedule(requests, repeat, concurrency)
    made = {request: _neighbour(request) for request in _alone_of_their_kind(requests)}
    neighbours = [neighbour for neighbour in made.values() if neighbour]
    return Schedule(requests, repeat, concurrency, neighbours, [one for one in made if not made[one]])


def _alone_of_their_kind(requests: Sequence[Request]) -> list[Request]:
    """Requests can share a batch if their signatures agree, and their shapes after the first axis."""
    kinds: dict[Hashable, dict[int, Request]] = defaultdict(dict)
    for request in requests:
        if not (tensors := sorted(_tensors(request.sample.values).items())):
            continue
        kind = (request.sample.signature, *((name, tensor.shape[1:]) for name, tensor in tensors))
        kinds[kind].setdefault(hash(tuple(bytes(tensor.data) for _, tensor in tensors)), request)
    return [request for distinct in kinds.values() if len(distinct) == 1 for request in distinct.values()]


def _neighbour(request: Request) -> Request | None:
    """Halving keeps values within most ranges. Integers are more often sizes and ids, so they are the last resort."""
    sample = request.sample
    for kinds in ("f", "iu"):
        values = _halved(sample.values, kinds)
        if any(values[name] is not value for name, value in sample.values.items()):
            rows = [_halved(row, kinds) for row in sample.rows]
            return Request(f"a neighbour of {request.name}", dataclasses.replace(sample, values=values, rows=rows))
    return None


def _halved(values: Mapping[str, Any], kinds: str) -> dict[str, Any]:
    changed = dict(values)
    for name, tensor in _tensors(values).items():
        if (array := to_array(tensor)).dtype.kind in kinds and array.any():
            half = np.asarray(array / 2 if kinds == "f" else array // 2, array.dtype)
            changed[name] = half if is_typed(values[name]) else half.tolist()
    return changed


def _tensors(values: Mapping[str, Any]) -> dict[str, Tensor]:
    try:
        return {name: to_tensor(name, value) for name, value in values.items()}
    except CallError:
        return {}  # Sending it will say why.
