"""A rewritten graph gives the original's answers and refusals, and a near miss is not taken for a feature column."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from model_repository_tools.backends.optimizer import columns
from model_repository_tools.backends.runner import NotOptimizedError, Runtime
from model_repository_tools.backends.tensorflow_runner import load
from model_repository_tools.formats.export import open_export
from model_repository_tools.planning.analysis import SampleFile
from model_repository_tools.planning.plan import plan_version
from model_repository_tools.sources.service import ServiceConfig, Target
from tests.support.feature_columns import (
    as_sent,
    compare,
    compare_mutations,
    embed,
    fc,
    graph_def,
    hashed_tags,
    requests,
    runners,
    table,
    v1,
)
from tritongate_core.contract import parameters

lookup = v1.nn.safe_embedding_lookup_sparse
WORD = fc.categorical_column_with_hash_bucket("word", 7)
PRICE = fc.bucketized_column(fc.numeric_column("price"), [0.0, 0.3, 1.0])


def split(x):
    return {"tags": v1.string_split(x["tags"], "|")}


def weighted(x, combiner):
    """Some weights are 0 or negative, which only a sum keeps."""
    ids = hashed_tags(x["tags"])
    return lookup(table(), ids, ids.with_values(tf.cast(ids.values, tf.float32) / 2 - 1), combiner=combiner)


def as_sequence(x):
    ids = hashed_tags(x["history"])
    return tf.sparse.reshape(ids, [ids.dense_shape[0], ids.dense_shape[1], 1])


def sequence_with_lengths(x):
    from tensorflow.python.feature_column import utils

    ids = as_sequence(x)
    mask = tf.sequence_mask(utils.sequence_length_from_sparse_tensor(ids), dtype=tf.float32)
    return lookup(table(), ids, combiner="sum") * mask[..., None] + x["price"][:, None, None]


def shared(x):
    weights = table()
    return lookup(weights, hashed_tags(x["tags"])) + lookup(weights, hashed_tags(x["history"]))


def partitioned(x, rows, strategy):
    ids = hashed_tags(x["tags"], buckets=rows + 1)  # One id is past the table.
    return lookup(table(rows, partitioner=v1.fixed_size_partitioner(3)), ids, partition_strategy=strategy)


def in_function(x):
    """A function's every output waits for all its gathers, also for those of another output."""
    weights = table()

    @tf.function
    def towers(tags, history):
        return [
            tf.nn.safe_embedding_lookup_sparse(weights, hashed_tags(text), combiner="sum") for text in (tags, history)
        ]

    return tf.concat(towers(x["tags"], x["history"]), 1)


def parsed(x):
    """The input is no tf.Example, except where it is empty."""
    features = tf.io.parse_example(x["word"], {"tags": tf.io.VarLenFeature(tf.string)})
    return embed(features, fc.categorical_column_with_hash_bucket("tags", 7))


COLUMNS = {
    "hashed": lambda x: embed(x, WORD),
    "hashed number": lambda x: embed(x, fc.categorical_column_with_hash_bucket("number", 7, tf.int64)),
    "identity": lambda x: embed(x, fc.categorical_column_with_identity("number", 7)),
    "identity with a default": lambda x: embed(x, fc.categorical_column_with_identity("number", 7, 2)),
    "vocabulary": lambda x: embed(x, fc.categorical_column_with_vocabulary_list("word", ["a", "red"])),
    "vocabulary with buckets": lambda x: embed(
        x, fc.categorical_column_with_vocabulary_list("word", ["a", "red"], num_oov_buckets=2)
    ),
    "vocabulary of tags": lambda x: embed(split(x), fc.categorical_column_with_vocabulary_list("tags", ["a", "c"])),
    "bucketized": lambda x: embed(x, PRICE),
    "crossed": lambda x: embed(x, fc.crossed_column(["word", PRICE], 7)),
    "linear": lambda x: v1.feature_column.linear_model(x, [WORD]),
    "tags": lambda x: lookup(table(), hashed_tags(x["tags"])),
    "tags, summed": lambda x: lookup(table(use_resource=False), hashed_tags(x["tags"]), combiner="sum"),
    "tags, sqrtn": lambda x: lookup(table(), hashed_tags(x["tags"]), combiner="sqrtn"),
    "tags, other delimiters": lambda x: lookup(table(), hashed_tags(x["tags"], ",|", skip_empty=False)),
    "tags past the table": lambda x: lookup(table(5), hashed_tags(x["tags"])),
    "weighted sum": lambda x: weighted(x, "sum"),
    "weighted mean": lambda x: weighted(x, "mean"),
    "weighted sqrtn": lambda x: weighted(x, "sqrtn"),
    "sequence": sequence_with_lengths,
    "shared": shared,
    "partitioned": lambda x: partitioned(x, 9, "div"),
    "partitioned unevenly": lambda x: partitioned(x, 7, "div"),
    "partitioned by mod": lambda x: partitioned(x, 7, "mod"),
    "in a function": in_function,
    "parsed": parsed,
}
LEFT_ALONE = {
    "max_norm": lambda x: embed(x, WORD, max_norm=0.5),
    "a default id": lambda x: lookup(table(), hashed_tags(x["tags"]), default_id=2),
    "a default id of 0": lambda x: lookup(table(), hashed_tags(x["tags"]), default_id=0),
    "no filling": lambda x: v1.nn.embedding_lookup_sparse(table(), hashed_tags(x["tags"]), None, combiner="sum"),
}


