"""Runs a protocol's handler on a request, within the worker's limits and the request's deadline."""

import asyncio
import logging
import time

from gateway.dispatch.budget import Budget
from gateway.dispatch.context import DeadlineWatcher
from gateway.metrics import declared
from gateway.metrics.counts import Counts
from gateway.protocols.exchange import Exchange, ProtocolHandler, Reply
from tritongate_core.errors import CallError, DeadlineExceededError, InternalError

_log = logging.getLogger(__name__)


class HandlerRunner:
    def __init__(self, max_bytes: int, max_requests: int, counts: Counts) -> None:
        self.budget = Budget(max_bytes, max_requests)
        self._counts = counts
        self._deadlines = DeadlineWatcher()

    async def run(self, handler: ProtocolHandler, exchange: Exchange, *, counted: bool = True) -> Reply:
        """Turns every exception into a reply. If one escaped, a gRPC client would see the listener's answer as OK."""
        context = exchange.context
        try:
            self._deadlines.watch(context)
            context.take_slot()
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
            name, version = (service.name, service.version) if service else ("", "")
            labels = name, version, handler.name, exchange.outcome
            self._counts.observe(declared.REQUESTS, labels, time.perf_counter() - exchange.arrived)
        return reply


def refuse(handler: ProtocolHandler, exchange: Exchange, error: Exception) -> Reply:
    if not isinstance(error, CallError):
        _log.error("A request to %r failed", exchange.scope["path"][:200], exc_info=error)
        error = InternalError("the gateway failed; its log has the details")
    # The traceback forms a reference cycle that would keep the request's tensors alive until the next GC.
    error.__traceback__ = error.__context__ = None
    exchange.outcome, exchange.error = error.status, str(error)
    return handler.error_reply(exchange, error)
