"""Turns the work on a call into a reply, whatever happens to it, and counts the replies of our own."""

import asyncio
import logging
import time
from collections.abc import Awaitable

from gateway.dispatch.context import DeadlineWatcher, RequestContext
from gateway.metrics import declared
from gateway.metrics.counts import Counts
from gateway.protocols.call import Call
from gateway.protocols.exchange import Reply
from tritongate_core.errors import CAUSE_HEADER, CallError, DeadlineExceededError, InternalError

_log = logging.getLogger(__name__)


class Runner:
    def __init__(self, counts: Counts) -> None:
        self._counts = counts
        self._deadlines = DeadlineWatcher()

    async def run(self, call: Call, context: RequestContext, work: Awaitable[Reply]) -> Reply:
        """Await `work` within the context's deadline.

        No exception escapes, since a gRPC client would take the listener's answer to one for a success.
        """
        try:
            self._deadlines.watch(context)
            reply = await work
        except asyncio.CancelledError:
            if not self._deadlines.unwatch(context):
                raise
            allowed = round((context.deadline - context.started) * 1000)
            reply = refuse(call, DeadlineExceededError(f"no answer within the deadline of {allowed} ms"))
        except Exception as error:
            reply = refuse(call, error)
        finally:
            self._deadlines.unwatch(context)
            context.choose_again = None  # It refers to the call, and the cycle would outlive the request.
        if context.is_bound and not reply.side:
            reply.service = context.service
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
