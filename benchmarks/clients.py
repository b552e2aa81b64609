"""Compares our client with the official ones."""

import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from benchmarks import workloads
from tests.support import commands, corpus, eas_sdk
from tritongate import Client
from tritongate.client import pack_list

_ONE_CALL = {
    "TensorFlow and tensorflow-serving-api": """
import grpc, tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc
stub = prediction_service_pb2_grpc.PredictionServiceStub(grpc.insecure_channel("127.0.0.1:{port}"))
request = predict_pb2.PredictRequest(model_spec=dict(name="mlp"), inputs=dict(x=tf.make_tensor_proto([[0.5] * 784])))
y = tf.make_ndarray(stub.Predict(request).outputs["y"])
""",
    "Tritongate": """
from tritongate import Client
y = Client("grpc://127.0.0.1:{port}/mlp").predict([[0.5] * 784])["y"]
""",
}
_REPORT = 'assert y.shape == (1, 10); print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])'
_ENCODE = {
    "EAS SDK": """
from eas_prediction import TFRequest
def build():
    request = TFRequest("")
    request.add_feed("x", image.shape, TFRequest.DT_FLOAT, image.ravel().tolist())
    return request.to_string()
""",
    "Tritongate": """
from tritongate import Client
client = Client("http://127.0.0.1:1/api/predict/image", convert=False)
def build():
    return client.encode({"x": image})
""",
}
_TIME_BUILD = """
import statistics, timeit, numpy
image = numpy.random.default_rng(0).random((1, 3, 224, 224), numpy.float32)
assert image.tobytes() in build()
print(statistics.median(timeit.repeat(build, number=1, repeat=51)))
"""


def _python(python: object, script: str) -> tuple[float, float]:
    """Run a script. Return the seconds that it took, and the last number that it printed."""
    started = time.perf_counter()
    done = subprocess.run([str(python), "-I", "-c", script], capture_output=True, text=True, check=True)
    return time.perf_counter() - started, float(done.stdout.split()[-1])


def start() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder, commands.serve(workloads.mlp_onnx(Path(folder))) as server:
        scripts = [script.format(port=server.port) + _REPORT for script in _ONE_CALL.values()]
        rounds = [[_python(sys.executable, script) for script in scripts] for _ in range(5)]
    figures = np.median(rounds, axis=0)
    yield "| A new process makes one gRPC call | Seconds | Peak MB | Time, over the first | Memory, over the first |"
    yield "|---|--:|--:|--:|--:|"
    for name, (seconds, kb) in zip(_ONE_CALL, figures, strict=True):
        ratios = f"{seconds / figures[0, 0]:.3f}x | {kb / figures[0, 1]:.3f}x"
        yield f"| {name} | {seconds:.2f} | {kb / 1024:.0f} | {ratios} |"


def encode() -> Iterator[str]:
    pythons = (eas_sdk.python(), sys.executable)
    times = [_python(python, s + _TIME_BUILD)[1] for python, s in zip(pythons, _ENCODE.values(), strict=True)]
    yield "| A 600 KB EAS request from a NumPy array | Median ms | Speed, over the first |"
    yield "|---|--:|--:|"
    for name, seconds in zip(_ENCODE, times, strict=True):
        yield f"| {name} | {seconds * 1e3:.3f} | {times[0] / seconds:.0f}x |"


def ranking() -> Iterator[str]:
    f0 = np.random.default_rng(0).random((100, 1), np.float32)
    with commands.serve(f"ranker={corpus.export('tfr_ranking_dense')}") as server:
        client = Client(f"grpc://127.0.0.1:{server.port}/ranker")
        calls: dict[str, Callable[[], object]] = {
            "Raw tensors": lambda: client.predict(
                {"f0": f0[None], "no_context": np.zeros((1, 1), np.float32)}, signature="custom_predict_method"
            ),
            "ELWC, packed by our client": lambda: client.predict(
                [pack_list({"f0": f0}, {"no_context": 0.0})], signature="tensorflow/serving/predict"
            ),
        }
        corpus.assert_same(*(call() for call in calls.values()))
        rounds = [[timeit.timeit(call, number=1) for call in calls.values()] for _ in range(1000)]
    times = [statistics.median(column) for column in zip(*rounds, strict=True)]
    yield "| One list of 100, from arrays to scores | Median ms | Over the first |"
    yield "|---|--:|--:|"
    for name, seconds in zip(calls, times, strict=True):
        yield f"| {name} | {seconds * 1e3:.2f} | {seconds / times[0]:.2f}x |"
