"""Computes the first layer of DIN's attention without its input, which is the largest tensor of such a ranker.

DIN tiles the item's vector q along the history k, and feeds [q, k, q - k, q k] to a dense layer. With its weights cut
into the matching blocks A, B, C and D, that layer is

    q (A + C) + k (B - C) + (q k) D

Only the last term has to be computed for each pair of an item and a step. The first is computed once for each item,
and the second once for all items if they are for one user.
"""

from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from .graph import Graph, Node, Serialized, Value
from .patterns import Name, OneOf, op
from .rules import Rewriting
from .sizes import product

_MAX_FOLDED_RATIO = 32  # If C outweighs A or B by more, q C and k C may cancel, and magnify their rounding.

_ONE_BOOL = Serialized(tf.compat.v1.AttrValue(list={"type": [tf.bool.as_datatype_enum]}).SerializeToString())
_KEYS, _TILES = Name("keys"), Name("tiles", op.Tile(Name("query"), Name("times")))
_TILED = Name("tiled", OneOf(op.Reshape(_TILES, Name("sizes")), _TILES))
_PAIRS = Name("pairs", op.ConcatV2(_TILED, _KEYS, op.Sub(_TILED, _KEYS), op.Mul(_TILED, _KEYS), OneOf(2, -1)))
_FLAT = Name("flat", op.Reshape(Name("pairs"), Name("flat_sizes")))
_LAYER = op.BiasAdd(Name("product", op.MatMul(_FLAT, Name("weights"))), Name("bias"))


def factor_attention(rewriting: Rewriting, value: Value) -> Value | None:
    graph, found = rewriting.graph, rewriting.match(_LAYER, value)
    if not found or not (sides := _query_and_keys(rewriting, found["pairs"])):
        return None
    weights, (_, steps, width) = found["weights"].facts.content, found["pairs"].shape or ()
    if weights is None or weights.dtype.kind != "f" or len(weights) != width:
        return None
    is_flat = found["flat"].shape in [(product([(side.shape or ())[0], steps]), width) for side in sides]
    if not is_flat or not rewriting.shared.isdisjoint(found[name] for name in ("pairs", "flat", "product")):
        return None
    a, b, c, d = np.split(weights, 4)
    for axis in (0, 1):
        if not (abs(c).sum(axis) <= _MAX_FOLDED_RATIO * np.minimum(abs(a).sum(axis), abs(b).sum(axis))).all():
            return None
    query, keys = sides
    pairs = graph.add("Mul", query, keys)
    total = graph.add("AddV2", _dense(graph, pairs, d), _dense(graph, keys, b - c))
    total = graph.add("AddV2", total, graph.add("BiasAdd", _dense(graph, query, a + c), found["bias"]))
    # An infinity would spread differently in the two forms, so such a call fails here, and is left to the original.
    check = graph.add("CheckNumerics", graph.add("Sum", pairs, [1, 2]), message=b"")
    return graph.add("Reshape", _after(graph, check.node, total), [-1, weights.shape[1]])


def measure_pairs(rewriting: Rewriting, value: Value) -> Value | None:
    """A layer on three axes reads its input's shape. That alone must not make the input be computed."""
    found = rewriting.match(op.Shape(Name("pairs")), value)
    if not found or not (sides := _query_and_keys(rewriting, found["pairs"])):
        return None
    sizes = [_size(rewriting.graph, side, axis) for axis, side in enumerate(sides)]
    return rewriting.graph.add("Pack", [*sizes, (found["pairs"].shape or ())[2]])


def _query_and_keys(rewriting: Rewriting, pairs: Value) -> tuple[Value, Value] | None:
    """As [rows, 1, width] and [rows, steps, width]. The keys fail if the two have different numbers of rows."""
    graph, found = rewriting.graph, rewriting.match(_PAIRS, pairs)
    if not found or len(found["keys"].shape or ()) != 3 or not found["query"].shape:
        return None
    query, keys = found["query"], found["keys"]
    (count, *query_row), (rows, steps, width) = query.shape or (), keys.shape or ()
    tile_row = [steps, width] if query_row == [1, width] else [product([steps, width])]
    if (
        not isinstance(width, int)
        or query_row not in ([width], [1, width])
        or found["tiles"].shape != (count, *tile_row)
    ):
        return None
    if found["tiled"].shape not in ((count, steps, width), (rows, steps, width)):
        return None
    if count != rows:
        same = graph.add("Equal", _size(graph, query, 0), _size(graph, keys, 0))
        keys = _after(graph, graph.node("Assert", [same, same], {"T": _ONE_BOOL}), keys)
    return graph.add("Reshape", query, [-1, 1, width]), keys


def _after(graph: Graph, check: Node, value: Value) -> Value:
    return graph.node("Identity", [value], {"T": value.dtype}, [check]).outputs[0]


def _dense(graph: Graph, steps: Value, weights: NDArray[Any]) -> Value:
    flat = graph.add("MatMul", graph.add("Reshape", steps, [-1, len(weights)]), weights)
    return graph.add(
        "Reshape", flat, graph.add("Pack", [_size(graph, steps, 0), _size(graph, steps, 1), weights.shape[1]])
    )


def _size(graph: Graph, value: Value, axis: int) -> Value:
    return graph.add("GatherV2", graph.add("Shape", value), axis, 0)
