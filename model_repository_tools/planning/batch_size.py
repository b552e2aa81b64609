"""Decides how many rows a call of a batched signature may have, and to which sizes its rows are padded."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from model_repository_tools.formats.export import Signature
from model_repository_tools.planning.trial import Trial, take_rows
from model_repository_tools.sources.service import MAX_BATCH_SIZE, Mode, Scheduling
from tritongate_core.manifest import TensorSpec
from tritongate_core.tensor import STRING, Arrays

_BATCH_BYTES = 8 << 20
_MIN_ROWS, _MAX_ROWS = 8, 4096
_TYPICAL_LENGTH, _TYPICAL_STRING_BYTES = 64, 16  # For sizes that a signature leaves open.
_TRIAL_ROWS, _TRIAL_ROWS_OF_UNKNOWN_SIZE = 256, 32
_LONG_LENGTHS = (512, 256, 128, 64)
_BYTES_PER_LARGEST_VALUE = 16  # Four float32 tensors as large as the largest: two operands, a result and a workspace.


@dataclass(frozen=True)
class BatchingDecision:
    max_batch_size: int
    """0 if batching is off."""
    reason: str = ""
    trial_rows: int = 0
    """The largest batch that the probe and the warm-up run. A full one could take a heavy model minutes."""
    padded_rows: tuple[int, ...] | None = None
    padded_outputs: Mapping[str, tuple[int, ...]] | None = None
    """This and `padded_rows` are as in the manifest."""
    warnings: tuple[str, ...] = ()


def choose_size(trial: Trial, scheduling: Scheduling, gpu_bytes: int | None) -> BatchingDecision:
    """`gpu_bytes` is the memory that one call's activations may take on a GPU.

    The default is generous, so that an ordinary request is not split. It need not protect the deadline, because the
    gateway and our backends stop merging earlier by what they measure.
    """
    signature, samples = trial.signature, trial.samples
    sample_rows = min(max((len(array) for sample in samples for array in sample.values()), default=0), MAX_BATCH_SIZE)
    if size := scheduling.max_batch_size or max(scheduling.allowed_batch_sizes or [0]):
        # An imported size says when the previous server stopped merging, not that requests are that small.
        is_raised = scheduling.batching is Mode.ASKED and not scheduling.allowed_batch_sizes
        size = max(size, sample_rows) if is_raised else size
        return BatchingDecision(size, trial_rows=size)
    row_bytes = sum(map(_typical_row_bytes, (*signature.inputs, *signature.outputs)))
    fitting = min(_power_of_two(max(_BATCH_BYTES // max(row_bytes, 1), _MIN_ROWS)), _MAX_ROWS)
    unknown = any(-1 in (spec.shape or ())[1:] or spec.dtype is STRING for spec in signature.inputs)
    trial_rows = min(fitting, _TRIAL_ROWS_OF_UNKNOWN_SIZE if unknown else _TRIAL_ROWS)
    if unknown:  # A real row, such as a large image, can be far larger than a typical one.
        real_row_bytes = max((sum(array[:1].nbytes for array in sample.values()) for sample in samples), default=0)
        trial_rows = min(trial_rows, max(_BATCH_BYTES // max(real_row_bytes, 1), 2))
    # Other requests will be somewhat larger than the sample.
    size, trial_rows = min(max(fitting, 2 * sample_rows), MAX_BATCH_SIZE), max(trial_rows, sample_rows)
    if gpu_bytes and (each := _activation_bytes(trial)) * size > gpu_bytes:
        size = _power_of_two(max(gpu_bytes // each, 1))
        remark = f"; a long row needs about {each / 2**20:.2g} MB of the GPU's memory, which limits the batch"
        return BatchingDecision(size, remark, min(trial_rows, size))
    return BatchingDecision(size, trial_rows=trial_rows)


def with_padded_rows(decision: BatchingDecision, signature: Signature, scheduling: Scheduling) -> BatchingDecision:
    """Add the sizes to which a call's rows are padded, if any. Each is warmed, so a batch may get smaller."""
    if not (scheduling.allowed_batch_sizes or signature.slow_on_new_shapes):
        return decision
    largest = decision.trial_rows
    candidates = scheduling.allowed_batch_sizes or [1 << power for power in range(largest.bit_length())]
    sizes = (*(rows for rows in candidates if rows < largest), largest)
    reason = f"{decision.reason}; on our backends, rows are padded to {', '.join(map(str, sizes))}"
    return dataclasses.replace(decision, max_batch_size=largest, reason=reason, padded_rows=sizes)


def _power_of_two(limit: int) -> int:
    return 1 << limit.bit_length() - 1


def _typical_row_bytes(spec: TensorSpec) -> int:
    values = math.prod(_TYPICAL_LENGTH if size == -1 else size for size in (spec.shape or ())[1:])
    return values * (_TYPICAL_STRING_BYTES if spec.dtype is STRING else spec.dtype.numpy.itemsize)


def _activation_bytes(trial: Trial) -> int:
    """Estimate what a long row adds to a call's memory, from the tensor that grows most with a second row."""
    growths = [0]
    for pool in _long_rows(trial):
        with contextlib.suppress(Exception):  # A graph that cannot be traced is bounded only by its inputs.
            one, two = (trial.signature.trace(take_rows(pool, [0] * rows)).shapes for rows in (1, 2))
            growths += [math.prod(shape) - math.prod(one.get(name) or ()) for name, shape in two.items() if shape]
    return max(growths) * _BYTES_PER_LARGEST_VALUE


def _long_rows(trial: Trial) -> Iterator[Arrays]:
    """The largest sample, and made-up inputs at the greatest of some lengths that the graph accepts."""
    yield from sorted(trial.pools(), key=lambda pool: sum(array[:1].size for array in pool.values()))[-1:]
    if synthesiser := trial.synthesiser:
        recipes = (dataclasses.replace(synthesiser.recipe, length=length) for length in _LONG_LENGTHS)
        rows = (synthesiser.make(1, recipe) for recipe in recipes if synthesiser.allows(recipe.length))
        yield next((row for row in rows if trial.signature.try_run(row) is not None), synthesiser.make(1))
