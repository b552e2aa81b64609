"""Reads `[NAME=]SOURCE` arguments into services. No model is downloaded or opened yet."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from model_repository_tools.sources import eas_json, fleet, locations, tf_serving_config
from model_repository_tools.sources.section import Section
from model_repository_tools.sources.service import Scheduling, ServiceConfig
from model_repository_tools.sources.tf_serving_flags import TfServingFlags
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
        self._errors: list[UserError] = []
        self._has_stray_token = False
        """Whether a wrong entry has a token and no source. It may be meant for any service, so none may be served."""

    def read_arguments(
        self, arguments: Sequence[str], config: str | None = None, flags: TfServingFlags | None = None
    ) -> tuple[list[ServiceConfig], list[UserError]]:
        """Return the services that could be read, and every error found. `config` is YAML, whatever its suffix."""
        found: list[ServiceConfig] = []
        with self._noting_errors():
            found += self._read_fleet_file(config) if config else []
        for argument in arguments:
            with self._noting_errors():
                found += self._read_argument(argument)
        with self._noting_errors():
            if flags and flags.model_config_file:
                found += self._read_model_config(flags.model_config_file)
            elif flags and flags.model_base_path:
                found += self._read_source(flags.model_base_path, flags.model_name)
        services: dict[str, ServiceConfig] = {}
        contested = set()
        for one in found:
            if problem := _name_problem(one, services):
                source = locations.redacted(one.location)
                self._errors.append(UserError(f"{source}: {problem}; change its `name`, or use NAME=SOURCE"))
                if one.policy.token_required:  # The other service of this name must not answer its callers.
                    contested.add(one.name)
            else:
                services[one.name] = dataclasses.replace(one, pinned=one.versions.pin)
        served = [] if self._has_stray_token else [one for one in services.values() if one.name not in contested]
        return [_with_group_weight(_without_shared_model_name(one, served), served) for one in served], self._errors

    @contextlib.contextmanager
    def _noting_errors(self) -> Iterator[None]:
        """An error spoils only its own services, so that the user sees all errors at once."""
        try:
            yield
        except UserError as error:
            self._errors.append(error)

    def read_entry(self, keys: Section) -> list[ServiceConfig]:
        """The services of one entry in our YAML."""
        location, name = keys.location("source"), keys.text("name")
        bare = fleet.apply_entry(ServiceConfig(name or "", ""), keys, self.read_batching)
        keys.reject_unknown_keys()  # The entry is checked before its source is read.
        if location is None and name and (bare.tokens or bare.declared_open):
            return [bare]  # A gateway that builds nothing needs only the name and the tokens.
        if location is None:
            raise keys.error("source", "missing; set it to the model's folder, file or URL")
        if location.lower().endswith(fleet.SUFFIXES):
            raise keys.error("source", "one YAML file cannot include another; name both on the command line")
        return [fleet.apply_entry(one, keys, self.read_batching) for one in self._read_source(location, name)]

    def read_batching(self, location: str) -> Scheduling:
        return tf_serving_config.read_batching(self._settings_file(location))

    def _read_argument(self, argument: str) -> list[ServiceConfig]:
        name, location = _split(argument)
        if not location:
            raise UserError("an argument names no source; write NAME=SOURCE, with no space after the =")
        return self._read_source(locations.resolve(location, Path.cwd()), name)

    def _read_source(self, location: str, name: str | None) -> list[ServiceConfig]:
        path = Path(location)
        may_be_file = not locations.is_url(location) and not os.path.isdir(path)
        if may_be_file and path.suffix.lower() == ".json":
            found = eas_json.read_services(self._settings_file(location), self.files.add)
        elif may_be_file and path.suffix.lower() in fleet.SUFFIXES:
            found = self._read_fleet_file(location)
        elif may_be_file and (path in self._model_configs or tf_serving_config.is_model_config(path)):
            found = self._read_model_config(location)
        else:
            found = [ServiceConfig(locations.default_name(location), location)]
        if name and len(found) > 1:
            raise UserError(f"{location}: it lists {len(found)} services, which cannot all be named {name!r}")
        return [dataclasses.replace(one, name=name or one.name) for one in found]

    def _read_model_config(self, location: str) -> list[ServiceConfig]:
        path = self._settings_file(location)
        # A server may start on an empty file. One that becomes empty is far more likely a save that failed.
        if path in self._model_configs and not read_text(path).strip():
            raise UserError(f"{path} is empty; to serve none of its models, write `model_config_list {{}}`")
        return tf_serving_config.read_services(path, lambda base_path: locations.resolve(base_path, path.parent))

    def _read_fleet_file(self, location: str) -> list[ServiceConfig]:
        path = self._settings_file(locations.resolve(location, Path.cwd()))
        top = self.opened[path] = self.opened.get(path) or fleet.open_fleet(path)
        entries = top.raw("services") or []
        if not isinstance(entries, list):
            raise top.error("services", "expected a list, each entry starting with '- name:'")
        found = []
        for index, entry in enumerate(entries):
            try:
                found += self.read_entry(top.child(f"services[{index}]", entry))
            except UserError as error:
                words = str(list(entry) if isinstance(entry, dict) else entry).lower()
                self._has_stray_token |= "token" in words and "source" not in words
                self._errors.append(error)
        return found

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


def _without_shared_model_name(service: ServiceConfig, services: Sequence[ServiceConfig]) -> ServiceConfig:
    """A name that two models share reaches neither, also while one of them is not loaded."""
    if not (name := service.policy.model_name):
        return service
    first, *others = [other for other in services if name in (other.name, other.policy.model_name)]
    if service is first and all((one.location, one.versions) == (first.location, first.versions) for one in others):
        return service
    note = f"another service has the model name {name} too, so gRPC clients must use the name {service.name}"
    policy = dataclasses.replace(service.policy, model_name=None)
    return dataclasses.replace(service, policy=policy, notes=(*service.notes, note))


def _with_group_weight(service: ServiceConfig, services: Sequence[ServiceConfig]) -> ServiceConfig:
    """On EAS a member gets none of its group's calls until it is switched on, and no JSON says whether it is.

    So among several members, one without a weight gets 0. It must not take the calls while the others are loading.
    """
    group = service.policy.group
    weights = [one.policy.group_weight for one in services if group and one.policy.group == group]
    if len(weights) < 2 or service.policy.group_weight is not None:
        return service
    advice = f"calls to its group, {group}, are refused; in the YAML, give a group_weight to those that take them"
    warnings = service.warnings if any(weights) else (*service.warnings, advice)
    return dataclasses.replace(service, policy=dataclasses.replace(service.policy, group_weight=0), warnings=warnings)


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
