"""Sparse features, loops and branches, each with lookalikes that couple rows."""

import numpy as np
import pytest
import tensorflow as tf

from model_repository_tools.planning.synthesis import find_synthesiser
from model_repository_tools.row_check.coupling import TRACED_ROWS, find_doubt
from model_repository_tools.sources.service import Mode
from tests.support.small_graphs import OnnxGraph, batching, merging_changes_answers, tensorflow_signature

v1 = tf.compat.v1
TABLE = np.random.default_rng(0).normal(size=(20, 3)).astype("f")
TEXT, SEQUENCE = {"x": ("string", ())}, {"x": ("float32", (None, 3))}


def ids(x):
    words = v1.string_split(x, " ")
    return words.with_values(tf.strings.to_hash_bucket_fast(words.values, 20))


def embed(tags, weights=None, table=TABLE):
    return tf.nn.safe_embedding_lookup_sparse(table, tags, weights)


def weighted(x):
    tags = ids(x)
    return embed(tags, tags.with_values(tf.cast(tags.values, tf.float32) - 3))


def per_entry(x, function):
    """Sum a number for each word over its row."""
    tags = ids(x)
    return tf.math.unsorted_segment_sum(tf.cast(function(tags), tf.float32), tags.indices[:, 0], tf.size(x))


def occurrences(tags):
    distinct, places = tf.unique(tags.values)
    return tf.gather(tf.math.unsorted_segment_sum(tf.ones_like(places), places, tf.size(distinct)), places)


def crossed(x):
    cross = tf.sparse.cross_hashed([v1.string_split(x, " "), x[:, None]], 20)
    return embed(cross)


def bucketized(x):
    rows = tf.range(tf.size(x, tf.int64))
    indices = tf.transpose(tf.stack([rows, tf.zeros_like(rows)]))
    return embed(tf.SparseTensor(indices, tf.strings.to_hash_bucket_fast(x, 20), [tf.size(x, tf.int64), 1]))


def fixed_width(x):
    tags = ids(x)
    return tf.cast(v1.sparse_to_dense(tags.indices, [tf.size(x, tf.int64), 64], tags.values), tf.float32)


def parsed(x):
    """The words become the one feature of a tf.Example."""
    record = tf.strings.join([b"\n\x0c\n\n\n\x01a\x12\x05\n\x03\n\x01", tf.strings.substr(x + "z", 0, 1)])
    words = tf.io.parse_example(record, {"a": tf.io.VarLenFeature(tf.string)})["a"]
    return embed(words.with_values(tf.strings.to_hash_bucket_fast(words.values, 20)))


def reshaped_by_longest(x):
    tags = ids(x)
    doubled = tf.SparseTensor(tags.indices, tags.values, tags.dense_shape * [1, 2])
    return tf.sparse.reshape(doubled, [tf.size(x), -1, 1 + tf.cast(tags.dense_shape[1] > 2, tf.int32)])


def length(x):
    return tf.cast(tf.strings.length(x), tf.float32)


def loop(x, body, limit=tf.size):
    """A loop like that of tf.map_fn. `body` gets the turn and the list of rows, and returns a place and its value."""
    rows = tf.TensorArray(tf.float32, tf.size(x), clear_after_read=False).unstack(length(x))
    results = tf.TensorArray(tf.float32, tf.size(x), element_shape=[])
    end = limit(x)
    return tf.while_loop(lambda i, _: i < end, lambda i, out: (i + 1, out.write(*body(i, rows))), (0, results))[
        1
    ].stack()


def by_row_with_a_branch(x):
    return tf.map_fn(lambda row: tf.cond(row > 9, lambda: row * 2, lambda: 1.0), length(x))


