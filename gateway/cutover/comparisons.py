"""The work that follows a caller's reply: asking the other side, comparing the two, and recording what differs.

No caller waits for it. It is bounded, and is dropped when our side is busy.
"""

import asyncio
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Protocol

from gateway.cutover.plan import Split
from gateway.cutover.sides import Side
from gateway.dispatch.budget import Claim
from gateway.dispatch.dispatcher import Dispatcher
from gateway.metrics import declared
from gateway.metrics.counts import Counts
from gateway.protocols import model_side
from gateway.protocols.call import Call
from gateway.protocols.exchange import JSON_EXPANSION, Reply, offload_if_large
from tritongate_core.compare.differences import Tolerance
from tritongate_core.compare.verdict import History, Judgement, Verdict, judge
from tritongate_core.manifest import Policy
from tritongate_core.request_files.recording import RecordedRequest

_log = logging.getLogger(__name__)

MAX_COMPARED_BYTES = 16 << 20
_MAX_PER_SERVICE, _MAX_TASKS = 16, 256
_MAX_OUTPUT_NAME = 200
_NO_EVIDENCE = (401, 403, 429, 499)
"""A caller who was refused on purpose, or has left, must not make the other side run its call."""
_INCONCLUSIVE = Judgement(Verdict.INCONCLUSIVE)

Party = tuple[Side, Reply | None]
"""A side, and its reply if it has been asked already."""


class RequestRecorder(Protocol):
    def add_sample(self, requests: Iterable[RecordedRequest]) -> None: ...

    def add_difference(self, requests: Iterable[RecordedRequest]) -> None: ...


class Comparisons:
    def __init__(self, dispatcher: Dispatcher, counts: Counts, recorder: RequestRecorder | None) -> None:
        self._dispatcher = dispatcher
        self._counts = counts
        self._recorder = recorder
        self._tasks: set[asyncio.Task[None]] = set()
        self._running: Counter[str] = Counter()
        self._histories: defaultdict[str, History] = defaultdict(dict)

    def start(self, call: Call, split: Split, old: Party, new: Party) -> None:
        context, name = call.exchange.context, call.listed
        # A stateful graph must run a call once. The two sides may choose different members of a group.
        is_refused = any(reply and reply.outcome in _NO_EVIDENCE for _, reply in (old, new))
        if is_refused or context.choose_again or (context.is_bound and context.service.stateful):
            self._count(name, _INCONCLUSIVE)
            return
        size = len(call.exchange.kept_body) + sum(len(reply.body) for _, reply in (old, new) if reply)
        if not self._has_room(call, size):
            self._counts.increase(declared.DROPPED, (name,))
            return
        claim = Claim(context.budget, name)
        claim.resize(size)
        self._running[name] += 1
        sampled, call.sampled = call.sampled, False  # A call that differs is recorded as that, and not twice.
        self._tasks.add(task := asyncio.create_task(self._finish(call, split, old, new, claim, sampled=sampled)))
        task.add_done_callback(self._tasks.discard)

    def _has_room(self, call: Call, size: int) -> bool:
        context, held = call.exchange.context, call.exchange.context.budget.bytes
        if self._running[call.listed] >= _MAX_PER_SERVICE or len(self._tasks) >= _MAX_TASKS:
            return False
        is_congested = context.is_bound and self._dispatcher.is_congested(context.service)
        return held.used + size <= held.uncontended // 2 and not is_congested

    async def _finish(self, call: Call, split: Split, old: Party, new: Party, claim: Claim, *, sampled: bool) -> None:
        try:
            judgement = await self._compare(call, split, old, new, claim)
            self._count(call.listed, judgement)
            if self._recorder and judgement.verdict is Verdict.DIFFERENT:
                self._recorder.add_difference(await model_side.decode_for_recording(call))
            elif self._recorder and sampled:
                self._recorder.add_sample(await model_side.decode_for_recording(call))
        except Exception:
            _log.exception("A comparison for %r failed", call.listed)
        finally:
            self._running[call.listed] -= 1
            claim.release()

    async def _compare(self, call: Call, split: Split, old: Party, new: Party, claim: Claim) -> Judgement:
        replies = [reply or await side.copy(call, MAX_COMPARED_BYTES) for side, reply in (old, new)]
        if any(reply.rest for reply in replies):
            return _INCONCLUSIVE
        claim.resize(len(call.exchange.kept_body) + (size := sum(len(reply.body) for reply in replies)))
        policy = service.policy if (service := replies[1].service) else Policy()

        def run() -> Judgement:
            before, after = (
                call.protocol.read_reply(call, one.as_raw(), policy, MAX_COMPARED_BYTES) for one in replies
            )
            return judge(before, after, Tolerance(split.rtol, split.atol), self._histories[call.listed])

        return await offload_if_large(size * JSON_EXPANSION, run)

    def _count(self, name: str, judgement: Judgement) -> None:
        self._counts.increase(declared.COMPARED, (name, judgement.verdict.name.lower()))
        if difference := judgement.difference:
            size = math.inf if math.isnan(difference.size) else float(difference.size)
            cells = [bool(difference.problem), size, judgement.output[:_MAX_OUTPUT_NAME]]
            self._counts.merge(declared.DIFFERENCE, (name,), cells)
