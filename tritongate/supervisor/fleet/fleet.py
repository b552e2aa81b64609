"""The services that `serve` runs. Builds each at start-up, when its source changes, and when its settings do.

All of this runs on the main thread. Triton loads on a thread of its own, while the next service is built.
"""

import dataclasses
import logging
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from model_repository_tools.build import BuiltService
from model_repository_tools.sources.service import ServiceConfig
from tritongate.supervisor.fleet.builder import Build, Builder
from tritongate.supervisor.fleet.sources import WatchedSource
from tritongate.supervisor.gateway.config import WorkerConfig
from tritongate.supervisor.triton.services import LoadOutcome, ServiceRepository, Update
from tritongate_core.manifest import Manifest

_log = logging.getLogger(__name__)
_TOKEN_SPREAD_SECONDS = 1.0  # Twice the interval at which the workers read the tokens.


@dataclass
class _Member:
    service: ServiceConfig
    source: WatchedSource
    served: Mapping[str, Manifest] = field(default_factory=dict)
    """As of the last load, so it may include models that have been unloaded since."""
    versions: Collection[int] = ()
    """Those that it is meant to serve, and does."""
    loading: tuple[Build, Update] | None = None
    lacks_token: bool = False


class Fleet:
    def __init__(
        self,
        builder: Builder,
        triton: ServiceRepository,
        gateway: WorkerConfig,
        show: Callable[[BuiltService], None],
        own_paths: Collection[str],
    ) -> None:
        self._builder = builder
        self._triton = triton
        self._incidents = triton.incidents
        self._gateway = gateway
        self._show = show
        self._own_paths = own_paths
        self._members: dict[str, _Member] = {}
        self._leaving: dict[str, Update] = {}
        self._refused_edit: tuple[_Member, Sequence[ServiceConfig], Sequence[str]] | None = None
        """The service that failed an edit, and that edit, which is tried again when the cause may be gone."""
        self._to_remove: set[str] = set()
        self._awaited: set[str] = set()
        """Added services. They may replace those to remove, which therefore serve on until these have loaded."""
        self._started = False

    @property
    def manifests(self) -> list[Manifest]:
        return [manifest for member in self._members.values() for manifest in member.served.values()]

    def start(self, services: Sequence[ServiceConfig]) -> None:
        """Build every service, those first that are likely to be quick. Each answers once Triton has loaded it."""
        self._members = {one.name: _Member(one, WatchedSource(one.location, self._own_paths)) for one in services}
        self._incidents.expect(self._members)
        members = self._members.values()
        for member in sorted(members, key=lambda one: (not self._builder.has_built(one.service), one.source.size())):
            self._load(member, self._build(member))
            self._collect_loads()
        self._builder.release_memory()

    def finish_start(self) -> bool:
        """Whether every service has loaded, or failed for good."""
        self._collect_loads()
        self._builder.release_memory()
        self._started = not any(member.loading for member in self._members.values())
        return self._started

    def follow_changes(self) -> None:
        self._collect_loads()
        self._awaited = {name for name in self._awaited & self._members.keys() if not self._members[name].served}
        while self._to_remove and not self._awaited:
            name = self._to_remove.pop()
            _log.info("Removing %s", name)
            self._leaving[name] = self._triton.update(name, {})
            self._builder.remove(name)
        for name in [name for name, update in self._leaving.items() if update.finished.is_set()]:
            del self._leaving[name]
            self._gateway.forget_service(name)
        for member in self._members.values():
            if not member.loading and self._needs_build(member):
                build = self._build(member)
                if not build:
                    _log.info("%s stays as it was, until its source changes again", member.service.name)
                elif not member.source.changes.changed_again():  # Or else it may come from a half-copied source.
                    self._load(member, build)
        if self._refused_edit and self._needs_build(self._refused_edit[0], self._refused_edit[2]):
            self.edit(*self._refused_edit[1:])
        self._builder.release_memory()

    def note_broken_edit(self) -> None:
        """The settings cannot be read. An edit that was refused before is outdated now."""
        self._refused_edit = None
        self._incidents.count_failed_update()

    def edit(self, services: Sequence[ServiceConfig], tokens: Sequence[str]) -> None:
        """Apply new settings: all of them, or none if an added or changed service cannot be built."""
        self._refused_edit = None
        builds: list[tuple[_Member, Build]] = []
        for service in services:
            old = self._members.get(service.name)
            if old and _same_models(old.service, service):
                continue
            member = _Member(service, WatchedSource(service.location, self._own_paths))
            if old and old.service.location == service.location:
                member.versions = old.versions
            if not (build := self._build(member, tokens)):
                _log.error("the edit is not applied, and every service stays as it was, until %s builds", service.name)
                self._refused_edit = (member, services, tokens)
                return
            builds.append((member, build))
        removed = [self._members.pop(name).service for name in self._members.keys() - {one.name for one in services}]
        if self._gateway.set_services(services, tokens, leaving=removed) and builds:
            time.sleep(_TOKEN_SPREAD_SECONDS)  # No service may answer before the workers know its tokens.
        for member, build in builds:
            name = member.service.name
            _log.info("%s %s", "Changing" if name in self._members else "Adding", name)
            if removed and name not in self._members:
                self._awaited.add(name)
            self._members[name] = member
            self._to_remove.discard(name)
            self._leaving.pop(name, None)
            self._load(member, build)
        for service in services:
            self._members[service.name].service = service
        self._incidents.expect(self._members)
        self._to_remove.update(service.name for service in removed)
        if self._to_remove and self._awaited:
            waiting, awaited = (", ".join(sorted(names)) for names in (self._to_remove, self._awaited))
            _log.info("Serving %s until Triton has loaded %s", waiting, awaited)
        _log.info("Read the settings again")

    def _needs_build(self, member: _Member, tokens: Sequence[str] | None = None) -> bool:
        got_token = member.lacks_token and self._gateway.has_token_for(member.service, tokens)
        return member.source.changes.poll() or got_token

    def _build(self, member: _Member, tokens: Sequence[str] | None = None) -> Build | None:
        service = member.service
        member.lacks_token = service.policy.token_required and not self._gateway.has_token_for(service, tokens)
        if member.lacks_token:
            _log.error("%s requires a token that its file does not hold; give its token with --token", service.name)
        build = None if member.lacks_token else self._builder.build(service, member.source, member.versions)
        if not build or build.broken:
            self._incidents.count_failed_update(service.name)
        return build

    def _load(self, member: _Member, build: Build | None) -> None:
        name = member.service.name
        if not build:
            self._gateway.mark_started(name)
            return
        if build.built.changed or not member.versions:
            self._show(build.built)
        update = self._triton.update(name, build.models, quiet=not self._started)

        def open_to_callers(loaded: Future[LoadOutcome]) -> None:
            """Runs on Triton's thread, since the main one may be busy with another service's build by then."""
            if loaded.result().served:
                self._gateway.mark_started(name)

        update.loaded.add_done_callback(open_to_callers)
        member.loading = (build, update)

    def _collect_loads(self) -> None:
        for member in self._members.values():
            if member.loading and member.loading[1].loaded.done():
                (build, update), member.loading = member.loading, None
                self._after_load(member, build, update.loaded.result())

    def _after_load(self, member: _Member, build: Build, outcome: LoadOutcome) -> None:
        service, member.served = member.service, outcome.served
        hint = "; on a machine without a GPU, add --device cpu" if service.device == "gpu" else ""
        for name, cause in outcome.failures.items():
            _log.error("%s: Triton could not load %s: %s%s", service.name, name, cause, hint)
        if outcome.failures:
            self._incidents.count_failed_update(service.name)
        versions = {report.name: report.manifest.version for report in build.built.reports}
        failed = {version for name, version in versions.items() if name not in outcome.served}
        member.versions = {one.version for one in outcome.served.values()} if failed else set(versions.values())
        if not outcome.served:
            self._load(member, self._builder.build(service, member.source, (), build.broken | failed))


def _same_models(one: ServiceConfig, other: ServiceConfig) -> bool:
    return dataclasses.replace(one, tokens=other.tokens) == other
