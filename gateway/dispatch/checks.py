"""Holds a call against its signature, so that a mistake is named here and not by the graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gateway.dispatch.layout import AsGiven
from gateway.dispatch.model import TritonModel
from tritongate_core.errors import InvalidArgumentError, quote, quote_all
from tritongate_core.manifest import TensorSpec
from tritongate_core.tensor import DType, Tensor, cast_exactly


class InputTolerance(NamedTuple):
    """How far a protocol's requests may stray from the signature."""

    stand_ins: Mapping[DType, DType] = {}
    """For a type that its clients cannot send, the type that they may send instead."""
    any_shape: bool = False
    """Whether it is for the graph to object to a shape, where the backend allows that."""


def check_inputs(model: TritonModel, inputs: Mapping[str, Tensor], leeway: InputTolerance) -> dict[str, Tensor]:
    """Return the inputs in the signature's order."""
    checked: dict[str, Tensor] = {}
    for name, spec in model.inputs.items():
        tensor = inputs.get(name)
        if tensor is None:
            if spec.optional:
                continue
            raise InvalidArgumentError(f"input {quote(name)} is missing: expected {spec}, got only {quote_all(inputs)}")
        if tensor.dtype is not spec.dtype:
            tensor = _convert(spec, tensor, leeway.stand_ins)
        if not spec.fits(tensor.shape):
            if not (leeway.any_shape and model.lenient):
                raise mismatch(spec, tensor)
            checked = AsGiven(checked)
        checked[name] = tensor
    if len(checked) != len(inputs):
        unknown = quote_all(name for name in inputs if name not in checked)
        raise InvalidArgumentError(f"unknown input {unknown}: expected only {quote_all(model.inputs)}")
    return checked


def check_outputs(model: TritonModel, names: Sequence[str]) -> tuple[str, ...]:
    """Return the outputs asked for, once each and in the signature's order; empty if that is all of them."""
    if not names:
        return ()
    wanted = set(names)
    if unknown := wanted.difference(model.outputs):
        raise InvalidArgumentError(f"unknown output {quote_all(sorted(unknown))}: expected {quote_all(model.outputs)}")
    return () if len(wanted) == len(model.outputs) else tuple([name for name in model.outputs if name in wanted])


def _convert(spec: TensorSpec, tensor: Tensor, stand_ins: Mapping[DType, DType]) -> Tensor:
    if stand_ins.get(spec.dtype) is not tensor.dtype:
        raise mismatch(spec, tensor)
    converted = cast_exactly(tensor, spec.dtype)
    if converted is None:
        raise InvalidArgumentError(
            f"input {quote(spec.name)}: expected {spec.dtype.name}, got {tensor.dtype.name} values that it cannot "
            f"hold exactly; convert them to {spec.dtype.name} before sending"
        )
    return converted


def mismatch(spec: TensorSpec, tensor: Tensor) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"input {quote(spec.name)}: expected {spec}, got {tensor.dtype.name} {list(tensor.shape)}"
    )
