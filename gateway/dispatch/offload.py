"""One rule for time: work that would hold the event loop for long is done elsewhere.

Copying, hashing and NumPy let other threads run, so work on many bytes goes to a thread. That is not enough for work
that makes a Python object of each value, such as parsing JSON, because a single call into a library then keeps the GIL
for seconds. Such work goes to a helper process, which runs one job at a time, starts on demand and ends when idle.
"""

import asyncio
import contextlib
import copyreg
import gc
import os
import pickle
import resource
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing import connection
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, TypeVar, TypeVarTuple

from tritongate_core.errors import InternalError, TooLargeError
from tritongate_core.tensor import Tensor, count_strings, size_of

_Args = TypeVarTuple("_Args")
_R = TypeVar("_R")

_MAX_INLINE_BYTES = 4 << 20  # Copying as much takes about a millisecond.
_MAX_INLINE_VALUES = 1 << 15
_MAX_THREAD_VALUES = 1 << 18  # The longest call on this many values keeps the GIL for some 30 ms.
_HELPER_BASE_BYTES, _HELPER_EXPANSION = 512 << 20, 16
"""The helper is ended once it holds the first, and the second times the bytes that its job came with."""
_POLL_SECONDS, _IDLE_SECONDS = 0.01, 30

_values_thread = ThreadPoolExecutor(1)  # More would only take the GIL from the event loop more often.


async def offload(size: int, values: int, function: Callable[[*_Args], _R], *args: *_Args) -> _R:
    """Run a function that handles `size` bytes, and `values` values one by one.

    Unless `values` is 0, the function, its arguments and its result must be picklable.
    """
    if size <= _MAX_INLINE_BYTES and values <= _MAX_INLINE_VALUES:
        return function(*args)
    job = partial(function, *args)
    if values > _MAX_THREAD_VALUES:
        return await _helper.run(job)
    return await asyncio.get_running_loop().run_in_executor(
        _values_thread if values > _MAX_INLINE_VALUES else None, job
    )


def work_on(tensors: Mapping[str, Tensor]) -> tuple[int, int]:
    """The `size` and `values` of work that copies these tensors' numbers, and handles each of their strings."""
    size = size_of(tensors)
    return size, count_strings(tensors) if size > _MAX_INLINE_VALUES else 0


class _Helper:
    """The process, and the one thread that talks to it."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._process: subprocess.Popen[bytes] | None = None
        self._idle_timer: asyncio.TimerHandle | None = None

    async def run(self, job: Callable[[], _R]) -> _R:
        loop, abandoned = asyncio.get_running_loop(), threading.Event()
        try:
            result: _R | Exception = await loop.run_in_executor(self._thread, self._call, job, abandoned)
        finally:
            abandoned.set()
            if self._idle_timer:
                self._idle_timer.cancel()
            self._idle_timer = loop.call_later(_IDLE_SECONDS, self._thread.submit, self._stop)
        if isinstance(result, Exception):
            raise result
        return result

    def _call(self, job: Callable[[], Any], abandoned: threading.Event) -> Any:
        """Returns the job's result or its exception."""
        if self._process is None or self._process.poll() is not None:
            environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
            command = [sys.executable, "-P", "-m", __name__]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        process = self._process
        assert process.stdin is not None
        assert process.stdout is not None
        with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
            max_bytes = _HELPER_BASE_BYTES + _HELPER_EXPANSION * _write(process.stdin, job)
            while not abandoned.is_set() and _resident_bytes(process.pid) <= max_bytes:
                if connection.wait([process.stdout.fileno()], _POLL_SECONDS):
                    result = pickle.load(process.stdout)
                    if _resident_bytes(process.pid) > _HELPER_BASE_BYTES // 2:  # It would count against the next job.
                        self._stop()
                    return result
            self._stop()
            return TooLargeError("the request or its reply has too many separate values; send fewer at a time")
        self._stop()
        return InternalError("the gateway's helper process died; check the host's free memory")

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(OSError), process:
                process.kill()


def _resident_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * resource.getpagesize()


def _write(pipe: IO[bytes], value: object) -> int:
    """Returns the number of bytes. Long values go straight to the pipe, without a copy."""
    sizes = []
    pickler = pickle.Pickler(
        SimpleNamespace(write=lambda data: sizes.append(pipe.write(data))), pickle.HIGHEST_PROTOCOL
    )
    pickler.dispatch_table = copyreg.dispatch_table | {memoryview: lambda view: (bytes, (pickle.PickleBuffer(view),))}
    pickler.dump(value)
    pipe.flush()
    return sum(sizes)


def _run_next_job() -> object:
    job = pickle.load(sys.stdin.buffer)
    try:
        return job()
    except Exception as error:
        return error.with_traceback(None)


_helper = _Helper()

if __name__ == "__main__":
    gc.disable()  # It would scan a job's millions of lists again and again. Reference counts free them.
    with contextlib.suppress(EOFError, BrokenPipeError, KeyboardInterrupt):  # The worker has ended.
        while True:
            _write(sys.stdout.buffer, _run_next_job())
