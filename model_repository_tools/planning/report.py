"""The description of one Triton model: the plan that the writer follows, and the report that users see."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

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


@dataclass(frozen=True, kw_only=True)
class ModelPlan:
    """One Triton model to write. The writer needs nothing else."""

    report: ModelReport
    """Gives the model's name and its manifest, with the tensors and the batch size."""
    backend: str
    platform: str = ""
    runtime: str = ""
    """Set if only our backend may run it."""
    artifact: Path
    """The file or folder that goes into the model's version folder."""
    parameters: Mapping[str, str]
    """The config's parameters, other than the manifest."""
    warmups: Sequence[Warmup] = ()
    sample_file: Path | None = None
    """The user's requests, which the warm-ups hold and the report's warnings may quote."""
    instances: int
    batch_delay_us: int
    gpu: bool = False
    gpus: Sequence[int] = ()
    """The GPUs that get its instances; all if empty."""
    accelerators: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """The GPU's, each with its parameters."""
    op_libraries: tuple[str, ...] = ()
