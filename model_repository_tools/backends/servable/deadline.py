"""Interrupts Python code that runs too long. Signals reach only the main thread, which is where Triton calls us.

A batch's callers came before it began, so at its deadline they have all given up. One call of a stage function is
therefore interrupted sooner if other instances wait on it, while there is still time to answer those.
"""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

_AGAIN_SECONDS = 0.25  # for code that catches everything
_SHARE_OF_ONE_CALL = 0.75


class Expired(BaseException):
    """Not an Exception, so that the user's `except Exception` lets it pass."""


class Stalled(Expired):
    """One call has used up its share of the deadline. The rest of the batch can go on."""


class Deadline:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.instances = 0
        """How many the batch holds."""
        self._share = seconds * _SHARE_OF_ONE_CALL
        self._end: float | None = None
        self._call_end: float | None = None

    def __enter__(self) -> None:
        signal.signal(signal.SIGALRM, self._ring)  # Each time, since a stage may have set a handler of its own.
        self._end = time.monotonic() + self.seconds
        self._arm(self._end)

    def __exit__(self, *_: object) -> None:
        self._end = self._call_end = None
        signal.setitimer(signal.ITIMER_REAL, 0)

    def call(self, instances: int, function: Callable[..., Any], *arguments: Any) -> Any:
        """Run the user's code, which works on this many of the batch's instances."""
        self._call_end = time.monotonic() + self._share if instances < self.instances else None
        try:
            return function(*arguments)
        finally:
            self._call_end = None

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """For a call into Triton, whose waits are not made to be interrupted."""
        if (end := self._end) is None or threading.current_thread() is not threading.main_thread():
            yield
            return
        signal.setitimer(signal.ITIMER_REAL, 0)
        try:
            yield
        finally:
            self._arm(end)

    def _arm(self, end: float) -> None:
        """For the soonest moment at which this call or a later one can be overdue, so that calls need not set it."""
        now = time.monotonic()
        signal.setitimer(signal.ITIMER_REAL, max(min(end, self._call_end or now + self._share) - now, 1e-6))

    def _ring(self, *_: object) -> None:
        if self._end is None:
            return
        now = time.monotonic()
        if now < min(self._end, self._call_end or self._end):
            self._arm(self._end)
            return
        signal.setitimer(signal.ITIMER_REAL, _AGAIN_SECONDS)
        if now >= self._end:
            raise Expired
        raise Stalled(
            f"it did not return within {self._share * 1000:.0f} ms, and was interrupted so that other instances "
            f"can meet the deadline of {self.seconds * 1000:.0f} ms"
        )
