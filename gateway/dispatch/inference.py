"""Turns a signature's tensors into a Triton request, and the response back into tensors.

A packed model gets them all as one tensor of bytes, in their true shapes. Any other model gets named tensors, under the
rules in tritongate_core/contract/shapes.py for the shapes that a Triton config cannot express.
"""

import math
import time
from collections.abc import Mapping
from typing import NamedTuple

from gateway.dispatch.context import TraceHeaders
from gateway.dispatch.offload import offload, work_on
from gateway.dispatch.services import ServedSignature
from gateway.dispatch.triton_pool import ReplicaPin, TritonPool
from tritongate_core.contract import shapes
from tritongate_core.contract.packed import PackedCall
from tritongate_core.contract.shapes import Envelope
from tritongate_core.errors import InternalError, InvalidArgumentError, InvalidTensorError, TooLargeError, quote
from tritongate_core.manifest import TensorSpec
from tritongate_core.strings import ProtoStrings
from tritongate_core.tensor import STRING, DType, Tensor, raw_bytes
from tritongate_core.wire import triton

Tensors = dict[str, Tensor]

_MAX_PADDING_BYTES = 64 << 20
_GRACE_SECONDS = 60  # How long past the service's deadline we wait for Triton before treating the call as hung.


class InferenceResult(NamedTuple):
    outputs: Tensors
    seconds: float
    """The framework's time if the backend reports it, else the round trip's."""
    concurrency: int = 1
    """How many calls one model instance runs at once."""


async def infer(
    pool: TritonPool,
    signature: ServedSignature,
    inputs: Tensors,
    size: int,
    outputs: tuple[str, ...],
    rows: int,
    undeclared_shapes: bool,
    trace: TraceHeaders,
    pin: ReplicaPin | None,
) -> InferenceResult:
    """`size` and `rows` are the inputs' `size_of` and `shared_rows`.

    `undeclared_shapes` says that an input does not fit its spec.
    """
    model = signature.model
    timeout = model.manifest.policy.deadline_ms / 1000 + _GRACE_SECONDS
    if model.manifest.packed:
        call = PackedCall(next(iter(signature.names)), inputs, outputs, rows)
        batch_rows = rows or model.undelayed_rows
        request = await offload(size, 0, triton.encode_packed_request, model.name, call, batch_rows, model.stamp)
        response = await pool.infer(model, request, timeout, trace, pin)
        reply = await offload(len(response), 0, triton.decode_packed_response, response)
        return InferenceResult(_requested(signature, reply.outputs, outputs), reply.seconds, reply.concurrency)
    if strings := {name: tensor for name, tensor in inputs.items() if isinstance(tensor.data, ProtoStrings)}:
        inputs = inputs | await offload(*work_on(strings), _in_tritons_layout, strings)
    sent, envelope = _in_envelope(signature, inputs) if undeclared_shapes else to_triton(signature, inputs, rows)
    request = await offload(size, 0, triton.encode_request, model.name, sent, outputs, envelope, model.stamp)
    started = time.monotonic()
    response = await pool.infer(model, request, timeout, trace, pin)
    seconds = time.monotonic() - started
    received = await offload(len(response), 0, triton.decode_response, response)
    return InferenceResult(from_triton(signature, received, outputs, envelope), seconds)


def _in_tritons_layout(tensors: Tensors) -> Tensors:
    return {name: tensor._replace(data=raw_bytes(tensor.data)) for name, tensor in tensors.items()}


def shared_rows(inputs: Tensors) -> int:
    """The row count that all inputs of a batched signature share, or 0 if they differ."""
    rows = None
    for tensor in inputs.values():
        if rows is None:
            rows = tensor.shape[0]
        elif tensor.shape[0] != rows:
            return 0
    return rows or 0


