"""Builds one version of a service, unless it is unchanged: copy its source, open it, plan its models, write them."""

from collections.abc import Mapping
from pathlib import Path

from model_repository_tools.formats.child import FrameworkProcess
from model_repository_tools.formats.export import export_files, open_export
from model_repository_tools.planning.analysis import read_sample_file
from model_repository_tools.planning.plan import plan_version
from model_repository_tools.planning.report import ModelReport
from model_repository_tools.release_check.gate import ReleaseGate
from model_repository_tools.release_check.replay import gives_nan
from model_repository_tools.repository.fingerprint import fingerprint_version, version_settings
from model_repository_tools.repository.model_folder import write_model
from model_repository_tools.repository.source_copy import VersionSource, copied, with_private_modes
from model_repository_tools.repository.versions import BuiltVersion
from model_repository_tools.repository.writer import RepositoryWriter
from model_repository_tools.servable_build.contents import find_files
from model_repository_tools.servable_build.version import build_servable
from model_repository_tools.sources.exports import Export
from model_repository_tools.sources.service import ServiceConfig


class BuildCache:
    """What a caller remembers of a service, beyond the repository. This one remembers nothing."""

    downloads: Path | None = None
    """A folder that keeps the service's downloads from one build to the next."""

    def export_files(self, child: FrameworkProcess, export: Export) -> dict[str, Path]:
        return export_files(child, export.format, export.path)

    def restore(self, fingerprint: str) -> None:
        """Put the models with this fingerprint back into the repository, if they were kept."""

    def recent_requests(self) -> list[Path]:
        """Recordings of real requests to the service, for the release check."""
        return []


class VersionBuilder:
    """Stages the versions of one service, each at most once."""

    def __init__(
        self, service: ServiceConfig, writer: RepositoryWriter, child: FrameworkProcess, limit: int, cache: BuildCache
    ) -> None:
        self._service = service
        self._writer = writer
        self._child = child
        self._limit = limit
        self._cache = cache
        self._staging = writer.stage()
        self._built: dict[int, BuiltVersion] = {}

    def build(self, export: Export, sample_file: Path | None, gate: ReleaseGate) -> BuiltVersion | None:
        """None if the version was held before, and still is."""
        if export.version not in self._built:
            source = VersionSource(export, self._list_files(export), sample_file)
            source = with_private_modes(source, self._service, self._writer.repository)
            fingerprint = fingerprint_version(self._service, source)
            if gate.still_holds(export.version, fingerprint.export):
                return None
            self._built[export.version] = self._find_unchanged(str(fingerprint)) or self._stage(source)
        return self._built[export.version]

    def _list_files(self, export: Export) -> Mapping[str, Path]:
        return find_files(export, self._limit) if export.is_servable else self._cache.export_files(self._child, export)

    def _find_unchanged(self, fingerprint: str) -> BuiltVersion | None:
        self._cache.restore(fingerprint)
        return self._writer.unchanged(self._service.name, fingerprint)

    def _stage(self, source: VersionSource) -> BuiltVersion:
        export, child, staging = source.export, self._child, self._staging

        def list_again() -> Mapping[str, Path]:
            """Only a folder can gain a file unnoticed: a model's file changes if it names another."""
            return self._list_files(export) if export.is_servable or export.path.is_dir() else source.files

        with (
            self._writer.scratch_folder() as folder,
            self._writer.scratch_folder() as scratch,
            copied(source, list_again, folder) as copy,
        ):
            fingerprint = fingerprint_version(self._service, copy)
            settings, build_id, nan = version_settings(self._service, copy.export), fingerprint.model[:16], False
            with child.isolated_if_needed(settings, copy.files.values()):
                if export.is_servable:
                    reports = build_servable(child, settings, export, copy.files, build_id, scratch, staging)
                else:
                    reports, nan = child.call(_build_export, settings, copy, build_id, scratch, staging)
        return BuiltVersion(str(fingerprint), reports, staging, is_staged=True, gives_nan=nan)


def _build_export(
    service: ServiceConfig, source: VersionSource, build_id: str, scratch: Path, staging: Path
) -> tuple[list[ModelReport], bool]:
    """Runs in the child process, because it loads the model. Also returns whether the user's requests give NaN."""
    export = source.export
    opened = open_export(export.format, export.path, service, scratch)
    samples = read_sample_file(service, opened, source.sample_file)
    plans = plan_version(service, export.version, opened, samples, build_id)
    for plan in plans:
        write_model(plan, staging, samples.path)
    return [plan.report for plan in plans], gives_nan(opened.signatures, samples.requests)
