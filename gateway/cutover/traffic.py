"""Decides which side answers each request.

A request to a listed service is read whole, so that the old side can answer if ours fails, and so that it can be
compared afterwards. So is a gRPC request that names its service in the body. Any other is streamed, whatever its size.
"""

import asyncio
import itertools
import random
import time
from collections.abc import Awaitable
from typing import NamedTuple

from gateway.cutover import calls
from gateway.cutover.comparisons import Comparisons, RequestRecorder
from gateway.cutover.guard import TokenGuard
from gateway.cutover.new_side import Attempt, ListedRequest, NewSide
from gateway.cutover.old_side import Body, CutShortError, OldSide, Relayed
from gateway.cutover.plan import CutoverPlan
from gateway.dispatch.budget import Budget
from gateway.dispatch.context import LARGE_BYTES
from gateway.dispatch.dispatcher import Dispatcher
from gateway.metrics import declared
from gateway.metrics.counts import Counts
from gateway.protocols import eas
from gateway.protocols.exchange import Exchange, ProtocolHandler, Reply, Send
from gateway.protocols.runner import HandlerRunner, refuse
from tritongate_core.compare.replies import RawReply, status_of
from tritongate_core.errors import (
    AbandonedError,
    CallError,
    DeadlineExceededError,
    NotReadyError,
    RateLimitError,
    UnauthenticatedError,
)
from tritongate_core.wire.grpc_frames import PREFIX_BYTES

_NO_FALLBACK = (UnauthenticatedError.status, RateLimitError.status, AbandonedError.status)
"""The statuses with which we refuse a caller on purpose, or have lost it."""
_USUAL_FALLBACK_STATUSES = (404, 408, 450, 500, 503)
_WITHOUT_BODY = ("GET", "HEAD", "OPTIONS", "DELETE")


class Delivery(NamedTuple):
    exchange: Exchange
    """The one that was answered: that of the caller, or its replay on our side."""
    reply: Reply | None
    """None if the old side's reply has been sent."""
    side: str | None = None
    """Which side answered, "old" or "new". None if neither was chosen."""
    service: str = ""
    """Its name in the cut-over file."""
    relayed_bytes: int = 0
    unfinished: bool = False
    """Whether the caller has only a part of the old side's reply."""


