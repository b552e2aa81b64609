"""Finds the `tritonserver` in NVIDIA's nvidia-pytriton wheel, and checks that it can run here.

Each of these faults would otherwise show as a hang, or as empty answers with no error.
"""

from __future__ import annotations

import importlib.util
import platform
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tritongate_core.errors import UserError, require_extra

_OLDEST_GLIBC = (2, 35)
_ELSEWHERE = "run Triton elsewhere and use `tritongate serve --triton HOST:PORT`"


@dataclass(frozen=True)
class Installation:
    server: Path
    python_backend: tuple[Path, ...]
    """The files that make up `<backend directory>/python`."""
    libraries: tuple[Path, ...]


def find() -> Installation:
    _check_platform()
    require_extra("triton", "the embedded Triton", "pytriton")
    if int(np.__version__.split(".")[0]) >= 2:
        raise UserError(
            f"the embedded Triton returns empty outputs under NumPy {np.__version__}; run: pip install 'numpy<2'"
        )
    spec = importlib.util.find_spec("pytriton")
    assert spec and spec.origin
    package = Path(spec.origin).parent
    root = package / "tritonserver"
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    stub = root / "python_backend_stubs" / python / "triton_python_backend_stub"
    if not stub.is_file():
        raise UserError(f"the embedded Triton has no backend for Python {python}; use Python 3.11 or 3.12")
    backend = root / "backends" / "python"
    files = (backend / "libtriton_python.so", backend / "triton_python_backend_utils.py", stub)
    return Installation(
        root / "bin" / "tritonserver", files, (libpython().parent, package.parent / "nvidia_pytriton.libs")
    )


def libpython() -> Path:
    require_extra("triton", "the embedded Triton", "find_libpython")
    import find_libpython

    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    for candidate in map(Path, find_libpython.candidate_paths()):
        if candidate.name.startswith("libpython") and candidate.suffix != ".a" and candidate.exists():
            return candidate
    raise UserError(
        f"this Python has no shared library (libpython{python}.so.1.0), which Triton and the listener embed; "
        f"install it (apt install libpython{python}), or use a Python built with --enable-shared"
    )


def _check_platform() -> None:
    system, machine = platform.system(), platform.machine()
    if (system, machine) != ("Linux", "x86_64"):
        raise UserError(f"the embedded Triton runs only on Linux x86-64, and this is {system} {machine}; {_ELSEWHERE}")
    libc, version = platform.libc_ver()
    if libc != "glibc" or tuple(map(int, version.split(".")[:2])) < _OLDEST_GLIBC:
        raise UserError(
            "the embedded Triton needs glibc 2.35 or newer (Ubuntu 22.04, Debian 12), and this system has "
            f"{f'{libc} {version}' if libc else 'another C library'}; {_ELSEWHERE}"
        )
