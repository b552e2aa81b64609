"""The steps of a service's build, in order: fetch its versions, build each, check the newest, commit.

To build a version that has changed: copy its source, open it, plan its models, and write them to a staging folder.
"""

import contextlib
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from model_repository_tools.formats.child import FrameworkProcess
from model_repository_tools.formats.export import export_files, open_export
from model_repository_tools.planning.analysis import read_sample_file
from model_repository_tools.planning.plan import check_named_signatures, plan_version
from model_repository_tools.planning.report import ModelReport
from model_repository_tools.release_check.check import ReleaseCheck
from model_repository_tools.release_check.gate import ReleaseGate
from model_repository_tools.release_check.replay import gives_nan
from model_repository_tools.repository.fingerprint import fingerprint_version, version_settings
from model_repository_tools.repository.model_folder import write_model
from model_repository_tools.repository.source_copy import SourceInFluxError, VersionSource, copied, with_private_modes
from model_repository_tools.repository.writer import BuiltVersion, RepositoryWriter, default_version, open_repository
from model_repository_tools.servable_build.contents import find_files
from model_repository_tools.servable_build.version import build_servable
from model_repository_tools.sources import locations
from model_repository_tools.sources.exports import Export, fetch_source
from model_repository_tools.sources.service import ServiceConfig
from tritongate_core.errors import NoVersionYetError, TransientError, UserError
from tritongate_core.processes import cuda_environment

_RETRY_PAUSES = (1, 2)  # In seconds.
_KEPT_AS_BUILT = "the current version serves on as it was built, and takes no new settings until the hold ends"


@dataclass(frozen=True)
class BuiltService:
    service: ServiceConfig
    reports: Sequence[ModelReport]
    changed: bool
    notes: Sequence[str]
    warnings: Sequence[str] = ()
    """About its source. Each report has the warnings about its own model."""
    held: Sequence[int] = ()
    """The versions that the release check has left out."""


