"""Reads `[NAME=]SOURCE` arguments into services. No model is downloaded or opened yet."""

import dataclasses
import functools
import os
import re
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path

from model_repository_tools.sources import eas_json, fleet, locations, tf_serving_config
from model_repository_tools.sources.section import Section
from model_repository_tools.sources.service import ServiceConfig
from tritongate_core.errors import UserError

_NAMED = re.compile(r"([^/:=]+)=(.*)", re.DOTALL)
_BAD_IN_NAME = re.compile(r"[/:?#]|^\.*$")
_MAX_NAME_LENGTH = 200


def read_arguments(
    arguments: Sequence[str], config: str | None = None, *, opened: Mapping[Path, Section] | None = None
) -> tuple[list[ServiceConfig], list[UserError]]:
    """Return the services that could be read, and every error found.

    `config` is a YAML file, whatever its suffix. `opened` holds the results of `fleet.open_fleet` that the caller
    already has, by absolute path, so that those files are not parsed again.
    """
    opened = opened or {}
    services: dict[str, ServiceConfig] = {}
    errors = []
    configured = _read_fleet(Path(locations.resolve(config, Path.cwd())), opened) if config else []
    for found in chain(configured, *(_read_argument(argument, opened) for argument in arguments)):
        if isinstance(found, UserError):
            errors.append(found)
        elif problem := _name_problem(found, services):
            source = locations.redacted(found.location)
            errors.append(UserError(f"{source}: {problem}; change its `name`, or use NAME=SOURCE"))
        else:
            services[found.name] = found
    return list(services.values()), errors


def fleet_files(arguments: Sequence[str]) -> list[str]:
    """The YAML files among the arguments."""
    sources = [location for _, location in map(_split, arguments)]
    return [source for source in sources if source.lower().endswith(fleet.SUFFIXES) and os.path.isfile(source)]


def _split(argument: str) -> tuple[str | None, str]:
    named = None if os.path.exists(argument) else _NAMED.fullmatch(argument)
    return (named[1], named[2]) if named else (None, argument)


def _read_argument(argument: str, opened: Mapping[Path, Section]) -> list[ServiceConfig | UserError]:
    name, location = _split(argument)
    if not location:
        return [UserError(f"{argument!r} names no source; write NAME=SOURCE")]
    try:
        return _read_source(locations.resolve(location, Path.cwd()), name, opened)
    except UserError as error:
        return [error]


def _read_fleet(path: Path, opened: Mapping[Path, Section]) -> list[ServiceConfig | UserError]:
    top = opened.get(path) or fleet.open_fleet(path)
    return fleet.read_services(top, functools.partial(_read_source, opened=opened))


def _read_source(location: str, name: str | None, opened: Mapping[Path, Section]) -> list[ServiceConfig | UserError]:
    path = Path(location)
    suffix = "" if locations.is_url(location) or os.path.isdir(path) else path.suffix.lower()
    found: list[ServiceConfig | UserError]
    if suffix == ".json":
        found = [eas_json.read_service(path)]
    elif suffix in fleet.SUFFIXES:
        found = _read_fleet(path, opened)
    elif suffix in (".config", ".conf", ".cfg"):
        found = tf_serving_config.read_services(path)
    else:
        found = [ServiceConfig(locations.default_name(location), location)]
    if name and len(found) > 1:
        raise UserError(f"{location}: it lists {len(found)} services, which cannot all be named {name!r}")
    return [dataclasses.replace(one, name=name) if name and isinstance(one, ServiceConfig) else one for one in found]


def _name_problem(service: ServiceConfig, others: dict[str, ServiceConfig]) -> str | None:
    name = service.name
    if _BAD_IN_NAME.search(name) or not name.isprintable() or len(name) > _MAX_NAME_LENGTH:
        return f"{name[:_MAX_NAME_LENGTH]!r} cannot be a service's name, which must fit in one part of a URL's path"
    if name in others:
        return f"the name {name!r} is already taken by {locations.redacted(others[name].location)}"
    return None
