"""Which requests may share a call, how their tensors are joined, and how the answer is cut apart again."""

from collections.abc import Hashable, Mapping, Sequence

from gateway.dispatch.batch_queue import RequestPart
from gateway.dispatch.inference import Tensors
from gateway.dispatch.services import ServedSignature
from tritongate_core.contract.shapes import shared_length, with_length
from tritongate_core.errors import InternalError, quote
from tritongate_core.tensor import Tensor, join_rows, resize, split_rows

_SHORT_LENGTH = 64  # Lengths up to this are all similar. Longer ones are if they round up to the same power of two.


def merge_key(signature: ServedSignature, inputs: Tensors, outputs: tuple[str, ...]) -> tuple[Hashable, int]:
    """Return what is equal for requests that may be merged, and the request's length if it may be padded, else 0."""
    varying = signature.length_axes
    if not varying:
        return (outputs,), 0
    if signature.padded_outputs is not None and (length := shared_length(varying, inputs)):
        return (outputs, (max(length, _SHORT_LENGTH) - 1).bit_length()), length
    return (outputs, *[inputs[name].shape[1:] if name in inputs else None for name in varying]), 0


def merge_inputs(signature: ServedSignature, parts: Sequence[RequestPart]) -> Tensors:
    requests = [part.inputs for part in parts]
    if parts[0].length:
        longest = max([part.length for part in parts])
        requests = [_resized(inputs, signature.length_axes, longest) for inputs in requests]
    return {name: join_rows([inputs[name] for inputs in requests]) for name in requests[0]}


def split_outputs(signature: ServedSignature, parts: Sequence[RequestPart], outputs: Tensors) -> list[Tensors]:
    counts = [part.rows for part in parts]
    _require_rows(outputs, sum(counts))
    answers: list[Tensors] = [{} for _ in parts]
    for name, tensor in outputs.items():
        for answer, piece in zip(answers, split_rows(tensor, counts), strict=True):
            answer[name] = piece
    if parts[0].length and (axes := signature.padded_outputs):
        _require_length(outputs, axes, max([part.length for part in parts]))
        return [_resized(answer, axes, part.length) for answer, part in zip(answers, parts, strict=True)]
    return answers


def join_parts(answers: Sequence[Tensors], counts: Sequence[int]) -> Tensors:
    """The answer to a request that was split into parts of `counts` rows."""
    for answer, count in zip(answers, counts, strict=True):
        _require_rows(answer, count)
    for name, first in answers[0].items():
        if any(answer[name].shape[1:] != first.shape[1:] for answer in answers):
            raise InternalError(
                f"the width of output {quote(name)} depends on the rows sent, so this signature cannot be batched; "
                "build it with batching off"
            )
    return {name: join_rows([answer[name] for answer in answers]) for name in answers[0]}


def _resized(tensors: Tensors, axes: Mapping[str, Sequence[int]], length: int) -> dict[str, Tensor]:
    return {name: resize(one, with_length(one.shape, axes.get(name, ()), length)) for name, one in tensors.items()}


def _require_rows(outputs: Tensors, rows: int) -> None:
    for name, tensor in outputs.items():
        if tensor.shape[:1] != (rows,):
            raise InternalError(
                f"output {quote(name)} has shape {list(tensor.shape)} for {rows} rows, so this signature cannot be "
                "batched; build it with batching off"
            )


def _require_length(outputs: Tensors, axes: Mapping[str, Sequence[int]], length: int) -> None:
    for name, tensor in outputs.items():
        if tensor.shape != with_length(tensor.shape, axes.get(name, ()), length):
            raise InternalError(f"output {quote(name)} does not follow the length {length}, so it cannot be cut back")
