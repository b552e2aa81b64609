"""Ends a model's process when a call runs far past the service's deadline.

Triton cannot stop a running call, and a hung instance blocks later calls. A dead one fails them at once, and can be
replaced. The timer is the kernel's, so it fires even while a framework holds the GIL, and it costs two system calls per
call. SIGALRM is left to the servable backend, which interrupts a stage without ending the process.
"""

import contextlib
import ctypes
import faulthandler
import math
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

FIRST_CALL_SECONDS = 60
"""A first call may compile kernels or build an engine."""

_GRACE_SECONDS = 10
_WARM_UP_SECONDS = 900
_SIGNAL = signal.SIGVTALRM
_TIMER_ABSTIME = 1

_R = TypeVar("_R")
_this_thread = threading.local()


def time_limits(deadline_ms: int | None, warm_ups: Sequence[Mapping[str, Any]]) -> list[int]:
    """The usual limit in seconds, then those of the first batches. Without a deadline it is 0: no limit."""
    if deadline_ms is None:
        return [0]
    usual = math.ceil(deadline_ms / 1000) + _GRACE_SECONDS
    runs = sum(max(int(sample.get("count", 1)), 1) for sample in warm_ups)
    return [usual, *([usual + _WARM_UP_SECONDS] * runs or [max(usual, FIRST_CALL_SECONDS)])]


class Watchdog:
    """Times each call on its own, on any thread. The one timer is set for the call that is due first."""

    def __init__(self, limits: Sequence[int]) -> None:
        """`limits` is what `time_limits` returns. Nothing is timed before the first batch."""
        self._usual, *self._first = limits
        self._limit = 0
        self._due: dict[int, float] = {}  # by thread
        self._lock = threading.Lock()
        library = ctypes.PyDLL("librt.so.1", use_errno=True)  # PyDLL keeps the GIL, as these calls never wait.
        event = (ctypes.c_int * 16)(0, 0, _SIGNAL)  # struct sigevent, whose zeros mean SIGEV_SIGNAL.
        self._timer = ctypes.c_void_p()
        if library.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(self._timer)):
            raise OSError(ctypes.get_errno(), "the watchdog's timer cannot be made")
        self._set_time = library.timer_settime
        self._times = (ctypes.c_long * 4)()  # struct itimerspec: the interval, then the first expiry.
        # The log then shows where each thread was, before the signal ends the process.
        faulthandler.register(_SIGNAL, sys.__stderr__ or 2, chain=True)

    def start_batch(self) -> None:
        """Triton has handed over a batch. Its first ones are the warm-up, whose calls get longer."""
        self._limit = self._first.pop() if self._first else self._usual

    def run(self, at_least: int, function: Callable[..., _R], *arguments: Any) -> _R:
        """Time one call, which is allowed `at_least` that many seconds."""
        _this_thread.watchdog = self
        self._allow(self._limit and max(self._limit, at_least))
        try:
            return function(*arguments)
        finally:
            _this_thread.watchdog = None
            self._allow(0)

    def _allow(self, seconds: int) -> None:
        """Give this thread that long from now; 0 stops timing it."""
        with self._lock:
            if seconds:
                self._due[threading.get_ident()] = time.monotonic() + seconds
            else:
                self._due.pop(threading.get_ident(), None)
            self._times[2] = math.ceil(min(self._due.values())) if self._due else 0
            self._set_time(self._timer, _TIMER_ABSTIME, self._times, None)


@contextlib.contextmanager
def preparing() -> Iterator[None]:
    """For one-off work within a call, such as optimizing a graph. It gets as long as a warm-up does."""
    watchdog: Watchdog | None = getattr(_this_thread, "watchdog", None)
    if watchdog is None or not watchdog._limit:
        yield
        return
    watchdog._allow(_WARM_UP_SECONDS)
    try:
        yield
    finally:
        watchdog._allow(max(watchdog._limit, FIRST_CALL_SECONDS))
