"""Chooses the requests that Triton runs before it reports a model as ready.

Each is run here first, because Triton does not load a model whose warm-up fails.
"""

from collections.abc import Sequence

from model_repository_tools.formats.export import Signature
from model_repository_tools.planning.probe import sample_pools, take_rows
from model_repository_tools.planning.report import Warmup
from model_repository_tools.planning.synthesis import Synthesiser
from tritongate_core.tensor import Arrays

_MAX_WARMUPS = 4
# With named tensors, a batch of N rows is N requests of one row, and Triton needs a few kilobytes for each tensor.
_MAX_TENSORS_IN_BATCH = 8192


def choose_warmups(
    signature: Signature,
    rows: int,
    samples: Sequence[Arrays],
    file_name: str,
    synthesiser: Synthesiser | None,
    *,
    packed: bool,
) -> tuple[list[Warmup], str]:
    """Return the warm-ups, and where they came from: one sample of each shape, or else one synthesised request.

    Each also runs as a batch of `rows`, which is 0 if the signature is not batched.
    """
    if signature.state_changed:
        return [], "none: it would change the graph's state"
    if not signature.inputs:
        return [], "none: it has no input"
    if rows:
        samples = [take_rows(pool, [0]) for pool in sample_pools(samples)]
    if not packed:
        rows = min(rows, _MAX_TENSORS_IN_BATCH // len(signature.inputs))

    def tried(inputs: Arrays) -> Warmup | None:
        if not (packed or _fits_named_tensors(signature, inputs)) or signature.try_run(inputs) is None:
            return None
        batch_works = rows > 1 and signature.try_run(take_rows(inputs, [0] * rows)) is not None
        return Warmup(inputs, (1, rows) if batch_works else (1,), tuple(spec.name for spec in signature.outputs))

    by_shape = {tuple((name, array.shape) for name, array in sample.items()): sample for sample in samples[::-1]}
    if warmups := list(filter(None, map(tried, list(by_shape.values())[::-1][:_MAX_WARMUPS]))):
        return warmups, file_name
    for _ in range(_MAX_WARMUPS):
        if synthesiser and (warmup := tried(synthesiser.make(1))):
            return [warmup], "synthesised"
    return [], "none: there is no working input that a warm-up can express; give a sample with --warmup"


def _fits_named_tensors(signature: Signature, inputs: Arrays) -> bool:
    """Triton's warm-up cannot have an empty axis, and has no envelope for the shape of an input of unknown rank."""
    unranked = {spec.name for spec in signature.inputs if spec.shape is None}
    return bool(inputs) and all(a.size and (name not in unranked or a.ndim == 1) for name, a in inputs.items())
