"""Copied to `<backend directory>/<backend>/model.py`, which is the file that Triton imports."""

import importlib
import sys
from pathlib import Path

_FOLDER = Path(__file__).parent
_MODULE = "servable.triton_model" if _FOLDER.name == "servable" else "triton_model"

sys.path.insert(0, str(_FOLDER))
_checked = importlib.import_module("tritongate_backends.stamps").checked
_guarded = importlib.import_module("tritongate_backends.watchdog").guarded
_rehearsed = importlib.import_module("tritongate_backends.rehearsal").rehearsed
TritonPythonModel = _checked(
    _guarded(_rehearsed(importlib.import_module(f"tritongate_backends.{_MODULE}").TritonPythonModel))
)
