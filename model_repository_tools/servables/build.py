"""Copies a version of a servable, and has child processes build it from that copy."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from model_repository_tools.backends.servable.binding import DIRECTORY
from model_repository_tools.backends.servable.definition import CONFIG_FILE
from model_repository_tools.child import Child
from model_repository_tools.errors import UserError
from model_repository_tools.files import copy_file, list_files
from model_repository_tools.report import Report
from model_repository_tools.servables import description, version
from model_repository_tools.sources.exports import Export, servable_versions
from model_repository_tools.sources.service import Service


def make_models(
    child: Child, service: Service, export: Export, files: Mapping[str, Path], scratch: Path, target: Path
) -> list[Report]:
    """What works from the copy works in Triton: a file that is missing there is missed here."""
    directory = scratch / DIRECTORY
    for name, path in files.items():
        copy_file(path, directory / name)
    original = servable_versions(export.path.parent).get(export.version)
    folder = directory / export.name / (original.name if original else str(export.version))
    folder.mkdir(exist_ok=True)
    importer = Child()
    try:
        definition = importer.call(description.describe, directory, export.name)
    except UserError as error:
        if str(error).startswith("the process"):
            raise UserError(f"importing {CONFIG_FILE} ended Python: {str(error).rpartition('; ')[0]}") from None
        raise
    finally:
        importer.stop()
    for path in list_files(directory):
        if str(path.relative_to(directory)) not in files:
            path.unlink()  # The import wrote it, and will again in each worker.
    return child.call(version.make_models, service, export.version, definition, folder, target)
