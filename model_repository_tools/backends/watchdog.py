"""Ends a model's process when a call runs far past the service's deadline.

Triton cannot stop a running call, and a hung instance holds every later one. A dead one fails them at once, and
can be replaced. The timer is the kernel's, so it fires whoever holds the interpreter's lock, and it costs two
system calls per batch. SIGALRM stays free for the servable backend's softer interruption.
"""

from __future__ import annotations

import ctypes
import faulthandler
import json
import math
import signal
import sys
import time
from typing import Any

from .runner import MANIFEST_PARAMETER

GRACE_SECONDS = 10

# A first call may compile kernels or build an engine.
_FIRST_CALL_SECONDS = 60
_WARM_UP_SECONDS = 900
_SIGNAL = signal.SIGVTALRM


class _Timer:
    def __init__(self) -> None:
        library = ctypes.PyDLL("librt.so.1", use_errno=True)  # PyDLL keeps the lock: these calls never wait.
        event = (ctypes.c_int * 16)(0, 0, _SIGNAL)  # struct sigevent, whose zeros mean SIGEV_SIGNAL.
        self._id = ctypes.c_void_p()
        if library.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(self._id)):
            raise OSError(ctypes.get_errno(), "the watchdog's timer cannot be made")
        self._set = library.timer_settime
        self._times = (ctypes.c_long * 4)()  # struct itimerspec: the interval, then the first expiry.
        # The log then shows where each thread was, before the signal ends the process.
        faulthandler.register(_SIGNAL, sys.__stderr__ or 2, chain=True)

    def set(self, seconds: int) -> None:
        """0 stops it."""
        self._times[2] = seconds
        self._set(self._id, 0, self._times, None)


def guarded(model_class: Any) -> Any:
    """The class, with a hard limit on `execute` if the model has a manifest."""

    class TritonPythonModel(model_class):  # type: ignore[misc]
        def initialize(self, args: dict[str, str]) -> None:
            super().initialize(args)
            self._watchdog_limits = _limits(json.loads(args["model_config"]))
            self._watchdog = _Timer()

        def execute(self, requests: list[Any]) -> Any:
            limits = self._watchdog_limits
            self._watchdog.set(limits.pop() if len(limits) > 1 else limits[0])
            try:
                return super().execute(requests)
            finally:
                self._watchdog.set(0)

    return TritonPythonModel


def _limits(config: dict[str, Any]) -> list[int]:
    """The usual limit in seconds, then those of the first calls."""
    try:
        deadline_ms = json.loads(config["parameters"][MANIFEST_PARAMETER]["string_value"])["policy"]["deadline_ms"]
        usual = math.ceil(deadline_ms / 1000) + GRACE_SECONDS
    except (KeyError, TypeError, ValueError):
        return [0]
    warm_ups = sum(max(int(sample.get("count", 1)), 1) for sample in config.get("model_warmup", []))
    return [usual, *([usual + _WARM_UP_SECONDS] * warm_ups or [max(usual, _FIRST_CALL_SECONDS)])]
