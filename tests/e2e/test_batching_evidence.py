"""Kinds of coupling that the sample models do not have, and their harmless lookalikes."""

import json

import pytest
import yaml

from tests.support import commands, models

HEAD = """(float[n, 4] x) => (float[n, 4] y) <int64[1] rows = {0}, int64[1] last = {1}, int64[1] back = {-1},
    int64[1] start = {-9999}, int64[1] many = {100}, int64 first = {0}, int64 one = {1}, float huge = {1e12}>"""
INDEX = "s = Shape(x) count = Gather(s, first) index = Range(first, count, one)"
RARELY = "rare = Greater(x, huge) y = Where(rare, other, x)"
ONNX_INDEPENDENT = {
    "softmax_within_a_row": "y = Softmax<axis = -1>(x)",
    "scaled_by_the_width": "s = Shape(x) width = Gather(s, one) c = Cast<to = 1>(width) y = Div(x, c)",
    "columns_reversed": "y = Slice(x, back, start, last, back)",
    "mean_within_a_row": "m = ReduceMean(x, last) y = Sub(x, m)",
    "rows_on_another_axis_for_a_while": "t = Transpose(x) s = Softmax<axis = 0>(t) y = Transpose(s)",
    "rows_folded_into_one_axis": "s = Shape(x) f = Reshape(x, back) t = Tanh(f) y = Reshape(t, s)",
}
# The probe's values never set these off, so only the graph can show them.
ONNX_HIDDEN = {
    "clipped_by_the_largest": "m = ReduceMax(x) over = Greater(m, huge) d = Div(x, m) y = Where(over, d, x)",
    "softmax_over_rows": f"other = Softmax<axis = 0>(x) {RARELY}",
    "transposed_softmax": f"t = Transpose(x) s = Softmax<axis = -1>(t) other = Transpose(s) {RARELY}",
    "running_total": f"other = CumSum(x, first) {RARELY}",
    "reversed": f"other = Slice(x, back, start, rows, back) {RARELY}",
    "another_row": f"{INDEX} before = Sub(index, one) other = Gather(x, before) {RARELY}",
    "row_count": f"s = Shape(x) count = Gather(s, first) other = Cast<to = 1>(count) {RARELY}",
    "row_index": f"{INDEX} column = Unsqueeze(index, last) other = Cast<to = 1>(column) {RARELY}",
    "rows_paired": f"t = Transpose(x) pairs = MatMul(x, t) other = MatMul(pairs, x) {RARELY}",
}
ONNX_VISIBLE = {
    "divided_by_the_row_count": "s = Shape<end = 1>(x) c = Cast<to = 1>(s) y = Div(x, c)",
    "only_in_a_large_batch": "s = Shape<end = 1>(x) over = Greater(s, many) o = Neg(x) y = Where(over, o, x)",
    "faintly_coupled": "m = ReduceMean(x, rows) f = Constant<value_float = 1e-8>() d = Mul(m, f) y = Add(x, d)",
    "tiny_answers": "s = Shape<end = 1>(x) c = Cast<to = 1>(s) tiny = Div(x, huge) y = Div(tiny, c)",
    "only_negative_values": "other = Softmax<axis = 0>(x) below = Neg(x) r = Relu(below) y = Mul(r, other)",
    "random": "r = RandomUniformLike(x) y = Add(x, r)",
}
TENSORFLOW_INDEPENDENT = """lstm lstm_with_dropout cnn attention assertion_over_all_rows channels_reversed
    scaled_by_the_length padded_convolution swappable_function fused_layer_norm""".split()
TENSORFLOW_HIDDEN = "branch constants count sort reverse slice row_count gather batch_norm iterator".split()


