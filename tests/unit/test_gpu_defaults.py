"""What a build decides for a GPU, and how the runners treat one. No GPU is used: each test names its stand-in."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf
from google.protobuf import json_format

from gateway.dispatch.checks import InputTolerance, check_inputs
from model_repository_tools.backends import tensorflow_devices, tensorflow_runner
from model_repository_tools.backends.deployment import Deployment
from model_repository_tools.backends.runner import InputRejectedError, LoadError, Runtime
from model_repository_tools.backends.tensorflow_graph import all_nodes, read_meta_graph
from model_repository_tools.backends.tensorflow_signature import blame
from model_repository_tools.formats.export import open_export
from model_repository_tools.planning.analysis import SampleFile
from model_repository_tools.planning.plan import plan_version
from model_repository_tools.repository.model_folder import write_model
from model_repository_tools.sources.service import Mode, Scheduling, ServiceConfig, Target
from tests.support import models, native_rules
from tests.support.gpu_models import BFLOAT16, LOOKUP, half_precision, save_onnx, save_tensorflow
from tests.support.small_graphs import OnnxGraph
from tritongate_core.errors import InvalidArgumentError, UserError
from tritongate_core.manifest import Manifest
from tritongate_core.tensor import DTYPES, from_array


def plan(path, *, target=Target.TRITONGATE, **settings):
    """The plan of the export's one Triton model."""
    service = ServiceConfig("m", str(path), target=target, **settings)
    scratch = Path(tempfile.mkdtemp(dir=path.parent))
    opened = open_export("savedmodel" if path.is_dir() else "onnx", path, service, scratch)
    (planned,) = plan_version(service, 1, opened, SampleFile(), "build")
    return planned


def signature_of(planned):
    """As the gateway and the backends read it."""
    return Manifest.loads(planned.report.manifest.dumps(), planned.report.max_batch_size).signatures[0]


@pytest.mark.parametrize(("ids", "bad"), [([0, 2, -3], None), ([0, 3], 3), ([-4], -4)])
def test_an_id_that_a_cpu_would_refuse_never_reaches_an_onnx_model_on_a_gpu(tmp_path, ids, bad):
    path = models.write_onnx(tmp_path / "m.onnx", LOOKUP)
    assert not signature_of(plan(path)).inputs[0].table_rows
    served = models.served(signature_of(plan(path, device="gpu")).inputs, [])
    inputs = {"x": from_array(np.int32(ids), DTYPES["int32"])}
    if bad is None:
        assert check_inputs(served, inputs, InputTolerance())[0] == inputs
        return
    with pytest.raises(InvalidArgumentError, match=f"'x': expected ids from -3 to 2, got {bad}"):
        check_inputs(served, inputs, InputTolerance())
    with pytest.raises(Exception, match="out of data bounds"):
        onnxruntime.InferenceSession(path).run(None, {"x": np.int32(ids)})


def test_an_op_that_only_a_gpu_has_is_built_on_one_and_otherwise_refused_with_that_reason(tmp_path, monkeypatch):
    path = models.write_onnx(tmp_path / "m.onnx", BFLOAT16)
    with pytest.raises(UserError, match=r"no CPU kernel for its MatMul.*on a host with a GPU"):
        plan(path, device="gpu")

    providers = ["CUDAExecutionProvider", "CPUExecutionProvider"]

    class Session(onnxruntime.InferenceSession):
        """The stand-in GPU computes bfloat16 as float32."""

        def __init__(self, file, options, providers, **more):
            model = onnx.load(file)
            for cast in (node for node in model.graph.node if node.op_type == "Cast" and len(providers) > 1):
                cast.attribute[0].i = onnx.TensorProto.FLOAT
            super().__init__(model.SerializeToString(), options, providers=providers[-1:], **more)

        def get_providers(self):
            return providers

    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: providers)
    assert plan(path, device="gpu").report.max_batch_size
    with pytest.raises(UserError, match="no CPU kernel"):
        plan(path)


@pytest.mark.parametrize(("coupling", "reason"), [(0, "nothing in"), (1e-6, "in doubt"), (1e-3, "the probe failed")])
def test_the_probe_forgives_the_rounding_of_float16_but_not_a_coupling(tmp_path, coupling, reason):
    assert plan(half_precision(tmp_path / "m.onnx", coupling)).report.batching.startswith(reason)


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32"])
def test_a_saved_model_s_narrowest_float_is_found_inside_its_functions(tmp_path, name):
    inner = tf.function(lambda x: tf.cast(tf.tanh(tf.cast(x, name)), tf.float32), autograph=False)
    path = save_tensorflow(tmp_path / "m", inner, tf.TensorSpec([None, 2]))
    (tmp_path / "scratch").mkdir()
    (signature,) = open_export("savedmodel", path, ServiceConfig("m", ""), tmp_path / "scratch").signatures
    assert signature.narrowest_float == name