APART = {
    "embedding": lambda x: embed(ids(x)),
    "weighted embedding": weighted,
    "partitioned embedding": lambda x: embed(ids(x), table=[tf.constant(TABLE[:10]), tf.constant(TABLE[10:])]),
    "embedding of a list of one": lambda x: embed(tf.sparse.reshape(ids(x), [tf.size(x), 1, -1])),
    "crossed": crossed,
    "parsed": parsed,
    "bucketized": bucketized,
    "indicator": lambda x: tf.reduce_sum(tf.one_hot(tf.sparse.to_dense(ids(x), -1), 20), 1),
    "padded to a fixed width": fixed_width,
    "ragged to a fixed width": lambda x: length(tf.strings.split(x).to_tensor(shape=[None, 4])),
    "place within the row": lambda x: per_entry(x, lambda tags: tags.indices[:, 1]),
    "loop over the rows": lambda x: loop(x, lambda i, rows: (i, rows.read(i))),
    "branch within a row": by_row_with_a_branch,
}
COUPLED = {
    "indicator padded with a real id": lambda x: tf.reduce_sum(tf.one_hot(tf.sparse.to_dense(ids(x)), 20), 1),
    "mean over the padding": lambda x: tf.reduce_mean(tf.one_hot(tf.sparse.to_dense(ids(x), -1), 20), 1),
    "ragged to the longest": lambda x: tf.reduce_mean(length(tf.strings.split(x).to_tensor()), 1),
    "place after a reshape": lambda x: per_entry(x, lambda _: reshaped_by_longest(x).indices[:, 1]),
    "longest row": lambda x: per_entry(x, lambda tags: tags.values + tags.dense_shape[1]),
    "row number": lambda x: per_entry(x, lambda tags: tags.indices[:, 0]),
    "number of entries": lambda x: per_entry(x, lambda tags: tags.values * tf.size(tags.values, tf.int64)),
    "running total of entries": lambda x: per_entry(x, lambda tags: tf.cumsum(tags.values)),
    "place among the distinct ids": lambda x: per_entry(x, lambda tags: tf.unique(tags.values)[1]),
    "occurrences in the call": lambda x: per_entry(x, occurrences),
    "entries of another split": lambda x: per_entry(x, lambda _: ids(tf.reverse(x, [0])).values),
    "loop that reads the first row": lambda x: loop(x, lambda i, rows: (i, rows.read(0))),
    "loop that uses its counter": lambda x: loop(x, lambda i, rows: (i, rows.read(i) + tf.cast(i, tf.float32))),
    "loop that writes backwards": lambda x: loop(x, lambda i, rows: (tf.size(x) - 1 - i, rows.read(i))),
    "loop that stops early": lambda x: loop(x, lambda i, rows: (i, rows.read(i)), lambda x: tf.minimum(tf.size(x), 2)),
    "loop that hands a value on": lambda x: tf.scan(tf.add, length(x), 0.0),
    "loop that hands a constant on": lambda x: tf.scan(lambda total, _: total + 1, length(x), 0.0),
    "loop that sees all rows": lambda x: tf.map_fn(lambda row: row - tf.reduce_max(length(x)), length(x)),
}


@pytest.fixture(params=[True, False], ids=["loops of TensorFlow 2", "loops of TensorFlow 1"])
def either_loop(request):
    (v1.enable_control_flow_v2 if request.param else v1.disable_control_flow_v2)()
    yield
    v1.enable_control_flow_v2()


def graph_doubt(signature):
    synthesiser = find_synthesiser(signature)[0]
    return find_doubt(*(signature.trace(synthesiser.make(rows)) for rows in TRACED_ROWS))


@pytest.mark.parametrize("name", APART)
def test_sparse_features_and_loops_over_rows_are_batched(name, either_loop):
    assert batching(tensorflow_signature(TEXT, APART[name])) == "on"


@pytest.mark.parametrize("name", COUPLED)
def test_the_graph_alone_shows_that_their_lookalikes_couple_rows(name, either_loop):
    signature = tensorflow_signature(TEXT, COUPLED[name])
    assert merging_changes_answers(signature, {"x": np.array([b"a b c", b"b", b"longer b"], object)})
    assert graph_doubt(signature)


def test_an_embedding_that_drops_empty_rows_at_the_end_is_a_doubt():
    signature = tensorflow_signature(TEXT, lambda x: tf.nn.embedding_lookup_sparse(TABLE, ids(x), None, "sum"))
    assert len(signature.run({"x": np.array([b"a", b""], object)})["y"]) == 1
    assert "SparseSegmentSum" in str(graph_doubt(signature))


def test_a_branch_that_only_long_requests_take_is_not_trusted_unseen(either_loop):
    def function(x):
        return tf.cond(tf.shape(x)[1] > 500, lambda: x - tf.reduce_mean(x, 0), lambda: x)

    assert batching(tensorflow_signature(SEQUENCE, function)).startswith("in doubt")


def test_a_training_branch_that_no_request_takes_does_not_count(either_loop):
    def function(x):
        return tf.cond(v1.placeholder_with_default(False, []), lambda: x - tf.reduce_mean(x, 0), lambda: x)

    assert batching(tensorflow_signature(SEQUENCE, function)) == "on"


