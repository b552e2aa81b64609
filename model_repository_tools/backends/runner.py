"""What a backend asks of a framework. Each `<backend>_runner` module has a `load` function that fits `Loader`."""

import functools
import gc
import importlib
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

from numpy.typing import NDArray

from tritongate_core.tensor import Arrays

# CUDA's "sticky" errors, as ONNX Runtime, the driver and the CUDA runtime word them.
_LASTING_CUDA_ERROR = re.compile(
    r"CUDA failure (214|7(00|02|10|1[4-9])|999)\b"
    r"|CUDA_ERROR_(ILLEGAL_ADDRESS|ILLEGAL_INSTRUCTION|MISALIGNED_ADDRESS|INVALID_ADDRESS_SPACE|INVALID_PC"
    r"|LAUNCH_FAILED|LAUNCH_TIMEOUT|ASSERT|HARDWARE_STACK_ERROR|ECC_UNCORRECTABLE)"
    r"|an illegal (memory access|instruction) was encountered|unspecified launch failure|misaligned address"
    r"|device-side assert triggered|uncorrectable ECC error"
)
_OUT_OF_GPU_MEMORY = re.compile(
    r"(OOM when allocating|Dst tensor is not initialized|Failed to allocate memory|Available memory of \d+ is smaller"
    r"|[Oo]ut of memory|CUDA_ERROR_OUT_OF_MEMORY|CU[A-Z]+_STATUS_\w*ALLOC\w*_FAILED).*"
)


class LoadError(Exception):
    """The model cannot be loaded here. The message names the cause and the remedy."""


class NotOptimizedError(Exception):
    """A signature runs as it was exported. The message continues a sentence that ends in "because"."""


class InputRejectedError(Exception):
    """The graph objected to the values or shapes it was given: the caller's mistake."""


class ModelFaultError(Exception):
    """The graph failed in a way that no other values or shapes could avoid, such as reading a lost variable."""


@dataclass(frozen=True)
class Runtime:
    """Where and with what a model runs."""

    gpu: int | None = None
    tensorrt: bool = False
    mixed_precision: bool = False
    tf32: bool = False
    gpu_bytes: int = 0
    """The most GPU memory that it may take; 0 for no limit."""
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


class RewrittenRunner(ServingRunner, Protocol):
    """A signature with a rewritten graph beside its original. `run` picks between them."""

    summary: str
    """What was rewritten, and what was left."""

    def fits(self, inputs: Mapping[str, NDArray[Any]]) -> bool:
        """Whether the rewritten graph is meant for such a call."""

    def run_rewritten(self, inputs: Mapping[str, NDArray[Any]], outputs: Sequence[str]) -> Arrays:
        """Run a call that fits, without turning to the original if it fails."""


class LoadedExport(Protocol):
    """One copy of a model's weights. Its runners may be called from several threads at once."""

    def runner(self, signature: str, *, stateless: bool) -> ServingRunner:
        """`stateless` says that running the signature changes nothing, so it may compute more than is asked for."""


Loader = Callable[[Path, Runtime, Mapping[str, str]], LoadedExport]
"""Loads the export at a path. The mapping is the config's `parameters`. Raises LoadError."""


@functools.cache
def import_framework_module(name: str) -> ModuleType:
    """Import it with the garbage collector off, and keep what it made out of every later collection.

    TensorFlow makes 450,000 objects that live as long as the process. Scanning them again and again, while they are
    made and at exit, would be a third of the CPU time that it takes to start and stop a model's process.
    """
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def import_packages(packages: Iterable[str], framework: str) -> list[Any]:
    """Import the packages that register a model's custom ops."""
    modules = []
    for package in packages:
        try:
            modules.append(importlib.import_module(package.replace("-", "_")))
        except Exception as error:  # A library that was built for another release fails in the framework's own way.
            raise LoadError(
                f"the package {package!r} cannot be imported ({error}); "
                f"install a release of it that is built for {framework} in this environment"
            ) from error
    return modules


def end_process_if_gpu_is_lost(error: Exception) -> None:
    """After some errors, CUDA fails every later call of this process, so only a new process can serve.

    A dead process fails the pod's probe, and `serve` replaces it. Never pass an error that may quote a caller's input.
    """
    if _LASTING_CUDA_ERROR.search(str(error)):
        print(f"ending this process after a lasting CUDA error: {error}", file=sys.stderr, flush=True)
        os._exit(1)


def gpu_memory_advice(error: BaseException) -> str | None:
    """The cause and the remedy, if the error of a model on a GPU says that memory ran out."""
    if not (found := _OUT_OF_GPU_MEMORY.search(str(error))):
        return None
    return (
        f"it ran out of GPU memory ({found[0][:200]}); raise gpu_memory_mb, lower max_batch_size or instances, or move "
        "a service to another GPU with `gpus`"
    )
