"""The package as users get it: installed outside the checkout, one extra after another."""

import shutil
import subprocess
import sys

import pytest

from tests.support import commands, corpus, eas_sdk
from tests.support.leftovers import Footprint

MNIST = "tf1_mnist_softmax"
PACKAGED = (
    "pyproject.toml",
    "README.md",
    "LICENSE",
    "gateway",
    "tritongate_core",
    "model_repository_tools",
    "tritongate",
)


def sh(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def clone(tmp_path):
    folder = tmp_path / "clone"
    folder.mkdir()
    for name in PACKAGED:
        if (corpus.ROOT / name).is_dir():
            shutil.copytree(corpus.ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(corpus.ROOT / name, folder)
    sh("git", "init", "--quiet", cwd=folder)
    sh("git", "add", ".", cwd=folder)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    sh("git", *identity, "commit", "--quiet", "--message=test", cwd=folder)
    yield folder
    shutil.rmtree(tmp_path / "venv", ignore_errors=True)  # It is over two gigabytes.


@pytest.mark.timeout(1500)
def test_each_extra_serves_or_names_the_one_that_is_missing(clone, tmp_path):
    sh(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=tmp_path)
    outside = {"command": [tmp_path / "venv/bin/tritongate"], "cwd": tmp_path}
    source = f"mnist={corpus.export(MNIST)}"
    case = corpus.cases(MNIST, "predict_images")[1]

    def pip(*arguments):
        sh(sys.executable, "-m", "pip", "--python", tmp_path / "venv/bin/python", *arguments, cwd=tmp_path)

    def install(requirement):
        pip("install", "--no-compile", "-c", corpus.ROOT / "constraints.txt", requirement)

    def check_serving(*arguments):
        with commands.serve(*arguments, "--token", "secret", **outside) as server:
            calls = [eas_sdk.call(server.port, "mnist", case.inputs, token=token) for token in ("secret", "wrong")]
            right, wrong = eas_sdk.send(*calls)
            footprint = Footprint.of(server)
        eas_sdk.assert_answers(right, case.outputs)
        assert (wrong[0], footprint.live_processes(), footprint.files_left()) == (401, [], [])

    pip("wheel", "--no-deps", clone)
    (wheel,) = tmp_path.glob("*.whl")
    install(wheel)
    assert "[gateway]" in commands.run("serve", source, status=1, **outside)
    assert "[build]" in commands.run("build", source, "-o", "repository", status=1, **outside)

    install(f"{wheel}[gateway]")
    assert not list(tmp_path.glob("venv/lib/*/site-packages/tensorflow"))
    assert "[triton]" in commands.run("serve", source, status=1, **outside)
    assert "[tensorflow]" in commands.run("build", source, "-o", "repository", status=1, **outside)
    commands.run("build", source, "--signature", "predict_images", "-o", tmp_path / "repository")
    with commands.triton(tmp_path / "repository") as triton:
        check_serving("--triton", f"127.0.0.1:{triton.port}")

    install(f"{wheel}[all]")
    check_serving(source)

    pip("uninstall", "--yes", "tritongate")
    install(f"tritongate[all] @ git+file://localhost{clone}")
    check_serving(source)


@pytest.mark.parametrize("order", [1, -1], ids=["gateway first", "gateway last"])
def test_the_gateway_shares_a_process_with_tensorflow_and_its_serving_api(order):
    ours = "import gateway.server.worker, tritongate_core.wire.generated.tf_serving_files_pb2"
    theirs = "import tensorflow, tensorflow_serving.apis.prediction_log_pb2, tensorflow_serving.apis.predict_pb2"
    check = "assert tritongate_core.wire.eas.tf_body.decode_request(b'\\n\\x01s').signature == 's'"
    sh(sys.executable, "-c", "; ".join([*[ours, theirs][::order], check]), cwd=corpus.ROOT)
