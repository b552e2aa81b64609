"""The steps of a build, in order: fetch, skip the unchanged versions, copy, open, plan and write the rest, commit."""

import dataclasses
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from model_repository_tools.formats.child import FrameworkProcess
from model_repository_tools.formats.export import export_files, open_export
from model_repository_tools.planning.analysis import read_sample_file
from model_repository_tools.planning.plan import check_named_signatures, plan_version
from model_repository_tools.planning.report import ModelReport
from model_repository_tools.repository.fingerprint import Fingerprint, fingerprint_version, version_settings
from model_repository_tools.repository.model_folder import write_model
from model_repository_tools.repository.source_copy import VersionSource, copied
from model_repository_tools.repository.writer import RepositoryWriter, open_repository
from model_repository_tools.servable_build.contents import find_files
from model_repository_tools.servable_build.version import build_servable
from model_repository_tools.sources import locations
from model_repository_tools.sources.exports import Export, fetch_source
from model_repository_tools.sources.service import ServiceConfig
from tritongate_core.errors import NoVersionYetError, TransientError, UserError
from tritongate_core.processes import cuda_environment

_RETRY_PAUSES = (1, 2)  # In seconds.


@dataclass(frozen=True)
class BuiltService:
    service: ServiceConfig
    reports: Sequence[ModelReport]
    changed: bool
    notes: Sequence[str]
    warnings: Sequence[str] = ()
    """About its source. Each report has the warnings about its own model."""


class BuildError(UserError):
    """A service could not be built, and keeps its earlier models."""

    def __init__(
        self, message: str, causes: Sequence[Exception] = (), failed: Mapping[int, Path] | None = None
    ) -> None:
        super().__init__(message)
        self.is_transient = any(isinstance(cause, TransientError) for cause in causes)
        self.lacks_version = any(isinstance(cause, NoVersionYetError) for cause in causes)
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
            pauses = list(_RETRY_PAUSES)
            while True:
                outcome = ServiceBuild(service, writer, child, size_limit, BuildCache()).run()
                if not (isinstance(outcome, BuildError) and outcome.is_transient and pauses):
                    break
                time.sleep(pauses.pop(0))
            yield outcome


@dataclass(frozen=True)
class _Version:
    fingerprint: Fingerprint
    reports: Sequence[ModelReport]
    is_staged: bool
    """If not, its models are in the repository already."""


class ServiceBuild:
    """One attempt to bring a service's models in the repository up to date."""

    def __init__(
        self,
        service: ServiceConfig,
        writer: RepositoryWriter,
        child: FrameworkProcess,
        size_limit: int,
        cache: BuildCache,
    ) -> None:
        self._service = service
        self._writer = writer
        self._child = child
        self._size_limit = size_limit
        self._cache = cache
        self._title = f"{service.name} ({locations.redacted(service.location)})"

    def run(self, left_out: Collection[int] = (), oldest: int = 0) -> BuiltService | BuildError:
        """Build as if the versions `left_out` were absent, unless the newest would then be older than `oldest`."""
        try:
            with tempfile.TemporaryDirectory(prefix="tritongate-") as downloads:
                return self._build_versions(Path(downloads), frozenset(left_out), oldest)
        except BuildError as error:
            return error
        except (UserError, OSError) as error:
            remedy = "; check the files' permissions and the free space" if isinstance(error, OSError) else ""
            return BuildError(f"{self._title}: {error}{remedy}", [error])

    def _build_versions(self, downloads: Path, left_out: frozenset[int], oldest: int) -> BuiltService:
        service = dataclasses.replace(
            self._service, versions=dataclasses.replace(self._service.versions, skipped=left_out)
        )
        exports, sample_file, warnings = fetch_source(service, downloads, self._size_limit)
        if exports[-1].version < oldest:
            raise NoVersionYetError(f"it has no good version from {oldest} on")
        self._staging = self._writer.stage()
        versions, errors = [], {}
        for export in exports:
            try:
                versions.append(self._build_version(export, sample_file))
            except UserError as error:
                errors[export] = error
        if errors:
            texts = (f"version {one.version}: " * (len(exports) > 1) + str(error) for one, error in errors.items())
            failed = {export.version: export.path for export in errors}
            raise BuildError(f"{self._title}: " + "\n  ".join(texts), list(errors.values()), failed)
        return self._commit(versions, warnings)

    def _build_version(self, export: Export, sample_file: Path | None) -> _Version:
        source = VersionSource(export, self._list_files(export), sample_file)
        if unchanged := self._find_unchanged(fingerprint_version(self._service, source)):
            return unchanged

        def list_again() -> Mapping[str, Path]:
            """Only a folder can gain a file unnoticed: a model's file changes if it names another."""
            return self._list_files(export) if export.is_servable or export.path.is_dir() else source.files

        with (
            self._writer.scratch_folder() as folder,
            self._writer.scratch_folder() as scratch,
            copied(source, list_again, folder) as copy,
        ):
            fingerprint = fingerprint_version(self._service, copy)
            settings, build_id, child = (
                version_settings(self._service, copy.export),
                fingerprint.model[:16],
                self._child,
            )
            with child.isolated_if_needed(settings, copy.files.values()):
                if export.is_servable:
                    reports = build_servable(child, settings, export, copy.files, build_id, scratch, self._staging)
                else:
                    reports = child.call(_build_export, settings, copy, build_id, scratch, self._staging)
        return _Version(fingerprint, reports, is_staged=True)

    def _list_files(self, export: Export) -> Mapping[str, Path]:
        if export.is_servable:
            return find_files(export, self._size_limit)
        return self._cache.export_files(self._child, export)

    def _find_unchanged(self, fingerprint: Fingerprint) -> _Version | None:
        self._cache.restore(str(fingerprint))
        reports = self._writer.unchanged(self._service.name, str(fingerprint))
        return _Version(fingerprint, reports, is_staged=False) if reports else None

    def _commit(self, versions: Sequence[_Version], warnings: Sequence[str]) -> BuiltService:
        service, reports = self._service, [report for version in versions for report in version.reports]
        check_named_signatures(service, reports)
        staged = [(str(one.fingerprint), report) for one in versions if one.is_staged for report in one.reports]
        kept = [report for one in versions if not one.is_staged for report in one.reports]
        removed = self._writer.commit(service.name, staged, kept)
        notes = [f"removed {name}, which these settings no longer ask for" for name in removed]
        return BuiltService(service, reports, bool(staged or removed), [*service.notes, *notes], warnings)


def named_versions(service: ServiceConfig) -> set[int]:
    return {*service.versions.named, *service.labels.values()}


def _build_export(
    service: ServiceConfig, source: VersionSource, build_id: str, scratch: Path, staging: Path
) -> list[ModelReport]:
    """Runs in the child process, because it loads the model."""
    export = source.export
    opened = open_export(export.format, export.path, service, scratch)
    samples = read_sample_file(service, opened, source.sample_file)
    plans = plan_version(service, export.version, opened, samples, build_id)
    for plan in plans:
        write_model(plan, staging)
    return [plan.report for plan in plans]
