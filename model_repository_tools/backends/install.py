"""Puts these backends into a Triton backend directory."""

from __future__ import annotations

import shutil
from pathlib import Path

BACKENDS = ("tensorflow", "onnxruntime")


def install(backend_directory: Path) -> None:
    """Add each backend that the directory lacks. Files are copied, as Triton refuses links there."""
    here = Path(__file__).parent
    for name in BACKENDS:
        target = backend_directory / name
        if not target.exists():
            shutil.copytree(here, target / "tritongate_backends", ignore=shutil.ignore_patterns("__pycache__"))
            shutil.copyfile(here / "entry.py", target / "model.py")
