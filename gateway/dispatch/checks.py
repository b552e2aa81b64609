"""Validates a request against its signature, which gives clearer errors than the graph would."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gateway.dispatch.services import ServedSignature
from tritongate_core.errors import InvalidArgumentError, InvalidTensorError, quote, quote_all
from tritongate_core.manifest import TensorSpec
from tritongate_core.tensor import DType, Tensor, cast_exactly


class InputTolerance(NamedTuple):
    """How far a protocol's requests may differ from the signature."""

    substitute_dtypes: Mapping[DType, DType] = {}
    """For each type that its clients cannot send, the type that they may send instead."""
    any_shape: bool = False
    """Whether an undeclared shape is passed on for the graph to accept or reject, if the backend supports that."""


def check_inputs(
    signature: ServedSignature, inputs: Mapping[str, Tensor], tolerance: InputTolerance
) -> tuple[dict[str, Tensor], TensorSpec | None]:
    """Return the inputs in the signature's order, and the spec of the first one with an undeclared shape, if any."""
    checked, misfit = {}, None
    for name, spec in signature.inputs.items():
        tensor = inputs.get(name)
        if tensor is None:
            if spec.optional:
                continue
            raise InvalidArgumentError(f"input {quote(name)} is missing: expected {spec}, got only {quote_all(inputs)}")
        if tensor.dtype is not spec.dtype:
            tensor = _convert(spec, tensor, tolerance.substitute_dtypes)
        if not spec.fits(tensor.shape):
            if not (tolerance.any_shape and signature.model.checks_own_shapes):
                raise mismatch(spec, tensor)
            misfit = misfit or spec
        checked[name] = tensor
    if len(checked) != len(inputs):
        unknown = quote_all(name for name in inputs if name not in checked)
        raise InvalidArgumentError(f"unknown input {unknown}: expected only {quote_all(signature.inputs)}")
    return checked, misfit


def check_outputs(signature: ServedSignature, names: Sequence[str]) -> tuple[str, ...]:
    """Return the requested outputs, once each and in the signature's order; empty if that is all of them."""
    if not names:
        return ()
    wanted, known = set(names), signature.outputs
    if unknown := wanted.difference(known):
        raise InvalidArgumentError(f"unknown output {quote_all(sorted(unknown))}: expected {quote_all(known)}")
    return () if len(wanted) == len(known) else tuple([name for name in known if name in wanted])


def _convert(spec: TensorSpec, tensor: Tensor, substitute_dtypes: Mapping[DType, DType]) -> Tensor:
    if substitute_dtypes.get(spec.dtype) is not tensor.dtype:
        raise mismatch(spec, tensor)
    converted = cast_exactly(tensor, spec.dtype)
    if converted is None:
        raise InvalidTensorError(
            spec.name,
            f"expected {spec.dtype.name}, got {tensor.dtype.name} values that it cannot "
            f"hold exactly; convert them to {spec.dtype.name} before sending",
        )
    return converted


def mismatch(spec: TensorSpec, tensor: Tensor) -> InvalidArgumentError:
    return InvalidTensorError(spec.name, f"expected {spec}, got {tensor.dtype.name} {list(tensor.shape)}")
