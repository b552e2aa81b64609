"""Finds and copies the files that a version of a servable needs. Its code is parsed here, but never run."""

import ast
import filecmp
import importlib.util
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path

from model_repository_tools.backends.servable.mindspore_api.definition import CONFIG_FILE
from model_repository_tools.repository.writer import RECORD
from model_repository_tools.servable_build.declared import MODEL_SUFFIXES
from model_repository_tools.sources.archives import SizeBudget
from model_repository_tools.sources.exports import Export, servable_versions
from tritongate_core.files import STAGING_SUFFIX, copy_file, link_file, list_files
from tritongate_core.model_formats import recognise

_IGNORED_NAMES = {"__pycache__", "__MACOSX", ".git", ".DS_Store", "serving_logs", "unix_socket_files"}
_IGNORED_FOLDER_MARKERS = ("pyvenv.cfg", RECORD)  # A virtual environment, and a model that we built.


def find_files(export: Export, limit: int) -> dict[str, Path]:
    """The servable's files and empty folders, and the sibling modules that it imports, by path from its parent."""
    folder = export.path.parent
    files = {f"{export.name}/{path.relative_to(folder)}": path for path in _walk(folder, export.version)}
    unread, seen = list(files.values()), {export.name, folder.name}
    while unread:
        for name in _imports(unread.pop()) - seen:
            seen.add(name)
            found = _sibling_module(folder.parent, name)
            files |= {str(path.relative_to(folder.parent)): path for path in found}
            unread += found
    SizeBudget(limit).check(sum(path.stat().st_size for path in files.values()))
    return dict(sorted(files.items()))


def copy_files(export: Export, files: Mapping[str, Path], directory: Path) -> tuple[Path, list[Path]]:
    """Copy what `find_files` found. Return the copy's version folder, and the folders that must exist even if empty."""
    original = servable_versions(export.path.parent).get(export.version)
    version_folder = directory / export.name / (original.name if original else str(export.version))
    folders = [version_folder, *(directory / name for name, path in files.items() if path.is_dir())]
    for folder in folders:
        folder.mkdir(parents=True, exist_ok=True)
    for name, path in files.items():
        if path.is_file():
            copy_file(path, directory / name)
    return version_folder, folders


def remove_other_files(directory: Path, files: Mapping[str, Path]) -> None:
    for path in list_files(directory):
        if str(path.relative_to(directory)) not in files:
            path.unlink()


def link_duplicates(model: Path, artifact: Path) -> None:
    """The servable keeps its model files, since its code may read them. Hard links keep them from using space twice."""
    for copy in list_files(artifact):
        root = model.parent if model.is_file() else model
        file = model if copy == artifact else root / copy.relative_to(artifact)
        if file.is_file() and filecmp.cmp(file, copy, shallow=False):
            file.unlink()
            link_file(copy, file)


def _walk(root: Path, version: int | None) -> Iterator[Path]:
    """Skip other versions' models, but not their other files: the code may read a vocabulary from any version."""
    versions = servable_versions(root) if (root / CONFIG_FILE).is_file() else {}
    others = {path for number, path in versions.items() if number != version}

    def visit(folder: Path, ancestors: frozenset[str], *, models: bool) -> Iterator[Path]:
        for path in sorted(folder.iterdir()):
            if path.name in _IGNORED_NAMES or path.name.endswith(STAGING_SUFFIX):
                continue
            if path.is_file() and (models or not path.name.lower().removesuffix(".data").endswith(MODEL_SUFFIXES)):
                yield path
            elif path.is_dir() and not any(path.iterdir()):
                if path not in versions.values():
                    yield path  # The code may write there.
            elif path.is_dir() and (real := os.path.realpath(path)) not in ancestors:
                ignored = any((path / name).exists() for name in _IGNORED_FOLDER_MARKERS)
                if not ignored and (models or not recognise(path)):
                    yield from visit(path, ancestors | {real}, models=models and path not in others)

    return visit(root, frozenset([os.path.realpath(root)]), models=True)


def _imports(path: Path) -> set[str]:
    """The top-level modules that a file imports, including inside functions."""
    if path.suffix != ".py" or path.is_dir():
        return set()
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError, RecursionError):
        return set()  # If it is ever imported, the import will report the error.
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


def _sibling_module(directory: Path, name: str) -> list[Path]:
    """The files of the module `name` in `directory`. As in MindSpore Serving, an installed module takes precedence."""
    modules = [path for path in (directory / f"{name}.py", *directory.glob(f"{name}.*so")) if path.is_file()]
    package = directory / name
    if not (modules or package.is_dir()) or name.startswith(("__", "mindspore_serving")):
        return []
    installed = importlib.util.find_spec(name)
    if installed and installed.origin and not Path(installed.origin).is_relative_to(directory / name):
        return [path for path in modules if str(path) == installed.origin]
    return [*modules, *(_walk(package, None) if package.is_dir() else ())]