class Cutover:
    def __init__(
        self,
        plan: CutoverPlan,
        dispatcher: Dispatcher,
        runner: HandlerRunner,
        counts: Counts,
        recorder: RequestRecorder | None,
        *,
        max_bytes: int,
        max_requests: int,
    ) -> None:
        self.budget = Budget(max_bytes, max_requests)
        """For the requests as they arrived. It is not our side's, which may be full when the old side is needed."""
        self.budget.share_among(2)  # There are always other services, on the old side.
        self._least_charge = max_bytes // (2 * max_requests)
        """Even an empty request is charged this much, so the budget also limits how many each service has."""
        self.old = OldSide()
        self._new = NewSide(runner)
        self._dispatcher = dispatcher
        self._runner = runner
        self._counts = counts
        self._guard = TokenGuard(dispatcher)
        self._comparisons = Comparisons(self.old, self._new, dispatcher, runner.budget, counts, recorder)
        self.set_plan(plan)

    def set_plan(self, plan: CutoverPlan) -> None:
        self.plan, counts, splits = plan, self._counts, plan.services
        for name in splits:
            counts.start(declared.DROPPED, (name,))
            for result in declared.COMPARISON_RESULTS:
                counts.start(declared.COMPARED, (name, result))
            for status in _USUAL_FALLBACK_STATUSES:
                counts.start(declared.FALLBACKS, (name, status))
            for side, result in itertools.product(declared.SIDES, ("ok", "error")):
                counts.start(declared.CUTOVER, (name, side, result))
        counts.set(declared.NEW_PERCENT, {(name,): split.new_percent for name, split in splits.items()})
        counts.set(declared.COMPARE_PERCENT, {(name,): split.compare_percent for name, split in splits.items()})

    async def answer(self, handler: ProtocolHandler, exchange: Exchange, send: Send) -> Delivery:
        try:
            return await self._route(handler, exchange, send)
        except Exception as error:
            return Delivery(exchange, refuse(handler, exchange, error))
        finally:
            exchange.context.release()

    async def _route(self, handler: ProtocolHandler, exchange: Exchange, send: Send) -> Delivery:
        if isinstance(handler, eas.EasHandler) and eas.discovered_name(exchange) is not None:
            return Delivery(exchange, eas.discovery_reply(exchange))  # The old answer would lead clients past us.
        body = None
        if calls.names_service_in_body(exchange, handler):
            body = await _read(exchange, PREFIX_BYTES)
            call = await calls.from_body(exchange, handler, body)
        else:
            call = calls.from_path(exchange, handler)
        plan, names = self.plan, call.names or ()
        self._guard.check(call, plan.services)
        name = next((name for name in names if name in plan.services), "")
        exchange.context.charge_to(name or (names[-1] if names and call.is_served else "other routes"))
        exchange.context.reserve(self._least_charge)
        if name and call.is_served:
            body = await _read(exchange) if body is None else body
            return await self._share(ListedRequest(name, plan.services[name], call, handler, exchange, body), send)
        if server := plan.services[name].old if name else plan.old:
            unread = await _as_stream(exchange) if body is None else body
            sending = self.old.relay(server, exchange, unread, send, whole=body is not None)
            return (await self._ask_old(name, handler, exchange, sending))[0]
        if body is None:
            exchange = self._new.adopt(exchange)
            return Delivery(exchange, await self._runner.run(handler, exchange))
        attempt = await self._new.answer(handler, exchange, body)
        return Delivery(attempt.exchange, attempt.reply)

    async def _share(self, request: ListedRequest, send: Send) -> Delivery:
        name, split, call, handler, exchange, body = request
        runs_model = call.read_reply is not None and bool(body)
        compare = runs_model and random.random() * 100 < split.compare_percent
        new = await self._try_new(request) if random.random() * 100 < split.new_percent else None
        if new and not _falls_back(new):
            self._count(name, "new", exchange, new.exchange.outcome)
            delivery, old = Delivery(new.exchange, new.reply, "new", name), None
        else:
            versions = self._dispatcher.catalog.services.get(name)
            repeatable, asked = bool(versions and not versions[0].stateful), time.perf_counter()
            sending = self.old.relay(split.old, exchange, body, send, whole=True, repeatable=repeatable)
            delivery, old = await self._ask_old(name, handler, exchange, sending)
            if exchange.outcome == 200:
                self._new.note_answer(name, time.perf_counter() - asked)
        status = delivery.exchange.outcome
        if runs_model and (old or delivery.side == "new") and status not in _NO_FALLBACK:
            self._comparisons.follow(request, old, new, compare=compare, answered=status == 200)
        elif compare:
            self._counts.increase(declared.COMPARED, (name, "inconclusive"))
        return delivery

    async def _try_new(self, request: ListedRequest) -> Attempt | None:
        """Returns None if our side is late, or was not asked."""
        attempt, name = None, request.name
        try:
            if not self._dispatcher.catalog.reachable:
                raise NotReadyError
            # Calls that wait for our side may take only half of the service's share. The old side needs the rest.
            request.exchange.context.require_room(self.budget.bytes.by_service[name])
            attempt = await self._new.answer_in_time(request)
            status, reason = attempt.exchange.outcome, attempt.exchange.error
        except CallError as error:
            status, reason = error.status, str(error)
        if attempt is None or _falls_back(attempt):
            self._counts.increase(declared.FALLBACKS, (name, status))
            request.exchange.error = f"our side failed with {status}: {reason}"
        return attempt

    async def _ask_old(
        self, name: str, handler: ProtocolHandler, exchange: Exchange, sending: Awaitable[Relayed]
    ) -> tuple[Delivery, RawReply | None]:
        answer = None
        try:
            answer, size = await sending
            exchange.outcome, delivery = status_of(answer), Delivery(exchange, None, "old", name, size)
        except CallError as error:
            reply, is_cut = refuse(handler, exchange, error), isinstance(error, CutShortError)
            unsendable = is_cut or isinstance(error, AbandonedError)
            delivery = Delivery(exchange, None if unsendable else reply, "old", name, unfinished=is_cut)
        self._count(name, "old", exchange, exchange.outcome)
        return delivery, answer

    def _count(self, name: str, side: str, exchange: Exchange, status: int) -> None:
        labels = name, side, "error" if status >= 400 else "ok"
        self._counts.observe(declared.CUTOVER, labels, time.perf_counter() - exchange.arrived)


def _falls_back(attempt: Attempt) -> bool:
    return attempt.failed and attempt.exchange.outcome not in _NO_FALLBACK and not attempt.may_have_changed_state


async def _read(exchange: Exchange, prefix: int = 0) -> bytes:
    if b"upgrade" in exchange.headers and b"content-length" not in exchange.headers:
        return b""  # The listener would wait for the upgraded connection's bytes.
    try:
        async with asyncio.timeout_at(exchange.context.deadline):
            return await exchange.body(prefix)
    except TimeoutError:
        raise DeadlineExceededError("the body did not arrive in time") from None


async def _as_stream(exchange: Exchange) -> Body:
    """A short body costs less to read whole, and an absent one must not be sent on as an empty stream."""
    if (length := exchange.headers.get(b"content-length")) is not None:
        return await _read(exchange) if int(length) <= min(LARGE_BYTES, exchange.body_limit) else exchange.chunks()
    return await _read(exchange) if exchange.scope["method"] in _WITHOUT_BODY else exchange.chunks()
