"""Trains a small ranker on made-up searches. Exports it with an ELWC signature, and adds one for raw tensors."""

import argparse
import os
from pathlib import Path
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import numpy as np
import tensorflow as tf
from google.protobuf import descriptor_pb2, text_format
from raw_signature import add_raw_signature

WORDS = ["red", "blue", "green", "black", "suede", "leather", "running", "shoes", "boots", "sandals", "socks", "hat"]
CONTEXT_SPEC = {"query": tf.io.VarLenFeature(tf.string)}
EXAMPLE_SPEC = {"title": tf.io.VarLenFeature(tf.string), "rating": tf.io.FixedLenFeature([1], tf.float32, [0.0])}
MASK = "example_list_mask"

# ExampleListWithContext, with the examples left serialized. TF-Ranking would parse it for us.
ELWC = """file { name: "elwc.proto" message_type { name: "List"
    field { name: "examples" number: 1 type: TYPE_BYTES label: LABEL_REPEATED }
    field { name: "context" number: 2 type: TYPE_BYTES label: LABEL_OPTIONAL } } }"""


class Ranker(keras.Model):  # type: ignore[misc]
    """Scores an item by its rating, and by how many of the query's words its title has."""

    def __init__(self) -> None:
        super().__init__()
        self.score = keras.layers.Dense(1)
        self.score.build((None, None, 2))
        self.built = True

    def call(self, features: dict[str, Any]) -> tf.Tensor:
        query, title = (tf.sparse.to_dense(features[name], "") for name in ("query", "title"))
        same = tf.equal(title[..., None], query[:, None, None, :]) & tf.not_equal(title[..., None], "")
        matches = tf.reduce_sum(tf.cast(same, tf.float32), axis=[2, 3])
        scores = self.score(tf.concat([matches[..., None], features["rating"]], axis=-1))[..., 0]
        return tf.where(features[MASK], scores, -1e9)


def train(model: Ranker, lists: int = 256, length: int = 8) -> None:
    """In the made-up clicks, a matching word counts for as much as two stars."""
    random = np.random.default_rng(0)
    query, title = random.choice(WORDS, (lists, 2)), random.choice(WORDS, (lists, length, 3))
    rating = random.uniform(1, 5, (lists, length, 1)).astype(np.float32)
    appeal = (title[..., None] == query[:, None, None, :]).sum(axis=(2, 3)) * 2 + rating[..., 0]
    clicked = (appeal + random.gumbel(size=appeal.shape)).argmax(axis=1)
    features = {"query": tf.sparse.from_dense(query), "title": tf.sparse.from_dense(title)}
    features |= {"rating": tf.constant(rating), MASK: tf.fill([lists, length], True)}
    optimizer = keras.optimizers.Adam(0.1)
    for _ in range(60):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(clicked, model(features)))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)


def elwc_signature(model: Ranker) -> Any:
    schema = b"bytes://" + text_format.Parse(ELWC, descriptor_pb2.FileDescriptorSet()).SerializeToString()

    def predict(inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        counts, (examples, context) = tf.io.decode_proto(
            inputs, "List", ["examples", "context"], [tf.string] * 2, schema
        )
        lists, length = tf.unstack(tf.shape(examples, tf.int64), 2)
        items = tf.io.parse_example(tf.reshape(examples, [-1]), EXAMPLE_SPEC)
        features = {
            **tf.io.parse_example(tf.reshape(context, [-1]), CONTEXT_SPEC),
            "title": tf.sparse.reshape(items["title"], [lists, length, items["title"].dense_shape[1]]),
            "rating": tf.reshape(items["rating"], [lists, length, 1]),
            MASK: tf.sequence_mask(counts[:, 0], length),
        }
        return {"outputs": model(features, training=False)}

    return tf.function(predict, input_signature=[tf.TensorSpec([None], tf.string, "inputs")], autograph=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path(__file__).with_name("model"))
    folder = parser.parse_args().folder

    keras.utils.set_random_seed(0)
    model = Ranker()
    train(model)
    signatures = {"serving_default": elwc_signature(model)}
    signatures = add_raw_signature(signatures, model, CONTEXT_SPEC, EXAMPLE_SPEC, MASK)

    saved = tf.Module()
    saved.weights = [weight.value for weight in model.weights]
    tf.saved_model.save(saved, str(folder), signatures)
    print(f"Exported to {folder}, with the signatures {', '.join(signatures)}.")


if __name__ == "__main__":
    main()
