"""TensorFlow Serving's warm-up file: a TFRecord file of PredictionLog messages."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gateway.manifest import DEFAULT_SIGNATURE
from gateway.wire import tf_serving
from gateway.wire.generated import tf_serving_pb2
from gateway.wire.generated.tf_serving_files_pb2 import PredictionLog
from gateway.wire.recording import Record
from gateway.wire.tensor import to_array
from model_repository_tools.samples import tf_records
from model_repository_tools.samples.sample import Sample

TF_SERVING_FILE = "tf_serving_warmup_requests"


def read_logs(data: bytes, limit: int) -> Iterator[Sample]:
    """A request's tensors may take up to `limit` bytes."""
    for record in tf_records.read_records(data):
        log = PredictionLog.FromString(record)
        if (kind := log.WhichOneof("log")) is None:
            continue
        body = getattr(log, kind).request
        if kind == "predict_log":
            request = tf_serving.Request(body)
            values = {name: to_array(tensor) for name, tensor in request.inputs(limit).items()}
            yield Sample(request.spec.signature or DEFAULT_SIGNATURE, values, tuple(request.output_filter))
        elif kind == "multi_inference_log":
            several = tf_serving_pb2.MultiInferenceRequest.FromString(body)
            yield from (_of_examples(task.model_spec, several.input) for task in several.tasks)
        else:
            one = tf_serving_pb2.ExamplesRequest.FromString(body)
            yield _of_examples(one.model_spec, one.input)


def _of_examples(spec: tf_serving_pb2.ModelSpec, given: tf_serving_pb2.Input) -> Sample:
    context, examples = tf_serving.examples_of(given)
    values = np.array([context + example for example in examples], object)
    return Sample(spec.signature_name or DEFAULT_SIGNATURE, {"inputs": values})


def write_log(record: Record) -> bytes:
    spec = tf_serving.Spec(record.service, record.signature)
    request = tf_serving.encode_request(spec, record.inputs, record.output_filter)
    return tf_records.frame(PredictionLog(predict_log=PredictionLog.Log(request=request)).SerializeToString())
