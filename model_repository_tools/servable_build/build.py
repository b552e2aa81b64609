"""Copies a version of a servable, and has child processes build it from that copy."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from pathlib import Path

from model_repository_tools.backends.servable.binding import DIRECTORY
from model_repository_tools.backends.servable.mindspore_api.definition import CONFIG_FILE, Definition
from model_repository_tools.formats.child import ChildDiedError, FrameworkProcess
from model_repository_tools.planning.report import ModelReport
from model_repository_tools.servable_build import description, version
from model_repository_tools.servable_build.declared import find_models
from model_repository_tools.sources.exports import Export, servable_versions
from model_repository_tools.sources.service import ServiceConfig
from tritongate_core.errors import UserError
from tritongate_core.files import copy_file, list_files

# MindSpore's messages were generated long ago, and load only under this. It must be set before protobuf is imported.
_FOR_MINDSPORE = {"PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION": "python"}


def make_models(
    child: FrameworkProcess,
    service: ServiceConfig,
    export: Export,
    files: Mapping[str, Path],
    scratch: Path,
    target: Path,
) -> list[ModelReport]:
    """What works from the copy works in Triton: a file that is missing there is missed here."""
    directory = scratch / DIRECTORY
    original = servable_versions(export.path.parent).get(export.version)
    folder = directory / export.name / (original.name if original else str(export.version))
    empty = [folder, *(directory / name for name, path in files.items() if path.is_dir())]
    for path in empty:
        path.mkdir(parents=True, exist_ok=True)
    for name, path in files.items():
        if path.is_file():
            copy_file(path, directory / name)
    definition = _describe(directory, export.name)
    for path in list_files(directory):
        if str(path.relative_to(directory)) not in files:
            path.unlink()  # The import wrote it, and will again in each worker.
    found = find_models(folder, definition)
    with contextlib.ExitStack() as stack:
        if any(model.format == "mindir" for model in found):
            child = FrameworkProcess(_FOR_MINDSPORE)
            stack.callback(child.stop)
        reports = child.call(version.make_models, service, export.version, definition, found, folder, target)
    for path in empty:
        (target / reports[0].name / "1" / path.relative_to(scratch)).mkdir(parents=True, exist_ok=True)
    return reports


def _describe(directory: Path, name: str) -> Definition:
    importer = FrameworkProcess()
    try:
        return importer.call(description.describe, directory, name)
    except ChildDiedError as error:
        raise UserError(f"the process that imported {CONFIG_FILE} {error.how}; check what that file runs") from None
    finally:
        importer.stop()
