"""Exports that real old TensorFlow releases wrote, each with that release's own answers."""

import importlib.util

import pytest

from model_repository_tools.backends.runner import Runtime
from model_repository_tools.backends.tensorflow_runner import load
from model_repository_tools.formats.export import open_export
from model_repository_tools.sources.service import ServiceConfig
from tests.support import commands, corpus, environments, tf_serving
from tritongate_core.errors import UserError

FOLDER = corpus.DATA / "old_tensorflow"
REFUSED = {
    "tf1_15_beam_search_session": "op GatherTree, .*TensorFlow 2 has dropped tf.contrib",
    "tf1_15_boosted_trees_estimator": r"op BoostedTrees\w+, .*Train it again with YDF",
}
SERVED = ["tf1_15_batch_norm_session", "tf2_7_decision_forest"]
LOADED = sorted({path.name for path in FOLDER.glob("tf*")} - {*REFUSED, *SERVED})


def open_as_the_build_does(name, scratch):
    return open_export("savedmodel", FOLDER / name / "model", ServiceConfig(name, ""), scratch)


@pytest.mark.parametrize("name", LOADED)
def test_the_build_and_the_backend_give_the_old_release_s_answers(name, tmp_path):
    built = {signature.name: signature for signature in open_as_the_build_does(name, tmp_path).signatures}
    loaded = load(FOLDER / name / "model", Runtime(), {})
    runners = {signature: loaded.runner(signature) for signature in built}
    for case in corpus.cases(name, folder=FOLDER):
        corpus.assert_same(built[case.signature].run(case.inputs), case.outputs)
        corpus.assert_same(runners[case.signature].run(case.inputs, list(case.outputs)), case.outputs)


@pytest.mark.parametrize("name", REFUSED)
def test_an_export_whose_op_is_gone_is_refused_with_the_remedy(name, tmp_path):
    with pytest.raises(UserError, match=REFUSED[name]):
        open_as_the_build_does(name, tmp_path)


def test_a_training_session_s_export_and_a_decision_forest_answer_both_kinds_of_client():
    if not importlib.util.find_spec("ydf_tf"):
        environments.unavailable("ydf-tf is not installed")
    sources = (f"{name}={FOLDER / name / 'model'}" for name in SERVED)
    with commands.serve(*sources) as server:
        for name in SERVED:
            for case in corpus.cases(name, folder=FOLDER):
                corpus.assert_same(server.client().predict(name, case.inputs, case.signature), case.outputs)
                tf_serving.check_case(server.port, name, case)
