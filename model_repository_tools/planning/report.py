"""The description of one Triton model: the plan that the writer follows, and the report that users see."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tritonclient.grpc import model_config_pb2

from tritongate_core.manifest import Manifest
from tritongate_core.tensor import Arrays


@dataclass(frozen=True)
class ModelReport:
    """Its JSON is a released format: the build record and `inspect --json` hold it."""

    name: str
    manifest: Manifest
    batching: str
    """Why batching is on or off."""
    warmup: str
    """Where the warm-up came from, or why there is none."""
    native_limits: tuple[str, ...]
    notes: tuple[str, ...]
    signatures: tuple["ModelReport", ...] = ()
    """For a packed model: a report for each signature, as if that were the only one in the model."""
    warnings: tuple[str, ...] = ()
    """What the user should act on. Notes only inform."""
    optimization: str = ""
    """What our backend rewrites in the graph, or why it rewrites nothing. Empty where that is no question."""

    @property
    def max_batch_size(self) -> int:
        return max(signature.max_batch_size for signature in self.manifest.signatures)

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
            "notes": [*self.warnings, *self.notes],  # A reader that knows no "warnings" still sees them.
            "warnings": list(self.warnings),
            **({"optimization": self.optimization} if self.optimization else {}),
            **({"signatures": [report.as_json() for report in self.signatures]} if self.signatures else {}),
        }

    @staticmethod
    def from_json(value: dict[str, Any]) -> "ModelReport":
        warnings = tuple(value.get("warnings", ()))
        return ModelReport(
            name=value["model"],
            manifest=Manifest.loads(json.dumps(value["manifest"]), value["batching"]["max_batch_size"]),
            batching=value["batching"]["reason"],
            warmup=value["warmup"],
            native_limits=tuple(value["native_limits"]),
            notes=tuple(note for note in value["notes"] if note not in warnings),
            signatures=tuple(map(ModelReport.from_json, value.get("signatures", ()))),
            warnings=warnings,
            optimization=value.get("optimization", ""),
        )


@dataclass(frozen=True)
class Warmup:
    """A request that Triton runs, at each of the batch sizes, before it reports the model as ready."""

    inputs: Arrays
    """For a batched model, one row."""
    batch_sizes: tuple[int, ...]


@dataclass(frozen=True)
class ModelPlan:
    """One Triton model to write. The writer needs nothing else."""

    report: ModelReport
    """Gives the model's name and its manifest, with the tensors and the batch size."""
    config: Any
    """Triton's ModelConfig, without what the writer takes from the other fields."""
    artifact: Path
    """The file or folder that goes into the model's version folder."""
    parameters: dict[str, str]
    """The config's parameters, other than the manifest."""
    warmups: Sequence[Warmup] = ()


def new_config(backend: str, instances: int, batch_delay_us: int) -> Any:
    group = {"count": instances, "kind": "KIND_CPU"}
    delay = {"max_queue_delay_microseconds": batch_delay_us}
    return model_config_pb2.ModelConfig(backend=backend, instance_group=[group], dynamic_batching=delay)
