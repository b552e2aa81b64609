"""Writes exports with whichever old TensorFlow runs it, each with the answers that this TensorFlow gives.

    python make.py OUT [KIND...]

It runs on Python 3.6 and later. README.md says how the environments are made.
"""

import base64
import json
import os
import shutil
import sys
import tempfile

import numpy as np
import tensorflow as tf

RELEASE = tuple(int(part) for part in tf.__version__.split(".")[:2])
v1 = tf if RELEASE < (1, 13) else tf.compat.v1
columns, layers = tf.feature_column, tf.keras.layers
random = np.random.RandomState(0)
KINDS = {}

WORDS = ["red", "green", "blue"]
ROWS = {
    "age": np.array([[23], [41.5], [67], [35]], "f"),
    "weight": np.array([[1], [0.5], [2], [3]], "f"),
    "item": np.array([[3], [9], [0], [4]]),
    "colour": np.array([[b"red"], [b"blue"], [b""], [b"pink"]], object),
    "tags": np.array([[b"red", b"x"], [b"", b""], [b"green", b"green"], [b"y", b""]], object),
}
LABELS = np.array([[0], [1], [1], [0]])
IMAGES, STEPS = random.rand(4, 8, 8, 3).astype("f"), random.rand(4, 5, 3).astype("f")
IDS = np.array([[1, 2, 3, 0, 0], [4, 5, 6, 7, 8], [9, 0, 0, 0, 0], [2, 2, 1, 0, 0]], np.int32)
TEXTS = np.array([b"red green", b"blue", b"a red one", b"green green blue"], object)


def kind(first=(1, 0), last=(3, 0)):
    """The function writes an export into `path`, and returns a value for each input of its signatures."""

    def register(function):
        if first <= RELEASE <= last:
            KINDS[function.__name__] = function
        return function

    return register


def vocabulary_file():
    path = os.path.join(tempfile.mkdtemp(), "colours.txt")
    with open(path, "w") as file:
        file.write("\n".join(WORDS))
    return path


def examples(rows):
    def feature(values):
        field = {"f": "float_list", "i": "int64_list", "O": "bytes_list"}[values.dtype.kind]
        return tf.train.Feature(**{field: {"value": values.ravel().tolist()}})

    made = [tf.train.Example(features={"feature": {k: feature(v[n : n + 1]) for k, v in rows.items()}}) for n in range(4)]
    serialized = np.array([example.SerializeToString() for example in made], object)
    return {"examples": serialized, "inputs": serialized}


def placeholders(rows):
    return {k: v1.placeholder(tf.as_dtype(v.dtype), (None,) + v.shape[1:], k) for k, v in rows.items()}


# Estimators and feature columns


def wide_columns():
    age = columns.bucketized_column(columns.numeric_column("age"), [30, 50])
    colour = columns.categorical_column_with_vocabulary_file("colour", vocabulary_file(), 3, num_oov_buckets=2)
    tags, item = columns.categorical_column_with_hash_bucket("tags", 7), columns.categorical_column_with_identity("item", 10)
    return [age, colour, tags, item, columns.crossed_column([age, "tags"], 11)]


def deep_columns():
    age, colour, tags, item, crossed = wide_columns()
    listed = columns.categorical_column_with_vocabulary_list("tags", WORDS)
    return [
        columns.numeric_column("age", normalizer_fn=lambda x: x / 50),
        age,
        columns.indicator_column(colour),
        columns.indicator_column(listed),
        columns.embedding_column(tags, 2, "sqrtn"),
        columns.embedding_column(crossed, 2, max_norm=0.5),
        columns.embedding_column(columns.weighted_categorical_column(item, "weight"), 2),
    ]


