"""How to call each server that is measured."""

from __future__ import annotations

import http.client
import json
import struct
from dataclasses import dataclass
from typing import Any

import grpc
import numpy as np
import psutil
from numpy.typing import NDArray

from gateway.wire import triton
from gateway.wire.tensor import DTYPES, STRING, Tensor, from_array, to_array
from model_repository_tools.backends.runner import Arrays
from tests.support import eas

TOKEN = "YmVuY2htYXJrLXRva2Vu=="
Request = tuple[dict[str, str], bytes]


@dataclass(frozen=True)
class Target:
    name: str
    port: int
    path: str
    front: list[psutil.Process]
    """The processes whose memory is reported."""
    behind: list[psutil.Process]
    """Other processes whose CPU time counts too."""

    def encode(self, inputs: Arrays) -> Request:
        raise NotImplementedError

    def decode(self, reply: bytes) -> NDArray[Any]:
        raise NotImplementedError

    def send(self, request: Request) -> bytes:
        response = eas.Client(self.port).request("POST", self.path, request[1], request[0])
        if response.status != http.client.OK:
            raise RuntimeError(f"{self.name} answered {response.status}: {response.body[:200]!r}")
        return response.body


@dataclass(frozen=True)
class EasTarget(Target):
    signs: bool = False

    def encode(self, inputs: Arrays) -> Request:
        body = eas.encode(inputs)
        return eas.signed(TOKEN, self.path, body) if self.signs else {"Authorization": TOKEN}, body

    def decode(self, reply: bytes) -> NDArray[Any]:
        return eas.decode(reply)["y"]


class TritonHttp(Target):
    def encode(self, inputs: Arrays) -> Request:
        tensors = _tensors(inputs)
        described = [
            {"name": name, "datatype": dtype.triton, "shape": shape, "parameters": {"binary_data_size": len(data)}}
            for name, (dtype, shape, data) in tensors.items()
        ]
        head = json.dumps({"inputs": described, "parameters": {"binary_data_output": True}}).encode()
        body = b"".join([head, *(tensor.data for tensor in tensors.values())])
        return {"Inference-Header-Content-Length": str(len(head))}, body

    def decode(self, reply: bytes) -> NDArray[Any]:
        head, end = json.JSONDecoder().raw_decode(reply.decode("latin-1"))
        return np.frombuffer(reply[end:], np.float32).reshape(head["outputs"][0]["shape"])


@dataclass(frozen=True)
class TritonGrpc(Target):
    model: str

    def encode(self, inputs: Arrays) -> Request:
        message = triton.encode_request(self.model, _tensors(inputs), (), {})
        return {"content-type": "application/grpc", "te": "trailers"}, struct.pack(">BI", 0, len(message)) + message

    def decode(self, reply: bytes) -> NDArray[Any]:
        return to_array(triton.decode_response(reply)["y"])

    def send(self, request: Request) -> bytes:
        with grpc.insecure_channel(f"127.0.0.1:{self.port}", [("grpc.enable_http_proxy", 0)]) as channel:
            return channel.unary_unary(self.path)(request[1][5:])


def _tensors(inputs: Arrays) -> dict[str, Tensor]:
    return {
        name: from_array(array if array.ndim > 1 else array[:, None], DTYPES.get(array.dtype.name, STRING))
        for name, array in inputs.items()
    }
