"""A SavedModel loads if TensorFlow Serving's loader takes it. One that cannot run is refused with the true remedy."""

import shutil

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from model_repository_tools.backends.runner import Runtime
from model_repository_tools.backends.tensorflow_runner import load
from model_repository_tools.formats.export import open_export
from model_repository_tools.planning.analysis import analyse_signature
from model_repository_tools.sources.service import Scheduling, ServiceConfig
from tests.support.saved_models import column, graph_mode, refusing, v1
from tritongate_core.errors import UserError


@pytest.fixture
def path(tmp_path):
    return tmp_path / "export"


def analyse(path, **settings):
    (signature,) = open_export("savedmodel", path, ServiceConfig("m", str(path), **settings), path.parent).signatures
    return analyse_signature(signature, Scheduling())


def served(path, x):
    """The answer as the backend gives it, with TensorFlow's optimizer on."""
    runner = load(path, Runtime(), {}).runner("serving_default")
    runner.prepare()
    return runner.run({"x": np.array(x, np.float32)}, ["y"])["y"].tolist()


def edit_graph(path, edit):
    file = path / "saved_model.pb"
    saved = saved_model_pb2.SavedModel.FromString(file.read_bytes())
    edit({node.name: node for node in saved.meta_graphs[0].graph_def.node})
    file.write_bytes(saved.SerializeToString())


def export_linear(path):
    with graph_mode(path) as save:
        x = v1.placeholder(tf.float32, [None, 2])
        kernel = tf.identity(v1.get_variable("kernel", initializer=[[1.0], [10.0]]), name="read")
        tf.add(kernel, tf.constant([[1.0], [2.0]], name="decay"), name="training")
        save({"x": x}, {"y": tf.matmul(x, kernel)})


EDITS = {
    "a colocation with a renamed node": lambda nodes: nodes["read"].attr["_class"].list.s.append(b"loc:@gone"),
    "a recorded shape that is wrong": lambda nodes: nodes["read"].attr["_output_shapes"].list.shape[0].dim.add(size=7),
    "too few recorded shapes": lambda nodes: nodes["read"].attr["_output_shapes"].list.shape.pop(),
    "a placeholder's shape that is wrong": lambda nodes: nodes["Placeholder"].attr["shape"].shape.dim.add(size=7),
    "an attribute of another TensorFlow": lambda nodes: setattr(nodes["read"].attr["fused"], "b", True),
    "a training op that is gone": lambda nodes: setattr(nodes["training"], "op", "ApplyRetired"),
    "training shapes that do not fit": lambda nodes: (
        nodes["decay"].attr["value"].tensor.CopyFrom(tf.make_tensor_proto(np.ones((3, 1), np.float32)))
    ),
}


@pytest.mark.parametrize("edit", EDITS)
def test_what_only_python_s_importer_objects_to_is_served(path, edit):
    export_linear(path)
    edit_graph(path, EDITS[edit])
    assert analyse(path).batching.max_batch_size
    assert served(path, [[1, 2]]) == [[21]]


def test_a_signature_that_gives_only_its_tensors_names_takes_any_shape(path):
    export_linear(path)
    file = path / "saved_model.pb"
    saved = saved_model_pb2.SavedModel.FromString(file.read_bytes())
    saved.meta_graphs[0].signature_def["serving_default"].inputs["x"].ClearField("tensor_shape")
    file.write_bytes(saved.SerializeToString())
    assert analyse(path).signature.inputs[0].shape is None


def test_an_export_needs_no_checkpoint_if_its_init_op_sets_the_variables(path):
    with graph_mode(path) as save:
        x = column()
        save({"x": x}, {"y": x * v1.get_variable("factor", initializer=3.0)}, v1.global_variables_initializer())
    shutil.rmtree(path / "variables")
    assert served(path, [[2]]) == [[6]]


def export_without_running(path, compute, shape):
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, shape)
        v1.saved_model.simple_save(session, str(path), {"x": x}, {"y": compute(x)})


def bucketize(x):
    boundaries = [[0.25, 0.5, 1.0], tf.zeros([0])]
    return tf.add(*tf.raw_ops.BoostedTreesBucketize(float_values=[x, x], bucket_boundaries=boundaries))


@pytest.mark.parametrize("compute", [bucketize, tf.function(bucketize)], ids=["in the graph", "in a function"])
def test_tf_transform_s_bucketize_is_served_and_batched_without_its_kernel(path, compute):
    export_without_running(path, compute, [None])
    assert served(path, [0.1, 0.9, 0.25, 0.5, 7, -np.inf, np.inf, np.nan]) == [0, 2, 0, 1, 2, 0, 2, 0]
    analysis = analyse(path)
    assert analysis.batching.max_batch_size
    assert analysis.native_limits == ("it cannot run the op BoostedTreesBucketize",)


def boosted_trees(x):
    trees = tf.raw_ops.BoostedTreesEnsembleResourceHandleOp()
    features = [tf.cast(x[:, 0], tf.int32)]
    return tf.raw_ops.BoostedTreesPredict(tree_ensemble_handle=trees, bucketized_features=features, logits_dimension=1)


def cudnn(x):
    state = tf.zeros([1, 1, 1])
    return tf.raw_ops.CudnnRNNV3(
        input=x[None], input_h=state, input_c=state, params=tf.zeros([16]), sequence_lengths=[1]
    ).output


@pytest.mark.parametrize("in_function", [False, True])
@pytest.mark.parametrize(
    ("compute", "refusal"),
    [(boosted_trees, r"op BoostedTrees\w+, .*Train it again with YDF"), (cudnn, "op CudnnRNNV3, .*only a GPU has one")],
)
def test_an_op_without_a_kernel_is_refused_even_if_no_trial_run_reaches_it(path, compute, refusal, in_function):
    export_without_running(path, lambda x: (tf.function(compute) if in_function else compute)(refusing(x)), [None, 1])
    with pytest.raises(UserError, match=refusal):
        analyse(path)


@pytest.mark.parametrize(
    ("op", "remedy"),
    [
        ("TFText>Fake", r"pip install 'tensorflow-text==2\.\d+\.\*'"),
        ("SimpleMLFake", r"pip install 'ydf-tf==2\.\d+\.\*'"),
        ("Scann>ScannSearch", r"a ScaNN that is built for TensorFlow 2\.\d+"),
        ("KvResourceGather", "only PAI-TensorFlow and DeepRec"),
        ("TRTEngineOp", "the export from which this one was converted"),
        ("OurOwn", "name it under `packages` or `op_libraries`"),
    ],
)
def test_an_unknown_op_is_refused_with_its_remedy(path, op, remedy):
    export_linear(path)
    edit_graph(path, lambda nodes: setattr(nodes["read"], "op", op))
    with pytest.raises(UserError, match=f"op {op}, which .*{remedy}"):
        analyse(path)


def test_a_package_whose_library_is_for_another_tensorflow_is_named(path, monkeypatch):
    export_linear(path)
    (path.parent / "stale_ops.py").write_text("import tensorflow as tf\ntf.load_op_library(__file__)\n")
    monkeypatch.syspath_prepend(path.parent)
    with pytest.raises(UserError, match=r"'stale_ops' cannot be imported .*built for TensorFlow 2\."):
        analyse(path, packages=("stale_ops",))
