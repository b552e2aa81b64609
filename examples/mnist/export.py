"""Trains a small digit classifier and exports it as a SavedModel with the signature `predict_images`."""

import argparse
import os
from pathlib import Path

import digits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path(__file__).with_name("model"))
    folder = parser.parse_args().folder

    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    import keras
    import tensorflow as tf

    (images, labels), held_out = digits.load()
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(256, "relu"), keras.layers.Dropout(0.3), keras.layers.Dense(10, "softmax")]
    model = keras.Sequential([keras.Input((784,)), *layers])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(images, labels, batch_size=64, epochs=15, verbose=0)
    _, accuracy = model.evaluate(*held_out, verbose=0)

    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint(
        "predict_images",
        lambda images: {"scores": model(images, training=False)},
        [tf.TensorSpec([None, 784], tf.float32, "images")],
    )
    archive.write_out(str(folder), verbose=False)
    os.utime(folder)  # So that make sees it as new.
    print(f"Exported to {folder}. Accuracy on {len(held_out[0])} held-out digits: {accuracy:.1%}")


if __name__ == "__main__":
    main()
