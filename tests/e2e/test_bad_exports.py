"""Broken and unusual SavedModels behind a real Triton."""

import numpy as np
import pytest

from tests.support import commands, eas, saved_models

X = {"x": np.array([[3]], np.float32)}
SPARSE = {
    "x_indices": np.array([[0, 0], [1, 2]]),
    "x_values": np.array([1, 2], np.float32),
    "x_dense_shape": np.array([2, 3]),
}
KEYS = ("", "a b", "x:0", "a/b", "é", 'q"\\', "a\0b")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    saved_models.training_branch(folder / "branch/1")
    saved_models.sparse(folder / "sparse")
    saved_models.faulty_in_part(folder / "faulty")
    saved_models.with_keys(folder / "keys", KEYS)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with commands.serve(*sorted(folder.iterdir())) as running:
        yield running


def test_a_version_with_lost_variables_never_replaces_a_working_one(folder, server, tmp_path):
    saved_models.keras3_lost_variables(tmp_path / "2")
    (tmp_path / "2").rename(folder / "branch/2")
    server.wait_for_output("model.export()")
    assert server.client().predict("branch", X, "serving_default")["y"].tolist() == [[2]]


def test_both_signatures_of_a_graph_with_a_dead_training_branch_serve(server):
    answers = [server.client().predict("branch", X, name)["y"].item() for name in ("serving_default", "probabilities")]
    assert answers == pytest.approx([2, 1 / (1 + np.exp(-2))])


def test_a_sparse_placeholder_serves_and_outlives_a_shape_that_would_abort_tensorflow(server):
    for sizes in ([-1, 3], [1 << 62, 3]):
        response = server.client().post("sparse", eas.encode({**SPARSE, "x_dense_shape": np.array(sizes)}))
        assert (response.status, "no tensor's shape" in response.text) == (400, True)
    assert server.client().predict("sparse", SPARSE)["y"].tolist() == [[1], [200]]


def test_the_model_s_own_fault_is_a_server_error(server):
    client = server.client()
    assert client.predict("faulty", X, outputs=["y"])["y"].tolist() == [[6]]
    unfiltered = client.post("faulty", eas.encode(X))
    assert (unfiltered.status, "'labels'" in unfiltered.text) == (500, True)
    rare = client.post("faulty", eas.encode({"x": np.array([[12345]], np.float32)}, outputs=["y"]))
    assert (rare.status, "variable lost" in rare.text) == (500, True)


def test_any_text_can_be_a_tensor_s_key(server):
    answer = server.client().predict("keys", dict.fromkeys(KEYS, X["x"]))
    assert {key: array.item() for key, array in answer.items()} == {key: 21 + n for n, key in enumerate(KEYS)}
