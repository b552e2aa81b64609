"""Runs instances on a declared model: checks each, stacks those that may share a run, and cuts the outputs apart."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .binding import BoundGraph, Port
from .mindspore_api.values import (
    DTYPES,
    FAILED,
    INVALID_INPUT,
    NAMES,
    Blob,
    Failure,
    Outcome,
    Value,
    serving_name,
    type_name,
)

_Arrays = list[NDArray[Any]]
_TEXT = ("str", "bytes")


class ModelError(Exception):
    """A run failed."""

    def __init__(self, text: str, *, unavailable: bool = False) -> None:
        self.failure = Failure(FAILED, text)
        self.unavailable = unavailable
        """Whether other inputs would fail as well."""


Infer = Callable[[BoundGraph, _Arrays], _Arrays]
"""One run of a Triton model, by position. Raises ModelError."""


class BoundModel:
    def __init__(self, graph: BoundGraph, infer: Infer) -> None:
        self.graph = graph
        self._infer = infer
        self._dtypes = [DTYPES.get(port.type or "") for port in graph.inputs]
        self._shared = [index for index, port in enumerate(graph.inputs) if not port.stacked]
        self._varying = [index for index, port in enumerate(graph.inputs) if port.shape is None or -1 in port.shape]

    def run(self, instances: Sequence[Sequence[Value]]) -> list[Outcome]:
        outcomes: dict[int, Outcome] = {}
        groups: dict[object, dict[int, _Arrays]] = {}
        size = self.graph.batch_size
        may_differ = size > 1 and bool(self._shared or self._varying)
        for number, values in enumerate(instances):
            try:
                arrays = self._check(values)
            except ValueError as error:
                outcomes[number] = Failure(INVALID_INPUT, str(error))
            else:
                groups.setdefault(self._kind(arrays) if may_differ else None, {})[number] = arrays
        for group in groups.values():
            members = list(group.values())
            results = []
            for start in range(0, len(members), size):
                results += self._run_apart_on_failure(members[start : start + size])
            outcomes.update(zip(group, results, strict=True))
        return [outcomes[number] for number in range(len(instances))]

    def _check(self, values: Sequence[Value]) -> _Arrays:
        ports = self.graph.inputs
        if len(values) != len(ports):
            raise ValueError(
                f"Given model inputs count {len(values)} is not equal to the count {len(ports)} of the model"
            )
        arrays = []
        for index, value in enumerate(values):
            usual = (
                type(value) is np.ndarray and value.dtype is self._dtypes[index] and value.shape == ports[index].shape
            )
            arrays.append(value if usual and not isinstance(value, Blob) else _fit(index, ports[index], value))
        return arrays

    def _kind(self, arrays: _Arrays) -> object:
        """Equal for instances that may share a run."""
        shared = [arrays[index] for index in self._shared]
        return (
            *((arrays[index].dtype, arrays[index].shape) for index in self._varying),
            *(tuple(array.flat) if array.dtype == object else array.tobytes() for array in shared),
        )

    def _run_apart_on_failure(self, batch: Sequence[_Arrays]) -> list[Outcome]:
        try:
            return self._run_once(batch)
        except ModelError as error:
            if len(batch) == 1 or error.unavailable or self.graph.stateful:
                return [error.failure] * len(batch)
        half = len(batch) // 2
        return self._run_apart_on_failure(batch[:half]) + self._run_apart_on_failure(batch[half:])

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
            columns.append(parts if array.dtype in NAMES else [_blob(index, port, part) for part in parts])
        return list(map(list, zip(*columns, strict=True)))


def _fit(index: int, port: Port, value: Value) -> NDArray[Any]:
    """As MindSpore Serving does, look at the size and then the type, but not at the shape. Nothing is cast."""
    if port.type in _TEXT or (port.type is None and isinstance(value, Blob)):
        return _fit_text(index, port, value)
    fixed = port.shape is not None and -1 not in port.shape
    if port.type and port.shape is not None and fixed and not isinstance(value, Blob):
        size = math.prod(port.shape) * DTYPES[port.type].itemsize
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


def _fit_text(index: int, port: Port, value: Value) -> NDArray[Any]:
    """A stage sees bytes as an array of uint8, so that is taken too."""
    if not isinstance(value, Blob) and (type_name(value), value.ndim) != ("uint8", 1):
        raise _wrong_type(index, port, value)
    data = bytes(value.data) if isinstance(value, Blob) else value.tobytes()
    shape = value.shape if port.type is None else (1,) * len(port.shape or ())
    return np.array([data], object).reshape(shape)


def _wrong_type(index: int, port: Port, value: Value) -> ValueError:
    return ValueError(
        f"Given model input {index} data type {serving_name(type_name(value))} not match the data type "
        f"{serving_name(str(port.type))} defined in model"
    )


def _stack(arrays: _Arrays, rows: int) -> NDArray[Any]:
    """Short batches are filled with their first instance, as MindSpore Serving fills them."""
    first = arrays[0]
    stacked = np.empty((rows, *first.shape), first.dtype)
    for row, array in enumerate(arrays):
        stacked[row, ...] = array
    stacked[len(arrays) :] = first
    return stacked


def _blob(index: int, port: Port, array: NDArray[Any]) -> Blob:
    if array.dtype != object or array.size != 1:
        raise ModelError(f"Model output {index} holds {array.size} strings for one instance; only one can be sent")
    return Blob(port.type or "bytes", (), bytearray(array.item()))
