"""Reads `[NAME=]SOURCE` arguments into services. No model is downloaded or opened yet."""

import dataclasses
import os
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from pathlib import Path

from model_repository_tools.sources import eas_json, fleet, locations, tf_serving_config
from model_repository_tools.sources.section import Section
from model_repository_tools.sources.service import Scheduling, ServiceConfig
from tritongate_core.errors import UserError
from tritongate_core.text import read_text

_NAMED = re.compile(r"([^/:=?&]+(?:/[^/:=?&]+)*|[^/:=?]+)=(.*)", re.DOTALL)
_BAD_IN_NAME = re.compile(r"[:?#]|(^|/)\.*(/|$)")
_MAX_NAME_LENGTH = 200


class SourceReader:
    """One reading of the sources. It notes the settings files that it tries, so that a caller can watch them."""

    def __init__(self, *, opened: Mapping[Path, Section] | None = None, model_configs: Collection[Path] = ()) -> None:
        """`opened` holds results of `fleet.open_fleet`, by absolute path, so that those files are not parsed again.

        A source in `model_configs` that is neither JSON nor YAML is a models.config, even while it is empty or missing.
        """
        self.opened = dict(opened or {})
        self.files: set[Path] = set()
        self._model_configs = model_configs

    def read_arguments(
        self, arguments: Sequence[str], config: str | None = None, also: Sequence[ServiceConfig | UserError] = ()
    ) -> tuple[list[ServiceConfig], list[UserError]]:
        """Return the services that could be read, and every error found.

        `config` is a YAML file, whatever its suffix. `also` is what the caller has read by this reader's other methods.
        """
        services: dict[str, ServiceConfig] = {}
        errors: list[UserError] = []
        contested = set()
        for found in chain(self._read_config(config), *map(self._read_argument, arguments), also):
            if isinstance(found, UserError):
                errors.append(found)
            elif problem := _name_problem(found, services):
                source = locations.redacted(found.location)
                errors.append(UserError(f"{source}: {problem}; change its `name`, or use NAME=SOURCE"))
                if found.policy.token_required:  # The other service of this name must not answer its callers.
                    contested.add(found.name)
            else:
                services[found.name] = dataclasses.replace(found, pinned=found.versions.pin)
        if any(isinstance(error, fleet.StrayTokenError) for error in errors):
            return [], errors
        served = [one for one in services.values() if one.name not in contested]
        return _with_group_weights(_without_shared_model_names(served)), errors

    def read_source(self, location: str, name: str | None) -> list[ServiceConfig | UserError]:
        path = Path(location)
        may_be_file = not locations.is_url(location) and not os.path.isdir(path)
        found: list[ServiceConfig | UserError]
        if may_be_file and path.suffix.lower() == ".json":
            found = [*eas_json.read_services(self._settings_file(location), self.files.add)]
        elif may_be_file and path.suffix.lower() in fleet.SUFFIXES:
            found = self._read_fleet(location)
        elif may_be_file and (path in self._model_configs or tf_serving_config.is_model_config(path)):
            found = self.read_model_config(location)
        else:
            found = [ServiceConfig(locations.default_name(location), location)]
        if name and len(found) > 1:
            raise UserError(f"{location}: it lists {len(found)} services, which cannot all be named {name!r}")
        return [
            dataclasses.replace(one, name=name) if name and isinstance(one, ServiceConfig) else one for one in found
        ]

    def read_model_config(self, location: str) -> list[ServiceConfig | UserError]:
        path = self._settings_file(location)
        # A server may start on an empty file. One that becomes empty is far more likely a save that failed.
        if path in self._model_configs and not read_text(path).strip():
            raise UserError(f"{path} is empty; to serve none of its models, write `model_config_list {{}}`")
        return tf_serving_config.read_services(path, lambda base_path: locations.resolve(base_path, path.parent))

    def read_batching(self, location: str) -> Scheduling:
        return tf_serving_config.read_batching(self._settings_file(location))

    def _read_config(self, config: str | None) -> list[ServiceConfig | UserError]:
        try:
            return self._read_fleet(locations.resolve(config, Path.cwd())) if config else []
        except UserError as error:
            return [error]

    def _read_argument(self, argument: str) -> list[ServiceConfig | UserError]:
        name, location = _split(argument)
        if not location:
            return [UserError("an argument names no source; write NAME=SOURCE, with no space after the =")]
        try:
            return self.read_source(locations.resolve(location, Path.cwd()), name)
        except UserError as error:
            return [error]

    def _read_fleet(self, location: str) -> list[ServiceConfig | UserError]:
        path = self._settings_file(location)
        if path not in self.opened:
            self.opened[path] = fleet.open_fleet(path)
        return fleet.read_services(self.opened[path], self)

    def _settings_file(self, location: str) -> Path:
        path = locations.local_file(location)
        self.files.add(path)
        return path


def read_arguments(arguments: Sequence[str], config: str | None = None) -> tuple[list[ServiceConfig], list[UserError]]:
    return SourceReader().read_arguments(arguments, config)


def fleet_files(arguments: Sequence[str]) -> list[str]:
    """The YAML files among the arguments."""
    sources = [location for _, location in map(_split, arguments)]
    return [source for source in sources if source.lower().endswith(fleet.SUFFIXES) and os.path.isfile(source)]


def _without_shared_model_names(services: Sequence[ServiceConfig]) -> list[ServiceConfig]:
    """A name that two models share reaches neither, also while one of them is not loaded."""
    found = list(services)
    for index, one in enumerate(services):
        if not (name := one.policy.model_name):
            continue
        first, *others = [other for other in services if name in (other.name, other.policy.model_name)]
        if one is not first or any(
            (other.location, other.versions) != (one.location, one.versions) for other in others
        ):
            note = f"another service has the model name {name} too, so gRPC clients must use the name {one.name}"
            policy = dataclasses.replace(one.policy, model_name=None)
            found[index] = dataclasses.replace(one, policy=policy, notes=(*one.notes, note))
    return found


def _with_group_weights(services: Sequence[ServiceConfig]) -> list[ServiceConfig]:
    """On EAS a member gets none of its group's calls until it is switched on, and no JSON says whether it is.

    So among several members, one without a weight gets 0. It must not take the calls while the others are loading.
    """
    sizes = Counter(one.policy.group for one in services)
    weighted = {one.policy.group for one in services if one.policy.group_weight}
    found = list(services)
    for index, one in enumerate(services):
        if (group := one.policy.group) and one.policy.group_weight is None and sizes[group] > 1:
            advice = (
                f"calls to its group, {group}, are refused; in the YAML, give a group_weight to those that take them"
            )
            warnings = one.warnings if group in weighted else (*one.warnings, advice)
            policy = dataclasses.replace(one.policy, group_weight=0)
            found[index] = dataclasses.replace(one, policy=policy, warnings=warnings)
    return found


def _split(argument: str) -> tuple[str | None, str]:
    named = None if os.path.exists(argument) else _NAMED.fullmatch(argument)
    return (named[1], named[2]) if named else (None, argument)


def _name_problem(service: ServiceConfig, others: dict[str, ServiceConfig]) -> str | None:
    name = service.name
    if _BAD_IN_NAME.search(name) or not name.isprintable() or len(name) > _MAX_NAME_LENGTH:
        shown = locations.redacted(name)[:_MAX_NAME_LENGTH]
        return f"{shown!r} cannot be a service's name, which must fit in a URL's path and have no invisible character"
    if name in others:
        return f"the name {name!r} is already taken by {locations.redacted(others[name].location)}"
    return None
