"""A plain EAS client on ordinary protobuf, so that it shares no logic with the gateway's codec."""

import base64
import hashlib
import hmac
import http.client
from dataclasses import dataclass

import numpy as np

from tritongate_core.wire.generated import eas_pb2

TYPES = {
    "float32": (1, "float_val"),
    "float64": (2, "double_val"),
    "int32": (3, "int_val"),
    "uint8": (4, "int_val"),
    "int16": (5, "int_val"),
    "int8": (6, "int_val"),
    "object": (7, "string_val"),
    "int64": (9, "int64_val"),
    "bool": (10, "bool_val"),
    "uint16": (17, "int_val"),
    "float16": (19, "float_val"),
}
_NAMES = {number: name for name, (number, _) in TYPES.items()}
DATE = "Fri, 25 Dec 2026 08:45:20 GMT"


def encode(inputs, signature="", outputs=()):
    request = eas_pb2.PredictRequest(signature_name=signature, output_filter=outputs)
    for name, array in inputs.items():
        message = request.inputs[name]
        message.dtype, field = TYPES[array.dtype.name]
        message.array_shape.SetInParent()
        message.array_shape.dim.extend(array.shape)
        getattr(message, field).extend(array.ravel().tolist())
    return request.SerializeToString()


def read_array(message):
    name = _NAMES[message.dtype]
    return np.array(getattr(message, TYPES[name][1])[:], dtype=name).reshape(message.array_shape.dim[:])


def decode(body):
    outputs = eas_pb2.PredictResponse.FromString(body).outputs
    assert all(message.HasField("array_shape") for message in outputs.values())
    return {name: read_array(message) for name, message in outputs.items()}


def signed(token, resource, body, md5=None):
    md5, content_type = md5 or hashlib.md5(body).hexdigest(), "application/octet-stream"
    message = "\n".join(("POST", md5, content_type, DATE, resource)).encode()
    signature = base64.b64encode(hmac.digest(token.encode(), message, "sha1")).decode()
    return {"Content-MD5": md5, "Content-Type": content_type, "Date": DATE, "Authorization": f"EAS {signature}"}


@dataclass(frozen=True)
class Response:
    status: int
    body: bytes

    @property
    def text(self):
        return self.body.decode()


@dataclass(frozen=True)
class Client:
    port: int
    token: str = ""

    def request(self, method, path, body=None, headers=None):
        if headers is None:
            headers = {"Authorization": self.token} if self.token else {}
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        try:
            connection.request(method, path, body, headers)
            response = connection.getresponse()
            return Response(response.status, response.read())
        finally:
            connection.close()

    def get(self, path):
        return self.request("GET", path)

    def post(self, service, body):
        return self.request("POST", f"/api/predict/{service}", body)

    def predict(self, service, inputs, signature="", outputs=()):
        response = self.post(service, encode(inputs, signature, outputs))
        assert response.status == 200, response.text
        return decode(response.body)
