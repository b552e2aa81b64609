"""Which services there are, according to Triton."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
from collections.abc import Callable
from typing import NamedTuple

from gateway.dispatch.link import Link
from gateway.dispatch.model import TritonModel, read_model
from gateway.dispatch.replicas import Connection
from gateway.dispatch.service import Service, assemble
from tritongate_core.errors import InvalidArgumentError, NotReadyError, NotServedError, quote
from tritongate_core.manifest import ManifestError, model_prefix

_log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
_SHORTEST_POLL_SECONDS = 0.05
# The index does not show that a model was loaded again with another config.
_REREAD_SECONDS = 5.0


class ServiceRef(NamedTuple):
    """A service as a caller names it. With no version and no label, that is its highest version."""

    name: str
    version: int | None = None
    label: str | None = None


class Catalog:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._read: dict[tuple[str, int], TritonModel | None] = {}
        self._read_at = -math.inf
        self._complaints: set[str] = set()
        self._known: set[str] = set()
        self._settled = False
        self._reachable = False
        self._look_now = asyncio.Event()
        self._next_look = asyncio.Event()
        self.services: dict[str, list[Service]] = {}

    @property
    def ready(self) -> bool:
        return self._reachable and self._settled and bool(self.services)

    def find(self, wanted: ServiceRef) -> Service:
        name, version, label = wanted
        versions = self.services.get(name)
        if versions is None:
            if not self._reachable or self._expected(name):
                raise NotReadyError(f"no healthy upstream: service {quote(name)} is not ready; try again later")
            raise NotServedError(f"there is no service {quote(name)}; check the name")
        if version is None and label is None:
            return versions[0]
        for service in versions:
            if service.version == version or label in service.labels:
                return service
        if label is not None:
            raise InvalidArgumentError(f"service {quote(name)} has no version labelled {quote(label)}; check the label")
        served = ", ".join(str(service.version) for service in versions[:20])
        raise NotServedError(f"service {quote(name)} has no version {version}; it serves {served}")

    def _expected(self, name: str) -> bool:
        """Whether Triton knows a model that would belong to this service. It shows no config until it is ready."""
        served = {model for (model, _), read in self._read.items() if read}
        prefix = model_prefix(name)
        versions = (model[len(prefix) :].partition(".")[0] for model in self._known if model.startswith(prefix))
        return (name in self._known and name not in served) or any(map(str.isdecimal, versions))

    async def catch_up(self) -> bool:
        """Wait for a look at Triton and its configs that starts after now. Returns whether Triton answered."""
        self._read_at = -math.inf
        self._look_now.set()
        await self._next_look.wait()
        return self._reachable

    async def watch(self, report: Callable[[bool], None]) -> None:
        """Keep up with Triton until cancelled, reporting after each look whether we are ready."""
        while True:
            look, self._next_look = self._next_look, asyncio.Event()
            self._look_now.clear()
            try:
                await self._refresh()
            except NotReadyError as error:
                if self._reachable:
                    _log.warning("Triton does not answer: %s", error)
                self._reachable = False
                self._read = {}
            except Exception:
                _log.exception("Triton's index could not be read")
                self._reachable = False
                await asyncio.sleep(_POLL_SECONDS)
            look.set()
            report(self.ready)
            await asyncio.sleep(_SHORTEST_POLL_SECONDS)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._look_now.wait(), _POLL_SECONDS if self.ready else _SHORTEST_POLL_SECONDS)

    async def _refresh(self) -> None:
        """A model counts as ready if it is so on any replica: the link finds which."""
        now = asyncio.get_running_loop().time()
        if stale := now - self._read_at > _REREAD_SECONDS:
            self._read_at = now
        entries = [(entry, replica) for replica, index in await self._link.index() for entry in index]
        ready = sorted((entry for entry in entries if entry[0].state == "READY"), key=lambda e: int(e[0].version))
        highest = {entry.name: (int(entry.version), replica) for entry, replica in ready}
        read = {}
        for name, (version, replica) in highest.items():
            key = (name, version)
            read[key] = await self._read_model(replica, *key) if stale or not self._read.get(key) else self._read[key]
        self._read = read
        self.services = assemble({name: model for (name, _), model in read.items() if model})
        self._known = {entry.name for entry, _ in entries if entry.reason != "unloaded"}
        self._settled = self._settled or not any(entry.state == "LOADING" for entry, _ in entries)
        self._reachable = True

    async def _read_model(self, replica: Connection, name: str, version: int) -> TritonModel | None:
        try:
            return read_model(await self._link.config(replica, name), version)
        except NotReadyError:  # It, or its replica, has gone since the index was made. The next look will tell.
            return self._read.get((name, version))
        except ManifestError as error:
            if name not in self._complaints:
                self._complaints.add(name)
                _log.warning("Triton model %r is not served: %s", name, error)
            return None
