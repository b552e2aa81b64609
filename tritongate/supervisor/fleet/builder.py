"""Builds one service at a time for `serve`, and falls back from a broken version to the newest good one."""

import dataclasses
import logging
import tempfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from model_repository_tools.build import BuildError, BuiltService, build_service
from model_repository_tools.formats.child import FrameworkProcess
from model_repository_tools.repository.writer import is_being_written, open_repository
from model_repository_tools.sources import locations
from model_repository_tools.sources.exports import fetch_source
from model_repository_tools.sources.service import ServiceConfig, Versions
from tritongate.supervisor.fleet.kept_builds import KeptBuilds
from tritongate.supervisor.fleet.sources import WatchedSource
from tritongate.supervisor.process import children
from tritongate.supervisor.triton.repository import ModelFolder, read_model
from tritongate_core.errors import UserError
from tritongate_core.manifest import model_prefix
from tritongate_core.processes import cuda_environment

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Build:
    built: BuiltService
    models: Mapping[str, ModelFolder]
    broken: frozenset[int]
    """The versions that were left out."""


class Builder:
    def __init__(self, repository: Path, size_limit: int, *, keeps_earlier: bool) -> None:
        self._repository = repository
        self._size_limit = size_limit
        self._keeps_earlier = keeps_earlier
        self._child = FrameworkProcess(cuda_environment())

    def has_built(self, service: ServiceConfig) -> bool:
        return any(self._repository.glob(f"{model_prefix(service.name)}*"))

    def release_memory(self) -> None:
        """Call this after a round of builds, which share one process with the frameworks in it."""
        self._child.stop()

    def build(
        self, service: ServiceConfig, source: WatchedSource, served: Collection[int], broken: Collection[int] = ()
    ) -> Build | None:
        """Log why, and return None, if there is nothing better to serve than the `served` versions.

        `broken` are versions that are already known to fail.
        """
        broken = frozenset(broken)
        try:
            while wanted := self._fall_back(service, served, broken) if broken else service:
                outcome = self._build_once(wanted, source)
                if not isinstance(outcome, BuildError):
                    return Build(*outcome, broken)
                _log.error("%s", outcome)
                if outcome.failed.keys() <= broken:
                    break
                broken = broken.union(outcome.failed)
        except (UserError, OSError) as error:
            _log.error("%s: %s", service.name, error)
        except Exception as error:  # A half-written source can raise anything, and serving must go on.
            _log.error("%s: the build failed (%r)", service.name, error)
        return None

    def remove(self, service: str) -> None:
        """Its kept builds stay, in case it is added again."""
        try:
            with open_repository(self._repository) as writer:
                writer.stage()
                writer.commit(service, (), ())
        except (UserError, OSError) as error:
            _log.warning("%s: its models stay in %s (%s)", service, self._repository, error)

    def _build_once(
        self, service: ServiceConfig, source: WatchedSource
    ) -> tuple[BuiltService, dict[str, ModelFolder]] | BuildError:
        kept = KeptBuilds(self._repository, service.name, source.include)
        if is_being_written(self._repository):
            _log.info("Waiting for the build of %s to end", self._repository)
            children.wait_until(lambda: not is_being_written(self._repository))
        with open_repository(self._repository) as writer:
            built = build_service(service, writer, self._child, self._size_limit, kept)
            if isinstance(built, BuildError):
                return built
            names = [report.name for report in built.reports]
            if self._keeps_earlier:
                try:
                    kept.keep(names, changed=built.changed)
                except OSError as error:
                    _log.warning("%s: this build cannot be kept for a rollback (%s)", service.name, error)
            return built, {name: read_model(self._repository / name) for name in names}

    def _fall_back(
        self, service: ServiceConfig, served: Collection[int], broken: frozenset[int]
    ) -> ServiceConfig | None:
        every_version = dataclasses.replace(service, versions=Versions(latest=None), labels={}, warmup=None)
        with tempfile.TemporaryDirectory(prefix="tritongate-") as downloads:
            exports, _, _ = fetch_source(every_version, Path(downloads), self._size_limit)
        wanted = without_versions(service, [export.version for export in exports], broken, served)
        if wanted:
            # A download or an unpacked archive is gone by now, and its path would mean nothing to the user.
            places = {one.version: one.path for one in exports if one.path.exists()}
            source = locations.redacted(service.location)
            left_out = ", ".join(f"version {number} ({places.get(number, source)})" for number in sorted(broken))
            newest = max(wanted.versions.named)
            _log.warning("%s: cannot serve %s; falling back to version %d", service.name, left_out, newest)
        return wanted


def without_versions(
    service: ServiceConfig, present: Collection[int], broken: frozenset[int], served: Collection[int]
) -> ServiceConfig | None:
    """The service as it would be if the broken versions were absent, or None if that is worse than what is served."""
    good = sorted(set(present) - broken, reverse=True)
    named = {*service.versions.named, *service.labels.values()}
    chosen = named.intersection(good).union(good[: service.versions.latest])
    if not chosen or (served and (broken & named.union(served) or max(chosen) < max(served))):
        return None
    labels = {label: version for label, version in service.labels.items() if version in chosen}
    return dataclasses.replace(service, versions=Versions(0, tuple(sorted(chosen))), labels=labels)
