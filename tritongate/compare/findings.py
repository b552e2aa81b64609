"""Adds up the answers of both sides, and comes to a verdict."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

from tritongate.compare.answers import Answer, Failure, Kind, Outputs
from tritongate.compare.differences import Difference, Tolerance, find_difference
from tritongate.compare.requests import Request

_ANSWERED = "answered"
_UNCOMPARED = (Kind.UNSENT, Kind.SILENT)


class Verdict(enum.Enum):
    """Each value is the exit status."""

    EQUAL = 0
    DIFFERENT = 1
    INCONCLUSIVE = 2


@dataclass
class Output:
    """One output of one signature, over all calls."""

    worst: Difference
    worst_request: str
    values: int = 0
    requests: set[Request] = field(default_factory=set)
    differing: set[Request] = field(default_factory=set)


@dataclass
class Errors:
    """The calls that ended in the same two kinds of outcome, at least one of them an error."""

    verdict: Verdict
    first_request: str
    old: Failure | None
    new: Failure | None
    requests: set[Request] = field(default_factory=set)


@dataclass
class Record:
    """What one side did."""

    answered: bool = False
    found: bool = False
    """Whether the service is known to exist."""
    seconds: list[float] = field(default_factory=list)
    alone: int = 0
    """How many calls were made one at a time, after one had got no answer under load."""
    overload: str = ""
    """Why the first of those got none."""


class Findings:
    def __init__(self, tolerance: Tolerance) -> None:
        self.tolerance = tolerance
        self.outputs: dict[tuple[str, str], Output] = {}
        self.errors: dict[tuple[str, str], Errors] = {}
        self.sides = {"old": Record(), "new": Record()}
        self.calls = 0
        self.agreeing: set[Request] = set()
        self.differing: set[Request] = set()
        """A request is in both if only some of its calls differed."""

    def add(self, request: Request, old: Answer, new: Answer) -> None:
        self.calls += 1
        for record, answer in zip(self.sides.values(), (old, new), strict=True):
            kinds = {part.kind if isinstance(part, Failure) else None for part in answer.parts}
            record.answered |= None in kinds
            record.found |= not kinds <= {Kind.NOT_FOUND, *_UNCOMPARED}
            if None in kinds and answer.seconds is not None:
                record.seconds.append(answer.seconds)
            if answer.after:
                record.alone += 1
                record.overload = record.overload or answer.after.text
        count = max(len(old.parts), len(new.parts))
        verdicts = set()
        for index in range(count):
            # A call that failed as a whole has one part, which stands for every instance.
            before, after = (answer.parts[index % len(answer.parts)] for answer in (old, new))
            name = f"{request.name}, instance {index}" if count > 1 else request.name
            if isinstance(before, Failure) or isinstance(after, Failure):
                verdicts.add(self._add_errors(request, name, _failure(before), _failure(after)))
            else:
                verdicts.add(self._add_outputs(request, name, before, after))
        if Verdict.DIFFERENT in verdicts:
            self.differing.add(request)
        elif verdicts == {Verdict.EQUAL}:
            self.agreeing.add(request)

    def _add_outputs(self, request: Request, name: str, old: Outputs, new: Outputs) -> Verdict:
        verdict = Verdict.EQUAL
        for key in {*old, *new}:
            difference = find_difference(old.get(key), new.get(key), self.tolerance)
            output = self.outputs.setdefault((request.sample.signature, key), Output(difference, name))
            if difference.rank > output.worst.rank:
                output.worst, output.worst_request = difference, name
            output.requests.add(request)
            if difference.problem in (None, "values"):
                output.values += old[key].size
            if difference.problem:
                output.differing.add(request)
                verdict = Verdict.DIFFERENT
        return verdict

    def _add_errors(self, request: Request, name: str, old: Failure | None, new: Failure | None) -> Verdict:
        kinds = [
            failure and (Kind.REFUSED if failure.kind is Kind.NOT_FOUND else failure.kind) for failure in (old, new)
        ]
        if any(kind in _UNCOMPARED for kind in kinds):
            verdict = Verdict.INCONCLUSIVE
        else:
            verdict = Verdict.EQUAL if kinds[0] is kinds[1] else Verdict.DIFFERENT
        self.errors.setdefault((outcome(old), outcome(new)), Errors(verdict, name, old, new)).requests.add(request)
        return verdict

    def conclude(self) -> tuple[Verdict, str]:
        """The verdict, and its reason in a sentence."""
        reached = all(record.found for record in self.sides.values())
        if self.differing and reached and any(record.answered for record in self.sides.values()):
            return Verdict.DIFFERENT, self._what_differs()
        if obstacle := self._obstacle():
            return Verdict.INCONCLUSIVE, obstacle
        return Verdict.EQUAL, self._what_agrees()

    def _what_agrees(self) -> str:
        answered = {request for output in self.outputs.values() for request in output.requests}
        reason = f"both sides gave the same answers to {counted(len(answered), 'request')}"
        if failed := len(self.agreeing - answered):
            reason += f", and only errors to {failed} more"
        return ". ".join([reason, *(self._overload(side) for side, record in self.sides.items() if record.alone)])

    def _overload(self, side: str) -> str:
        record = self.sides[side]
        return (
            f"{side.upper()} failed under load, so {record.alone} of {self.calls} calls went alone: {record.overload}"
        )

    def _what_differs(self) -> str:
        names = sorted({name for (_, name), output in self.outputs.items() if output.differing})
        places = [f"output {name!r}" for name in names]
        places += ["errors"] * any(errors.verdict is Verdict.DIFFERENT for errors in self.errors.values())
        total = counted(len(self.differing | self.agreeing), "request")
        reason = f"{len(self.differing)} of {total}, in {', '.join(places)}"
        if self.differing & self.agreeing:
            reason += ". A request differed in only some of its calls: a side batches wrongly, or the model is random"
        return reason

    def _obstacle(self) -> str | None:
        for kind, fate in ((Kind.SILENT, "got no answer from"), (Kind.UNSENT, "could not be sent to")):
            for errors in self.errors.values():
                for side, failure in (("OLD", errors.old), ("NEW", errors.new)):
                    if failure and failure.kind is kind:
                        return f"{errors.first_request} {fate} {side}: {failure.text}"
        if lost := [side.upper() for side, record in self.sides.items() if not record.found]:
            return f"no such service, version or method at {' or '.join(lost)}; check the URL"
        if not self.outputs:
            return "no request was answered by both sides; check that the requests fit the service, and --signature"
        if not any(output.values for output in self.outputs.values()):
            return "every output was empty; add requests whose answers hold values"
        if self.sides["new"].alone > self.calls / 2:  # As when every batch ends its model's process.
            return f"batching was hardly checked. {self._overload('new')}"
        return None


def outcome(failure: Failure | None) -> str:
    return failure.kind.value if failure else _ANSWERED


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _failure(part: Outputs | Failure) -> Failure | None:
    return part if isinstance(part, Failure) else None
