"""Small SavedModels that are broken or unusual. Each function takes the folder to write."""

import contextlib

import tensorflow as tf

v1 = tf.compat.v1


@contextlib.contextmanager
def graph_mode(path, *, v1_control_flow=False):
    """Yields `save(inputs, outputs)`, which exports the graph. `lost` variables are not saved."""
    if v1_control_flow:
        v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default(), v1.Session() as session:

            def save(inputs, outputs, main_op=None, **more_outputs):
                session.run(v1.global_variables_initializer())
                signatures = {
                    name: v1.saved_model.predict_signature_def(inputs, fetched)
                    for name, fetched in {"serving_default": outputs, **more_outputs}.items()
                }
                builder = v1.saved_model.Builder(str(path))
                builder.add_meta_graph_and_variables(session, ["serve"], signatures, main_op=main_op)
                builder.save()

            yield save
    finally:
        v1.enable_control_flow_v2()


def lost(*, resource=True):
    return v1.get_variable("lost", initializer=1.0, collections=[], use_resource=resource)


def table():
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [1.0]), -1.0)


def column():
    return v1.placeholder(tf.float32, [None, 1])


def refusing(x):
    """`x`, for real requests only: no made-up value is that large."""
    with tf.control_dependencies([tf.debugging.assert_greater(x, 1e9)]):
        return tf.identity(x)


def keras3_lost_variables(path):
    holder = tf.Module()
    holder.model = tf.keras.Sequential([tf.keras.Input([1]), tf.keras.layers.Dense(1)])
    holder.run = tf.function(lambda x: {"y": holder.model(x)}, input_signature=[tf.TensorSpec([None, 1], name="x")])
    tf.saved_model.save(holder, str(path), signatures={"serving_default": holder.run})


def training_branch(path, flag=lambda: v1.placeholder_with_default(False, []), *, fed=False, **options):
    """Gives x - 1, unless `flag` is set: then it changes its mean."""
    with graph_mode(path, **options) as save:
        x, training, mean = column(), flag(), v1.get_variable("mean", initializer=1.0)

        def update():
            with tf.control_dependencies([v1.assign(mean, tf.reduce_mean(x))]):
                return tf.identity(x)

        y = tf.cond(training, update, lambda: x - mean)
        save({"x": x, "training": training} if fed else {"x": x}, {"y": y}, probabilities={"y": tf.sigmoid(y)})


def sparse(path, listed=("whole",)):
    with graph_mode(path) as save:
        x = v1.sparse_placeholder(tf.float32, [None, 3])
        ways = {
            "whole": {"x": x},
            "parts": {"x_indices": x.indices, "x_values": x.values, "x_dense_shape": x.dense_shape},
        }
        inputs = {key: tensor for way in listed for key, tensor in ways[way].items()}
        save(inputs, {"y": tf.sparse.sparse_dense_matmul(x, [[1.0], [10.0], [100.0]])})


def faulty_in_part(path):
    """`y` is 2 * x, but reads a lost variable if x is 12345. `loss` needs labels, which are no input."""
    with graph_mode(path) as save:
        x, variable = column(), lost()
        y = tf.cond(tf.equal(tf.reduce_max(x), 12345), lambda: x * variable, lambda: 2 * x)
        save({"x": x}, {"y": y, "loss": x - v1.placeholder(tf.float32, [None, 1], name="labels")})


def with_keys(path, keys):
    """The keys name both inputs and outputs. Output number N is N plus the sum of the inputs."""
    with graph_mode(path) as save:
        fed = {key: column() for key in keys}
        save(fed, {key: tf.add_n(list(fed.values())) + number for number, key in enumerate(keys)})
