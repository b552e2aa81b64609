"""Finds the files that a version of a servable needs wherever it runs. Its code is read here, but never run."""

from __future__ import annotations

import ast
import importlib.util
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

from model_repository_tools.backends.servable.mindspore_api.definition import CONFIG_FILE
from model_repository_tools.sources.archives import Allowance
from model_repository_tools.sources.exports import MODEL_SUFFIXES, Export, is_saved_model, servable_versions

_LEFT_BEHIND = {"__pycache__", "__MACOSX", ".git", ".DS_Store", "serving_logs", "unix_socket_files"}
_NOT_CODE = ("pyvenv.cfg", "tritongate.json")  # These mark a virtual environment, and a model that we built.


def find_files(export: Export, limit: int) -> dict[str, Path]:
    """The servable's files and empty folders, and the modules beside it that it imports, by their path from there."""
    folder = export.path.parent
    files = {f"{export.name}/{path.relative_to(folder)}": path for path in _walk(folder, export.version)}
    unread, seen = list(files.values()), {export.name, folder.name}
    while unread:
        for name in _imports(unread.pop()) - seen:
            seen.add(name)
            found = _sibling(folder.parent, name)
            files |= {str(path.relative_to(folder.parent)): path for path in found}
            unread += found
    Allowance(limit).check(sum(path.stat().st_size for path in files.values()))
    return dict(sorted(files.items()))


def _walk(root: Path, version: int | None) -> Iterator[Path]:
    """Of other versions, only the models stay behind: the code may read a vocabulary from any version's folder."""
    versions = servable_versions(root) if (root / CONFIG_FILE).is_file() else {}
    others = {path for number, path in versions.items() if number != version}

    def visit(folder: Path, above: frozenset[str], *, models: bool) -> Iterator[Path]:
        for path in sorted(folder.iterdir()):
            if path.name in _LEFT_BEHIND or path.name.endswith(".tritongate-staging"):
                continue
            if path.is_file() and (models or not path.name.lower().removesuffix(".data").endswith(MODEL_SUFFIXES)):
                yield path
            elif path.is_dir() and not any(path.iterdir()):
                if path not in versions.values():
                    yield path  # The code may write there.
            elif path.is_dir() and (real := os.path.realpath(path)) not in above:
                foreign = any((path / name).exists() for name in _NOT_CODE)
                if not foreign and (models or not is_saved_model(path)):
                    yield from visit(path, above | {real}, models=models and path not in others)

    return visit(root, frozenset([os.path.realpath(root)]), models=True)


def _imports(path: Path) -> set[str]:
    """The top-level modules that a file names, inside its functions too."""
    if path.suffix != ".py" or path.is_dir():
        return set()
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError, RecursionError):
        return set()  # If it is ever imported, that will say what is wrong.
    names = []
    for node in ast.walk(tree):
        match node:
            case ast.Import(aliases):
                names += [alias.name for alias in aliases]
            case ast.ImportFrom(str(module), level=0):
                names.append(module)
            case ast.Call(
                ast.Attribute(attr="import_module") | ast.Name("import_module" | "__import__"),
                [ast.Constant(str(module)), *_],
            ):
                names.append(module)
    return {top for name in names if (top := name.partition(".")[0]).isidentifier()}


def _sibling(directory: Path, name: str) -> list[Path]:
    """MindSpore Serving puts the directory last on the path, so what is installed comes first."""
    modules = [path for path in (directory / f"{name}.py", *directory.glob(f"{name}.*so")) if path.is_file()]
    package = directory / name
    if not (modules or package.is_dir()) or name.startswith(("__", "mindspore_serving")):
        return []
    installed = importlib.util.find_spec(name)
    if installed and installed.origin and not Path(installed.origin).is_relative_to(directory / name):
        return [path for path in modules if str(path) == installed.origin]
    return [*modules, *(_walk(package, None) if package.is_dir() else ())]
