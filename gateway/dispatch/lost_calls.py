"""Notices packed calls that will never be answered, because the process that was running them has died.

Triton fails only the calls that are inside the backend's `execute` when its process dies. A packed model runs calls on
threads after `execute` has returned, and Triton then waits for them for ever. So while a call is overdue, each replica
is sent an empty call. The overdue call is lost if that finds the process dead, or younger than the call.

gRPC does not say which replica has a call, so a long call on a healthy replica may be taken for lost too. It is then
sent again, which is safe: a stateful model runs one call at a time, inside `execute`, and is not watched.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Hashable, Mapping

from gateway.dispatch.services import TritonModel
from tritongate_core.contract.packed import PING
from tritongate_core.errors import CallError, NotReadyError, NotSentError
from tritongate_core.wire import triton

SendToEach = Callable[[TritonModel, bytes], Awaitable[Mapping[Hashable, bytes | CallError]]]
"""Sends a request to every replica, with a short timeout, and returns each one's response or error by its address."""

_OVERDUE_SECONDS = 0.5


class CallLostError(Exception):
    """The model's process died while it ran the call."""


class LostCallDetector:
    def __init__(self, send_to_each: SendToEach) -> None:
        self._send_to_each = send_to_each
        self._started: dict[str, dict[asyncio.Timeout, float]] = {}
        """By model name, when each call in flight was sent."""
        self._watchers: set[asyncio.Task[None]] = set()

    async def guard(self, model: TritonModel, call: Awaitable[bytes]) -> bytes:
        """Wait for the call's response. Raises CallLostError."""
        if not model.manifest.packed or model.manifest.concurrency == 1:
            return await call
        loop = asyncio.get_running_loop()
        calls = self._started.get(model.name)
        if calls is None:
            calls = self._started[model.name] = {}
            self._watchers.add(watcher := loop.create_task(self._watch(model, calls)))
            watcher.add_done_callback(self._watchers.discard)
        try:
            async with asyncio.timeout(None) as lost:
                calls[lost] = loop.time()
                return await call
        except TimeoutError:
            raise CallLostError from None
        finally:
            calls.pop(lost, None)

    async def _watch(self, model: TritonModel, calls: dict[asyncio.Timeout, float]) -> None:
        """Runs for as long as the model has calls in flight."""
        loop = asyncio.get_running_loop()
        seen_dead: dict[Hashable, float] = {}
        try:
            while True:
                await asyncio.sleep(_OVERDUE_SECONDS)
                if not calls:
                    return
                if loop.time() - min(calls.values()) >= _OVERDUE_SECONDS or math.inf in seen_dead.values():
                    died = await self._last_death(model, seen_dead)
                    for call in [call for call, started in calls.items() if started < died]:
                        del calls[call]
                        call.reschedule(loop.time())
        finally:
            del self._started[model.name]

    async def _last_death(self, model: TritonModel, seen_dead: dict[Hashable, float]) -> float:
        """The time before which calls may have gone to a process that has since died.

        A death must count only once, or it would fail the repeated calls too. So `seen_dead` keeps, for each replica
        that was found dead, when it next answered: infinity until then.
        """
        sent, died = asyncio.get_running_loop().time(), 0.0
        # The ping claims a full batch, so that Triton does not delay it. It has no stamp, as any config may answer.
        ping = triton.encode_packed_request(model.name, PING, model.max_batch_size if model.has_queue_delay else 1, "")
        for replica, outcome in (await self._send_to_each(model, ping)).items():
            counted_until = seen_dead.get(replica, 0)
            if isinstance(outcome, bytes):
                if counted_until == math.inf:
                    seen_dead[replica] = asyncio.get_running_loop().time()
                elif (started := sent - triton.decode_packed_response(outcome).uptime) > counted_until:
                    died = max(died, started)
            elif isinstance(outcome, NotReadyError) and not isinstance(outcome, NotSentError):
                died = died if counted_until == math.inf else sent
                seen_dead[replica] = math.inf
        return died
