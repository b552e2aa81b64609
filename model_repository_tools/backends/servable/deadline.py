"""Interrupts Python code that runs too long. Signals reach only the main thread, which is where Triton calls us."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Iterator

_AGAIN_SECONDS = 0.25  # for code that catches everything


class Expired(BaseException):
    """Not an Exception, so that the user's `except Exception` lets it pass."""


class Deadline:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._end: float | None = None

    def __enter__(self) -> None:
        signal.signal(signal.SIGALRM, self._ring)  # Each time, since a stage may have set a handler of its own.
        self._end = time.monotonic() + self.seconds
        signal.setitimer(signal.ITIMER_REAL, self.seconds, _AGAIN_SECONDS)

    def __exit__(self, *_: object) -> None:
        self._end = None
        signal.setitimer(signal.ITIMER_REAL, 0)

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """For a call into Triton, whose waits are not made to be interrupted."""
        if self._end is None or threading.current_thread() is not threading.main_thread():
            yield
            return
        signal.setitimer(signal.ITIMER_REAL, 0)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, max(self._end - time.monotonic(), 1e-6), _AGAIN_SECONDS)

    def _ring(self, *_: object) -> None:
        if self._end is not None:
            raise Expired