def export_estimator(estimator, path, receiver=None, rows=ROWS, labels=LABELS, parsed=None):
    """Clients send `tf.Example`s of the columns in `parsed`, if given, and else the tensors themselves."""

    def batch():
        features = {key: tf.constant(value) for key, value in rows.items()}
        return features if labels is None else (features, tf.constant(labels))

    estimator.train(batch, steps=3)
    if parsed:
        receiver = tf.estimator.export.build_parsing_serving_input_receiver_fn(columns.make_parse_example_spec(parsed))

    def raw():
        fed = placeholders(rows)
        return tf.estimator.export.ServingInputReceiver(dict(fed), fed)

    shutil.move(estimator.export_saved_model(tempfile.mkdtemp(), receiver or raw).decode(), path)
    return examples(rows) if parsed else dict(dict.fromkeys(["input", "inputs"], next(iter(rows.values()))), **rows)


@kind()
def linear_estimator(path):
    wide = wide_columns()
    estimator = tf.estimator.LinearClassifier(wide, n_classes=3, label_vocabulary=WORDS)
    return export_estimator(estimator, path, labels=np.array([["red"], ["blue"], ["green"], ["red"]]), parsed=wide)


@kind()
def wide_and_deep_estimator(path):
    estimator = tf.estimator.DNNLinearCombinedClassifier(
        linear_feature_columns=wide_columns(), dnn_feature_columns=deep_columns(), dnn_hidden_units=[3], batch_norm=True
    )
    return export_estimator(estimator, path)


@kind()
def partitioned_estimator(path):
    shared = [columns.categorical_column_with_hash_bucket(key, 9) for key in ("tags", "colour")]
    with tf.Graph().as_default():  # Shared columns refuse eager execution.
        deep = deep_columns() + (columns.shared_embedding_columns if RELEASE < (2, 0) else columns.shared_embeddings)(shared, 2)
    estimator = v1.estimator.DNNRegressor([3], deep, dropout=0.5, input_layer_partitioner=v1.fixed_size_partitioner(2))
    return export_estimator(estimator, path, labels=LABELS.astype("f"), parsed=deep)


@kind()
def boosted_trees_estimator(path):
    estimator = tf.estimator.BoostedTreesClassifier(wide_columns()[:1], n_batches_per_layer=1)
    return export_estimator(estimator, path, rows={"age": ROWS["age"]})


@kind()
def k_means_estimator(path):
    k_means = tf.contrib.factorization.KMeansClustering if RELEASE < (1, 15) else v1.estimator.experimental.KMeans
    return export_estimator(k_means(2, use_mini_batch=False), path, rows={"age": ROWS["age"]}, labels=None)


@kind(first=(2, 0))
def sequence_estimator(path):
    tags = [columns.embedding_column(columns.sequence_categorical_column_with_hash_bucket("tags", 7), 2)]
    estimator = tf.estimator.experimental.RNNClassifier(tags, units=[2], cell_type="lstm")
    return export_estimator(estimator, path, rows={"tags": ROWS["tags"]}, parsed=tags)


@kind()
def keras_estimator(path):
    x = layers.Input([5, 3], name="x")
    model = tf.keras.Model(x, layers.Dense(1)(layers.BatchNormalization()(layers.GRU(2)(x))))
    model.compile("adam", "mse")
    return export_estimator(tf.keras.estimator.model_to_estimator(model), path, rows={"x": STEPS}, labels=LABELS.astype("f"))


@kind(last=(1, 15))
def contrib_learn_estimator(path):
    old = tf.contrib.layers
    tags, age = old.sparse_column_with_hash_bucket("tags", 7), old.real_valued_column("age")
    used = [old.embedding_column(tags, 2), old.bucketized_column(age, [30.0, 50.0])]
    estimator = tf.contrib.learn.DNNClassifier([3], used)
    estimator.fit(input_fn=lambda: ({"age": tf.constant(ROWS["age"]), "tags": old.dense_to_sparse(ROWS["tags"], "")}, tf.constant(LABELS)), steps=3)
    receiver = tf.contrib.learn.build_parsing_serving_input_fn(old.create_feature_spec_for_parsing(used))
    shutil.move(estimator.export_savedmodel(tempfile.mkdtemp(), receiver).decode(), path)
    return examples(ROWS)


# Graphs that are saved from their training session


