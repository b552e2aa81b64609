"""Which SavedModels a build refuses, and which it takes although they look wrong. They are opened in this process."""

import numpy as np
import pytest
import tensorflow as tf

from model_repository_tools.backends.runner import InputRejectedError, ModelFaultError, Runtime
from model_repository_tools.backends.tensorflow_runner import load
from model_repository_tools.backends.tensorflow_signature import blame
from model_repository_tools.formats.export import open_export
from model_repository_tools.planning.analysis import SampleFile, analyse_signature
from model_repository_tools.planning.plan import plan_version
from model_repository_tools.planning.warmup import choose_warmups
from model_repository_tools.sources.service import Mode, Scheduling, ServiceConfig
from tests.support import saved_models
from tests.support.saved_models import column, graph_mode, lost, refusing, table, v1
from tritongate_core.contract import packed
from tritongate_core.errors import UserError

X = {"x": np.array([[3]], np.float32)}
BOTH_CONTROL_FLOWS = pytest.mark.parametrize("v1_control_flow", [False, True])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "export"


def analyse(path, batching=Mode.OFF):
    opened = open_export("savedmodel", path, ServiceConfig("m", str(path)), path.parent)
    (signature,) = (one for one in opened.signatures if one.name == "serving_default")
    return analyse_signature(signature, Scheduling(batching))


def counted(y):
    with tf.control_dependencies([v1.assign_add(v1.get_variable("calls", initializer=0), 1)]):
        return tf.identity(y)


def times_lost_in_a_loop(x):
    variable = lost()
    return tf.map_fn(lambda row: row * variable, x)


def times_lost_in_either_branch(x):
    variable = lost()
    return tf.cond(tf.reduce_sum(x) > 0, lambda: x * variable, lambda: x + variable)


FAULTS = {
    "variable": (lambda x: x * lost(), "variable 'lost', which the export does not restore"),
    "old variable": (lambda x: x * lost(resource=False), "variable 'lost', which the export does not restore"),
    "table": (lambda x: table().lookup(tf.as_string(x)), "never initialises; export it with main_op="),
    "placeholder": (lambda x: x * v1.placeholder(tf.float32, [], "keep_prob"), "placeholder 'keep_prob'"),
    "in a loop": (times_lost_in_a_loop, "variable 'lost'"),
    "in either branch": (times_lost_in_either_branch, "variable 'lost'"),
}


@pytest.mark.parametrize(("hidden_by", "v1_control_flow"), [(counted, False), (refusing, True)])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_graph_that_cannot_answer_is_refused_even_if_the_build_cannot_run_it(path, fault, hidden_by, v1_control_flow):
    compute, cause = FAULTS[fault]
    with graph_mode(path, v1_control_flow=v1_control_flow) as save:
        x = column()
        save({"x": x}, {"y": compute(hidden_by(x))})
    with pytest.raises(UserError, match=f"'serving_default' can answer no request: .*{cause}"):
        analyse(path)


def test_a_fault_that_only_running_shows_is_refused_too(path):
    with graph_mode(path) as save:
        x, variable = column(), lost()
        save({"x": x}, {"y": tf.cond(tf.size(x) > 0, lambda: x * variable, lambda: x)})
    with pytest.raises(UserError, match=r"can answer no request: Could not find variable lost.*model\.export"):
        analyse(path)


def looks_up(x):
    return x - table().lookup(tf.as_string(x))


def sets_its_own_variable(x):
    variable = lost()
    with tf.control_dependencies([variable.assign(2.0)]):
        return x * variable.read_value()


def reads_lost_when_training(x):
    variable = lost()
    return tf.cond(v1.placeholder_with_default(False, []), lambda: x * variable, lambda: x)


def reads_lost_for_some_values(x):
    variable = lost()
    return tf.cond(tf.reduce_sum(x) < 0, lambda: x * variable, lambda: x)