class BuildError(UserError):
    """A service could not be built, and keeps its earlier models."""

    def __init__(
        self, message: str, causes: Sequence[Exception] = (), failed: Mapping[int, Path] | None = None
    ) -> None:
        super().__init__(message)
        self.is_transient = any(isinstance(cause, TransientError) for cause in causes)
        self.is_unfinished = bool(causes) and all(isinstance(cause, SourceInFluxError) for cause in causes)
        self.lacks_version = any(isinstance(cause, NoVersionYetError) for cause in causes)
        self.failed = failed or {}
        """The exports that could not be built, by version. Empty if the fault is not a version's."""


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
class ServiceBuild:
    """One attempt to bring a service's models in the repository up to date."""

    service: ServiceConfig
    writer: RepositoryWriter
    child: FrameworkProcess
    size_limit: int
    cache: BuildCache
    _built: dict[int, BuiltVersion] = field(default_factory=dict, init=False)
    """Each version is staged at most once."""

    def run(self, oldest: int = 0) -> BuiltService | BuildError:
        """Change nothing if the newest version would be older than `oldest`."""
        try:
            with tempfile.TemporaryDirectory(prefix="tritongate-") as scratch:
                return self._run(Path(scratch), oldest)
        except BuildError as error:
            return error
        except (UserError, OSError) as error:
            remedy = "; check the files' permissions and the free space" if isinstance(error, OSError) else ""
            return BuildError(f"{self._title}: {error}{remedy}", [error])

    @property
    def _title(self) -> str:
        return f"{self.service.name} ({locations.redacted(self.service.location)})"

    def _run(self, scratch: Path, oldest: int) -> BuiltService:
        service, stored = self.service, self.writer.stored(self.service.name)
        gate = ReleaseGate(service, self.writer.repository, stored)
        self.writer.stage()

        def build_previous(newest: BuiltVersion) -> BuiltVersion | None:
            with contextlib.suppress(UserError):
                exports, sample_file, _ = self._fetch(scratch, [newest.number])
                return self._build_version(exports[-1], sample_file, gate) if exports else None
            return None

        while True:  # Each turn but the last holds a version, and the next one chooses among the others.
            held = len(gate.held)
            exports, sample_file, warnings = self._fetch(scratch, gate.held)
            if gate.keeps_live_over(exports[-1].version if exports else None):
                return self._commit(stored, gate, [_KEPT_AS_BUILT])
            if not exports or exports[-1].version < oldest:
                raise NoVersionYetError("it has no other version to serve")
            versions = self._build_all(exports, sample_file, gate)
            if gate.shares_held_code(default_version(versions)):
                return self._commit(stored, gate, [_KEPT_AS_BUILT])
            check = ReleaseCheck(service, self.child, sample_file, self.cache.recent_requests())
            if len(gate.held) == held and not gate.holds(versions, check, build_previous):
                deleted = {service.versions.retained} - {version.number for version in versions}
                return self._commit([*versions, *(one for one in stored if one.number in deleted)], gate, warnings)

    def _fetch(self, scratch: Path, held: Collection[int]) -> tuple[list[Export], Path | None, list[str]]:
        """There are no exports if all versions are `held`."""
        folder, downloads = Path(tempfile.mkdtemp(dir=scratch)), self.cache.downloads or scratch / "downloads"
        try:
            return fetch_source(self.service.without(held), folder, self.size_limit, downloads)
        except NoVersionYetError:
            if not held:
                raise
            return [], None, []

    def _build_all(self, exports: Sequence[Export], sample_file: Path | None, gate: ReleaseGate) -> list[BuiltVersion]:
        versions, errors = [], {}
        for export in exports:
            try:
                versions.append(self._build_version(export, sample_file, gate))
            except UserError as error:
                errors[export] = error
        if errors:
            texts = (f"version {one.version}: " * (len(exports) > 1) + str(error) for one, error in errors.items())
            failed = {export.version: export.path for export in errors}
            raise BuildError(f"{self._title}: " + "\n  ".join(texts), list(errors.values()), failed)
        return list(filter(None, versions))

    def _build_version(self, export: Export, sample_file: Path | None, gate: ReleaseGate) -> BuiltVersion | None:
        """None if the version was held before, and still is."""
        if export.version not in self._built:
            source = VersionSource(export, self._list_files(export), sample_file)
            source = with_private_modes(source, self.service, self.writer.repository)
            fingerprint = fingerprint_version(self.service, source)
            if gate.still_holds(export.version, fingerprint.export):
                return None
            self.cache.restore(str(fingerprint))
            unchanged = self.writer.unchanged(self.service.name, str(fingerprint))
            self._built[export.version] = unchanged or self._stage(source)
        return self._built[export.version]

    def _list_files(self, export: Export) -> Mapping[str, Path]:
        if export.is_servable:
            return find_files(export, self.size_limit)
        return self.cache.export_files(self.child, export)

    def _stage(self, source: VersionSource) -> BuiltVersion:
        export, child, staging = source.export, self.child, self.writer.staging

        def list_again() -> Mapping[str, Path]:
            """Only a folder can gain a file unnoticed: a model's file changes if it names another."""
            return self._list_files(export) if export.is_servable or export.path.is_dir() else source.files

        # Files are hard-linked from these folders into the staged models.
        with (
            tempfile.TemporaryDirectory(prefix=".scratch", dir=staging) as folder,
            tempfile.TemporaryDirectory(prefix=".scratch", dir=staging) as scratch,
            copied(source, list_again, Path(folder)) as copy,
        ):
            fingerprint = fingerprint_version(self.service, copy)
            settings, build_id, nan = version_settings(self.service, copy.export), fingerprint.model[:16], False
            with child.isolated_if_needed(settings, copy.files.values()):
                if export.is_servable:
                    reports = build_servable(child, settings, export, copy.files, build_id, Path(scratch), staging)
                else:
                    reports, nan = child.call(_build_export, settings, copy, build_id, Path(scratch), staging)
        return BuiltVersion(str(fingerprint), reports, staging, is_staged=True, gives_nan=nan)

    def _commit(self, versions: Sequence[BuiltVersion], gate: ReleaseGate, warnings: Sequence[str]) -> BuiltService:
        service, versions = self.service, sorted(versions, key=lambda version: version.number)
        reports = [report for version in versions for report in version.reports]
        check_named_signatures(service, reports)
        removed = self.writer.commit(service.name, versions)
        gate.save(versions)
        notes = [*service.notes, *(f"removed {name}, which these settings no longer ask for" for name in removed)]
        changed = bool(removed) or any(version.is_staged for version in versions)
        return BuiltService(service, reports, changed, notes, [*warnings, *gate.warnings], sorted(gate.held))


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
