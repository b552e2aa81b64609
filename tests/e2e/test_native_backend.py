"""The gateway in front of NVIDIA's native ONNX backend, which the embedded Triton lacks.

To run it, set TRITONGATE_NATIVE_BACKENDS to a backend directory: /opt/tritonserver/backends in NVIDIA's image.
"""

import os
from dataclasses import dataclass

import numpy as np
import pytest
from tritonclient.grpc import service_pb2

from tests.support import awkward_onnx, commands, corpus, eas, servables

VARIABLE = "TRITONGATE_NATIVE_BACKENDS"
SAMPLES = [name for name in corpus.SERVABLE if name.startswith("onnx_")]
ROWS = np.float32([[1, -2], [-3, 4], [5, 0]])

pytestmark = pytest.mark.skipif(
    not os.environ.get(VARIABLE), reason=f"{VARIABLE} names no folder that holds onnxruntime/libtriton_onnxruntime.so"
)


@dataclass(frozen=True)
class Stack:
    triton: commands.Running
    client: eas.Client


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("native")
    # In the image, our backend has the native one's ONNX Runtime, so neither loads an op that is too new.
    awkward = awkward_onnx.write(
        folder, *(name for name in awkward_onnx.GRAPHS if name not in ("new_op", "new_kernel"))
    )
    sources = (*awkward, *map(corpus.source, SAMPLES), servables.SAMPLES / "add")
    commands.run("build", *sources, "--target", "tritongate", "--triton-release", "25.07", "-o", folder / "repository")
    port = commands.free_port()
    arguments = ("triton", folder / "repository", "--fixed", "--grpc-port", port)
    with commands.start(*arguments, port=port, env={VARIABLE: os.environ[VARIABLE]}) as triton:
        triton.wait_for_output("Triton serves")
        with commands.serve("--triton", f"127.0.0.1:{port}") as gateway:
            yield Stack(triton, gateway.client())


def test_every_model_loads_and_only_those_that_need_it_get_our_backend(stack):
    assert "did not load" not in stack.triton.output
    with commands.triton_stub(stack.triton.port) as stub:
        names = [model.name for model in stub.RepositoryIndex(service_pb2.RepositoryIndexRequest()).models]
        runtimes = {name: stub.ModelConfig(service_pb2.ModelConfigRequest(name=name)).config.runtime for name in names}
    ours = {name for name, runtime in runtimes.items() if runtime == "model.py"}
    assert ours == {"scalar_string.1", "divide.1", "add.2.servable"}
    # A config does not show which backend really runs a model. Ours has a process for each, which contains a crash.
    stubs = [process for process in stack.triton.processes("") if process.name().startswith("triton_python")]
    assert len(stubs) == len(ours)


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_gives_its_stored_answers(stack, name):
    for case in corpus.cases(name):
        corpus.assert_same(stack.client.predict(name, case.inputs), case.outputs)


def test_a_model_that_the_build_made_loadable_answers(stack):
    predict = stack.client.predict
    for name in ("new_ir", "new_opset"):
        assert predict(name, {"x": ROWS})["y"].tolist() == ROWS.clip(0).tolist()
    assert predict("compare", {"x": ROWS})["y"].tolist() == (ROWS >= 0).tolist()
    assert predict("label_declared_one", {"x": ROWS})["label"].tolist() == [0, 1, 0]
    assert predict("scalar_string", {"x": np.array(1)})["y"].tolist() == b"b"


@pytest.mark.parametrize(
    ("name", "refused", "accepted"),
    [
        ("lstm", np.ones((2, 0, 1), np.float32), np.ones((2, 1, 1), np.float32)),
        ("lstm", np.ones((0, 1, 1), np.float32), np.ones((2, 1, 1), np.float32)),
        ("einsum", ROWS[:0], ROWS),
        ("text", np.array([b"a\0b"], object), np.array([b"ab"], object)),
    ],
)
def test_what_would_crash_or_fool_the_backend_is_refused(stack, name, refused, accepted):
    assert stack.client.post(name, eas.encode({"x": refused})).status == 400
    assert stack.client.predict(name, {"x": accepted})["y"].size
