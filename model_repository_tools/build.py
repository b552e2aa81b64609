"""The steps of a build, in order: fetch, skip the unchanged versions, open, plan and write the rest, commit."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from model_repository_tools.formats.child import FrameworkProcess
from model_repository_tools.formats.export import export_files, open_export
from model_repository_tools.planning.analysis import read_sample_file
from model_repository_tools.planning.plan import check_named_signatures, plan_version
from model_repository_tools.planning.report import ModelReport
from model_repository_tools.repository.fingerprint import fingerprint_version, version_settings
from model_repository_tools.repository.model_folder import write_model
from model_repository_tools.repository.writer import RepositoryWriter, open_repository
from model_repository_tools.servable_build.contents import find_files
from model_repository_tools.servable_build.version import build_servable
from model_repository_tools.sources import locations
from model_repository_tools.sources.exports import Export, fetch_source
from model_repository_tools.sources.service import ServiceConfig
from tritongate_core.errors import UserError
from tritongate_core.processes import cuda_environment


@dataclass(frozen=True)
class BuiltService:
    service: ServiceConfig
    reports: Sequence[ModelReport]
    changed: bool
    notes: Sequence[str]
    warnings: Sequence[str] = ()
    """About its source. Each report has the warnings about its own model."""


class BuildError(UserError):
    def __init__(self, message: str, failed: Mapping[int, Path] | None = None) -> None:
        super().__init__(message)
        self.failed = failed or {}
        """The exports that could not be built, by version. Empty if the fault is not a version's."""


class BuildCache:
    """What a caller remembers of earlier builds, beyond the repository. This one remembers nothing."""

    def export_files(self, child: FrameworkProcess, export: Export) -> dict[str, Path]:
        return export_files(child, export.format, export.path)

    def restore(self, fingerprint: str) -> None:
        """Put the models with this fingerprint back into the repository, if they were kept."""


def build(services: Sequence[ServiceConfig], repository: Path, size_limit: int) -> Iterator[BuiltService | BuildError]:
    """Yield each service's outcome as soon as it is known."""
    with open_repository(repository) as writer, FrameworkProcess(cuda_environment()) as child:
        for service in services:
            yield build_service(service, writer, child, size_limit, BuildCache())


def build_service(
    service: ServiceConfig, writer: RepositoryWriter, child: FrameworkProcess, size_limit: int, cache: BuildCache
) -> BuiltService | BuildError:
    """A service that fails keeps its earlier models."""
    try:
        with tempfile.TemporaryDirectory(prefix="tritongate-") as downloads:
            return _build_versions(service, writer, child, Path(downloads), size_limit, cache)
    except (UserError, OSError) as error:
        remedy = "; check the files' permissions and the free space" if isinstance(error, OSError) else ""
        failed = error.failed if isinstance(error, BuildError) else None
        return BuildError(f"{service.name} ({locations.redacted(service.location)}): {error}{remedy}", failed)


def _build_versions(
    service: ServiceConfig,
    writer: RepositoryWriter,
    child: FrameworkProcess,
    downloads: Path,
    limit: int,
    cache: BuildCache,
) -> BuiltService:
    exports, sample_file, warnings = fetch_source(service, downloads, limit)
    staging = writer.stage()
    built: list[tuple[str, ModelReport]] = []
    kept: list[ModelReport] = []
    errors, failed = [], {}
    for export in exports:
        try:
            settings = version_settings(service, export)
            files = find_files(export, limit) if export.is_servable else cache.export_files(child, export)
            fingerprint = fingerprint_version(settings, export.version, files, sample_file)
            cache.restore(fingerprint)
            if unchanged := writer.unchanged(service.name, fingerprint):
                kept += unchanged
                continue
            build_id = fingerprint[:16]
            with writer.scratch_folder() as scratch, child.isolated_if_needed(settings, files.values()):
                if export.is_servable:
                    reports = build_servable(child, settings, export, files, build_id, scratch, staging)
                else:
                    reports = child.call(_build_export, settings, export, sample_file, build_id, scratch, staging)
            built += [(fingerprint, report) for report in reports]
        except UserError as error:
            errors.append(f"version {export.version}: {error}" if len(exports) > 1 else str(error))
            failed[export.version] = export.path
    if errors:
        raise BuildError("\n  ".join(errors), failed)
    reports = sorted([*kept, *(report for _, report in built)], key=lambda report: report.manifest.version)
    check_named_signatures(service, reports)
    removed = writer.commit(service.name, built, kept)
    notes = [f"removed {name}, which these settings no longer ask for" for name in removed]
    return BuiltService(service, reports, bool(built or removed), [*service.notes, *notes], warnings)


def _build_export(
    service: ServiceConfig, export: Export, sample_file: Path | None, build_id: str, scratch: Path, staging: Path
) -> list[ModelReport]:
    """Runs in the child process, because it loads the model."""
    opened = open_export(export.format, export.path, service, scratch)
    samples = read_sample_file(service, opened, sample_file)
    plans = plan_version(service, export.version, opened, samples, build_id)
    for plan in plans:
        write_model(plan, staging)
    return [plan.report for plan in plans]
