"""Attention over a padded history, as EasyRec's DIN has it, and near misses in which a longer history shows."""

import numpy as np
import pytest
import tensorflow as tf

from model_repository_tools.planning.synthesis import find_synthesiser
from model_repository_tools.row_check.coupling import TRACED_ROWS, find_doubt
from tests.support.small_graphs import batching, merging_changes_answers, tensorflow_signature

v1 = tf.compat.v1
RANDOM = np.random.default_rng(0)
TABLE, HIDDEN, SCORE = (RANDOM.normal(size=shape).astype("f") for shape in ((50, 2), (12, 3), (3, 1)))
INPUTS = {"brands": ("string", ()), "kinds": ("string", ()), "item": ("string", ()), "price": ("float32", ())}


def sequence_column(items, default_id):
    """Return the padded embeddings and the lengths, with the ops of `tf.feature_column`'s sequence columns."""
    ids = items.with_values(tf.strings.to_hash_bucket_fast(items.values, len(TABLE)))
    ids = tf.sparse.reshape(ids, [ids.dense_shape[0], ids.dense_shape[1], 1])
    places = ids.indices[:, 1]
    lengths = tf.math.segment_max(places + tf.ones_like(places), ids.indices[:, 0])
    lengths = tf.cast(tf.math.ceil(lengths / 1), tf.int64)
    missing = tf.zeros(tf.shape(ids)[:1] - tf.shape(lengths)[:1], tf.int64)
    embedded = tf.nn.safe_embedding_lookup_sparse(TABLE, ids, combiner="sum", default_id=default_id)
    return embedded, tf.concat([lengths, missing], 0)


def masked_softmax(scores, lengths, padding=-(2**32) + 1):
    return tf.nn.softmax(v1.where(tf.sequence_mask(lengths[:, None]), scores, tf.ones_like(scores) * padding))


def din(
    separator, *, split=v1.strings.split, default_id=None, weigh=masked_softmax, pool=tf.matmul, history=None, key=None
):
    def function(brands, kinds, item, price):
        (brand, lengths), (kind, _) = (sequence_column(split(one, separator), default_id) for one in (brands, kinds))
        past = (history or (lambda x: x))(tf.concat([brand, kind], -1))
        target = tf.tile(tf.gather(TABLE, tf.strings.to_hash_bucket_fast(item, len(TABLE))), [1, 2])
        target = target * price[:, None] if key == "price" else target
        places = tf.shape(past)[1]
        targets = tf.reshape(tf.tile(target, [1, places]), tf.shape(past))
        hidden = tf.nn.relu(tf.tensordot(tf.concat([targets, past, targets * past], -1), HIDDEN, [[2], [0]]) + 0.5)
        scores = tf.reshape(tf.tensordot(hidden, SCORE, [[2], [0]]), [-1, 1, places])
        return tf.reshape(pool(weigh(scores, lengths), past), [-1, 4])

    return function


def one_history(function):
    """The synthesised lists of two inputs would have different lengths, which the graph refuses."""
    return lambda brands, kinds, item, price: function(brands, tf.strings.upper(brands), item, price)


def sum_pooled(weights, past):
    return tf.reduce_sum(tf.transpose(weights, [0, 2, 1]) * past, 1)


def as_float(value):
    return tf.cast(value, tf.float32)


APART = {
    "as EasyRec has it": {},
    "pooled with a sum": {"pool": sum_pooled},
    "masked by a scalar": {"weigh": lambda s, n: tf.nn.softmax(tf.where(tf.sequence_mask(n[:, None]), s, -1e9))},
    "a mean by the row's own length": {
        "weigh": lambda s, n: n,
        "pool": lambda n, x: tf.reduce_sum(x, 1) / as_float(n)[:, None],
    },
}
COUPLED = {
    "no mask": {"weigh": lambda scores, lengths: tf.nn.softmax(scores)},
    "a weak mask": {"weigh": lambda scores, lengths: masked_softmax(scores, lengths, -3.0)},
    "a mask that is too long": {"weigh": lambda s, n: masked_softmax(s, tf.minimum(n + 1, tf.reduce_max(n)))},
    "scores that a price can push below the mask": {"key": "price", "weigh": lambda s, n: masked_softmax(-abs(s), n)},
    "scores divided by the longest": {"weigh": lambda s, n: masked_softmax(s / as_float(tf.shape(s)[2]), n)},
    "scores less their mean over the rows": {"weigh": lambda s, n: masked_softmax(s - tf.reduce_mean(s, 0)[None], n)},
    "a split that skips empty items": {"split": v1.string_split},
    "a sum over a default id": {"default_id": 3, "pool": lambda weights, past: tf.reduce_sum(past, 1)},
    "a sum over shifted padding": {"pool": lambda weights, past: tf.reduce_sum(past + 1, 1)},
    "a mean over the padding": {"pool": lambda weights, past: tf.reduce_mean(past, 1)},
    "a maximum with the padding": {"pool": lambda weights, past: tf.reduce_max(-abs(past), 1)},
    "the last place": {"pool": lambda weights, past: past[:, -1]},
    "a sum over the rows": {"pool": lambda weights, past: tf.matmul(weights, past) + tf.reduce_sum(past, [0, 1])},
    "a reversed history": {"history": lambda past: past[:, ::-1]},
    "padding that is not a number": {"history": lambda past: past / tf.norm(past, axis=-1, keepdims=True)},
    "places reshaped into features": {
        "history": lambda past: tf.reshape(tf.transpose(past, [0, 2, 1]), tf.shape(past))
    },
    "rows reshaped into places": {"history": lambda past: tf.reshape(tf.transpose(past, [1, 0, 2]), tf.shape(past))},
}
ROWS = {
    "brands": np.array([b"a|b", b"c|d|e|f|g", b"h", b"|"], object),
    "kinds": np.array([b"i|j", b"k|l|m|n|o", b"p", b"q|"], object),
    "item": np.array([b"r", b"s", b"t", b"u"], object),
    "price": np.array([1e12, 1, 1, 1], "f"),
}


def doubts(function):
    """At one place, as made-up inputs have, and at several."""
    signature = tensorflow_signature(INPUTS, function)
    for rows in (find_synthesiser(signature)[0].make(5), {name: np.resize(one, 5) for name, one in ROWS.items()}):
        yield find_doubt(*(signature.trace({name: one[:n] for name, one in rows.items()}) for n in TRACED_ROWS))


@pytest.mark.parametrize("name", APART)
def test_attention_over_a_masked_history_is_batched(name):
    assert batching(tensorflow_signature(INPUTS, one_history(din(" ", **APART[name])))) == "on"
    assert list(doubts(din("|", **APART[name]))) == [None, None]
    assert not merging_changes_answers(tensorflow_signature(INPUTS, din("|", **APART[name])), ROWS)


@pytest.mark.parametrize("name", COUPLED)
def test_the_graph_alone_shows_that_a_near_miss_couples_rows(name):
    function = din("|", **COUPLED[name])
    assert all(doubt and doubt.is_coupling for doubt in doubts(function))
    if name == "a split that skips empty items":  # A row with kinds but no brands is masked whole, and fails alone.
        signature = tensorflow_signature(INPUTS, function)
        short, long = ({key: one[[3, other]] for key, one in ROWS.items()} for other in (0, 1))
        assert not np.allclose(signature.run(short)["y"][0], signature.run(long)["y"][0])
    else:
        assert merging_changes_answers(tensorflow_signature(INPUTS, function), ROWS)
