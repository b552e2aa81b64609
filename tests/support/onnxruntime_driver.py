"""Loads ONNX models with the ONNX Runtime of its own environment, and prints their tensors or why it could not."""

import json
import sys

import onnxruntime


def load(path):
    try:
        session = onnxruntime.InferenceSession(path)
    except Exception as error:
        return {"error": str(error)}
    sides = {"inputs": session.get_inputs(), "outputs": session.get_outputs()}
    return {side: {one.name: (one.type, one.shape) for one in arguments} for side, arguments in sides.items()}


print(json.dumps([load(path) for path in json.load(sys.stdin)]))
