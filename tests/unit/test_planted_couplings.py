"""Random graphs in which one rare id sets off an op that mixes values along an axis.

Along the rows' axis, that is a coupling, and the probe never sends that id. Along another axis it is harmless.
The op sits among random layers, with the axes in a random order, and sometimes with the rows merged into another axis.
"""

from functools import partial

import numpy as np
import pytest

from model_repository_tools.sources.service import Mode
from tests.support.small_graphs import OnnxGraph, batching, merging_changes_answers, tensorflow_signature

RARE = 50256
INPUTS = {"x": ("float32", (4, 6)), "id": ("int64", (1, 1))}
END = 2**62


class Onnx:
    """Layers keep the shape [rows, 4, 6]. Mixers take a tensor of rank 3, and keep its shape."""

    def __init__(self):
        g = self.graph = OnnxGraph()
        self.transpose = lambda x, order: g.Transpose(x, perm=order)
        self.reshape, self.shape = g.Reshape, g.Shape
        self.rarely = lambda ids, rare, usual: g.Where(g.Equal(ids, RARE), rare, usual)

        def size(x, axis):
            return g.Gather(g.Shape(x), axis)

        def places(x, axis):
            return g.Range(0, size(x, axis), 1)

        def next_places(x, axis):
            return g.Mod(g.Add(places(x, axis), 1), size(x, axis))

        def spread(vector, axis):
            return g.Unsqueeze(vector, [other for other in range(3) if other != axis])

        def cut(x, start, end, axis):
            return g.Slice(x, [start], [end], [axis])

        def on_first(x, axis, function):
            order = swapped(0, axis)
            return g.Transpose(function(g.Transpose(x, perm=order)), perm=order)

        def triangular(x, axis):
            ones = g.Expand(1.0, g.Expand(size(x, axis), [2]))
            return g.Transpose(g.MatMul(g.Transpose(x, perm=swapped(2, axis)), g.Trilu(ones)), perm=swapped(2, axis))

        def shifted(x, axis):
            return cut(g.Pad(x, [int(place == axis) for place in range(6)]), 0, -1, axis)

        def grid(x, axis):
            return g.Expand(spread(next_places(x, axis), axis), g.Shape(x))

        self.layers = [
            lambda x, w: g.Add(x, g.Tanh(g.MatMul(x, w))),
            lambda x, w: g.Add(x, g.Einsum(x, w, equation="...i,ij->...j")),
            lambda x, w: g.Add(x, g.MatMul(g.Softmax(g.MatMul(x, g.Transpose(x, perm=[0, 2, 1]))), x)),
            lambda x, w: g.Add(x, g.Reshape(g.Gemm(g.Reshape(x, [-1, 6]), w), g.Shape(x))),
            lambda x, w: g.Add(x, g.Conv(x, np.resize(w, (4, 4, 3)), pads=[1, 1])),
            lambda x, w: g.Add(x, g.LayerNormalization(x, w[0])),
            lambda x, w: g.Add(x, g.Tile(w[None, :4], g.Concat(g.Shape(x, end=1), [1, 1], axis=0))),
            lambda x, w: g.Reshape(g.Flatten(x), [0, 4, -1]),
            lambda x, w: g.Gather(x, places(x, 0)),
        ]
        self.mixers = [
            lambda x, axis: g.Softmax(x, axis=axis),
            g.CumSum,
            lambda x, axis: g.Sub(x, g.ReduceMax(x, [axis])),
            lambda x, axis: g.LpNormalization(x, axis=axis),
            lambda x, axis: g.Slice(x, [-1], [-END], [axis], [-1]),
            lambda x, axis: g.Concat(cut(x, 1, END, axis), cut(x, 0, 1, axis), axis=axis),
            lambda x, axis: g.Add(x, cut(x, 0, 1, axis)),
            lambda x, axis: g.Einsum(x, x, equation=summed_with_itself(axis)),
            lambda x, axis: g.Gather(x, next_places(x, axis), axis=axis),
            lambda x, axis: g.GatherElements(x, grid(x, axis), axis=axis),
            lambda x, axis: g.ScatterElements(x, grid(x, axis), x, axis=axis),
            lambda x, axis: on_first(x, axis, lambda t: g.GatherND(t, g.Unsqueeze(next_places(t, 0), [1]))),
            lambda x, axis: on_first(x, axis, lambda t: g.ScatterND(t, g.Unsqueeze(next_places(t, 0), [1]), t)),
            lambda x, axis: g.TopK(x, g.Unsqueeze(size(x, axis), [0]), axis=axis, outputs=2),
            lambda x, axis: g.Div(x, g.Cast(size(x, axis), to=1)),
            lambda x, axis: g.Add(x, spread(g.Cast(places(x, axis), to=1), axis)),
            triangular,
            shifted,
            partial(refolded, self),
        ]

    def signature(self, function):
        return self.graph.signature(INPUTS, function("x", "id"))


