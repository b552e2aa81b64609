"""Weighs the declared shapes, the graph, the probe and the user's settings."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from model_repository_tools.formats.signature import Signature
from model_repository_tools.planning.coupling import TRACED_ROWS, find_coupling
from model_repository_tools.planning.probe import ProbeFailedError, probe, sample_pools, take_rows
from model_repository_tools.planning.synthesis import Synthesiser
from model_repository_tools.sources.service import Mode, Scheduling
from tritongate_core.tensor import Arrays

_BATCH_BYTES = 8 << 20
_FEWEST_ROWS, _MOST_ROWS = 8, 256
_ROWS_OF_UNKNOWN_SIZE = 32


@dataclass(frozen=True)
class Decision:
    max_batch_size: int
    """0 if batching is off."""
    reason: str


def decide(
    signature: Signature, scheduling: Scheduling, synthesiser: Synthesiser | None, samples: Sequence[Arrays]
) -> Decision:
    mode = scheduling.batching or Mode.AUTO
    if mode is Mode.OFF:
        return Decision(0, "the settings turn it off")
    if obstacle := _obstacle(signature):
        return Decision(0, f"{obstacle}, so it cannot be forced on" if mode is Mode.ON else obstacle)
    size = scheduling.max_batch_size or _default_size(signature)
    try:
        probed = probe(signature, synthesiser, samples, size)
    except ProbeFailedError as failure:
        if mode is Mode.ON:
            return Decision(size, f"forced on, although the probe failed and answers will be wrong: {failure}")
        return Decision(0, f"the probe failed: {failure}")
    if mode is Mode.ON:
        return Decision(size, "forced on by the settings")
    if not probed:
        doubt: str | None = "no varied inputs could be made to probe it (a warm-up sample with two rows would do)"
    else:
        made_up = [synthesiser.make(max(TRACED_ROWS))] if synthesiser else []
        doubt = _doubt(signature, [*sample_pools(samples), *made_up][0])
    if doubt is None:
        return Decision(size, "nothing in the graph couples rows, and merged requests gave the same answers")
    if mode is Mode.ASKED:
        return Decision(size, f"the imported settings ask for it, which settles a doubt: {doubt}")
    return Decision(0, f"in doubt: {doubt}")


def _obstacle(signature: Signature) -> str | None:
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
    """As many rows as make a batch of a few megabytes, as a power of two."""
    shapes = [((spec.shape or ())[1:], spec.dtype) for spec in (*signature.inputs, *signature.outputs)]
    row_bytes = sum(abs(math.prod(shape)) * dtype.numpy.itemsize for shape, dtype in shapes)
    fitting = 1 << max(_BATCH_BYTES // max(row_bytes, 1), _FEWEST_ROWS).bit_length() - 1
    unknown = any(-1 in shape or dtype.name == "string" for shape, dtype in shapes[: len(signature.inputs)])
    return min(fitting, _ROWS_OF_UNKNOWN_SIZE if unknown else _MOST_ROWS)


def _doubt(signature: Signature, pool: Arrays) -> str | None:
    try:
        few, many = (signature.trace(take_rows(pool, range(rows))) for rows in TRACED_ROWS)
    except Exception as error:
        return f"the graph could not be traced ({type(error).__name__})"
    if coupling := find_coupling(few, many):
        return coupling
    needed = few.needed()
    used = [name for name, tensor in few.inputs.items() if tensor in needed]
    if len(used) > 1 and not signature.rows_declared_equal:
        # One user and N items look independent whenever a probe gives both the same number of rows.
        three, one = take_rows(pool, range(3)), take_rows(pool, [0])
        for name in used:
            if any(
                signature.try_run({**rest, name: odd[name]}) is not None for rest, odd in ((three, one), (one, three))
            ):
                return f"input {name!r} may have another number of rows than the rest, so its rows may not be requests"
    return None
