"""Keeps the list of services up to date by polling Triton."""

import asyncio
import contextlib
import logging
import math
import random
from collections.abc import Callable

from gateway.dispatch.replica import Replica
from gateway.dispatch.services import Service, ServiceRef, TritonModel, group_into_services, read_model
from gateway.dispatch.triton_pool import TritonPool
from tritongate_core.errors import InvalidArgumentError, NotReadyError, NotServedError, quote
from tritongate_core.manifest import ManifestError, model_prefix

_log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
_MIN_POLL_SECONDS = 0.05
_CONFIG_TTL_SECONDS = 5.0  # Triton's index does not show that a model was reloaded with another config.


class Catalog:
    def __init__(self, pool: TritonPool) -> None:
        self._pool = pool
        self._models: dict[tuple[str, int], TritonModel | None] = {}
        """The ready models, by name and version. None stands for one that the gateway cannot serve."""
        self._grouped: dict[str, TritonModel] = {}
        self._configs_read_at = -math.inf
        self._warned_about: set[str] = set()
        self._indexed_names: set[str] = set()
        self._first_load_done = False
        self.reachable = False
        """Whether Triton answered when it was last asked."""
        self._refresh_requested = asyncio.Event()
        self._next_refresh = asyncio.Event()
        self.services: dict[str, list[Service]] = {}
        self._mixed: dict[str, list[Service]] = {}
        """While replicas hold different versions of a service: the one that each of them would answer with."""
        self.known_names: set[str] = set()
        """The case-folded name of each service that Triton has ever listed, ready or not."""
        self.starting: frozenset[str] = frozenset()
        """The services that the supervisor says are not ready yet, whatever Triton lists."""

    @property
    def ready(self) -> bool:
        return self.reachable and self._first_load_done and bool(self.services) and not self.starting

    def served_versions(self) -> set[tuple[str, int]]:
        return {(service.name, service.version) for versions in self.services.values() for service in versions}

    def find(self, ref: ServiceRef) -> Service:
        name, version, label = ref
        versions = self.services.get(name)
        if versions is None or name in self.starting:
            if not self.reachable or name in self.starting or self._is_loading(name):
                raise NotReadyError(f"no healthy upstream: service {quote(name)} is not ready; try again later")
            raise NotServedError(f"there is no service {quote(name)}; check the name")
        if version is None and label is None:
            if versions[0].policy.only_by_name:
                raise NotReadyError(f"no healthy upstream: the pinned version of service {quote(name)} is not ready")
            return random.choice(self._mixed[name]) if name in self._mixed else versions[0]
        for service in versions:
            if service.version == version or label in service.labels:
                return service
        if label is not None:
            raise InvalidArgumentError(f"service {quote(name)} has no version labelled {quote(label)}; check the label")
        served = ", ".join(str(service.version) for service in versions[:20])
        raise NotServedError(f"service {quote(name)} has no version {version}; it serves {served}")

    def _is_loading(self, name: str) -> bool:
        """Whether Triton lists a model of this service, judged by name: an unready model shows no config."""
        served = {model.name for model in self._models.values() if model}
        prefix = model_prefix(name)
        versions = (model[len(prefix) :].partition(".")[0] for model in self._indexed_names if model.startswith(prefix))
        return (name in self._indexed_names and name not in served) or any(map(str.isdecimal, versions))

    async def refresh_now(self) -> bool:
        """Wait for a refresh, configs included, that starts after this call. Returns whether Triton answered."""
        self._configs_read_at = -math.inf
        self._refresh_requested.set()
        await self._next_refresh.wait()
        return self.reachable

    async def watch(self, on_refresh: Callable[[], None]) -> None:
        """Refresh until cancelled. `on_refresh` is called after each attempt."""
        while True:
            refreshed, self._next_refresh = self._next_refresh, asyncio.Event()
            self._refresh_requested.clear()
            try:
                await self._refresh()
            except NotReadyError as error:
                if self.reachable:
                    _log.warning("Triton does not answer: %s", error)
                self.reachable = False
                self._models = {}
            except Exception:
                _log.exception("Triton's index could not be read")
                self.reachable = False
                await asyncio.sleep(_POLL_SECONDS)
            refreshed.set()
            on_refresh()
            await asyncio.sleep(_MIN_POLL_SECONDS)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS if self.ready else _MIN_POLL_SECONDS):
                    await self._refresh_requested.wait()

    async def _refresh(self) -> None:
        """A model counts as ready if it is ready on any replica, because the pool fails over between them."""
        now = asyncio.get_running_loop().time()
        if stale := now - self._configs_read_at > _CONFIG_TTL_SECONDS:
            self._configs_read_at = now
        listings = await self._pool.index()
        entries = [(entry, replica) for replica, index in listings for entry in index]
        ready = sorted((entry for entry in entries if entry[0].state == "READY"), key=lambda e: int(e[0].version))
        highest = {entry.name: (int(entry.version), replica) for entry, replica in ready}
        models = {}
        for name, (version, replica) in highest.items():
            cached = None if stale else self._models.get((name, version))
            models[name, version] = cached or await self._read_model(replica, name, version)
        self._models = models
        if (usable := {name: model for (name, _), model in models.items() if model}) != self._grouped:
            self._grouped, self.services = usable, group_into_services(usable)
        by_replica = [{entry.name for entry in index if entry.state == "READY"} for _, index in listings]
        self._mixed = _mixed_versions(self.services, by_replica) if len(by_replica) > 1 else {}
        self._indexed_names = {entry.name for entry, _ in entries if entry.reason != "unloaded"}
        self.known_names.update(map(str.casefold, self.services))
        self.known_names.update(entry.name.partition(".")[0].casefold() for entry, _ in entries)
        self._first_load_done = self._first_load_done or not any(entry.state == "LOADING" for entry, _ in entries)
        self.reachable = True

    async def _read_model(self, replica: Replica, name: str, version: int) -> TritonModel | None:
        try:
            return read_model(await self._pool.config(replica, name), version)
        except NotReadyError:  # The model or its replica went away after the listing. The next refresh will notice.
            return self._models.get((name, version))
        except ManifestError as error:
            if name not in self._warned_about:
                self._warned_about.add(name)
                _log.warning("Triton model %r is not served: %s", name, error)
            return None


def _mixed_versions(services: dict[str, list[Service]], by_replica: list[set[str]]) -> dict[str, list[Service]]:
    """During a rolling update, the first replica with a new version would otherwise get all of the service's calls.

    A stateful service is left out, because its calls must all reach one state.
    """
    mixed = {}
    for name, versions in services.items():
        if len(versions) > 1 and not versions[0].stateful:
            defaults = [version for version in versions if not version.policy.only_by_name]
            held = [next((one for one in defaults if one.models <= ready), None) for ready in by_replica]
            if any(one not in (None, versions[0]) for one in held):
                mixed[name] = [one for one in held if one]
    return mixed
