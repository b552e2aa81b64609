"""What a build decided about one Triton model."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from tritongate_core.manifest import Manifest


@dataclass(frozen=True)
class ModelReport:
    name: str
    manifest: Manifest
    max_batch_size: int
    batching: str
    """Why batching is on or off."""
    warmup: str
    """Where the warm-up came from, or why there is none."""
    native_limits: tuple[str, ...]
    notes: tuple[str, ...]

    def as_json(self) -> dict[str, Any]:
        return {
            "model": self.name,
            "manifest": json.loads(self.manifest.dumps()),
            "batching": {
                "enabled": self.max_batch_size > 0,
                "max_batch_size": self.max_batch_size,
                "reason": self.batching,
            },
            "warmup": self.warmup,
            "native_limits": list(self.native_limits),
            "notes": list(self.notes),
        }

    @staticmethod
    def from_json(value: dict[str, Any]) -> ModelReport:
        return ModelReport(
            name=value["model"],
            manifest=Manifest.loads(json.dumps(value["manifest"])),
            max_batch_size=value["batching"]["max_batch_size"],
            batching=value["batching"]["reason"],
            warmup=value["warmup"],
            native_limits=tuple(value["native_limits"]),
            notes=tuple(value["notes"]),
        )
