"""Runs requests merged and alone, and compares the answers.

Requests with ordinary values are compared with a tight tolerance. They are also merged with "neighbours": requests
with extreme values, which magnify any effect of one row on another. A neighbour's own answer has large rounding
errors, so it is compared with a loose tolerance, or not at all at the largest magnitudes or in a 16-bit graph.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from model_repository_tools.backends.batch import row_count, run_merged
from model_repository_tools.formats.export import Signature
from model_repository_tools.planning.synthesis import Recipe, Synthesiser
from model_repository_tools.planning.trial import Trial, take_rows
from tritongate_core.errors import first_line
from tritongate_core.tensor import Arrays

_ROW_COUNTS = (1, 3, 1, 2)
_MAGNITUDES = (0.0, 1e-3, 10.0, 1e3, 1e6, float("nan"))
_MAX_COMPARED_MAGNITUDE = 1e3
_MAX_SAMPLE_POOLS = 4
_TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 8e-2}
"""By the graph's narrowest float. That of a 16-bit type is about ten steps of its last digit."""
_NEIGHBOUR_TOLERANCE = 5e-2


class ProbeFailedError(Exception):
    """Merging changed an answer. The message says how."""


class UnrepeatableError(ProbeFailedError):
    """An answer changes even without merging, so the probe cannot tell what merging does."""


@dataclass(frozen=True)
class _ProbeRequest:
    inputs: Arrays
    alone: Arrays | None = None
    """Its answer when run alone; None if its answer is not compared."""
    tolerance: float = 0


def probe(trial: Trial, full_size: int) -> bool:
    """Return whether any requests that differ from each other could be tried. Raises ProbeFailedError."""
    signature, synthesiser, tried = trial.signature, trial.synthesiser, False
    for pool in trial.pools()[:_MAX_SAMPLE_POOLS]:
        rows = [take_rows(pool, [index]) for index in range(min(row_count(pool), 8))]
        tried |= _try_group(signature, [*rows, take_rows(pool, range(2))], [], full_size)
    for recipe in synthesiser.probe_recipes() if synthesiser else ():
        assert synthesiser is not None
        requests = [synthesiser.make(rows, recipe) for rows in _ROW_COUNTS]
        usual = recipe == synthesiser.recipe
        neighbours = list(_neighbours(signature, synthesiser, recipe)) if usual else []
        tried |= _try_group(signature, requests, neighbours, full_size if usual else 0) and synthesiser.varies
    return tried


def _neighbours(signature: Signature, synthesiser: Synthesiser, recipe: Recipe) -> Iterator[_ProbeRequest]:
    for magnitude in _MAGNITUDES:
        # Large integers often fail as indexes. If so, try again with ordinary integers.
        for extreme_integers in (True, False):
            inputs = synthesiser.make_extreme(2, recipe, magnitude, integers=extreme_integers)
            if (alone := signature.try_run(inputs)) is not None:
                is_compared = magnitude <= _MAX_COMPARED_MAGNITUDE or math.isnan(magnitude)
                is_compared &= signature.narrowest_float == "float32"
                yield _ProbeRequest(inputs, alone if is_compared else None, _NEIGHBOUR_TOLERANCE)
                break


def _try_group(
    signature: Signature, inputs: Sequence[Arrays], neighbours: Sequence[_ProbeRequest], full_size: int
) -> bool:
    """Merge the requests with each other, with each neighbour, and into a batch of `full_size` rows."""
    tolerance = _TOLERANCES[signature.narrowest_float]
    requests = [_ProbeRequest(one, alone, tolerance) for one in inputs if (alone := signature.try_run(one)) is not None]
    if len(requests) < 2:
        return False
    first, *rest = requests
    # Kernels round differently at different batch sizes, in proportion to an output's typical magnitude.
    scales = {name: max(_max_magnitude((one.alone or {})[name]) for one in requests) for name in first.alone or {}}
    if difference := _difference(first, signature.run(first.inputs), scales):
        raise UnrepeatableError(f"output {difference} from one run to the next")
    _compare(signature, requests, scales)
    for neighbour in neighbours:
        _compare(signature, [first, neighbour, rest[0]], scales)
    if (spare := full_size - row_count(first.inputs) - row_count(rest[0].inputs)) > 0:
        _compare(signature, [rest[0], _ProbeRequest(take_rows(rest[-1].inputs, range(spare))), first], scales)
    finite = any(a.dtype.kind != "f" or np.isfinite(a).any() for r in requests for a in (r.alone or {}).values())
    varied = any((one.inputs[name] != array[:1]).any() for one in rest for name, array in first.inputs.items())
    return finite and varied


def _compare(signature: Signature, requests: Sequence[_ProbeRequest], scales: Mapping[str, float]) -> None:
    try:
        answers = run_merged(signature, [request.inputs for request in requests], list(scales))
    except Exception as error:
        cause = first_line(error)[:200]
        raise ProbeFailedError(f"requests that work alone fail when merged ({cause})") from None
    for request, merged in zip(requests, answers, strict=True):
        if difference := _difference(request, merged, scales):
            raise ProbeFailedError(f"output {difference} when requests are merged")


def _max_magnitude(array: NDArray[Any]) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=0)) if array.dtype.kind == "f" else 0


def find_difference(expected: Arrays, actual: Arrays, narrowest_float: str = "float32") -> str | None:
    """Say which output differs by more than the probe's tolerance, and how."""
    return _difference(_ProbeRequest({}, expected, _TOLERANCES[narrowest_float]), actual, dict.fromkeys(expected, 0))


def _difference(request: _ProbeRequest, answer: Arrays, scales: Mapping[str, float]) -> str | None:
    for name, expected in (request.alone or {}).items():
        actual = answer[name]
        if actual.shape != expected.shape:
            return f"{name!r} changes shape"
        if expected.dtype.kind == "f":
            relative = max(request.tolerance, _TOLERANCES.get(expected.dtype.name, 0))
            absolute = relative * max(scales[name], _max_magnitude(expected)) / 4
            same = np.allclose(actual, expected, rtol=relative, atol=absolute, equal_nan=True)
        else:
            same = np.array_equal(actual, expected)
        if not same:
            return f"{name!r} changes"
    return None
