"""The work that follows a caller's reply: asking the other side, comparing the two, and recording what differs.

No caller waits for it. It is bounded, and is dropped when our side is busy.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterable
from typing import Protocol

from gateway.cutover.evidence import Evidence
from gateway.cutover.old_server import MAX_COMPARED_BYTES
from gateway.cutover.plan import Split
from gateway.cutover.sides import Side
from gateway.dispatch.budget import Claim
from gateway.dispatch.dispatcher import Dispatcher
from gateway.dispatch.offload import offload
from gateway.metrics import declared
from gateway.metrics.counts import Counts
from gateway.protocols import model_side
from gateway.protocols.call import Call, ReplyReader
from gateway.protocols.exchange import JSON, JSON_EXPANSION, Reply
from tritongate_core.compare.differences import Tolerance
from tritongate_core.compare.replies import RawReply
from tritongate_core.compare.verdict import History, Judgement, Verdict, judge
from tritongate_core.errors import CallError
from tritongate_core.manifest import Policy
from tritongate_core.request_files.recording import RecordedRequest

_log = logging.getLogger(__name__)

_MAX_PER_SERVICE, _MAX_TASKS = 16, 256
_NO_EVIDENCE = (401, 403, 429, 499)
"""A caller who was refused on purpose, or has left, must not make the other side run its call."""
_BYTES_PER_VALUE = 4

Party = tuple[Side, Reply | None]
"""A side, and its reply if it has been asked already."""


class RequestRecorder(Protocol):
    def add_sample(self, requests: Iterable[RecordedRequest]) -> None: ...

    def add_difference(self, requests: Iterable[RecordedRequest]) -> None: ...


class Comparisons:
    def __init__(self, dispatcher: Dispatcher, counts: Counts, recorder: RequestRecorder | None) -> None:
        self.evidence = Evidence(dispatcher.catalog, counts)
        self._dispatcher = dispatcher
        self._counts = counts
        self._recorder = recorder
        self._tasks: set[asyncio.Task[None]] = set()
        self._running: Counter[str] = Counter()

    def start(self, call: Call, split: Split, old: Party, new: Party) -> None:
        context, replies = call.exchange.context, [reply for _, reply in (old, new) if reply]
        if reason := _why_not_comparable(call, replies):
            self.evidence.count(call.listed, context.service if context.is_bound else None, _inconclusive(reason))
            return
        claim = Claim(context.budget, call.listed)
        if not self._take_room(call, claim, sum(len(reply.body) for reply in replies)):
            return
        self._running[call.listed] += 1
        sampled, call.sampled = call.sampled, False  # A call that differs is recorded as that, and not twice.
        self._tasks.add(task := asyncio.create_task(self._finish(call, split, old, new, claim, sampled=sampled)))
        task.add_done_callback(self._tasks.discard)

    def _take_room(self, call: Call, claim: Claim, size: int) -> bool:
        """Charge the request and `size` more bytes, or count the comparison as dropped. Callers come first."""
        context, held = call.exchange.context, claim.budget.bytes
        size += len(call.exchange.kept_body) * (3 if call.parsed else 1)
        is_full = self._running[call.listed] >= _MAX_PER_SERVICE or len(self._tasks) >= _MAX_TASKS
        is_busy = is_full or (context.is_bound and self._dispatcher.is_congested(context.service))
        if (is_busy and not claim.reserved) or held.used - claim.reserved + size > held.uncontended // 2:
            self._counts.increase(declared.DROPPED, (call.listed, self.evidence.build_of(call.listed, None)))
            return False
        claim.resize(size)
        return True

    async def _finish(self, call: Call, split: Split, old: Party, new: Party, claim: Claim, *, sampled: bool) -> None:
        try:
            is_different = await self._compare(call, split, old, new, claim) is Verdict.DIFFERENT
            if self._recorder and (is_different or sampled):
                record = self._recorder.add_difference if is_different else self._recorder.add_sample
                record(await model_side.decode_for_recording(call))
        except Exception:
            _log.exception("A comparison for %r failed", call.listed)
        finally:
            self._running[call.listed] -= 1
            claim.release()

    async def _compare(self, call: Call, split: Split, old: Party, new: Party, claim: Claim) -> Verdict | None:
        theirs, ours = [reply or await side.answer(call, for_caller=False) for side, reply in (old, new)]
        size, is_json = len(theirs.body) + len(ours.body), ours.content_type == JSON
        if reason := _why_not_comparable(call, [theirs, ours]):
            judgement = _inconclusive(reason)
        elif not self._take_room(call, claim, size * (JSON_EXPANSION if is_json else 2)):
            return None
        else:
            key = call.listed, self.evidence.build_of(call.listed, ours.service), call.action
            read = call.protocol.reply_reader(
                call, ours.service.policy if ours.service else Policy(), MAX_COMPARED_BYTES
            )
            raw, tolerance = (theirs.as_raw(), ours.as_raw()), Tolerance(split.rtol, split.atol)
            try:
                judgement, history = await offload(
                    size, size // _BYTES_PER_VALUE, _judge, read, raw, tolerance, self.evidence.histories.get(key, {})
                )
            except CallError:
                judgement, history = _inconclusive("a reply is too large to read"), {}
            if history:
                self.evidence.histories[key] = history
        if call.refusal:
            judgement = judgement._replace(reason=f"{judgement.reason} ({call.refusal})")
        self.evidence.count(call.listed, ours.service, judgement)
        return judgement.verdict


def _judge(
    read: ReplyReader, replies: tuple[RawReply, RawReply], tolerance: Tolerance, history: History
) -> tuple[Judgement, History]:
    """The history is returned, because this may run in another process."""
    return judge(read(replies[0]), read(replies[1]), tolerance, history), history


def _why_not_comparable(call: Call, replies: list[Reply]) -> str | None:
    if call.is_stateful:
        return "the graph is stateful, so only one side may run a call"
    if call.exchange.context.choose_again and not call.old_version:
        return "the call is to a group, and each side may choose another member"
    if any(reply.outcome in _NO_EVIDENCE for reply in replies):
        return "a side refused the caller, or the caller left"
    if any(reply.rest or len(reply.body) > MAX_COMPARED_BYTES for reply in replies):
        return f"a reply is past {MAX_COMPARED_BYTES >> 20} MB, or there was no room to keep it"
    return None


def _inconclusive(reason: str) -> Judgement:
    return Judgement(Verdict.INCONCLUSIVE, reason=reason)
