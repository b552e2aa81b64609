"""The services that `serve` runs. Builds each when it is due, and tells the reconciler which models are wanted.

All of this runs on the main thread. Triton loads on a thread of its own, while the next service is built.
"""

import dataclasses
import logging
import math
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from gateway.metrics.declared import CONFIGURED, FAILED_UPDATES
from model_repository_tools.sources.service import ServiceConfig
from tritongate.supervisor.fleet.builder import Builder
from tritongate.supervisor.fleet.sources import WatchedSource
from tritongate.supervisor.gateway.config import WorkerConfig
from tritongate.supervisor.process import children
from tritongate.supervisor.triton.incidents import Incidents
from tritongate.supervisor.triton.reconciler import Reconciler
from tritongate.supervisor.triton.repository import ModelFolder
from tritongate.supervisor.triton.states import MAX_QUICK_ATTEMPTS
from tritongate_core.manifest import model_prefix

_log = logging.getLogger(__name__)


@dataclass
class _Member:
    service: ServiceConfig
    source: WatchedSource
    models: Sequence[ModelFolder] = ()
    """Its last good build."""
    build_at: float = 0.0
    """When to build it even if nothing has changed."""
    attempts: int = 0
    """How many builds in a row were cut short."""
    unloadable: frozenset[int] = frozenset()
    """Versions that Triton could not load, and that builds leave out until the source changes."""
    old_version: int | None = None
    """The canary's old side, as of its last build."""
    is_empty: bool = False
    lacks_token: bool = False