def tensorflow_models():
    import keras
    import tensorflow as tf

    layers = keras.layers
    sequences, images = tf.TensorSpec([None, None, 4]), tf.TensorSpec([None, 8, 8, 3])
    rows = tf.TensorSpec([None, 4])
    lstm, attention = layers.LSTM(3), layers.MultiHeadAttention(2, 2)
    cnn = keras.Sequential([layers.Conv2D(4, 3), layers.BatchNormalization(), layers.GlobalAveragePooling2D()])
    dropping = layers.LSTM(3, dropout=0.5)
    dropping.build((None, None, 4))
    lstm.build((None, None, 4))
    cnn.build((None, 8, 8, 3))
    attention.build((None, None, 4), (None, None, 4))
    module = tf.Module()
    module.weights = [weight.value for layer in (lstm, dropping, cnn, attention) for weight in layer.variables]

    def padded(x):
        return tf.nn.conv2d(tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]]), tf.ones((3, 3, 3, 2)), 1, "VALID")

    def checked(x):
        tf.debugging.assert_less(x, 1e12)
        return x + 1

    def normalized(x, shape, layout):
        folded = tf.reshape(x, shape)
        ones = tf.ones(tf.shape(folded)[layout.index("C")][None])
        return tf.reshape(tf.compat.v1.nn.fused_batch_norm(folded, ones, ones, data_format=layout)[0], [-1, 4])

    def iterated(x):
        read = next(iter(tf.data.Dataset.from_tensors(x)))
        return tf.where(read > 1e12, read - tf.reduce_mean(read, 0), read)

    swappable = tf.function(lambda x: x * 2, experimental_attributes={"api_implements": "as_keras_2_marks_an_lstm"})

    functions = {
        "fine_lstm": (lstm, sequences),
        "fine_cnn": (cnn, images),
        "fine_padded_convolution": (padded, images),
        "fine_swappable_function": (swappable, rows),
        "fine_fused_layer_norm": (lambda x: normalized(x, [1, -1, 4, 1], "NCHW"), rows),
        "coupled_batch_norm": (lambda x: tf.where(x > 1e12, normalized(x, [1, -1, 4, 1], "NHWC"), x), rows),
        "fine_attention": (lambda x: attention(x, x), sequences),
        "fine_assertion_over_all_rows": (checked, rows),
        "coupled_branch": (lambda x: tf.cond(tf.reduce_max(x) > 1e12, lambda: -x, lambda: x), rows),
        "fine_channels_reversed": (lambda x: x[..., ::-1], images),
        "fine_scaled_by_the_length": (lambda x: x / tf.cast(tf.shape(x)[1], tf.float32), sequences),
        "fine_lstm_with_dropout": (dropping, sequences),
        "coupled_constants": (lambda x: x * tf.cond(tf.reduce_any(x == -999), lambda: 0.5, lambda: 1.0), rows),
        "coupled_slice": (lambda x: tf.where(x > 1e12, x[::-1], x), rows),
        "coupled_row_count": (lambda x: tf.nn.relu(x - 1e12) / tf.cast(tf.shape(x)[0], tf.float32), rows),
        "coupled_gather": (lambda x: tf.where(x > 1e12, tf.gather(x, tf.range(tf.shape(x)[0]) // 2), x), rows),
        "coupled_count": (lambda x: x + tf.cast(tf.shape(tf.where(x > 1e12))[0], tf.float32), rows),
        "coupled_iterator": (iterated, rows),
        "coupled_sort": (lambda x: tf.where(x > 1e12, tf.sort(x, axis=0), x), rows),
        "coupled_reverse": (lambda x: tf.where(x > 1e12, tf.reverse(x, [0]), x), rows),
    }

    def signature(function, spec):
        return tf.function(lambda x: {"y": function(x)}).get_concrete_function(spec)

    return module, {name: signature(*entry) for name, entry in functions.items()}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    import tensorflow as tf

    folder = tmp_path_factory.mktemp("evidence")
    module, signatures = tensorflow_models()
    tf.saved_model.save(module, str(folder / "tensorflow"), signatures)
    tf.saved_model.save(tf.Module(), str(folder / "bundled"), signatures["coupled_reverse"])
    (folder / "bundled/assets.extra").mkdir()
    (folder / "bundled/assets.extra/batching_params.pbtxt").write_text("max_batch_size { value: 16 }")
    services = [{"source": "tensorflow"}, {"source": "bundled"}]
    for name, body in (ONNX_INDEPENDENT | ONNX_HIDDEN | ONNX_VISIBLE).items():
        services.append({"source": str(models.write_onnx(folder / f"{name}.onnx", f"{HEAD} {{ {body} }}"))})
    for name in ("running_total", "divided_by_the_row_count"):
        imported = {"name": f"asked_{name}", "model_path": f"{name}.onnx", "metadata": {"rpc.batching": True}}
        (folder / f"{name}.json").write_text(json.dumps(imported))
        services.append({"source": f"{name}.json"})
        services.append(
            {
                "name": f"forced_{name}",
                "source": f"{name}.onnx",
                "per_signature": {"serving_default": {"batching": "on"}},
            }
        )
    services.append({"name": "turned_off", "source": "softmax_within_a_row.onnx", "batching": "off"})
    (folder / "fleet.yaml").write_text(yaml.safe_dump({"services": services}))
    return folder / "fleet.yaml"


@pytest.fixture(scope="module", params=["0", "1"], ids=["plain", "oneDNN"])
def decisions(request, fleet):
    """TensorFlow turns oneDNN on by the make of the CPU, and it changes the graph."""
    found = {}
    printed = commands.run("inspect", fleet, "--json", env={"TF_ENABLE_ONEDNN_OPTS": request.param})
    for service in json.loads(printed)["services"]:
        for model in service["models"]:
            name = next(iter(model["manifest"]["signatures"])) if service["name"] == "tensorflow" else service["name"]
            found[name] = (model["batching"]["enabled"], model["batching"]["reason"])
    return found


@pytest.mark.parametrize("name", [*ONNX_INDEPENDENT, *(f"fine_{name}" for name in TENSORFLOW_INDEPENDENT)])
def test_independent_rows_are_batched(decisions, name):
    assert decisions[name][0], decisions[name]


@pytest.mark.parametrize("name", [*ONNX_HIDDEN, *(f"coupled_{name}" for name in TENSORFLOW_HIDDEN)])
def test_the_graph_shows_a_coupling_that_only_rare_values_set_off(decisions, name):
    assert decisions[name][0] is False
    assert decisions[name][1].startswith("in doubt: the graph's")


@pytest.mark.parametrize("name", ONNX_VISIBLE)
def test_the_probe_shows_a_coupling_in_the_answers(decisions, name):
    assert decisions[name][0] is False
    assert decisions[name][1].startswith("the probe failed")


def test_an_imported_setting_overrides_no_coupling_that_was_found(decisions):
    assert not any(decisions[name][0] for name in ("asked_running_total", "asked_divided_by_the_row_count", "bundled"))
    assert decisions["bundled"][1].endswith("works across rows, which only `batching: on` overrides")


def test_the_yaml_has_the_last_word_and_is_warned(decisions):
    assert (decisions["forced_running_total"][0], decisions["turned_off"][0]) == (True, False)
    enabled, reason = decisions["forced_divided_by_the_row_count"]
    assert (enabled, "answers will be wrong" in reason) == (True, True)
