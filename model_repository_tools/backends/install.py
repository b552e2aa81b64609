"""Adds Tritongate's backends to a Triton backend directory, or upgrades those that it added earlier."""

import argparse
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import tritongate_core
from tritongate_core.contract.parameters import OUR_RUNTIME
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
    """Return what was done about each backend."""
    return {name: _install_one(backend_directory / name) for name in (*BY_BACKEND, SERVABLE_BACKEND)}


def _install_one(target: Path) -> str:
    """A native backend keeps its name. Ours is then there only under its own, such as tritongate_onnxruntime."""
    present = (target / _PACKAGE).is_dir()
    if (target / OUR_RUNTIME).exists() and not present:
        return "left alone: it is another Python backend"
    if any(target.glob("libtriton_*.so")):
        return "left alone: it is a native backend"
    target.mkdir(exist_ok=True)
    # The new files are written in full first, so that a full disk leaves the old ones whole.
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".tritongate-") as staging:
        staged = Path(staging, "new")
        _write(staged)
        names = sorted(path.name for path in staged.iterdir())
        if present and _digest(staged, names) == _digest(target, names):
            return "already up to date"
        for name in names:
            if (target / name).exists():
                (target / name).rename(Path(staging, name))
            (staged / name).rename(target / name)
    return "upgraded; restart Triton to use it" if present else "installed"


def _write(folder: Path) -> None:
    """Files are copied, because Triton refuses links in a backend's folder."""
    packages = {_PACKAGE: Path(__file__).parent, tritongate_core.__name__: Path(tritongate_core.__file__).parent}
    for name, source in packages.items():
        shutil.copytree(source, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    (folder / OUR_RUNTIME).write_text(_ENTRY)


def _digest(folder: Path, names: Sequence[str]) -> str:
    files = [file for name in names if (folder / name).exists() for file in list_files(folder / name)]
    return digest_files(folder, [file for file in files if "__pycache__" not in file.parts])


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
