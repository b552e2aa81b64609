"""Which requests may share a call, how their tensors are joined, and how the answer is cut apart again."""

import math
from collections.abc import Mapping, Sequence

from gateway.dispatch.batch_queue import MergeKey, RequestPart
from gateway.dispatch.inference import Tensors
from gateway.dispatch.offload import offload
from gateway.dispatch.services import ServedSignature
from tritongate_core.contract.shapes import shared_length, with_length
from tritongate_core.errors import InternalError, quote
from tritongate_core.tensor import STRING, count_strings, join_rows, resize, split_rows

_Axes = Mapping[str, Sequence[int]]
"""For each tensor, the axes that have the request's length."""

_SHORT_LENGTH = 64  # Lengths up to this are all similar. Longer ones are if they round up to the same power of two.
_SMALL_BYTES = 1 << 16  # Counting the strings in less than this would cost more than it could save.


def merge_key(signature: ServedSignature, inputs: Tensors, outputs: tuple[str, ...]) -> tuple[MergeKey, int]:
    """Return what is equal for requests that may be merged, and the request's length if it may be padded, else 0."""
    varying = signature.length_axes
    if not varying:
        return (outputs,), 0
    if signature.padded_outputs is not None and (length := shared_length(varying, inputs)):
        return (outputs, (max(length, _SHORT_LENGTH) - 1).bit_length()), length
    return (outputs, *[inputs[name].shape[1:] if name in inputs else None for name in varying]), 0


def least_row_bytes(signature: ServedSignature, outputs: tuple[str, ...]) -> int:
    """What the declared shapes show of the size of one row of the reply."""
    specs = [signature.outputs[name] for name in outputs or signature.outputs]
    fixed = [(spec.dtype, spec.shape[1:]) for spec in specs if spec.shape and -1 not in spec.shape[1:]]
    return sum([math.prod(shape) * dtype.numpy.itemsize for dtype, shape in fixed if dtype is not STRING])


async def merge_inputs(signature: ServedSignature, parts: Sequence[RequestPart]) -> Tensors:
    requests, longest = [part.inputs for part in parts], max([part.length for part in parts])
    strings = 0
    if (longest or _mixes_layouts(requests)) and sum([part.size for part in parts]) > _SMALL_BYTES:
        strings = sum(map(count_strings, requests))
    return await offload(0, strings, _join, requests, signature.length_axes, longest)


async def split_outputs(signature: ServedSignature, parts: Sequence[RequestPart], outputs: Tensors) -> list[Tensors]:
    counts, lengths = [part.rows for part in parts], [part.length for part in parts]
    _require_rows(outputs, sum(counts))
    axes = signature.padded_outputs if lengths[0] else None
    if not axes:
        return await split(outputs, counts)
    for name, tensor in outputs.items():
        if tensor.shape != with_length(tensor.shape, axes.get(name, ()), max(lengths)):
            raise InternalError(f"output {quote(name)} does not follow the inputs' length, so it cannot be cut back")
    return await offload(0, count_strings(outputs), _split_and_cut, outputs, counts, axes, lengths)


async def split(tensors: Tensors, counts: Sequence[int]) -> list[Tensors]:
    """Cut the tensors into runs of `counts` rows."""
    return await offload(0, count_strings(tensors) + len(tensors) * len(counts), _split, tensors, counts)


async def join_parts(answers: Sequence[Tensors], counts: Sequence[int], size: int) -> Tensors:
    """The answer to a request that was split into parts of `counts` rows. `size` is that of all `answers`."""
    for answer, count in zip(answers, counts, strict=True):
        _require_rows(answer, count)
    for name, first in answers[0].items():
        if any(answer[name].shape[1:] != first.shape[1:] for answer in answers):
            raise InternalError(
                f"the width of output {quote(name)} depends on the rows sent, so this signature cannot be batched; "
                "build it with batching off"
            )
    return await offload(size, 0, _join, answers, {}, 0)


def _mixes_layouts(requests: Sequence[Tensors]) -> bool:
    """Whether they came by protocols that write strings differently, so that joining has to convert each string."""
    name = next((name for name, tensor in requests[0].items() if tensor.dtype is STRING), None)
    return name is not None and len({getattr(inputs[name].data, "field", 0) for inputs in requests}) > 1


def _join(requests: Sequence[Tensors], axes: _Axes, length: int) -> Tensors:
    if length:
        requests = [_resized(tensors, axes, length) for tensors in requests]
    return {name: join_rows([tensors[name] for tensors in requests]) for name in requests[0]}


def _split(tensors: Tensors, counts: Sequence[int]) -> list[Tensors]:
    parts: list[Tensors] = [{} for _ in counts]
    for name, tensor in tensors.items():
        for part, piece in zip(parts, split_rows(tensor, counts), strict=True):
            part[name] = piece
    return parts


def _split_and_cut(tensors: Tensors, counts: Sequence[int], axes: _Axes, lengths: Sequence[int]) -> list[Tensors]:
    return [_resized(part, axes, length) for part, length in zip(_split(tensors, counts), lengths, strict=True)]


def _resized(tensors: Tensors, axes: _Axes, length: int) -> Tensors:
    return {name: resize(one, with_length(one.shape, axes.get(name, ()), length)) for name, one in tensors.items()}


def _require_rows(outputs: Tensors, rows: int) -> None:
    for name, tensor in outputs.items():
        if tensor.shape[:1] != (rows,):
            raise InternalError(
                f"output {quote(name)} has shape {list(tensor.shape)} for {rows} rows, so this signature cannot be "
                "batched; build it with batching off"
            )
