"""Runs requests merged and alone, and compares the answers.

Only requests with ordinary values are compared. Extreme values go into their neighbours, where they magnify any
coupling without adding their own rounding noise to the comparison.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from model_repository_tools.backends.batch import row_count, run_merged
from model_repository_tools.backends.runner import Arrays
from model_repository_tools.formats.signature import Signature
from model_repository_tools.synthesis import Recipe, Synthesiser

_ROW_COUNTS = (1, 3, 1, 2)
_MAGNITUDES = (0.0, 1e-3, 10.0, 1e3, 1e6, float("nan"))
_MOST_SAMPLE_GROUPS = 4


class ProbeFailedError(Exception):
    """Merging changed an answer. The message says how."""


@dataclass(frozen=True)
class _Request:
    inputs: Arrays
    alone: Arrays | None = None
    """Its answer when run alone, if it is one to compare."""


def probe(signature: Signature, synthesiser: Synthesiser | None, samples: Sequence[Arrays], full: int) -> bool:
    """Raises ProbeFailedError. Returns whether any requests that differ from each other could be tried."""
    tried = False
    for pool in sample_pools(samples)[:_MOST_SAMPLE_GROUPS]:
        rows = [take_rows(pool, [index]) for index in range(min(row_count(pool), 8))]
        tried |= _try_group(signature, [*rows, take_rows(pool, range(2))], [], full)
    for recipe in synthesiser.probe_recipes() if synthesiser else ():
        assert synthesiser is not None
        requests = [synthesiser.make(rows, recipe) for rows in _ROW_COUNTS]
        usual = recipe == synthesiser.recipe
        neighbours = list(_neighbours(signature, synthesiser, recipe)) if usual else []
        tried |= _try_group(signature, requests, neighbours, full if usual else 0) and synthesiser.varies
    return tried


def sample_pools(samples: Sequence[Arrays]) -> list[Arrays]:
    """The samples' rows, joined wherever their other axes agree."""
    groups: dict[object, list[Arrays]] = {}
    for sample in samples:
        if len({len(array) for array in sample.values()}) == 1 and row_count(sample):
            groups.setdefault(tuple(array.shape[1:] for array in sample.values()), []).append(sample)
    return [{name: np.concatenate([s[name] for s in group[:8]]) for name in group[0]} for group in groups.values()]


def take_rows(pool: Arrays, indexes: Sequence[int]) -> Arrays:
    return {name: array.take(indexes, axis=0, mode="wrap") for name, array in pool.items()}


def _neighbours(signature: Signature, synthesiser: Synthesiser, recipe: Recipe) -> Iterator[Arrays]:
    for magnitude in _MAGNITUDES:
        # Large integers often fail as indexes, and then only the other inputs are made extreme.
        for wild_integers in (True, False):
            neighbour = synthesiser.make_extreme(2, recipe, magnitude, integers=wild_integers)
            if signature.try_run(neighbour) is not None:
                yield neighbour
                break


def _try_group(signature: Signature, inputs: Sequence[Arrays], neighbours: Sequence[Arrays], full: int) -> bool:
    requests = [_Request(one, alone) for one in inputs if (alone := signature.try_run(one)) is not None]
    if len(requests) < 2:
        return False
    first, *rest = requests
    if (difference := _difference(first.alone or {}, signature.run(first.inputs))) is not None:
        raise ProbeFailedError(f"output {difference} from one run to the next")
    _compare(signature, requests)
    for neighbour in neighbours:
        _compare(signature, [first, _Request(neighbour), rest[0]])
    if (spare := full - row_count(first.inputs) - row_count(rest[0].inputs)) > 0:
        _compare(signature, [rest[0], _Request(take_rows(rest[-1].inputs, range(spare))), first])
    finite = any(a.dtype.kind != "f" or np.isfinite(a).any() for r in requests for a in (r.alone or {}).values())
    return finite and any(_difference(take_rows(first.inputs, [0]), take_rows(r.inputs, [0])) for r in rest)


def _compare(signature: Signature, requests: Sequence[_Request]) -> None:
    names = [spec.name for spec in signature.outputs]
    try:
        answers = run_merged(signature.runner, [request.inputs for request in requests], names)
    except Exception as error:
        cause = str(error).partition("\n")[0][:200]
        raise ProbeFailedError(f"requests that work alone fail when merged ({cause})") from None
    for request, merged in zip(requests, answers, strict=True):
        if request.alone is not None and (difference := _difference(request.alone, merged)):
            raise ProbeFailedError(f"output {difference} when requests are merged")


def _difference(alone: Arrays, merged: Arrays) -> str | None:
    for name, expected in alone.items():
        actual = merged[name]
        if actual.shape != expected.shape:
            return f"{name!r} changes shape"
        if expected.dtype.kind == "f":
            # Kernels round differently at different batch sizes, by an amount that follows the largest values.
            largest = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
            relative = 4e-3 if expected.dtype == np.float16 else 1e-4
            same = np.allclose(actual, expected, rtol=relative, atol=relative * largest / 10 + 1e-6, equal_nan=True)
        else:
            same = np.array_equal(actual, expected)
        if not same:
            return f"{name!r} changes"
    return None
