"""Turns the first stop signal into an exception, so that every `with` block cleans up in order."""

import signal
import threading
from types import FrameType

_second_signal = threading.Event()


class StopRequested(BaseException):
    """Raised in the main thread on SIGINT, SIGTERM or SIGHUP."""


def is_stop_forced() -> bool:
    """After a second signal, shutdown no longer waits for requests in flight. Clean-up is never interrupted."""
    return _second_signal.is_set()


def install_handlers() -> None:
    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # nohup ignores it.
        numbers.append(signal.SIGHUP)

    def on_first_signal(_number: int, _frame: FrameType | None) -> None:
        for number in numbers:
            signal.signal(number, lambda *_: _second_signal.set())
        raise StopRequested

    for number in numbers:
        signal.signal(number, on_first_signal)
