"""Reads what a servable declares, and finds the file that runs for each declared model."""

import dataclasses
import importlib.util
import os
from dataclasses import dataclass
from pathlib import Path

from model_repository_tools.backends.runner import LoadError
from model_repository_tools.backends.servable.deadline import Deadline
from model_repository_tools.backends.servable.loading import load
from model_repository_tools.backends.servable.mindspore_api.definition import CONFIG_FILE, DeclaredModel, Definition
from model_repository_tools.formats.child import ChildDiedError, FrameworkProcess
from tritongate_core.errors import UserError
from tritongate_core.model_formats import FORMATS, MINDIR, STANDALONE, recognise

_MAX_IMPORT_SECONDS = 600
_COMPILED_SUFFIXES = (".om", ".ms")
MODEL_SUFFIXES = (*(model_format.suffix for model_format in FORMATS), *_COMPILED_SUFFIXES)
"""The suffixes of the model files that a servable may declare."""


@dataclass(frozen=True)
class ModelFile:
    """One subgraph of a declared model: the `file` that the servable names, and the export that runs for it."""

    declared: DeclaredModel
    file: str
    path: Path
    format: str


def read_definition(directory: Path, name: str) -> Definition:
    """Import the servable in a process of its own, because that runs the user's code."""
    try:
        with FrameworkProcess() as importer:
            return importer.call(_import_servable, directory, name)
    except ChildDiedError as error:
        raise UserError(f"the process that imported {CONFIG_FILE} {error.how}; check what that file runs") from None


def _import_servable(directory: Path, name: str) -> Definition:
    try:
        with Deadline(_MAX_IMPORT_SECONDS):
            definition = load(directory, name).definition
    except LoadError as error:
        raise UserError(str(error)) from None
    return dataclasses.replace(definition, functions={})  # The user's code must stay in this process.


def find_models(version_folder: Path, definition: Definition) -> list[ModelFile]:
    found = []
    for declared in definition.models.values():
        for file in declared.files:
            try:
                found.append(ModelFile(declared, file, *find_model(version_folder, file)))
            except UserError as error:
                raise UserError(f"{declared.place}: {error}") from None
    return found


def find_model(version_folder: Path, file: str) -> tuple[Path, str]:
    """Return the export and its format's name. A standalone export of the same stem is preferred to a MindIR file."""
    servable = version_folder.parent
    declared = Path(os.path.normpath(version_folder / file.replace("\\", "/")))
    if not declared.is_relative_to(servable) or declared == servable:
        raise UserError(f"{file} lies outside the servable; put it in the version's folder, and declare it by name")
    stem = declared.stem if declared.name.lower().endswith(MODEL_SUFFIXES) else declared.name
    siblings = sorted(declared.parent.iterdir()) if declared.parent.is_dir() else []
    files_first = sorted(STANDALONE, key=lambda model_format: bool(model_format.marker_files))
    for name in (declared.name, *(stem + model_format.suffix for model_format in files_first), stem):
        for path in sorted((p for p in siblings if p.name.lower() == name.lower()), key=lambda p: p.name != name):
            if model_format := recognise(path):
                return path, model_format.name
    shown = declared.relative_to(servable.parent)
    onnx = shown.with_name(f"{stem}.onnx")
    if not declared.is_file():
        raise UserError(f"there is no {shown}, nor {onnx.name} or a SavedModel folder {stem} beside it; add one")
    if declared.suffix.lower() in _COMPILED_SUFFIXES:
        raise UserError(f"{shown} was compiled for Ascend or MindSpore Lite; export its network as {onnx}")
    if not all(map(importlib.util.find_spec, MINDIR.modules)):
        raise UserError(
            f"{shown} needs MindSpore, which is not installed. Either convert it with the MindSpore that wrote it, as "
            f"in 2.0: mindspore.convert_model({str(shown)!r}, {str(onnx)!r}, 'ONNX'), or run it as it is: "
            "pip install '.[mindir]'"
        )
    return declared, MINDIR.name  # MindSpore Serving's own format, whatever the file's suffix.