@pytest.mark.parametrize("name", COLUMNS)
def test_a_column_is_shortened_and_keeps_every_answer_and_refusal(name):
    original, optimized = runners(graph_def(COLUMNS[name]))
    assert "shortened" in optimized.summary
    assert "left" not in optimized.summary
    assert compare(original, optimized) == 0


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_a_lookup_that_computes_something_else_is_left_alone(name):
    original, optimized = runners(graph_def(LEFT_ALONE[name]))
    assert "shortened" not in optimized.summary
    assert compare(original, optimized) == 0


@pytest.mark.parametrize("name", ["hashed", "bucketized", "weighted mean", "sequence", "partitioned unevenly"])
def test_a_column_with_one_thing_changed_keeps_its_own_answers(name):
    assert compare_mutations(graph_def(COLUMNS[name])) >= 4


def user(x):
    return lookup(table(), hashed_tags(x["tags"]))


def rows_of(tensor):
    return tf.shape(tensor)[0]


def attention(x):
    padded = tf.sparse.to_dense(hashed_tags(x["history"]), -1)
    keys = tf.gather(table(), tf.maximum(padded, 0))
    scores = tf.reduce_sum(keys * embed(x, WORD)[:, None], 2)
    return (tf.nn.softmax(tf.where(padded >= 0, scores, -1e9))[:, None] @ keys)[:, 0]


def asserted(x):
    with tf.control_dependencies([v1.assert_less(rows_of(x["tags"]), 17)]):
        return tf.identity(user(x))


def in_branch(x):
    v1.disable_control_flow_v2()
    try:
        return tf.cond(rows_of(x["tags"]) > 5, lambda: user(x) * 2, lambda: tf.ones([rows_of(x["tags"]), 3]))
    finally:
        v1.enable_control_flow_v2()


USER_PARTS = {
    "a tower": lambda x: tf.nn.relu(tf.concat([user(x), x["price"][:, None]], 1) @ table(4)),
    "attention": attention,
    "self-attention": lambda x: tf.reduce_sum(user(x)[:, :, None] @ user(x)[:, None], 1),
    "the row count": lambda x: user(x) * tf.cast(rows_of(x["tags"]), tf.float32),
    "the number of tags": lambda x: user(x) / tf.cast(tf.size(hashed_tags(x["tags"]).values), tf.float32),
    "the row's place": lambda x: user(x) + tf.cast(tf.range(rows_of(x["tags"])), tf.float32)[:, None],
    "a sum over rows": lambda x: user(x) + tf.reduce_sum(user(x), 0),
    "a maximum over rows": lambda x: user(x) + tf.reduce_max(user(x), 0),
    "a running sum": lambda x: tf.cumsum(user(x)),
    "a softmax over rows": lambda x: tf.nn.softmax(x["price"])[:, None] + user(x),
    "a transposed product": lambda x: tf.matmul(tf.matmul(user(x), user(x), transpose_b=True), user(x)),
    "a reshape across rows": lambda x: tf.reshape(tf.transpose(user(x)), [-1, 3]),
    "a squeeze": lambda x: tf.cast(tf.rank(tf.squeeze(user(x))), tf.float32),
    "the second row": lambda x: user(x)[1],
    "a lookup by row": lambda x: tf.gather(user(x), x["number"]),
    "an assertion on the row count": asserted,
    "a branch on the row count": in_branch,
    "only a failing op's shape": lambda x: tf.reshape(user(x), tf.shape(tf.gather(table(), x["number"]))),
}