class TensorFlow:
    def __init__(self):
        import tensorflow as tf

        self.transpose, self.reshape, self.shape = tf.transpose, tf.reshape, tf.shape
        self.rarely = lambda ids, rare, usual: tf.where(tf.equal(ids, RARE), rare, usual)

        def size(x, axis):
            return tf.shape(x)[axis]

        def next_places(x, axis):
            return (tf.range(size(x, axis)) + 1) % size(x, axis)

        def cut(x, axis, *bounds):
            return x[(*[slice(None)] * axis, slice(*bounds))]

        def on_first(x, axis, function):
            return tf.transpose(function(tf.transpose(x, swapped(0, axis))), swapped(0, axis))

        def triangular(x, axis):
            ones = tf.linalg.band_part(tf.ones([size(x, axis)] * 2), 0, -1)
            return tf.transpose(tf.transpose(x, swapped(2, axis)) @ ones, swapped(2, axis))

        def numbered(x):
            return x + tf.cast(tf.range(size(x, 0)), tf.float32)[:, None, None]

        self.layers = [
            lambda x, w: x + tf.tanh(x @ w),
            lambda x, w: x + tf.einsum("...i,ij->...j", x, w),
            lambda x, w: x + tf.nn.softmax(tf.matmul(x, x, transpose_b=True)) @ x,
            lambda x, w: x + tf.reshape(tf.reshape(x, [-1, 6]) @ w, tf.shape(x)),
            lambda x, w: x + tf.nn.conv2d(x[..., None], w[:3, :3, None, None], 1, "SAME")[..., 0],
            lambda x, w: x + tf.tile(w[None, :4], [size(x, 0), 1, 1]),
            lambda x, w: tf.stack(tf.unstack(x, 4, axis=1)[::-1], 1),
            lambda x, w: tf.add(*tf.split(tf.concat([x, tf.sin(x)], 0), 2)),
            lambda x, w: tf.gather(x, tf.range(size(x, 0))),
        ]
        self.mixers = [
            tf.nn.softmax,
            tf.cumsum,
            lambda x, axis: x - tf.reduce_max(x, axis, keepdims=True),
            lambda x, axis: tf.reverse(x, [axis]),
            lambda x, axis: tf.roll(x, 1, axis),
            tf.sort,
            lambda x, axis: cut(x, axis, None, None, -1),
            lambda x, axis: tf.concat([cut(x, axis, 1, None), cut(x, axis, 1)], axis),
            lambda x, axis: tf.einsum(summed_with_itself(axis), x, x),
            lambda x, axis: tf.gather(x, next_places(x, axis), axis=axis),
            lambda x, axis: on_first(x, axis, lambda t: tf.gather_nd(t, next_places(t, 0)[:, None])),
            lambda x, axis: on_first(x, axis, lambda t: tf.scatter_nd(next_places(t, 0)[:, None], t, tf.shape(t))),
            lambda x, axis: on_first(x, axis, lambda t: tf.scan(tf.add, t, t[0] * 0)),
            lambda x, axis: on_first(x, axis, numbered),
            lambda x, axis: x / tf.cast(size(x, axis), tf.float32),
            lambda x, axis: cut(tf.pad(x, [[int(place == axis), 0] for place in range(3)]), axis, -1),
            partial(refolded, self),
            triangular,
        ]

    def signature(self, function):
        return tensorflow_signature(INPUTS, function)


def swapped(one, other):
    return [{one: other, other: one}.get(axis, axis) for axis in range(3)]


def refolded(framework, x, axis):
    """Transpose two axes, and reshape them back."""
    order = [3 - axis - framework.partner, axis, framework.partner]
    moved = framework.transpose(x, order)
    mixed = framework.reshape(framework.transpose(moved, [0, 2, 1]), framework.shape(moved))
    return framework.transpose(mixed, np.argsort(order).tolist())


def summed_with_itself(axis):
    return f"abc,{'abc'.replace('abc'[axis], 'z')}->abc"


def random_graph(framework, seed, *, coupled):
    random = np.random.default_rng(seed)
    before, after = (random.integers(len(framework.layers), size=random.integers(3)) for _ in range(2))
    weights = random.normal(0, 0.3, (6, 6)).astype("f")
    order, merged = random.permutation(3).tolist(), random.random() < 0.3
    mixer = framework.mixers[seed % len(framework.mixers)]
    axis, framework.partner = order.index(0 if coupled else 1), order.index(2)

    def function(x, ids):
        for layer in before:
            x = framework.layers[layer](x, weights)
        moved = framework.transpose(framework.reshape(x, [-1, 4, 3]) if merged else x, order)
        mixed = framework.transpose(mixer(moved, axis), np.argsort(order).tolist())
        x = framework.rarely(ids, framework.reshape(mixed, [-1, 4, 6]), x)
        for layer in after:
            x = framework.layers[layer](x, weights)
        return x

    return framework.signature(function)


GRAPHS = [pytest.param(Onnx, 380, id="onnx"), pytest.param(TensorFlow, 144, id="tensorflow")]
RARE_ROWS = {"x": np.random.default_rng(0).normal(size=(3, 4, 6)).astype("f"), "id": np.full((3, 1, 1), RARE)}


@pytest.mark.parametrize(("framework", "count"), GRAPHS)
def test_no_planted_coupling_is_batched(framework, count):
    for seed in range(count):
        signature = random_graph(framework(), seed, coupled=True)
        assert merging_changes_answers(signature, RARE_ROWS), seed
        # Even where an imported setting asks for batching.
        assert batching(signature, Mode.ASKED).startswith("in doubt: the graph's"), seed


@pytest.mark.parametrize(("framework", "count"), GRAPHS)
def test_the_same_graphs_are_batched_if_the_op_works_within_a_row(framework, count):
    decisions = {seed: batching(random_graph(framework(), seed, coupled=False)) for seed in range(count)}
    assert {seed: decision for seed, decision in decisions.items() if decision != "on"} == {}
