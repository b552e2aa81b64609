"""Plans the calls so that they expose a NEW that batches wrongly, and makes them.

Wrong batching shows only while different requests share a batch. So if there are few requests, NEW gets each many
times, in shuffled order. Copies of one request are not enough, because their batch has the same mean and the same
longest row as the request alone. A request that can share a batch with no other therefore gets a filler: a made-up
request of the same shape, whose answers are ignored.

OLD is in production, and gets none of that: each request once, and a few of them a second time.
"""

import dataclasses
import itertools
import math
import random
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from typing import Any

import numpy as np

from tritongate.compare.requests import Request
from tritongate.compare.side import Side
from tritongate_core.compare.answers import Answer
from tritongate_core.errors import CallError
from tritongate_core.tensor import Tensor, to_array
from tritongate_core.wire.values import is_typed, to_tensor

_MIN_CALLS_PER_THREAD = 16  # in a whole run, unless --repeat is given
_CHUNK_CALLS_PER_THREAD = 8


@dataclass(frozen=True)
class Schedule:
    """The calls to NEW."""

    requests: Sequence[Request]
    repeat: int
    concurrency: int
    fillers: Sequence[Request] = ()
    unbatchable: Sequence[Request] = ()
    """The requests that need a filler, but for which none could be made."""

    def __len__(self) -> int:
        return (len(self.requests) + len(self.fillers)) * self.repeat

    def __iter__(self) -> Iterator[Request]:
        calls, shuffler = [*self.requests, *self.fillers], random.Random(0)
        for _ in range(self.repeat):
            yield from calls
            if self.concurrency > 1:
                shuffler.shuffle(calls)


def make_schedule(requests: Sequence[Request], repeat: int | None, concurrency: int) -> Schedule:
    repeat = repeat or (math.ceil(_MIN_CALLS_PER_THREAD * concurrency / len(requests)) if concurrency > 1 else 1)
    if repeat == 1 or concurrency == 1:
        return Schedule(requests, repeat, concurrency)
    made = {request: _make_filler(request) for request in _needing_filler(requests)}
    fillers = [filler for filler in made.values() if filler]
    return Schedule(requests, repeat, concurrency, fillers, [one for one in made if not made[one]])


def _needing_filler(requests: Sequence[Request]) -> list[Request]:
    """Requests can share a batch if they have the same signature, and the same shapes after the first axis."""
    groups: dict[Hashable, dict[int, Request]] = defaultdict(dict)
    for request in requests:
        if not (tensors := sorted(_tensors(request.sample.values).items())):
            continue
        key = (request.sample.signature, *((name, tensor.shape[1:]) for name, tensor in tensors))
        groups[key].setdefault(hash(tuple(bytes(tensor.data) for _, tensor in tensors)), request)
    return [request for distinct in groups.values() if len(distinct) == 1 for request in distinct.values()]


def _make_filler(request: Request) -> Request | None:
    """Halves the floats, which keeps them valid for most models. Integers, often sizes or ids, are the last resort."""
    sample = request.sample
    for kinds in ("f", "iu"):
        values = _halved(sample.values, kinds)
        if any(values[name] is not value for name, value in sample.values.items()):
            rows = [_halved(row, kinds) for row in sample.rows]
            return Request(f"a filler for {request.name}", dataclasses.replace(sample, values=values, rows=rows))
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
        return {}  # The error is reported when the request is sent.


def call_both(
    old: Side, new: Side, schedule: Schedule, advance: Callable[[], object]
) -> Iterator[tuple[Request, Answer, Answer]]:
    """Yields each call of a real request with both answers, and stops after the first call that got no answer.

    The sides take turns, a chunk of calls at a time, so that neither slows the other down. `advance` is called after
    each call to NEW.
    """
    fillers, calls = set(schedule.fillers), iter(schedule)
    # A few requests go to OLD one at a time, which takes little longer and keeps them out of each other's batches.
    few = len(schedule.requests) < _MIN_CALLS_PER_THREAD * schedule.concurrency
    expected: dict[Request, Answer] = {}
    # With a ThreadPoolExecutor, Ctrl-C would wait for the running calls to end.
    with ThreadPool(schedule.concurrency) as pool:
        chunk = [next(calls)]  # The first call goes alone, so that a wrong address or token costs only one.
        while chunk:
            unasked = [request for request in dict.fromkeys(chunk) if not (request in expected or request in fillers)]
            expected |= zip(unasked, _call(old, unasked, None if few else pool), strict=True)
            for request, answer in zip(chunk, _call(new, chunk, pool, fillers, advance), strict=True):
                if request in fillers:
                    continue
                yield request, expected[request], answer
                if expected[request].no_answer or answer.no_answer:
                    return
            if schedule.repeat == 1:
                expected.clear()
            elif new.in_cutover:  # Repeats and fillers could reach OLD through it.
                calls = (request for request in schedule.requests if request not in expected)
            chunk = list(itertools.islice(calls, _CHUNK_CALLS_PER_THREAD * schedule.concurrency))


def _call(
    side: Side,
    requests: Sequence[Request],
    pool: ThreadPool | None,
    fillers: Container[Request] = (),
    advance: Callable[[], object] = lambda: None,
) -> list[Answer]:
    unanswered: list[Answer] = []

    def call(request: Request) -> Answer:
        """After one call gets no answer, the others return the same failure at once instead of waiting for it."""
        if unanswered:
            return unanswered[0]
        answer = side.answer(request.sample)
        if request in fillers:
            return Answer(())
        if answer.no_answer:
            unanswered.append(answer)
        return answer

    concurrent = pool if side.remote and len(requests) > 1 else None
    answers = []
    for answer in concurrent.imap(call, requests) if concurrent else map(call, requests):
        answers.append(answer)
        advance()
    if not concurrent:
        return answers
    unanswered.clear()  # Our own load may be why a call got no answer, so repeat those calls one at a time.
    return [
        dataclasses.replace(call(request), failure_under_load=answer.no_answer) if answer.no_answer else answer
        for request, answer in zip(requests, answers, strict=True)
    ]