@pytest.mark.parametrize("name", USER_PARTS)
def test_an_input_that_repeats_gives_the_answers_of_all_its_rows(name):
    assert compare(*runners(graph_def(lambda x: USER_PARTS[name](x) + embed(x, WORD)))) == 0


def scaled_by_the_largest_number(x):
    return x["price"] * tf.cast(tf.reduce_max(x["number"] % 7), tf.float32)


def doubled_after_a_check_of_the_numbers(x):
    with tf.control_dependencies([tf.Assert(tf.reduce_all(x["number"] > -5), [0])]):
        return x["price"] * 2


@pytest.mark.parametrize("function", [scaled_by_the_largest_number, doubled_after_a_check_of_the_numbers])
def test_an_input_that_repeats_gets_all_its_rows_where_another_input_gives_an_op_none(function):
    def scattered(x):
        prices = function(x)
        places = tf.where(prices > 0)
        return v1.sparse_to_dense(places, tf.shape(x["number"], tf.int64), tf.gather_nd(prices, places), 0.0)

    assert compare(*runners(graph_def(scattered))) == 0


def test_a_function_is_refused_as_in_the_original_if_an_output_that_was_not_asked_for_fails():
    heads = tf.function(lambda price, number: (price * 2, tf.gather(np.arange(7, dtype=np.float32), number)))
    definition = graph_def(lambda x: heads(x["price"], x["number"])[0])
    assert compare(*runners(definition, {"y": "PartitionedCall:0", "other": "PartitionedCall:1"})) == 0


def test_a_denormal_float_counts_as_zero_inline_too_but_not_in_the_callers_own_arithmetic():
    request = {**requests()[1], "price": np.full_like(requests()[1]["price"], -1e-40)}
    original, optimized = runners(graph_def(lambda x: embed(x, PRICE)))
    assert compare(original, optimized, [request]) == 0
    assert (request["price"] * np.float32(2) < 0).all()


def test_a_call_is_as_large_as_its_largest_input_when_it_is_timed():
    _, optimized = runners(graph_def(user))
    request = {name: values[:1] for name, values in requests()[1].items()}
    for rows in (1, 500):
        optimized.run(as_sent({**request, "tags": np.full(rows, b"a", object)}), ["y"])
    assert len(optimized._rewritten._choice._rounds) == 2


def test_what_depends_only_on_repeated_inputs_runs_on_one_row():
    original, optimized = runners(graph_def(lambda x: USER_PARTS["a tower"](x) + attention(x)))
    request = {name: values[:1].repeat(66) for name, values in requests()[1].items()}
    request |= {"word": np.array([b"%d" % n for n in range(66)], object), "history": np.full(66, b"a|b", object)}
    single = optimized._single_rows(request)
    runner, metadata = optimized._for_single_rows.on_pools, v1.RunMetadata()
    options = v1.RunOptions(trace_level=v1.RunOptions.SOFTWARE_TRACE)
    original._session.run(runner.outputs["y"].tensor, runner.feeds(request | single), options, metadata)
    rows = {
        node.node_name.split("/")[1].split("_")[0]: node.output[0].tensor_description.shape.dim[0].size
        for node in metadata.step_stats.dev_stats[0].node_stats
        if any(op in node.node_name for op in ("Relu", "SparseToDense", "Softmax"))
    }
    assert rows == {"Relu": 1, "SparseToDense": 1, "Softmax": 66}


def normalized(x, axes, mean=0.5):
    layer = tf.tensordot(x, table(3, 4), [[axes - 1], [0]])
    layer = tf.nn.bias_add(layer, v1.Variable([1.0, -1.0, 0.5, 0.0]))
    vectors = (v1.Variable(np.float32(values)) for values in ([mean] * 4, [1, 2, 0.1, 4], [0, 1, 2, 3], [1, -2, 0, 3]))
    return tf.nn.relu(tf.nn.batch_normalization(layer, *vectors, 1e-3))


@pytest.mark.parametrize(
    ("function", "is_folded"),
    [
        (lambda x: normalized(user(x), 2), True),
        (lambda x: normalized(lookup(table(), as_sequence(x)), 3), True),
        (lambda x: normalized(user(x) + 1e4, 2, mean=1e4), False),
    ],
)
def test_a_batch_norm_is_folded_unless_that_would_magnify_rounding(function, is_folded):
    original, optimized = runners(graph_def(function))
    assert ("folded" in optimized.summary) == is_folded
    assert compare(original, optimized) == 0


