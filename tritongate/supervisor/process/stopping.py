"""Turns the first stop signal into an exception, so that every `with` block cleans up in order."""

from __future__ import annotations

import signal
import threading
from types import FrameType

hurry = threading.Event()
"""Set by a second signal: stop waiting for requests in flight. The clean-up itself is never interrupted."""


class Stop(BaseException):
    """The user, or the system, asked us to stop."""


def install() -> None:
    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # Not under nohup.
        numbers.append(signal.SIGHUP)

    def first(_number: int, _frame: FrameType | None) -> None:
        for number in numbers:
            signal.signal(number, lambda *_: hurry.set())
        raise Stop

    for number in numbers:
        signal.signal(number, first)
