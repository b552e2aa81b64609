"""Runs the requests of one Triton batch as one framework call, and keeps each fault with its request."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tritongate_core.call_cost import CallCost
from tritongate_core.tensor import Arrays, Tensor, join_rows, split_rows

from .runner import Runner, ServingRunner
from .watchdog import FIRST_CALL_SECONDS, Watchdog

_SHARE_OF_DEADLINE = 0.25  # The longest that a merged call should take. Its requests have been queued already.
_QUICK_SECONDS = 0.001  # Handing a call to a thread costs about a tenth of this.


Inputs = Mapping[str, Any]
"""Arrays. For a runner that decodes strings itself, each string input is still a Tensor."""


@dataclass(slots=True)
class Job:
    """One request, with its inputs in the shapes that the graph takes."""

    inputs: Inputs
    outputs: tuple[str, ...]
    mergeable: bool
    size: int
    """Of the inputs, in bytes."""
    undeclared_shapes: bool = False
    """Whether the inputs differ from their declared shapes, so that the outputs may too."""


class TimedRunner:
    """Runs each call under the watchdog, and learns what calls cost."""

    def __init__(
        self,
        runner: ServingRunner,
        watchdog: Watchdog,
        deadline_ms: int | None,
        padded_rows: Sequence[int] | None = None,
    ) -> None:
        runner.prepare()
        self._padded = _PaddedRows(self, padded_rows) if padded_rows else None
        self.quick_bytes = 0.0
        """The size up to which a call should be too quick to be worth a thread, if its time follows its size."""
        self._cost = CallCost()
        self._runner = runner
        self._watchdog = watchdog
        self._deadline_ms = deadline_ms
        self._has_run = False

    def run(self, inputs: Inputs, outputs: Sequence[str]) -> Arrays:
        results = self._watchdog.run(0 if self._has_run else FIRST_CALL_SECONDS, self._runner.run, inputs, outputs)
        self._has_run = True
        return results

    def run_group(self, jobs: Sequence[Job]) -> list[Arrays | Exception]:
        is_typical = self._has_run  # The first call's time is mostly the framework's set-up.
        started = time.monotonic()
        results = run_group(self._padded if self._padded and jobs[0].mergeable else self, jobs)
        seconds, size = time.monotonic() - started, 0
        for job, result in zip(jobs, results, strict=True):
            size += job.size
            is_typical = is_typical and not isinstance(result, Exception)
        if is_typical:
            self._observe(size, seconds)
        return results

    def _observe(self, size: int, seconds: float) -> None:
        self._cost.observe(size, seconds)
        # Scaling up a quick call overestimates, because of its fixed cost. So only a slow call can lower the size.
        scaled = size * _QUICK_SECONDS / max(seconds, 1e-6)
        if seconds <= _QUICK_SECONDS:
            self.quick_bytes = max(self.quick_bytes, scaled)
        elif size <= self.quick_bytes:
            self.quick_bytes = scaled

    def max_merged_bytes(self) -> float:
        if self._deadline_ms is None:
            return math.inf
        return self._cost.max_input_bytes(self._deadline_ms / 1000 * _SHARE_OF_DEADLINE)


@dataclass(frozen=True)
class _PaddedRows:
    """Runs a call at the next of a few warmed sizes. It adds copies of the first row, since zeros may be refused."""

    runner: Runner
    sizes: Sequence[int]

    def run(self, inputs: Inputs, outputs: Sequence[str]) -> Arrays:
        rows = row_count(inputs)
        added = next((size - rows for size in self.sizes if size >= rows), 0)
        if not (added and rows):
            return self.runner.run(inputs, outputs)
        padded = {name: _concatenate([value, *[_first_row(value)] * added]) for name, value in inputs.items()}
        return {name: array[:rows] for name, array in self.runner.run(padded, outputs).items()}


def _first_row(value: Any) -> Any:
    return split_rows(value, [1])[0] if isinstance(value, Tensor) else value[:1]


def run_batch(
    run: Callable[[Sequence[Job]], list[Arrays | Exception]], jobs: Sequence[Job], max_bytes: float = math.inf
) -> list[Arrays | Exception]:
    """Return each job's outputs, or the error that it alone caused, in the order given. `run` runs one group."""
    if len(jobs) == 1:
        return run(jobs)
    results: dict[int, Arrays | Exception] = {}
    for group in group_jobs(dict(enumerate(jobs)), max_bytes):
        results.update(zip(group, run(list(group.values())), strict=True))
    return [results[number] for number in range(len(jobs))]


def group_jobs(jobs: dict[int, Job], max_bytes: float, max_rows: float = math.inf) -> Iterator[dict[int, Job]]:
    """Sort numbered jobs into groups that can each run as one call."""
    if len(jobs) == 1:
        yield jobs
        return
    alike: dict[object, dict[int, Job]] = {}
    for number, job in jobs.items():
        key = (job.outputs, frozenset([(name, array.shape[1:]) for name, array in job.inputs.items()]))
        alike.setdefault(key if job.mergeable else number, {})[number] = job
    for members in alike.values():
        group: dict[int, Job] = {}
        size = rows = 0
        for number, job in members.items():
            job_rows = row_count(job.inputs) if job.mergeable else 0
            if group and (size + job.size > max_bytes or rows + job_rows > max_rows):
                yield group
                group, size, rows = {}, 0, 0
            group[number] = job
            size, rows = size + job.size, rows + job_rows
        yield group


def run_group(runner: Runner, jobs: Sequence[Job]) -> list[Arrays | Exception]:
    """If the merged call fails, halve it until the job at fault stands alone."""
    try:
        if len(jobs) == 1:
            return [runner.run(jobs[0].inputs, jobs[0].outputs)]
        return list(run_merged(runner, [job.inputs for job in jobs], jobs[0].outputs))
    except Exception as error:
        if len(jobs) == 1:
            return [error]
    half = len(jobs) // 2
    return run_group(runner, jobs[:half]) + run_group(runner, jobs[half:])


def run_merged(runner: Runner, requests: Sequence[Inputs], outputs: Sequence[str]) -> list[Arrays]:
    """Join the requests along axis 0, run them once, and cut the outputs apart again."""
    merged = {name: _concatenate([request[name] for request in requests]) for name in requests[0]}
    results = runner.run(merged, outputs)
    total = row_count(merged)
    for name, array in results.items():
        if array.shape[:1] != (total,):
            raise ValueError(f"output {name!r} has shape {list(array.shape)} for {total} rows")
    parts = []
    start = 0
    for request in requests:
        end = start + row_count(request)
        parts.append({name: array[start:end] for name, array in results.items()})
        start = end
    return parts


def _concatenate(values: Sequence[Any]) -> Any:
    return join_rows(values) if isinstance(values[0], Tensor) else np.concatenate(values)


def row_count(request: Inputs) -> int:
    return int(next(iter(request.values())).shape[0])
