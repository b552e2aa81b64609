"""Runs a signature on its rewritten graph (see `optimizer`), and on the original wherever that one has to decide."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import starmap
from operator import attrgetter
from typing import Any

import numpy as np

from tritongate_core.repeated_rows import MIN_REPEATED_ROWS, repeated_row
from tritongate_core.tensor import Arrays, Tensor, to_array

from .inline_choice import InlineChoice
from .optimizer.plan import Plan
from .runner import InputRejectedError, ModelFaultError
from .tensorflow_graph import Endpoint, node_name
from .tensorflow_signature import SignatureRunner

_REUSED_BYTES = 16 << 20
_ROW_COUNTS = "\0row counts"  # No signature's input has this name.


class _RewrittenGraph:
    """One rewritten form of the signature, which can run on TensorFlow's threads or inline."""

    def __init__(self, original: SignatureRunner, inputs: Mapping[str, Endpoint], outputs: Mapping[str, str]) -> None:
        ends = _renamed(original.outputs, outputs)
        self.on_pools, self.inline = original.on(inputs, ends), original.on(inputs, ends, inline=True)
        self._choice = InlineChoice()
        self._nodes = {key: node_name(end.tensor) for key, end in original.outputs.items()}

    def run(self, inputs: Mapping[str, Any], outputs: Sequence[str], size: int) -> Arrays:
        # The original runs a node whole, such as a TensorFlow 2 signature's call, and fails if any of its outputs does.
        nodes = {self._nodes[key] for key in outputs}
        whole = [key for key, node in self._nodes.items() if node in nodes]
        results = self._choice.run(size, *(partial(one.run, inputs, whole) for one in (self.on_pools, self.inline)))
        return {key: results[key] for key in outputs}


class OptimizedRunner:
    def __init__(self, original: SignatureRunner, plan: Plan) -> None:
        self.summary = plan.summary
        self._original = original
        inputs = _renamed(original.inputs, plan.inputs)
        self._rewritten = _RewrittenGraph(original, inputs, plan.outputs)
        self._for_single_rows = None
        if plan.outputs_for_single_rows:
            counts = {_ROW_COUNTS: Endpoint(plan.row_counts, None, (len(plan.row_inputs) + 1,))}
            self._for_single_rows = _RewrittenGraph(original, inputs | counts, plan.outputs_for_single_rows)
        keys = {end.tensor: key for key, end in original.inputs.items()}
        self._row_inputs = [keys[tensor] for tensor in plan.row_inputs]
        self._declared = {key: end.shape for key, end in original.inputs.items()}
        graphs = filter(None, (self._rewritten, self._for_single_rows))
        self._runners = [runner for graph in graphs for runner in (graph.on_pools, graph.inline)]

    def decode_strings(self) -> None:
        for runner in self._runners:
            runner.decode_strings(is_rewritten=True)

    def prepare(self) -> None:
        """The original is prepared only when a call needs it, which saves seconds of loading and much memory."""
        for runner in self._runners:
            runner.prepare()
        # glibc hands freed memory back to the kernel unless it has seen a block of that size freed before. A ranker
        # would then take a page fault for each page of its larger tensors, on every call.
        np.empty(_REUSED_BYTES, np.uint8)

    def run(self, inputs: Mapping[str, Any], outputs: Sequence[str]) -> Arrays:
        if self.fits(inputs):
            with contextlib.suppress(InputRejectedError, ModelFaultError, RuntimeError):
                return self.run_rewritten(inputs, outputs)
        arrays = {key: to_array(value) if isinstance(value, Tensor) else value for key, value in inputs.items()}
        return self._original.run(arrays, outputs)

    def fits(self, inputs: Mapping[str, Any]) -> bool:
        """Whether the call is one that the rewrites were derived for: each input has its declared shape, and a row."""
        if not self._declared.keys() <= inputs.keys():
            return False
        shapes = map(attrgetter("shape"), map(inputs.__getitem__, self._declared))
        return all(starmap(_is_declared, set(zip(self._declared.values(), shapes, strict=True))))  # Most are alike.

    def run_rewritten(self, inputs: Mapping[str, Any], outputs: Sequence[str]) -> Arrays:
        """For a call that fits."""
        size = max([1, *map(math.prod, set(map(attrgetter("shape"), inputs.values())))])
        if self._for_single_rows and (single_rows := self._single_rows(inputs)):
            return self._for_single_rows.run({**inputs, **single_rows}, outputs, size)
        return self._rewritten.run(inputs, outputs, size)

    def _single_rows(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """One row of each input that is the same on every row, and the row counts; nothing if there is none."""
        rows = inputs[self._row_inputs[0]].shape[0]
        if rows < MIN_REPEATED_ROWS:
            return {}
        found = {}
        for key in self._row_inputs:
            value = inputs[key]
            if value.shape[0] != rows:
                return {}
            if (row := repeated_row(value) if type(value) is Tensor else _repeated_array_row(value)) is not None:
                found[key] = row
        if found:
            found[_ROW_COUNTS] = np.array([*[1 if key in found else rows for key in self._row_inputs], rows], np.int32)
        return found


def _is_declared(declared: tuple[int, ...] | None, shape: tuple[int, ...]) -> bool:
    if declared is None:
        return True
    is_alike = len(shape) == len(declared) and shape[:1] != (0,)
    return is_alike and all(wanted in (-1, size) for wanted, size in zip(declared, shape, strict=True))


def _renamed(ends: Mapping[str, Endpoint], tensors: Mapping[str, str]) -> dict[str, Endpoint]:
    return {key: dataclasses.replace(end, tensor=tensors[end.tensor]) for key, end in ends.items()}


def _repeated_array_row(array: Any) -> Any:
    """Numbers are compared as bytes, since 0.0 equals -0.0, and NaN equals nothing."""
    values = array.ravel().tolist() if array.dtype == object else array.tobytes()
    return array[:1] if values == values[: len(values) // len(array)] * len(array) else None
