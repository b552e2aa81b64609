"""What a backend asks of a framework."""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]

# Keys of config.pbtxt's `parameters`. The first two are the native TensorFlow backend's own.
SIGNATURE_PARAMETER = "TF_SIGNATURE_DEF"
TAGS_PARAMETER = "TF_GRAPH_TAG"
PACKAGES_PARAMETER = "tritongate_packages"
NEVER_EMPTY_PARAMETER = "tritongate_never_empty"
MANIFEST_PARAMETER = "tritongate"
THREADS_PARAMETERS = {"tensorflow": "TF_NUM_INTRA_THREADS", "onnxruntime": "intra_op_thread_count"}
"""By backend, as the native ones name it."""
ENVELOPE_PARAMETER = "tritongate_shapes"
"""Of a request."""


class LoadError(Exception):
    """The model cannot be loaded here. The message names the cause and the remedy."""


class InputRejectedError(Exception):
    """The graph objected to the values or shapes it was given: the caller's mistake."""


@dataclass(frozen=True)
class Runtime:
    """Where and with what a model runs."""

    gpu: int | None = None
    tensorrt: bool = False
    mixed_precision: bool = False
    op_libraries: tuple[str, ...] = ()
    packages: tuple[str, ...] = ()
    threads: int = 0
    """For one operation; 0 leaves it to the framework."""
    never_empty: tuple[str, ...] = ()
    """The inputs that make the framework end the process if they have no values."""


class Runner(Protocol):
    """One signature of a loaded model."""

    def run(self, inputs: Mapping[str, NDArray[Any]], outputs: Sequence[str]) -> Arrays:
        """Compute `outputs` in one framework call. Raises InputRejectedError for a caller's mistake."""


def import_packages(packages: Iterable[str]) -> list[Any]:
    """Import the packages that register a model's custom ops."""
    modules = []
    for package in packages:
        try:
            modules.append(importlib.import_module(package.replace("-", "_")))
        except ImportError as error:
            raise LoadError(
                f"the package {package!r} cannot be imported ({error}); install it in this environment"
            ) from error
    return modules
