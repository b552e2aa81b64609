"""Interrupts Python code that runs too long, with SIGALRM. That reaches only the main thread, where Triton calls us.

Every request in a batch arrived before the batch began, so all of them have timed out by the batch's deadline. A call
of a stage function that holds up other instances therefore has a shorter limit, which leaves time to answer those.
"""

import _signal  # type: ignore[import-not-found]
import signal
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

_R = TypeVar("_R")
_REPEAT_SECONDS = 0.25  # The timeout is raised again and again, in case the user's code swallows it.
_CALL_LIMIT_FRACTION = 0.75  # of the batch's deadline


class BatchTimeout(BaseException):
    """The batch's deadline has passed. Not an Exception, so that the user's `except Exception` does not catch it."""


class CallTimeout(BatchTimeout):
    """One call has exceeded its own, shorter limit. The rest of the batch can continue."""


class Deadline:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.batch_instances = 0
        self._call_limit = seconds * _CALL_LIMIT_FRACTION
        self._end: float | None = None
        self._call_end: float | None = None
        self._main_thread = threading.main_thread().ident

    def __enter__(self) -> None:
        # Each time, since a stage may have set a handler of its own. The public wrapper costs ten times as much, as it
        # tries to turn both handlers into enums.
        _signal.signal(signal.SIGALRM, self._on_alarm)
        self._end = time.monotonic() + self.seconds
        self._set_timer(self._end)

    def __exit__(self, *_: object) -> None:
        self._end = self._call_end = None
        signal.setitimer(signal.ITIMER_REAL, 0)

    def call(self, instances: int, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call the user's code. The shorter limit applies unless `instances` is the whole batch."""
        self._call_end = time.monotonic() + self._call_limit if instances < self.batch_instances else None
        try:
            return function(*arguments)
        finally:
            self._call_end = None

    def call_uninterrupted(self, function: Callable[[], _R]) -> _R:
        """Postpone any timeout during a call into Triton, which is not safe to interrupt."""
        if (end := self._end) is None or threading.get_ident() != self._main_thread:
            return function()
        signal.setitimer(signal.ITIMER_REAL, 0)
        try:
            return function()
        finally:
            self._set_timer(end)

    def _set_timer(self, end: float) -> None:
        """Set the timer for the earliest time at which any call can time out. That saves a system call per call."""
        now = time.monotonic()
        signal.setitimer(signal.ITIMER_REAL, max(min(end, self._call_end or now + self._call_limit) - now, 1e-6))

    def _on_alarm(self, *_: object) -> None:
        if self._end is None:
            return
        now = time.monotonic()
        if now < min(self._end, self._call_end or self._end):
            self._set_timer(self._end)
            return
        signal.setitimer(signal.ITIMER_REAL, _REPEAT_SECONDS)
        if now >= self._end:
            raise BatchTimeout
        raise CallTimeout(
            f"it did not return within {self._call_limit * 1000:.0f} ms, and was interrupted so that other instances "
            f"can meet the deadline of {self.seconds * 1000:.0f} ms"
        )
