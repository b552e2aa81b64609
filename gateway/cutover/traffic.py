"""Decides which side answers a call during a cut-over.

A call to a listed service is read whole, so that the old side can answer if ours fails, and so that it can be compared
afterwards. Any other call only passes through to the old server.
"""

import asyncio
import dataclasses
import itertools
import math
import random
import time
from collections import defaultdict

from gateway.cutover.comparisons import Comparisons
from gateway.cutover.old_access import OldAccess
from gateway.cutover.old_server import Relay
from gateway.cutover.plan import CutoverPlan, Split
from gateway.cutover.sides import OldServerSide, OurModels, Side
from gateway.metrics import declared
from gateway.metrics.counts import Counts
from gateway.protocols import eas
from gateway.protocols.call import DISCOVERY, Call
from gateway.protocols.exchange import DEFAULT_DEADLINE_SECONDS, Reply
from gateway.protocols.mindspore import INSTANCE_FAILED
from gateway.protocols.runner import refuse
from tritongate_core import errors

_FINAL = (200, INSTANCE_FAILED, 401, 429, 499)
"""With these statuses we have answered a caller, refused it on purpose, or lost it."""
_BAD_REQUEST = (400, 413)
_USUAL_FALLBACK_STATUSES = (404, 408, 450, 500, 503)
_MIN_PATIENCE_SECONDS, _PATIENCE_FACTOR = 1.0, 2
_SLOWEST_TIME_DECAY = 0.999  # With each answer, so that one slow call is forgotten after some thousands.


