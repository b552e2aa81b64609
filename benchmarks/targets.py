"""How to call each server that is measured."""

import http.client
import json
import struct
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import psutil
from numpy.typing import NDArray

from tests.support import commands, eas
from tritongate_core.tensor import DTYPES, STRING, Arrays, Tensor, from_array, to_array
from tritongate_core.wire import triton
from tritongate_core.wire.mindspore import grpc_codec as mindspore
from tritongate_core.wire.mindspore.instances import Value
from tritongate_core.wire.tf_serving import grpc_codec as tf_serving

TOKEN = "YmVuY2htYXJrLXRva2Vu=="
Request = tuple[dict[str, str], bytes]


@dataclass(frozen=True)
class LoadTarget:
    name: str
    port: int
    path: str
    processes: list[psutil.Process]
    """The server's own processes, whose memory and CPU time are reported."""
    upstream_processes: list[psutil.Process]
    """The processes that it calls, such as Triton's. Only their CPU time counts."""
    grpc: ClassVar[bool] = False
    errors_have_status_200: ClassVar[bool] = False

    def encode(self, inputs: Arrays) -> Request:
        raise NotImplementedError

    def decode(self, reply: bytes) -> NDArray[Any]:
        raise NotImplementedError

    def send(self, request: Request) -> bytes:
        response = eas.Client(self.port).request("POST", self.path, request[1], request[0])
        if response.status != http.client.OK:
            raise RuntimeError(f"{self.name} answered {response.status}: {response.body[:200]!r}")
        return bytes(response.body)


@dataclass(frozen=True)
class EasTarget(LoadTarget):
    signs: bool = False

    def encode(self, inputs: Arrays) -> Request:
        body = eas.encode(inputs)
        return eas.signed(TOKEN, self.path, body) if self.signs else {"Authorization": TOKEN}, body

    def decode(self, reply: bytes) -> NDArray[Any]:
        return np.asarray(eas.decode(reply)["y"])


class TritonHttp(LoadTarget):
    def encode(self, inputs: Arrays) -> Request:
        tensors = for_triton(inputs)
        described = [
            {"name": name, "datatype": dtype.triton, "shape": shape, "parameters": {"binary_data_size": len(data)}}
            for name, (dtype, shape, data) in tensors.items()
        ]
        head = json.dumps({"inputs": described, "parameters": {"binary_data_output": True}}).encode()
        body = b"".join([head, *(bytes(tensor.data) for tensor in tensors.values())])
        return {"Inference-Header-Content-Length": str(len(head))}, body

    def decode(self, reply: bytes) -> NDArray[Any]:
        head, end = json.JSONDecoder().raw_decode(reply.decode("latin-1"))
        return np.frombuffer(reply[end:], np.float32).reshape(head["outputs"][0]["shape"])


class _Grpc(LoadTarget):
    grpc = True

    def frame(self, message: bytes) -> Request:
        headers = {"content-type": "application/grpc", "te": "trailers", "authorization": TOKEN}
        return headers, struct.pack(">BI", 0, len(message)) + message

    def send(self, request: Request) -> bytes:
        with commands.open_channel(self.port) as channel:
            return bytes(channel.unary_unary(self.path)(request[1][5:], metadata=[("authorization", TOKEN)]))


@dataclass(frozen=True)
class TritonGrpc(_Grpc):
    model: str

    def encode(self, inputs: Arrays) -> Request:
        return self.frame(triton.encode_request(self.model, for_triton(inputs), (), {}))

    def decode(self, reply: bytes) -> NDArray[Any]:
        return to_array(triton.decode_response(reply)["y"])


class TfServingGrpc(_Grpc):
    def encode(self, inputs: Arrays) -> Request:
        return self.frame(tf_serving.encode_request(tf_serving.ModelSpec("bench"), as_tensors(inputs)))

    def decode(self, reply: bytes) -> NDArray[Any]:
        return to_array(tf_serving.decode_response(reply)[1]["y"])


class MindSporeGrpc(_Grpc):
    def encode(self, inputs: Arrays) -> Request:
        instance = {name: Value(array.dtype.name, array.shape, array.tobytes()) for name, array in inputs.items()}
        return self.frame(mindspore.encode_request(mindspore.ServableSpec("mlp", "classify"), [instance]))

    def decode(self, reply: bytes) -> NDArray[Any]:
        match mindspore.decode_reply(reply):
            case [{"label": Value() as label}]:
                return np.frombuffer(label.data, np.int64).reshape(())
            case other:
                raise RuntimeError(f"{self.name} answered {other}")


class MindSporeRest(LoadTarget):
    errors_have_status_200 = True

    def encode(self, inputs: Arrays) -> Request:
        instance = {name: array.tolist() for name, array in inputs.items()}
        return {"Authorization": TOKEN}, json.dumps({"instances": [instance]}).encode()

    def decode(self, reply: bytes) -> NDArray[Any]:
        return np.array(json.loads(reply)["instances"][0]["label"])


def as_tensors(inputs: Arrays) -> dict[str, Tensor]:
    return {name: from_array(array, DTYPES.get(array.dtype.name, STRING)) for name, array in inputs.items()}


def for_triton(inputs: Arrays) -> dict[str, Tensor]:
    return as_tensors({name: array if array.ndim > 1 else array[:, None] for name, array in inputs.items()})
