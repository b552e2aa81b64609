"""The sample models and their stored answers."""

import base64
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
MODELS = DATA / "models"
REFUSED = "tf1_contrib_op"
SERVABLE = sorted(path.name for path in MODELS.iterdir() if path.name != REFUSED)


@dataclass(frozen=True)
class Case:
    signature: str
    inputs: dict
    outputs: dict


def export(name):
    folder = MODELS / name / "model"
    return folder if folder.is_dir() else folder.with_suffix(".onnx")


def source(name):
    return f"{name}={export(name)}"


def signatures(name, folder=MODELS):
    return json.loads((folder / name / "cases.json").read_text())["signatures"]


def cases(name, signature=None, folder=MODELS):
    return [
        Case(key, _arrays(case["inputs"]), _arrays(case["outputs"]))
        for key, entry in signatures(name, folder).items()
        for case in entry["cases"]
        if signature in (None, key)
    ]


def _arrays(tensors):
    def array(tensor):
        if tensor["dtype"] == "bytes":
            return np.array([base64.b64decode(value) for value in tensor["values"]], dtype=object)
        return np.array(tensor["values"], dtype=tensor["dtype"])

    return {name: array(tensor).reshape(tensor["shape"]) for name, tensor in tensors.items()}


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        assert (name, actual[name].dtype, actual[name].shape) == (name, wanted.dtype, wanted.shape)
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(actual[name], wanted, rtol=1e-4, atol=1e-5, err_msg=name)
        else:
            np.testing.assert_array_equal(actual[name], wanted, err_msg=name)


def recorded_requests():
    return json.loads((DATA / "eas_requests.json").read_text())["requests"]
