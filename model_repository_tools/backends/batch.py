"""Runs the requests of one Triton batch as one framework call, and keeps each fault with its request."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tritongate_core.tensor import Arrays

from .runner import Runner


@dataclass(frozen=True)
class Job:
    """One request, with its inputs in the shapes that the graph takes."""

    inputs: Arrays
    outputs: tuple[str, ...]
    mergeable: bool
    undeclared_shapes: bool = False
    """Whether the inputs differ from their declared shapes, so that the outputs may too."""


def run_batch(runner: Runner, jobs: Sequence[Job]) -> list[Arrays | Exception]:
    """Return each job's outputs, or the error that it alone caused, in the order given."""
    groups: dict[object, list[int]] = {}
    for index, job in enumerate(jobs):
        key: object = index
        if job.mergeable and len(jobs) > 1:
            key = (job.outputs, frozenset((name, array.shape[1:]) for name, array in job.inputs.items()))
        groups.setdefault(key, []).append(index)
    results: dict[int, Arrays | Exception] = {}
    for indexes in groups.values():
        results.update(zip(indexes, _run_group(runner, [jobs[index] for index in indexes]), strict=True))
    return [results[index] for index in range(len(jobs))]


def _run_group(runner: Runner, jobs: Sequence[Job]) -> list[Arrays | Exception]:
    try:
        if len(jobs) == 1:
            return [runner.run(jobs[0].inputs, jobs[0].outputs)]
        return list(run_merged(runner, [job.inputs for job in jobs], jobs[0].outputs))
    except Exception as error:
        if len(jobs) == 1:
            return [error]
    half = len(jobs) // 2
    return _run_group(runner, jobs[:half]) + _run_group(runner, jobs[half:])


def run_merged(runner: Runner, requests: Sequence[Arrays], outputs: Sequence[str]) -> list[Arrays]:
    """Join the requests along axis 0, run them once, and cut the outputs apart again."""
    merged = {name: np.concatenate([request[name] for request in requests]) for name in requests[0]}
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


def row_count(request: Arrays) -> int:
    return len(next(iter(request.values())))
