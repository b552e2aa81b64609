"""Ends a model's process when a call runs far past the service's deadline.

Triton cannot stop a running call, and a hung instance blocks every later call. A dead one fails them at once, and can
be replaced. The timer is the kernel's, so it fires even while a framework holds the GIL, and it costs two system calls
per batch. SIGALRM is left to the servable backend, which interrupts a stage without ending the process.
"""

import contextlib
import ctypes
import faulthandler
import math
import signal
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

_GRACE_SECONDS = 10
# A first call may compile kernels or build an engine.
_FIRST_CALL_SECONDS = 60
_WARM_UP_SECONDS = 900
_SIGNAL = signal.SIGVTALRM


def time_limits(deadline_ms: int | None, warm_ups: Sequence[Mapping[str, Any]]) -> list[int]:
    """The usual limit in seconds, then those of the first calls. Without a deadline it is 0: no limit."""
    if deadline_ms is None:
        return [0]
    usual = math.ceil(deadline_ms / 1000) + _GRACE_SECONDS
    runs = sum(max(int(sample.get("count", 1)), 1) for sample in warm_ups)
    return [usual, *([usual + _WARM_UP_SECONDS] * runs or [max(usual, _FIRST_CALL_SECONDS)])]


class Watchdog:
    def __init__(self, limits: Sequence[int]) -> None:
        """`limits` is what `time_limits` returns."""
        self._usual, *self._first = limits
        library = ctypes.PyDLL("librt.so.1", use_errno=True)  # PyDLL keeps the GIL, as these calls never wait.
        event = (ctypes.c_int * 16)(0, 0, _SIGNAL)  # struct sigevent, whose zeros mean SIGEV_SIGNAL.
        self._timer = ctypes.c_void_p()
        if library.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(self._timer)):
            raise OSError(ctypes.get_errno(), "the watchdog's timer cannot be made")
        self._set_time = library.timer_settime
        self._times = (ctypes.c_long * 4)()  # struct itimerspec: the interval, then the first expiry.
        # The log then shows where each thread was, before the signal ends the process.
        faulthandler.register(_SIGNAL, sys.__stderr__ or 2, chain=True)

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        self._set(self._first.pop() if self._first else self._usual)
        try:
            yield
        finally:
            self._set(0)

    def _set(self, seconds: int) -> None:
        self._times[2] = seconds
        self._set_time(self._timer, 0, self._times, None)
