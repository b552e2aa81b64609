"""Fuzz targets for all that the gateway reads from a request. The first byte picks a route, or a header."""

import asyncio
import contextlib
import functools
import gzip
import json
import logging

import numpy as np

from tests.support import eas, offline
from tests.support.packing import PACKERS
from tritongate_core.tensor import DTYPES, STRING, from_array
from tritongate_core.wire.generated import eas_pb2, tf_serving_pb2
from tritongate_core.wire.mindspore import grpc_codec as mindspore
from tritongate_core.wire.mindspore.instances import Value
from tritongate_core.wire.tf_serving import grpc_codec as tf_serving

ROW = {"x": np.ones((1, 2), np.float32)}
PREDICTION = "/tensorflow.serving.PredictionService/"
GRPC = {b"content-type": b"application/grpc"}


def _predict(service, name, array, dtype, **spec):
    return tf_serving.encode_request(tf_serving.ModelSpec(service, **spec), {name: from_array(array, dtype)}, ["y"])


def _json(**value):
    return json.dumps(value).encode()


def _bodies():
    """By route, requests that succeed."""
    examples = {"example_list_with_context": {"examples": [b"", b"a"], "context": b"c"}}
    tasks = [{"model_spec": {"name": "head"}, "method_name": "tensorflow/serving/classify"}]
    values = [Value("float32", (2,), bytes(8)), Value("str", (1,), b"a"), Value("bytes", (), b"\xff")]
    arrays = {name: np.full((2, 1), b"a" if t is STRING else 1, t.numpy) for name, t in DTYPES.items()}
    sendable = {
        "string" if name == "object" else name: arrays["string" if name == "object" else name] for name in eas.TYPES
    }
    onnx = eas_pb2.OnnxData(tensors=[{"name": "x", "dims": [1, 2], "data_type": 1, "raw_data": bytes(8)}])
    array = {"dtype": 1, "array_shape": {"dim": [1, 2]}, "float_val": [1, 2]}
    listed = eas_pb2.TorchRequest(inputs=[array], output_filter=[0]).SerializeToString()
    named = eas_pb2.TorchRequest(map_inputs={"x": array}).SerializeToString()
    features = {"context": {"a": 1.5}, "examples": [{"b": [1, 2], "c": {"b64": "YQ=="}}, {"d": "e"}]}
    return {
        "/api/predict/plain": [eas.encode(ROW, "serving_default", ["y"])],
        "/api/predict/any": [eas.encode({name: array}) for name, array in sendable.items()],
        "/api/predict/onnx": [onnx.SerializeToString()],
        "/api/predict/torch": [listed, named, PACKERS["snappy"][1](listed)],
        "/api/predict/group/v1/models/m:predict": [_json(instances=[[1, 2.5]])],
        **{f"/api/predict/{codec}": [pack(eas.encode(ROW))] for codec, pack in PACKERS.values()},
        "/v1/models/plain:predict": [
            _json(instances=[[1, 2.5]]),
            _json(inputs={"x": [float("nan")]}),
            b'{"a": "\\"Inf", "inputs": [-Inf, -NaN]}',
        ],
        "/v1/models/any:predict": [
            _json(instances=[{"string": {"b64": "Y Q==\n"}, "bool": True, "int8": [1], "uint64": 2, "float16": 0.5}])
        ],
        "/v1/models/head:classify": [_json(**features)],
        "/v1/models/value:regress": [_json(**features)],
        "/model/servable:same": [
            _json(instances=[{"value": [[1.5]]}, {"value": ["a"]}, {"value": True}]),
            _json(instances={"value": {"b64": "AAA=", "type": "fp16", "shape": [1]}}),
        ],
        PREDICTION + "Predict": [
            _predict("plain", "x", ROW["x"], DTYPES["float32"], label="stable"),
            *(_predict("any", name, array, DTYPES[name], version=1) for name, array in arrays.items()),
            tf_serving_pb2.PredictRequest(
                model_spec={"name": "any"},
                inputs={
                    "int32": {"dtype": 3, "tensor_shape": {"dim": [{"size": 9}]}, "int_val": [1, -2]},
                    "string": {"dtype": 7, "tensor_content": b"\x01a"},
                },
            ).SerializeToString(),
        ],
        **{
            PREDICTION + call: [message.SerializeToString()]
            for call, message in {
                "Classify": tf_serving_pb2.ExamplesRequest(model_spec={"name": "head"}, input=examples),
                "Regress": tf_serving_pb2.ExamplesRequest(model_spec={"name": "value"}, input=examples),
                "MultiInference": tf_serving_pb2.MultiInferenceRequest(tasks=tasks, input=examples),
                "GetModelMetadata": tf_serving_pb2.MetadataRequest(
                    model_spec={"name": "any"}, metadata_field=["signature_def"]
                ),
            }.items()
        },
        "/tensorflow.serving.ModelService/GetModelStatus": [b"\n\x05\n\x03any"],
        "/grpc.health.v1.Health/Check": [b"\n\x03any"],
        mindspore.PREDICT: [
            mindspore.encode_request(
                mindspore.ServableSpec("servable", "same", 1), [{"value": value} for value in values]
            )
        ],
    }


