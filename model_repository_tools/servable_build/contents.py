"""Finds and copies the files that a version of a servable needs: its folder, and what its code uses around that.

The copy keeps their places relative to each other, so that a path which the code builds from `__file__` still holds.
"""

import ast
import glob
import importlib.util
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

from model_repository_tools.backends.servable.mindspore_api.definition import CONFIG_FILE
from model_repository_tools.repository.writer import RECORD
from model_repository_tools.servable_build.declared import MODEL_SUFFIXES
from model_repository_tools.servable_build.references import UNKNOWN, PathFinder, Use, imports, parse
from model_repository_tools.sources.archives import check_size
from model_repository_tools.sources.exports import Export, servable_versions
from tritongate_core.errors import UserError
from tritongate_core.files import STAGING_SUFFIX, link_file, list_files, walk
from tritongate_core.model_formats import recognise

_IGNORED_NAMES = {"__pycache__", "__MACOSX", ".git", ".DS_Store", "serving_logs", "unix_socket_files"}
_IGNORED_FOLDER_MARKERS = ("pyvenv.cfg", RECORD)  # A virtual environment, and a model that we built.


def find_files(export: Export, limit: int) -> dict[str, Path]:
    """The files and empty folders, by path from the lowest folder that holds them all and the servable's own folder."""
    folder = Path(os.path.abspath(export.path.parent))
    own = list(_walk(folder, export.version))
    outside = _find_outside(folder, own, {export.name, folder.name})
    root = Path(os.path.commonpath([folder.parent, *(path.parent for path in outside)]))
    own_name = folder.parent.relative_to(root) / export.name
    files = {str(own_name / path.relative_to(folder)): path for path in own}
    files |= {str(path.relative_to(root)): path for path in outside}
    check_size(sum(path.stat().st_size for path in files.values()), limit)
    return dict(sorted(files.items()))


def find_parent(export: Export, names: Collection[str]) -> Path:
    """Where the servable's parent folder is among the names that `find_files` gave."""
    parts = Path(os.path.abspath(export.path.parent)).parent.parts
    endings = (Path(*parts[start:]) for start in range(1, len(parts) + 1))
    return next(parent for parent in endings if str(parent / export.name / CONFIG_FILE) in names)


def copy_files(export: Export, files: Mapping[str, Path], directory: Path) -> tuple[Path, list[Path]]:
    """Return the copy's version folder, and the folders that must exist even if empty.

    `files` are the build's own snapshot of what `find_files` found, so hard links to them are enough.
    """
    original = servable_versions(export.path.parent).get(export.version)
    servable = directory / find_parent(export, files) / export.name
    version_folder = servable / (original.name if original else str(export.version))
    folders = [version_folder, *(directory / name for name, path in files.items() if path.is_dir())]
    for folder in folders:
        folder.mkdir(parents=True, exist_ok=True)
    for name, path in files.items():
        if path.is_file():
            link_file(path, directory / name)
    return version_folder, folders


def remove_other_files(directory: Path, files: Mapping[str, Path]) -> None:
    for path in list_files(directory):
        if str(path.relative_to(directory)) not in files:
            path.unlink()


def _walk(root: Path, version: int | None) -> Iterator[Path]:
    """Skip other versions' models, but not their other files: the code may read a vocabulary from any version."""
    versions = servable_versions(root) if (root / CONFIG_FILE).is_file() else {}
    others = {path for number, path in versions.items() if number != version}

    def is_wanted(path: Path) -> bool:
        name = path.name
        if name in _IGNORED_NAMES or name.endswith(STAGING_SUFFIX):
            return False
        if path.is_dir() and any((path / marker).exists() for marker in _IGNORED_FOLDER_MARKERS):
            return False
        is_model = recognise(path) if path.is_dir() else name.lower().removesuffix(".data").endswith(MODEL_SUFFIXES)
        return not (is_model and others.intersection(path.parents))

    for path in walk(root, is_wanted):
        # The code may write into an empty folder.
        if path.is_file() or (path.is_dir() and path not in versions.values() and not any(path.iterdir())):
            yield path


