"""Turns away calls that were made for another config of this model.

Triton does not show that a model was loaded again. A gateway that still took it for one that may be batched would
merge requests into a graph that couples their rows. So a gateway stamps each call with the config that it read.
"""

from __future__ import annotations

import json
import zlib
from typing import Any

import triton_python_backend_utils as triton

from .runner import MANIFEST_PARAMETER

_PARAMETER = '"tritongate_stamp"'
_REFUSAL = "the model has been replaced; read its config again"


def checked(model_class: Any) -> Any:
    class TritonPythonModel(model_class):  # type: ignore[misc]
        def initialize(self, args: dict[str, str]) -> None:
            config = json.loads(args["model_config"])
            manifest = config.get("parameters", {}).get(MANIFEST_PARAMETER, {}).get("string_value", "")
            crc = zlib.crc32(f"{config['max_batch_size']} {manifest}".encode())
            self._stamp = f'"{crc:08x}"'
            super().initialize(args)

        def execute(self, requests: list[Any]) -> Any:
            fit = [_PARAMETER not in (given := request.parameters()) or self._stamp in given for request in requests]
            if all(fit):
                return super().execute(requests)
            current = [request for request, is_fit in zip(requests, fit, strict=True) if is_fit]
            answers = iter(super().execute(current) if current else ())
            refusal = triton.TritonError(_REFUSAL, triton.TritonError.UNAVAILABLE)
            return [next(answers) if is_fit else triton.InferenceResponse(error=refusal) for is_fit in fit]

    return TritonPythonModel
