"""Decides which side answers each request.

A request to a listed service is read whole, so that the old side can answer if ours fails, and so that it can be
compared afterwards. So is a gRPC request that names its service in the body. Any other is streamed, whatever its size.
"""

import asyncio
import contextlib
import random
import time
from typing import NamedTuple, Protocol

from gateway.cutover import calls
from gateway.cutover.comparisons import ComparisonMetrics, Comparisons, Recorder
from gateway.cutover.new_side import Attempt, ListedRequest, NewSide
from gateway.cutover.old_side import Body, CutShortError, OldSide
from gateway.cutover.plan import CutoverPlan, OldServer
from gateway.dispatch.admission import TokenProof
from gateway.dispatch.context import LARGE_BYTES, MemoryBudget
from gateway.dispatch.dispatcher import Dispatcher
from gateway.protocols import eas, grpc_framing
from gateway.protocols.eas_routes import EasRoutes
from gateway.protocols.exchange import Exchange, ProtocolHandler, Reply, Send
from gateway.protocols.runner import HandlerRunner, refuse
from tritongate_core import errors
from tritongate_core.compare.replies import RawReply, status_of
from tritongate_core.errors import AbandonedError, CallError, UnauthenticatedError

_FINAL = (UnauthenticatedError.status, AbandonedError.status)
"""Our answers that the old side is not asked to improve on."""


class CutoverMetrics(ComparisonMetrics, Protocol):
    def count_cutover(self, service: str, side: str, failed: bool, seconds: float) -> None: ...

    def count_fallback(self, service: str, status: int) -> None: ...


