"""Decides whether a signature's requests may be batched, from its shapes, the probe, its graph and the settings."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from model_repository_tools.formats.export import Signature
from model_repository_tools.planning.coupling import TRACED_ROWS, find_coupling
from model_repository_tools.planning.probe import ProbeFailedError, probe, sample_pools, take_rows
from model_repository_tools.planning.synthesis import Synthesiser
from model_repository_tools.sources.service import Mode, Scheduling
from tritongate_core.tensor import Arrays

_BATCH_BYTES = 8 << 20
_MIN_ROWS, _MAX_ROWS = 8, 256
_MAX_ROWS_OF_UNKNOWN_SIZE = 32


@dataclass(frozen=True)
class BatchingDecision:
    max_batch_size: int
    """0 if batching is off."""
    reason: str
    overridden_doubt: str | None = None
    """What would have kept batching off, if Mode.ASKED had not turned it on."""


def decide_batching(
    signature: Signature, scheduling: Scheduling, synthesiser: Synthesiser | None, samples: Sequence[Arrays]
) -> BatchingDecision:
    mode = scheduling.batching or Mode.AUTO
    if mode is Mode.OFF:
        return BatchingDecision(0, "the settings turn it off")
    if obstacle := _find_obstacle(signature):
        return BatchingDecision(0, f"{obstacle}, so it cannot be forced on" if mode is Mode.ON else obstacle)
    size = scheduling.max_batch_size or _default_size(signature)
    try:
        probed = probe(signature, synthesiser, samples, size)
    except ProbeFailedError as failure:
        if mode is Mode.ON:
            return BatchingDecision(size, f"forced on, although the probe failed and answers will be wrong: {failure}")
        return BatchingDecision(0, f"the probe failed: {failure}")
    if mode is Mode.ON:
        return BatchingDecision(size, "forced on by the settings")
    if not probed:
        doubt: str | None = "no varied inputs could be made to probe it (a warm-up sample with two rows would do)"
    else:
        synthesised = [synthesiser.make(max(TRACED_ROWS))] if synthesiser else []
        doubt = _find_doubt(signature, [*sample_pools(samples), *synthesised][0])
    if doubt is None:
        return BatchingDecision(size, "nothing in the graph couples rows, and merged requests gave the same answers")
    if mode is Mode.ASKED:
        return BatchingDecision(size, f"the imported settings ask for it, which settles a doubt: {doubt}", doubt)
    return BatchingDecision(0, f"in doubt: {doubt}")


def _find_obstacle(signature: Signature) -> str | None:
    """What makes batching impossible, whatever the graph computes."""
    if signature.state_changed:
        return "the graph changes its own state"
    if not signature.inputs:
        return "it has no input"
    for role, specs in (("input", signature.inputs), ("output", signature.outputs)):
        for spec in specs:
            if spec.optional:
                return f"input {spec.name!r} is optional"
            if not spec.shape or spec.shape[0] != -1:
                return f"{role} {spec.name!r} is {spec}, with no dynamic first axis"
    return None


def _default_size(signature: Signature) -> int:
    """The largest power of two at which a batch stays within a few megabytes."""
    shapes = [((spec.shape or ())[1:], spec.dtype) for spec in (*signature.inputs, *signature.outputs)]
    row_bytes = sum(abs(math.prod(shape)) * dtype.numpy.itemsize for shape, dtype in shapes)
    fitting = 1 << max(_BATCH_BYTES // max(row_bytes, 1), _MIN_ROWS).bit_length() - 1
    unknown = any(-1 in shape or dtype.name == "string" for shape, dtype in shapes[: len(signature.inputs)])
    return min(fitting, _MAX_ROWS_OF_UNKNOWN_SIZE if unknown else _MAX_ROWS)


def _find_doubt(signature: Signature, pool: Arrays) -> str | None:
    """Why batching may be unsafe although the probe passed."""
    try:
        few, many = (signature.trace(take_rows(pool, range(rows))) for rows in TRACED_ROWS)
    except Exception as error:
        return f"the graph could not be traced ({type(error).__name__})"
    if coupling := find_coupling(few, many):
        return coupling
    needed = few.needed()
    used = [name for name, tensor in few.inputs.items() if tensor in needed]
    if len(used) > 1 and not signature.rows_declared_equal:
        # A model of one user and N items passes the probe, which gives all inputs the same number of rows.
        three, one = take_rows(pool, range(3)), take_rows(pool, [0])
        for name in used:
            if any(
                signature.try_run({**rest, name: odd[name]}) is not None for rest, odd in ((three, one), (one, three))
            ):
                return f"input {name!r} may have another number of rows than the rest, so its rows may not be requests"
    return None
