"""Runs a model's warm-up samples once before Triton does.

When a sample fails, Triton 2.51 destroys the instance while the instance's thread is still busy, and about every
second time the whole server crashes. A failure in `initialize` is safe, so that is where it should show.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from .runner import LoadError


def rehearsed(model_class: Any) -> Any:
    class TritonPythonModel(model_class):  # type: ignore[misc]
        def initialize(self, args: dict[str, str]) -> None:
            super().initialize(args)
            config = json.loads(args["model_config"])
            for sample in config.get("model_warmup", []):
                try:
                    request = _request(config, sample, Path(args["model_repository"], "warmup"))
                except Exception:  # The config or a file is at fault, or it is not of the kind that we build.
                    continue
                for response in super().execute([request] * sample["batch_size"]):
                    if response.has_error():
                        raise LoadError(f"the warm-up sample {sample['name']!r} failed: {response.error().message()}")

    return TritonPythonModel


def _request(config: dict[str, Any], sample: dict[str, Any], folder: Path) -> Any:
    """One row of the sample, as Triton would hand it over."""
    reshapes = {entry["name"]: entry["reshape"]["shape"] for entry in config["input"] if "reshape" in entry}
    tensors = []
    for name, entry in sample["inputs"].items():
        data = (folder / entry["input_data_file"]).read_bytes()
        if entry["data_type"] == "TYPE_STRING":
            values = triton.deserialize_bytes_tensor(data)
        else:
            values = np.frombuffer(data, triton.triton_string_to_numpy(entry["data_type"])).copy()
        shape = [1] * (config["max_batch_size"] > 0) + [int(size) for size in reshapes.get(name, entry["dims"])]
        tensors.append(triton.Tensor(name, values.reshape(shape)))
    outputs = [entry["name"] for entry in config["output"]]
    return triton.InferenceRequest(model_name=config["name"], inputs=tensors, requested_output_names=outputs)