def test_a_loss_summed_over_the_call_for_one_rare_id_is_not_batched():
    graph = OnnxGraph()
    loss = graph.Einsum("score", graph.Cast(graph.Equal("id", 50256), to=1), equation="i,j->i")
    signature = graph.signature({"score": ("float32", ()), "id": ("int64", ())}, graph.Sub("score", loss))
    assert batching(signature) == "in doubt: the graph's Einsum works across rows"


def largest_for_777(graph, x):
    return graph.Where(graph.Equal(x, 777.0), graph.ReduceMax(x), x)


@pytest.mark.parametrize(
    ("make", "batched"),
    [
        (lambda g: g.Det("x"), True),
        (lambda g: g.Relu(g.Det("x")), True),
        (lambda g: largest_for_777(g, g.Det("x")), False),
        (lambda g: g.Det(largest_for_777(g, "x")), False),
        (lambda g: g.Add(g.Det("x"), g.ReduceSum(largest_for_777(g, "x"), [1, 2], keepdims=0)), False),
    ],
    ids=["alone", "before a harmless op", "before a coupling", "after a coupling", "beside a coupling"],
)
def test_an_imported_setting_settles_an_unknown_op_but_no_coupling_near_it(make, batched):
    graph = OnnxGraph()
    signature = graph.signature({"x": ("float32", (2, 2))}, make(graph))
    assert batching(signature).startswith("in doubt")
    assert (batching(signature, Mode.ASKED) == "on") == batched


@pytest.mark.parametrize("coupled", [False, True])
def test_unknown_state_such_as_a_custom_table_hides_no_coupling_from_an_imported_setting(coupled):
    def function(x):
        y = x + 0 * tf.random.uniform([])
        return tf.where(tf.equal(y, 777.0), tf.reduce_max(y, 0 if coupled else 1, keepdims=True), y)

    signature = tensorflow_signature({"x": ("float32", (2,))}, function)
    assert batching(signature).startswith("in doubt")
    assert (batching(signature, Mode.ASKED) == "on") != coupled


def test_a_coupling_is_found_although_no_varied_inputs_can_be_made():
    graph = OnnxGraph()
    only_ones = graph.Gather([[5.0]], graph.Sub(graph.Abs(graph.Sub("x", 1)), graph.Mul(graph.Sub("x", 1), 9)))
    signature = graph.signature({"x": ("int64", (2,))}, largest_for_777(graph, only_ones))
    assert not find_synthesiser(signature)[0].varies
    assert "ReduceMax works across rows" in batching(signature, Mode.ASKED)


def test_a_reshape_that_fits_the_rows_at_one_length_only_is_not_batched():
    graph = OnnxGraph()
    back = graph.Reshape(graph.Transpose(graph.Reshape(graph.Transpose("x"), [8, -1])), graph.Shape("x"))
    signature = graph.signature({"x": ("float32", (None,))}, graph.Where(graph.Greater("x", 1e12), back, "x"))
    assert merging_changes_answers(signature, {"x": np.arange(2, 34, dtype="f").reshape(2, 16) * 1e12})
    assert batching(signature).startswith("in doubt: the graph's")


@pytest.mark.parametrize(("start", "decision"), [(0, "on"), (-1, "in doubt: the graph's Gather works across rows")])
def test_a_flat_index_is_followed_only_while_it_stays_in_its_row(start, decision):
    graph = OnnxGraph()
    count, width = (graph.Gather(graph.Shape("x"), axis) for axis in (0, 1))
    rows, columns = graph.Unsqueeze(graph.Range(0, count, 1), [1]), graph.Range(start, graph.Add(width, start), 1)
    read = graph.Gather(graph.Reshape("x", [-1]), graph.Add(graph.Unsqueeze(columns, [0]), graph.Mul(rows, width)))
    signature = graph.signature({"x": ("float32", (None,))}, graph.Where(graph.Greater("x", 1e12), read, "x"))
    assert batching(signature) == decision


def test_a_branch_on_a_size_that_the_signature_fixes_does_not_count(either_loop):
    def function(x):
        width = tf.shape(x, tf.int64)[1:]
        return tf.cond(tf.reduce_sum(width) > 500, lambda: x - tf.reduce_mean(x, 0), lambda: x)

    assert batching(tensorflow_signature({"x": ("float32", (3,))}, function)) == "on"