def session_kind(rows, **releases):
    """The function takes a placeholder for each of `rows`, and returns the outputs by name."""

    def register(build):
        def write(path):
            with tf.Graph().as_default(), v1.Session() as session:
                v1.set_random_seed(0)
                fed = placeholders(rows)
                outputs = build(**fed)
                steps = []
                if "y" in outputs and v1.trainable_variables():
                    loss = tf.reduce_mean(tf.square(outputs["y"] - 1))
                    v1.summary.scalar("loss", loss)
                    steps = [v1.train.AdamOptimizer(0.1).minimize(loss)] + v1.get_collection("update_ops")
                session.run([v1.global_variables_initializer(), v1.tables_initializer()])
                session.run(steps, {fed[key]: value for key, value in rows.items()})
                v1.saved_model.simple_save(session, path, fed, outputs, v1.tables_initializer())
            return rows

        write.__name__ = build.__name__
        return kind(**releases)(write)

    return register


@session_kind({"x": IMAGES})
def batch_norm_session(x):
    training = v1.placeholder_with_default(False, [])
    x = v1.layers.batch_normalization(v1.layers.conv2d(x, 2, 3), training=training)
    x = v1.layers.dropout(v1.layers.max_pooling2d(tf.nn.relu(x), 2, 2), training=training)
    return {"y": v1.layers.dense(v1.layers.flatten(x), 2, tf.nn.softmax)}


@session_kind({"x": IMAGES}, last=(1, 15))
def slim_session(x):
    slim = tf.contrib.slim
    with slim.arg_scope([slim.conv2d, slim.separable_conv2d], normalizer_fn=slim.batch_norm, normalizer_params={"is_training": False}):
        x = slim.separable_conv2d(slim.conv2d(v1.image.resize_images(x, [10, 10]), 2, 3, rate=2), 2, 3, 1)
    x = tf.contrib.layers.layer_norm(v1.fake_quant_with_min_max_args(x))
    return {"y": slim.fully_connected(tf.reduce_mean(x, [1, 2]), 2, None)}


@session_kind({"ids": IDS})
def rnn_session(ids):
    x, cells = tf.nn.embedding_lookup(v1.get_variable("table", [10, 3]), ids), v1.nn.rnn_cell
    lengths = tf.reduce_sum(tf.sign(ids), 1)
    both, _ = v1.nn.bidirectional_dynamic_rnn(cells.LSTMCell(2), cells.GRUCell(2), x, lengths, dtype=tf.float32)
    y = tf.concat(both, 2)
    (decoded,), _ = v1.nn.ctc_beam_search_decoder(tf.transpose(y, [1, 0, 2]), lengths, 3)
    return {"y": y, "decoded": v1.sparse_tensor_to_dense(decoded)}


@session_kind({"x": STEPS}, last=(1, 15))
def block_lstm_crf_session(x):
    x, _ = tf.contrib.rnn.LSTMBlockFusedCell(2)(tf.transpose(x, [1, 0, 2]), dtype=tf.float32)
    x, _ = v1.nn.dynamic_rnn(tf.contrib.rnn.GRUBlockCellV2(3), tf.transpose(x, [1, 0, 2]), dtype=tf.float32)
    y, _ = v1.nn.dynamic_rnn(tf.contrib.rnn.LSTMBlockCell(3), x, dtype=tf.float32)
    tags, _ = tf.contrib.crf.crf_decode(y, v1.get_variable("transitions", [3, 3]), tf.fill(tf.shape(y)[:1], 5))
    return {"y": y, "tags": tags}


@session_kind({"x": STEPS}, last=(1, 15))
def beam_search_session(x):
    seq2seq, cell = tf.contrib.seq2seq, v1.nn.rnn_cell.GRUCell(3)
    state, starts = seq2seq.tile_batch(x[:, 0], 2), tf.ones(tf.shape(x)[:1], tf.int32)
    decoder = seq2seq.BeamSearchDecoder(cell, v1.get_variable("table", [5, 3]), starts, 0, state, 2, v1.layers.Dense(5))
    return {"ids": seq2seq.dynamic_decode(decoder, maximum_iterations=4)[0].predicted_ids}


@session_kind({"x": IMAGES}, last=(1, 15))
def rotation_session(x):
    return {"turned": tf.contrib.image.rotate(x, 0.3, "BILINEAR")}