def _find_outside(folder: Path, own: Iterable[Path], own_names: Collection[str]) -> set[Path]:
    """Read the code until nothing more is found, since a module that is found may use further modules and files."""
    trees: dict[Path, ast.Module] = {}
    modules: set[Path] = set()
    finder = PathFinder(folder.parent)
    while unread := [path for path in (*own, *sorted(modules)) if _is_code(path) and path not in trees]:
        trees |= {path: parse(path) for path in unread}
        imported = {path: set(imports(tree)) for path, tree in trees.items()}
        finder.read([(path, trees[path]) for path in _reachable(folder / CONFIG_FILE, imported)])
        searched = [path for path, uses in finder.paths.items() if Use.SEARCH in uses and path.is_dir()]
        for name in {name.partition(".")[0] for names in imported.values() for name in names}:
            beside = [] if name in own_names else _module(folder.parent, name)
            if beside and not _is_installed(name, folder.parent):
                modules.update(beside)
            modules.update(path for directory in searched for path in _module(directory, name))
    data = (file for path, uses in finder.paths.items() for file in _used(path, uses, folder, finder.literals))
    return {path for path in (*modules, *data) if not _is_around(path, folder)}


def _is_code(path: Path) -> bool:
    return path.suffix == ".py" and path.is_file()


def _reachable(config: Path, imported: Mapping[Path, Collection[str]]) -> list[Path]:
    """The modules that serving may run. A script for training or testing may lie among them, and names other data."""
    found, words = [config], set[str]()
    for module in found:
        words.update(word for name in imported[module] for word in name.split("."))
        named = (path for path in imported if (path.parent.name if path.stem == "__init__" else path.stem) in words)
        found += [path for path in named if path not in found]
    return found


def _is_installed(name: str, directory: Path) -> bool:
    """As in MindSpore Serving, an installed module takes precedence over one beside the servable."""
    origin = getattr(importlib.util.find_spec(name), "origin", None)
    return bool(origin and not (origin == f"{directory / name}.py" or Path(origin).is_relative_to(directory / name)))


def _module(directory: Path, name: str) -> list[Path]:
    """The files of the module or package `name` in `directory`."""
    if not name.isidentifier() or name.startswith(("__", "mindspore_serving")):
        return []
    files = [path for path in (directory / f"{name}.py", *directory.glob(f"{name}.*so")) if path.is_file()]
    return [*files, *(_walk(directory / name, None) if (directory / name).is_dir() else ())]


def _used(path: Path, uses: Collection[Use], folder: Path, literals: Iterable[str]) -> Iterator[Path]:
    """What a copy needs for these uses of a path, which may have unknown parts. Raises UserError if that is lacking."""
    if path.is_relative_to(folder):
        return
    needs_contents = Use.READ in uses or Use.OTHER in uses
    if Use.WRITE in uses and not needs_contents:
        path = path.parent
    project = path.parent if path.name == UNKNOWN else path
    if project in folder.parents:  # Never take a whole project along, but only the files in it that the code names.
        named = (Path(os.path.normpath(project / text.lstrip("/"))) for text in literals if needs_contents)
        matches = [file for file in named if os.path.isfile(file)]
    else:
        matches = list(map(Path, glob.glob(glob.escape(str(path)).replace(UNKNOWN, "*"))))
    if (
        not matches
        and Use.READ in uses
        and Use.TEST not in uses
        and Use.WRITE not in uses
        and path not in folder.parents
    ):
        shown = os.path.relpath(path, folder).replace(UNKNOWN, "*")
        raise UserError(
            f"its code reads {shown}, outside the servable's folder, and the build finds no such file to take along. "
            "Build from a source that has it and spell out its name in the code, or move it into the servable's folder"
        )
    for match in matches:
        if not match.is_dir():
            yield match
        elif not _is_around(match, folder):
            yield from _walk(match, None) if needs_contents else [match]


def _is_around(path: Path, folder: Path) -> bool:
    """Whether the path is in the servable's own folder, or is one of the folders that hold that."""
    return path.is_relative_to(folder) or path in folder.parents
