"""Keeps a call within its deadline, turns any failure into a reply, and counts the replies of our own."""

import asyncio
import logging
import time

from gateway.dispatch.context import DeadlineWatcher, RequestContext
from gateway.metrics import declared
from gateway.metrics.counts import Counts
from gateway.protocols.call import Call
from gateway.protocols.exchange import Reply
from tritongate_core.errors import CAUSE_HEADER, CallError, DeadlineExceededError, InternalError

_log = logging.getLogger(__name__)

FAILURES = (Exception, asyncio.CancelledError)
"""None of these may escape, since a gRPC client would take the listener's answer to one for a success."""


class Runner:
    """Its callers watch the deadline and catch FAILURES themselves, since a coroutine for that slows each call."""

    def __init__(self, counts: Counts) -> None:
        self._counts = counts
        self.deadlines = DeadlineWatcher()

    def fail(self, call: Call, context: RequestContext, error: BaseException) -> Reply:
        """The reply to one of FAILURES. A cancellation is raised again, unless it was for the context's deadline."""
        if not isinstance(error, Exception):
            if not self.deadlines.has_expired(context):
                raise error
            allowed = round((context.deadline - context.started) * 1000)
            error = DeadlineExceededError(f"no answer within the deadline of {allowed} ms")
        reply = refuse(call, error)
        reply.service = context.service if context.is_bound else None
        return reply

    def count(self, call: Call, reply: Reply) -> None:
        service = reply.service
        labels = service.name if service else "", service.version if service else "", call.protocol.name, reply.outcome
        self._counts.observe(declared.REQUESTS, labels, time.perf_counter() - call.exchange.arrived)


def refuse(call: Call, error: Exception) -> Reply:
    if not isinstance(error, CallError):
        _log.error("A request to %r failed", call.exchange.scope["path"][:200], exc_info=error)
        error = InternalError("the gateway failed; its log has the details")
    # The traceback forms a reference cycle that would keep the request's tensors alive until the next GC.
    error.__traceback__ = error.__context__ = None
    reply = call.protocol.error_reply(call, error)
    reply.outcome, reply.error = error.status, str(error)
    cause = CAUSE_HEADER.encode(), b"%d" % error.status
    if reply.trailers:
        reply.trailers = (*reply.trailers, cause)
    else:
        reply.headers = (*reply.headers, cause)
    return reply
