"""Decides whether a call runs inline, on its caller's thread alone, or on the framework's pools of threads.

Inline takes about a tenth less CPU. The pools answer sooner only if the call is long, its ops can run side by side, and
cores are free. That depends on the model, the host and the load, so both ways are timed now and then.
"""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

_R = TypeVar("_R")

_TOLERATED_SECONDS = 0.001  # Inline wins unless it is slower by more than this.
_MAX_TRIED_SECONDS = 0.02  # A call that takes longer on the pools is not tried inline, where it might take far longer.
_TRIALS, _CALLS_PER_ROUND = 16, 4000


@dataclass
class _Round:
    """It starts with a few calls of each way in turn, and the winner gets the rest."""

    calls: int = 0
    inline_wins: bool = False
    times: tuple[list[float], list[float]] = field(default_factory=lambda: ([], []))
    """The trials' seconds for each unit of size, on the pools and inline."""


class InlineChoice:
    """Safe to use from several threads. Calls of like size, and under like load, share their decision."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock = clock
        self._rounds: dict[tuple[int, bool], _Round] = defaultdict(_Round)
        self._running: list[None] = []

    def run(self, size: int, on_pools: Callable[[], _R], inline: Callable[[], _R]) -> _R:
        current = self._rounds[key := (size.bit_length(), bool(self._running))]
        current.calls += 1
        if current.calls == _CALLS_PER_ROUND:
            self._rounds[key] = _Round()
        pooled, inlined = current.times
        is_trial = len(inlined) < _TRIALS // 2 and len(pooled) < _TRIALS
        is_inline = current.inline_wins
        if is_trial:
            is_inline = len(inlined) < len(pooled) and min(pooled) * size < _MAX_TRIED_SECONDS
        self._running.append(None)
        try:
            started = self._clock()
            result = inline() if is_inline else on_pools()
        finally:
            self._running.pop()
        if is_trial:
            current.times[is_inline].append((self._clock() - started) / size)
            if pooled and inlined:
                delay = (statistics.median(inlined) - statistics.median(pooled)) * size
                current.inline_wins = delay < _TOLERATED_SECONDS
        return result
