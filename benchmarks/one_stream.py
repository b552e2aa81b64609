"""Importing this makes ONNX Runtime stand in for a GPU's one stream: calls take turns, and rows add little to each."""

import threading
import time
from typing import Any

import onnxruntime

CALL_SECONDS, ROW_SECONDS = 0.02, 0.0002
_stream = threading.Lock()
_run = onnxruntime.InferenceSession.run


def _run_in_turn(session: Any, outputs: Any, inputs: Any, *more: Any) -> Any:
    with _stream:
        time.sleep(CALL_SECONDS + ROW_SECONDS * len(inputs["x"]))
        return _run(session, outputs, inputs, *more)


onnxruntime.InferenceSession.run = _run_in_turn