def _heads():
    """Each is a function that puts the data into a request's head, or around its message, with a seed."""
    row, rows = eas.encode(ROW), _json(instances=[[1, 2]])
    message = _predict("plain", "x", ROW["x"], DTYPES["float32"])
    framed, packed = len(message).to_bytes(5) + message, gzip.compress(message, mtime=0)
    signed = {k.lower().encode(): v.encode() for k, v in eas.signed("secret", "/api/predict/guarded", row).items()}
    traced = {b"traceparent": b"00-" + b"a" * 32 + b"-" + b"b" * 16 + b"-01", b"tracestate": b"a=b"}
    discovery = "/api/v1/servicediscovery/upstreams/plain"

    def header(path, body, headers, name, method="POST"):
        return lambda data: (path, body, {**headers, name: data}, method), headers[name]

    return [
        (lambda data: (data, row), b"/api/predict/plain"),
        (lambda data: (data, row), b"/api/predict/group.team%2Fmember"),
        (lambda data: (data, rows), b"/api/predict/team/v1/models/member/versions/1:predict"),
        (lambda data: (data, b"", {}, "GET"), b"/api/v1/servicediscovery/upstreams/group"),
        (lambda data: (data, rows), b"/v1/models/plain/labels/stable:predict"),
        (lambda data: (data, b"", {}, "GET"), b"/v1/models/plain/versions/1/metadata"),
        (lambda data: (data, _json(instances={"value": 1})), b"/model/servable/version/1:same"),
        (lambda data: ("/api/predict/plain", b"", {}, "GET", data), b"signature_name=serving_default"),
        (lambda data: (PREDICTION + "Predict", [data[:3], data[3:]], GRPC), framed),
        (
            lambda data: (PREDICTION + "Predict", data, {**GRPC, b"grpc-encoding": b"gzip"}),
            b"\1" + len(packed).to_bytes(4) + packed,
        ),
        (lambda data: ("/v1/models/plain:predict", data, {b"content-encoding": b"gzip"}), gzip.compress(rows, mtime=0)),
        header(PREDICTION + "Predict", framed, {**GRPC, b"grpc-timeout": b"9H"}, b"grpc-timeout"),
        header(discovery, b"", {b"host": b"[::1]:80"}, b"host", "GET"),
        header("/v1/models/plain:predict", b"", {b"origin": b"https://a"}, b"origin", "OPTIONS"),
        header("/api/predict/plain", row, {b"x-request-id": b"id"}, b"x-request-id"),
        *(header("/api/predict/guarded", row, signed, name) for name in signed),
        *(header("/api/predict/plain", row, traced, name) for name in traced),
    ]


class _Complaints(logging.Handler):
    """The app logs every failure of its own, whichever code the protocol then sends."""

    def emit(self, record):
        raise AssertionError(record.getMessage()) from record.exc_info[1]


@contextlib.contextmanager
def targets(folder):
    """By name: a function of bytes that returns whether they were accepted, and its seeds."""
    bodies, heads = _bodies(), _heads()
    log, handler = logging.getLogger("gateway.protocols.runner"), _Complaints()

    def accepted(answer):
        assert answer.status != 500
        return answer.status == 200 and answer.headers.get(b"grpc-status", b"0") == b"0"

    def send_body(routes, data):
        route = routes[data[0] % len(routes)] if data else routes[0]
        send = gateway.send if route.startswith(("/api", "/v1", "/model")) else gateway.grpc
        return accepted(runner.run(send(route, data[1:])))

    def send_head(data):
        return bool(data) and accepted(runner.run(gateway.send(*heads[data[0] % len(heads)][0](data[1:]))))

    def family(*prefixes):
        routes = [route for route in bodies if route.startswith(prefixes)]
        seeds = [bytes([index]) + body for index, route in enumerate(routes) for body in bodies[route]]
        return functools.partial(send_body, routes), seeds

    with asyncio.Runner() as runner:
        opening = offline.gateway(folder, access_log="/dev/null", record="/dev/null", record_rate=1)
        gateway = runner.run(opening.__aenter__())
        log.addHandler(handler)
        try:
            yield {
                "eas": family("/api"),
                "tf-serving-grpc": family("/tensorflow", "/grpc"),
                "tf-serving-rest": family("/v1"),
                "mindspore": family("/model", "/mindspore"),
                "heads": (send_head, [bytes([index]) + seed for index, (_, seed) in enumerate(heads)]),
            }
        finally:
            log.removeHandler(handler)
            runner.run(opening.__aexit__(None, None, None))
