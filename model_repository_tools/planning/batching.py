"""Decides whether a signature's requests may be batched, from its shapes, the probe, its graph and the settings."""

import dataclasses
from collections.abc import Sequence

from model_repository_tools.formats.export import Signature
from model_repository_tools.planning.batch_size import BatchingDecision, choose_size, with_padded_rows
from model_repository_tools.planning.probe import ProbeFailedError, probe
from model_repository_tools.planning.trial import Trial, take_rows
from model_repository_tools.row_check.coupling import TRACED_ROWS, find_doubt
from model_repository_tools.row_check.facts import NO_TRACE, Doubt, worst_doubt
from model_repository_tools.sources.service import Mode, Scheduling
from tritongate_core.tensor import Arrays

_NOT_PROBED = "no varied inputs could be made to probe it (a warm-up sample with two rows would do)"
_NOT_MERGED = ("the imported settings ask for batching, but it is off: one caller's rows could change another's",)


def decide_batching(trial: Trial, scheduling: Scheduling, gpu_bytes: int | None = None) -> BatchingDecision:
    """`gpu_bytes` is the memory that one call's activations may take, if it runs on a GPU."""
    signature, mode = trial.signature, scheduling.batching or Mode.AUTO
    if mode is Mode.OFF:
        return BatchingDecision(0, "the settings turn it off")
    if obstacle := _find_obstacle(signature):
        return BatchingDecision(0, f"{obstacle}, so it cannot be forced on" if mode is Mode.ON else obstacle)
    size = choose_size(trial, scheduling, gpu_bytes)

    def batched(reason: str, *warnings: str, may_pad: bool = True) -> BatchingDecision:
        decision = dataclasses.replace(size, reason=reason + size.reason, warnings=warnings)
        return with_padded_rows(decision, signature, scheduling) if may_pad else decision

    try:
        probed = probe(trial, size.trial_rows)
    except ProbeFailedError as failure:
        if mode is Mode.ON:
            reason = f"forced on, although the probe failed and answers will be wrong: {failure}"
            return batched(reason, "batching is forced on, and changes the answers; remove `batching: on`")
        return BatchingDecision(0, f"the probe failed: {failure}")
    if mode is Mode.ON:
        return batched("forced on by the settings")
    pools = _pools_to_trace(trial)
    found, read = _check_graph(signature, pools)
    if found and found.is_coupling:
        if mode is Mode.ASKED:
            return BatchingDecision(0, f"in doubt: {found}, which only `batching: on` overrides", warnings=_NOT_MERGED)
        return BatchingDecision(0, f"in doubt: {found}")
    doubt = (str(found) if found else _find_unequal_rows(signature, pools[0], read)) if probed else _NOT_PROBED
    if doubt is None:
        return batched("nothing in the graph couples rows, and merged requests gave the same answers")
    if mode is Mode.ASKED:  # Added rows are harmless only if rows are known to be independent.
        return batched(f"its former server batched it, which settles a doubt: {doubt}", may_pad=False)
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


def _pools_to_trace(trial: Trial) -> list[Arrays]:
    """Rows of two lengths if the signature allows it, because a reshape can line up with the rows at only one."""
    pools, synthesiser = trial.pools()[:1], trial.synthesiser
    if synthesiser is None:
        return pools
    for recipe in dict.fromkeys((synthesiser.recipe, synthesiser.probe_recipes()[-1])):
        pool = synthesiser.make(max(TRACED_ROWS), recipe)
        is_new = all(any(pool[name].shape[1:] != array.shape[1:] for name, array in one.items()) for one in pools)
        if not pools or (is_new and trial.signature.try_run(pool) is not None):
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
