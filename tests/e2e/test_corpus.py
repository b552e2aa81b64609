"""Every sample model, built once and served by the real Triton through the gateway."""

import contextlib
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from model_repository_tools.formats.child import FrameworkProcess
from tests.support import commands, comparing, corpus, native_rules, tf_serving
from tritongate.compare import local

# A TensorFlow process takes half a gigabyte, so the models take turns, each with its share of the TensorFlow ones.
GROUPS = [corpus.SERVABLE[start::3] for start in range(3)]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus") / "repository"
    commands.run("build", *map(corpus.source, corpus.SERVABLE), "-o", folder)
    return folder


@pytest.fixture(scope="module")
def records(repository):
    """By service and signature."""
    found = [json.loads(path.read_text()) for path in repository.glob("*/tritongate.json")]
    return {(one["manifest"]["service"], name): one for one in found for name in one["manifest"]["signatures"]}


@pytest.fixture(scope="module")
def framework():
    """One process opens every export in turn. `compare` starts its own, and TensorFlow takes seconds to import."""
    child = FrameworkProcess()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(local, "FrameworkProcess", lambda: contextlib.nullcontext(child))
        yield
    child.stop()


def marked(records, rows_independent):
    for name in corpus.SERVABLE:
        for signature, entry in corpus.signatures(name).items():
            if entry["rows_independent"] is rows_independent:
                yield entry, records[name, signature or "serving_default"]


@pytest.mark.parametrize("names", GROUPS, ids=lambda names: f"{names[0]}..{names[-1]}")
@pytest.mark.usefixtures("framework")
def test_every_case_gets_its_stored_answer_and_compares_equal_to_its_export(names, repository, tmp_path_factory):
    served = tmp_path_factory.mktemp("served")
    for name in names:
        for model in repository.glob(f"{name}.*"):
            shutil.copytree(model, served / model.name)
    with commands.triton(served) as triton, commands.serve("--triton", f"127.0.0.1:{triton.port}") as gateway:
        assert "error" not in triton.output
        client = gateway.client()

        def check(name, case):
            corpus.assert_same(client.predict(name, case.inputs, case.signature), case.outputs)

        for name in names:
            cases = corpus.cases(name)
            for case in cases:
                check(name, case)
                tf_serving.check_case(gateway.port, name, case)
            with ThreadPoolExecutor(32) as pool:
                for future in [pool.submit(check, name, case) for case in cases * 20]:
                    future.result()

            requests = comparing.save_cases(name, tmp_path_factory.mktemp("requests"))
            url = f"http://127.0.0.1:{gateway.port}/api/predict/{name}"
            report = comparing.compare(corpus.export(name), url, requests, "--repeat", 8)
            assert (report["verdict"], report["requests"], report["errors"]) == ("equal", len(cases), []), report
            compared = {(output["signature"], output["name"]) for output in report["outputs"]}
            assert compared == {(case.signature, output) for case in cases for output in case.outputs}


@pytest.mark.parametrize("names", GROUPS, ids=lambda names: f"{names[0]}..{names[-1]}")
def test_every_case_gets_its_stored_answer_through_packed_calls(names):
    with commands.serve(*map(corpus.source, names)) as server, ThreadPoolExecutor(16) as pool:

        def check(name, case):
            corpus.assert_same(server.client().predict(name, case.inputs, case.signature), case.outputs)

        for name in names:
            assert f"-> {name}.1\n" in server.output
            for case in (cases := corpus.cases(name)):
                tf_serving.check_case(server.port, name, case)
            for future in [pool.submit(check, name, case) for case in cases * 8]:
                future.result()


def test_a_missing_op_is_refused_by_name(tmp_path):
    output = commands.run("build", corpus.source(corpus.REFUSED), "-o", tmp_path / "repository", status=1)
    assert "SparseFeatureCrossV2" in output
    assert not list((tmp_path / "repository").iterdir())


def test_no_signature_with_coupled_rows_is_batched(records):
    coupled = [record for _, record in marked(records, False)]
    assert len(coupled) == 10
    assert [record["model"] for record in coupled if record["batching"]["enabled"]] == []


def test_most_numeric_signatures_with_independent_rows_are_batched(records):
    batched = [
        record["batching"]["enabled"]
        for entry, record in marked(records, True)
        if all(tensor["dtype"] != "bytes" for tensor in entry["cases"][0]["inputs"].values())
    ]
    assert sum(batched) >= 0.8 * len(batched) > 0


@pytest.mark.parametrize(
    ("name", "signature"),
    [
        ("tf1_estimator_wide_deep", "predict"),
        ("tf1_jpeg_batch", "serving_default"),
        ("tfr_ranking_dense", "custom_predict_method"),
    ],
)
def test_sparse_features_ranking_lists_and_images_decoded_row_by_row_are_batched(records, name, signature):
    assert records[name, signature]["batching"]["enabled"], records[name, signature]["batching"]


def test_aliases_share_a_model_and_lookalikes_do_not(records):
    assert records["keras3_mlp", "serve"] is records["keras3_mlp", "serving_default"]
    assert records["tf2_batch_mean", "project"] is not records["tf2_batch_mean", "serving_default"]


@pytest.mark.parametrize(
    ("name", "default"),
    [
        ("tf1_mnist_softmax", "predict_images"),
        ("tf1_estimator_wide_deep", "predict"),
        ("tf2_batch_mean", "serving_default"),
        ("keras3_mlp", "serving_default"),
    ],
)
def test_the_default_signature_is_the_only_predict_one_else_serving_default(records, name, default):
    assert records[name, default]["manifest"]["default_signature"] == default


def test_zipmap_columns_are_reported(records):
    outputs = records["onnx_sklearn_zipmap", "serving_default"]["manifest"]["outputs"]
    assert outputs[1]["columns"] == ["setosa", "versicolor", "virginica"]


def test_every_model_is_warmed_at_one_row_and_at_a_large_batch(repository, records):
    # It takes a tf.Example with required features, which only a sample could supply.
    cold = records["tf1_mnist_softmax", "serving_default"]
    assert "give a sample" in cold["warmup"]
    for record in records.values():
        config = native_rules.read_config(repository / record["model"])
        sizes = sorted({warmup.batch_size for warmup in config.model_warmup})
        if config.max_batch_size and record is not cold:
            assert len(sizes) == 2 and sizes[0] == 1 and 8 <= sizes[1] <= min(config.max_batch_size, 256)
        else:
            assert sizes == ([] if record is cold else [1])
    assert records["keras2_mlp_warmup", "serving_default"]["warmup"] == "assets.extra/tf_serving_warmup_requests"


def test_each_config_obeys_the_native_backends_or_says_why_not(repository, records):
    excused, native = set(), []
    for record in records.values():
        native_rules.check_core(repository / record["model"])
        if record["native_limits"]:
            excused.add(record["model"].removesuffix(".1.serving_default"))
        else:
            native.append(repository / record["model"])
    native_rules.check_backends(native)
    assert excused == {"tf1_mnist_softmax", "tf1_optional_input", "tf1_unknown_rank", "tf2_scalar_inputs"}
