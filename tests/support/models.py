"""Small ONNX models, written in ONNX's text syntax, and a real one."""

import onnx
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError

from gateway.dispatch.services import TritonModel, signatures_of
from tests.support import awkward_onnx, environments
from tritongate_core.manifest import Manifest, Policy, SignatureSpec, TensorSpec
from tritongate_core.tensor import DTYPES


def write_onnx(path, graph):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(awkward_onnx.parse(graph), path)
    return path


def times(path, factor):
    return write_onnx(path, f"(float[n, 2] x) => (float[n, 2] y) <float k = {{{factor}}}> {{ y = Mul(x, k) }}")


def slow(path):
    """Echoes `x`, after `steps` turns of a loop that each take about a millisecond."""
    return write_onnx(
        path,
        """(float[n] x, int64 steps) => (float[n] y) <int64[2] size = {256, 256}, bool go = {1}> {
            start = ConstantOfShape(size)
            end = Loop(steps, go, start)
            <body = step (int64 i, bool c, float[256, 256] a) => (bool d, float[256, 256] b) {
                d = Identity(c)
                b = MatMul(a, a)
            }>
            zero = ReduceSum<keepdims = 0>(end)
            y = Add(x, zero)
        }""",
    )


def minilm(folder):
    """A real transformer, from Hugging Face."""
    try:
        (folder / "minilm.onnx").symlink_to(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    except LocalEntryNotFoundError as error:
        environments.unavailable(f"the model cannot be downloaded: {error}")
    return folder / "minilm.onnx"


def spec(name, dtype, shape, **more):
    return TensorSpec(name, DTYPES[dtype], None if shape is None else tuple(shape), **more)


def model(inputs, outputs, *, service="s", version=1, signature="serving_default", siblings=(), policy=None, **config):
    """What the gateway would read from Triton."""
    name = f"{service}.{version}.{signature}"
    size, policy = config.get("max_batch_size", 0), policy or Policy()
    only = SignatureSpec({signature: ""}, tuple(inputs), tuple(outputs), size, policy.max_queue)
    manifest = Manifest(service, version, (only,), signature, (name, *siblings), policy=policy)
    defaults = {"built_by_us": True, "stamp": "", "max_batch_size": size, "dynamic_batching": size > 0}
    defaults |= {"has_queue_delay": False, "instances": 1, "native": False, "checks_own_shapes": False}
    return TritonModel(name, manifest, **defaults | config)


def served(inputs, outputs, **config):
    return signatures_of(model(inputs, outputs, **config))[0]
