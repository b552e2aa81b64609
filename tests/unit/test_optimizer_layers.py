"""The rewrites beyond single columns: DIN's attention, lookups in one table, and strings that are hashed together."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf.config_pb2 import CallableOptions

from model_repository_tools.backends import tensorflow_strings
from tests.support.feature_columns import (
    as_sent,
    compare,
    compare_mutations,
    graph_def,
    hashed_tags,
    requests,
    runners,
    table,
    v1,
)

WEIGHTS = np.random.default_rng(0).standard_normal((12, 4), np.float32)


def hashed(text, buckets=7):
    return tf.strings.to_hash_bucket_fast(text, buckets)


def tiled(query, keys):
    return tf.tile(query[:, None], [1, tf.shape(keys)[1], 1])


def tiled_as_easyrec_does(query, keys):
    return tf.reshape(tf.tile(query, [1, tf.shape(keys)[1]]), tf.shape(keys))


def din(x, tile=tiled, pair=lambda q, k: [q, k, q - k, q * k], weights=WEIGHTS, scale=1.0):
    keys = tf.gather(table(), tf.sparse.to_dense(hashed_tags(x["history"])))
    pairs = tf.concat(pair(tile(tf.gather(table(), hashed(x["word"])) * scale, keys), keys), -1)
    layer = tf.nn.bias_add(tf.tensordot(pairs, v1.Variable(weights), [[2], [0]]), v1.Variable(WEIGHTS[0]))
    return tf.reduce_sum(tf.nn.relu(layer), 1)


ATTENTIONS = {
    "tiled": (din, True),
    "tiled and reshaped": (lambda x: din(x, tiled_as_easyrec_does), True),
    "the difference reversed": (lambda x: din(x, pair=lambda q, k: [q, k, k - q, q * k]), False),
    "another order": (lambda x: din(x, pair=lambda q, k: [k, q, k - q, k * q]), False),
    "a sum for the product": (lambda x: din(x, pair=lambda q, k: [q, k, q - k, q + k]), False),
    "tiled across the rows": (
        lambda x: din(x, lambda q, k: tf.reshape(tf.tile(q, [tf.shape(k)[1], 1]), tf.shape(k))),
        False,
    ),
    "weights that are all on the difference": (
        lambda x: din(x, weights=WEIGHTS * np.float32([1e-3, 1e-3, 1, 1]).repeat(3)[:, None]),
        False,
    ),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_only_dins_own_attention_is_factored_and_keeps_every_answer_and_refusal(name):
    function, is_factored = ATTENTIONS[name]
    original, optimized = runners(graph_def(function))
    assert ("attention" in optimized.summary) == is_factored
    assert compare(original, optimized) == 0


@pytest.mark.parametrize("tile", [tiled, tiled_as_easyrec_does])
def test_a_factored_attention_does_not_broadcast_rows_that_the_original_refuses(tile):
    request = {name: values[:1].repeat(16) for name, values in requests()[1].items()}
    request["history"] = np.full(16, b"a|b", object)
    uneven = [{**request, name: request[name][:1]} for name in ("word", "history")]
    assert compare(*runners(graph_def(lambda x: din(x, tile))), uneven) == 0


def test_an_attention_that_meets_an_infinity_is_left_to_the_original():
    original, optimized = runners(graph_def(lambda x: din(x, scale=x["price"][:, None])))
    request = {**requests()[1], "history": np.full(len(requests()[1]["price"]), b"a|b", object)}
    assert "attention" in optimized.summary
    assert compare(original, optimized, [{**request, "price": np.full_like(request["price"], np.inf)}]) == 1


def test_an_attention_with_one_thing_changed_keeps_its_own_answers():
    assert compare_mutations(graph_def(lambda x: din(x, tiled_as_easyrec_does))) >= 4


def lookups(x, second_table=False, axis=1):
    """The number's id may be past the table."""
    first = table()
    ids = [hashed(x["word"]), hashed(x["tags"]), x["number"], hashed(x["history"]), x["number"] % 5]
    parts = [tf.gather(table() if second_table and place == 2 else first, one) for place, one in enumerate(ids)]
    return tf.concat([*parts, x["price"][:, None] * [1.0, 2.0, 3.0]], axis)


@pytest.mark.parametrize(("options", "are_joined"), [({}, True), ({"second_table": True}, False), ({"axis": 0}, False)])
def test_neighbours_that_look_up_in_one_table_are_joined_and_keep_every_answer_and_refusal(options, are_joined):
    original, optimized = runners(graph_def(lambda x: lookups(x, **options)))
    assert ("joined" in optimized.summary) == are_joined
    assert compare(original, optimized) == 0


def test_lookups_in_a_table_of_no_width_keep_their_rows():
    def function(x):
        empty = table(7, 0)
        return tf.concat([tf.gather(empty, hashed(x["word"], buckets)) for buckets in range(2, 6)], 1)

    assert compare(*runners(graph_def(function))) == 0


@pytest.mark.parametrize(
    ("read_tags", "hashes"),
    [
        (hashed, 1),
        (lambda text: hashed(text, 5), 2),
        (lambda text: hashed(text) + tf.cast(tf.strings.length(text), tf.int64), 2),
    ],
)
def test_inputs_that_are_only_hashed_alike_are_hashed_together(read_tags, hashes, monkeypatch):
    def function(x):
        return tf.cast(tf.stack([hashed(x["word"]), read_tags(x["tags"]), hashed(x["history"])], 1), tf.float32)

    monkeypatch.setattr(tensorflow_strings, "_MIN_ALIKE", 2)
    original, optimized = runners(graph_def(function))
    assert compare(original, optimized) == 0

    runner, metadata = optimized._rewritten.on_pools, v1.RunMetadata()
    decoder, _ = runner._decoding
    feeds = decoder.encode(runner.feeds(as_sent(requests()[1])))
    options = v1.RunOptions(output_partition_graphs=True)
    links = [{"from_tensor": new, "to_tensor": old} for old, new in decoder.connections.items()]
    call = original._session._make_callable_from_options(
        CallableOptions(feed=feeds, fetch=[runner.outputs["y"].tensor], tensor_connection=links, run_options=options)
    )
    call(*feeds.values(), run_metadata=metadata)
    assert [node.op for node in metadata.partition_graphs[0].node].count("StringToHashBucketFast") == hashes


@pytest.mark.parametrize(("width", "op"), [(3, "SparseTensorDenseMatMul"), (40, "SparseSegmentMeanWithNumSegments")])
def test_tags_with_narrow_rows_are_combined_by_a_product(width, op):
    def function(x):
        return v1.nn.safe_embedding_lookup_sparse(table(7, width), hashed_tags(x["tags"]))

    original, optimized = runners(graph_def(function))
    assert op in {one.type for one in original._session.graph.get_operations()}
    assert compare(original, optimized) == 0


def test_tags_that_are_combined_into_no_rows_are_refused_as_in_the_original():
    def function(x):
        tags, rows = hashed_tags(x["tags"]), tf.reduce_max(x["number"] % 3) * 100
        return tf.sparse.segment_sum(table(), tags.values, tags.indices[:, 0], rows)

    assert compare(*runners(graph_def(function))) == 0
