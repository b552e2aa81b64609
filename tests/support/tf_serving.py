"""TensorFlow Serving's clients as users write them: the official stubs, and plain REST."""

import base64
import json

import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

from tests.support import commands, corpus, eas


def request(name, inputs, signature="", outputs=(), **spec):
    protos = {
        key: tf.make_tensor_proto(value, dtype=tf.string if value.dtype == object else None)
        if isinstance(value, np.ndarray)
        else value
        for key, value in inputs.items()
    }
    spec = {"name": name, "signature_name": signature, **spec}
    return predict_pb2.PredictRequest(model_spec=spec, inputs=protos, output_filter=outputs)


def arrays(response):
    assert not any(tensor.tensor_content for tensor in response.outputs.values())  # Clients read the typed fields.
    return {name: tf.make_ndarray(tensor) for name, tensor in response.outputs.items()}


def rest(port, path, value=None, token=""):
    """Returns the status and the reply."""
    body = value if value is None or isinstance(value, bytes) else json.dumps(value).encode()
    response = eas.Client(port, token).request("GET" if body is None else "POST", f"/v1/models/{path}", body)
    return response.status, json.loads(response.body)


def check_case(port, name, case):
    """Over gRPC, as columns, and as rows if the case can be written so."""
    with commands.open_channel(port) as opened:
        stub = prediction_service_pb2_grpc.PredictionServiceStub(opened)
        corpus.assert_same(arrays(stub.Predict(request(name, case.inputs, case.signature))), case.outputs)
    columns = {key: _written(array) for key, array in case.inputs.items()}
    status, reply = rest(port, f"{name}:predict", {"signature_name": case.signature, "inputs": columns})
    assert status == 200, reply
    _assert_json(reply["outputs"] if len(case.outputs) > 1 else dict.fromkeys(case.outputs, reply["outputs"]), case)
    if _has_rows(case.inputs) and _has_rows(case.outputs):
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        status, reply = rest(port, f"{name}:predict", {"signature_name": case.signature, "instances": rows})
        assert status == 200, reply
        rows, several = reply["predictions"], len(case.outputs) > 1
        _assert_json({key: [row[key] for row in rows] if several else rows for key in case.outputs}, case)


def _has_rows(tensors):
    counts = {array.shape[:1] for array in tensors.values()}
    return len(counts) == 1 and not counts & {(), (0,)}


def _written(array):
    if array.dtype != object:
        return array.tolist()
    return np.array([{"b64": base64.b64encode(item).decode()} for item in array.flat]).reshape(array.shape).tolist()


def _assert_json(outputs, case):
    assert outputs.keys() == case.outputs.keys()
    for name, expected in case.outputs.items():
        array = np.array(outputs[name], expected.dtype)
        if expected.dtype == object:
            items = [base64.b64decode(item["b64"]) if isinstance(item, dict) else item.encode() for item in array.flat]
            array = np.array(items, object).reshape(array.shape)
        # JSON cannot show the axes after an empty one.
        corpus.assert_same({name: array if expected.size else array.reshape(expected.shape)}, {name: expected})
