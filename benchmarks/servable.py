"""The `mlp` servable's `classify`, on the real MindSpore Serving and on Tritongate."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks import compare, servers
from benchmarks.targets import TOKEN, MindSporeGrpc, MindSporeRest
from tests.support import commands, mindspore_server
from tests.support.servables import SAMPLES
from tritongate_core.tensor import Arrays
from tritongate_core.wire.mindspore.grpc_codec import PREDICT

_NAME, _ORIGINAL, _OURS = "mlp classify", "MindSpore Serving", "Tritongate"


def run(rounds: int, seconds: int) -> compare.Results:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        shutil.copytree(SAMPLES / "mlp", Path(folder, "mlp"))
        original, grpc_port, rest_port = stack.enter_context(mindspore_server.serve(Path(folder), "mlp"))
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
