"""Validates a request against its signature, which gives clearer errors than the graph would."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gateway.dispatch.services import ServedSignature
from tritongate_core.errors import InvalidArgumentError, InvalidTensorError, wrong_names
from tritongate_core.manifest import TensorSpec
from tritongate_core.strings import unpack_strings
from tritongate_core.tensor import STRING, DType, Tensor, cast_input, to_array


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
    for spec, fits in signature.input_checks:
        tensor = inputs.get(spec.name)
        if tensor is None:
            if spec.optional:
                continue
            raise _wrong_inputs(signature, inputs)
        if tensor.dtype is not spec.dtype:
            tensor = _convert(spec, tensor, tolerance.substitute_dtypes)
        if not fits[tensor.shape]:
            if not (tolerance.any_shape and signature.model.checks_own_shapes):
                raise mismatch(spec, tensor)
            misfit = misfit or spec
        if spec.table_rows and (problem := spec.find_bad_id(to_array(tensor))):
            raise InvalidTensorError(spec.name, problem)
        checked[spec.name] = tensor
    if len(checked) != len(inputs):
        raise _wrong_inputs(signature, inputs)
    for name in signature.model.never_empty:
        if name in checked and 0 in checked[name].shape:
            raise InvalidTensorError(
                name,
                f"expected at least one value, got shape {list(checked[name].shape)}; "
                "ONNX Runtime's LSTM, GRU, RNN and Einsum cannot take an empty tensor",
            )
    return checked, misfit


def refuse_nul(inputs: Mapping[str, Tensor]) -> None:
    for name, tensor in inputs.items():
        if tensor.dtype is STRING and b"\0" in b"".join(unpack_strings(tensor.data)):
            raise InvalidTensorError(
                name,
                "a string holds a NUL byte, at which Triton's native ONNX backend would cut it; "
                "remove it, or serve this model with Tritongate's backend",
            )


def check_outputs(signature: ServedSignature, names: Sequence[str]) -> tuple[str, ...]:
    """Return the requested outputs, once each and in the signature's order; empty if that is all of them."""
    if not names:
        return ()
    wanted, known = set(names), signature.outputs
    if not wanted <= known.keys():
        raise wrong_names("output", dict.fromkeys(names), known)
    return () if len(wanted) == len(known) else tuple([name for name in known if name in wanted])


def _wrong_inputs(signature: ServedSignature, inputs: Mapping[str, Tensor]) -> InvalidArgumentError:
    return wrong_names("input", inputs, signature.inputs, signature.required_inputs)


def _convert(spec: TensorSpec, tensor: Tensor, substitute_dtypes: Mapping[DType, DType]) -> Tensor:
    if substitute_dtypes.get(spec.dtype) is not tensor.dtype:
        raise mismatch(spec, tensor)
    return Tensor(spec.dtype, tensor.shape, cast_input(spec.name, to_array(tensor), spec.dtype))


def mismatch(spec: TensorSpec, tensor: Tensor) -> InvalidArgumentError:
    return InvalidTensorError(spec.name, f"expected {spec}, got {tensor.dtype.name} {list(tensor.shape)}")