@session_kind({"x": ROWS["age"]}, last=(1, 15))
def contrib_bucketize_session(x):
    """What tf.Transform wrote for its bucketize before 0.14."""
    from tensorflow.contrib.boosted_trees.python.ops import quantile_ops

    bucketize, boundaries = quantile_ops.bucketize_with_input_boundaries, [23.0, 35.5, 50.0]
    return {"floats": bucketize(x, boundaries), "integers": bucketize(tf.cast(x, tf.int64), boundaries)}


@session_kind({"text": TEXTS})
def lookup_session(text):
    from tensorflow.python.ops import lookup_ops

    path = vocabulary_file()
    ids = lookup_ops.index_table_from_file(path, num_oov_buckets=1).lookup(v1.string_split(text))
    table = v1.get_variable("table", [4, 3], partitioner=v1.fixed_size_partitioner(2))
    y = v1.nn.embedding_lookup_sparse(table, ids, None, combiner="mean")
    return {"y": y, "label": lookup_ops.index_to_string_table_from_file(path).lookup(tf.argmax(y, 1))}


@session_kind({"x": IMAGES})
def detection_session(x):
    def detect(image):
        image = tf.image.decode_png(tf.image.encode_png(tf.image.convert_image_dtype(image, tf.uint8)), 3)
        boxes = tf.reshape(tf.image.per_image_standardization(tf.cast(image, tf.float32)), [-1, 4])
        scores = boxes[:, 0] + np.linspace(0, 1e-3, 48, dtype="f")  # Releases differ in which of two equal scores wins.
        kept = tf.gather(boxes, tf.image.non_max_suppression(boxes, scores, 2))
        return tf.image.crop_and_resize(tf.cast(image[None], tf.float32), tf.sigmoid(kept), [0, 0], [2, 2])

    return {"crops": tf.map_fn(detect, x)}


@kind()
def input_pipeline_session(path):
    """The signature feeds the tensor that training read from its pipeline. The export is in the text format."""
    with tf.Graph().as_default(), v1.Session() as session:
        source = v1.data.Dataset.from_generator(lambda: iter(STEPS), tf.float32, [None, 3]).map(lambda x: 2 * x)
        x = source.make_one_shot_iterator().get_next()
        y = v1.layers.dense(x, 2)
        step = v1.train.MomentumOptimizer(0.1, 0.9).minimize(tf.reduce_sum(y))
        average = v1.train.ExponentialMovingAverage(0.9).apply(v1.trainable_variables())
        v1.train.shuffle_batch([y[0]], 2, 10, 1)
        session.run(v1.global_variables_initializer())
        session.run([step, average])
        signature = v1.saved_model.signature_def_utils.predict_signature_def({"x": x}, {"y": y})
        builder = v1.saved_model.builder.SavedModelBuilder(path)
        builder.add_meta_graph_and_variables(session, ["serve"], {"predict": signature}, strip_default_attrs=True)
        builder.save(as_text=True)
    return {"x": STEPS[0]}


# Keras


def keras_kind(rows, **releases):
    """The function takes an Input for each of `rows`, and returns the last hidden layer."""

    def register(build):
        def write(path):
            tf.keras.backend.clear_session()
            fed = {k: layers.Input(v.shape[1:], name=k, dtype=tf.as_dtype(v.dtype).name) for k, v in rows.items()}
            model = tf.keras.Model(list(fed.values()), layers.Dense(1, name="y")(build(**fed)))
            model.compile("adam", "mse")
            model.train_on_batch(list(rows.values()), LABELS)
            if RELEASE < (2, 0):  # As most people did it: the session that trained it.
                v1.saved_model.simple_save(v1.keras.backend.get_session(), path, fed, {"y": model.output})
            else:
                model.save(path)
            return rows

        write.__name__ = build.__name__
        return kind(**releases)(write)

    return register


@keras_kind({"x": IMAGES})
def keras_convolution(x):
    x = layers.BatchNormalization()(layers.SeparableConv2D(2, 3, activation="relu")(x))
    x = layers.Conv2DTranspose(2, 3)(layers.UpSampling2D()(layers.Dropout(0.5)(x)))
    return layers.GlobalAveragePooling2D()(x)


