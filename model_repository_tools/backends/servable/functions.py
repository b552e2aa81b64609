"""Calls a stage function. Whatever it does wrong fails only the instance that it was working on."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .deadline import Deadline, Expired, Stalled
from .mindspore_api.values import FAILED, Blob, Failure, Outcome, Value, from_stage, serving_name, to_stage, type_name

_Instances = Sequence[Sequence[Value]]
_END = object()


@dataclass(frozen=True)
class Function:
    call: Callable[..., Any]
    outputs_count: int
    blame: Callable[[BaseException], Failure]
    deadline: Deadline

    def run_each(self, instances: _Instances) -> Iterator[Outcome]:
        for values in instances:
            try:
                given = [to_stage(value) if type(value) is Blob else value for value in values]
                outcome: Outcome = self._outputs(self.deadline.call(1, self.call, *given), given)
            except Stalled as error:
                outcome = self.blame(error)
            except Expired:
                raise
            except BaseException as error:
                outcome = self.blame(error)
            yield outcome

    def run_batches(self, size: int, instances: _Instances) -> Iterator[Outcome]:
        for start in range(0, len(instances), size):
            pending = [[tuple(map(to_stage, values)) for values in instances[start : start + size]]]
            while pending:
                outcomes, again = self._run_batch(pending.pop())
                pending += filter(None, reversed(again))
                yield from outcomes

    def _run_batch(self, batch: list[tuple[Any, ...]]) -> tuple[list[Outcome], list[list[tuple[Any, ...]]]]:
        """Return the outcomes of the first instances, and the others as smaller batches to try again."""
        saved = [[(a, a.copy()) for a in given if type(a) is np.ndarray] for given in batch] if len(batch) > 1 else []
        outcomes: list[Outcome] = []
        half = len(batch) // 2
        again = [batch[:half], batch[half:]]
        results = None
        try:
            results = _results(self.deadline.call(len(batch), self.call, tuple(batch)))
            for number, given in enumerate(batch):
                # A generator that works ahead may raise over a later instance, so this one gets a run of its own.
                again = [[given], batch[number + 1 :]]
                if (result := self.deadline.call(1, next, results, _END)) is _END:
                    # One was left out, and the results after it would go to the wrong callers.
                    outcomes, again = [], [batch[:half], batch[half:]]
                    raise ValueError("it gave no result for this instance")
                outcomes.append(self._checked(result, given))
            return outcomes, []
        except Stalled as error:
            # There is no time to try it twice, so all that this call worked on fails.
            outcomes += [self.blame(error)] * (len(batch) if results is None else 1)
            again = [batch[len(outcomes) :]]
        except Expired:
            raise
        except BaseException as error:
            if len(outcomes) == len(batch) - 1:
                return [*outcomes, self.blame(error)], []
        for arrays in saved[len(outcomes) :]:
            for array, original in arrays:
                array[...] = original  # The function may have written into its arguments.
        return outcomes, again

    def _checked(self, result: Any, given: Sequence[Any]) -> Outcome:
        try:
            return self._outputs(result, given)
        except Exception as error:
            return self.blame(error)

    def _outputs(self, result: Any, given: Sequence[Any]) -> list[Value]:
        if isinstance(result, (tuple, list)):
            if len(result) == self.outputs_count:
                return [from_stage(item, given) for item in result]
            got = f"{len(result)} values"
        elif result is None:
            got = "None"
        elif self.outputs_count == 1:
            return [from_stage(result, given)]
        else:
            got = "1 value"
        raise ValueError(f"it returned {got}, and its outputs_count is {self.outputs_count}")


def _results(returned: Any) -> Iterator[Any]:
    if not isinstance(returned, tuple | list | Iterator):
        what = "None" if returned is None else f"a {type(returned).__name__}"
        raise ValueError(f"it returned {what}; with batch_size, yield one result per instance or return a list of them")
    return iter(returned)


def argmax(instances: _Instances) -> Iterator[Outcome]:
    """The built-in `argmax_cpp`."""
    for (value,) in instances:
        if isinstance(value, Blob) or type_name(value) in ("bool", "float16"):
            yield Failure(FAILED, f"Argmax not support data type {serving_name(type_name(value))}")
        elif not value.size or np.isnan(value.flat[0]):
            yield [np.array(0, np.int64)]  # The original looks for a value greater than the first, and none is.
        else:
            yield [np.array(np.nanargmax(value), np.int64)]
