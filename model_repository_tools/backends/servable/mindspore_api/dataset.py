"""The parts of `mindspore.dataset` that MindSpore's sample servables use. Rows are read in order, on one thread."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_Columns = str | Sequence[str] | None
_Row = dict[str, NDArray[Any]]


class Compose:
    def __init__(self, transforms: Iterable[Callable[..., Any]]) -> None:
        self.transforms = list(transforms)

    def __call__(self, *values: Any) -> Any:
        for transform in self.transforms:
            result = transform(*values)
            values = result if isinstance(result, tuple) else (result,)
        return values[0] if len(values) == 1 else values


class DatasetTensor:
    """Takes the place of `mindspore.Tensor` in the rows that an iterator yields."""

    def __init__(self, array: NDArray[Any]) -> None:
        self._array = array
        self.shape = array.shape

    def asnumpy(self) -> NDArray[Any]:
        return self._array


class GeneratorDataset:
    def __init__(self, source: Any, column_names: _Columns, *, shuffle: bool | None = None, **tuning: Any) -> None:
        _reject_unsupported_options("GeneratorDataset", {"shuffle": shuffle or None, **tuning})
        self._source = source
        self._columns = _names(column_names)
        self._maps: tuple[Callable[[_Row], _Row], ...] = ()

    def map(
        self, operations: Any, input_columns: _Columns = None, output_columns: _Columns = None, **tuning: Any
    ) -> "GeneratorDataset":
        _reject_unsupported_options("map", tuning)
        operation = Compose(operations if isinstance(operations, list | tuple) else [operations])

        def apply(row: _Row) -> _Row:
            inputs = _names(input_columns) or list(row)[:1]
            outputs = _names(output_columns) or inputs
            produced = _row(outputs, operation(*(row[name] for name in inputs)))
            if len(outputs) != len(inputs):
                return produced | {name: value for name, value in row.items() if name not in inputs}
            renamed = dict(zip(inputs, produced.items(), strict=True))
            return dict(renamed.get(name, (name, value)) for name, value in row.items())

        mapped = copy.copy(self)
        mapped._maps += (apply,)
        return mapped

    def create_dict_iterator(self, num_epochs: int = -1, output_numpy: bool = False) -> Iterator[dict[str, Any]]:
        for item in self._source() if callable(self._source) else self._source:
            row = _row(self._columns, item)
            for apply in self._maps:
                row = apply(row)
            yield {name: array if output_numpy else DatasetTensor(array) for name, array in row.items()}

    def create_tuple_iterator(
        self, columns: _Columns = None, num_epochs: int = -1, output_numpy: bool = False
    ) -> Iterator[list[Any]]:
        for row in self.create_dict_iterator(num_epochs, output_numpy):
            yield [row[name] for name in _names(columns) or row]

    def __iter__(self) -> Iterator[list[Any]]:
        return self.create_tuple_iterator()

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"GeneratorDataset.{name} needs MindSpore itself; install Tritongate's [mindir] extra")


def _names(columns: _Columns) -> list[str]:
    return [columns] if isinstance(columns, str) else list(columns or ())


def _row(columns: Sequence[str], item: Any) -> _Row:
    values = item if isinstance(item, tuple | list) else (item,)
    if len(values) != len(columns):
        raise RuntimeError(f"a row has {len(values)} values for the columns {', '.join(columns)}")
    return dict(zip(columns, map(np.asarray, values), strict=True))


def _reject_unsupported_options(caller: str, options: dict[str, Any]) -> None:
    """Options that only affect speed are ignored. Any other would change the result."""
    for name, value in options.items():
        if value is not None and name not in ("num_parallel_workers", "python_multiprocessing", "max_rowsize"):
            raise RuntimeError(f"{name} in {caller} needs MindSpore itself; install Tritongate's [mindir] extra")
