"""Describes a subgraph in full, so that a rule cannot take a near miss for the real thing.

    op.Reshape(op.Where(Name("mask")), [-1])

matches those two ops only if each has exactly these inputs, no control input, and the default for every attribute that
the pattern does not give. A number or a list matches a tensor that is known to hold just that. A `Name` matches any
tensor, and the same one wherever it stands.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from .graph import Node, Value

Found = dict[str, Value]
ANY = object()
"""For an attribute that makes no difference to the rule."""


@dataclass(frozen=True)
class Name:
    name: str
    pattern: Any = None
    """If given, the tensor has to match it too."""


class OneOf:
    def __init__(self, *choices: Any) -> None:
        self.choices = choices


@dataclass(frozen=True)
class Op:
    op: str
    inputs: tuple[Any, ...]
    attrs: Mapping[str, Any]
    index: int = 0

    def __getitem__(self, index: int) -> Op:
        """Another output than the first."""
        return dataclasses.replace(self, index=index)


class _Ops:
    def __getattr__(self, name: str) -> Callable[..., Op]:
        return lambda *inputs, **attrs: Op(name, inputs, attrs)


op = _Ops()


def add(left: object, right: object) -> OneOf:
    return OneOf(op.AddV2(left, right), op.Add(left, right))


def gather(table: object, ids: object) -> OneOf:
    return OneOf(op.GatherV2(table, ids, 0), op.ResourceGather(table, ids, dtype=ANY))


def column_of(matrix: object, number: int) -> Op:
    """`matrix[:, number]`"""
    return op.StridedSlice(matrix, [0, number], [0, number + 1], [1, 1], begin_mask=1, end_mask=1, shrink_axis_mask=2)


def maybe_cast(pattern: object, to: Any) -> OneOf:
    return OneOf(op.Cast(pattern, DstT=to), pattern)


class Matcher:
    """Remembers the nodes of its matches. The rule that uses it answers for the ways in which those can fail."""

    def __init__(self) -> None:
        self.nodes: set[Node] = set()

    def __call__(self, pattern: Any, value: Value, **known: Value) -> Found | None:
        """What each name matched. `known` has the names that are settled already."""
        if (match := _match(pattern, value, known, ())) is None:
            return None
        found, nodes = match
        self.nodes.update(nodes)
        return {**found, "": value}  # Never empty, so that it can be tested for truth.


def _match(pattern: Any, value: Value, found: Found, nodes: tuple[Node, ...]) -> tuple[Found, tuple[Node, ...]] | None:
    if isinstance(pattern, Name):
        if found.get(pattern.name, value) is not value:
            return None
        found = {**found, pattern.name: value}
        return (found, nodes) if pattern.pattern is None else _match(pattern.pattern, value, found, nodes)
    if isinstance(pattern, OneOf):
        return next(filter(None, (_match(choice, value, found, nodes) for choice in pattern.choices)), None)
    if not isinstance(pattern, Op):
        return (found, nodes) if value.facts.content is not None and value.facts.content.tolist() == pattern else None
    node = value.node
    if (node.op, value.index, len(node.inputs), node.after) != (pattern.op, pattern.index, len(pattern.inputs), ()):
        return None
    if node.settings.keys() - pattern.attrs.keys():
        return None
    for key, wanted in pattern.attrs.items():
        choices = wanted.choices if isinstance(wanted, OneOf) else (wanted,)
        if wanted is not ANY and node.attrs[key] not in choices:
            return None
    match: tuple[Found, tuple[Node, ...]] | None = found, (*nodes, node)
    for part, given in zip(pattern.inputs, node.inputs, strict=True):
        match = match and _match(part, given, *match)
    return match
