"""Reads real requests from the files that users keep them in."""

from __future__ import annotations

import base64
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from gateway.errors import CallError
from gateway.manifest import DEFAULT_SIGNATURE, Policy, TensorSpec
from gateway.wire import compression, eas, eas_onnx
from gateway.wire.generated import tf_serving_files_pb2
from gateway.wire.tensor import STRING, to_array
from model_repository_tools.backends.runner import Arrays
from model_repository_tools.errors import UserError
from model_repository_tools.sources.text import read_json

TF_SERVING_FILE = "tf_serving_warmup_requests"
_LARGEST = 256 << 20  # bytes
_MOST_RECORDS = 1000


@dataclass(frozen=True)
class Sample:
    signature: str
    """Empty if it is for any signature that it fits."""
    values: Mapping[str, Any]
    """By input name; the name is empty if the file gives none."""

    def arrays(self, specs: Sequence[TensorSpec]) -> Arrays:
        """The values as these inputs take them. Raises ValueError if they do not fit."""
        values = dict(self.values)
        if "" in values and len(specs) == 1:
            values[specs[0].name] = values.pop("")
        names = [spec.name for spec in specs if spec.name in values or not spec.optional]
        if set(names) != set(values):
            raise ValueError(f"it has the inputs {sorted(values)}, and the signature takes {names}")
        return {spec.name: _array(spec, values[spec.name]) for spec in specs if spec.name in values}


def _array(spec: TensorSpec, value: Any) -> Any:
    def as_bytes(item: Any) -> bytes:
        return (
            base64.b64decode(item["b64"])
            if isinstance(item, dict)
            else item.encode()
            if isinstance(item, str)
            else item + b""
        )

    try:
        array = np.asarray(value, dtype=spec.dtype.numpy)
        if spec.dtype is STRING:
            array = np.array([as_bytes(item) for item in array.flat], dtype=object).reshape(array.shape)
    except (ValueError, TypeError, KeyError, OverflowError):
        raise ValueError(f"input {spec.name!r} does not hold an array of {spec.dtype.name}") from None
    if not spec.fits(array.shape):
        raise ValueError(f"input {spec.name!r} has shape {list(array.shape)}, and the signature takes {spec}")
    return array


def read_samples(path: Path, policy: Policy, input_names: Sequence[str]) -> list[Sample]:
    """Raises UserError. The file's name decides its format; any other name means an EAS request body."""
    suffix = path.suffix.lower()
    try:
        if path.stat().st_size > _LARGEST:
            raise UserError(f"it is larger than the limit of {_LARGEST >> 20} MB")
        if path.name == TF_SERVING_FILE or suffix in (".tfrecord", ".tfrecords"):
            return _read_tf_serving(path)
        if suffix == ".json":
            return [_from_json(read_json(path, _LARGEST))]
        if suffix in (".npy", ".npz"):
            loaded = np.load(path, allow_pickle=False)
            return [Sample("", {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded))]
        if suffix == ".txt":
            raise UserError("it holds string requests, which only a custom processor understands")
        return [_from_eas(path.read_bytes(), policy, input_names)]
    except UserError:
        raise
    except (OSError, CallError) as error:
        raise UserError(getattr(error, "strerror", None) or str(error)) from None
    except Exception as error:  # Each library has errors of its own for a damaged file.
        raise UserError(f"it is damaged, or not what its name says ({type(error).__name__})") from None


def _from_eas(body: bytes, policy: Policy, input_names: Sequence[str]) -> Sample:
    if policy.decompressor:
        body = compression.unpack(policy.decompressor, body, _LARGEST)
    request = eas_onnx.decode_request(body, input_names) if policy.eas_body == "onnx" else eas.decode_request(body)
    return Sample(request.signature, {name: to_array(tensor) for name, tensor in request.inputs.items()})


def _from_json(value: Any) -> Sample:
    """A TensorFlow Serving REST request, or just the inputs by name."""
    signature = ""
    if isinstance(value, dict):
        signature = value.pop("signature_name", "")
        if list(value) == ["instances"]:
            value = value["instances"]
            if isinstance(value[0], dict) and "b64" not in value[0]:
                value = {name: [instance[name] for instance in value] for name in value[0]}
        elif list(value) == ["inputs"]:
            value = value["inputs"]
    return Sample(signature, value if isinstance(value, dict) and "b64" not in value else {"": value})


def _read_tf_serving(path: Path) -> list[Sample]:
    import tensorflow as tf
    from tensorflow.core.framework.tensor_pb2 import TensorProto

    def read(log: tf_serving_files_pb2.PredictionLog) -> Iterator[Sample]:
        kind = log.WhichOneof("log")
        if kind is None:
            return
        request = getattr(log, kind).request
        if kind == "predict_log":
            values = {name: tf.make_ndarray(TensorProto.FromString(data)) for name, data in request.inputs.items()}
        else:
            examples = getattr(request.input, request.input.WhichOneof("kind"))
            values = {"": [examples.context + example for example in examples.examples]}
        for task in request.tasks if kind == "multi_inference_log" else [request]:
            yield Sample(task.model_spec.signature_name or DEFAULT_SIGNATURE, values)

    records = islice(tf.compat.v1.io.tf_record_iterator(str(path)), _MOST_RECORDS)
    return [sample for record in records for sample in read(tf_serving_files_pb2.PredictionLog.FromString(record))]
