"""The steps of a service's build, in order: fetch its versions, build each, check the newest, commit."""

import contextlib
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from model_repository_tools.formats.child import FrameworkProcess
from model_repository_tools.planning.plan import check_named_signatures
from model_repository_tools.planning.report import ModelReport
from model_repository_tools.release_check.check import ReleaseCheck
from model_repository_tools.release_check.gate import ReleaseGate
from model_repository_tools.repository.source_copy import SourceInFluxError
from model_repository_tools.repository.versions import BuiltVersion, default_version
from model_repository_tools.repository.writer import RepositoryWriter, open_repository
from model_repository_tools.sources import locations
from model_repository_tools.sources.exports import Export, fetch_source
from model_repository_tools.sources.service import ServiceConfig
from model_repository_tools.version_build import BuildCache, VersionBuilder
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
        builder = VersionBuilder(service, self.writer, self.child, self.size_limit, self.cache)

        def build_previous(newest: BuiltVersion) -> BuiltVersion | None:
            with contextlib.suppress(UserError):
                exports, sample_file, _ = self._fetch(scratch, [newest.number])
                return builder.build(exports[-1], sample_file, gate) if exports else None
            return None

        while True:  # Each turn but the last holds a version, and the next one chooses among the others.
            held = len(gate.held)
            exports, sample_file, warnings = self._fetch(scratch, gate.held)
            if gate.keeps_live_over(exports[-1].version if exports else None):
                return self._commit(stored, gate, [_KEPT_AS_BUILT])
            if not exports or exports[-1].version < oldest:
                raise NoVersionYetError("it has no other version to serve")
            versions = self._build_all(builder, exports, sample_file, gate)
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

    def _build_all(
        self, builder: VersionBuilder, exports: Sequence[Export], sample_file: Path | None, gate: ReleaseGate
    ) -> list[BuiltVersion]:
        versions, errors = [], {}
        for export in exports:
            try:
                versions.append(builder.build(export, sample_file, gate))
            except UserError as error:
                errors[export] = error
        if errors:
            texts = (f"version {one.version}: " * (len(exports) > 1) + str(error) for one, error in errors.items())
            failed = {export.version: export.path for export in errors}
            raise BuildError(f"{self._title}: " + "\n  ".join(texts), list(errors.values()), failed)
        return list(filter(None, versions))

    def _commit(self, versions: Sequence[BuiltVersion], gate: ReleaseGate, warnings: Sequence[str]) -> BuiltService:
        service, versions = self.service, sorted(versions, key=lambda version: version.number)
        reports = [report for version in versions for report in version.reports]
        check_named_signatures(service, reports)
        staged = [(one.fingerprint, report) for one in versions if one.is_staged for report in one.reports]
        kept = [report for one in versions if not one.is_staged for report in one.reports]
        removed = self.writer.commit(service.name, staged, kept)
        gate.save(versions)
        notes = [*service.notes, *(f"removed {name}, which these settings no longer ask for" for name in removed)]
        changed = bool(staged or removed)
        return BuiltService(service, reports, changed, notes, [*warnings, *gate.warnings], sorted(gate.held))
