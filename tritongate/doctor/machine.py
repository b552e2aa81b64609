"""The checks of the machine: its Python, its temporary folders, its driver and its GPUs."""

import ctypes
import platform
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tritongate.supervisor.process import preflight
from tritongate_core.errors import UserError

_MIN_CUDA = 12000
_MIN_CAPABILITY = (7, 5)
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # In CUDA's enum CUdevice_attribute.
_KERNEL_MODULE = Path("/proc/driver/nvidia/version")
_GIVE_A_GPU = "give a container the GPU with `docker run --gpus all`, or with the chart's triton.gpus"


def check_python() -> str:
    if int(np.__version__.split(".")[0]) >= 2:
        raise UserError(
            f"Triton's Python backend returns empty outputs under NumPy {np.__version__}, which is in "
            f"{Path(np.__file__).parents[1]}; run: pip install 'numpy<2', or take that folder off PYTHONPATH"
        )
    return f"{platform.python_version()} at {sys.executable}, with NumPy {np.__version__}"


def check_shared_memory() -> str:
    return f"{preflight.check_shared_memory() >> 20} MB free"


def check_temp_folder(*, embedded: bool) -> str:
    """Only the embedded Triton runs a program from there."""
    folder = preflight.check_temp_folder(runs_triton=embedded)
    preflight.check_system_temp()
    return f"{folder}, {shutil.disk_usage(folder).free >> 20} MB free"


def check_driver() -> str:
    """Asks libcuda rather than nvidia-smi, because that is what the frameworks load."""
    version = ctypes.c_int()
    _call_driver("cuDriverGetVersion", ctypes.byref(version))
    cuda = f"CUDA {version.value // 1000}.{version.value % 1000 // 10}"
    if version.value < _MIN_CUDA:
        raise UserError(f"it supports only {cuda}, and the frameworks need CUDA 12; install driver 575 or newer")
    _call_driver("cuInit", 0)
    release = re.search(r"[0-9]{3}\.[0-9.]+", _KERNEL_MODULE.read_text()) if _KERNEL_MODULE.exists() else None
    return f"{release[0] if release else 'an unknown release'}, for up to {cuda}"


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    memory_bytes: int
    capability: tuple[int, int]

    def __str__(self) -> str:
        major, minor = self.capability
        return f"{self.index}: {self.name}, {self.memory_bytes >> 20} MB, compute capability {major}.{minor}"


def check_gpus() -> str:
    gpus = list_gpus()  # With none, cuInit has already failed.
    for gpu in gpus:
        if gpu.capability < _MIN_CAPABILITY:
            raise UserError(f"{gpu}, and 7.5 is needed; use a T4 or newer, or hide this one with CUDA_VISIBLE_DEVICES")
    return "; ".join(map(str, gpus))


def list_gpus() -> list[Gpu]:
    count = ctypes.c_int()
    _call_driver("cuInit", 0)
    _call_driver("cuDeviceGetCount", ctypes.byref(count))
    return [_describe_gpu(index) for index in range(count.value)]


def _describe_gpu(index: int) -> Gpu:
    device, major, minor, memory = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    name = ctypes.create_string_buffer(256)
    _call_driver("cuDeviceGet", ctypes.byref(device), index)
    _call_driver("cuDeviceGetName", name, len(name), device)
    _call_driver("cuDeviceTotalMem_v2", ctypes.byref(memory), device)
    _call_driver("cuDeviceGetAttribute", ctypes.byref(major), _CAPABILITY_MAJOR, device)
    _call_driver("cuDeviceGetAttribute", ctypes.byref(minor), _CAPABILITY_MINOR, device)
    return Gpu(index, name.value.decode(), memory.value, (major.value, minor.value))


def _call_driver(function: str, *arguments: Any) -> None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise UserError(f"{error}; install NVIDIA's driver, or {_GIVE_A_GPU}") from None
    if code := getattr(driver, function)(*arguments):
        name = ctypes.c_char_p()
        driver.cuGetErrorName(code, ctypes.byref(name))
        raise UserError(
            f"{function} failed with {(name.value or b'an error').decode()} ({code}); check that nvidia-smi works and "
            f"that CUDA_VISIBLE_DEVICES hides no GPU, reboot after a driver's upgrade, or {_GIVE_A_GPU}"
        )
