"""One run of a graph, in terms that do not depend on the framework."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from model_repository_tools.row_check.facts import Op, Shapes


@dataclass(frozen=True)
class Trace:
    ops: Sequence[Op]
    inputs: Mapping[str, str]
    """The tensor that each of the signature's inputs feeds, if the graph reads it."""
    results: tuple[str, ...]
    shapes: Shapes

    def needed(self) -> set[str]:
        """The tensors that the results are computed from."""
        sources = {tensor: _sources(op) for op in self.ops for tensor in op.outputs if tensor}
        return closure(self.results, lambda tensor: sources.get(tensor, ()))


def downstream(ops: Iterable[Op], start: Iterable[str], through: Callable[[Op], bool] = lambda op: True) -> set[str]:
    """The tensors that `start` flows into."""
    derived: dict[str, list[str]] = defaultdict(list)
    for op in filter(through, ops):
        for tensor in _sources(op):
            derived[tensor].extend(op.outputs)
    return closure(start, lambda tensor: derived.get(tensor, ()))


def _sources(op: Op) -> tuple[str, ...]:
    return *op.inputs, *op.conditions, op.feedback


def closure(start: Iterable[str], neighbours: Callable[[str], Iterable[str]]) -> set[str]:
    """`start`, and all tensors that can be reached from it. An empty name stands for no tensor."""
    found = set(start) - {""}
    pending = list(found)
    while pending:
        fresh = set(neighbours(pending.pop())) - found - {""}
        found |= fresh
        pending += fresh
    return found