@keras_kind({"ids": IDS})
def keras_recurrent(ids):
    x = layers.Bidirectional(layers.LSTM(2, return_sequences=True))(layers.Embedding(10, 3, mask_zero=True)(ids))
    return layers.GRU(2)(layers.TimeDistributed(layers.Dense(2))(x))


@keras_kind({"x": STEPS}, first=(1, 15))
def keras_attention(x):
    x = layers.Conv1D(2, 2, padding="causal")(x)
    return layers.Flatten()(layers.LayerNormalization()(layers.Attention()([x, x])))


@keras_kind(ROWS, first=(2, 0))
def keras_feature_columns(**features):
    return layers.DenseFeatures(deep_columns())(features)


@keras_kind({"text": TEXTS[:, None], "colour": ROWS["colour"], "age": ROWS["age"]}, first=(2, 3))
def keras_preprocessing(text, colour, age):
    preprocessing = layers.experimental.preprocessing
    words, scale = preprocessing.TextVectorization(output_mode="tf-idf"), preprocessing.Normalization()
    words.adapt(TEXTS[:, None].astype(str))
    scale.adapt(ROWS["age"])
    ids = [preprocessing.StringLookup(vocabulary=WORDS)(colour), preprocessing.Hashing(5)(colour)]
    return layers.Concatenate()([words(text), scale(age)] + [layers.Embedding(6, 2)(one)[:, 0] for one in ids])


@kind(last=(2, 3))
def keras_experimental_export(path):
    """Three MetaGraphs: for training, evaluation and serving."""
    tf.keras.backend.clear_session()
    with tf.Graph().as_default():
        x = layers.Input([5, 3], name="x")
        model = tf.keras.Model(x, layers.Dense(1)(layers.BatchNormalization()(layers.SimpleRNN(2)(x))))
        model.compile(v1.train.AdamOptimizer(), "mse")
        model.train_on_batch(STEPS, LABELS)
        if RELEASE < (1, 13):
            shutil.move(tf.contrib.saved_model.save_keras_model(model, tempfile.mkdtemp()).decode(), path)
        else:
            v1.keras.experimental.export_saved_model(model, path)
    return {"x": STEPS}


@kind(first=(2, 4))
def module_with_assets(path):
    module = tf.Module()
    initializer = tf.lookup.TextFileInitializer(vocabulary_file(), tf.string, -2, tf.int64, -1)
    module.words = tf.lookup.StaticVocabularyTable(initializer, 2)
    module.counts = tf.lookup.experimental.DenseHashTable(tf.int64, tf.float32, 0.5, -1, -2, 8)
    module.counts.insert(np.array([0, 1]), [3.0, 4.0])
    compiled = tf.function(lambda x: tf.tanh(x) * 2, experimental_compile=True)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)])
    def serve(text):
        ids = tf.ragged.map_flat_values(module.words.lookup, tf.strings.split(text)).to_tensor(4)
        y = module.counts.lookup(tf.reshape(ids, [-1]))
        for _ in tf.range(2):
            y = y / 2
        return {"ids": ids, "y": compiled(tf.reshape(y, tf.shape(ids)))}

    tf.saved_model.save(module, path, serve)
    return {"text": TEXTS}


@kind(first=(2, 7))
def decision_forest(path):
    import tensorflow_decision_forests as forests

    rows = {"age": ROWS["age"][:, 0], "colour": ROWS["colour"][:, 0]}
    model = forests.keras.GradientBoostedTreesModel(num_trees=3, validation_ratio=0.0)
    model.fit(tf.data.Dataset.from_tensor_slices((rows, LABELS[:, 0])).repeat(10).batch(40))
    model.save(path)
    return rows


# tf.Transform

RAW = {"age": ROWS["age"][:, 0], "colour": ROWS["colour"][:, 0], "text": TEXTS}


