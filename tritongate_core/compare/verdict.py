"""Decides whether OLD and NEW gave the same answer to one request."""

import enum
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from tritongate_core.compare.alignment import align
from tritongate_core.compare.answers import Answer, CallFailure, FailureKind, Outputs
from tritongate_core.compare.differences import Difference, Tolerance, find_difference

UNCOMPARED = frozenset({FailureKind.UNSENT, FailureKind.NO_ANSWER})
"""The failures that say nothing about the model."""


class Verdict(enum.Enum):
    """Each value is the exit status of `tritongate compare`."""

    EQUAL = 0
    DIFFERENT = 1
    INCONCLUSIVE = 2


class Judgement(NamedTuple):
    verdict: Verdict
    output: str = ""
    """The output with the most severe difference, which may be within the tolerance. Empty if no output has one."""
    difference: Difference | None = None


class PartJudgement(NamedTuple):
    verdict: Verdict
    failures: tuple[CallFailure | None, CallFailure | None]
    """That of OLD, and that of NEW."""
    differences: Mapping[str, Difference]
    """For every output, even an equal one. Empty if either side failed."""
    values: int = 0
    """How many values were compared."""


def judge(old: Answer, new: Answer, tolerance: Tolerance) -> Judgement:
    parts = list(judge_parts(old, new, tolerance))
    verdict = overall({part.verdict for part in parts})
    found = [(name, one) for part in parts for name, one in part.differences.items() if one.size]
    return Judgement(verdict, *max(found, key=lambda item: item[1].severity)) if found else Judgement(verdict)


def overall(verdicts: Collection[Verdict]) -> Verdict:
    """One part that differs settles it, even if others could not be compared."""
    if Verdict.DIFFERENT in verdicts:
        return Verdict.DIFFERENT
    return Verdict.EQUAL if set(verdicts) == {Verdict.EQUAL} else Verdict.INCONCLUSIVE


def judge_parts(old: Answer, new: Answer, tolerance: Tolerance) -> Iterator[PartJudgement]:
    for index in range(max(len(old.parts), len(new.parts))):
        before, after = _part(old, index), _part(new, index)
        if isinstance(before, CallFailure) or isinstance(after, CallFailure):
            failures = _failure(before), _failure(after)
            yield PartJudgement(_judge_failures(*failures), failures, {})
        else:
            yield _judge_outputs(*align(before, old, after, new), tolerance)


def _part(answer: Answer, index: int) -> Outputs | CallFailure:
    if len(answer.parts) == 1 and isinstance(answer.parts[0], CallFailure):
        return answer.parts[0]  # A call that failed as a whole stands for every instance.
    return answer.parts[index] if index < len(answer.parts) else {}


def _failure(part: Outputs | CallFailure) -> CallFailure | None:
    return part if isinstance(part, CallFailure) else None


def _judge_failures(old: CallFailure | None, new: CallFailure | None) -> Verdict:
    kinds = {failure.kind for failure in (old, new) if failure}
    if kinds & UNCOMPARED:
        return Verdict.INCONCLUSIVE
    alike = len(kinds - {FailureKind.UNSPECIFIED}) < 2 or kinds == {FailureKind.REFUSED, FailureKind.NOT_FOUND}
    return Verdict.EQUAL if old and new and alike else Verdict.DIFFERENT


def _judge_outputs(old: Outputs, new: Outputs, tolerance: Tolerance) -> PartJudgement:
    differences = {name: find_difference(old.get(name), new.get(name), tolerance) for name in sorted({*old, *new})}
    values = sum(old[name].size for name, one in differences.items() if one.problem in (None, "values"))
    verdict = Verdict.DIFFERENT if any(one.problem for one in differences.values()) else Verdict.EQUAL
    return PartJudgement(verdict, (None, None), differences, values)
