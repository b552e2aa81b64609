"""Finds out whether requests of different lengths may be padded, so that the gateway can merge them.

A request has a length if all dynamic axes of its inputs, other than the first, have one size. Padding adds zeros or
empty strings at the end of those axes. That is harmless to a model with an attention mask, and changes the answers of
one that averages over the length. So padded answers are cut back and compared with unpadded ones.
"""

import dataclasses
from collections.abc import Iterator, Sequence

from model_repository_tools.planning.batch_size import BatchingDecision
from model_repository_tools.planning.probe import ProbeFailedError, find_difference
from model_repository_tools.planning.trial import Trial, take_rows
from tritongate_core.contract.shapes import length_axes, shared_length, with_length
from tritongate_core.tensor import Arrays, resize_array

PaddedOutputs = dict[str, tuple[int, ...]]
"""The axes of each output that have the request's length."""

_LENGTHS = (1, 2, 5, 13)
_PADDINGS = (1, 19)
_MAX_SAMPLES = 8
_MAX_NEGATED_ALONE = 16


def with_padded_lengths(decision: BatchingDecision, trial: Trial, *, wanted: bool) -> BatchingDecision:
    """Add whether requests are padded. Where that is not `wanted`, the reason says whether it would help."""
    axes = {spec.name: length_axes(spec.shape) for spec in trial.signature.inputs}
    if not (decision.max_batch_size and any(axes.values())):
        return decision
    try:
        outputs = _probe_padding(trial, axes)
    except ProbeFailedError as failure:
        unused = [f"pad_variable_length is not used: {failure}"] if wanted else []
        return dataclasses.replace(decision, warnings=(*unused, *decision.warnings))
    if wanted:
        remark = "requests of similar length are padded, which gave the same answers"
        return dataclasses.replace(decision, reason=f"{decision.reason}; {remark}", padded_outputs=outputs)
    remark = "only requests of equal length are merged, and pad_variable_length would merge more"
    return dataclasses.replace(decision, reason=f"{decision.reason}; {remark}")


def _probe_padding(trial: Trial, axes: PaddedOutputs) -> PaddedOutputs:
    """Raises ProbeFailedError unless padding left every answer as it was."""
    signature = trial.signature
    found: PaddedOutputs | None = None
    for inputs, paddings in _requests(axes, trial):
        length = shared_length(axes, inputs)
        if not length or (alone := signature.try_run(inputs)) is None:
            continue
        for padded_length in (length + padding for padding in paddings):
            padded = signature.try_run(_resized(inputs, axes, padded_length))
            if padded is None:
                raise ProbeFailedError("a request that works fails when it is padded")
            found = found or _axes_of_length(alone, padded, length, padded_length)
            if difference := find_difference(alone, _resized(padded, found, length), signature.narrowest_float):
                raise ProbeFailedError(f"output {difference} when a request is padded")
    if found is None:
        raise ProbeFailedError("no varied inputs could be made to probe it (a warm-up sample would do)")
    return found


def _requests(axes: PaddedOutputs, trial: Trial) -> Iterator[tuple[Arrays, Sequence[int]]]:
    """Each request, with the amounts by which to pad it."""
    for pool in trial.pools()[:_MAX_SAMPLES]:
        # A sample may be as long as the model allows, so it is cut short and padded back.
        sample = take_rows(pool, range(3))
        length = shared_length(axes, sample) or 0
        for padding in {1, length // 2} if length > 1 else ():
            yield _resized(sample, axes, length - padding), [padding]
    if (synthesiser := trial.synthesiser) and synthesiser.varies:
        for length in _LENGTHS:
            inputs = synthesiser.make(3, dataclasses.replace(synthesiser.recipe, length=length))
            yield from ((variant, _PADDINGS) for variant in _with_negatives(inputs))


def _with_negatives(inputs: Arrays) -> Iterator[Arrays]:
    """Synthesised numbers are never negative, and zeros beside them would not show in a maximum.

    An integer mask is left alone, since a model need not make sense of one that holds other values than 0 and 1.
    """
    negated = {
        name: -array - (array.dtype.kind == "i")
        for name, array in inputs.items()
        if array.ndim > 1 and (array.dtype.kind == "f" or (array.dtype.kind == "i" and "mask" not in name.lower()))
    }
    yield inputs
    yield from (inputs | {name: negated[name]} for name in list(negated)[:_MAX_NEGATED_ALONE])
    if len(negated) > 1:
        yield inputs | negated


def _axes_of_length(alone: Arrays, padded: Arrays, length: int, padded_length: int) -> PaddedOutputs:
    def axes(before: tuple[int, ...], after: tuple[int, ...]) -> tuple[int, ...]:
        pairs = enumerate(zip(before, after, strict=False))
        return tuple(axis for axis, sizes in pairs if sizes == (length, padded_length))

    return {name: axes(array.shape, padded[name].shape) for name, array in alone.items()}


def _resized(arrays: Arrays, axes: PaddedOutputs, length: int) -> Arrays:
    return {name: resize_array(array, with_length(array.shape, axes[name], length)) for name, array in arrays.items()}
