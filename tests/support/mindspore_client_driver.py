"""Runs in the MindSpore client's environment. mindspore_client.py says what it reads and prints."""

import json
import sys

import grpc
import numpy as np
from mindspore_serving.client import Client, SSLConfig


def run(call):
    tls = SSLConfig(**call["tls"]) if "tls" in call else None
    client = Client(f"localhost:{call['port']}", call["servable"], call["method"], call.get("version", 0), tls)
    instances = [{name: np.array(values, dtype) for name, (dtype, values) in one.items()} for one in call["instances"]]
    try:
        later = client.infer_async(instances).result()
    except grpc.RpcError as error:
        later = {"error": error.code().name}
    return [client.infer(instances), later]


results = [run(call) for call in json.load(sys.stdin)]
print(json.dumps(results, default=lambda array: [array.dtype.name, array.tolist()]))
