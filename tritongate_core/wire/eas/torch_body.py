"""The body of EAS's PyTorch processor: tf_body's arrays, given by position or by name, and no signature."""

from collections.abc import Iterable, Mapping, Sequence

from google.protobuf.message import DecodeError

from tritongate_core.errors import InvalidArgumentError, InvalidTensorError, quote
from tritongate_core.tensor import DTYPES, Buffer, Tensor, check_names
from tritongate_core.wire import tensor_proto, varints
from tritongate_core.wire.eas import EasRequest, name_at, position_of, tf_body
from tritongate_core.wire.generated import eas_pb2

DTYPES_CARRIED = frozenset(DTYPES.values()) - {DTYPES["bool"]}  # Its arrays have no field for bools.
_LIST_FIELD, _INPUT_MAP_FIELD, _OUTPUT_MAP_FIELD = 1, 3, 2


def decode_request(body: bytes, input_names: Sequence[str] = (), output_names: Sequence[str] = ()) -> EasRequest:
    try:
        return _decode(body, input_names, output_names)
    except DecodeError:
        raise InvalidArgumentError(f"the body ({len(body)} bytes) is not a valid TorchRequest") from None


def _decode(body: bytes, input_names: Sequence[str], output_names: Sequence[str]) -> EasRequest:
    message = eas_pb2.PackedTorchRequest.FromString(body)
    check_names(len(message.inputs) + len(message.map_inputs), len(message.output_filter))
    # The SDK fills each position that its caller skipped with an empty array.
    arrays = {name_at(position, input_names): array for position, array in enumerate(message.inputs[:]) if array}
    named = tensor_proto.by_name(message.map_inputs)
    if twice := arrays.keys() & named.keys():
        raise InvalidTensorError(min(twice), "expected once, got it both by position and by name")
    inputs = tf_body.decode_arrays(arrays | named)
    positions = message.output_filter[:]
    if len(set(positions)) < len(positions):
        raise InvalidArgumentError("output_filter lists an output twice; list each once")
    if output_names and (unknown := [one for one in positions if not 0 <= one < len(output_names)]):
        raise InvalidArgumentError(f"expected output_filter from 0 to {len(output_names) - 1}, got {unknown[0]}")
    output_filter = tuple(name_at(position, output_names) for position in positions)
    return EasRequest("", inputs, output_filter, named_reply=bool(named))


def encode_response(outputs: Mapping[str, Tensor], request: EasRequest) -> bytes:
    """Nothing says whether a caller that names its inputs reads outputs by position or by name, so it gets both."""
    parts: list[Buffer] = []
    for name in request.output_filter or outputs:
        head, values = _encode_array("output", name, outputs[name])
        parts += _list_entry(head, values)
        if request.named_reply:
            parts += (varints.map_entry_head(_OUTPUT_MAP_FIELD, name, head, len(values)), values)
    return b"".join(parts)


def encode_request(request: EasRequest) -> bytes:
    parts: list[Buffer] = []
    listed: dict[int, tuple[bytes, Buffer]] = {}
    for name, tensor in request.inputs.items():
        head, values = _encode_array("input", name, tensor)
        if (position := position_of(name)) is None:
            parts += (varints.map_entry_head(_INPUT_MAP_FIELD, name, head, len(values)), values)
        else:
            listed[position] = head, values
    for position in range(max(listed, default=-1) + 1):
        parts += _list_entry(*listed.get(position, (b"", b"")))
    parts.append(eas_pb2.TorchRequest(output_filter=_positions(request.output_filter)).SerializeToString())
    return b"".join(parts)


def decode_response(body: bytes, output_filter: Sequence[str] = ()) -> dict[str, Tensor]:
    """By name if the reply has names, unless the request's filter asked by position."""
    try:
        message = eas_pb2.TorchResponse.FromString(body)
        positions = _positions(output_filter)
        if message.map_outputs and not positions:
            return tf_body.decode_ordinary_arrays(sorted(message.map_outputs.items()))
        if positions and len(positions) != len(message.outputs):
            raise InvalidArgumentError(f"expected the filter's {len(positions)} outputs, got {len(message.outputs)}")
        names = map(name_at, positions or range(len(message.outputs)))
        return tf_body.decode_ordinary_arrays(zip(names, message.outputs, strict=True))
    except DecodeError:
        raise InvalidArgumentError(f"the body ({len(body)} bytes) is not a valid TorchResponse") from None


def _positions(output_filter: Iterable[str]) -> list[int]:
    """The filter as it is sent. If it has a name, every output is asked for, and the caller picks from the reply."""
    positions = list(map(position_of, output_filter))
    return [] if None in positions else [position for position in positions if position is not None]


def _encode_array(role: str, name: str, tensor: Tensor) -> tuple[bytes, Buffer]:
    if tensor.dtype not in DTYPES_CARRIED:
        raise InvalidArgumentError(f"{role} {quote(name)} is {tensor.dtype.name}, which a Torch body cannot carry")
    return tf_body.encode_array(role, name, tensor)


def _list_entry(head: bytes, values: Buffer) -> tuple[bytes, Buffer]:
    return varints.prefix(_LIST_FIELD, len(head) + len(values)) + head, values
