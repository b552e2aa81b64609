"""Chooses the requests that Triton runs before a model is ready. Each is run here first, since a warm-up that
fails makes the load fail."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from model_repository_tools.formats.signature import Signature
from model_repository_tools.planning.probe import sample_pools, take_rows
from model_repository_tools.planning.synthesis import Synthesiser
from tritongate_core.tensor import Arrays

_MOST_SAMPLES = 4


@dataclass(frozen=True)
class Warmup:
    inputs: Arrays
    """For a batched model, one row."""
    batch_sizes: tuple[int, ...]


def choose(
    signature: Signature, max_batch_size: int, samples: Sequence[Arrays], origin: str, synthesiser: Synthesiser | None
) -> tuple[list[Warmup], str]:
    """Return the warm-ups, and where they came from."""
    if signature.state_changed:
        return [], "none: it would change the graph's state"
    if not signature.inputs:
        return [], "none: it has no input"
    if max_batch_size:
        samples = [take_rows(pool, [0]) for pool in sample_pools(samples)]
    distinct = {tuple((name, array.shape) for name, array in sample.items()): sample for sample in samples[::-1]}
    for candidates, source in (
        (list(distinct.values())[::-1][:_MOST_SAMPLES], origin),
        ([synthesiser.make(1) for _ in range(_MOST_SAMPLES)] if synthesiser else [], "synthesised"),
    ):
        tried = (_try(signature, inputs, max_batch_size) for inputs in candidates if _expressible(signature, inputs))
        warmups = []
        for warmup in filter(None, tried):
            warmups.append(warmup)
            if source != origin:
                break
        if warmups:
            return warmups, source
    return [], "none: there is no working input that a warm-up can express; give a sample with --warmup"


def _expressible(signature: Signature, inputs: Arrays) -> bool:
    """A warm-up has no empty axis, and no envelope to carry an unknown rank."""
    unranked = {spec.name for spec in signature.inputs if spec.shape is None}
    return bool(inputs) and all(
        array.size and (name not in unranked or array.ndim == 1) for name, array in inputs.items()
    )


def _try(signature: Signature, inputs: Arrays, max_batch_size: int) -> Warmup | None:
    if signature.try_run(inputs) is None:
        return None
    if max_batch_size > 1 and signature.try_run(take_rows(inputs, [0] * max_batch_size)) is not None:
        return Warmup(inputs, (1, max_batch_size))
    return Warmup(inputs, (1,))
