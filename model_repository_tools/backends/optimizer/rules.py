"""Applies rules to a graph, and has those that are not about feature columns."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from .facts import ELEMENTWISE, is_all_true
from .graph import INPUT, ORIGINAL, Graph, Node, Value, in_order
from .patterns import Found, Matcher, Name, OneOf, add, op

_MAX_FOLDED_SHIFT = 32  # A larger one cancels a large product, which would magnify a change in its rounding.


@dataclass
class Rewriting:
    """What a rule works with."""

    graph: Graph
    readers: Mapping[Value, Sequence[Node]]
    """The nodes that read each value, in the graph as it was before the rules."""
    shared: set[Value] = field(default_factory=set)
    """The rebuilt values that more than one op reads."""
    match: Matcher = field(default_factory=Matcher)


Rule = Callable[[Rewriting, Value], Value | None]
"""Gives a cheaper value that is equal to the given one, or None."""


def rewrite(graph: Graph, roots: Sequence[Value], rules: Sequence[Rule]) -> tuple[list[Value], Counter[Rule]]:
    """Return the new roots, and how often each rule applied."""
    readers = defaultdict(list)
    for node in (node for node in in_order(roots) if node.op != "Shape"):
        for value in node.inputs:
            readers[value].append(node)
    rewriting, applied = Rewriting(graph, readers), Counter[Rule]()

    def change(old: Value, value: Value) -> Value:
        for rule in rules:
            rewriting.match = Matcher()
            if (new := rule(rewriting, value)) and _keeps_failures(value, new, rewriting.match.nodes):
                graph.successors |= {node: new.node for node in rewriting.match.nodes if not new.node.depends_on(node)}
                applied[rule] += 1
                value = new
        if len(readers[old]) > 1:
            rewriting.shared.add(value)
        return value

    return graph.replace(roots, change), applied


def _keeps_failures(old: Value, new: Value, matched: set[Node]) -> bool:
    """Whether each op behind the old value is still run, was matched by the rule, or cannot fail."""
    pending, seen = [old.node], set[Node]()
    while pending:
        node = pending.pop()
        if node not in seen and not new.node.depends_on(node):
            if node not in matched and not _cannot_fail(node):
                return False
            seen.add(node)
            pending += node.sources
    return True


def _cannot_fail(node: Node) -> bool:
    if node.op in (INPUT, ORIGINAL) or len(node.outputs) != 1:
        return not node.sources
    (output,) = node.outputs
    if node.op in ELEMENTWISE and output.shape is not None:
        return all(value.shape in (output.shape, ()) for value in node.inputs)
    is_total = node.op in ("ExpandDims", "Where", "ReadVariableOp") or is_all_true(output)
    return output.facts.content is not None or (is_total and output.shape is not None)


_X, _SIZES = Name("x"), Name("sizes")


def drop_idle_op(rewriting: Rewriting, value: Value) -> Value | None:
    """An op that returns its input: a reshape to the same shape, a tile by ones, a transpose that moves no axis."""
    match, rank = rewriting.match, len(value.shape or ())
    if value.node.op == "SparseReshape":
        indices, old, _ = value.node.inputs
        sizes = None if old.facts.content is None else tuple(old.facts.content.tolist())
        is_idle = sizes and indices.facts.bounds == sizes == value.node.outputs[0].facts.bounds
        found = match(op.SparseReshape(_X, Name("old"), Name("new"))[value.index], value)
        return (indices, old)[value.index] if found and is_idle else None
    reshape = op.Reshape(OneOf(op.ExpandDims(_X, Name("axis")), _X), _SIZES)
    for pattern in (reshape, op.Reshape(_X, _SIZES), op.Tile(_X, [1] * rank), op.Transpose(_X, list(range(rank)))):
        if (found := match(pattern, value)) and rank and found["x"].shape == value.shape:
            return found["x"]
    return None


_PRODUCT = Name("product", op.MatMul(_X, Name("weights")))
_LAYER = Name("layer", OneOf(op.BiasAdd(_PRODUCT, Name("bias")), _PRODUCT))
_RESHAPED = Name("reshaped", op.Reshape(_LAYER, _SIZES))
_SCALED = Name("scaled", op.Mul(OneOf(_RESHAPED, _LAYER), Name("scale")))
_BATCH_NORM = add(_SCALED, Name("shift"))


def join_layer(rewriting: Rewriting, value: Value) -> Value | None:
    """A dense layer on three axes is reshaped before its bias and its Relu, which keeps TensorFlow from fusing them."""
    found = rewriting.match(OneOf(op.BiasAdd(_RESHAPED, Name("added")), op.Relu(_RESHAPED)), value)
    if not found or not _keeps_width(found):
        return None
    joined = rewriting.graph.copy(value.node, [found["layer"], *value.node.inputs[1:]], ())
    return rewriting.graph.add("Reshape", joined.outputs[0], found["sizes"])


def fold_batch_norm(rewriting: Rewriting, value: Value) -> Value | None:
    """(x W + b) scale + shift = x (W scale) + (b scale + shift), where all but x are constant."""
    graph, found = rewriting.graph, rewriting.match(_BATCH_NORM, value)
    if not found or not _keeps_width(found):
        return None
    if any(found.get(name) in rewriting.shared for name in ("product", "layer", "reshaped", "scaled")):
        return None  # The product would be computed twice.
    given = {name: found[name].facts.content for name in ("weights", "scale", "shift", "bias") if name in found}
    if len(constants := {name: array for name, array in given.items() if array is not None}) < len(given):
        return None
    weights, scale, shift, *biases = constants.values()
    if weights.dtype.kind != "f" or any(vector.shape != weights.shape[1:] for vector in (scale, shift, *biases)):
        return None
    with np.errstate(all="ignore"):
        weights, bias = weights * scale, biases[0] * scale + shift if biases else shift
    if not np.isfinite(weights).all() or not (np.abs([bias, shift]) <= _MAX_FOLDED_SHIFT).all():
        return None
    layer = graph.add("BiasAdd", graph.add("MatMul", found["x"], weights), bias)
    return graph.add("Reshape", layer, found["sizes"]) if "sizes" in found else layer


def _keeps_width(found: Found) -> bool:
    """Whether the layer's last axis is still the last one after its reshape, if it has one."""
    before, after = found["layer"].shape, found.get("reshaped", found["layer"]).shape
    return bool(before and after and len(after) > 1 and before[-1] == after[-1])
