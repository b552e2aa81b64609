"""TensorFlow Serving's warm-up file: a TFRecord file of PredictionLog messages."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tritongate_core.manifest import DEFAULT_SIGNATURE
from tritongate_core.request_files import tf_records
from tritongate_core.request_files.recording import RecordedRequest
from tritongate_core.request_files.sample import Sample
from tritongate_core.tensor import to_array
from tritongate_core.wire.generated import tf_serving_pb2
from tritongate_core.wire.generated.tf_serving_files_pb2 import PredictionLog
from tritongate_core.wire.tf_serving import grpc_codec

TF_SERVING_FILE = "tf_serving_warmup_requests"


def read_logs(data: bytes, limit: int) -> Iterator[Sample]:
    """A request's tensors may take up to `limit` bytes."""
    for record in tf_records.read_records(data):
        log = PredictionLog.FromString(record)
        if (kind := log.WhichOneof("log")) is None:
            continue
        body = getattr(log, kind).request
        if kind == "predict_log":
            request = grpc_codec.TfServingRequest(body)
            values = {name: to_array(tensor) for name, tensor in request.inputs(limit).items()}
            yield Sample(request.spec.signature or DEFAULT_SIGNATURE, values, tuple(request.output_filter))
        elif kind == "multi_inference_log":
            several = tf_serving_pb2.MultiInferenceRequest.FromString(body)
            yield from (_of_examples(task.model_spec, several.input) for task in several.tasks)
        else:
            one = tf_serving_pb2.ExamplesRequest.FromString(body)
            yield _of_examples(one.model_spec, one.input)


def _of_examples(spec: tf_serving_pb2.ModelSpec, given: tf_serving_pb2.Input) -> Sample:
    context, examples = grpc_codec.examples_of(given)
    values = np.array([context + example for example in examples], object)
    return Sample(spec.signature_name or DEFAULT_SIGNATURE, {"inputs": values})


def write_log(record: RecordedRequest) -> bytes:
    spec = grpc_codec.ModelSpec(record.service, record.signature)
    request = grpc_codec.encode_request(spec, record.inputs, record.output_filter)
    return tf_records.frame(PredictionLog(predict_log=PredictionLog.Log(request=request)).SerializeToString())
