"""Runs an ONNX model with ONNX Runtime."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray
from onnxruntime.capi import onnxruntime_pybind11_state as state

from tritongate_core.model_formats import ONNX
from tritongate_core.tensor import Arrays

from .runner import (
    InputRejectedError,
    LoadError,
    Runtime,
    end_process_if_gpu_is_lost,
    gpu_memory_advice,
    import_packages,
)

# ONNX Runtime reports a bad index or mismatched shapes under any of these.
_REJECTIONS = (state.InvalidArgument, state.Fail, state.RuntimeException)
# It reports the host's own faults under the same types.
_HOST_FAULT = re.compile(
    r"Failed to allocate memory|bad_alloc|out of memory|is smaller than requested bytes"
    r"|\b(CUDA|CUDNN|CUBLAS|CUBLASLT|CUFFT|CURAND|CUSPARSE) (failure|error)|TensorRT EP"
)
# cuDNN and TensorRT say these of a shape that they cannot take.
_BAD_SHAPE = re.compile(r"CUDNN_STATUS_BAD_PARAM|setInputShape")
_MISSING_LOCALE = re.compile(r"Failed to construct locale with name:([^:]+)")
_MISSING_KERNEL = re.compile(r"Could not find an implementation for ([\w.]+)")


class NoCpuKernelError(LoadError):
    """One of the model's ops cannot run on a CPU."""


def load(path: Path, runtime: Runtime, parameters: Mapping[str, str]) -> OnnxRunner:
    """A model with external data is a folder. Parameters that start with trt_ are options for TensorRT."""
    tensorrt = {key: value for key, value in parameters.items() if key.startswith("trt_")}
    if runtime.tensorrt and not runtime.tf32:
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # ONNX Runtime has no option for TensorRT's use of it.
    return OnnxRunner(path / ONNX.filename if path.is_dir() else path, runtime, tensorrt=tensorrt)


class OnnxRunner:
    """An ONNX Runtime session on the device that Triton assigned."""

    def __init__(
        self, path: Path, runtime: Runtime, tensorrt: Mapping[str, str] | None = None, *, for_build: bool = False
    ) -> None:
        options = ort.SessionOptions()
        if for_build:
            # Prepacking keeps a second copy of the weights for speed, which the few runs of a build do not need.
            options.add_session_config_entry("session.disable_prepacking", "1")
            # Planning memory is quadratic in the ops and is done for each new shape, which a build never runs twice.
            options.enable_mem_pattern = False
        options.log_severity_level = 4  # Errors are raised; logging them too lets callers fill the log.
        options.intra_op_num_threads = runtime.threads or _default_threads()
        # Threads that spin between calls take the cores that Triton and the gateway need.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # onnxruntime-extensions and similar packages give the path of their library instead of registering it.
        packages = import_packages(runtime.packages, f"ONNX Runtime {ort.__version__}")
        packaged = [package.get_library_path() for package in packages if hasattr(package, "get_library_path")]
        providers = _providers(runtime, tensorrt or {})
        if runtime.gpu is not None:
            ort.preload_dlls()  # Without this, it does not find the CUDA libraries that pip installs.
        try:
            for library in (*runtime.op_libraries, *packaged):
                options.register_custom_ops_library(library)
            self.session = ort.InferenceSession(str(path), options, providers=providers, enable_fallback=0)
        except Exception as error:
            if runtime.gpu is None and (kernel := _MISSING_KERNEL.search(str(error))):
                raise NoCpuKernelError(
                    f"ONNX Runtime {ort.__version__} has no CPU kernel for its {kernel[1]}, with those types and that "
                    "opset. A GPU may have one, as for bfloat16: build with --device gpu on a host with a GPU and "
                    "onnxruntime-gpu, or export it in float32"
                ) from error
            raise LoadError(f"ONNX Runtime {ort.__version__} cannot load it: {_explained(error)}") from error
        _require([name for name, _ in providers], self.session.get_providers())
        self._text_inputs = [arg.name for arg in self.session.get_inputs() if arg.type == "tensor(string)"]
        self._runtime = runtime

    def runner(self, signature: str, *, stateless: bool) -> OnnxRunner:
        return self

    def prepare(self) -> None:
        pass

    def run(self, inputs: Mapping[str, NDArray[Any]], outputs: Sequence[str]) -> Arrays:
        for name in self._runtime.never_empty:
            if not inputs[name].size:
                raise InputRejectedError(f"input {name!r} is empty, which this model's ops cannot take")
        if self._text_inputs:
            inputs = {**inputs, **{name: _as_text(name, inputs[name]) for name in self._text_inputs}}
        try:
            results = self.session.run(outputs, inputs)
        except Exception as error:
            if self._is_callers_fault(error, inputs):
                raise InputRejectedError(str(error)) from error
            if self._runtime.gpu is not None:
                end_process_if_gpu_is_lost(error)
                if advice := gpu_memory_advice(error):
                    raise RuntimeError(advice) from error
            raise
        return {name: _as_bytes(a) if a.dtype == object else a for name, a in zip(outputs, results, strict=True)}

    def _is_callers_fault(self, error: Exception, inputs: Mapping[str, NDArray[Any]]) -> bool:
        text = str(error)
        if not isinstance(error, (*_REJECTIONS, state.EPFail)):
            return False
        if not (fault := _HOST_FAULT.search(text)):
            return not isinstance(error, state.EPFail)
        # An error may quote a caller's string, which must not pass for a fault of the host.
        quoted = any(fault[0] in value for name in self._text_inputs for value in inputs[name].flat)
        return quoted or bool(_BAD_SHAPE.search(text))


