"""Steady load on a service that multiplies, over HTTP/1.1 and gRPC at once, with every answer checked."""

import contextlib
import http.client
import itertools
import json
import threading
import time

import grpc
import numpy as np

from tests.support import commands, eas
from tritongate_core.tensor import DTYPES, from_array, to_array
from tritongate_core.wire.tf_serving import grpc_codec as tf_serving

PREDICT = "/tensorflow.serving.PredictionService/Predict"
UNAVAILABLE = {503, grpc.StatusCode.UNAVAILABLE}


class RefusedError(Exception):
    """Holds the status."""


def over_grpc(channel, service, inputs, **options):
    tensors = {name: from_array(array, DTYPES[array.dtype.name]) for name, array in inputs.items()}
    request = tf_serving.encode_request(tf_serving.ModelSpec(service), tensors)
    try:
        reply = channel.unary_unary(PREDICT)(request, timeout=90, **options)
    except grpc.RpcError as error:
        raise RefusedError(error.code()) from None
    return to_array(tf_serving.decode_response(reply)[1]["y"])


def _post(connection, path, body):
    connection.request("POST", path, body)
    response = connection.getresponse()
    reply = response.read()
    if response.status != 200:
        raise RefusedError(response.status)
    return reply


def over_eas(connection, service, inputs):
    return eas.decode(_post(connection, f"/api/predict/{service}", eas.encode(inputs)))["y"]


def over_mindspore(connection, service, inputs):
    body = json.dumps({"instances": [{"x": inputs["x"][0].tolist()}]})
    (instance,) = json.loads(_post(connection, f"/model/{service}:predict", body))["instances"]
    if "y" not in instance:
        raise RefusedError(instance)
    return np.array([instance["y"]], np.float32)


class Traffic:
    def __init__(self):
        self.factors = []
        """What each answer says that the model multiplies by. No two requests are alike."""
        self.failures = []
        self._numbers = itertools.count(1)

    def send(self, call, link, service):
        number = next(self._numbers)
        x = np.array([[number, -1]], np.float32)
        try:
            y = call(link, service, {"x": x})
        except RefusedError as error:
            self.failures.append(error.args[0])
        except Exception as error:
            self.failures.append(type(error))
            if isinstance(link, http.client.HTTPConnection):
                link.close()  # The next request connects again.
        else:
            self.factors.append(-float(y[0, 1]) if np.array_equal(y, x * -y[0, 1]) else "another request's answer")

    def wait_for_factor(self, factor, seconds=60):
        """Until many answers in a row, all from after now, have it."""
        start = len(self.factors)
        commands.wait_for(lambda: self.factors[start:][-30:] == [factor] * 30, seconds)


@contextlib.contextmanager
def steady(port, service, calls=(over_eas, over_eas, over_grpc)):
    traffic, stop = Traffic(), threading.Event()

    def caller(call):
        link = (
            commands.open_channel(port)
            if "grpc" in call.__name__
            else http.client.HTTPConnection("127.0.0.1", port, timeout=90)
        )
        with contextlib.closing(link):
            while not stop.is_set():
                traffic.send(call, link, service)
                time.sleep(0.005)

    threads = [threading.Thread(target=caller, args=(call,)) for call in calls]
    for thread in threads:
        thread.start()
    try:
        commands.wait_for(lambda: len(traffic.factors) >= 10)
        yield traffic
    finally:
        stop.set()
        for thread in threads:
            thread.join()