class Outcome(NamedTuple):
    exchange: Exchange
    """The one that was answered: that of the caller, or its replay on our side."""
    reply: Reply | None
    """None if the old side's reply has been sent."""
    side: str | None = None
    """"old" or "new", or None if neither was chosen."""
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
        metrics: CutoverMetrics,
        recorder: Recorder | None,
        *,
        max_bytes: int,
        max_requests: int,
    ) -> None:
        self.plan = plan
        self.budget = MemoryBudget(max_bytes)
        """For the requests as they arrived. It is not our side's, which may be full when the old side is needed."""
        self.old = OldSide(max_requests)
        self._new = NewSide(runner)
        self._dispatcher = dispatcher
        self._runner = runner
        self._metrics = metrics
        self._eas_routes = EasRoutes(dispatcher)
        self._comparisons = Comparisons(self.old, self._new, dispatcher, runner.budget, metrics, recorder)

    async def answer(self, handler: ProtocolHandler, exchange: Exchange, send: Send) -> Outcome:
        try:
            return await self._route(handler, exchange, send)
        except Exception as error:
            return Outcome(exchange, refuse(handler, exchange, error))
        finally:
            exchange.context.release()

    async def _route(self, handler: ProtocolHandler, exchange: Exchange, send: Send) -> Outcome:
        body = None
        if calls.names_service_in_body(exchange, handler):
            body = await _read(exchange, grpc_framing.PREFIX_BYTES)
            call = await calls.from_body(exchange, handler, body)
        else:
            call = calls.from_path(exchange, handler)
        plan = self.plan
        name = next((name for name in call.names if name in plan.services), "")
        if name and call.proof:
            self._check_token(name, handler, call.proof)
            body = await _read(exchange) if body is None else body
            return await self._share(ListedRequest(name, plan.services[name], call, handler, exchange, body), send)
        if not call.names and isinstance(handler, eas.EasHandler) and eas.discovered_name(exchange) is not None:
            return Outcome(exchange, eas.discovery_reply(exchange))  # The old answer would lead clients past us.
        if server := plan.services[name].old if name else plan.old:
            unread = await _as_stream(exchange) if body is None else body
            return (await self._ask_old(name, server, handler, exchange, unread, send, whole=body is not None))[0]
        if body is None:
            exchange = self._new.adopt(exchange)
            return Outcome(exchange, await self._runner.run(handler, exchange))
        attempt = await self._new.answer(handler, exchange, body)
        return Outcome(attempt.exchange, attempt.reply)

    def _check_token(self, name: str, handler: ProtocolHandler, proof: TokenProof) -> None:
        """Before either side is called. On EAS the name may be a group's, which any member's token opens."""
        members = [name]
        if calls.is_on_eas(handler):
            with contextlib.suppress(CallError):
                members = list(self._eas_routes.find(name))
        for member in members[:-1]:
            with contextlib.suppress(UnauthenticatedError):
                return self._dispatcher.check_token(member, proof)
        return self._dispatcher.check_token(members[-1], proof)

    async def _share(self, request: ListedRequest, send: Send) -> Outcome:
        name, split, call, handler, exchange, body = request
        runs_model = call.read_reply is not None and bool(body)
        compare = runs_model and random.random() * 100 < split.compare_percent
        new = await self._try_new(request) if random.random() * 100 < split.new_percent else None
        if new and not _falls_back(new):
            self._count(name, "new", exchange, new.exchange.outcome)
            outcome, old = Outcome(new.exchange, new.reply, "new", name), None
        else:
            outcome, old = await self._ask_old(name, split.old, handler, exchange, body, send, whole=True)
        status = outcome.exchange.outcome
        if runs_model and (old or outcome.side == "new") and status not in _FINAL:
            self._comparisons.follow(request, old, new, compare=compare, answered=status == 200)
        elif compare:
            self._metrics.count_comparison(name, "inconclusive")
        return outcome

    async def _try_new(self, request: ListedRequest) -> Attempt | None:
        """Returns None, without trying, if that would only delay the old side's answer or use up its memory."""
        attempt = None
        if not self._dispatcher.catalog.reachable:
            status = errors.NotReadyError.status
        elif self.budget.used - len(request.body) > self.budget.uncontended // 2:
            status = errors.QueueFullError.status
        else:
            attempt = await self._new.answer(request.handler, request.exchange, request.body)
            status = attempt.exchange.outcome
        if attempt is None or _falls_back(attempt):
            self._metrics.count_fallback(request.name, status)
            reason = f": {attempt.exchange.error}" if attempt else ""
            request.exchange.error = f"our side failed with {status}{reason}"
        return attempt

    async def _ask_old(
        self,
        name: str,
        server: OldServer,
        handler: ProtocolHandler,
        exchange: Exchange,
        body: Body,
        send: Send,
        *,
        whole: bool,
    ) -> tuple[Outcome, RawReply | None]:
        answer = None
        try:
            answer, size = await self.old.relay(server, exchange, body, send, whole=whole)
            exchange.outcome, outcome = status_of(answer), Outcome(exchange, None, "old", name, size)
        except CallError as error:
            reply, is_cut = refuse(handler, exchange, error), isinstance(error, CutShortError)
            unsendable = is_cut or isinstance(error, AbandonedError)
            outcome = Outcome(exchange, None if unsendable else reply, "old", name, unfinished=is_cut)
        self._count(name, "old", exchange, exchange.outcome)
        return outcome, answer

    def _count(self, name: str, side: str, exchange: Exchange, status: int) -> None:
        self._metrics.count_cutover(name, side, status >= 400, time.perf_counter() - exchange.arrived)


def _falls_back(attempt: Attempt) -> bool:
    return attempt.failed and attempt.exchange.outcome not in _FINAL and not attempt.may_have_changed_state


async def _read(exchange: Exchange, prefix: int = 0) -> bytes:
    try:
        async with asyncio.timeout_at(exchange.context.deadline):
            return await exchange.body(prefix)
    except TimeoutError:
        raise errors.DeadlineExceededError("the body did not arrive in time") from None


async def _as_stream(exchange: Exchange) -> Body:
    """A short body costs less to read whole."""
    length = exchange.headers.get(b"content-length", b"0" if exchange.scope["method"] in ("GET", "HEAD") else None)
    is_short = length is not None and int(length) <= min(LARGE_BYTES, exchange.body_limit)
    return await _read(exchange) if is_short else exchange.chunks()
