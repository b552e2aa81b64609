"""TensorFlow Serving's warm-up file: a TFRecord file of PredictionLog messages.

A TFRecord is an 8-byte length, the length's checksum, the data, and the data's checksum.
"""

import struct
from collections.abc import Iterator

import google_crc32c
import numpy as np

from tritongate_core.errors import UserError
from tritongate_core.manifest import DEFAULT_SIGNATURE
from tritongate_core.request_files.recording import RecordedRequest
from tritongate_core.request_files.sample import Sample
from tritongate_core.tensor import to_array
from tritongate_core.wire.generated.tf_serving_files_pb2 import PredictionLog
from tritongate_core.wire.generated.tf_serving_pb2 import ExamplesRequest, MultiInferenceRequest
from tritongate_core.wire.tf_serving import grpc_codec

TF_SERVING_FILE = "tf_serving_warmup_requests"
_HEADER_BYTES = 12


def read_logs(data: bytes, limit: int) -> Iterator[Sample]:
    """`limit` caps the bytes of each request's decoded tensors."""
    for record in _read_records(data):
        log = PredictionLog.FromString(record)
        if (kind := log.WhichOneof("log")) is None:
            continue
        body = getattr(log, kind).request
        if kind == "predict_log":
            request = grpc_codec.TfServingRequest(body)
            values = {name: to_array(tensor) for name, tensor in request.inputs(limit).items()}
            yield Sample(request.spec.signature or DEFAULT_SIGNATURE, values, tuple(request.output_filter))
        else:
            schema = MultiInferenceRequest if kind == "multi_inference_log" else ExamplesRequest
            spec, tasks, (context, examples) = grpc_codec.read_examples_request(schema, body)
            inputs = np.array([context + example for example in examples], object)
            for called in [task for task, _ in tasks] or [spec]:
                yield Sample(called.signature or DEFAULT_SIGNATURE, {"inputs": inputs})


def write_log(record: RecordedRequest) -> bytes:
    spec = grpc_codec.ModelSpec(record.service, record.signature)
    request = grpc_codec.encode_request(spec, record.inputs, record.output_filter)
    return frame(PredictionLog(predict_log=PredictionLog.Log(request=request)).SerializeToString())


def _read_records(data: bytes) -> Iterator[bytes]:
    position = 0
    while position < len(data):
        length, checksum = data[position : position + 8], data[position + 8 : position + _HEADER_BYTES]
        start = position + _HEADER_BYTES
        stop = start + int.from_bytes(length, "little")
        if checksum != _checksum(length) or data[stop : stop + 4] != _checksum(data[start:stop]):
            raise UserError(f"it is damaged at byte {position}, or not an uncompressed TFRecord file; write it again")
        yield data[start:stop]
        position = stop + 4


def frame(record: bytes) -> bytes:
    length = struct.pack("<Q", len(record))
    return length + _checksum(length) + record + _checksum(record)


def _checksum(data: bytes) -> bytes:
    """TFRecord stores a CRC32C that is masked: rotated by 15 bits, plus a constant."""
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
