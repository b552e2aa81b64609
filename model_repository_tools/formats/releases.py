"""The releases of NVIDIA's Triton image, and what their native backends load."""

from dataclasses import dataclass

from tritongate_core.errors import UserError
from tritongate_core.model_formats import SAVEDMODEL, ModelFormat

DEFAULT_RELEASE = "25.07"
"""The one that our image is built on. It is the last on CUDA 12, which TensorFlow's wheels need."""
LAST_WITH_TENSORFLOW = "25.02"


@dataclass(frozen=True)
class OnnxRuntime:
    """A version of ONNX Runtime, and the newest stamps that it accepts."""

    version: str
    ir_version: int
    opset: int
    ml_opset: int = 5


# By the first release that has it. The limits were found by loading stamped models with each version.
_ONNX_RUNTIMES = {
    "24.12": OnnxRuntime("1.20", ir_version=10, opset=21),
    "25.03": OnnxRuntime("1.21", ir_version=10, opset=22),
    "25.05": OnnxRuntime("1.22", ir_version=10, opset=22),
    "25.08": OnnxRuntime("1.23", ir_version=11, opset=23),
    "26.02": OnnxRuntime("1.24", ir_version=13, opset=25),
    "26.07": OnnxRuntime("1.27", ir_version=13, opset=26),
    "26.08": OnnxRuntime("1.28", ir_version=13, opset=26),
}


@dataclass(frozen=True)
class TritonRelease:
    name: str
    """YY.MM, so that names sort by date."""
    onnxruntime: OnnxRuntime

    def has_native_backend(self, model_format: ModelFormat) -> bool:
        return bool(model_format.platform) and (model_format is not SAVEDMODEL or self.name <= LAST_WITH_TENSORFLOW)


def find_release(name: str | None) -> TritonRelease:
    """None means the default release. One that is newer than the table is held to the newest limits in it."""
    name = name or DEFAULT_RELEASE
    earlier = [first for first in _ONNX_RUNTIMES if first <= name]
    if not earlier:
        raise UserError(
            f"Triton {name} is too old; use {min(_ONNX_RUNTIMES)} or newer, and name it in --triton-release"
        )
    return TritonRelease(name, _ONNX_RUNTIMES[max(earlier)])
