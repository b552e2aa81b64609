"""Which services there are, according to Triton."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from gateway.dispatch.link import Link
from gateway.dispatch.model import Model, read_model
from gateway.errors import BadRequestError, NotFoundError, UnavailableError, quote, quote_all
from gateway.manifest import ManifestError, Policy, model_prefix

_log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
_UNREADY_POLL_SECONDS = 0.1
# The index does not show that a model was loaded again with another config.
_REREAD_SECONDS = 5.0


@dataclass(frozen=True, slots=True)
class Service:
    """The version of a service that takes its traffic: the highest whose models are all ready."""

    name: str
    version: int
    policy: Policy
    default_signature: str | None
    signatures: Mapping[str, Model]

    def model(self, signature: str) -> Model:
        """The model behind a signature; an empty name means the default one."""
        found = self.signatures.get(signature or self.default_signature or "")
        if found is None:
            cause = f"has no signature {quote(signature)}" if signature else "has no default signature"
            raise BadRequestError(
                f"service {quote(self.name)} {cause}; set signature_name to one of {quote_all(self.signatures)}"
            )
        return found


def assemble(models: Mapping[str, Model]) -> dict[str, Service]:
    """Group ready models into services."""
    services = {}
    # Later ones win. A service that we built, which may need a token, outranks a bare model of the same name.
    for model in sorted(models.values(), key=lambda m: (m.name != m.manifest.service, m.manifest.version)):
        manifest = model.manifest
        if all(name in models for name in manifest.models):
            members = [models[name] for name in manifest.models]
            signatures = {name: member for member in members for name in member.manifest.signatures}
            services[manifest.service] = Service(
                manifest.service, manifest.version, manifest.policy, manifest.default_signature, signatures
            )
    return services


class Catalog:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._read: dict[tuple[str, int], Model | None] = {}
        self._read_at = 0.0
        self._complaints: set[str] = set()
        self._known: list[str] = []
        self._settled = False
        self._reachable = False
        self.services: dict[str, Service] = {}

    @property
    def ready(self) -> bool:
        return self._reachable and self._settled and bool(self.services)

    def find(self, name: str) -> Service:
        service = self.services.get(name)
        if service is not None:
            return service
        if not self._reachable or self._expected(name):
            raise UnavailableError(f"no healthy upstream: service {quote(name)} is not ready; try again later")
        raise NotFoundError(f"there is no service {quote(name)}; check the name in the URL")

    def _expected(self, name: str) -> bool:
        """Whether Triton knows a model that would belong to this service. It shows no config until it is ready."""
        served = {model for (model, _), read in self._read.items() if read}
        prefix = model_prefix(name)
        versions = (model[len(prefix) :].partition(".")[0] for model in self._known if model.startswith(prefix))
        return (name in self._known and name not in served) or any(map(str.isdecimal, versions))

    async def watch(self, report: Callable[[bool], None]) -> None:
        """Keep up with Triton until cancelled, reporting after each look whether we are ready."""
        while True:
            try:
                await self.refresh()
            except UnavailableError as error:
                if self._reachable:
                    _log.warning("Triton does not answer: %s", error)
                self._reachable = False
                self._read = {}
            report(self.ready)
            await asyncio.sleep(_POLL_SECONDS if self.ready else _UNREADY_POLL_SECONDS)

    async def refresh(self) -> None:
        index = await self._link.index()
        versions: dict[str, int] = {}
        for entry in index:
            if entry.state == "READY":
                versions[entry.name] = max(int(entry.version), versions.get(entry.name, 0))
        now = asyncio.get_running_loop().time()
        kept = self._read
        if now - self._read_at > _REREAD_SECONDS:
            kept, self._read_at = {}, now
        self._read = {key: kept[key] if key in kept else await self._read_model(*key) for key in versions.items()}
        self.services = assemble({name: model for (name, _), model in self._read.items() if model})
        self._known = [entry.name for entry in index]
        self._settled = self._settled or not any(entry.state == "LOADING" for entry in index)
        self._reachable = True

    async def _read_model(self, name: str, version: int) -> Model | None:
        try:
            return read_model(await self._link.config(name), version)
        except ManifestError as error:
            if name not in self._complaints:
                self._complaints.add(name)
                _log.warning("Triton model %r is not served: %s", name, error)
            return None
