"""The official EAS Python SDK, run in an environment of its own: it needs protobuf 3.20, and it is GPL."""

import numpy as np

from tests.support import corpus, eas, environments


def python():
    return environments.python_with("eas", "eas-prediction==0.36 protobuf==3.20.3")


def call(port, service, inputs, **settings):
    """Describe a call for `send`. Settings: token, signature, outputs, onnx, direct, custom_url, prefix.

    `torch` sends a TorchRequest, by "position" or by "name", and `snappy` compresses it.
    """
    tensors = {
        name: {
            "dtype": array.dtype.name,
            "number": eas.TYPES[array.dtype.name][0],
            "shape": array.shape,
            "values": [item.hex() if isinstance(item, bytes) else item for item in array.ravel().tolist()],
        }
        for name, array in inputs.items()
    }
    return {"port": port, "service": service, "inputs": tensors, **settings}


def send(*calls):
    """Each result is the outputs by name, or a (status, text) pair."""
    return [_result(result) for result in environments.drive(python(), "eas_sdk_driver.py", calls)]


def _result(result):
    if "status" in result:
        return result["status"], result["text"]
    return {
        name: np.array([bytes.fromhex(v) if isinstance(v, str) else v for v in values], object).reshape(shape)
        for name, (shape, values) in result["outputs"].items()
    }


def assert_answers(result, expected):
    """The SDK gives plain lists, so there is no dtype to compare."""
    assert isinstance(result, dict), result
    corpus.assert_same({name: array.astype(expected[name].dtype) for name, array in result.items()}, expected)