def analyse_with_transform():
    import tensorflow_transform as tft
    import tensorflow_transform.beam as beam
    from tensorflow_transform.tf_metadata import dataset_metadata, schema_utils

    def preprocess(raw):
        _, weights = tft.tfidf(tft.compute_and_apply_vocabulary(v1.string_split(raw["text"])), 6)
        return {
            "bucket": tft.bucketize(raw["age"], 3),
            "scaled": tft.scale_to_z_score(raw["age"]) + tft.scale_to_0_1(raw["age"]),
            "colour": tft.compute_and_apply_vocabulary(raw["colour"], num_oov_buckets=1),
            "weight": tf.reshape(v1.sparse_reduce_sum(weights, 1), [-1]),
        }

    spec = {key: tf.io.FixedLenFeature([], tf.as_dtype(value.dtype)) for key, value in RAW.items()}
    metadata = dataset_metadata.DatasetMetadata(schema_utils.schema_from_feature_spec(spec))
    rows, folder = [{key: value[n] for key, value in RAW.items()} for n in range(4)], tempfile.mkdtemp()
    with beam.Context(temp_dir=tempfile.mkdtemp()):
        _ = (rows, metadata) | beam.AnalyzeDataset(preprocess) | beam.WriteTransformFn(folder)
    return tft.TFTransformOutput(folder), spec


@kind(first=(1, 15))
def transform_estimator(path):
    transform, spec = analyse_with_transform()

    def receiver():
        raw = tf.estimator.export.build_parsing_serving_input_receiver_fn(spec)()
        return tf.estimator.export.ServingInputReceiver(transform.transform_raw_features(raw.features), raw.receiver_tensors)

    used = [columns.categorical_column_with_identity(key, 6) for key in ("bucket", "colour")]
    used += [columns.numeric_column(key) for key in ("scaled", "weight")]
    rows = {"bucket": LABELS + 1, "colour": np.arange(4), "scaled": RAW["age"] / 50, "weight": RAW["age"] / 70}
    export_estimator(tf.estimator.LinearClassifier(used), path, receiver, rows)
    return examples(RAW)


@kind(first=(2, 0))
def transform_keras(path):
    transform, spec = analyse_with_transform()
    model = tf.Module()
    model.transform = transform.transform_features_layer()
    serve = tf.function(lambda examples: model.transform(tf.io.parse_example(examples, spec)))
    tf.saved_model.save(model, path, serve.get_concrete_function(tf.TensorSpec([None], tf.string)))
    return examples(RAW)


def stored(array):
    array = np.asarray(array)
    is_bytes = array.dtype.kind in "OS"
    values = [base64.b64encode(value).decode() for value in array.ravel()] if is_bytes else array.ravel().tolist()
    return {"dtype": "bytes" if is_bytes else array.dtype.name, "shape": list(array.shape), "values": values}


def answers(path, values):
    """Each signature's answers to one row and to all, from a new session that has loaded the export."""
    found = {}
    with tf.Graph().as_default(), v1.Session() as session:
        for name, signature in v1.saved_model.loader.load(session, ["serve"], path).signature_def.items():
            if not name.startswith("__"):
                found[name] = {"cases": []}
                for rows in (slice(1), slice(None)):
                    inputs = {key: values[key][rows] for key in signature.inputs}
                    feeds = {signature.inputs[key].name: value for key, value in inputs.items()}
                    outputs = session.run({key: info.name for key, info in signature.outputs.items()}, feeds)
                    sides = {"inputs": inputs, "outputs": outputs}
                    found[name]["cases"].append({k: {n: stored(v) for n, v in side.items()} for k, side in sides.items()})
    return found


def make(name, out):
    folder = os.path.join(out, "tf{}_{}_{}".format(RELEASE[0], RELEASE[1], name))
    shutil.rmtree(folder, ignore_errors=True)
    os.makedirs(folder)
    path = os.path.join(folder, "model")
    cases = {"exported_with": "tensorflow " + tf.__version__, "signatures": answers(path, KINDS[name](path))}
    with open(os.path.join(folder, "cases.json"), "w") as file:
        json.dump(cases, file, separators=(",", ":"), sort_keys=True)


if __name__ == "__main__":
    for name in sys.argv[2:] or KINDS:
        make(name, sys.argv[1])
