"""One run of a graph, in terms that do not depend on the framework."""

import enum
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

Axes = tuple[int, ...] | slice
ALL_AXES = slice(None)
AXES_AFTER_FIRST = slice(1, None)
Constant = Callable[[int], tuple[int, ...] | None]
"""Gives a rule the values of a node's input, by index: None if it is not a constant, and () if it is omitted."""


class OpKind(enum.Enum):
    COMPUTES = enum.auto()
    CARRIER = enum.auto()
    """Passes its input on unchanged."""
    MEASURES = enum.auto()
    """Gives its input's sizes, not its values."""
    MIMICS = enum.auto()
    """Gives constants, in a shape that follows its input's."""
    UNKNOWN = enum.auto()


class Rule(NamedTuple):
    """How an op treats its inputs."""

    kind: OpKind
    axes: Axes = ()
    """The axes of its first input along which it mixes values; or, if it measures, those that it measures."""
    sizing: Axes = ()
    """The inputs that only say how large the output is, or where in it values go."""
    picks: Axes | None = None
    """If it only selects elements of its first input, a vector: their indexes."""


class Op(NamedTuple):
    type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    rule: Rule
    conditions: tuple[str, ...] = ()
    """The tensors that decide whether it runs."""


@dataclass(frozen=True)
class Trace:
    ops: Sequence[Op]
    inputs: Mapping[str, str]
    """The tensor that each of the signature's inputs feeds, if the graph reads it."""
    results: tuple[str, ...]
    shapes: Mapping[str, tuple[int, ...]]
    """A tensor in a branch that was not taken has none."""

    def needed(self) -> set[str]:
        """The tensors that the results are computed from."""
        sources = {tensor: (*op.inputs, *op.conditions) for op in self.ops for tensor in op.outputs}
        return _closure(self.results, lambda tensor: sources.get(tensor, ()))

    def downstream(self, start: Iterable[str], reads: Callable[[Op], Iterable[str]]) -> set[str]:
        """The tensors that `start` flows into, following only the inputs that `reads` returns for each op."""
        derived: dict[str, list[str]] = defaultdict(list)
        for op in self.ops:
            for tensor in (*reads(op), *op.conditions):
                derived[tensor].extend(op.outputs)
        return _closure(start, lambda tensor: derived.get(tensor, ()))


def places(axes: Axes, length: int) -> Sequence[int]:
    return range(length)[axes] if isinstance(axes, slice) else [axis + length if axis < 0 else axis for axis in axes]


def _closure(start: Iterable[str], neighbours: Callable[[str], Iterable[str]]) -> set[str]:
    found = set(start)
    pending = list(found)
    while pending:
        fresh = set(neighbours(pending.pop())) - found
        found |= fresh
        pending += fresh
    return found
