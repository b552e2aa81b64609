"""The obvious adapter, to compare with: uvicorn, ordinary protobuf, `InferInput`, and one Triton call per request."""

import functools
import os
from typing import Any

import numpy as np
from tritonclient.grpc import InferInput
from tritonclient.grpc.aio import InferenceServerClient

from tritongate_core.wire.generated import eas_pb2

_TYPES = {1: ("FP32", np.float32, "float_val"), 7: ("BYTES", object, "string_val"), 9: ("INT64", np.int64, "int64_val")}


@functools.cache
def _triton() -> Any:
    return InferenceServerClient(os.environ["BENCH_TRITON"])


async def app(scope: dict[str, Any], receive: Any, send: Any) -> None:
    chunks = [await receive()]
    while chunks[-1].get("more_body"):
        chunks.append(await receive())
    if chunks[-1]["type"] != "http.request":
        return
    inputs = []
    for name, tensor in eas_pb2.PredictRequest.FromString(b"".join(chunk["body"] for chunk in chunks)).inputs.items():
        label, dtype, field = _TYPES[tensor.dtype]
        array = np.array(getattr(tensor, field), dtype).reshape(
            tensor.array_shape.dim[0], *tensor.array_shape.dim[1:] or [1]
        )
        inputs.append(InferInput(name, array.shape, label).set_data_from_numpy(array))
    result = (await _triton().infer(os.environ["BENCH_MODEL"], inputs)).as_numpy("y")
    output = eas_pb2.ArrayProto(dtype=1, array_shape={"dim": result.shape}, float_val=result.ravel())
    body = eas_pb2.PredictResponse(outputs={"y": output}).SerializeToString()
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"%d" % len(body))]})
    await send({"type": "http.response.body", "body": body})
