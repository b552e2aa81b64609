"""Tensors to Triton's ModelInferRequest, and its ModelInferResponse back to tensors."""

import functools
import json
from collections.abc import Mapping

from tritonclient.grpc import service_pb2

from tritongate_core.contract import packed
from tritongate_core.contract.parameters import ENVELOPE, STAMP
from tritongate_core.contract.shapes import Envelope
from tritongate_core.tensor import DTYPES, TRITON_DTYPES, Buffer, DType, Tensor, raw_bytes
from tritongate_core.wire.varints import prefix

MODEL_INFER = "/inference.GRPCInferenceService/ModelInfer"
_RAW_INPUT_CONTENTS = 7


def encode_request(
    model: str, inputs: Mapping[str, Tensor], outputs: tuple[str, ...], envelope: Envelope, stamp: str = ""
) -> bytes:
    """The values are appended to the serialized head, so they are copied once."""
    described = tuple([(name, dtype, shape) for name, (dtype, shape, _) in inputs.items()])
    parts: list[Buffer] = [_head(model, stamp, described, outputs)]
    if envelope:
        parameters = {ENVELOPE: service_pb2.InferParameter(string_param=json.dumps(envelope))}
        parts.append(service_pb2.ModelInferRequest(parameters=parameters).SerializeToString())
    for tensor in inputs.values():
        data = raw_bytes(tensor.data)
        parts += (prefix(_RAW_INPUT_CONTENTS, len(data)), data)
    return b"".join(parts)


def encode_packed_request(model: str, call: packed.PackedCall, batch_rows: int, stamp: str) -> bytes:
    """The bytes are shaped as `batch_rows` rows, because Triton's dynamic batcher counts a batch in rows."""
    parts = packed.encode_call(call)
    size = sum(map(len, parts))
    width = -(-size // batch_rows)
    head = _head(model, stamp, ((packed.INPUT, DTYPES["uint8"], (batch_rows, width)),), ())
    return b"".join([head, prefix(_RAW_INPUT_CONTENTS, batch_rows * width), *parts, bytes(batch_rows * width - size)])


def decode_packed_response(body: bytes) -> packed.PackedReply:
    return packed.decode_reply(service_pb2.ModelInferResponse.FromString(body).raw_output_contents[0])


@functools.lru_cache(maxsize=1024)
def _head(
    model: str, stamp: str, inputs: tuple[tuple[str, DType, tuple[int, ...]], ...], outputs: tuple[str, ...]
) -> bytes:
    request = service_pb2.ModelInferRequest(model_name=model)
    for name, dtype, shape in inputs:
        request.inputs.add(name=name, datatype=dtype.triton, shape=shape)
    for name in outputs:
        request.outputs.add(name=name)
    if stamp:
        request.parameters[STAMP].string_param = stamp
    head: bytes = request.SerializeToString()
    return head


def decode_response(body: bytes) -> dict[str, Tensor]:
    response = service_pb2.ModelInferResponse.FromString(body)
    return {
        output.name: Tensor(TRITON_DTYPES[output.datatype], tuple(output.shape[:]), data)
        for output, data in zip(response.outputs[:], response.raw_output_contents[:], strict=True)
    }
