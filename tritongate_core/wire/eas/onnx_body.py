"""The body of EAS's ONNX processor: a list of named tensors, in both directions."""

from collections.abc import Mapping, Sequence

from google.protobuf.message import DecodeError

from tritongate_core.errors import InvalidArgumentError, InvalidTensorError, quote
from tritongate_core.tensor import DTYPES, Tensor, check_names, element_count
from tritongate_core.wire.eas import EasRequest, name_at
from tritongate_core.wire.generated import eas_pb2

_NAMES = {1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64"}
_NAMES |= {10: "float16", 11: "float64", 12: "uint32", 13: "uint64"}
NUMBERS = {DTYPES[name]: number for number, name in _NAMES.items()}


def decode_request(body: bytes, input_names: Sequence[str]) -> EasRequest:
    """A tensor without a name is the input at its position."""
    try:
        tensors = eas_pb2.OnnxData.FromString(body).tensors
    except DecodeError:
        raise InvalidArgumentError(f"the body ({len(body)} bytes) is not a valid OnnxRequest") from None
    check_names(len(tensors))
    inputs: dict[str, Tensor] = {}
    for position, tensor in enumerate(tensors):
        name = tensor.name or name_at(position, input_names)
        if name in inputs:
            raise InvalidTensorError(name, "expected once, got it twice")
        if tensor.data_type not in _NAMES:
            raise InvalidTensorError(name, f"expected a numeric data_type, got {tensor.data_type}")
        dtype, shape, data = DTYPES[_NAMES[tensor.data_type]], tuple(tensor.dims), tensor.raw_data
        expected = element_count(name, shape) * dtype.numpy.itemsize
        if len(data) != expected:
            raise InvalidTensorError(
                name, f"expected {expected} bytes for {dtype.name} of shape {list(shape)}, got {len(data)}"
            )
        inputs[name] = Tensor(dtype, shape, data)
    return EasRequest("", inputs, ())


def encode_response(outputs: Mapping[str, Tensor], _request: EasRequest | None = None) -> bytes:
    """The SDK reads outputs by position, so their order is kept."""
    message = eas_pb2.OnnxData()
    for position, (name, (dtype, shape, data)) in enumerate(outputs.items()):
        if dtype not in NUMBERS:
            raise InvalidArgumentError(
                f"output {quote(name)} is {dtype.name}, which an ONNX body cannot carry; "
                "build the service with eas_body: tensorflow"
            )
        written = "" if name == name_at(position) else name
        message.tensors.add(name=written, dims=shape, data_type=NUMBERS[dtype], raw_data=bytes(data))
    return message.SerializeToString()


def encode_request(inputs: Mapping[str, Tensor]) -> bytes:
    for name, tensor in inputs.items():
        if tensor.dtype not in NUMBERS:
            raise InvalidArgumentError(f"input {quote(name)} is {tensor.dtype.name}, which an ONNX body cannot carry")
    return encode_response(inputs)


def decode_response(body: bytes) -> dict[str, Tensor]:
    """A tensor without a name is called by its position, as in `#0`."""
    return dict(decode_request(body, ()).inputs)
