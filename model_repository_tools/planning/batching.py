"""Decides whether a signature's requests may be batched, from its shapes, the probe, its graph and the settings."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from model_repository_tools.formats.export import Signature
from model_repository_tools.planning.probe import ProbeFailedError, probe, sample_pools, take_rows
from model_repository_tools.planning.synthesis import Synthesiser
from model_repository_tools.row_check.coupling import TRACED_ROWS, find_doubt
from model_repository_tools.row_check.facts import NO_TRACE, Doubt, worst_doubt
from model_repository_tools.sources.service import MAX_BATCH_SIZE, Mode, Scheduling
from tritongate_core.manifest import TensorSpec
from tritongate_core.tensor import STRING, Arrays

_BATCH_BYTES = 8 << 20
_MIN_ROWS, _MAX_ROWS = 8, 4096
_TYPICAL_LENGTH, _TYPICAL_STRING_BYTES = 64, 16  # For sizes that a signature leaves open.
_TRIAL_ROWS, _TRIAL_ROWS_OF_UNKNOWN_SIZE = 256, 32
_NOT_PROBED = "no varied inputs could be made to probe it (a warm-up sample with two rows would do)"
_NOT_MERGED = "the imported settings ask for batching, but it is off: one caller's rows could change another's answer"


@dataclass(frozen=True)
class BatchingDecision:
    max_batch_size: int
    """0 if batching is off."""
    reason: str
    overridden_doubt: str | None = None
    """What would have kept batching off, if Mode.ASKED had not turned it on."""
    trial_rows: int = 0
    """The largest batch that the probe and the warm-up run. A full one could take a heavy model minutes."""
    warning: str | None = None


def decide_batching(
    signature: Signature, scheduling: Scheduling, synthesiser: Synthesiser | None, samples: Sequence[Arrays]
) -> BatchingDecision:
    mode = scheduling.batching or Mode.AUTO
    if mode is Mode.OFF:
        return BatchingDecision(0, "the settings turn it off")
    if obstacle := _find_obstacle(signature):
        return BatchingDecision(0, f"{obstacle}, so it cannot be forced on" if mode is Mode.ON else obstacle)
    size, trial_rows = _sizes(signature, scheduling, samples)
    batched = functools.partial(BatchingDecision, size, trial_rows=trial_rows)
    try:
        probed = probe(signature, synthesiser, samples, trial_rows)
    except ProbeFailedError as failure:
        if mode is Mode.ON:
            reason = f"forced on, although the probe failed and answers will be wrong: {failure}"
            return batched(reason, warning="batching is forced on, and changes the answers; remove `batching: on`")
        return BatchingDecision(0, f"the probe failed: {failure}")
    if mode is Mode.ON:
        return batched("forced on by the settings")
    pools = _pools_to_trace(signature, synthesiser, samples)
    found, read = _check_graph(signature, pools)
    if found and found.is_coupling:
        if mode is Mode.ASKED:
            return BatchingDecision(0, f"in doubt: {found}, which only `batching: on` overrides", warning=_NOT_MERGED)
        return BatchingDecision(0, f"in doubt: {found}")
    doubt = (str(found) if found else _find_unequal_rows(signature, pools[0], read)) if probed else _NOT_PROBED
    if doubt is None:
        return batched("nothing in the graph couples rows, and merged requests gave the same answers")
    if mode is Mode.ASKED:
        return batched(f"the imported settings ask for it, which settles a doubt: {doubt}", doubt)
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


def _sizes(signature: Signature, scheduling: Scheduling, samples: Sequence[Arrays]) -> tuple[int, int]:
    """Return max_batch_size and the trial's rows.

    The default is generous, so that an ordinary request is not split. It need not protect the deadline, because the
    gateway and our backends stop merging earlier by what they measure.
    """
    sample_rows = min(max((len(array) for sample in samples for array in sample.values()), default=0), MAX_BATCH_SIZE)
    if size := scheduling.max_batch_size:
        # An imported size says when the previous server stopped merging, not that requests are that small.
        size = max(size, sample_rows) if scheduling.batching is Mode.ASKED else size
        return size, size
    row_bytes = sum(map(_typical_row_bytes, (*signature.inputs, *signature.outputs)))
    fitting = min(1 << max(_BATCH_BYTES // max(row_bytes, 1), _MIN_ROWS).bit_length() - 1, _MAX_ROWS)
    unknown = any(-1 in (spec.shape or ())[1:] or spec.dtype is STRING for spec in signature.inputs)
    trial_rows = min(fitting, _TRIAL_ROWS_OF_UNKNOWN_SIZE if unknown else _TRIAL_ROWS)
    if unknown:  # A real row, such as a large image, can be far larger than a typical one.
        real_row_bytes = max((sum(array[:1].nbytes for array in sample.values()) for sample in samples), default=0)
        trial_rows = min(trial_rows, max(_BATCH_BYTES // max(real_row_bytes, 1), 2))
    # Other requests will be somewhat larger than the sample.
    return min(max(fitting, 2 * sample_rows), MAX_BATCH_SIZE), max(trial_rows, sample_rows)


def _typical_row_bytes(spec: TensorSpec) -> int:
    values = math.prod(_TYPICAL_LENGTH if size == -1 else size for size in (spec.shape or ())[1:])
    return values * (_TYPICAL_STRING_BYTES if spec.dtype is STRING else spec.dtype.numpy.itemsize)


def _pools_to_trace(signature: Signature, synthesiser: Synthesiser | None, samples: Sequence[Arrays]) -> list[Arrays]:
    """Rows of two lengths if the signature allows it, because a reshape can line up with the rows at only one."""
    pools = sample_pools(samples)[:1]
    if synthesiser is None:
        return pools
    for recipe in dict.fromkeys((synthesiser.recipe, synthesiser.probe_recipes()[-1])):
        pool = synthesiser.make(max(TRACED_ROWS), recipe)
        is_new = all(any(pool[name].shape[1:] != array.shape[1:] for name, array in one.items()) for one in pools)
        if not pools or (is_new and signature.try_run(pool) is not None):
            pools.append(pool)
    return pools[:2]


def _check_graph(signature: Signature, pools: Sequence[Arrays]) -> tuple[Doubt | None, list[str]]:
    """Return the row check's worst doubt over the pools, and the inputs that the outputs are computed from."""
    doubts, read = [], []
    for pool in pools:
        try:
            few, many = (signature.trace(take_rows(pool, range(rows))) for rows in TRACED_ROWS)
        except Exception:
            doubts.append(Doubt("run", NO_TRACE))
            continue
        doubts += filter(None, [find_doubt(few, many)])
        needed = few.needed()
        read = [name for name, tensor in few.inputs.items() if tensor in needed]
    return worst_doubt(doubts), read


def _find_unequal_rows(signature: Signature, pool: Arrays, read: Sequence[str]) -> str | None:
    """A model of one user and N items passes the probe, which gives all inputs the same number of rows."""
    if len(read) < 2 or signature.rows_declared_equal:
        return None
    three, one = take_rows(pool, range(3)), take_rows(pool, [0])
    for name in read:
        if any(signature.try_run({**rest, name: odd[name]}) is not None for rest, odd in ((three, one), (one, three))):
            return f"input {name!r} may have another number of rows than the rest, so its rows may not be requests"
    return None
