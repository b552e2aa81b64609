"""Run by the SDK's own Python: makes the calls on standard input, and prints the results."""

import json
import sys

import numpy as np
from eas_prediction import (
    ENDPOINT_TYPE_DIRECT,
    OnnxDataHelper,
    OnnxRequest,
    PredictClient,
    PredictException,
    TFRequest,
    TorchRequest,
)


def connect(call):
    endpoint = f"http://127.0.0.1:{call['port']}{call.get('prefix', '')}"
    if call.get("custom_url"):
        client = PredictClient(custom_url=f"{endpoint}/api/predict/{call['service']}")
    else:
        client = PredictClient(endpoint, call["service"])
    if call.get("direct"):
        client.set_endpoint_type(ENDPOINT_TYPE_DIRECT)
    client.set_token(call.get("token", ""))
    client.init()
    return client


def predict_tensorflow(client, call):
    request = TFRequest(call.get("signature", ""))
    for name, tensor in call["inputs"].items():
        values = [bytes.fromhex(value) if isinstance(value, str) else value for value in tensor["values"]]
        request.add_feed(name, tensor["shape"], tensor["number"], values)
    for name in call.get("outputs", ()):
        request.add_fetch(name)
    response = client.predict(request)
    return {
        name: [
            list(response.get_tensor_shape(name)),
            [v.hex() if isinstance(v, bytes) else v for v in response.get_values(name)],
        ]
        for name in response.response.outputs
    }


def predict_onnx(client, call):
    request = OnnxRequest()
    for name, tensor in call["inputs"].items():
        array = np.array(tensor["values"], tensor["dtype"]).reshape(tensor["shape"])
        request.add_tensor(OnnxDataHelper.from_array(array, name))
    response = client.predict(request)
    arrays = {response.get_name(i): OnnxDataHelper.to_array(response.get_tensor(i)) for i in range(response.get_size())}
    return {name: [array.shape, array.ravel().tolist()] for name, array in arrays.items()}


def predict_torch(client, call):
    request = TorchRequest(call.get("snappy", False))
    for position, (name, tensor) in enumerate(call["inputs"].items()):
        add, key = (request.add_feed_map, name) if call["torch"] == "name" else (request.add_feed, position)
        add(key, tensor["shape"], tensor["number"], tensor["values"])
    for position in call.get("outputs", ()):
        request.add_fetch(position)
    response = client.predict(request)
    positions, names = range(len(response.response.outputs)), list(response.response.map_outputs)
    return {
        **{key: [response.get_tensor_shape(key), list(response.get_values(key))] for key in positions},
        **{key: [response.get_tensor_shape_map(key), list(response.get_values_map(key))] for key in names},
    }


def attempt(call):
    predict = predict_torch if call.get("torch") else predict_onnx if call.get("onnx") else predict_tensorflow
    client = connect(call)
    try:
        return {"outputs": predict(client, call)}
    except PredictException as error:
        text = error.message
        return {"status": error.code, "text": text.decode() if isinstance(text, bytes) else text}
    finally:
        client.destroy()


print(json.dumps([attempt(call) for call in json.load(sys.stdin)]))
