"""Accumulates statistics on both sides' answers, and derives the verdict."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field

from tritongate.compare.requests import Request
from tritongate.compare.side import Side
from tritongate_core.compare.answers import Answer, CallFailure, FailureKind
from tritongate_core.compare.differences import Difference, Tolerance
from tritongate_core.compare.verdict import (
    UNCOMPARED,
    History,
    PartJudgement,
    Verdict,
    is_only_nan,
    judge_parts,
    outcome,
    overall,
)

_MAX_DOUBTFUL_CALLS = 256  # Their answers are kept in memory.
_MAX_SECOND_CALLS = 16


@dataclass
class OutputStats:
    """One output of one signature, over all calls."""

    worst: Difference
    worst_request: str
    requests: set[Request] = field(default_factory=set)
    differing: set[Request] = field(default_factory=set)


@dataclass
class ErrorGroup:
    """The calls that had the same pair of outcomes on OLD and NEW, at least one of which is an error."""

    verdict: Verdict
    first_request: str
    old: CallFailure | None
    new: CallFailure | None
    requests: set[Request] = field(default_factory=set)


@dataclass
class SideStats:
    calls: int = 0
    found: bool = False
    """Whether the service is known to exist."""
    seconds: list[float] = field(default_factory=list)
    """The latency of each call that was answered with values."""
    load_errors: list[str] = field(default_factory=list)
    """One for each call that got no answer under load, and was repeated alone."""

    def add(self, answer: Answer) -> None:
        kinds = {part.kind if isinstance(part, CallFailure) else None for part in answer.parts}
        self.calls += 1
        self.found |= not kinds <= {FailureKind.NOT_FOUND, *UNCOMPARED}
        if None in kinds:
            self.seconds.append(answer.seconds)
        if answer.failure_under_load:
            self.load_errors.append(answer.failure_under_load.text)


class Findings:
    def __init__(self, tolerance: Tolerance) -> None:
        self.tolerance = tolerance
        self.outputs: dict[tuple[str, str], OutputStats] = {}
        self.errors: dict[tuple[str, str], ErrorGroup] = {}
        self.sides = {"old": SideStats(), "new": SideStats()}
        self.evidence: Counter[str] = Counter()
        self.agreeing: set[Request] = set()
        self.differing: set[Request] = set()
        """A request is in both sets if only some of its calls differed."""
        self._histories: defaultdict[str, History] = defaultdict(dict)
        self._doubtful: deque[tuple[Request, Answer, Answer]] = deque()
        """Calls that seem to differ. Later answers may widen the default tolerance, so they are judged last."""
        self._asked: set[Request] = set()
        self._first_answers: dict[Verdict, dict[Request, Answer]] = defaultdict(dict)
        """A few of OLD's answers for each verdict, for `check_for_randomness`."""
        self._randomness = ""

    def add(self, request: Request, old: Answer, new: Answer) -> None:
        """`old` is the same for all the calls of a request."""
        if request not in self._asked:
            self._asked.add(request)
            self.sides["old"].add(old)
        self.sides["new"].add(new)
        parts = self._judge(request, old, new)
        if any(part.verdict is Verdict.DIFFERENT for part in parts):
            self._doubtful.append((request, old, new))
            self.settle(keep=_MAX_DOUBTFUL_CALLS)
        else:
            self._count(request, old, parts)

    def settle(self, keep: int = 0) -> None:
        """Judges the doubtful calls for good, except for the last `keep`. Call it after the last `add`."""
        while len(self._doubtful) > keep:
            request, old, new = self._doubtful.popleft()
            self._count(request, old, self._judge(request, old, new))

    def _judge(self, request: Request, one: Answer, other: Answer) -> list[PartJudgement]:
        return judge_parts(one, other, self.tolerance, self._histories[request.sample.signature])

    def _count(self, request: Request, old: Answer, parts: list[PartJudgement]) -> None:
        for index, part in enumerate(parts):
            name = f"{request.name}, instance {index}" if len(parts) > 1 else request.name
            if any(part.failures):
                key = outcome(part.failures[0]), outcome(part.failures[1])
                self.errors.setdefault(key, ErrorGroup(part.verdict, name, *part.failures)).requests.add(request)
            else:
                self._add_outputs(request, name, part)
        verdict = overall({part.verdict for part in parts})
        if verdict is Verdict.DIFFERENT:
            self.differing.add(request)
        elif verdict is Verdict.EQUAL:
            self.agreeing.add(request)
        kept = self._first_answers[verdict]
        if len(kept) < _MAX_SECOND_CALLS and not old.failure_under_load:  # Such a request has been sent twice already.
            kept[request] = old

    def check_for_randomness(self, old: Side, *, keeps_order: bool) -> None:
        """Asks OLD a few requests again, first those that differed.

        A run that keeps the requests' order suits a stateful model, whose second answer differs although NEW is right.
        """
        agreeing = {} if keeps_order else self._first_answers[Verdict.EQUAL]
        chosen = self._first_answers[Verdict.DIFFERENT] | agreeing
        for request, first in list(chosen.items())[:_MAX_SECOND_CALLS]:
            second = old.answer(request.sample)
            self.sides["old"].add(second)
            parts = self._judge(request, first, second)
            if names := [name for part in parts for name, one in part.differences.items() if one.problem]:
                self._randomness = f"OLD gave two different answers to {request.name}, in output {names[0]!r}"
            if names or second.no_answer:
                return

    def _add_outputs(self, request: Request, name: str, part: PartJudgement) -> None:
        self.evidence.update(part.evidence)
        for key, difference in part.differences.items():
            output = self.outputs.setdefault((request.sample.signature, key), OutputStats(difference, name))
            if difference.severity > output.worst.severity:
                output.worst, output.worst_request = difference, name
            output.requests.add(request)
            if difference.problem:
                output.differing.add(request)

    def conclude(self) -> tuple[Verdict, str]:
        """The verdict, and its reason in a sentence."""
        if self._randomness:
            advice = "if it keeps state instead, or OLD batches it wrongly, give --concurrency 1"
            return Verdict.INCONCLUSIVE, f"the model is random: {self._randomness}; {advice}"
        reached = all(stats.found for stats in self.sides.values())
        if self.differing and reached and any(stats.seconds for stats in self.sides.values()):
            return Verdict.DIFFERENT, self._what_differs()
        if reason := self._why_inconclusive():
            return Verdict.INCONCLUSIVE, reason
        return Verdict.EQUAL, self._what_agrees()

    def _what_agrees(self) -> str:
        answered = {request for output in self.outputs.values() for request in output.requests}
        reason = f"both sides gave the same answers to {counted(len(answered), 'request')}"
        if failed := len(self.agreeing - answered):
            reason += f", and only errors to {failed} more"
        return ". ".join(
            [reason, *(self._describe_load_failure(side) for side, stats in self.sides.items() if stats.load_errors)]
        )

    def _describe_load_failure(self, side: str) -> str:
        stats = self.sides[side]
        share = f"{len(stats.load_errors)} of {stats.calls}"
        return f"{side.upper()} failed under load, so {share} calls went alone: {stats.load_errors[0]}"

    def _what_differs(self) -> str:
        names = sorted({name for (_, name), output in self.outputs.items() if output.differing})
        places = [f"output {name!r}" for name in names]
        places += ["errors"] * any(errors.verdict is Verdict.DIFFERENT for errors in self.errors.values())
        total = counted(len(self.differing | self.agreeing), "request")
        reason = f"{len(self.differing)} of {total}, in {', '.join(places)}"
        if self.differing & self.agreeing:
            reason += ". A request differed in only some of its calls: NEW batches wrongly, or the model is random"
        return reason

    def _why_inconclusive(self) -> str | None:
        for kind, verb in ((FailureKind.NO_ANSWER, "got no answer from"), (FailureKind.UNSENT, "could not be sent to")):
            for errors in self.errors.values():
                for side, failure in (("OLD", errors.old), ("NEW", errors.new)):
                    if failure and failure.kind is kind:
                        return f"{errors.first_request} {verb} {side}: {failure.text}"
        if missing := [side.upper() for side, stats in self.sides.items() if not stats.found]:
            return f"no such service, version or method at {' or '.join(missing)}; check the URL"
        if not self.outputs:
            return "no request was answered by both sides; check that the requests fit the service, and --signature"
        if not self.evidence["values"]:
            return "every output was empty; add requests whose answers hold values"
        if is_only_nan(self.evidence):
            return "both sides gave only NaN; add requests whose answers hold numbers"
        if len(self.sides["new"].load_errors) > self.sides["new"].calls / 2:  # As when each batch crashes the model.
            return f"batching was hardly checked. {self._describe_load_failure('new')}"
        return None


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
