"""Adds Tritongate's backends to a Triton backend directory, or upgrades those that it added earlier."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

import tritongate_core
from tritongate_core.files import digest_files, list_files
from tritongate_core.model_formats import BY_BACKEND, SERVABLE_BACKEND

_PACKAGE = "tritongate_backends"
_ENTRY = f'''"""The file that Triton imports. Written by Tritongate's backend installer."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

from {_PACKAGE}.triton_model import TritonPythonModel
'''


def install(backend_directory: Path) -> dict[str, str]:
    """Return what was done about each backend. One that is not ours, such as a native one, is left alone."""
    return {name: _install_one(backend_directory / name) for name in (*BY_BACKEND, SERVABLE_BACKEND)}


def _install_one(target: Path) -> str:
    present = target.exists()
    if present and not (target / _PACKAGE).is_dir():
        return "left alone: this Triton has its own"
    # The new backend is written in full first, so that a full disk leaves the old one whole.
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".tritongate-") as staging:
        staged = Path(staging, "new")
        _write(staged)
        if present and _digest(staged) == _digest(target):
            return "already up to date"
        if present:
            target.rename(Path(staging, "old"))
        staged.rename(target)
    return "upgraded; restart Triton to use it" if present else "installed"


def _write(folder: Path) -> None:
    """Files are copied, because Triton refuses links in a backend's folder."""
    packages = {_PACKAGE: Path(__file__).parent, tritongate_core.__name__: Path(tritongate_core.__file__).parent}
    for name, source in packages.items():
        shutil.copytree(source, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    (folder / "model.py").write_text(_ENTRY)


def _digest(folder: Path) -> str:
    return digest_files(folder, [file for file in list_files(folder) if "__pycache__" not in file.parts])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="such as /opt/tritonserver/backends")
    directory = parser.parse_args().directory
    if not (directory / "python").is_dir():
        parser.error(f"{directory} holds no `python` backend, which ours run on; name Triton's backend directory")
    try:
        outcomes = install(directory)
    except OSError as error:
        sys.exit(f"cannot write to {directory} ({error.strerror or error}); check its permissions and the free space")
    for name, outcome in outcomes.items():
        print(f"{name}: {outcome}")


if __name__ == "__main__":
    main()
