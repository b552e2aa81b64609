"""Calls the user's stage functions, so that an error fails only the instance that caused it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tritongate_core.contract.rows import FAILED, Failure

from .deadline import BatchTimeout, CallTimeout, Deadline
from .mindspore_api.values import Blob, Instances, Outcome, Value, from_stage, mindspore_name, to_stage, type_name

_Batch = list[tuple[Any, ...]]
_END = object()


@dataclass(frozen=True)
class StageFunction:
    call: Callable[..., Any]
    outputs_count: int
    to_failure: Callable[[BaseException], Failure]
    deadline: Deadline

    def run_each(self, instances: Instances) -> Iterator[Outcome]:
        for values in instances:
            try:
                args = [to_stage(value) if type(value) is Blob else value for value in values]
                outcome: Outcome = self._outputs(self.deadline.call(1, self.call, *args), args)
            except CallTimeout as error:
                outcome = self.to_failure(error)
            except BatchTimeout:
                raise
            except BaseException as error:
                outcome = self.to_failure(error)
            yield outcome

    def run_batches(self, size: int, instances: Instances) -> Iterator[Outcome]:
        for start in range(0, len(instances), size):
            pending = [[tuple(map(to_stage, values)) for values in instances[start : start + size]]]
            while pending:
                outcomes, retries = self._run_batch(pending.pop())
                pending += filter(None, reversed(retries))
                yield from outcomes

    def _run_batch(self, batch: _Batch) -> tuple[list[Outcome], list[_Batch]]:
        """Return the outcomes of the leading instances, and the remaining instances as smaller batches to retry."""
        saved = [[(a, a.copy()) for a in args if type(a) is np.ndarray] for args in batch] if len(batch) > 1 else []
        outcomes: list[Outcome] = []
        half = len(batch) // 2
        retries = [batch[:half], batch[half:]]
        results = None
        try:
            results = _iterate_results(self.deadline.call(len(batch), self.call, tuple(batch)))
            for number, args in enumerate(batch):
                # If the generator raises now, a later instance may be the cause, so this one is retried alone.
                retries = [[args], batch[number + 1 :]]
                if (result := self.deadline.call(1, next, results, _END)) is _END:
                    # A result is missing, and we cannot tell which. Discard all, or callers could get others' results.
                    outcomes, retries = [], [batch[:half], batch[half:]]
                    raise ValueError("it gave no result for this instance")
                outcomes.append(self._outputs_or_failure(result, args))
            return outcomes, []
        except CallTimeout as error:
            # There is no time for a retry, so every instance that this call worked on fails.
            outcomes += [self.to_failure(error)] * (len(batch) if results is None else 1)
            retries = [batch[len(outcomes) :]]
        except BatchTimeout:
            raise
        except BaseException as error:
            if len(outcomes) == len(batch) - 1:
                return [*outcomes, self.to_failure(error)], []
        for arrays in saved[len(outcomes) :]:
            for array, original in arrays:
                array[...] = original  # Before the retry, undo any writes to the arguments.
        return outcomes, retries

    def _outputs_or_failure(self, result: Any, args: Sequence[Any]) -> Outcome:
        try:
            return self._outputs(result, args)
        except Exception as error:
            return self.to_failure(error)

    def _outputs(self, result: Any, args: Sequence[Any]) -> list[Value]:
        if isinstance(result, (tuple, list)):
            if len(result) == self.outputs_count:
                return [from_stage(item, args) for item in result]
            got = f"{len(result)} values"
        elif result is None:
            got = "None"
        elif self.outputs_count == 1:
            return [from_stage(result, args)]
        else:
            got = "1 value"
        raise ValueError(f"it returned {got}, and its outputs_count is {self.outputs_count}")


def _iterate_results(returned: Any) -> Iterator[Any]:
    if not isinstance(returned, tuple | list | Iterator):
        what = "None" if returned is None else f"a {type(returned).__name__}"
        raise ValueError(f"it returned {what}; with batch_size, yield one result per instance or return a list of them")
    return iter(returned)


def argmax(instances: Instances) -> Iterator[Outcome]:
    """The built-in `argmax_cpp`."""
    for (value,) in instances:
        if isinstance(value, Blob) or type_name(value) in ("bool", "float16"):
            yield Failure(FAILED, f"Argmax not support data type {mindspore_name(type_name(value))}")
        elif not value.size or np.isnan(value.flat[0]):
            yield [np.array(0, np.int64)]  # MindSpore Serving finds no value greater than a leading NaN.
        else:
            yield [np.array(np.nanargmax(value), np.int64)]
