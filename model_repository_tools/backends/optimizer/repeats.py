"""Computes the user once: a graph in which any input may have one row, standing for all the rows of the call.

A ranker's clients repeat the user's features on every row. Each op here runs on as many rows as the inputs behind it
have. So an op that depends only on repeated inputs runs on one row, and its result is broadcast where it meets an input
that differs. Which inputs repeat is decided for each call, and this one graph serves every choice.

That is right only for an op whose facts say what repeating the rows does to it. Any other op, and all that follows it,
runs on every row. A tensor that cannot be broadcast, such as a list of indices, is computed again from one that can.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from .facts import SAME, TILED, is_understood
from .graph import Graph, Node, Value, in_order
from .sizes import Size

MAX_BROADCAST_RANK = 5  # TensorFlow's limit.

_BROADCASTING = ("Add", "AddV2", "Mul", "Sub")

_Group = frozenset[int]
"""Some inputs, by their places. An op that runs for a group has as many rows as the group's input that has most."""


def allow_single_rows(graph: Graph, roots: Sequence[Value], inputs: Sequence[Value], counts: Value) -> list[Value]:
    """`inputs` all have the same symbol for their rows. `counts` will hold each one's rows, and then the call's."""
    rows, whole_call = (inputs[0].shape or (0,))[0], frozenset([len(inputs)])
    nodes = in_order(roots)
    own = {value.node: frozenset([place]) for place, value in enumerate(inputs)}
    for node in nodes:
        own.setdefault(node, frozenset().union(*(own[source] for source in node.sources)))

    def group_for(node: Node, reader: _Group, value: Value | None = None) -> _Group:
        """The group for which a node runs, given that of the node that reads its value, or waits for it."""
        is_portable = value is None or value.facts.repeat is SAME or _can_broadcast(value, rows)
        return own[node] if is_understood(node) and is_portable else reader

    groups: dict[Node, dict[_Group, None]] = defaultdict(dict)
    for root in roots:
        groups[root.node][group_for(root.node, whole_call, root)] = None
    for node in reversed(nodes):
        for group in groups[node]:
            for source, value in [*((value.node, value) for value in node.inputs), *((n, None) for n in node.after)]:
                groups[source][group_for(source, group, value)] = None

    copies: dict[tuple[Node, _Group], Node] = {}

    broadcasts: dict[tuple[Value, _Group], dict[_Group, Value]] = defaultdict(dict)

    def value_for(value: Value, reader: _Group) -> Value:
        group = group_for(value.node, reader, value)
        copy = copies[value.node, group].outputs[value.index]
        if group == reader or value.facts.repeat is SAME:
            return copy
        # A broadcast for fewer of the inputs usually has all the rows already, and then this one copies nothing.
        made = broadcasts[value, group]
        widest = max((one for one in made if one < reader or reader == whole_call != one), key=len, default=None)
        return made.setdefault(reader, _broadcast(graph, made[widest] if widest else copy, value, counts, reader))

    for node in nodes:
        for group in groups[node]:
            after = [copies[source, group_for(source, group)] for source in node.after]
            # An op that broadcasts by itself needs no help, if its operands give it all the rows of its group.
            # A control input gives it none, and neither does an operand such as a maximum over the rows.
            given = (group_for(value.node, group, value) for value in node.inputs if value.facts.repeat is TILED)
            is_as_it_is = node.op in _BROADCASTING and is_understood(node) and group == frozenset().union(*given)
            readers = [group_for(value.node, group, value) if is_as_it_is else group for value in node.inputs]
            copies[node, group] = graph.copy(node, list(map(value_for, node.inputs, readers)), after)
    return [value_for(root, whole_call) for root in roots]


def _can_broadcast(value: Value, rows: Size) -> bool:
    shape = value.shape or ()
    return value.facts.repeat is TILED and shape[0] == rows and len(shape) <= MAX_BROADCAST_RANK


def _broadcast(graph: Graph, copy: Value, value: Value, counts: Value, group: _Group) -> Value:
    """It costs nothing if the tensor has the group's rows already."""
    rows = graph.add("Max", graph.add("GatherV2", counts, sorted(group), 0), 0, keep_dims=True)
    others = (value.shape or ())[1:]
    if all(isinstance(size, int) for size in others):
        rest = graph.constant(np.array(others, np.int32))
    else:
        rest = graph.add("Slice", graph.add("Shape", copy), [1], [-1])
    return graph.add("BroadcastTo", copy, graph.add("ConcatV2", [rows, rest], 0))