class Cutover:
    def __init__(self, models: OurModels, comparisons: Comparisons, counts: Counts) -> None:
        self.plan: CutoverPlan | None = None
        """None unless a move is going on."""
        self.relay = Relay()
        self.access = OldAccess(self.relay, counts)
        self.passed_on: set[str] = set()
        """Our services that were called under a name that the plan does not list, such as their group's."""
        self.has_direct_clients = False
        """Whether an EAS client has asked for a direct connection."""
        self.comparisons = comparisons
        self._models = models
        self._counts = counts
        self._stateful: set[str] = set()
        """The listed services whose latest call was to a stateful graph. The catalog forgets one while it reloads."""
        self._slowest: defaultdict[str, float] = defaultdict(float)
        """By listed service: the seconds of the slowest recent answer, from either side."""
        self._late: defaultdict[str, set[asyncio.Task[Reply]]] = defaultdict(set)
        """By listed service: the calls that still wait for our models, although the old side was asked."""

    def set_plan(self, plan: CutoverPlan) -> None:
        if plan != self.plan:
            self.passed_on.clear()
        self.plan, counts, splits = None if plan.is_empty else plan, self._counts, plan.services
        for name in splits:
            counts.start(declared.TAKEOVERS, (name,))
            for status in _USUAL_FALLBACK_STATUSES:
                counts.start(declared.FALLBACKS, (name, status))
            for side, result in itertools.product(declared.SIDES, ("ok", "error")):
                counts.start(declared.CUTOVER, (name, side, result))
        counts.set(declared.RELAYS_ALL, {(): int(plan.old is not None)})
        counts.set(declared.NEW_PERCENT, {(name,): split.new_percent for name, split in splits.items()})
        canaries = {(name,): split.old_version for name, split in splits.items() if split.old_version is not None}
        counts.set(declared.OLD_VERSION, canaries)
        counts.set(declared.COMPARE_PERCENT, {(name,): split.compare_percent for name, split in splits.items()})

    async def answer(self, call: Call, plan: CutoverPlan) -> Reply | None:
        """Returns None for a call that the plan leaves to our models."""
        server, context = plan.server_for(call.listed), call.exchange.context
        if server and call.action == DISCOVERY:
            self.has_direct_clients = True
            return eas.discovery_reply(call.exchange)  # The old server's answer would lead clients past the gateway.
        old = OldServerSide(self.relay, self.access, server) if server else self._earlier_version(call, plan)
        if old is None or call.stays_here:
            return None
        context.deadline = context.started + DEFAULT_DEADLINE_SECONDS  # The service's own applies only on our side.
        if call.parsed:
            context.reserve(3 * len(call.exchange.kept_body))  # The body, the message in it, and its parsed form.
        if (split := plan.services.get(call.listed)) and call.ref and (call.action or not server):
            reply = await self._share(call, split, old)
        else:
            reply = await old.answer(call)
            reply.side = "old"
            if context.is_bound and call.action and reply.outcome == 200:
                self.passed_on.add(context.service.name)
        labels = call.listed, reply.side or "", "error" if reply.outcome >= 400 else "ok"
        self._counts.observe(declared.CUTOVER, labels, time.perf_counter() - call.exchange.arrived)
        return reply

    def _earlier_version(self, call: Call, plan: CutoverPlan) -> OurModels | None:
        """A canary's old side. There is none for a call that names a version, nor until both versions are served."""
        context = call.exchange.context
        if not context.is_bound or context.ref.version is not None or context.ref.label is not None:
            return None
        newest = context.service
        split = plan.services.get(listed := call.listed or newest.name)  # A call to a group names none of its members.
        for service in self._models.dispatcher.catalog.services.get(newest.name, ()):
            if split and service.version == split.old_version != newest.version:
                call.listed, call.old_version = listed, service
                return dataclasses.replace(self._models, is_old_side=True)
        return None

    async def _share(self, call: Call, split: Split, old: Side) -> Reply:
        """Turn the dial, let each side stand in for the other, and hand on what is to be compared."""
        call.runs_model &= bool(await call.body())  # On EAS, an empty body asks for the service's description.
        call.exchange.context.deadline = math.inf
        call.is_compared = call.runs_model and random.random() * 100 < split.compare_percent
        if call.exchange.context.is_bound:
            (self._stateful.add if call.is_stateful else self._stateful.discard)(call.listed)
        ours = late = theirs = None
        if _dial_chooses_us(call, split) and await old.admits(call):
            ours, late = await self._ask_in_time(call, split)
        elif old.was_just_unreachable(call):
            ours = await self._take_over(call, split, old)
        if ours and not self._falls_back(call, ours):
            reply = ours
        else:
            reply = theirs = await self._timed(call, old)
            if ours:
                self._counts.increase(declared.FALLBACKS, (call.listed, ours.outcome))
                theirs.error = theirs.error or f"our side failed with {ours.outcome}: {ours.error}"
            if _is_unreachable(call, theirs):
                ours = await late if late else (ours or await self._take_over(call, split, old))
                if ours and (ours.may_have_run or ours.outcome in (*_FINAL, *_BAD_REQUEST)):
                    reply = ours
        reply.side = "old" if reply is theirs else "new"
        if split.new_percent == 100 and call.runs_model and reply.outcome == 200:
            self._counts.merge(declared.LAST_ANSWER, (call.listed,), [time.time(), reply.side])
        if call.is_compared:
            self.comparisons.start(call, split, (old, theirs), (self._models, ours))
        return reply

    async def _ask_in_time(self, call: Call, split: Split) -> tuple[Reply, asyncio.Task[Reply] | None]:
        """Ask our models, and give up while the caller still has time for the old side, if the call may run twice.

        A late call goes on, and is returned too. Until it ends, our side is taken to hang, and gets no further call to
        that service.
        """
        context, late = call.exchange.context, self._late[call.listed]
        if not self._models.dispatcher.catalog.reachable:
            return refuse(call, errors.NotReadyError()), None
        if late:
            return refuse(call, errors.DeadlineExceededError("an earlier call is still waiting for the model")), None
        # Calls that wait for our models may take only half of the service's share. The old side needs the rest.
        for limit, held in ((context.budget.bytes, context.reserved), (context.budget.slots, 1)):
            if not limit.has_room(call.listed, held, limit.by_service.get(call.listed, 0)):
                return refuse(call, limit.refusal(call.listed)), None
        least = min(_MIN_PATIENCE_SECONDS, context.client_timeout / 2)
        patience = (split.fallback_after_ms or 0) / 1000 or max(least, _PATIENCE_FACTOR * self._slowest[call.listed])
        task = asyncio.create_task(self._timed(call, self._models))
        await asyncio.wait([task], timeout=patience)
        if task.done() or not call.is_repeatable:
            return await task, None
        late.add(task)
        task.add_done_callback(late.discard)
        return refuse(call, errors.DeadlineExceededError(f"no answer within {round(patience * 1000)} ms")), task

    def _falls_back(self, call: Call, ours: Reply) -> bool:
        """The old side's state has been stale since a stateful graph moved, so its answer would be wrong."""
        if ours.outcome in _FINAL or (call.runs_model and call.listed in self._stateful and ours.outcome != 404):
            return False
        return call.is_repeatable or not ours.may_have_run

    async def _take_over(self, call: Call, split: Split, old: Side) -> Reply | None:
        """Answer a call of the old side's share, which it cannot, if our side has earned that."""
        context, evidence = call.exchange.context, self.comparisons.evidence
        has_agreed = context.is_bound and evidence.has_only_agreed(call.listed, context.service)
        if not (has_agreed and split.take_over and split.new_percent > 0 and await old.admits(call)):
            return None
        self._counts.increase(declared.TAKEOVERS, (call.listed,))
        return await self._models.answer(call)

    async def _timed(self, call: Call, side: Side) -> Reply:
        """The time ends when the side has answered, so a caller who reads slowly does not lengthen it."""
        asked = time.perf_counter()
        reply = await side.answer(call)
        if reply.outcome == 200:
            faded = self._slowest[call.listed] * _SLOWEST_TIME_DECAY
            self._slowest[call.listed] = max(time.perf_counter() - asked, faded)
        return reply


def _dial_chooses_us(call: Call, split: Split) -> bool:
    """Each side has a state of its own, so a stateful graph stays with the old one until it moves whole."""
    return split.new_percent == 100 or (random.random() * 100 < split.new_percent and not call.is_stateful)


def _is_unreachable(call: Call, theirs: Reply) -> bool:
    """An error that the old server itself has sent is its answer."""
    return theirs.outcome == 503 and bool(theirs.content_type) and (call.is_repeatable or not theirs.may_have_run)
