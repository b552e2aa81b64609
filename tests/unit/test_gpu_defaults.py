"""What a build decides for a GPU, and how the runners treat one. No GPU is used: each test names its stand-in."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from gateway.dispatch.checks import InputTolerance, check_inputs
from model_repository_tools.formats.export import open_export
from model_repository_tools.planning.analysis import SampleFile
from model_repository_tools.planning.plan import plan_version
from model_repository_tools.sources.service import ServiceConfig, Target
from tests.support import models
from tritongate_core.errors import InvalidArgumentError, UserError
from tritongate_core.manifest import Manifest
from tritongate_core.tensor import DTYPES, from_array


def plan(path, *, target=Target.TRITONGATE, **settings):
    """The plan of the export's one Triton model."""
    service = ServiceConfig("m", str(path), target=target, **settings)
    scratch = Path(tempfile.mkdtemp(dir=path.parent))
    opened = open_export("savedmodel" if path.is_dir() else "onnx", path, service, scratch)
    (planned,) = plan_version(service, 1, opened, SampleFile(), "build")
    return planned


def signature_of(planned):
    """As the gateway and the backends read it."""
    return Manifest.loads(planned.report.manifest.dumps(), planned.report.max_batch_size).signatures[0]


LOOKUP = """(int32[n] x) => (float[n] y) <float[3] table = {1, 2, 3}>
    { wide = Cast<to = 7>(x) y = Gather(table, wide) }"""


@pytest.mark.parametrize(("ids", "bad"), [([0, 2, -3], None), ([0, 3], 3), ([-4], -4)])
def test_an_id_that_a_cpu_would_refuse_never_reaches_an_onnx_model_on_a_gpu(tmp_path, ids, bad):
    path = models.write_onnx(tmp_path / "m.onnx", LOOKUP)
    assert not signature_of(plan(path)).inputs[0].table_rows
    served = models.served(signature_of(plan(path, device="gpu")).inputs, [])
    inputs = {"x": from_array(np.int32(ids), DTYPES["int32"])}
    if bad is None:
        assert check_inputs(served, inputs, InputTolerance())[0] == inputs
        return
    with pytest.raises(InvalidArgumentError, match=f"'x': expected ids from -3 to 2, got {bad}"):
        check_inputs(served, inputs, InputTolerance())
    with pytest.raises(Exception, match="out of data bounds"):
        onnxruntime.InferenceSession(path).run(None, {"x": np.int32(ids)})


BFLOAT16 = """(float[n, 2] x) => (float[n, 2] y) <float[2, 2] w = {1, 0, 0, 1}>
    { a = Cast<to = 16>(x) b = Cast<to = 16>(w) m = MatMul(a, b) y = Cast<to = 1>(m) }"""


def test_an_op_that_only_a_gpu_has_is_built_on_one_and_otherwise_refused_with_that_reason(tmp_path, monkeypatch):
    path = models.write_onnx(tmp_path / "m.onnx", BFLOAT16)
    with pytest.raises(UserError, match=r"no CPU kernel for its MatMul.*on a host with a GPU"):
        plan(path, device="gpu")

    providers = ["CUDAExecutionProvider", "CPUExecutionProvider"]

    class Session(onnxruntime.InferenceSession):
        """The stand-in GPU computes bfloat16 as float32."""

        def __init__(self, file, options, providers, **more):
            model = onnx.load(file)
            for cast in (node for node in model.graph.node if node.op_type == "Cast" and len(providers) > 1):
                cast.attribute[0].i = onnx.TensorProto.FLOAT
            super().__init__(model.SerializeToString(), options, providers=providers[-1:], **more)

        def get_providers(self):
            return providers

    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: providers)
    assert plan(path, device="gpu").report.max_batch_size
    with pytest.raises(UserError, match="no CPU kernel"):
        plan(path)
