"""Gives a Keras ranking model a signature that takes plain tensors, so that callers need not build protobufs.

Copy this file into the training code: it needs only TensorFlow. With TF-Ranking:

    signatures = tfr.keras.saved_model.Signatures(model, context_spec, example_spec, "example_list_mask")()
    signatures = add_raw_signature(signatures, model, context_spec, example_spec, "example_list_mask")
    model.save(folder, signatures=signatures)

The new signature has an input for each feature. With B lists of L examples each:

    FixedLenFeature(shape)   context [B, *shape]; example [B, L, *shape]
    VarLenFeature            NAME_indices, NAME_values and NAME_dense_shape of a SparseTensor:
                             context [B, values]; example [B, L, values]
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

_SPARSE_PARTS = ("indices", "values", "dense_shape")


def add_raw_signature(
    signatures: Mapping[str, Any],
    model: Callable[..., Any],
    context_feature_spec: Mapping[str, Any] | None,
    example_feature_spec: Mapping[str, Any],
    mask_feature_name: str | None = None,
    *,
    name: str = "custom_predict_method",
) -> dict[str, Any]:
    """Returns a copy of `signatures` with the new signature added as `name`.

    The specs are the model's parsing specs, without the label. `model` is called on a dict of features, with a mask
    of all True under `mask_feature_name` if that is given. Scores come back as `outputs`, or under the model's own
    names if it returns a dict.
    """
    if name in signatures:
        raise ValueError(f"there is a signature {name!r} already; pass another name")
    if not example_feature_spec:
        raise ValueError("there must be an example feature, to give the list its length")
    features = {**(context_feature_spec or {}), **example_feature_spec}
    specs = [
        spec
        for group, axes in ((context_feature_spec or {}, 1), (example_feature_spec, 2))
        for feature, kind in group.items()
        for spec in _input_specs(feature, kind, axes)
    ]
    names = [spec.name for spec in specs]
    if repeated := {one for one in names if names.count(one) > 1}:
        raise ValueError(f"two inputs would be called {min(repeated)!r}; rename a feature")

    def predict(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
        given = dict(zip(names, tensors))  # noqa: B905 - `strict` would need Python 3.10
        inputs = {feature: _feature(feature, kind, given) for feature, kind in features.items()}
        sizes = [tf.shape(inputs[feature])[:2] for feature in example_feature_spec]
        # Left unchecked, a feature with one row would be broadcast, and a wrong score given without an error.
        checks = [
            tf.debugging.assert_equal(size, sizes[0], f"{feature} differs from the others in lists or list length")
            for feature, size in zip(example_feature_spec, sizes)  # noqa: B905
        ]
        if mask_feature_name:
            inputs[mask_feature_name] = tf.fill(sizes[0], True)
        with tf.control_dependencies([check for check in checks if check is not None]):
            scores = model(inputs, training=False)
            scores = scores if isinstance(scores, dict) else {"outputs": scores}
            return {key: tf.identity(value) for key, value in scores.items()}

    return {**signatures, name: tf.function(predict, input_signature=specs, autograph=False)}


def _input_specs(feature: str, kind: Any, axes: int) -> list[tf.TensorSpec]:
    if isinstance(kind, tf.io.FixedLenFeature):
        return [tf.TensorSpec([None] * axes + list(kind.shape), kind.dtype, feature)]
    if isinstance(kind, tf.io.VarLenFeature):
        return [
            tf.TensorSpec([None, axes + 1], tf.int64, f"{feature}_indices"),
            tf.TensorSpec([None], kind.dtype, f"{feature}_values"),
            tf.TensorSpec([axes + 1], tf.int64, f"{feature}_dense_shape"),
        ]
    raise TypeError(f"feature {feature!r} is a {type(kind).__name__}; expected a FixedLenFeature or a VarLenFeature")


def _feature(feature: str, kind: Any, given: Mapping[str, tf.Tensor]) -> tf.Tensor | tf.SparseTensor:
    if isinstance(kind, tf.io.FixedLenFeature):
        return given[feature]
    # Sparse ops assume row-major order, which a caller may not have kept.
    return tf.sparse.reorder(tf.SparseTensor(*(given[f"{feature}_{part}"] for part in _SPARSE_PARTS)))
