"""Ranking models, called with raw tensors and with what the client packs."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.support import commands, corpus
from tritongate import Client
from tritongate.client import BadRequestError, Sparse, pack_examples, pack_list
from tritongate_core.request_files import TF_SERVING_FILE

RAW, ELWC = "custom_predict_method", "tensorflow/serving/predict"
WORDS = ["red", "blue", "shoes", "boots", "suede", "größe"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranking") / "example"
    shutil.copytree(corpus.ROOT / "examples/ranking", folder, ignore=shutil.ignore_patterns("model"))
    subprocess.run([sys.executable, folder / "export.py"], check=True)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    sources = [f"{kind}={corpus.export(f'tfr_ranking_{kind}')}" for kind in ("dense", "sparse")]
    recording = ("--record", folder / "traffic.jsonl", "--record-rate=1")
    with commands.serve(*sources, f"ranking={folder / 'model'}", *recording) as server:
        yield server


@pytest.fixture(params=["grpc://127.0.0.1:{}/", "http://127.0.0.1:{}/api/predict/"], ids=["tf_serving", "eas"])
def base(request, server):
    return request.param.format(server.port)


def make_list(service, length):
    """The examples, the context, and both as raw tensors."""
    random = np.random.default_rng(length)
    f0 = random.standard_normal((length, 1), np.float32)
    titles = [random.choice(WORDS, random.integers(4)).tolist() for _ in range(length)]
    sparse = {"title": Sparse.from_lists([titles]), "query": Sparse.from_lists([WORDS[:3]])}
    return {
        "dense": ({"f0": f0}, {"no_context": 0.0}, {"f0": f0[None], "no_context": [[0]]}),
        "sparse": ({"f0": f0, "title": titles}, {"query": WORDS[:3]}, {"f0": f0[None], **sparse}),
        "ranking": ({"rating": f0, "title": titles}, {"query": WORDS[:3]}, {"rating": f0[None], **sparse}),
    }[service]


@pytest.mark.parametrize("length", [1, 2, 7, 100, 1000])
@pytest.mark.parametrize("service", ["dense", "sparse", "ranking"])
def test_a_list_scores_the_same_as_raw_tensors_and_packed(base, service, length):
    examples, context, tensors = make_list(service, length)
    with Client(base + service) as client:
        raw = client.predict(tensors, signature=RAW)
        packed = client.predict(pack_list(examples, context), signature="" if service == "ranking" else ELWC)
        if service != "ranking":
            alone = client.predict(pack_examples(examples, context), signature="serving_default")
            corpus.assert_same(alone, {"outputs": raw["outputs"][0]})
    assert raw["outputs"].shape == (1, length) and len(np.unique(raw["outputs"])) > length // 2
    corpus.assert_same(packed, raw)


def test_a_packed_list_gets_the_answer_that_tf_ranking_stored(base):
    examples = {"f0": [-0.108, 0.349, 1.598], "title": [["red", "boots"], ["shoes"], ["blue", "suede", "shoes"]]}
    with Client(base + "sparse") as client:
        answer = client.predict([pack_list(examples, {"query": ["red", "shoes"]})], signature=ELWC)
    corpus.assert_same(answer, corpus.cases("tfr_ranking_sparse", ELWC)[0].outputs)


def test_the_added_signature_refuses_features_of_different_lengths(base):
    tensors = make_list("ranking", 3)[2]
    with Client(base + "ranking") as client:
        with pytest.raises(BadRequestError):
            client.predict(tensors | {"rating": [[[1]]]}, signature=RAW)
        title = tensors["title"]
        backwards = Sparse(title.indices[::-1], title.values[::-1], title.dense_shape)
        corpus.assert_same(*(client.predict(tensors | {"title": one}, signature=RAW) for one in (backwards, title)))


def test_the_example_puts_the_best_match_first(server, folder):
    url = f"grpc://127.0.0.1:{server.port}/ranking"
    lines = subprocess.check_output([sys.executable, folder / "client.py", url], text=True).splitlines()[2:]
    assert len(lines) == 4 and "red running shoes" in lines[0]
    assert all(float(line.split()[0]) == pytest.approx(float(line.split()[1]), abs=2e-3) for line in lines)


def test_a_recording_of_one_row_requests_settles_the_doubt_about_batching(server, folder, tmp_path):
    recording = folder / "traffic.jsonl"
    assert re.search(r"\(default\).* -> dense\.1\n.*in doubt", server.output)
    with Client(f"grpc://127.0.0.1:{server.port}/ranking") as other:
        other.predict(make_list("ranking", 2)[2], signature=RAW)
    with Client(f"grpc://127.0.0.1:{server.port}/dense") as client:
        for value in [0.0] * 40 + [1.0, 2.0]:  # A health check, say, and then two users.
            client.predict(pack_examples({"f0": [value]}, {"no_context": 0.0}), outputs=["outputs"])
    mark = b'"output_filter":["outputs"]'
    commands.wait_for(lambda: recording.exists() and recording.read_bytes().count(mark) == 42)
    lines = recording.read_bytes().splitlines(keepends=True)
    (tmp_path / "last.jsonl").write_bytes(b"".join(line for line in lines if mark in line or b'"ranking"' in line))
    source = f"dense={corpus.export('tfr_ranking_dense')}"
    commands.run("build", source, "--signature=serving_default", "--warmup=last.jsonl", "-o", "out", cwd=tmp_path)
    record = json.loads((tmp_path / "out/dense.1.serving_default/tritongate.json").read_text())
    assert record["warmup"] == "last.jsonl" and record["batching"]["enabled"]


def test_tensorflow_parses_what_was_packed_and_saved(server, tmp_path):
    import tensorflow as tf
    from tensorflow_serving.apis import input_pb2, prediction_log_pb2

    floats = np.random.default_rng(0).standard_normal((300, 2, 20), np.float32)
    ids = np.arange(-450, 450).reshape(300, 3) * (2**54 + 1)
    tags = [[b"\xff\0", "é", ""][: index % 4] for index in range(300)]
    examples, context = {"floats": floats, "ids": ids, "tags": tags}, {"age": 7, "new": True, "query": ["a", "b"]}
    fixed, varying = tf.io.FixedLenFeature, tf.io.VarLenFeature
    spec = {"floats": fixed([2, 20], tf.float32), "ids": fixed([3], tf.int64), "tags": varying(tf.string)}
    context_spec = {"age": fixed([], tf.int64), "new": fixed([], tf.int64), "query": fixed([2], tf.string)}

    elwc = input_pb2.ExampleListWithContext.FromString(pack_list(examples, context))
    rows = [{name: column[index] for name, column in examples.items()} for index in range(300)]
    assert pack_list(rows, context) == pack_list(examples, context)
    alone = pack_examples(examples, context)
    for serialized, contexts in (
        ([one.SerializeToString() for one in elwc.examples], [elwc.context.SerializeToString()]),
        (alone, alone),
    ):
        parsed = tf.io.parse_example(serialized, spec)
        np.testing.assert_array_equal(parsed["floats"].numpy(), floats, strict=True)
        np.testing.assert_array_equal(parsed["ids"].numpy(), ids, strict=True)
        assert parsed["tags"].indices.numpy().tolist() == Sparse.from_lists(tags).indices.tolist()
        assert parsed["tags"].values.numpy().tolist() == [tf.compat.as_bytes(tag) for row in tags for tag in row]
        parsed = {
            name: value.numpy()[-1].tolist() for name, value in tf.io.parse_example(contexts, context_spec).items()
        }
        assert parsed == {"age": 7, "new": 1, "query": [b"a", b"b"]}

    path = tmp_path / TF_SERVING_FILE
    url = f"grpc://127.0.0.1:{server.port}/dense"
    commands.run("predict", url, "f0=[[[1], [2]]]", "no_context=[[0]]", "--signature", RAW, "--save-warmup", path)
    (saved,) = tf.data.TFRecordDataset(str(path)).as_numpy_iterator()
    request = prediction_log_pb2.PredictionLog.FromString(saved).predict_log.request
    assert (request.model_spec.signature_name, tf.make_ndarray(request.inputs["f0"]).tolist()) == (RAW, [[[1], [2]]])
