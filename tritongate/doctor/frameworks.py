"""The checks of each framework: its version, its CUDA libraries, and a tiny model's answer through Triton.

The model is a sigmoid, a convolution and a matrix product. On a GPU, those need TensorFlow's run-time compiler, cuDNN
and cuBLAS. Whatever imports a framework runs in a child process, because a broken installation may crash.
"""

import contextlib
import ctypes
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from model_repository_tools.build import build
from model_repository_tools.formats.child import FrameworkProcess
from model_repository_tools.sources.service import Mode, Scheduling, ServiceConfig, Target
from tritongate.doctor import machine
from tritongate.doctor.triton import Triton
from tritongate.supervisor.process.children import open_workspace
from tritongate_core.errors import UserError
from tritongate_core.model_formats import ONNX, SAVEDMODEL, ModelFormat
from tritongate_core.tensor import DTYPES, from_array, to_array
from tritongate_core.text import file_errors

_TOLERANCE = 5e-5
"""Of the largest value. Rounding in float32 stays well below it, and TF32 goes above."""

_BLACKWELL, _BLACKWELL_CUDA = (10, 0), (12, 8)

_random = np.random.default_rng(0)
_IMAGES = _random.standard_normal((4, 8, 6, 6), np.float32)
_FILTERS = _random.standard_normal((16, 8, 3, 3), np.float32)
_WEIGHTS = _random.standard_normal((16 * 4 * 4, 32), np.float32)
_TENSORFLOW_LIBRARIES = "cudart.so.12 cublas.so.12 cublasLt.so.12 cudnn.so.9 cufft.so.11 cusolver.so.11 cusparse.so.12"


def _expected() -> NDArray[Any]:
    patches = np.lib.stride_tricks.sliding_window_view(1 / (1 + np.exp(-_IMAGES.astype(np.float64))), (1, 1, 3, 3))
    answer: NDArray[Any] = np.einsum("nchwabij,fcij->nfhw", patches, _FILTERS).reshape(len(_IMAGES), -1) @ _WEIGHTS
    return answer


def _write_savedmodel(path: Path) -> None:
    import tensorflow as tf

    def forward(x: Any) -> dict[str, Any]:
        maps = tf.nn.conv2d(tf.transpose(tf.sigmoid(x), (0, 2, 3, 1)), _FILTERS.transpose(2, 3, 1, 0), 1, "VALID")
        return {"y": tf.reshape(tf.transpose(maps, (0, 3, 1, 2)), (-1, len(_WEIGHTS))) @ _WEIGHTS}

    module = tf.Module()
    module.forward = tf.function(forward, [tf.TensorSpec((None, *_IMAGES.shape[1:]), name="x")], autograph=False)
    tf.saved_model.save(module, str(path), module.forward)


def _write_onnx(path: Path) -> None:
    import onnx

    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["": 17]> doctor (float[n, 8, 6, 6] x) => (float[n, 32] y) {
            squashed = Sigmoid(x)
            maps = Conv(squashed, filters)
            flat = Flatten(maps)
            y = MatMul(flat, weights)
        }"""
    )
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (_FILTERS, _WEIGHTS), ("filters", "weights")))
    onnx.save(model, path)


def _check_tensorflow_cuda() -> str:
    import tensorflow as tf

    remedy = f"run: pip install 'tensorflow[and-cuda]=={tf.__version__}'"
    _require_libraries((f"lib{name}" for name in _TENSORFLOW_LIBRARIES.split()), remedy)
    if not tf.config.list_physical_devices("GPU"):
        raise UserError("its libraries are there, but it sees no GPU; check the driver, and CUDA_VISIBLE_DEVICES")
    cuda = tf.sysconfig.get_build_info()["cuda_version"]
    require_compiler_for(machine.list_gpus(), cuda)
    return f"built for CUDA {cuda}; it finds its libraries and a GPU"


def require_compiler_for(gpus: Iterable[machine.Gpu], cuda: str) -> None:
    """TensorFlow compiles kernels such as sigmoid's at run time, only for the GPUs that its own CUDA release knew."""
    for gpu in gpus:
        if gpu.capability >= _BLACKWELL and tuple(map(int, cuda.split(".")[:2])) < _BLACKWELL_CUDA:
            raise UserError(
                f"it was built with CUDA {cuda}, so it cannot compile kernels for GPU {gpu}, which needs 12.8; "
                "serve SavedModels on an H100 or older, or with `device: cpu`"
            )