@pytest.mark.parametrize(("device", "given", "calls"), [("gpu", None, 1), ("gpu", 3, 3), ("cpu", None, 0)])
def test_a_gpu_runs_one_call_at_a_time_unless_the_settings_say_otherwise(tmp_path, device, given, calls):
    planned = plan(models.times(tmp_path / "m.onnx", 2), device=device, concurrency=given)
    assert planned.report.manifest.concurrency == calls


def test_a_batch_of_long_texts_fits_the_memory_for_activations(tmp_path):
    """The scores of 12 heads of attention take 12.6 MB for each row of 512 tokens."""
    graph = OnnxGraph()
    heads = graph.Transpose(graph.Gather(np.ones((2, 12, 4)), "ids"), perm=[0, 2, 1, 3])
    scores = graph.Softmax(graph.MatMul(heads, graph.Transpose(heads, perm=[0, 1, 3, 2])))
    pooled = graph.ReduceMean(graph.MatMul(scores, heads), [2, 3], keepdims=0)
    path = save_onnx(tmp_path / "m.onnx", graph, {"ids": (onnx.TensorProto.INT64, ["n", "length"])}, pooled)
    settings = [{}, {"device": "gpu"}, {"device": "gpu", "gpu_memory_mb": 500}]
    settings.append({"device": "gpu", "scheduling": Scheduling(max_batch_size=100)})
    assert [plan(path, **one).report.max_batch_size for one in settings] == [4096, 16, 4, 100]
    assert plan(models.times(tmp_path / "small.onnx", 2), device="gpu").report.max_batch_size == 4096


def test_a_compiled_function_is_checked_inside_and_its_rows_are_padded_to_warmed_sizes(tmp_path):
    def compiled(name, function):
        return save_tensorflow(tmp_path / name, tf.function(function, jit_compile=True), tf.TensorSpec([None, 2]))

    planned = plan(compiled("apart", tf.tanh), target=Target.PORTABLE, scheduling=Scheduling(max_batch_size=6))
    assert signature_of(planned).padded_rows == planned.warmups[0].batch_sizes == (1, 2, 4, 6)
    coupled = compiled("coupled", lambda x: tf.where(x > 1e12, tf.reduce_max(x), x))
    assert "Max works across rows" in plan(coupled, scheduling=Scheduling(max_batch_size=2)).report.batching


def test_rows_are_padded_for_a_convolution_only_on_a_gpu(tmp_path):
    def convolve(x):
        return tf.nn.conv2d(x, tf.ones((1, 1, 1, 1)), 1, "SAME")

    path = save_tensorflow(tmp_path / "m", convolve, tf.TensorSpec([None, 2, 2, 1]))
    on_cpu, on_gpu = signature_of(plan(path)), signature_of(plan(path, device="gpu"))
    assert (on_cpu.padded_rows, on_cpu.max_batch_size) == (None, 4096)
    assert (on_gpu.padded_rows, on_gpu.max_batch_size) == ((1, 2, 4, 8, 16, 32, 64, 128, 256), 256)


@pytest.mark.parametrize(
    ("op", "mode", "sizes"), [("Abs", Mode.ASKED, (2, 8)), ("Det", Mode.ASKED, None), ("Det", Mode.ON, (2, 8))]
)
def test_allowed_sizes_are_used_only_where_rows_are_proven_apart_or_batching_is_forced(tmp_path, op, mode, sizes):
    shape = "n" if op == "Det" else "n, 2, 2"
    path = models.write_onnx(tmp_path / "m.onnx", f"(float[n, 2, 2] x) => (float[{shape}] y) {{ y = {op}(x) }}")
    signature = signature_of(plan(path, scheduling=Scheduling(mode, allowed_batch_sizes=(2, 8))))
    assert (signature.padded_rows, signature.max_batch_size) == (sizes, 8)


def placed(path):
    """The stand-in for a GPU's session: the graph as it is placed for one, run on the CPU."""
    meta_graph = read_meta_graph(path)
    tensorflow_devices.place(meta_graph.graph_def, on_gpu=True)
    pinned = {node.op for node in all_nodes(meta_graph.graph_def) if node.device}
    return pinned, tensorflow_runner.SavedModel(path, meta_graph, Runtime()).runner("serving_default")


