"""TensorFlow Serving's gRPC messages, in both directions."""

import functools
from collections.abc import Mapping, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from tritongate_core.errors import InvalidArgumentError
from tritongate_core.manifest import DEFAULT_SIGNATURE
from tritongate_core.tensor import STRING, Arrays, Buffer, Tensor, check_names, element_count, size_of
from tritongate_core.wire import tensor_proto
from tritongate_core.wire.generated import tf_serving_pb2
from tritongate_core.wire.grpc_frames import parse
from tritongate_core.wire.known_layouts import MAX_FIXED_BYTES, KnownRequests
from tritongate_core.wire.varints import prefix

_MAX_LEARNED_BYTES = 64 << 10  # For a longer request, parsing is a small part of the work.
_MAX_CACHED_SPEC = 512  # bytes
_MAX_FILLED = 16 << 20  # bytes that a reply may leave out, to be filled in with its last value
_MALFORMED_TENSOR = "a tensor in the message is not valid protobuf"
_MAX_EXPANSION = 8  # bytes in memory for one byte on the wire


class ModelSpec(NamedTuple):
    """Which service, version and signature a call is for."""

    name: str
    signature: str = ""
    version: int | None = None
    label: str | None = None

    @staticmethod
    def of(message: tf_serving_pb2.ModelSpec) -> "ModelSpec":
        version = message.version.value if message.HasField("version") else None
        label = message.version_label if message.HasField("version_label") else None
        return ModelSpec(message.name, message.signature_name, version, label)

    def as_message(self) -> tf_serving_pb2.ModelSpec:
        message = tf_serving_pb2.ModelSpec(name=self.name, signature_name=self.signature, version_label=self.label)
        if self.version is not None:
            message.version.value = self.version
        return message


_known_requests = KnownRequests[tuple[ModelSpec, tuple[str, ...]]]()


class TfServingRequest:
    """A PredictRequest. Its tensors are decoded only on demand, once the caller has been admitted."""

    __slots__ = ("_body", "_known_inputs", "_tensors", "output_filter", "spec")

    def __init__(self, body: bytes) -> None:
        self._known_inputs, self._tensors, self._body = None, {}, b""
        if known := _known_requests.read(body, _spec_size(body)):
            (self.spec, self.output_filter), self._known_inputs = known
            return
        message = parse(tf_serving_pb2.PackedRequest, body)
        check_names(len(message.inputs), len(message.output_filter))
        self.spec, self.output_filter = _read_spec(message.model_spec), tuple(message.output_filter[:])
        self._tensors = tensor_proto.by_name(message.inputs)
        if len(body) <= _MAX_LEARNED_BYTES:
            self._body = body

    def expansion(self) -> tuple[int, int]:
        """About how many bytes its inputs have once they fill their shapes, and how many strings that handles."""
        try:
            return tensor_proto.expansion(self._tensors)
        except DecodeError:
            raise InvalidArgumentError(_MALFORMED_TENSOR) from None

    def inputs(self, limit: int) -> dict[str, Tensor]:
        """Refuses to make more than `limit` bytes."""
        if self._known_inputs is not None:
            return self._known_inputs
        inputs = _decode_tensors(self._tensors, limit)
        if self._body and len(self._body) - size_of(inputs) <= MAX_FIXED_BYTES:  # Writing it would cache its names.
            self._learn_layout(inputs)
        return inputs

    def _learn_layout(self, inputs: Mapping[str, Tensor]) -> None:
        """Clients put values either in the typed fields or in tensor_content. Only the way that fits is learned."""
        dtypes, rest = {tensor.dtype for tensor in inputs.values()}, (self.spec, self.output_filter)
        for typed, raw in ((True, tensor_proto.RAW_IN_TYPED_FIELD), (False, tensor_proto.RAW_IN_CONTENT)):
            if dtypes <= raw:
                pieces = _request_pieces(self.spec, inputs, self.output_filter, typed)
                _known_requests.learn(self._body, pieces, rest, inputs, _spec_size(self._body))


def _spec_size(body: bytes) -> int:
    """Of the field with which a request starts, if that is short. It tells one service's requests from another's."""
    return 2 + int.from_bytes(body[1:2])


class ExamplesRequest(NamedTuple):
    """A request of Classify, Regress or MultiInference."""

    spec: ModelSpec
    tasks: list[tuple[ModelSpec, str]]
    """MultiInference's, each with its method name."""
    examples: tuple[bytes, Sequence[bytes]]
    """The context and the serialized tf.Examples. The graph is fed each example with the context before it."""