def _check_onnx_cuda() -> str:
    import onnxruntime

    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        raise UserError(
            "this build has no GPU support; run: pip uninstall onnxruntime, then pip install "
            "'onnxruntime-gpu[cuda,cudnn]==1.22.0'"
        )
    cuda = importlib.import_module("onnxruntime.capi.build_and_package_info").cuda_version
    major = cuda.partition(".")[0]
    libraries = (*(f"lib{name}.so.{major}" for name in ("cudart", "cublas", "cublasLt")), "libcudnn.so.9")
    _require_libraries(libraries, f"run: pip install 'onnxruntime-gpu[cuda,cudnn]=={onnxruntime.__version__}'")
    return f"built for CUDA {cuda}; its libraries are there"


def _require_libraries(names: Iterable[str], remedy: str) -> None:
    if missing := [name for name in names if not _has_library(name)]:
        raise UserError(f"{', '.join(missing)} cannot be found; {remedy}")


def _has_library(name: str) -> bool:
    """In one of NVIDIA's wheels, or on the system."""
    if any(any(Path(entry).glob(f"nvidia/*/lib/{name}")) for entry in sys.path):
        return True
    with contextlib.suppress(OSError):
        return bool(ctypes.CDLL(name))
    return False


def _import_versions(model_format: ModelFormat) -> dict[str, str]:
    try:
        return {name: importlib.import_module(name).__version__ for name in model_format.modules}
    except Exception as error:
        raise UserError(f"it cannot be imported ({error}); install the [{model_format.extra}] extra again") from None


def _native_onnx_version(library: Path) -> str:
    get_api = ctypes.CDLL(str(library)).OrtGetApiBase
    get_api.restype = ctypes.POINTER(ctypes.CFUNCTYPE(ctypes.c_char_p) * 2)  # GetApi, then GetVersionString.
    return str(get_api().contents[1]().decode())


@dataclass(frozen=True)
class Framework:
    title: str
    model_format: ModelFormat
    write_model: Callable[[Path], None]
    check_cuda: Callable[[], str]

    def is_installed(self) -> bool:
        return all(map(importlib.util.find_spec, self.model_format.modules))


FRAMEWORKS = (
    Framework("TensorFlow", SAVEDMODEL, _write_savedmodel, _check_tensorflow_cuda),
    Framework("ONNX Runtime", ONNX, _write_onnx, _check_onnx_cuda),
)


def check_version(child: FrameworkProcess, framework: Framework, triton: Triton) -> str:
    versions = child.call(_import_versions, framework.model_format)
    found = ", ".join(f"{name} {version}" for name, version in versions.items())
    native = triton.native_backend(framework.model_format)
    if not native or not (library := next(native.glob("libonnxruntime.so*"), None)):
        return found
    with FrameworkProcess() as other:  # Not the one that has another ONNX Runtime loaded.
        served = other.call(_native_onnx_version, library)
    if served.split(".")[:2] != versions["onnxruntime"].split(".")[:2]:
        raise UserError(
            f"{found}, but NVIDIA's backend has {served}, so the build checks models with another version than "
            f"serves them; install onnxruntime-gpu=={served} (our image: --build-arg ONNXRUNTIME_VERSION={served})"
        )
    return f"{found}; NVIDIA's backend has {served}"


def check_model(child: FrameworkProcess, framework: Framework, triton: Triton, device: str, backend: str) -> str:
    where = f"on the {device.upper()}, with {'the native' if backend == 'native' else 'our'} backend"
    with file_errors(f"{where}: "), open_workspace(runs_triton=False) as workspace:
        export, repository = workspace.folder / framework.model_format.filename, workspace.folder / "repository"
        child.call(framework.write_model, export)
        child.stop()  # It may hold the GPU's memory.
        service = ServiceConfig(
            "doctor",
            str(export),
            target=Target.TRITONGATE,
            triton_release=None if triton.embedded else os.environ.get("NVIDIA_TRITON_SERVER_VERSION"),
            backend=backend,
            device=device,
            scheduling=Scheduling(Mode.OFF),
        )
        (built,) = build([service], repository, 1 << 20)
        if isinstance(built, UserError):
            raise built
        outputs = triton.infer(workspace, repository, built.reports[0], {"x": from_array(_IMAGES, DTYPES["float32"])})
    return f"{where}: {compare_with_cpu(to_array(outputs['y']))}"


def compare_with_cpu(answer: NDArray[Any]) -> str:
    expected = _expected()
    if answer.shape != expected.shape:
        raise UserError(f"its answer has the shape {answer.shape}, not {expected.shape}; report this output")
    difference = np.abs(answer - expected).max() / np.abs(expected).max()
    if not difference <= _TOLERANCE:
        raise UserError(
            f"its answer differs from the CPU's by {difference:.0e}, more than {_TOLERANCE:.0e}; "
            "unset NVIDIA_TF32_OVERRIDE, or else report this output"
        )
    return f"the answer is the CPU's to within {difference:.0e}"
