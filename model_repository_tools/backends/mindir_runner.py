"""Runs a MindIR file with MindSpore. Its tensors have no usable names, so they are x0, x1, ... and y0, y1, ..."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import mindspore
import numpy as np
from numpy.typing import NDArray

from tritongate_core.errors import first_line
from tritongate_core.tensor import Arrays

from .runner import LoadError, Runtime, import_packages


def load(path: Path, runtime: Runtime, _parameters: Mapping[str, str]) -> MindirRunner:
    return MindirRunner(path, runtime)


class MindirRunner:
    def __init__(self, path: Path, runtime: Runtime) -> None:
        if runtime.gpu is not None:
            raise LoadError("a MindIR file runs only on the CPU here; convert it to ONNX, or build with --device cpu")
        import_packages(runtime.packages, "this MindSpore")
        try:
            mindspore.set_context(mode=mindspore.GRAPH_MODE, device_target="CPU")
            self._cell = mindspore.nn.GraphCell(mindspore.load(str(path)))
        except (RuntimeError, ValueError) as error:
            cause = first_line(error)
            raise LoadError(
                f"MindSpore {mindspore.__version__} cannot load it ({cause}); export it again, not encrypted"
            ) from error

    def runner(self, signature: str, *, stateless: bool) -> MindirRunner:
        return self

    def prepare(self) -> None:
        pass

    def run(self, inputs: Mapping[str, NDArray[Any]], outputs: Sequence[str]) -> Arrays:
        results = self.run_all([inputs[f"x{index}"] for index in range(len(inputs))])
        return {name: results[int(name[1:])] for name in outputs}

    def run_all(self, inputs: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        return list(_flat(self._cell(*(mindspore.Tensor(np.array(array)) for array in inputs))))


def _flat(result: Any) -> Iterator[NDArray[Any]]:
    if isinstance(result, tuple | list):
        for item in result:
            yield from _flat(item)
    else:
        yield np.array(result.asnumpy() if hasattr(result, "asnumpy") else result)