def read_examples_request(kind: type[Any], body: bytes) -> ExamplesRequest:
    message = parse(kind, body)
    given = message.input
    listed = given.example_list_with_context if given.HasField("example_list_with_context") else given.example_list
    context, examples = given.example_list_with_context.context, listed.examples
    element_count("examples", (len(examples),), STRING)
    if kind is tf_serving_pb2.ExamplesRequest:
        return ExamplesRequest(ModelSpec.of(message.model_spec), [], (context, examples[:]))
    check_names(len(message.tasks))
    if not message.tasks:
        raise InvalidArgumentError("the request has no task; add one")
    tasks = [(ModelSpec.of(task.model_spec), task.method_name) for task in message.tasks]
    return ExamplesRequest(tasks[0][0], tasks, (context, examples[:]))


def decode_response(body: bytes, limit: int | None = None) -> tuple[ModelSpec, dict[str, Tensor]]:
    message = parse(tf_serving_pb2.PackedResponse, body)
    limit = _MAX_EXPANSION * len(body) + _MAX_FILLED if limit is None else limit
    return _read_spec(message.model_spec), _decode_tensors(tensor_proto.by_name(message.outputs), limit)


def decode_classify(body: bytes) -> Arrays:
    """Under the names of a classify signature's outputs, each of shape [examples, classes]."""
    return _classification(parse(tf_serving_pb2.ClassificationResponse, body).result)


def decode_regress(body: bytes) -> Arrays:
    """Under the name of a regress signature's output, of shape [examples]."""
    return _regression(parse(tf_serving_pb2.RegressionResponse, body).result)


def decode_multi_inference(body: bytes) -> list[Arrays]:
    """The outputs of each task, named as in `SIGNATURE/scores`."""
    tasks = []
    for task in parse(tf_serving_pb2.MultiInferenceResponse, body).results:
        classified = task.HasField("classification_result")
        outputs = _classification(task.classification_result) if classified else _regression(task.regression_result)
        signature = task.model_spec.signature_name or DEFAULT_SIGNATURE
        tasks.append({f"{signature}/{name}": array for name, array in outputs.items()})
    return tasks


def _classification(result: tf_serving_pb2.ClassificationResult) -> Arrays:
    rows = [row.classes[:] for row in result.classifications]
    if len(widths := set(map(len, rows))) > 1:
        raise InvalidArgumentError("expected the same number of classes for each example")
    classes, shape = list(chain.from_iterable(rows)), (len(rows), max(widths, default=0))
    return {
        "classes": np.fromiter(map(attrgetter("label"), classes), object, len(classes)).reshape(shape),
        "scores": np.fromiter(map(attrgetter("score"), classes), np.float32, len(classes)).reshape(shape),
    }


def _regression(result: tf_serving_pb2.RegressionResult) -> Arrays:
    return {"outputs": np.fromiter(map(attrgetter("value"), result.regressions), np.float32)}


def _read_spec(pieces: Sequence[bytes]) -> ModelSpec:
    packed = b"".join(pieces[:])
    return (_cached_spec if len(packed) < _MAX_CACHED_SPEC else _spec)(packed)


def _spec(packed: bytes) -> ModelSpec:
    return ModelSpec.of(parse(tf_serving_pb2.ModelSpec, packed))


_cached_spec = functools.lru_cache(maxsize=1024)(_spec)


def _decode_tensors(serialized: Mapping[str, bytes], limit: int) -> dict[str, Tensor]:
    try:
        return tensor_proto.decode(serialized, limit)
    except DecodeError:
        raise InvalidArgumentError(_MALFORMED_TENSOR) from None


def encode_request(spec: ModelSpec, inputs: Mapping[str, Tensor], output_filter: Sequence[str] = ()) -> bytes:
    return b"".join(_request_pieces(spec, inputs, output_filter, typed=False))


def _request_pieces(spec: ModelSpec, inputs: Mapping[str, Tensor], outputs: Sequence[str], typed: bool) -> list[Buffer]:
    """The bytes around the inputs' values and those values, in turn."""
    parts: list[Buffer] = []
    for name, tensor in inputs.items():
        parts += tensor_proto.encode_entry(2, name, tensor, typed=typed or tensor.dtype is STRING)
    first, *rest = *parts, tf_serving_pb2.PredictRequest(output_filter=outputs).SerializeToString()
    return [_spec_field(1, spec) + first, *rest]


def encode_response(spec: ModelSpec, outputs: Mapping[str, Tensor], typed: bool = True) -> bytes:
    parts: list[Buffer] = []
    for name, tensor in outputs.items():
        parts += tensor_proto.encode_entry(1, name, tensor, typed=typed)
    return b"".join([*parts, _spec_field(2, spec)])


@functools.lru_cache(maxsize=1024)
def _spec_field(field: int, spec: ModelSpec) -> bytes:
    packed = spec.as_message().SerializeToString()
    return prefix(field, len(packed)) + packed
