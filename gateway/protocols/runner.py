"""Runs a protocol's handler on a request, within the worker's limits and the request's deadline."""

import asyncio
import logging
import time
from collections.abc import Callable

from gateway.dispatch.context import DeadlineWatcher, MemoryBudget
from gateway.dispatch.services import Service
from gateway.protocols.exchange import Exchange, ProtocolHandler, Reply
from tritongate_core.errors import CallError, DeadlineExceededError, InternalError, QueueFullError

_log = logging.getLogger(__name__)

RequestCounter = Callable[[Service | None, str, int, float], None]
"""Counts an answered request, given its service, protocol, status and seconds."""


class HandlerRunner:
    def __init__(self, max_bytes: int, max_requests: int, count_request: RequestCounter) -> None:
        self.budget = MemoryBudget(max_bytes)
        self._max_requests = max_requests
        self._count_request = count_request
        self._deadlines = DeadlineWatcher()

    async def run(self, handler: ProtocolHandler, exchange: Exchange, *, counted: bool = True) -> Reply:
        """Turns every exception into a reply. If one escaped, a gRPC client would see the listener's answer as OK."""
        context = exchange.context
        try:
            if self._deadlines.watch(context) > self._max_requests:
                raise QueueFullError(
                    "the gateway has as many requests as --max-flight-requests allows; try again later"
                )
            reply = await handler.handle(exchange)
        except asyncio.CancelledError:
            if not self._deadlines.unwatch(context):
                raise
            allowed = round((context.deadline - context.started) * 1000)
            reply = refuse(handler, exchange, DeadlineExceededError(f"no answer within the deadline of {allowed} ms"))
        except Exception as error:
            reply = refuse(handler, exchange, error)
        finally:
            self._deadlines.unwatch(context)
            context.release()
        if counted:
            service = context.service if context.is_bound else None
            self._count_request(service, handler.name, exchange.outcome, time.perf_counter() - exchange.arrived)
        return reply


def refuse(handler: ProtocolHandler, exchange: Exchange, error: Exception) -> Reply:
    if not isinstance(error, CallError):
        _log.error("A request to %r failed", exchange.scope["path"][:200], exc_info=error)
        error = InternalError("the gateway failed; its log has the details")
    # The traceback forms a reference cycle that would keep the request's tensors alive until the next GC.
    error.__traceback__ = error.__context__ = None
    exchange.outcome, exchange.error = error.status, str(error)
    return handler.error_reply(exchange, error)
