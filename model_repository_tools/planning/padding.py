"""Finds out whether requests of different lengths may be padded, so that the gateway can merge them.

A request has a length if all dynamic axes of its inputs, other than the first, have one size. Padding adds zeros or
empty strings at the end of those axes. That is harmless to a model with an attention mask, and changes the answers of
one that averages over the length. So padded answers are cut back and compared with unpadded ones.
"""

import dataclasses
from collections.abc import Iterator, Sequence

from model_repository_tools.formats.export import Signature
from model_repository_tools.planning.probe import ProbeFailedError, find_difference, sample_pools, take_rows
from model_repository_tools.planning.synthesis import Synthesiser
from tritongate_core.contract.shapes import length_axes, shared_length, with_length
from tritongate_core.tensor import Arrays, resize_array

PaddedOutputs = dict[str, tuple[int, ...]]
"""The axes of each output that have the request's length."""

_LENGTHS = (1, 2, 5, 13)
_PADDINGS = (1, 19)
_MAX_SAMPLES = 8
_MAX_NEGATED_ALONE = 16


def has_length(signature: Signature) -> bool:
    return any(length_axes(spec.shape) for spec in signature.inputs)


def probe_padding(signature: Signature, synthesiser: Synthesiser | None, samples: Sequence[Arrays]) -> PaddedOutputs:
    """Raises ProbeFailedError unless padding left every answer as it was."""
    axes = {spec.name: length_axes(spec.shape) for spec in signature.inputs}
    found: PaddedOutputs | None = None
    for inputs, paddings in _requests(axes, synthesiser, samples):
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


def _requests(
    axes: PaddedOutputs, synthesiser: Synthesiser | None, samples: Sequence[Arrays]
) -> Iterator[tuple[Arrays, Sequence[int]]]:
    """Each request, with the amounts by which to pad it."""
    for pool in sample_pools(samples)[:_MAX_SAMPLES]:
        # A sample may be as long as the model allows, so it is cut short and padded back.
        sample = take_rows(pool, range(3))
        length = shared_length(axes, sample) or 0
        for padding in {1, length // 2} if length > 1 else ():
            yield _resized(sample, axes, length - padding), [padding]
    if synthesiser and synthesiser.varies:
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
