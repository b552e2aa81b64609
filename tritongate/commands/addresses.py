"""The start-up summary: where each protocol's clients find each service."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from urllib.parse import quote

from gateway.server.settings import WorkerSettings
from tritongate.supervisor.gateway import tokens
from tritongate_core.manifest import Manifest


def summary(url: str, manifests: Iterable[Manifest], settings: WorkerSettings) -> str:
    ordered = sorted((one for one in manifests if not one.internal), key=lambda one: (one.service, one.version))
    newest = {manifest.service: manifest for manifest in ordered}
    lines = []
    for name, manifest in newest.items():
        guarded = tokens.guards(settings, name)
        access = "client certificate" if settings.clients_verified else "token" if guarded else "no token"
        lines.append(f"  {name} (version {manifest.version}, {access})")
        lines += _table(_servable(url, name, manifest.methods) if manifest.methods else _model(url, name))
    first = next((name for name, manifest in newest.items() if not manifest.methods), None)
    if first:
        credentials = ' -H "Authorization: $TOKEN"' if tokens.guards(settings, first) else ""
        credentials = " --cert CERT --key KEY" if settings.clients_verified else credentials
        lines.append(f"Try: curl{credentials} {url}/api/predict/{quote(first)}")
    return "\n".join(lines)


def patterns(url: str) -> str:
    """For a gateway alone, whose services may come later."""
    return "\n".join(_table([*_model(url, "NAME"), *_servable(url, "NAME", ["METHOD"])]))


def _model(url: str, name: str) -> list[tuple[str, str]]:
    return [
        ("EAS", f"{url}/api/predict/{quote(name)}"),
        ("TF Serving REST", f"{url}/v1/models/{quote(name)}:predict"),
        ("TF Serving gRPC", f"{url.partition('://')[2]}, model {name}"),
    ]


def _servable(url: str, name: str, methods: Iterable[str]) -> list[tuple[str, str]]:
    rest = [("MindSpore REST", f"{url}/model/{quote(name)}:{quote(method)}") for method in methods if method[0] != "@"]
    return [*rest, ("MindSpore gRPC", f"{url.partition('://')[2]}, servable {name}")]


def _table(rows: Sequence[tuple[str, str]]) -> list[str]:
    return [f"    {protocol:<17}{address}" for protocol, address in rows]
