"""Requests to a ranker, in which the user's inputs stand for every row, or are repeated on every row."""

from collections.abc import Mapping

from gateway.dispatch.budget import Claim
from gateway.dispatch.offload import offload
from gateway.dispatch.services import ServedSignature
from tritongate_core.errors import InvalidArgumentError, TooLargeError, quote
from tritongate_core.repeated_rows import repeat_row, repeated_row
from tritongate_core.tensor import Tensor, element_count, size_of

# Merging saves about a millisecond a request. Computing the user once saves more than that from about here.
_MIN_ROWS_ALONE, _MIN_REPEATED_SHARE = 128, 0.2


async def broadcast_rows(
    signature: ServedSignature, inputs: Mapping[str, Tensor], claim: Claim, max_bytes: int
) -> Mapping[str, Tensor]:
    """Repeat each input of one row as often as the others have rows.

    A signature with an input of a fixed first size is left alone. That input may be the shape of a sparse tensor, whose
    other parts count entries and not rows.
    """
    if any(not spec.shape or spec.shape[0] != -1 for spec in signature.inputs.values()):
        return inputs
    single = {name: tensor for name, tensor in inputs.items() if tensor.shape[:1] == (1,)}
    others = {tensor.shape[0]: name for name, tensor in inputs.items() if tensor.shape and name not in single}
    if not single or not others:
        return inputs
    if len(others) > 1:
        counts = ", ".join(f"{rows} for {quote(name)}" for rows, name in list(others.items())[:2])
        raise InvalidArgumentError(f"expected each input to have one row, or as many as the others; got {counts}")
    (rows,) = others
    for name, tensor in single.items():
        element_count(name, (rows, *tensor.shape[1:]), tensor.dtype)
    if (size := size_of(inputs) + size_of(single) * (rows - 1)) > max_bytes:
        raise TooLargeError(f"the inputs of one row, repeated {rows} times, pass the size limit; send fewer rows")
    claim.reserve(claim.reserved + size_of(single) * rows)
    return {**inputs, **await offload(size, 0, lambda: {name: repeat_row(one, rows) for name, one in single.items()})}


def is_cheaper_alone(signature: ServedSignature, inputs: Mapping[str, Tensor], rows: int) -> bool:
    """Merged with another user's request, its inputs would no longer be the same on every row."""
    if rows < _MIN_ROWS_ALONE or len(inputs) < 2 or signature.names.keys().isdisjoint(signature.model.optimized):
        return False
    return sum([repeated_row(tensor) is not None for tensor in inputs.values()]) >= _MIN_REPEATED_SHARE * len(inputs)
