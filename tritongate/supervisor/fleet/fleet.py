"""The services that `serve` runs: when each is built, and which of its versions stand in for a broken one.

All of this runs on the main thread. Triton loads on a thread of its own, while the next service is built.
"""

import dataclasses
import logging
import math
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from gateway.metrics.counts import Counts
from gateway.metrics.declared import CONFIGURED, FAILED_UPDATES
from model_repository_tools.build import BuildError
from model_repository_tools.sources.service import ServiceConfig
from tritongate.supervisor.fleet.builder import Builder
from tritongate.supervisor.fleet.sources import WatchedSource
from tritongate.supervisor.gateway.config import WorkerConfig
from tritongate.supervisor.process import children
from tritongate.supervisor.triton.reconciler import Reconciler
from tritongate.supervisor.triton.repository import ModelFolder
from tritongate.supervisor.triton.states import MAX_QUICK_ATTEMPTS
from tritongate_core.errors import UserError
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
    """Whether its source has no whole version yet."""
    lacks_token: bool = False


class Fleet:
    def __init__(
        self, builder: Builder, reconciler: Reconciler, gateway: WorkerConfig, own_paths: Collection[str]
    ) -> None:
        """It starts with the gateway's services."""
        self._builder = builder
        self._reconciler = reconciler
        self._gateway = gateway
        self._own_paths = own_paths
        self._counts = Counts(gateway.folder, "supervisor")
        members = (_Member(service, WatchedSource(service, own_paths)) for service in gateway.services.values())
        self._set_members(sorted(members, key=lambda one: (not builder.has_built(one.service), one.source.size())))
        self._unbuilt: _Member | None = None
        """The service for which the latest edit was refused."""

    def expects_a_model(self) -> bool:
        """Whether a model may yet be served, without anyone having to mend something first."""
        waiting = any(member.is_empty or member.build_at < math.inf for member in self._members.values())
        return waiting or not self._members or self._reconciler.will_retry()

    def build_edit(self, services: Sequence[ServiceConfig]) -> list[ModelFolder]:
        """Build the services that are added or changed, and return the models of all. Raises if one does not build."""
        removed = self._members.keys() - {service.name for service in services}
        unbuilt, self._unbuilt, members = self._unbuilt, None, []
        for service in services:
            member = earlier = self._members.get(service.name)
            if not member or dataclasses.replace(member.service, tokens=service.tokens) != service:
                source = WatchedSource(service, self._own_paths, earlier.source if earlier else None)
                member = unbuilt if unbuilt and unbuilt.service is service else _Member(service, source)
                # An added service may wait for its first version, unless it may be the new name of a removed one.
                if not self._build(member) and (earlier or removed or not member.is_empty):
                    self._unbuilt = member
                    raise UserError(
                        f"the edit is not applied, and every service stays as it was, until {service.name} builds"
                    )
            members.append(member)
        for name in sorted(removed):
            _log.info("Removing %s", name)
            self._builder.remove(name)
        self._set_members(members)
        return self._models()

    def may_retry_edit(self) -> bool:
        """Whether the cause for which the latest edit was refused may be gone."""
        return self._unbuilt is not None and self._is_due(self._unbuilt)

    def note_broken_edit(self) -> None:
        """The settings cannot be read. An edit that was refused before is outdated now."""
        self._unbuilt = None
        self._counts.count(FAILED_UPDATES, "")

    def follow_sources(self) -> None:
        for name, member in self._members.items():
            if self._is_due(member) and self._build(member):
                self._reconciler.want(self._models())
            is_building = member.build_at < math.inf and member.attempts < MAX_QUICK_ATTEMPTS
            if not is_building and self._reconciler.is_settled(name) and not self._must_fall_back(member):
                self._gateway.mark_started(name)
        self._builder.release_memory()
        in_triton = {key.service for key in self._reconciler.actual}
        self._gateway.keep_services(lambda name: name in self._members or model_prefix(name) in in_triton)

    def _is_due(self, member: _Member) -> bool:
        if member.source.changes.poll():
            member.attempts, member.build_at = 0, 0.0
        if time.monotonic() >= member.build_at:
            member.unloadable = frozenset()
            return True
        if self._must_fall_back(member):
            member.unloadable = member.unloadable.union(model.key.version for model in member.models)
            return True
        got_token = member.lacks_token and self._gateway.has_token_for(member.service.name)
        return got_token or member.old_version != self._old_version(member)

    def _must_fall_back(self, member: _Member) -> bool:
        """Whether Triton has loaded nothing of the member's build, so that older versions are worth a try."""
        name, untried = member.service.name, {model.key.version for model in member.models} - member.unloadable
        return bool(untried) and self._reconciler.is_settled(name) and not self._served_versions(name)

    def _build(self, member: _Member) -> bool:
        """Return whether the member has a new build."""
        name, errors = member.service.name, list[BuildError]()
        member.build_at, member.old_version, member.is_empty = math.inf, self._old_version(member), False
        member.lacks_token = member.service.policy.token_required and not self._gateway.has_token_for(name)
        if member.lacks_token:
            _log.error("%s requires a token that its file does not hold; give its token with --token", name)
            self._counts.count(FAILED_UPDATES, name)
            return False
        models = self._build_good_versions(member, served := self._served_versions(name), errors)
        if not all(error.is_unfinished for error in errors):
            self._counts.count(FAILED_UPDATES, name)
        if any(error.is_transient for error in errors) or (member.unloadable and self._reconciler.will_retry(name)):
            member.attempts += 1
            member.build_at = time.monotonic() + (pause := children.retry_pause(member.attempts))
            _log.info("%s is built again in %.0f s", name, pause)
        else:
            member.attempts = 0
            if served and errors and not models:
                _log.info("%s stays as it was, until its source changes again", name)
        if not models or (member.models and member.source.changes.changed_again()):
            return False  # A source that has changed again may have been half-copied. It is built once it is still.
        member.models = models
        return True

    def _build_good_versions(self, member: _Member, served: set[int], errors: list[BuildError]) -> list[ModelFolder]:
        """Leave out each version that is broken or still growing, and add the causes to `errors`.

        Once a service answers, it rather stays as it is than loses a version that is served or named.
        """
        versions = dataclasses.replace(member.service.versions, retained=member.old_version)
        service, source = dataclasses.replace(member.service, versions=versions), member.source
        source.start_following()
        if served and source.growing and source.is_servable:  # Each of its versions may read the others' files.
            return []
        broken, needed = dict.fromkeys(member.unloadable, ""), served and served.union(service.named_versions)
        while needed.isdisjoint(left_out := source.growing.union(broken)):
            oldest = max(served, default=0) if left_out else 0  # A fallback never steps back from what is served.
            outcome = self._builder.build(service.without(left_out), source, oldest, is_served=bool(served))
            if not isinstance(outcome, BuildError):
                if broken:
                    named = ", ".join(f"version {version}{place}" for version, place in sorted(broken.items()))
                    newest = outcome[-1].key.version
                    _log.warning("%s: cannot serve %s; falling back to version %d", service.name, named, newest)
                return outcome
            if outcome.lacks_version:
                if not left_out:
                    _log.warning("%s", outcome)
                member.is_empty = not broken
                break
            _log.log(logging.INFO if outcome.is_unfinished else logging.ERROR, "%s", outcome)
            errors.append(outcome)
            # A version whose build was cut short gets a few quick attempts before it is passed over.
            if not outcome.failed or (outcome.is_transient and member.attempts + 1 < MAX_QUICK_ATTEMPTS):
                break
            # A download or an unpacked archive is gone by now, and its path would mean nothing to the user.
            broken |= {version: f" ({path})" if path.exists() else "" for version, path in outcome.failed.items()}
        return []

    def _old_version(self, member: _Member) -> int | None:
        plan = self._gateway.settings.cutover
        split = plan.services.get(member.service.name) if plan else None
        return split.old_version if split else None

    def _served_versions(self, name: str) -> set[int]:
        return {model.key.version for model in self._reconciler.loaded() if model.service == name}

    def _models(self) -> list[ModelFolder]:
        return [model for member in self._members.values() for model in member.models]

    def _set_members(self, members: Sequence[_Member]) -> None:
        self._members = {member.service.name: member for member in members}
        self._counts.set(CONFIGURED, {(name,): 1 for name in self._members})
