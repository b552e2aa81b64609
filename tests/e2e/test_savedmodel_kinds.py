"""Kinds of SavedModel that the samples lack, exported here with the real TensorFlow."""

import json
import shutil

import numpy as np
import pytest
import yaml

from tests.support import commands, corpus, eas, native_rules
from tritongate_core.wire.generated import eas_pb2

X = {"x": np.array([[1, 2]], np.float32)}


def export_graphs(tf, path):
    """Three MetaGraphs. The one for serving is pinned to a GPU, and takes and gives sparse tensors."""
    v1 = tf.compat.v1
    builder = v1.saved_model.Builder(str(path))
    for tags, factor in ((["train"], 0), (["serve", "gpu"], 5), (["serve"], 3)):
        with tf.Graph().as_default(), v1.Session(config=v1.ConfigProto(allow_soft_placement=True)) as session:
            with tf.device("/device:GPU:3"):
                x = v1.sparse_placeholder(tf.float32, [None, None])
                y = tf.sparse.to_dense(x) * v1.get_variable("one", initializer=1.0) * factor
                quantized = tf.quantization.quantize(y, 0, 255, tf.quint8).output
            outputs = {"y": y, "same": x, "quantized": quantized, "brain": tf.cast(y, tf.bfloat16)}
            signatures = {"sparse": v1.saved_model.predict_signature_def({"x": x}, outputs)}
            session.run(v1.global_variables_initializer())
            if tags == ["train"]:
                builder.add_meta_graph_and_variables(session, tags, signatures)
            else:
                builder.add_meta_graph(tags, signatures)
    builder.save()


def export_counter(tf, path):
    module = tf.Module()
    module.count = tf.Variable(0.0)
    add = tf.function(lambda x: module.count.assign_add(tf.reduce_sum(x)))
    functions = {
        "add": lambda x: {"y": x + tf.cond(tf.size(x) > 0, lambda: add(x), lambda: 0.0)},
        "read": lambda x: {"y": x + module.count},
        "apart": lambda x: {"y": -x},
    }
    spec = tf.TensorSpec([None, 2])
    tf.saved_model.save(
        module, str(path), {k: tf.function(f).get_concrete_function(spec) for k, f in functions.items()}
    )


def export_twins(tf, path):
    """Signatures that differ only in the variable that they read, or in one constant."""
    module = tf.Module()
    module.a, module.b = tf.Variable(2.0), tf.Variable(3.0)

    def times(factor, offset):
        return tf.function(lambda x: {"y": x * factor + offset}).get_concrete_function(tf.TensorSpec([None, 2]))

    signatures = {"a": times(module.a, 0), "b": times(module.b, 0), "c": times(module.a, 1), "d": times(module.a, 0)}
    tf.saved_model.save(module, str(path), signatures)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    import tensorflow as tf

    folder = tmp_path_factory.mktemp("kinds")
    export_graphs(tf, folder / "graphs")
    export_counter(tf, folder / "counter")
    export_twins(tf, folder / "twins")
    shutil.copytree(corpus.export("keras3_mlp"), folder / "weightless", ignore=shutil.ignore_patterns("variables"))
    shutil.copytree(folder / "twins", folder / "versions/1")
    shutil.copytree(folder / "counter", folder / "versions/2")
    services = [
        {"source": "versions", "versions": "all", "signatures": ["a", "apart"], "device": "gpu"},
        {"source": "graphs", "packages": "json5"},
        {"name": "for_gpu", "source": "graphs", "device": "gpu"},
        {"source": "counter", "signatures": ["add", "apart"], "instances": 2, "batching": "on"},
        {"source": "twins"},
        {"name": "shared", "source": "counter"},
        {"name": "untagged", "source": "graphs", "tags": "tpu"},
        {"name": "misnamed", "source": "twins", "default_signature": "z"},
        {"name": "no_package", "source": "twins", "packages": "absent-ops"},
        {"name": "no_library", "source": "twins", "op_libraries": "absent.so"},
        {"source": "weightless"},
    ]
    (folder / "fleet.yaml").write_text(yaml.safe_dump({"services": services}))
    (folder / "output").write_text(commands.run("build", folder / "fleet.yaml", "-o", folder / "repository", status=1))
    return folder


@pytest.fixture(scope="module")
def client(folder):
    with (
        commands.triton(folder / "repository") as triton,
        commands.serve("--triton", f"127.0.0.1:{triton.port}") as gateway,
    ):
        yield gateway.client()


@pytest.mark.parametrize(
    ("service", "cause"),
    [
        ("shared", "signature 'add' changes the state 'Variable', which 'read' shares"),
        ("untagged", "no MetaGraph tagged tpu; set `tags` to one that it has (train; gpu,serve; serve)"),
        ("misnamed", "name the signature 'z'; choose among a, b, c, d"),
        ("no_package", "the package 'absent-ops' cannot be imported"),
        ("no_library", "absent.so cannot be loaded"),
        ("weightless", "with its variables and assets folders"),
    ],
)
def test_a_refusal_names_its_cause(folder, service, cause):
    assert cause in (folder / "output").read_text().partition(f"error: {service} (")[2].partition("\nerror: ")[0]


def test_settings_may_name_signatures_that_only_some_versions_have(folder):
    assert sorted(path.name for path in folder.glob("repository/versions.*")) == ["versions.1.a", "versions.2.apart"]


def test_a_gpu_build_takes_the_gpu_s_metagraph(folder):
    config = native_rules.read_config(folder / "repository/for_gpu.1.sparse")
    assert config.parameters["TF_GRAPH_TAG"].string_value == "gpu,serve"


def test_a_pinned_graph_serves_sparse_triples_and_types_that_triton_lacks(client):
    parts = {"indices": np.array([[0, 1]]), "values": np.array([4], np.float32), "dense_shape": np.array([1, 2])}
    inputs = {f"x_{name}": array for name, array in parts.items()}
    expected = {"y": np.array([[0, 12]], np.float32)} | {f"same_{name}": array for name, array in parts.items()}
    corpus.assert_same(client.predict("graphs", inputs, outputs=list(expected)), expected)
    outputs = eas_pb2.PredictResponse.FromString(client.post("graphs", eas.encode(inputs)).body).outputs
    assert (outputs["quantized"].dtype, outputs["quantized"].int_val) == (12, [0, 12])
    assert (outputs["brain"].dtype, outputs["brain"].float_val) == (14, [0, 12])


def test_a_stateful_graph_is_run_only_by_its_callers(folder, client):
    config = native_rules.read_config(folder / "repository/counter.1.add")
    assert (config.max_batch_size, len(config.model_warmup), config.instance_group[0].count) == (0, 0, 1)
    assert json.loads(config.parameters["tritongate"].string_value)["stateful"]
    assert [client.predict("counter", X, "add")["y"].tolist() for _ in range(2)] == [[[4, 5]], [[7, 8]]]
    assert native_rules.read_config(folder / "repository/counter.1.apart").instance_group[0].count == 2


def test_only_true_aliases_share_a_model(folder, client):
    assert sorted(path.name for path in folder.glob("repository/twins.*")) == ["twins.1.a", "twins.1.b", "twins.1.c"]
    assert [client.predict("twins", X, name)["y"][0, 0] for name in "abcd"] == [2, 3, 3, 2]


def test_a_service_without_a_default_signature_lists_its_choices(client):
    response = client.post("twins", eas.encode(X))
    assert (response.status, "no default signature; set signature_name to one of 'a'" in response.text) == (400, True)
