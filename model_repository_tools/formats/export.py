"""Opens an export of any format, through the `export` module in that format's folder.

That module has `open_export(path, service, folder) -> OpenedExport`. If the format is standalone and its export is a
file, it also has `data_files(path) -> list[Path]`, which lists the other files that the export needs.
"""

import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from model_repository_tools.backends.runner import LoadError, RewrittenRunner, Runner, import_framework_module
from model_repository_tools.formats.child import FrameworkProcess, time_limit
from model_repository_tools.row_check.trace import Trace
from model_repository_tools.sources.service import ServiceConfig
from tritongate_core.errors import UserError, require_extra
from tritongate_core.files import list_files
from tritongate_core.manifest import TensorSpec
from tritongate_core.model_formats import BY_NAME, ModelFormat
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
    optimize: Callable[[], RewrittenRunner] | None = None
    """Rewrites its graph as our backend would, or raises NotOptimizedError. None if the format has no optimizer."""
    identity: Hashable = None
    """Equal for signatures that are aliases of each other."""
    state_changed: frozenset[str] = frozenset()
    state_used: frozenset[str] = frozenset()
    uncomputable: Mapping[str, str] = field(default_factory=dict)
    """The outputs that the graph shows no request can compute, each with the cause and the remedy."""
    suggested_inputs: Arrays = field(default_factory=dict)
    """Values that the export declares for inputs which are hard to guess, such as a sparse tensor's dense shape."""
    rows_declared_equal: bool = False
    """Whether the export says that all inputs have the same number of rows."""
    narrowest_float: str = "float32"
    """The float type with the fewest digits that its graph uses, inside or at its ends."""
    slow_on_new_shapes: bool = False
    """Whether the framework compiles it, or searches for its kernels, for each new number of rows."""
    native_limits: tuple[str, ...] = ()
    """What would not work on Triton's native backend."""
    keeps_declared_shapes: bool = False
    """Whether the artifact keeps a wrongly declared shape, which a native backend then holds the config to."""
    crash_risks: tuple[str, ...] = ()
    """How a request's values could end the process that runs it, in ways that the gateway cannot foresee."""
    notes: tuple[str, ...] = ()
    parameters: Mapping[str, str] = field(default_factory=dict)
    """The config parameters that select it among the export's signatures."""

    def run(self, inputs: Mapping[str, NDArray[Any]], outputs: Sequence[str] = ()) -> Arrays:
        """Run with a time limit, because synthesised inputs can keep a loop in the graph going for ever."""
        with time_limit():
            return self.runner.run(inputs, outputs or [spec.name for spec in self.outputs])

    def try_run(self, inputs: Arrays) -> Arrays | None:
        try:
            return self.run(inputs)
        except Exception:
            return None


@dataclass(frozen=True)
class OpenedExport:
    """An export, laid out in the form that Triton loads, and opened from there."""

    format: ModelFormat
    artifact: Path
    signatures: tuple[Signature, ...]
    parameters: Mapping[str, str] = field(default_factory=dict)
    declare_outputs: Callable[[Sequence[TensorSpec]], None] | None = None
    """Makes the artifact declare these outputs' shapes, where a native backend wants it to agree with the config."""
    unfed_inputs: tuple[str, ...] = ()
    """Weights that the export also lists as inputs."""


def open_export(format_name: str, path: Path, service: ServiceConfig, scratch: Path) -> OpenedExport:
    """Hard-link our own copy of an export into the empty folder `scratch`, and load it. Only the child calls this."""
    try:
        opened: OpenedExport = _format_module(format_name).open_export(path, service, scratch)
    except LoadError as error:
        raise UserError(str(error).replace(f"{scratch}/", "")) from None
    return opened


def export_files(child: FrameworkProcess, format_name: str, path: Path) -> dict[str, Path]:
    """All of an export's files, by their paths relative to it."""
    others = [] if path.is_dir() else child.call(data_files, format_name, path)
    files = [*list_files(path), *filter(Path.is_file, others)]
    return {os.path.relpath(file, path): file for file in files}


def data_files(format_name: str, path: Path) -> list[Path]:
    """The other files that an export's one file names, even if they are missing. Only the child calls this."""
    return list(_format_module(format_name).data_files(path))


def _format_module(format_name: str) -> Any:
    model_format = BY_NAME[format_name]
    require_extra(model_format.extra, model_format.title, *model_format.modules)
    return import_framework_module(f"{__package__}.{format_name}.export")
