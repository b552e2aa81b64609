"""Runs instances on a declared model: validates each, batches those that may share a run, and splits the outputs."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tritongate_core.contract.rows import BYTES, FAILED, INVALID_INPUT, STR, Failure

from .binding import BoundGraph, Port
from .mindspore_api.values import NUMPY_TYPES, TYPE_NAMES, Blob, Instances, Outcome, Value, mindspore_name, type_name

_Arrays = list[NDArray[Any]]


class ModelError(Exception):
    def __init__(self, text: str, *, unavailable: bool = False) -> None:
        self.failure = Failure(FAILED, text)
        self.unavailable = unavailable
        """Whether the model is down, so that a retry with other inputs would fail too."""


Infer = Callable[[BoundGraph, _Arrays], _Arrays]
"""Runs a Triton model once. Inputs and outputs are in the order of the graph's ports. Raises ModelError."""


class BoundModel:
    def __init__(self, graph: BoundGraph, infer: Infer) -> None:
        self.graph = graph
        self._infer = infer
        self._dtypes = [NUMPY_TYPES.get(port.type or "") for port in graph.inputs]
        self._unbatched = [index for index, port in enumerate(graph.inputs) if not port.stacked]
        self._dynamic = [index for index, port in enumerate(graph.inputs) if port.shape is None or -1 in port.shape]

    def run(self, instances: Instances) -> list[Outcome]:
        outcomes: dict[int, Outcome] = {}
        groups: dict[object, dict[int, _Arrays]] = {}
        size = self.graph.batch_size
        may_differ = size > 1 and bool(self._unbatched or self._dynamic)
        for number, values in enumerate(instances):
            try:
                arrays = self._validate(values)
            except ValueError as error:
                outcomes[number] = Failure(INVALID_INPUT, str(error))
            else:
                groups.setdefault(self._batch_key(arrays) if may_differ else None, {})[number] = arrays
        for group in groups.values():
            members = list(group.values())
            results = []
            for start in range(0, len(members), size):
                results += self._run_isolating_failures(members[start : start + size])
            outcomes.update(zip(group, results, strict=True))
        return [outcomes[number] for number in range(len(instances))]

    def _validate(self, values: Sequence[Value]) -> _Arrays:
        ports = self.graph.inputs
        if len(values) != len(ports):
            raise ValueError(
                f"Given model inputs count {len(values)} is not equal to the count {len(ports)} of the model"
            )
        arrays = []
        for index, (port, value) in enumerate(zip(ports, values, strict=True)):
            exact = type(value) is np.ndarray and value.dtype is self._dtypes[index] and value.shape == port.shape
            arrays.append(value if exact and not isinstance(value, Blob) else _to_model_input(index, port, value))
        return arrays

    def _batch_key(self, arrays: _Arrays) -> object:
        """Instances may share a run if their shapes match, and their inputs without a batch axis are equal."""
        unbatched = [arrays[index] for index in self._unbatched]
        return (
            *((arrays[index].dtype, arrays[index].shape) for index in self._dynamic),
            *(tuple(array.flat) if array.dtype == object else array.tobytes() for array in unbatched),
        )

    def _run_isolating_failures(self, batch: Sequence[_Arrays]) -> list[Outcome]:
        """If the run fails, retry each half, until only the instances that cause the error fail."""
        try:
            return self._run_once(batch)
        except ModelError as error:
            if len(batch) == 1 or error.unavailable or self.graph.stateful:
                return [error.failure] * len(batch)
        half = len(batch) // 2
        return self._run_isolating_failures(batch[:half]) + self._run_isolating_failures(batch[half:])

    def _run_once(self, batch: Sequence[_Arrays]) -> list[Outcome]:
        graph, count = self.graph, len(batch)
        rows = graph.batch_size if graph.padded else count
        inputs = [
            _stack([arrays[index] for arrays in batch], rows) if port.stacked else batch[0][index]
            for index, port in enumerate(graph.inputs)
        ]
        columns: list[Sequence[Value]] = []
        for index, (port, array) in enumerate(zip(graph.outputs, self._infer(graph, inputs), strict=True)):
            if port.stacked and array.shape[:1] != (rows,):
                raise ModelError(
                    f"Model output {index} has shape {list(array.shape)} for a batch of {rows}; "
                    "if its first axis is no batch axis, declare the model with with_batch_dim=False",
                )
            parts = [array[row, ...] for row in range(count)] if port.stacked else [array]
            columns.append(parts if array.dtype in TYPE_NAMES else [_to_blob(index, port, part) for part in parts])
        return list(map(list, zip(*columns, strict=True)))


def _to_model_input(index: int, port: Port, value: Value) -> NDArray[Any]:
    """Like MindSpore Serving, check the byte size and then the type, and reshape to a fixed shape. Never cast."""
    if port.type in (STR, BYTES) or (port.type is None and isinstance(value, Blob)):
        return _to_string_input(index, port, value)
    fixed = port.shape is not None and -1 not in port.shape
    if port.type and port.shape is not None and fixed and not isinstance(value, Blob):
        size = math.prod(port.shape) * NUMPY_TYPES[port.type].itemsize
        if value.nbytes != size:
            raise ValueError(
                f"Given model input {index} size {value.nbytes} not match the size {size} defined in model"
            )
    if isinstance(value, Blob) or port.type not in (None, type_name(value)):
        raise _wrong_type(index, port, value)
    if port.shape is None:
        return value
    if fixed:
        return value.reshape(port.shape)
    if value.ndim != len(port.shape) or any(n not in (-1, m) for n, m in zip(port.shape, value.shape, strict=True)):
        given, wanted = list(value.shape), list(port.shape)
        raise ValueError(f"Given model input {index} shape {given} not match the shape {wanted} defined in model")
    return value


def _to_string_input(index: int, port: Port, value: Value) -> NDArray[Any]:
    """Also accepts a uint8 vector, because that is how a stage function receives bytes."""
    if not isinstance(value, Blob) and (type_name(value), value.ndim) != ("uint8", 1):
        raise _wrong_type(index, port, value)
    data = bytes(value.data) if isinstance(value, Blob) else value.tobytes()
    shape = value.shape if port.type is None else (1,) * len(port.shape or ())
    return np.array([data], object).reshape(shape)


def _wrong_type(index: int, port: Port, value: Value) -> ValueError:
    return ValueError(
        f"Given model input {index} data type {mindspore_name(type_name(value))} not match the data type "
        f"{mindspore_name(str(port.type))} defined in model"
    )


def _stack(arrays: _Arrays, rows: int) -> NDArray[Any]:
    """Like MindSpore Serving, pad a short batch with copies of its first instance."""
    return np.concatenate([array[None] for array in arrays + arrays[:1] * (rows - len(arrays))])


def _to_blob(index: int, port: Port, array: NDArray[Any]) -> Blob:
    if array.dtype != object or array.size != 1:
        raise ModelError(f"Model output {index} holds {array.size} strings for one instance; only one can be sent")
    return Blob(port.type or BYTES, (), bytearray(array.item()))