@BOTH_CONTROL_FLOWS
@pytest.mark.parametrize(
    "compute", [looks_up, sets_its_own_variable, reads_lost_when_training, reads_lost_for_some_values]
)
def test_a_graph_that_only_rejects_made_up_inputs_is_built(path, compute, v1_control_flow):
    with graph_mode(path, v1_control_flow=v1_control_flow) as save:
        x = column()
        save({"x": x}, {"y": compute(refusing(x))}, v1.tables_initializer())
    signature = analyse(path).signature
    assert signature.run({"x": np.array([[2e9]], np.float32)})["y"] >= 2e9


def test_an_output_that_cannot_be_computed_is_a_warning_and_the_others_are_warmed(path):
    saved_models.faulty_in_part(path)
    analysis = analyse(path)
    (warning,) = analysis.warnings
    assert "leave out the output 'loss'" in warning and "placeholder 'labels'" in warning
    (warmup,), _ = choose_warmups(analysis, packed=True)
    assert packed.decode_call(warmup.inputs[packed.INPUT].tobytes()).outputs == ("y",)


@BOTH_CONTROL_FLOWS
@pytest.mark.parametrize(
    "flag",
    [
        lambda: v1.placeholder_with_default(False, []),
        lambda: tf.logical_not(tf.cast(v1.placeholder_with_default(1, []), tf.bool)),
        lambda: tf.equal(v1.placeholder_with_default("infer", []), "train"),
        lambda: v1.get_variable("is_training", initializer=False).read_value(),
    ],
)
def test_a_training_branch_out_of_reach_is_no_state(path, flag, v1_control_flow):
    saved_models.training_branch(path, flag, v1_control_flow=v1_control_flow)
    signature = analyse(path).signature
    assert (signature.state_changed, signature.run(X)["y"].tolist()) == (set(), [[2]])


def flag_that_a_call_flips():
    flag = v1.get_variable("is_training", initializer=False)
    with tf.control_dependencies([flag.assign(True)]):
        return flag.read_value()


@BOTH_CONTROL_FLOWS
@pytest.mark.parametrize(
    "options",
    [{"fed": True}, {"flag": lambda: v1.placeholder_with_default(True, [])}, {"flag": flag_that_a_call_flips}],
)
def test_a_training_branch_within_reach_is_state(path, options, v1_control_flow):
    saved_models.training_branch(path, **options, v1_control_flow=v1_control_flow)
    assert "mean" in analyse(path).signature.state_changed


def test_an_update_that_only_feeds_a_dead_branch_is_state_because_tensorflow_runs_it(path):
    with graph_mode(path, v1_control_flow=True) as save:
        x, update = column(), v1.assign_add(v1.get_variable("calls", initializer=0.0), 1.0).read_value()
        save({"x": x}, {"y": tf.cond(v1.placeholder_with_default(False, []), lambda: x + update, lambda: x)})
    assert analyse(path).signature.state_changed == {"calls"}


def test_a_constant_that_is_passed_into_a_function_puts_its_branch_out_of_reach(path):
    module = tf.Module()
    module.mean = tf.Variable(1.0)
    layer = tf.function(lambda x, training: tf.cond(training, lambda: x + module.mean.assign(5.0), lambda: x))
    serve = tf.function(lambda x: {"y": layer(x, tf.constant(False))})
    tf.saved_model.save(module, str(path), serve.get_concrete_function(tf.TensorSpec([None, 1])))
    assert not analyse(path).signature.state_changed


def test_a_function_changes_only_the_state_of_the_call_that_takes_its_training_branch(path):
    module = tf.Module()
    module.frozen, module.trained = tf.Variable(1.0, name="frozen"), tf.Variable(1.0, name="trained")

    @tf.function(input_signature=[tf.TensorSpec([], tf.resource), tf.TensorSpec([], tf.bool)])
    def layer(handle, training):
        tf.cond(training, lambda: tf.raw_ops.AssignVariableOp(resource=handle, value=5.0), tf.no_op)
        return tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32)

    serve = tf.function(lambda x: {"y": x + layer(module.frozen.handle, False) + layer(module.trained.handle, True)})
    tf.saved_model.save(module, str(path), serve.get_concrete_function(tf.TensorSpec([None, 1])))
    signature = analyse(path).signature
    assert (signature.state_changed, signature.state_used) == ({"trained"}, {"frozen", "trained"})


