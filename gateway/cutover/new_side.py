"""Runs a request whose body has already been read on our own side, for its caller or as a copy."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from gateway.cutover.calls import Call
from gateway.cutover.plan import Split
from gateway.dispatch.context import RequestContext
from gateway.protocols.exchange import Exchange, ProtocolHandler, Reply
from gateway.protocols.mindspore import INSTANCE_FAILED
from gateway.protocols.runner import HandlerRunner
from tritongate_core.compare.replies import RawReply
from tritongate_core.errors import CAUSE_HEADER, NotReadyError, QueueFullError, RateLimitError
from tritongate_core.manifest import Policy
from tritongate_core.request_files.recording import RecordedRequest

_NEVER_RAN = (QueueFullError.status, RateLimitError.status, NotReadyError.status)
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

    def adopt(self, arrived: Exchange) -> Exchange:
        """Move a request whose body is still unread to our side's memory budget."""
        return Exchange(
            arrived.scope, arrived.receive, arrived.context.started, arrived.body_limit, self._runner.budget
        )

    async def answer(self, handler: ProtocolHandler, arrived: Exchange, body: bytes) -> Attempt:
        exchange, decoded = self._replay(arrived, body, for_caller=True), list[RecordedRequest]()
        exchange.context.on_decoded = decoded.append
        return Attempt(exchange, await self._runner.run(handler, exchange), decoded)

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
