"""Chooses the requests that Triton runs before it reports a model as ready.

Each is run here first, because Triton does not load a model whose warm-up fails.
"""

import numpy as np

from model_repository_tools.formats.export import Signature
from model_repository_tools.planning.analysis import SignatureAnalysis
from model_repository_tools.planning.report import Warmup
from model_repository_tools.planning.trial import take_rows
from tritongate_core.contract.packed import INPUT, PackedCall, encode_call
from tritongate_core.tensor import Arrays, from_array

_MAX_WARMUPS = 4
# With named tensors, a batch of N rows is N requests of one row, and Triton needs a few kilobytes for each tensor.
_MAX_TENSORS_IN_BATCH = 8192


def choose_warmups(analysis: SignatureAnalysis, *, packed: bool) -> tuple[list[Warmup], str]:
    """Return the warm-ups, and where they came from: one sample of each shape, or else one synthesised request.

    If the signature is batched, each also runs as a large batch, or at each size that rows are padded to.
    """
    # Only a packed call can leave out an output that fails. With named tensors, Triton asks for all.
    trial = analysis.partial_trial if packed else analysis.trial
    signature, samples, rows = trial.signature, trial.samples, analysis.batching.trial_rows
    if signature.state_changed:
        return [], "none: it would change the graph's state"
    if not signature.inputs:
        return [], "none: it has no input"
    if rows:
        samples = [take_rows(pool, [0]) for pool in trial.pools()]
    limit = rows if packed else _MAX_TENSORS_IN_BATCH // len(signature.inputs)
    sizes = [min(size, limit) for size in analysis.batching.padded_rows or [rows]]

    def tried(inputs: Arrays) -> list[Warmup]:
        if not (packed or _fits_named_tensors(signature, inputs)) or signature.try_run(inputs) is None:
            return []
        batches = {size: take_rows(inputs, [0] * size) for size in sizes if size > 1}
        working = {1: inputs} | {size: one for size, one in batches.items() if signature.try_run(one) is not None}
        return [_packed(signature, one) for one in working.values()] if packed else [Warmup(inputs, tuple(working))]

    by_shape = {tuple((name, array.shape) for name, array in sample.items()): sample for sample in samples[::-1]}
    if warmups := [warmup for sample in list(by_shape.values())[::-1][:_MAX_WARMUPS] for warmup in tried(sample)]:
        return warmups, trial.source
    for _ in range(_MAX_WARMUPS):
        if trial.synthesiser and (warmups := tried(trial.synthesiser.make(1))):
            return warmups, "synthesised"
    return [], "none: there is no working input that a warm-up can express; give a sample with --warmup"


def _packed(signature: Signature, arrays: Arrays) -> Warmup:
    """One Triton request, whose packed call has all the rows."""
    inputs = {spec.name: from_array(arrays[spec.name], spec.dtype) for spec in signature.inputs if spec.name in arrays}
    call = encode_call(PackedCall(signature.name, inputs, tuple(spec.name for spec in signature.outputs)))
    return Warmup({INPUT: np.frombuffer(b"".join(call), np.uint8)[None]}, (1,))


def _fits_named_tensors(signature: Signature, inputs: Arrays) -> bool:
    """Triton's warm-up cannot have an empty axis, and has no envelope for the shape of an input of unknown rank."""
    unranked = {spec.name for spec in signature.inputs if spec.shape is None}
    return bool(inputs) and all(a.size and (name not in unranked or a.ndim == 1) for name, a in inputs.items())
