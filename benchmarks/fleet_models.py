"""Models shaped like those of a production fleet, with random weights, and requests for them."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tritongate_core.tensor import Arrays


def features(names: Iterable[str], rows: int) -> Arrays:
    """The first letter of a name gives its kind: s a string, t tags joined by |, i an int64, f a float."""
    random = np.random.default_rng(rows)

    def words(most: int) -> NDArray[Any]:
        counts = random.integers(1, most + 1, rows)
        return np.array([b"|".join(b"v%d" % n for n in random.integers(0, 10**7, count)) for count in counts], object)

    def column(kind: str) -> NDArray[Any]:
        if kind in "st":
            return words(1 if kind == "s" else 5)
        return random.integers(0, 10**9, rows) if kind == "i" else random.random(rows, np.float32)

    return {name: column(name[0]) for name in names}


def candidates(names: Iterable[str], rows: int, *, one_user: bool = True) -> Arrays:
    """For `deepfm`: items, and one user repeated on every row, as clients send them. One string in twenty is empty."""
    random = np.random.default_rng([rows, 0])

    def values(kind: str, count: int) -> NDArray[Any]:
        if kind in "nf":
            return random.integers(0, 10**9, count) if kind == "n" else random.random(count, np.float32)
        low, high = {"s": (1, 1), "t": (1, 5), "h": (10, 50)}[kind]
        lengths = random.integers(low, high + 1, count) * (random.random(count) > 0.05 * (kind != "h"))
        return np.array([b"|".join(b"v%d" % n for n in random.integers(0, 10**7, size)) for size in lengths], object)

    return {
        name: values(name[1], 1).repeat(rows) if one_user and name[0] == "u" else values(name[1], rows)
        for name in names
    }


def tokens(length: int) -> Arrays:
    """One sentence for MiniLM."""
    ids = np.random.default_rng(length).integers(1000, 30000, (1, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def _weights(*shape: int, seed: int = 0) -> NDArray[np.float32]:
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32) * np.float32(0.05)


def click(path: Path, strings: int = 80, integers: int = 20, floats: int = 20, buckets: int = 50_000) -> Path:
    """A TensorFlow 2 ranker with many hashed features and two heads."""
    import tensorflow as tf

    kinds = (("s", strings, tf.string), ("i", integers, tf.int64), ("f", floats, tf.float32))
    specs = {f"{k}{n}": tf.TensorSpec([None], dtype, f"{k}{n}") for k, count, dtype in kinds for n in range(count)}
    model = tf.Module()
    model.table = tf.Variable(_weights(buckets, 8))
    model.layers = [tf.Variable(_weights(*s)) for s in (((strings + integers) * 8 + floats, 128), (128, 64), (64, 2))]

    def column(name: str, value: Any) -> Any:
        if name[0] == "f":
            return value[:, None]
        ids = tf.strings.to_hash_bucket_fast(value, buckets) if name[0] == "s" else value % buckets
        return tf.gather(model.table, ids)

    def score(inputs: dict[str, Any]) -> dict[str, Any]:
        hidden = tf.concat([column(name, inputs[name]) for name in specs], 1)
        for layer in model.layers[:-1]:
            hidden = tf.nn.relu(hidden @ layer)
        heads = tf.sigmoid(hidden @ model.layers[-1])
        return {"ctr": heads[:, 0], "cvr": heads[:, 1]}

    tf.saved_model.save(model, str(path), tf.function(score, input_signature=[specs]))
    return path


def columns(path: Path, tags: int = 100, buckets: int = 1000) -> Path:
    """A TensorFlow 1 ranker with the sparse ops that tf.feature_column and EasyRec emit."""
    import tensorflow as tf

    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        inputs = {f"t{n}": v1.placeholder(tf.string, [None]) for n in range(tags)}
        parts = []
        for n, value in enumerate(inputs.values()):
            words = v1.string_split(value, "|")
            ids = words.with_values(tf.strings.to_hash_bucket_fast(words.values, buckets))
            table = v1.Variable(_weights(buckets, 8, seed=n))
            parts.append(v1.nn.safe_embedding_lookup_sparse(table, ids, combiner="mean"))
        logits = tf.nn.relu(tf.concat(parts, 1) @ v1.Variable(_weights(tags * 8, 64))) @ v1.Variable(_weights(64, 2))
        outputs = {"ctr": tf.sigmoid(logits[:, 0]), "cvr": tf.sigmoid(logits[:, 1]), "logits": logits}
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(path), inputs, outputs)
    return path


def deepfm(path: Path, buckets: int = 10_000, width: int = 16) -> Path:
    """As an Estimator exports it: feature columns, DeepFM, and DIN's attention over the user's histories.

    An input's first letter gives its side: u the user, i the item. The second gives its kind: s a string, n an int64
    id, f a float, t tags joined by |, h a history joined by |.
    """
    import tensorflow as tf

    sides = {"u": {"s": 16, "n": 4, "f": 6, "t": 6, "h": 2}, "i": {"s": 20, "n": 6, "f": 12, "t": 4}}
    names = [f"{side}{kind}{n}" for side, kinds in sides.items() for kind in kinds for n in range(kinds[kind])]
    v1, fc, types = tf.compat.v1, tf.feature_column, {"n": tf.int64, "f": tf.float32}

    def noise(shape: Any, **ignored: Any) -> Any:
        return tf.random.normal(shape, stddev=0.08)

    def layers(x: Any, sizes: list[int]) -> Any:
        for n, size in enumerate(sizes):
            x = tf.nn.bias_add(x @ v1.Variable(noise([x.shape[-1], size])), v1.Variable(noise([size])))
            x = tf.nn.relu(x) if n + 1 < len(sizes) else x
        return x

    def ids(name: str) -> Any:
        if name[1] == "f":
            return fc.bucketized_column(fc.numeric_column(name), np.linspace(0.05, 0.95, 19).tolist())
        return fc.categorical_column_with_hash_bucket(name, buckets, types.get(name[1], tf.string))

    def interest(history: Any, query: Any) -> Any:
        padded = tf.sparse.to_dense(history.with_values(tf.strings.to_hash_bucket_fast(history.values, buckets)), -1)
        keys = tf.gather(v1.Variable(noise([buckets, width])), tf.maximum(padded, 0))
        query = tf.tile(query[:, None], [1, tf.shape(keys)[1], 1])
        pairs = tf.reshape(tf.concat([query, keys, query - keys, query * keys], 2), [-1, 4 * width])
        scores = tf.reshape(layers(pairs, [32, 1]), tf.shape(padded))
        return (tf.nn.softmax(tf.where(padded >= 0, scores, -1e9))[:, None] @ keys)[:, 0]

    with tf.Graph().as_default(), v1.Session() as session:
        v1.set_random_seed(0)
        inputs = {name: v1.placeholder(types.get(name[1], tf.string), [None], name) for name in names}
        parsed = {name: v1.string_split(x, "|") if name[1] in "th" else x for name, x in inputs.items()}
        fields = {
            name: v1.feature_column.input_layer(parsed, [fc.embedding_column(ids(name), width, initializer=noise)])
            for name in names
            if name[1] != "h"
        }
        interests = [interest(parsed[f"uh{n}"], fields[f"is{n}"]) for n in range(sides["u"]["h"])]
        stacked = tf.stack(list(fields.values()), 1)
        pairwise = 0.5 * (tf.square(tf.reduce_sum(stacked, 1)) - tf.reduce_sum(tf.square(stacked), 1))
        logits = layers(tf.concat([*fields.values(), *interests, pairwise], 1), [256, 128, 64, 2])
        session.run(v1.global_variables_initializer())
        outputs = {"ctr": tf.sigmoid(logits[:, 0]), "cvr": tf.sigmoid(logits[:, 1])}
        v1.saved_model.simple_save(session, str(path), inputs, outputs)
    return path


def towers(path: Path, megabytes: int = 256, signatures: int = 4) -> Path:
    """Several signatures over one large embedding table."""
    import tensorflow as tf

    rows = megabytes * 2**20 // (64 * 4)
    model = tf.Module()
    model.table = tf.Variable(_weights(rows, 64))

    def tower(number: int) -> Any:
        head = _weights(64, 4, seed=number)
        spec = tf.TensorSpec([None], tf.int64, "i0")
        return tf.function(lambda i0: {"y": tf.gather(model.table, i0 % rows) @ head}, input_signature=[spec])

    names = ["serving_default", *(f"tower{number}" for number in range(1, signatures))]
    tf.saved_model.save(model, str(path), {name: tower(number) for number, name in enumerate(names)})
    return path