def _default_threads() -> int:
    """Left at 0, ONNX Runtime pins a thread to each core of the machine, even those that this process may not use."""
    allowed = len(os.sched_getaffinity(0))
    return 0 if allowed == os.cpu_count() else allowed


def _explained(error: Exception) -> str:
    if locale := _MISSING_LOCALE.search(str(error)):
        return (
            f"its StringNormalizer needs the locale {locale[1]}, which this machine lacks; install that wherever the "
            "model is built or served (on Debian and Ubuntu: apt-get install locales-all)"
        )
    return (
        f"{str(error).strip()}. If it uses custom ops, name their library under op_libraries; "
        "otherwise export it again with an opset that this version supports"
    )


def _providers(runtime: Runtime, tensorrt: Mapping[str, str]) -> list[tuple[str, dict[str, Any]]]:
    providers: list[tuple[str, dict[str, Any]]] = []
    if runtime.gpu is not None:
        device = {"device_id": runtime.gpu}
        if runtime.tensorrt:
            options = {**tensorrt, **device, "trt_fp16_enable": runtime.mixed_precision}
            providers.append(("TensorrtExecutionProvider", options))
        # The default search tries every algorithm, inside the first request of each shape.
        cuda = {**device, "use_tf32": int(runtime.tf32), "cudnn_conv_algo_search": "HEURISTIC"}
        cuda |= {"gpu_mem_limit": runtime.gpu_bytes} if runtime.gpu_bytes else {}
        providers.append(("CUDAExecutionProvider", cuda))
    providers.append(("CPUExecutionProvider", {}))
    _require([name for name, _ in providers], ort.get_available_providers())
    return providers


def _require(wanted: Sequence[str], present: Sequence[str]) -> None:
    """ONNX Runtime falls back to the CPU with only a warning. For us that is an error."""
    for provider in wanted:
        if provider not in present:
            raise LoadError(
                f"the model is configured for a GPU, but ONNX Runtime cannot use {provider}; "
                "install onnxruntime-gpu and its NVIDIA libraries, or build with --device cpu"
            )


def _as_text(name: str, array: NDArray[Any]) -> NDArray[Any]:
    """ONNX Runtime would turn a bytes object into its repr, quotes and all."""
    try:
        return np.fromiter(map(bytes.decode, array.flat), object, array.size).reshape(array.shape)
    except UnicodeDecodeError as error:
        raise InputRejectedError(f"input {name!r}: ONNX strings must be UTF-8, but {error}") from error


def _as_bytes(array: NDArray[Any]) -> NDArray[Any]:
    return np.fromiter(map(str.encode, array.flat), object, array.size).reshape(array.shape)
