"""Looks in a graph for anything that couples rows.

A probe can miss a coupling that only rare values set off, such as clipping by the largest value in the call.
The graph shows it whatever the values. So the graph is run at two row counts and every shape is recorded. Each
tensor between the inputs' values and the outputs must then have exactly one axis that grew with the rows: none
means that rows were reduced or selected, and two that they were paired. And no op may work along that axis,
as a softmax over rows would. An op that we have no rule for is a doubt.
"""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

Axes = tuple[int, ...] | slice
ALL_AXES = slice(None)
AXES_AFTER_FIRST = slice(1, None)
TRACED_ROWS = (3, 5)


class Kind(enum.Enum):
    COMPUTES = enum.auto()
    CARRIER = enum.auto()
    """Hands a value on unchanged."""
    SHAPE_ONLY = enum.auto()
    """Reads its input's shape but not its values."""
    UNKNOWN = enum.auto()


class Op(NamedTuple):
    name: str
    type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    kind: Kind
    axes: Axes
    """The axes of its first input along which it mixes values."""


@dataclass(frozen=True)
class Trace:
    """One run of a signature."""

    ops: Sequence[Op]
    inputs: Mapping[str, str]
    """The tensor that each of the signature's inputs feeds."""
    results: tuple[str, ...]
    shapes: Mapping[str, tuple[int, ...]]
    """A tensor in a branch that was not taken has none."""

    def needed(self) -> set[str]:
        """The tensors that the results are computed from."""
        sources = {tensor: op.inputs for op in self.ops for tensor in op.outputs}
        return _closure(self.results, lambda tensor: sources.get(tensor, ()))

    def dependent(self) -> set[str]:
        """The tensors that depend on the inputs' values."""
        derived: dict[str, list[str]] = defaultdict(list)
        for op in self.ops:
            for tensor in op.inputs if op.kind is not Kind.SHAPE_ONLY else ():
                derived[tensor].extend(op.outputs)
        return _closure(self.inputs.values(), lambda tensor: derived.get(tensor, ()))


def find_coupling(few: Trace, many: Trace) -> str | None:
    """Given runs at TRACED_ROWS, say what might couple rows, or return None."""
    suspects = few.needed() & few.dependent()

    def row_axes(tensor: str) -> list[int] | None:
        """The axes that grew with the rows: None if the tensor was never made, none if it grew otherwise."""
        before, after = few.shapes.get(tensor), many.shapes.get(tensor)
        if before is None or after is None:
            return None if before is after else []
        if len(before) != len(after):
            return []
        grown = [axis for axis in range(len(before)) if before[axis] != after[axis]]
        in_step = all(before[axis] * TRACED_ROWS[1] == after[axis] * TRACED_ROWS[0] for axis in grown)
        return grown if in_step else []

    # TensorFlow lists ops in no fixed order, and a build must give the same reason every time.
    findings = []
    for op in few.ops:
        outputs = suspects.intersection(op.outputs)
        if not outputs or op.kind is Kind.CARRIER or outputs.issubset(few.inputs.values()):
            continue
        if op.kind is Kind.UNKNOWN:
            findings.append((2, op.type, "is an op whose effect on rows is not known"))
        elif any(axes is not None and len(axes) != 1 for axes in map(row_axes, outputs)):
            first_to_lose_them = any(len(row_axes(tensor) or ()) == 1 for tensor in suspects.intersection(op.inputs))
            findings.append((0 if first_to_lose_them else 3, op.type, "combines or selects rows"))
        elif _works_along(op, row_axes(op.inputs[0]) or (), few.shapes.get(op.inputs[0], ())):
            findings.append((1, op.type, "works across rows"))
    return "the graph's {1} {2}".format(*min(findings)) if findings else None


def _works_along(op: Op, row_axes: Sequence[int], shape: tuple[int, ...]) -> bool:
    rank = len(shape)
    mixed = range(rank)[op.axes] if isinstance(op.axes, slice) else [axis % max(rank, 1) for axis in op.axes]
    return any(axis in mixed for axis in row_axes)


def _closure(start: Iterable[str], neighbours: Callable[[str], Iterable[str]]) -> set[str]:
    found = set(start)
    pending = list(found)
    while pending:
        fresh = set(neighbours(pending.pop())) - found
        found |= fresh
        pending += fresh
    return found