@pytest.mark.parametrize("listed", [["whole"], ["parts"], ["whole", "parts"]])
def test_a_sparse_placeholder_needs_its_dense_shape_and_is_warmed(path, listed):
    saved_models.sparse(path, listed)
    analysis = analyse(path, Mode.AUTO)
    assert not any(spec.optional for spec in analysis.signature.inputs)
    assert (choose_warmups(analysis, packed=True)[1], analysis.warnings) == ("synthesised", ())


def test_an_output_whose_first_size_is_declared_wrongly_is_corrected_and_batched(path):
    with graph_mode(path) as save:
        x = column()
        one, two = -x, 2 * x
        one.set_shape([1, 1])
        two.set_shape([2, 1])
        save({"x": x}, {"one": one, "two": two})
    analysis = analyse(path, Mode.AUTO)
    assert [spec.shape for spec in analysis.outputs] == [(-1, 1), (-1, 1)]
    assert analysis.batching.max_batch_size and len(analysis.native_limits) == 2


def test_an_output_whose_first_size_is_fixed_keeps_it(path):
    with graph_mode(path) as save:
        x = column()
        save({"x": x}, {"y": tf.reduce_sum(x, 0, keepdims=True)})
    assert [spec.shape for spec in analyse(path).outputs] == [(1, 1)]


@pytest.mark.parametrize("key", ["", "a\0b"])
def test_a_key_that_triton_cannot_load_is_refused_for_named_tensors(path, key):
    saved_models.with_keys(path, [key])
    service = ServiceConfig("m", str(path))
    with pytest.raises(UserError, match="build with --target tritongate"):
        plan_version(service, 1, open_export("savedmodel", path, service, path.parent), SampleFile(), "")


def test_tf32_is_on_only_where_serving_asks_for_it(path):
    saved_models.faulty_in_part(path)
    enabled = tf.config.experimental.tensor_float_32_execution_enabled
    load(path, Runtime(tf32=True), {})
    assert enabled()
    open_export("savedmodel", path, ServiceConfig("m", str(path), tf32=True, device="gpu"), path.parent)
    assert not enabled()


@pytest.mark.parametrize(
    ("kind", "text", "blamed"),
    [
        (tf.errors.InvalidArgumentError, "indices[0] = 9 is not in [0, 3)", InputRejectedError),
        (tf.errors.InvalidArgumentError, "could not convert string: Table not initialized", InputRejectedError),
        (tf.errors.InvalidArgumentError, "could not convert string: CUDA_ERROR_ILLEGAL_ADDRESS", InputRejectedError),
        (tf.errors.FailedPreconditionError, "Table not initialized.", ModelFaultError),
        (tf.errors.NotFoundError, "2 root error(s) found.\n  (0) NOT_FOUND: No algorithm worked!", RuntimeError),
        (tf.errors.UnimplementedError, "DNN library is not found.", RuntimeError),
        (tf.errors.UnknownError, "CUDNN_STATUS_EXECUTION_FAILED", RuntimeError),
        (tf.errors.ResourceExhaustedError, "OOM when allocating tensor", RuntimeError),
        (tf.errors.InternalError, "CUDA_ERROR_OUT_OF_MEMORY: out of memory", RuntimeError),
    ],
)
def test_an_error_is_the_caller_s_only_if_other_inputs_could_succeed(kind, text, blamed):
    assert type(blame(kind(None, None, text), on_gpu=True)) is blamed


def test_a_lasting_cuda_error_ends_the_process(monkeypatch):
    monkeypatch.setattr("os._exit", lambda status: pytest.fail(f"exit {status}"))
    error = tf.errors.InternalError(None, None, "could not synchronize on CUDA context: CUDA_ERROR_ILLEGAL_ADDRESS")
    blame(error, on_gpu=False)
    with pytest.raises(pytest.fail.Exception, match="exit 1"):
        blame(error, on_gpu=True)
