"""What a backend asks of a framework. Each `<backend>_runner` module has a `load` function that fits `Loader`."""

import importlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from numpy.typing import NDArray

from tritongate_core.tensor import Arrays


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
    tf32: bool = False
    op_libraries: tuple[str, ...] = ()
    packages: tuple[str, ...] = ()
    threads: int = 0
    """The threads of one operation; 0 leaves it to the framework."""
    never_empty: tuple[str, ...] = ()
    """The inputs that make the framework end the process if they have no values."""


class Runner(Protocol):
    """One signature of a loaded model."""

    def run(self, inputs: Mapping[str, NDArray[Any]], outputs: Sequence[str]) -> Arrays:
        """Compute `outputs` in one framework call. Raises InputRejectedError for a caller's mistake."""


class ServingRunner(Runner, Protocol):
    def prepare(self) -> None:
        """Do what can be done before the first call without running the graph, for a signature with no warm-up."""


class LoadedExport(Protocol):
    """One copy of a model's weights. Its runners may be called from several threads at once."""

    def runner(self, signature: str, *, stateless: bool) -> ServingRunner:
        """`stateless` says that running the signature changes nothing, so it may compute more than is asked for."""


Loader = Callable[[Path, Runtime, Mapping[str, str]], LoadedExport]
"""Loads the export at a path. The mapping is the config's `parameters`. Raises LoadError."""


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
