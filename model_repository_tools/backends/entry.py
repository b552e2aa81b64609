"""Copied to `<backend directory>/<backend>/model.py`, which is the file that Triton imports."""

import importlib
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))
TritonPythonModel = importlib.import_module("tritongate_backends.triton_model").TritonPythonModel
