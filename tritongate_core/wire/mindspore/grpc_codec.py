"""Encodes and decodes MindSpore Serving's gRPC messages, for the gateway and the client."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tritongate_core.contract.rows import BYTES, STR, Failure
from tritongate_core.errors import InvalidArgumentError, InvalidTensorError
from tritongate_core.wire.generated import mindspore_pb2
from tritongate_core.wire.grpc_frames import parse
from tritongate_core.wire.mindspore.instances import Instance, Value, check_count, common_failure, validated

PREDICT = "/mindspore.serving.proto.MSService/Predict"

_NAMES = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64".split()
TYPES = dict(enumerate([*_NAMES, STR, BYTES], 1))
_NUMBERS = {name: number for number, name in TYPES.items()}
_NO_SHARED_MEMORY = (
    "shared-memory tensors are not supported; send the values in the request, and read them in the reply"
)


class ServableSpec(NamedTuple):
    name: str
    method: str
    version: int = 0
    """0 means the highest version."""


def read_spec(body: bytes) -> ServableSpec:
    spec = parse(mindspore_pb2.NamedRequest, body).servable_spec
    return ServableSpec(spec.name, spec.method_name, spec.version_number)


def decode_request(body: bytes, spec: ServableSpec, names: Sequence[str]) -> list[Instance]:
    """Only the inputs that the method takes are decoded and validated."""
    messages = parse(mindspore_pb2.PredictRequest, body).instances
    check_count(len(messages))
    instances = []
    for message in messages[:]:
        if message.output_buffers:
            raise InvalidArgumentError(_NO_SHARED_MEMORY)
        items, instance = message.items, {}
        for name in names:
            if name not in items:
                raise missing_input(name, spec)
            instance[name] = validated(name, _read_value(name, items[name]))
        instances.append(instance)
    return instances


def missing_input(name: str, spec: ServableSpec) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"Cannot find input {name} in instance input , servable {spec.name}, method {spec.method}"
    )


def _read_value(name: str, tensor: mindspore_pb2.Tensor) -> Value:
    kind = TYPES.get(tensor.dtype)
    if kind is None:
        raise InvalidTensorError(name, f"expected a number, bool, string or bytes, got type {tensor.dtype}")
    if tensor.HasField("shm_data"):
        raise InvalidTensorError(name, _NO_SHARED_MEMORY)
    shape = tuple(tensor.shape.dims[:])
    if kind not in (STR, BYTES):
        return Value(kind, shape, tensor.data)
    if len(tensor.bytes_val) != 1:
        raise InvalidTensorError(name, f"expected one value in bytes_val, got {len(tensor.bytes_val)}")
    return Value(kind, shape, tensor.bytes_val[0])


def _write_instance(message: mindspore_pb2.Instance, instance: Mapping[str, Value]) -> None:
    for name, (kind, shape, data) in instance.items():
        tensor = message.items[name]
        tensor.dtype = _NUMBERS[kind]
        tensor.shape.SetInParent()
        if shape:
            tensor.shape.dims.extend(shape)
        if kind in (STR, BYTES):
            tensor.bytes_val.append(data)
        else:
            tensor.data = data


def _write_spec(message: mindspore_pb2.ServableSpec, spec: ServableSpec) -> None:
    message.name, message.method_name, message.version_number = spec


def encode_reply(spec: ServableSpec, answers: Sequence[Instance | Failure]) -> bytes:
    """For a rejected request, `answers` is a single Failure."""
    reply = mindspore_pb2.PredictReply()
    _write_spec(reply.servable_spec, spec)
    failures = [answer for answer in answers if isinstance(answer, Failure)]
    if failures and common_failure(answers):
        failures = failures[:1]
    else:
        for answer in answers:
            _write_instance(reply.instances.add(), {} if isinstance(answer, Failure) else answer)
        failures = failures and [answer if isinstance(answer, Failure) else Failure(0, "") for answer in answers]
    for code, text in failures:
        reply.error_msg.add(error_code=code, error_msg=text.encode(errors="replace"))
    return reply.SerializeToString()


def encode_request(spec: ServableSpec, instances: Sequence[Mapping[str, Value]]) -> bytes:
    request = mindspore_pb2.PredictRequest()
    _write_spec(request.servable_spec, spec)
    for instance in instances:
        _write_instance(request.instances.add(), instance)
    return request.SerializeToString()


def decode_reply(body: bytes) -> list[Instance | Failure] | Failure:
    """A single Failure means that the request was rejected, or that all instances had that error."""
    reply = mindspore_pb2.PredictReply.FromString(body)
    failures = [Failure(error.error_code, error.error_msg.decode(errors="replace")) for error in reply.error_msg]
    if failures and not reply.instances:
        return failures[0]
    failed = {index: failure for index, failure in enumerate(failures) if failure.code}
    return [
        failed.get(index) or {name: _read_value(name, tensor) for name, tensor in instance.items.items()}
        for index, instance in enumerate(reply.instances)
    ]
