"""The `mlp` servable's `classify`, on the real MindSpore Serving and on Tritongate."""

import contextlib
import shutil
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks import compare, servers
from benchmarks.targets import TOKEN, MindSporeGrpc, MindSporeRest
from tests.support import commands, environments
from tests.support.servables import SAMPLES
from tritongate_core.tensor import Arrays
from tritongate_core.wire.mindspore.grpc_codec import PREDICT

_NAME, _ORIGINAL, _OURS = "mlp classify", "MindSpore Serving", "Tritongate"
_INSTALLS = (
    "mindspore-serving==2.0.2 numpy<1.24 protobuf==3.20.3 packaging",
    # Its CPU backend. The wheel is tagged for Python 3.7, but the libraries in it do not link to Python.
    "--no-deps --only-binary=:all: --python-version=3.7 --target={site}/../lite mindspore-lite==2.0.0",
)
_LIBRARY_NAMES = {
    "libmindspore-lite.so": "libmindspore-extendrt_python.so",
    "libruntime_convert_plugin.so": "libruntime_convert_plugin_python.so",
}
_START = """import sys
from mindspore_serving import server
server.start_servables([server.ServableStartConfig(sys.argv[1], "mlp", device_ids=0)], enable_lite=True)
server.start_grpc_server("127.0.0.1:" + sys.argv[2])
server.start_restful_server("127.0.0.1:" + sys.argv[3])
"""


def run(rounds: int, seconds: int) -> compare.Results:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        original, grpc_port, rest_port = stack.enter_context(_original(Path(folder)))
        ours = stack.enter_context(commands.serve(SAMPLES / "mlp", "--token", TOKEN))
        targets = [
            MindSporeGrpc(f"{_ORIGINAL}, gRPC", grpc_port, PREDICT, servers.process_tree(original), []),
            MindSporeGrpc(f"{_OURS}, gRPC", ours.port, PREDICT, *servers.worker_and_rest(ours)),
            MindSporeRest(f"{_ORIGINAL}, REST", rest_port, "/model/mlp:classify", servers.process_tree(original), []),
            MindSporeRest(f"{_OURS}, REST", ours.port, "/model/mlp:classify", *servers.worker_and_rest(ours)),
        ]
        return compare.interleave(_NAME, targets, _cases(), rounds, seconds)


def ratios(results: compare.Results) -> Iterator[str]:
    yield f"| {_NAME} | Requests/s at 64 clients, over {_ORIGINAL} |"
    yield "|---|--:|"
    for transport in ("gRPC", "REST"):
        ours, theirs = (results[_NAME, 64, f"{server}, {transport}"].per_second for server in (_OURS, _ORIGINAL))
        yield f"| {transport} | {ours / theirs:.2f}x |"


def _cases() -> list[tuple[Arrays, Arrays]]:
    images = np.random.default_rng(0).integers(256, size=(32, 784)).astype(np.float32)
    session = onnxruntime.InferenceSession(SAMPLES / "mlp/1/mlp.onnx")
    (scores,) = session.run(None, {session.get_inputs()[0].name: images / np.float32(255)})
    return [({"x": image}, {"y": row.argmax()}) for image, row in zip(images, scores, strict=True)]


@contextlib.contextmanager
def _original(folder: Path) -> Iterator[tuple[commands.Running, int, int]]:
    if not shutil.which("micromamba"):
        raise SystemExit("MindSpore Serving needs Python 3.9, which the benchmark gets with micromamba; install that")
    create = ("micromamba", "create", "--yes", "--quiet", "-c", "conda-forge", "python=3.9", "pip", "--prefix")
    python = environments.python_with("mindspore-server", *_INSTALLS, create=create)
    libraries = python.parents[1] / "lib/python3.9/lite/mindspore_lite/lib"
    for name, target in _LIBRARY_NAMES.items():
        with contextlib.suppress(FileExistsError):
            (libraries / name).symlink_to(target)
    shutil.copytree(SAMPLES / "mlp", folder / "mlp")
    (folder / "start.py").write_text(_START)
    ports = commands.free_port(), commands.free_port()
    settings = {"command": (python,), "env": {"LD_LIBRARY_PATH": str(libraries)}, "cwd": folder}
    with commands.start("start.py", folder, *ports, **settings) as running:
        commands.wait_for(lambda: _listens(ports[1]))
        yield running, *ports


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