def test_a_pin_to_the_cpu_is_kept_on_a_gpu_and_no_other(tmp_path):
    table = tf.Variable([1.0, 2.0])

    def look_up(ids):
        with tf.device("/job:localhost/cpu:0"):
            found = tf.gather(table, ids)
        with tf.device("/gpu:3"):
            return tf.negative(found)

    pinned, runner = placed(save_tensorflow(tmp_path / "m", look_up, tf.TensorSpec([None], tf.int64), table=table))
    assert "ResourceGather" in pinned and not pinned & {"Neg", "AssignVariableOp"}
    assert runner.run({"x": np.int64([1])}, ["y"])["y"].tolist() == [-2]


@pytest.mark.parametrize("kind", ["variable", "constant", "second axis", "sparse", "TensorFlow 1"])
def test_a_bad_id_is_refused_before_a_gpu_could_look_it_up(tmp_path, kind):
    values, path = np.float32([[1, 2, 3], [4, 5, 6]]), tmp_path / "m"
    if kind == "TensorFlow 1":
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            x = tf.compat.v1.placeholder(tf.int32, [None])
            y = tf.gather(tf.compat.v1.get_variable("table", initializer=values, use_resource=False), x)
            session.run(tf.compat.v1.global_variables_initializer())
            tf.compat.v1.saved_model.simple_save(session, str(path), {"x": x}, {"y": y})
    else:
        table = tf.Variable(values)
        look_up = {
            "variable": lambda ids: tf.gather(table, ids),
            "constant": lambda ids: tf.gather(values, ids),
            "second axis": lambda ids: tf.transpose(tf.gather(values.T, ids, axis=-1)),
            "sparse": lambda ids: tf.sparse.segment_sum(table, ids, tf.range(tf.size(ids))),
        }
        save_tensorflow(path, look_up[kind], tf.TensorSpec([None], tf.int32), table=table)
    _, runner = placed(path)
    assert runner.run({"x": np.int32([1, 0])}, ["y"])["y"].tolist() == [[4, 5, 6], [1, 2, 3]]
    for bad in (2, -1):
        with pytest.raises(InputRejectedError, match=rf"the id\W+{bad}\W+is not in a table of this size\W+2"):
            runner.run({"x": np.int32([0, bad])}, ["y"])


def deployed(planned, folder):
    """The model as Triton hands it to our backend, on GPU 0."""
    write_model(planned, folder)
    config = native_rules.read_config(folder / planned.report.name)
    text = json_format.MessageToJson(config, preserving_proto_field_name=True)
    device = {"model_instance_kind": "GPU", "model_instance_device_id": "0"}
    place = {"model_repository": str(folder / planned.report.name), "model_version": "1"}
    return config, Deployment.from_triton({"model_config": text, **device, **place})


@pytest.mark.parametrize("target", Target)
def test_a_service_s_instances_go_to_its_gpus_and_share_its_memory(tmp_path, monkeypatch, target):
    settings = {"device": "gpu", "gpus": (0, 2), "gpu_memory_mb": 1000, "scheduling": Scheduling(instances=2)}
    config, deployment = deployed(plan(models.times(tmp_path / "m.onnx", 2), target=target, **settings), tmp_path)
    assert (config.instance_group[0].gpus, config.instance_group[0].count) == ([0, 2], 2)
    assert config.parameters["gpu_mem_limit"].string_value == str(500 << 20)

    def session(_path, _options, providers, **_more):
        raise RuntimeError(f"Available memory of {providers[0][1]['gpu_mem_limit']} is smaller than requested bytes")

    monkeypatch.setattr(onnxruntime, "InferenceSession", session)
    monkeypatch.setattr(
        onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"]
    )
    with pytest.raises(LoadError, match=rf"ran out of GPU memory \(Available memory of {500 << 20}.*gpu_memory_mb"):
        deployment.load()


def test_tensorflow_gets_its_limit_and_says_when_a_call_passes_it(monkeypatch):
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda _: ["a stand-in"])
    options = tensorflow_runner._session_config(Runtime(gpu=0, gpu_bytes=500 << 20)).gpu_options
    assert [list(one.memory_limit_mb) for one in options.experimental.virtual_devices] == [[500]]
    error = tf.errors.ResourceExhaustedError(None, None, "OOM when allocating tensor with shape[9]")
    assert "ran out of GPU memory (OOM when allocating tensor with shape[9]); raise" in str(blame(error, on_gpu=True))
