"""Describes our gRPC services under the names that their clients know, for server reflection.

The messages in `proto` have packages of our own, and leave some fields as plain numbers or bytes. This module derives
the public description from them, so that the two cannot differ in a field's number.
"""

import functools
from typing import Any

from google.protobuf import any_pb2, descriptor_pb2, descriptor_pool, wrappers_pb2

from tritongate_core.wire import tensor_proto
from tritongate_core.wire.generated import health_pb2, mindspore_pb2, tf_serving_pb2

_TF, _SERVING, _MINDSPORE = "tensorflow.", "tensorflow.serving.", "mindspore.serving.proto."
_SIDES = ("Request", "Response")
SERVICES = {
    f"{_SERVING}PredictionService": {
        "Predict": ("PredictRequest", "PredictResponse"),
        "Classify": ("ClassificationRequest", "ClassificationResponse"),
        "Regress": ("RegressionRequest", "RegressionResponse"),
        "MultiInference": ("MultiInferenceRequest", "MultiInferenceResponse"),
        "GetModelMetadata": ("GetModelMetadataRequest", "GetModelMetadataResponse"),
    },
    f"{_SERVING}ModelService": {"GetModelStatus": ("GetModelStatusRequest", "GetModelStatusResponse")},
    f"{_MINDSPORE}MSService": {"Predict": ("PredictRequest", "PredictReply")},
    "grpc.health.v1.Health": {"Check": ("HealthCheckRequest", "HealthCheckResponse")},
}
"""Each call's request and response, by service."""

_IMPORTS = (any_pb2, wrappers_pb2)
_PACKAGES = ((tf_serving_pb2, _SERVING), (mindspore_pb2, _MINDSPORE), (health_pb2, "grpc.health.v1."))
_PUBLIC_NAMES = {
    **{name: [_TF + name] for name in ("TensorProto", "Feature", "Example", "SignatureDef", "TensorInfo")},
    **{name: [] for name in ("PackedTensor", "PackedRequest", "PackedResponse", "RawEntry", "NamedRequest")},
    "TensorShape": [f"{_TF}TensorShapeProto"],
    "ExamplesRequest": [f"{_SERVING}ClassificationRequest", f"{_SERVING}RegressionRequest"],
    **{f"{call}{side}": [f"{_SERVING}GetModel{call}{side}"] for call in ("Metadata", "Status") for side in _SIDES},
    **{f"Health{side}": [f"grpc.health.v1.HealthCheck{side}"] for side in _SIDES},
}
"""For each of our messages that does not just move to its protocol's package."""
_Field = descriptor_pb2.FieldDescriptorProto
_PUBLIC_TYPES = {
    "TensorProto.dtype": (_Field.TYPE_ENUM, ".tensorflow.DataType"),
    "TensorInfo.dtype": (_Field.TYPE_ENUM, ".tensorflow.DataType"),
    "ExampleList.examples": (_Field.TYPE_MESSAGE, ".tensorflow.Example"),
    "ExampleList.context": (_Field.TYPE_MESSAGE, ".tensorflow.Example"),
    "MetadataEntry.value": (_Field.TYPE_MESSAGE, ".google.protobuf.Any"),
    "Class.label": (_Field.TYPE_STRING, None),
}
"""For each field that we read as a number or as bytes."""


@functools.cache
def public_pool() -> Any:
    """One file for each package."""
    files: dict[str, descriptor_pb2.FileDescriptorProto] = {}
    imports = [descriptor_pb2.FileDescriptorProto.FromString(one.DESCRIPTOR.serialized_pb) for one in _IMPORTS]

    def file_of(full_name: str) -> descriptor_pb2.FileDescriptorProto:
        package = full_name.rpartition(".")[0]
        if package not in files:
            earlier = [file.name for file in (*imports, *files.values())]
            files[package] = descriptor_pb2.FileDescriptorProto(
                name=f"{package}.proto", package=package, syntax="proto3", dependency=earlier
            )
        return files[package]

    labels = {0: "DT_INVALID"} | {number: entry.label for number, entry in tensor_proto.BY_NUMBER.items()}
    values: Any = [{"name": label, "number": number} for number, label in labels.items()]
    file_of(f"{_TF}DataType").enum_type.add(name="DataType", value=values)
    for module, package in _PACKAGES:
        for message in descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb).message_type:
            for name in _PUBLIC_NAMES.get(message.name, [package + message.name]):
                _use_public_types(message, package)
                message.name = name.rpartition(".")[2]
                file_of(name).message_type.append(message)
    for name, calls in SERVICES.items():
        service = file_of(name).service.add(name=name.rpartition(".")[2])
        for call, (request, response) in calls.items():
            service.method.add(name=call, input_type=request, output_type=response)
    pool = descriptor_pool.DescriptorPool()
    for file in (*imports, *files.values()):
        pool.AddSerializedFile(file.SerializeToString())
    return pool


def _use_public_types(message: descriptor_pb2.DescriptorProto, package: str) -> None:
    for nested in message.nested_type:
        _use_public_types(nested, package)
    for field in message.field:
        if public := _PUBLIC_TYPES.get(f"{message.name}.{field.name}"):
            field.MergeFrom(_Field(type=public[0], type_name=public[1]))
        elif field.type_name.startswith(".tritongate."):
            outer, *inner = field.type_name.split(".")[3:]
            field.type_name = ".".join(["", _PUBLIC_NAMES.get(outer, [package + outer])[0], *inner])
