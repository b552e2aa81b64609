"""Puts these backends into a Triton backend directory."""

from __future__ import annotations

import argparse
import shutil
from pathlib import Path

BACKENDS = ("tensorflow", "onnxruntime", "mindir", "servable")


def install(backend_directory: Path) -> None:
    """Add each backend that the directory lacks. Files are copied, as Triton refuses links there."""
    here = Path(__file__).parent
    for name in BACKENDS:
        target = backend_directory / name
        if not target.exists():
            shutil.copytree(here, target / "tritongate_backends", ignore=shutil.ignore_patterns("__pycache__"))
            shutil.copyfile(here / "entry.py", target / "model.py")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="such as /opt/tritonserver/backends")
    directory = parser.parse_args().directory
    if not (directory / "python").is_dir():
        parser.error(f"{directory} holds no `python` backend, which ours run on; name Triton's backend directory")
    install(directory)