def to_triton(signature: ServedSignature, inputs: Tensors, rows: int) -> tuple[Tensors, Envelope]:
    """Return the tensors to send, and the envelope from which our backends restore their true shapes."""
    batched, envelope = signature.max_rows > 0, {}
    if batched and not rows:
        if signature.model.runs_our_backend and max(tensor.shape[0] for tensor in inputs.values()) > signature.max_rows:
            return _in_envelope(signature, inputs)  # Padding to a common row count would exceed the batch size.
        envelope = {name: tensor.shape for name, tensor in inputs.items()}
        inputs = _pad(signature, inputs)
    sent = dict(inputs)
    for name, (dtype, shape, data) in inputs.items():
        declared = signature.inputs[name].shape
        if (sent_shape := shapes.sent_shape(declared, shape, batched=batched)) != shape:
            sent[name] = Tensor(dtype, sent_shape, data)
            if declared is None:
                envelope[name] = shape
                if signature.model.native:
                    raise InvalidTensorError(
                        name,
                        f"expected rank 1, got shape {list(shape)}; Triton's native "
                        "backend cannot vary a tensor's rank, so serve this model with Tritongate's backends",
                    )
    return sent, envelope


def _in_envelope(signature: ServedSignature, inputs: Tensors) -> tuple[Tensors, Envelope]:
    """Triton refuses undeclared shapes, so it gets zeros of the declared ones, and the envelope gets the values."""
    zeros = {name: _zeros(signature.inputs[name]) for name in inputs}
    envelope = {name: shapes.entry_with_values(tensor) for name, tensor in inputs.items()}
    return to_triton(signature, zeros, shared_rows(zeros))[0], envelope


def _zeros(spec: TensorSpec) -> Tensor:
    shape = tuple(max(size, 1) for size in spec.shape or (1,))
    return Tensor(spec.dtype, shape, bytes(_size_of_zeros(spec.dtype, shape)))


def _size_of_zeros(dtype: DType, shape: tuple[int, ...]) -> int:
    return math.prod(shape) * (4 if dtype is STRING else dtype.numpy.itemsize)


def _pad(signature: ServedSignature, inputs: Tensors) -> Tensors:
    """Triton needs every input of a batched model to have the same number of rows, and at least one."""
    rows = max((tensor.shape[0] for tensor in inputs.values()), default=0)
    if rows and not signature.model.runs_our_backend:
        counts = ", ".join(f"{tensor.shape[0]} for {quote(name)}" for name, tensor in inputs.items())
        raise InvalidArgumentError(f"expected the same number of rows in every input of a batched model, got {counts}")
    rows = max(rows, 1)
    padded = {}
    for name, (dtype, shape, data) in inputs.items():
        missing = _size_of_zeros(dtype, (rows - shape[0], *shape[1:]))
        if missing > _MAX_PADDING_BYTES:
            raise TooLargeError(f"input {quote(name)}: shape {list(shape)} is too wide; give all inputs equal rows")
        padded[name] = Tensor(dtype, (rows, *shape[1:]), b"".join((raw_bytes(data), bytes(missing))))
    return padded


def from_triton(signature: ServedSignature, received: Tensors, names: tuple[str, ...], envelope: Envelope) -> Tensors:
    """Return the requested outputs in the signature's order, with the shapes that the client expects."""
    batched = signature.max_rows > 0
    shape_prefixed = only_padding = False
    if envelope:
        shape_prefixed = shapes.carries_values(envelope)
        # For an empty request, a backend that ignores the envelope returns an answer for the row of padding.
        only_padding = batched and not shape_prefixed and not any(shape[0] for shape in envelope.values())
    outputs = _requested(signature, received, names)
    for name, tensor in outputs.items():
        if shape_prefixed:
            _, shape, data = shapes.split_shape(tensor)
        else:
            shape = shapes.received_shape(signature.outputs[name].shape, tensor.shape, batched=batched)
            data = tensor.data
        if only_padding:
            shape, data = (0, *shape[1:]), b""
        outputs[name] = Tensor(tensor.dtype, shape, data)
    return outputs


def _requested(signature: ServedSignature, received: Mapping[str, Tensor], names: tuple[str, ...]) -> Tensors:
    """Give each output its declared type again, if it travelled as another because Triton lacks that type."""
    outputs = {}
    for name in names or signature.outputs:
        dtype, tensor = signature.outputs[name].dtype, received.get(name)
        if tensor is None or tensor.dtype.triton != dtype.triton:
            raise InternalError(f"Triton did not return output {quote(name)} as {dtype.name}; build the model again")
        outputs[name] = tensor if tensor.dtype is dtype else Tensor(dtype, tensor.shape, tensor.data)
    return outputs