class Fleet:
    def __init__(
        self,
        services: Sequence[ServiceConfig],
        builder: Builder,
        reconciler: Reconciler,
        gateway: WorkerConfig,
        incidents: Incidents,
        own_paths: Collection[str],
    ) -> None:
        self._builder = builder
        self._reconciler = reconciler
        self._gateway = gateway
        self._incidents = incidents
        self._own_paths = own_paths
        members = (_Member(service, WatchedSource(service, own_paths)) for service in services)
        quick_first = sorted(members, key=lambda one: (not builder.has_built(one.service), one.source.size()))
        self._members = {member.service.name: member for member in quick_first}
        self._leaving: dict[str, ServiceConfig] = {}
        """Services that an edit removed. They keep their tokens until Triton has unloaded them."""
        self._refused_edit: tuple[_Member, Sequence[ServiceConfig], Sequence[str]] | None = None
        """The service that failed an edit, and that edit, which is tried again when the cause may be gone."""
        self._announce_services()

    def expects_a_model(self) -> bool:
        """Whether a model may yet be served, without anyone having to mend something first."""
        waiting = any(member.is_empty or member.build_at < math.inf for member in self._members.values())
        return waiting or not self._members or self._reconciler.will_retry()

    def follow_changes(self) -> None:
        if self._refused_edit and self._is_due(self._refused_edit[0]):
            self.edit(*self._refused_edit[1:])
        for name, member in self._members.items():
            if self._is_due(member) and self._build(member):
                self._want_models()
            is_building = member.build_at < math.inf and member.attempts < MAX_QUICK_ATTEMPTS
            if not is_building and self._reconciler.is_settled(name) and not self._must_fall_back(member):
                self._gateway.mark_started(name)
        self._builder.release_memory()
        in_triton = {key.service for key in self._reconciler.actual}
        if gone := [name for name in self._leaving if model_prefix(name) not in in_triton]:
            self._leaving = {name: service for name, service in self._leaving.items() if name not in gone}
            self._announce_services()

    def edit(self, services: Sequence[ServiceConfig], tokens: Sequence[str]) -> None:
        """Apply new settings: all of them, or only the tokens if an added or changed service cannot be built."""
        by_name = {service.name: service for service in services}
        for name, member in self._members.items():  # A token that is revoked must not wait for any build.
            if name in by_name and not by_name[name].declared_open:
                member.service = dataclasses.replace(member.service, tokens=by_name[name].tokens)
        self._announce_services(tokens)
        members = {name: member for name, member in self._members.items() if member.service == by_name.get(name)}
        earlier, self._refused_edit = self._refused_edit, None
        for service in (service for service in services if service.name not in members):
            member = earlier[0] if earlier and earlier[0].service is service else self._new_member(service)
            # An added service may wait for its first version, unless it may be the new name of one that is removed.
            may_wait = service.name not in self._members and self._members.keys() <= by_name.keys()
            if not (self._build(member) or (member.is_empty and may_wait)):
                _log.error("the edit is not applied, and every service stays as it was, until %s builds", service.name)
                self._refused_edit = (member, services, tokens)
                return
            members[service.name] = member
        removed = {name: member.service for name, member in self._members.items() if name not in members}
        for name in removed:
            _log.info("Removing %s", name)
            self._builder.remove(name)
        self._members, self._leaving = members, self._leaving | removed
        self._announce_services()
        generation = self._gateway.publish()
        children.wait_until(lambda: self._gateway.workers_hold(generation))  # No service may answer before its tokens.
        self._want_models()
        _log.info("Read the settings again")

    def note_broken_edit(self) -> None:
        """The settings cannot be read. An edit that was refused before is outdated now."""
        self._refused_edit = None
        self._incidents.count(FAILED_UPDATES, "")

    def _new_member(self, service: ServiceConfig) -> _Member:
        earlier = self._members.get(service.name)
        return _Member(service, WatchedSource(service, self._own_paths, earlier.source if earlier else None))

    def _is_due(self, member: _Member) -> bool:
        if member.source.changes.poll():
            member.attempts, member.build_at = 0, 0.0
        if time.monotonic() >= member.build_at:
            member.unloadable = frozenset()
            return True
        if self._must_fall_back(member):
            member.unloadable = member.unloadable.union(model.key.version for model in member.models)
            return True
        got_token = member.lacks_token and self._gateway.has_token_for(member.service)
        return got_token or member.old_version != self._old_version(member)

    def _must_fall_back(self, member: _Member) -> bool:
        """Whether Triton has loaded nothing of the member's build, so that older versions are worth a try."""
        name, untried = member.service.name, {model.key.version for model in member.models} - member.unloadable
        return bool(untried) and self._reconciler.is_settled(name) and not self._served_versions(name)

    def _build(self, member: _Member) -> bool:
        """Return whether the member has a new build."""
        member.build_at, member.old_version = math.inf, self._old_version(member)
        versions = dataclasses.replace(member.service.versions, retained=member.old_version)
        service = dataclasses.replace(member.service, versions=versions)
        member.lacks_token = service.policy.token_required and not self._gateway.has_token_for(service)
        if member.lacks_token:
            _log.error("%s requires a token that its file does not hold; give its token with --token", service.name)
            self._incidents.count(FAILED_UPDATES, service.name)
            return False
        is_last_quick_attempt = member.attempts + 1 >= MAX_QUICK_ATTEMPTS
        served = self._served_versions(service.name)
        build = self._builder.build(service, member.source, served, member.unloadable, hurry=is_last_quick_attempt)
        member.is_empty = build.is_empty
        if not all(error.is_unfinished for error in build.errors):
            self._incidents.count(FAILED_UPDATES, service.name)
        if build.was_cut_short or (member.unloadable and self._reconciler.will_retry(service.name)):
            member.attempts += 1
            member.build_at = time.monotonic() + (pause := children.retry_pause(member.attempts))
            _log.info("%s is built again in %.0f s", service.name, pause)
        else:
            member.attempts = 0
        if served and build.errors and not (build.models or build.was_cut_short):
            _log.info("%s stays as it was, until its source changes again", service.name)
        if not build.models or (member.models and member.source.changes.changed_again()):
            return False  # A source that has changed again may have been half-copied. It is built once it is still.
        member.models = build.models
        return True

    def _old_version(self, member: _Member) -> int | None:
        plan = self._gateway.settings.cutover
        split = plan.services.get(member.service.name) if plan else None
        return split.old_version if split else None

    def _served_versions(self, name: str) -> set[int]:
        return {model.key.version for model in self._reconciler.loaded() if model.service == name}

    def _want_models(self) -> None:
        models = [model for member in self._members.values() for model in member.models]
        self._reconciler.want(models)
        self._incidents.show_holds(self._builder.repository, models)

    def _announce_services(self, tokens: Sequence[str] | None = None) -> None:
        self._incidents.start_counting(self._members)
        self._incidents.set(CONFIGURED, {(name,): 1 for name in self._members})  # Not ready until a worker serves it.
        services = self._leaving | {name: member.service for name, member in self._members.items()}
        checked = [name for name, member in self._members.items() if member.service.release_check]
        self._gateway.set_services(list(services.values()), tokens, release_checked=checked)
