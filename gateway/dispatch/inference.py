"""Turns a signature's tensors into a Triton request, and the response back into tensors.

tritongate_core/contract/shapes.py has the rules for the shapes that a Triton config cannot express.
"""

import math

from gateway.dispatch.context import TraceHeaders
from gateway.dispatch.services import ServedSignature
from gateway.dispatch.triton_pool import TritonPool
from tritongate_core.contract import shapes
from tritongate_core.contract.shapes import Envelope
from tritongate_core.errors import InternalError, InvalidArgumentError, InvalidTensorError, TooLargeError, quote
from tritongate_core.manifest import TensorSpec
from tritongate_core.tensor import STRING, DType, Tensor
from tritongate_core.wire import triton

Tensors = dict[str, Tensor]

_MAX_PADDING_BYTES = 64 << 20
_GRACE_SECONDS = 60  # How long past the service's deadline we wait for Triton before treating the call as hung.


class InferenceClient:
    def __init__(self, pool: TritonPool) -> None:
        self.pool = pool

    async def infer(
        self,
        signature: ServedSignature,
        inputs: Tensors,
        outputs: tuple[str, ...],
        rows: int,
        undeclared_shapes: bool,
        trace: TraceHeaders,
    ) -> Tensors:
        """`rows` is the inputs' `shared_rows`. `undeclared_shapes` says that an input does not fit its spec."""
        model = signature.model
        sent, envelope = _in_envelope(signature, inputs) if undeclared_shapes else to_triton(signature, inputs, rows)
        request = triton.encode_request(model.name, sent, outputs, envelope, model.stamp)
        timeout = model.manifest.policy.deadline_ms / 1000 + _GRACE_SECONDS
        response = await self.pool.infer(model, request, timeout, trace)
        return from_triton(signature, triton.decode_response(response), outputs, envelope)


def shared_rows(inputs: Tensors) -> int:
    """The row count that all inputs of a batched signature share, or 0 if they differ."""
    counts = {tensor.shape[0] for tensor in inputs.values()}
    return counts.pop() if len(counts) == 1 else 0


def to_triton(signature: ServedSignature, inputs: Tensors, rows: int) -> tuple[Tensors, Envelope]:
    """Return the tensors to send, and the envelope from which our backends restore their true shapes."""
    batched, envelope = signature.max_rows > 0, {}
    if batched and not rows:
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
    if rows and (signature.model.native or not signature.model.built_by_us or rows > signature.max_rows):
        counts = ", ".join(f"{tensor.shape[0]} for {quote(name)}" for name, tensor in inputs.items())
        raise InvalidArgumentError(f"expected the same number of rows in every input of a batched model, got {counts}")
    rows = max(rows, 1)
    padded = {}
    for name, (dtype, shape, data) in inputs.items():
        missing = _size_of_zeros(dtype, (rows - shape[0], *shape[1:]))
        if missing > _MAX_PADDING_BYTES:
            raise TooLargeError(f"input {quote(name)}: shape {list(shape)} is too wide; give all inputs equal rows")
        padded[name] = Tensor(dtype, (rows, *shape[1:]), b"".join((data, bytes(missing))))
    return padded


def from_triton(signature: ServedSignature, received: Tensors, names: tuple[str, ...], envelope: Envelope) -> Tensors:
    """Return the requested outputs in the signature's order, with the shapes that the client expects."""
    batched = signature.max_rows > 0
    shape_prefixed = only_padding = False
    if envelope:
        shape_prefixed = shapes.carries_values(envelope)
        # For an empty request, a backend that ignores the envelope returns an answer for the row of padding.
        only_padding = batched and not shape_prefixed and not any(shape[0] for shape in envelope.values())
    outputs = {}
    for name in names or signature.outputs:
        spec, tensor = signature.outputs[name], received.get(name)
        if tensor is None or tensor.dtype.triton != spec.dtype.triton:
            raise InternalError(
                f"Triton did not return output {quote(name)} as {spec.dtype.name}; build the model again"
            )
        if shape_prefixed:
            _, shape, data = shapes.split_shape(tensor)
        else:
            shape, data = shapes.received_shape(spec.shape, tensor.shape, batched=batched), tensor.data
        if only_padding:
            shape, data = (0, *shape[1:]), b""
        outputs[name] = Tensor(spec.dtype, shape, data)
    return outputs
