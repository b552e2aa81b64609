"""Notices packed calls that will never be answered, because the process that was running them has died.

Triton fails only the calls that are inside the backend's `execute` when its process dies. A packed model runs calls on
threads after `execute` has returned, and Triton then waits for them for ever. So while a call is overdue, its replica
is sent an empty call. The overdue call is lost if that finds the process dead, or younger than the call.

A long call that is finishing on a model that has been replaced is taken for lost too. It is then sent again, which is
safe: a stateful model runs one call at a time, inside `execute`, and is not watched.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from gateway.dispatch.services import TritonModel
from tritongate_core.contract.packed import PING
from tritongate_core.errors import CallError, NotSentError, ProcessDiedError
from tritongate_core.wire import triton

Send = Callable[[TritonModel, bytes, float], Awaitable[bytes]]
"""Sends a request to the replica with a timeout, and returns the response. Raises CallError."""
_Calls = dict[asyncio.Task[Any], float]
"""For each call in flight, the task that waits for it, and when it was sent."""

_OVERDUE_SECONDS = 0.2
_PING_SECONDS = 3


class LostCallDetector:
    """Watches the calls to one replica."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._loop = asyncio.get_running_loop()
        self._unloaded: set[str] = set()
        """The models that went away with calls unanswered. Whether those are lost shows once the model is back."""
        self._started: dict[str, _Calls] = {}
        """By model name."""
        self._watchers: set[asyncio.Task[None]] = set()

    async def guard(self, model: TritonModel, call: Coroutine[Any, Any, bytes]) -> bytes:
        """Wait for the call's response. Raises ProcessDiedError if it is lost."""
        if not model.manifest.packed or model.manifest.concurrency == 1:
            return await call
        if model.name in self._unloaded:  # A copy of a call that killed the process must not reach the new one first.
            call.close()
            raise NotSentError
        calls = self._started.get(model.name)
        if calls is None:
            calls = self._started[model.name] = {}
            self._watchers.add(watcher := self._loop.create_task(self._watch(model, calls)))
            watcher.add_done_callback(self._watchers.discard)
        task = asyncio.current_task(self._loop)
        assert task is not None
        calls[task] = self._loop.time()
        try:
            return await call
        except asyncio.CancelledError:
            if task in calls or task.uncancel():  # Someone other than the watcher cancelled it.
                raise
            raise ProcessDiedError from None
        finally:
            calls.pop(task, None)

    async def _watch(self, model: TritonModel, calls: _Calls) -> None:
        """Runs for as long as the model has calls in flight. It removes each lost one, and cancels its task."""
        try:
            while True:
                await asyncio.sleep(_OVERDUE_SECONDS)
                if not calls:
                    return
                if self._loop.time() - min(calls.values()) >= _OVERDUE_SECONDS:
                    died = await self._last_death(model)
                    for task in [task for task, started in calls.items() if started < died]:
                        del calls[task]
                        task.cancel()
        finally:
            del self._started[model.name]
            self._unloaded.discard(model.name)

    async def _last_death(self, model: TritonModel) -> float:
        """The time before which calls went to a process that has since died."""
        sent = self._loop.time()
        # The ping has no stamp, as any config may answer.
        ping = triton.encode_packed_request(model.name, PING, model.undelayed_rows, "")
        try:
            died = sent - triton.decode_packed_response(await self._send(model, ping, _PING_SECONDS)).uptime
        except NotSentError:
            self._unloaded.add(model.name)
            return 0
        except CallError as error:
            died = sent if isinstance(error, ProcessDiedError) else 0
        self._unloaded.discard(model.name)
        return died
