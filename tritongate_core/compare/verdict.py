"""Decides whether OLD and NEW gave the same answer to one request."""

import enum
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from tritongate_core.compare.alignment import align
from tritongate_core.compare.answers import Answer, CallFailure, FailureKind, Outputs
from tritongate_core.compare.differences import Difference, Tolerance, ValueRange, find_difference
from tritongate_core.errors import quote

UNCOMPARED = frozenset({FailureKind.UNSENT, FailureKind.NO_ANSWER})
"""The failures that say nothing about the model."""

History = dict[str, ValueRange]
"""What each float output of one signature has held. Judging adds to it, and the default tolerance depends on it."""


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
    reason: str = ""
    """Why the verdict is not EQUAL. It holds no value and no server's text, so it may be logged."""


class PartJudgement(NamedTuple):
    verdict: Verdict
    failures: tuple[CallFailure | None, CallFailure | None]
    """That of OLD, and that of NEW."""
    differences: Mapping[str, Difference]
    """For every output, even an equal one. Empty if either side failed."""
    evidence: Mapping[str, int] = {}
    """How many "values" were compared, and how many of them were "floats" and "nans"."""


def judge(old: Answer, new: Answer, tolerance: Tolerance, history: History | None = None) -> Judgement:
    """The verdict on one call by itself. Without a `history`, the default tolerance knows only this call's values."""
    parts = judge_parts(old, new, tolerance, {} if history is None else history)
    verdict = overall({part.verdict for part in parts})
    found = [(name, one) for part in parts for name, one in part.differences.items() if one.size]
    output, difference = max(found, key=lambda item: item[1].severity) if found else ("", None)
    if difference and difference.problem:
        return Judgement(verdict, output, difference, f"output {quote(output)} differs in its {difference.problem}")
    if all(all(part.failures) for part in parts):  # Two sides that both lack the service prove nothing about its model.
        return Judgement(Verdict.INCONCLUSIVE, reason=_outcomes(parts))
    if verdict is not Verdict.EQUAL:
        return Judgement(verdict, output, difference, _outcomes(part for part in parts if part.verdict is verdict))
    if is_only_nan(sum((Counter(part.evidence) for part in parts), Counter())):
        return Judgement(Verdict.INCONCLUSIVE, reason="both sides gave only NaN")
    return Judgement(verdict, output, difference)


def is_only_nan(evidence: Counter[str]) -> bool:
    """A model that computes only NaN shows nothing of its weights, nor do the classes that it picks from them."""
    return 0 < evidence["floats"] == evidence["nans"]


def _outcomes(parts: Iterable[PartJudgement]) -> str:
    old, new = next(iter(parts)).failures
    return f"old: {outcome(old)}, new: {outcome(new)}"


def outcome(failure: CallFailure | None) -> str:
    return failure.kind.value if failure else "answered"


def overall(verdicts: Collection[Verdict]) -> Verdict:
    """One part that differs settles it, even if others could not be compared."""
    if Verdict.DIFFERENT in verdicts:
        return Verdict.DIFFERENT
    return Verdict.EQUAL if set(verdicts) == {Verdict.EQUAL} else Verdict.INCONCLUSIVE


def judge_parts(old: Answer, new: Answer, tolerance: Tolerance, history: History) -> list[PartJudgement]:
    pairs = list(_paired_parts(old, new))
    for before, after in pairs:  # All of a servable's instances count towards the tolerance of each.
        if not (isinstance(before, CallFailure) or isinstance(after, CallFailure)):
            for name in _float_outputs(before, after):
                history[name] = history.get(name, ValueRange()).including(before[name], after[name])
    return [_judge_part(before, after, tolerance, history) for before, after in pairs]


def _paired_parts(old: Answer, new: Answer) -> Iterator[tuple[Outputs | CallFailure, Outputs | CallFailure]]:
    for index in range(max(len(old.parts), len(new.parts))):
        before, after = _part(old, index), _part(new, index)
        if isinstance(before, CallFailure) or isinstance(after, CallFailure):
            yield before, after
        else:
            yield align(before, old, after, new)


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


def _float_outputs(old: Outputs, new: Outputs) -> list[str]:
    return [name for name in old.keys() & new.keys() if old[name].dtype.kind == new[name].dtype.kind == "f"]


def _judge_part(
    old: Outputs | CallFailure, new: Outputs | CallFailure, tolerance: Tolerance, history: History
) -> PartJudgement:
    if isinstance(old, CallFailure) or isinstance(new, CallFailure):
        failures = _failure(old), _failure(new)
        return PartJudgement(_judge_failures(*failures), failures, {})
    differences = {
        name: find_difference(old.get(name), new.get(name), tolerance.for_output(history.get(name, ValueRange())))
        for name in sorted({*old, *new})
    }
    floats = [old[name] for name in _float_outputs(old, new)]
    evidence = Counter(
        values=sum(array.size for array in old.values()),
        floats=sum(array.size for array in floats),
        nans=sum(np.count_nonzero(np.isnan(array)) for array in floats),
    )
    verdict = Verdict.DIFFERENT if any(one.problem for one in differences.values()) else Verdict.EQUAL
    return PartJudgement(verdict, (None, None), differences, evidence)
