"""Finds the `tritonserver` in NVIDIA's nvidia-pytriton wheel, and checks that it can run here.

Without these checks, each problem would show up as a hang, or as empty outputs with no error.
"""

import functools
import importlib.util
import os
import platform
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tritongate_core.errors import UserError, require_extra

_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_MIN_GLIBC = (2, 35)
_REMEDY = "run Triton elsewhere and use `tritongate serve --triton HOST:PORT`"


@dataclass(frozen=True)
class Installation:
    server: Path
    python_backend: tuple[Path, ...]
    """The files that make up `<backend directory>/python`."""
    libraries: tuple[Path, ...]
    native_backends: tuple[Path, ...]
    """Folders of backends that the wheel lacks, from TRITONGATE_NATIVE_BACKENDS."""


def find() -> Installation:
    _check_platform()
    require_extra("triton", "the embedded Triton", "pytriton", "psutil")
    if int(np.__version__.split(".")[0]) >= 2:
        raise UserError(
            f"the embedded Triton returns empty outputs under NumPy {np.__version__}; run: pip install 'numpy<2'"
        )
    if not shutil.which("bash"):
        raise UserError("the embedded Triton starts each model through bash, which is not on PATH; add its folder")
    spec = importlib.util.find_spec("pytriton")
    assert spec and spec.origin
    package = Path(spec.origin).parent
    root = package / "tritonserver"
    stub = root / "python_backend_stubs" / _PYTHON / "triton_python_backend_stub"
    if not stub.is_file():
        raise UserError(f"the embedded Triton has no backend for Python {_PYTHON}; use Python 3.11 or 3.12")
    backend = root / "backends" / "python"
    files = (backend / "libtriton_python.so", backend / "triton_python_backend_utils.py", stub)
    libraries = (libpython().parent, package.parent / "nvidia_pytriton.libs")
    return Installation(root / "bin" / "tritonserver", files, libraries, find_native_backends())


@functools.cache
def find_native_backends() -> tuple[Path, ...]:
    if not (folder := os.environ.get("TRITONGATE_NATIVE_BACKENDS")):
        return ()
    found = {library.parent for library in Path(folder).absolute().glob("*/libtriton_*.so")}
    if not found:
        raise UserError(
            f"TRITONGATE_NATIVE_BACKENDS: {folder} holds no NAME/libtriton_NAME.so; name a backend directory"
        )
    return tuple(sorted(backend for backend in found if backend.name != "python"))  # That one must match the server.


def libpython() -> Path:
    require_extra("triton", "the embedded Triton", "find_libpython")
    import find_libpython

    for candidate in map(Path, find_libpython.candidate_paths()):
        if candidate.name.startswith("libpython") and candidate.suffix != ".a" and candidate.exists():
            return candidate
    raise UserError(
        f"this Python has no shared library (libpython{_PYTHON}.so.1.0), which Triton and the listener embed; "
        f"install it (apt install libpython{_PYTHON}), or use a Python built with --enable-shared"
    )


def _check_platform() -> None:
    system, machine = platform.system(), platform.machine()
    if (system, machine) != ("Linux", "x86_64"):
        raise UserError(f"the embedded Triton runs only on Linux x86-64, and this is {system} {machine}; {_REMEDY}")
    libc, version = platform.libc_ver()
    if libc != "glibc" or tuple(map(int, version.split(".")[:2])) < _MIN_GLIBC:
        raise UserError(
            "the embedded Triton needs glibc 2.35 or newer (Ubuntu 22.04, Debian 12), and this system has "
            f"{f'{libc} {version}' if libc else 'another C library'}; {_REMEDY}"
        )
