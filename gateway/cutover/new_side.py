"""Runs a request whose body has already been read on our own side, for its caller or as a copy."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from gateway.cutover.calls import Call
from gateway.cutover.plan import Split
from gateway.dispatch.context import RequestContext
from gateway.protocols import grpc_framing
from gateway.protocols.exchange import Exchange, ProtocolHandler, Reply
from gateway.protocols.mindspore import INSTANCE_FAILED
from gateway.protocols.runner import HandlerRunner
from tritongate_core.compare.replies import RawReply
from tritongate_core.errors import CAUSE_HEADER, DeadlineExceededError, NotReadyError, QueueFullError
from tritongate_core.manifest import Policy
from tritongate_core.request_files.recording import RecordedRequest

_MIN_PATIENCE_SECONDS, _PATIENCE_FACTOR = 1.0, 2
_KEPT_OF_SLOWEST = 0.999  # With each answer, so that one slow call is forgotten after some thousands.
_NEVER_RAN = (QueueFullError.status, NotReadyError.status)
"""For a stateful graph, the dispatcher gives these only to a call that has not reached it."""


class ListedRequest(NamedTuple):
    """A request to a service that the cut-over file lists."""

    name: str
    split: Split
    call: Call
    handler: ProtocolHandler
    exchange: Exchange
    body: bytes


@dataclass(frozen=True)
class Attempt:
    exchange: Exchange
    reply: Reply
    decoded: list[RecordedRequest]
    """One for each model call that the request asked for, as far as it got."""

    @property
    def failed(self) -> bool:
        return self.exchange.outcome != 200

    @property
    def may_have_changed_state(self) -> bool:
        if not (self.decoded and self.exchange.context.service.stateful):
            return False
        return len(self.decoded) > 1 or self.exchange.outcome not in _NEVER_RAN

    @property
    def policy(self) -> Policy:
        context = self.exchange.context
        return context.service.policy if context.is_bound else Policy()

    def raw_reply(self) -> RawReply:
        reply, exchange = self.reply, self.exchange
        headers = {name.decode(): value.decode() for name, value in (*exchange.reply_headers, *reply.trailers)}
        if self.failed and exchange.outcome != INSTANCE_FAILED:  # MindSpore's REST replies show no cause.
            headers[CAUSE_HEADER] = str(exchange.outcome)
        return RawReply(reply.status, headers, reply.body)


def is_comparable(context: RequestContext) -> bool:
    """A stateful graph must run a call once. The two sides may choose different members of a group."""
    return not (context.is_bound and context.service.stateful) and context.choose_again is None


class NewSide:
    def __init__(self, runner: HandlerRunner) -> None:
        self._loop = asyncio.get_running_loop()
        self._runner = runner
        self._slowest: defaultdict[str, float] = defaultdict(float)
        """By listed service: the seconds of the slowest recent answer, from either side."""
        self._late: defaultdict[str, set[asyncio.Task[Attempt]]] = defaultdict(set)

    def adopt(self, arrived: Exchange) -> Exchange:
        """Move a request whose body is still unread to our side's memory budget."""
        return Exchange(
            arrived.scope, arrived.receive, arrived.context.started, arrived.body_limit, self._runner.budget
        )

    async def answer(self, handler: ProtocolHandler, arrived: Exchange, body: bytes) -> Attempt:
        return await self._run(handler, self._replay(arrived, body, for_caller=True))

    async def answer_in_time(self, request: ListedRequest) -> Attempt:
        """Raises DeadlineExceededError while the caller still has time for the old side, unless the graph is stateful.

        The late call goes on. Until it ends, our side is taken to hang, and gets no further call to that service.
        """
        name, late = request.name, self._late[request.name]
        if late:
            raise DeadlineExceededError("an earlier call is still waiting for the model")
        exchange = self._replay(request.exchange, request.body, for_caller=True)
        least = min(_MIN_PATIENCE_SECONDS, (grpc_framing.client_timeout(exchange) or math.inf) / 2)
        patience = max(least, _PATIENCE_FACTOR * self._slowest[name])
        task = asyncio.create_task(self._run(request.handler, exchange, name))
        await asyncio.wait([task], timeout=patience)
        context = exchange.context
        if task.done() or not context.is_bound or context.service.stateful:
            return await task
        late.add(task)
        task.add_done_callback(late.discard)
        raise DeadlineExceededError(f"no answer within {round(patience * 1000)} ms")

    def note_answer(self, name: str, seconds: float) -> None:
        self._slowest[name] = max(seconds, self._slowest[name] * _KEPT_OF_SLOWEST)

    async def _run(self, handler: ProtocolHandler, exchange: Exchange, listed: str = "") -> Attempt:
        decoded: list[RecordedRequest] = []
        exchange.context.on_decoded = decoded.append
        attempt = Attempt(exchange, await self._runner.run(handler, exchange), decoded)
        if listed and not attempt.failed:
            self.note_answer(listed, time.perf_counter() - exchange.arrived)
        return attempt

    async def copy(self, request: ListedRequest, *, decode_only: bool) -> Attempt:
        """Of a request that the old side has answered. It counts against no rate limit, and as no request of ours."""
        exchange, decoded = self._replay(request.exchange, request.body, for_caller=False), list[RecordedRequest]()

        def on_decoded(one: RecordedRequest) -> None:
            decoded.append(one)
            if decode_only or not is_comparable(exchange.context):
                raise NotReadyError("this copy is not run")

        exchange.context.on_decoded, exchange.context.rate_limited = on_decoded, False
        return Attempt(exchange, await self._runner.run(request.handler, exchange, counted=False), decoded)

    def _replay(self, arrived: Exchange, body: bytes, *, for_caller: bool) -> Exchange:
        unread = [body]

        async def receive() -> Mapping[str, Any]:
            if unread:
                return {"type": "http.request", "body": unread.pop()}
            gone = for_caller and await arrived.context.is_disconnected()
            return {"type": "http.disconnect" if gone else "http.request"}

        return Exchange(arrived.scope, receive, self._loop.time(), arrived.body_limit, self._runner.budget)