def test_a_scale_is_not_folded_through_a_reshape_that_changes_the_last_axis():
    def function(x):
        return tf.reshape(user(x) @ table(3, 4), [-1, 4, 1]) * np.float32([1, 2, 3, 4]) + np.float32([0, 1, 0, 1])

    assert compare(*runners(graph_def(function))) == 0


def test_a_table_is_never_copied_into_the_graph():
    original, _ = runners(graph_def(lambda x: lookup(table(2000), hashed_tags(x["tags"])) + embed(x, WORD)))
    assert max(op.node_def.ByteSize() for op in original._session.graph.get_operations()) < 2000


@pytest.mark.parametrize("is_weighted", [False, True])
def test_a_large_table_is_used_as_the_original_uses_it_so_that_neither_copies_it(is_weighted):
    def function(x):
        ids = hashed_tags(x["tags"])
        return lookup(table(1_500_000), ids, ids.with_values(tf.cast(ids.values, tf.float32)) if is_weighted else None)

    original, optimized = runners(graph_def(function))
    accesses = []
    for runner in (original, optimized._rewritten.on_pools):
        options, metadata = v1.RunOptions(output_partition_graphs=True), v1.RunMetadata()
        original._session.run(runner.outputs["y"].tensor, runner.feeds(requests()[1]), options, metadata)
        accesses.append({node.op for node in metadata.partition_graphs[0].node} & {"ReadVariableOp", "ResourceGather"})
    assert accesses == [{"ResourceGather" if is_weighted else "ReadVariableOp"}] * 2
    assert compare(original, optimized, requests()[:8]) == 0


def test_a_graph_with_an_old_loop_is_not_rewritten():
    v1.disable_control_flow_v2()
    try:
        definition = graph_def(lambda x: tf.map_fn(tf.square, x["price"]))
    finally:
        v1.enable_control_flow_v2()
    with pytest.raises(NotOptimizedError, match="loop"):
        runners(definition)


def test_a_graph_that_insists_on_one_row_is_not_rewritten():
    with pytest.raises(NotOptimizedError, match="fixed size"):
        runners(graph_def(lambda x: tf.reshape(user(x), [1, 3])))


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    """`count` changes the model's state, and `serving_default` does not."""
    model = tf.Module()
    model.table, model.calls = tf.Variable(np.eye(7, 3, dtype="f")), tf.Variable(0.0)
    signatures = {
        "serving_default": lambda tags: {"y": lookup(model.table, hashed_tags(tags)) + model.calls},
        "count": lambda tags: {"y": model.calls.assign_add(1.0)},
    }
    spec = tf.TensorSpec([None], tf.string, "tags")
    functions = {name: tf.function(function).get_concrete_function(spec) for name, function in signatures.items()}
    tf.saved_model.save(model, path := str(tmp_path_factory.mktemp("export")), functions)
    return Path(path)


def plan_of(export, folder, **settings):
    service = ServiceConfig("m", str(export), target=Target.TRITONGATE, **settings)
    (plan,) = plan_version(service, 1, open_export("savedmodel", export, service, folder), SampleFile(), "")
    return plan


def test_the_build_says_what_it_rewrites_and_the_backend_then_does_so(export, tmp_path):
    plan = plan_of(export, tmp_path, signatures=("serving_default",))
    assert "1 feature column(s) shortened" in plan.report.as_json()["optimization"]
    assert (plan.artifact / "saved_model.pb").read_bytes() == (export / "saved_model.pb").read_bytes()
    runner = load(plan.artifact, Runtime(), plan.parameters).runner("serving_default", stateless=True)
    assert runner.summary == plan.report.optimization


@pytest.mark.parametrize(
    ("settings", "reason"),
    [({"signatures": ("serving_default",), "optimize": False}, "`optimize: off`"), ({}, "changes the model's state")],
)
def test_nothing_is_rewritten_if_the_settings_or_another_signature_forbid_it(export, tmp_path, settings, reason):
    plan = plan_of(export, tmp_path, **settings)
    assert all(reason in report.optimization for report in plan.report.signatures)
    assert parameters.OPTIMIZE not in plan.parameters


def test_the_build_would_notice_a_wrong_rewrite(export, tmp_path, monkeypatch):
    write = columns._write_column
    monkeypatch.setattr(columns, "_write_column", lambda graph, *rest: graph.add("Exp", write(graph, *rest)))
    plan = plan_of(export, tmp_path, signatures=("serving_default",))
    assert "output 'y' changes" in plan.report.optimization
    assert parameters.OPTIMIZE not in plan.parameters
