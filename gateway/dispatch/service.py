"""Ready Triton models, grouped into services and their versions."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from gateway.dispatch.model import TritonModel
from tritongate_core.errors import InvalidArgumentError, UnknownSignatureError, quote, quote_all
from tritongate_core.manifest import Policy


@dataclass(frozen=True, slots=True)
class Service:
    """One version of a service. Its models are all ready."""

    name: str
    version: int
    labels: tuple[str, ...]
    policy: Policy
    default_signature: str | None
    signatures: Mapping[str, TritonModel]
    methods: Mapping[str, TritonModel]
    """What a servable has instead of signatures."""

    def model(self, signature: str) -> TritonModel:
        """The model behind a signature; an empty name means the default one."""
        found = self.signatures.get(signature or self.default_signature or "")
        if found is not None:
            return found
        if self.methods:
            raise InvalidArgumentError(
                f"service {quote(self.name)} is a MindSpore servable; use a MindSpore Serving client"
            )
        cause = f"has no signature {quote(signature)}" if signature else "has no default signature"
        raise UnknownSignatureError(
            f"service {quote(self.name)} {cause}; set signature_name to one of {quote_all(self.signatures)}"
        )


def assemble(models: Mapping[str, TritonModel]) -> dict[str, list[Service]]:
    """By name, the versions whose models are all ready, highest first."""
    required = {name for model in models.values() for name in model.manifest.requires}
    built: dict[str, dict[int, Service]] = {}
    bare: dict[str, dict[int, Service]] = {}
    for model in models.values():
        manifest = model.manifest
        is_bare = model.name == manifest.service
        if manifest.internal or (is_bare and model.name in required):
            continue
        if all(name in models for name in (*manifest.models, *manifest.requires)):
            members = [models[name] for name in manifest.models if not models[name].manifest.internal]
            (bare if is_bare else built).setdefault(manifest.service, {})[manifest.version] = Service(
                manifest.service,
                manifest.version,
                manifest.labels,
                manifest.policy,
                manifest.default_signature,
                signatures={name: member for member in members for name in member.manifest.signatures},
                methods={name: member for member in members for name in member.manifest.methods},
            )
    # A service that we built, which may need a token, outranks a bare model of the same name.
    return {name: [found[v] for v in sorted(found, reverse=True)] for name, found in (bare | built).items()}
