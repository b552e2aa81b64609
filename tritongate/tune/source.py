"""The one service that is tuned, as an entry of our YAML to which a trial adds its settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from model_repository_tools.sources import locations
from model_repository_tools.sources.arguments import SourceReader
from model_repository_tools.sources.section import Section
from model_repository_tools.sources.service import ServiceConfig
from tritongate.tune.search import Settings
from tritongate_core.errors import UserError, quote_all

_KEPT_OPTIONS = ("workers", "target", "device", "tensorrt", "mixed_precision", "max_body_mb", "max_flight_mb")
"""The YAML's options that bear on speed. The others, such as its ports and a cut-over, belong to production."""


@dataclass(frozen=True)
class Source:
    service: ServiceConfig
    entry: Section
    options: Mapping[str, Any]

    def as_yaml(self, settings: Settings, token: str) -> str:
        """For a file in another folder, so paths are made absolute."""
        options, keys = split_settings(settings)
        paths: dict[str, Any] = {key: self.entry.location(key) for key in ("source", "warmup", "batching_parameters")}
        paths["op_libraries"] = [
            locations.resolve(one, self.entry.file.parent) for one in self.entry.texts("op_libraries")
        ]
        entry = self.entry.with_values(**paths, **keys, name=self.service.name, token=token, token_required=True)
        return yaml.safe_dump({"options": {**self.options, **options}, "services": [entry]})


def split_settings(settings: Settings) -> tuple[dict[str, int], dict[str, int]]:
    """Those that belong under `options`, and those that belong to the service."""
    keys = dict(settings)
    return {"workers": keys.pop("workers")} if "workers" in keys else {}, keys


def read_source(argument: str, name: str | None) -> Source:
    """`name` picks a service from a YAML file of several."""
    reader = SourceReader()
    services, faults = reader.read_arguments([argument])
    if faults:
        raise faults[0]
    chosen = [service for service in services if service.location and name in (None, service.name)]
    if len(chosen) != 1:
        known = quote_all(service.name for service in services)
        raise UserError(f"{locations.redacted(argument)} has the services {known}; name one with --service")
    (service,) = chosen
    entry = {"source": argument.removeprefix(f"{service.name}="), "name": service.name if len(services) == 1 else None}
    top = next(iter(reader.opened.values()), Section({"services": [entry]}, Path.cwd() / "tune.yaml"))
    options = top.child("options", top.raw("options"))
    for entry in top.raw("services"):
        found = reader.read_entry(top.child("services", entry))
        if len(services) == 1 or [one.name for one in found] == [service.name]:
            kept = {key: options.raw(key) for key in _KEPT_OPTIONS if options.has(key)}
            return Source(service, top.child("services", entry), kept)
    raise UserError(f"{service.name!r} comes from a file of several models; give its own folder as the source")
