"""Load balancing and retries over the endpoints of a service.

The blocking and the asyncio API share one implementation, written as coroutines. Under `run_blocking`, a call sleeps
and sends without awaiting, so its coroutine never suspends and needs no event loop.
"""

import itertools
import random
import time
from collections.abc import Coroutine, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar, cast

from tritongate.client import errors
from tritongate.client.calls import PreparedCall
from tritongate.client.transport import Transport
from tritongate_core.compare.replies import RawReply, failure_of
from tritongate_core.errors import UserError

_T = TypeVar("_T")
_FIRST_BACKOFF, _MAX_BACKOFF = 0.2, 5.0  # seconds
_UNHEALTHY_SECONDS = 10.0
_is_blocking = ContextVar("is_blocking", default=False)


def run_blocking(coroutine: Coroutine[Any, Any, _T]) -> _T:
    before = _is_blocking.set(True)
    try:
        coroutine.send(None)
    except StopIteration as finished:
        return cast(_T, finished.value)
    finally:
        _is_blocking.reset(before)
    raise AssertionError("a blocking call must not suspend")


class Endpoints:
    def __init__(self, transports: Sequence[Transport], retries: int) -> None:
        self._transports = list(transports)
        self._retries = retries
        self._round_robin = itertools.count(random.randrange(len(transports)))
        self._unhealthy_until = dict.fromkeys(transports, 0.0)
        self._closed = False

    async def call(self, call: PreparedCall[_T], deadline: float, *, idempotent: bool) -> _T:
        """Each round tries every endpoint once. If all of them fail, the next round starts after a back-off."""
        if self._closed:
            raise ValueError("the client is closed")
        failure: errors.ClientError = errors.DeadlineError("the timeout passed before the request could be sent")
        for round_number in range(self._retries + 1):
            delay = _backoff(round_number)
            for transport in self._in_order():
                timeout = deadline - time.monotonic() - delay
                if timeout <= 0:
                    raise failure
                try:
                    return _read(call, await _send(transport, call, delay, timeout))
                except errors.ClientError as error:
                    if isinstance(error, errors.UnavailableError | errors.DeadlineError):
                        self._unhealthy_until[transport] = time.monotonic() + _UNHEALTHY_SECONDS
                    if not (error.retryable or (idempotent and isinstance(error, errors.UnavailableError))):
                        raise
                    failure, delay = error, 0
        raise failure

    def _in_order(self) -> list[Transport]:
        """The healthy endpoints in round-robin order, then those that failed recently."""
        if len(self._transports) == 1:
            return self._transports
        now = time.monotonic()
        unhealthy = [one for one in self._transports if self._unhealthy_until[one] > now]
        healthy = [one for one in self._transports if one not in unhealthy]
        first = next(self._round_robin) % max(len(healthy), 1)
        return [*healthy[first:], *healthy[:first], *sorted(unhealthy, key=self._unhealthy_until.__getitem__)]

    def close(self) -> None:
        self._closed = True
        for transport in self._transports:
            transport.close()


def _read(call: PreparedCall[_T], reply: RawReply) -> _T:
    try:
        return call.read(reply)
    except (errors.ClientError, UserError):
        raise
    except Exception as error:  # Each library has errors of its own for damaged data.
        raise errors.error_for(failure_of(error)) from None


async def _send(to: Transport, call: PreparedCall[Any], delay: float, timeout: float) -> RawReply:
    if _is_blocking.get():
        if delay:
            time.sleep(delay)
        return to.send(call.route, call.body, timeout)
    import asyncio  # Slow to import, and a blocking client never needs it.

    if delay:
        await asyncio.sleep(delay)
    return await to.send_async(call.route, call.body, timeout)


def _backoff(round_number: int) -> float:
    """Doubles each round. The jitter keeps callers that were refused together from retrying together."""
    if not round_number:
        return 0
    return min(_FIRST_BACKOFF * 2.0 ** min(round_number - 1, 16), _MAX_BACKOFF) * random.uniform(0.5, 1)
