"""Finds the file that runs in place of each declared model."""

from __future__ import annotations

import importlib.util
import os
from dataclasses import dataclass
from pathlib import Path

from model_repository_tools.backends.servable.mindspore_api.definition import DeclaredModel, Definition
from model_repository_tools.sources.exports import MODEL_SUFFIXES, is_saved_model
from tritongate_core.errors import UserError


@dataclass(frozen=True)
class Found:
    """One subgraph of a declared model."""

    declared: DeclaredModel
    file: str
    path: Path
    format: str


def find_models(version_folder: Path, definition: Definition) -> list[Found]:
    found = []
    for declared in definition.models.values():
        for file in declared.files:
            try:
                found.append(Found(declared, file, *find_model(version_folder, file)))
            except UserError as error:
                raise UserError(f"{declared.place}: {error}") from None
    return found


def find_model(version_folder: Path, file: str) -> tuple[Path, str]:
    """Return it with its format. An ONNX model or a SavedModel of the same stem comes before a MindIR file."""
    servable = version_folder.parent
    declared = Path(os.path.normpath(version_folder / file.replace("\\", "/")))
    if not declared.is_relative_to(servable) or declared == servable:
        raise UserError(f"{file} lies outside the servable; put it in the version's folder, and declare it by name")
    stem = declared.stem if declared.name.lower().endswith(MODEL_SUFFIXES) else declared.name
    beside = sorted(declared.parent.iterdir()) if declared.parent.is_dir() else []
    for name in (declared.name, f"{stem}.onnx", f"{stem}.savedmodel", stem):
        for path in sorted((p for p in beside if p.name.lower() == name.lower()), key=lambda p: p.name != name):
            if path.is_file() and path.suffix.lower() == ".onnx":
                return path, "onnx"
            if is_saved_model(path):
                return path, "savedmodel"
    shown = declared.relative_to(servable.parent)
    onnx = shown.with_name(f"{stem}.onnx")
    if not declared.is_file():
        raise UserError(f"there is no {shown}, nor {onnx.name} or a SavedModel folder {stem} beside it; add one")
    if declared.suffix.lower() in (".om", ".ms"):
        raise UserError(f"{shown} was compiled for Ascend or MindSpore Lite; export its network as {onnx}")
    if importlib.util.find_spec("mindspore") is None:
        raise UserError(
            f"{shown} needs MindSpore, which is not installed. Either convert it with the MindSpore that wrote it, as "
            f"in 2.0: mindspore.convert_model({str(shown)!r}, {str(onnx)!r}, 'ONNX'), or run it as it is: "
            "pip install '.[mindir]'"
        )
    return declared, "mindir"
