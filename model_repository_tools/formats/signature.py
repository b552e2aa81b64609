"""What every format tells the build about an export."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from model_repository_tools.backends.runner import Runner
from model_repository_tools.formats.child import time_limit
from model_repository_tools.formats.trace import Trace
from tritongate_core.manifest import TensorSpec
from tritongate_core.tensor import Arrays


@dataclass(frozen=True)
class Signature:
    name: str
    method: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    runner: Runner
    trace: Callable[[Arrays], Trace]
    """Runs the graph and records its ops and the shape of every tensor."""
    identity: Hashable = None
    """Equal for signatures that are aliases of each other."""
    state_changed: frozenset[str] = frozenset()
    state_used: frozenset[str] = frozenset()
    rows_declared_equal: bool = False
    """Whether the export says that all inputs have the same number of rows."""
    native_limits: tuple[str, ...] = ()
    """What would not work on Triton's native backend."""
    notes: tuple[str, ...] = ()

    def run(self, inputs: Mapping[str, NDArray[Any]], outputs: Sequence[str] = ()) -> Arrays:
        """Made-up inputs can keep a loop going for ever, and only ending the process stops a framework."""
        with time_limit():
            return self.runner.run(inputs, outputs or [spec.name for spec in self.outputs])

    def try_run(self, inputs: Arrays) -> Arrays | None:
        try:
            return self.run(inputs)
        except Exception:
            return None


@dataclass(frozen=True)
class OpenedExport:
    """An export, copied into the form that Triton loads, and opened from there."""

    backend: str
    platform: str
    artifact: Path
    signatures: tuple[Signature, ...]
    parameters: Mapping[str, str] = field(default_factory=dict)
