"""Makes a schedule's calls. The sides take turns, some calls at a time, so that neither slows the other down."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.pool import ThreadPool

from tritongate.compare.answers import Answer, Side
from tritongate.compare.requests import Request
from tritongate.compare.schedule import Schedule

_TURN = 8  # calls per thread


def call_both(
    sides: Sequence[Side], schedule: Schedule, advance: Callable[[], object]
) -> Iterator[tuple[Request, Answer, Answer]]:
    """Each call of a real request with its two answers, up to the first that got none.

    `advance` is called for each call to each side.
    """
    neighbours = set(schedule.neighbours)
    callers = [_Caller(side, neighbours, advance, remember=schedule.repeat > 1) for side in sides]
    calls = iter(schedule)
    # Unlike an executor's, these threads do not hold up Ctrl-C until their calls end.
    with ThreadPool(schedule.concurrency) as pool:
        turn = [next(calls)]  # Alone, so that a wrong address or token costs one call.
        while turn:
            old, new = (caller.call(turn, pool) for caller in callers)
            for request, old_answer, new_answer in zip(turn, old, new, strict=True):
                if request not in neighbours:
                    yield request, old_answer, new_answer
                    if old_answer.silence or new_answer.silence:
                        return
            turn = list(itertools.islice(calls, _TURN * schedule.concurrency))


class _Caller:
    def __init__(self, side: Side, neighbours: set[Request], advance: Callable[[], object], *, remember: bool) -> None:
        self._side = side
        self._neighbours = neighbours
        self._advance = advance
        self._remember = remember
        self._known = dict.fromkeys(neighbours, Answer(()))
        self._silence: Answer | None = None

    def call(self, turn: Sequence[Request], pool: ThreadPool) -> list[Answer]:
        answers = []
        for answer in pool.imap(self._call_remote, turn) if self._side.remote else map(self._call_local, turn):
            answers.append(answer)
            self._advance()
        if len(turn) > 1:
            # Our own load may be why a call got no answer, so the rest of the turn goes one at a time.
            self._silence = None
            answers = [
                dataclasses.replace(self._call_remote(one), after=answer.silence) if answer.silence else answer
                for one, answer in zip(turn, answers, strict=True)
            ]
        return answers

    def _call_remote(self, request: Request) -> Answer:
        """Once a call has got no answer, the others do not each wait for the same."""
        if self._silence:
            return self._silence
        answer = self._side.answer(request.sample)
        if request in self._neighbours:
            return Answer(())
        if answer.silence:
            self._silence = answer
        return answer

    def _call_local(self, request: Request) -> Answer:
        """It runs every request alone, so once is enough."""
        if request in self._known:
            return self._known[request]
        answer = self._side.answer(request.sample)
        if self._remember:
            self._known[request] = dataclasses.replace(answer, seconds=None)
        return answer
