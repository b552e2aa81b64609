"""Between the shapes that clients use and those that a Triton config can express.

| The client's tensor                                  | Travels as                                        |
| a scalar                                             | [1]                                               |
| [N], on a batched model                              | [N, 1]                                            |
| of unknown rank                                      | flat; its shape goes in the envelope              |
| no rows, or rows unlike another input's, if batched  | padded with zeros; its shape goes in the envelope |
| of another shape than is declared                    | zeros; its shape and values go in the envelope    |
"""

from __future__ import annotations

import base64
import math
import struct
from collections.abc import Mapping

from gateway.dispatch.model import TritonModel
from tritongate_core.errors import InternalError, InvalidArgumentError, TooLargeError, quote
from tritongate_core.manifest import TensorSpec
from tritongate_core.tensor import STRING, Buffer, DType, Tensor
from tritongate_core.wire.triton import Envelope

_MOST_PADDING = 64 << 20  # bytes


class AsGiven(dict[str, Tensor]):
    """Inputs that do not have their declared shapes. What is known of the model's rows does not hold for them."""


def rows_of(inputs: Mapping[str, Tensor]) -> int:
    """The row count that all inputs of a batched model share, or 0 if they share none."""
    if type(inputs) is AsGiven:
        return 0
    rows = 0
    for tensor in inputs.values():
        if tensor.shape[0] != rows:
            if rows or not tensor.shape[0]:
                return 0
            rows = tensor.shape[0]
        elif not rows:
            return 0
    return rows


def to_triton(model: TritonModel, inputs: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], Envelope]:
    """Return the tensors to send, and the envelope: true shapes that our backends restore."""
    if type(inputs) is AsGiven:
        return to_triton(model, {name: _zeros(model.inputs[name]) for name in inputs})[0], {
            name: {"shape": shape, "b64": base64.b64encode(data).decode()} for name, (_, shape, data) in inputs.items()
        }
    if model.max_rows:
        envelope: Envelope = {}
        if not rows_of(inputs):
            envelope = {name: tensor.shape for name, tensor in inputs.items()}
            inputs = _pad(model, inputs)
        return {
            name: tensor if len(tensor.shape) > 1 else Tensor(tensor.dtype, (*tensor.shape, 1), tensor.data)
            for name, tensor in inputs.items()
        }, envelope
    sent, shapes = dict(inputs), {}
    for name, tensor in inputs.items():
        declared = model.inputs[name].shape
        if not declared and len(tensor.shape) != 1:
            sent[name] = Tensor(tensor.dtype, (math.prod(tensor.shape),), tensor.data)
            if declared is None:
                shapes[name] = tensor.shape
                if model.native:
                    raise InvalidArgumentError(
                        f"input {quote(name)}: expected rank 1, got shape {list(tensor.shape)}; Triton's native "
                        "backend cannot vary a tensor's rank, so serve this model with Tritongate's backends"
                    )
    return sent, shapes


def _zeros(spec: TensorSpec) -> Tensor:
    shape = tuple(max(size, 1) for size in spec.shape or (1,))
    return Tensor(spec.dtype, shape, bytes(_zero_bytes(spec.dtype, shape)))


def _zero_bytes(dtype: DType, shape: tuple[int, ...]) -> int:
    return math.prod(shape) * (4 if dtype is STRING else dtype.numpy.itemsize)


def _pad(model: TritonModel, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    rows = max((tensor.shape[0] for tensor in inputs.values()), default=0)
    if rows and (model.native or rows > model.max_rows or model.name == model.manifest.service):
        counts = ", ".join(f"{tensor.shape[0]} for {quote(name)}" for name, tensor in inputs.items())
        raise InvalidArgumentError(f"expected the same number of rows in every input of a batched model, got {counts}")
    rows = max(rows, 1)
    padded = {}
    for name, (dtype, shape, data) in inputs.items():
        missing = _zero_bytes(dtype, (rows - shape[0], *shape[1:]))
        if missing > _MOST_PADDING:
            raise TooLargeError(f"input {quote(name)}: shape {list(shape)} is too wide; give all inputs equal rows")
        padded[name] = Tensor(dtype, (rows, *shape[1:]), b"".join((data, bytes(missing))))
    return padded


def from_triton(
    model: TritonModel, received: Mapping[str, Tensor], names: tuple[str, ...], envelope: Envelope
) -> dict[str, Tensor]:
    """Return the outputs asked for, in the signature's order, as the client knows them."""
    as_given = no_rows = False
    if envelope:
        as_given = any(isinstance(entry, dict) for entry in envelope.values())
        # A backend that ignores the envelope answers for the row of padding as well.
        no_rows = bool(model.max_rows) and not as_given and not any(shape[0] for shape in envelope.values())
    outputs = {}
    for name in names or model.outputs:
        spec, tensor = model.outputs[name], received.get(name)
        if tensor is None or tensor.dtype.triton != spec.dtype.triton:
            raise InternalError(
                f"Triton did not return output {quote(name)} as {spec.dtype.name}; build the model again"
            )
        _, shape, data = tensor
        if as_given:
            shape, data = _unwrap(tensor)
        elif spec.shape == () and shape == (1,):
            shape = ()
        elif model.max_rows and spec.shape == (-1,):
            shape = shape[:1]
        if no_rows:
            shape, data = (0, *shape[1:]), b""
        outputs[name] = Tensor(spec.dtype, shape, data)
    return outputs


def _unwrap(tensor: Tensor) -> tuple[tuple[int, ...], Buffer]:
    """Triton relabels some outputs' shapes, so in the reply to such a call each output starts with its own."""
    start = 4 if tensor.dtype is STRING else 0
    (rank,) = struct.unpack_from("<q", tensor.data, start)
    return struct.unpack_from(f"<{rank}q", tensor.data, start + 8), tensor.data[start + 8 + 8 * rank :]
