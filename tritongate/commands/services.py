"""Reads the services that a command's options name, and applies the options to them. No model is opened."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path

from model_repository_tools.sources.arguments import SourceReader
from model_repository_tools.sources.service import Scheduling, ServiceConfig, Target, Versions
from tritongate.commands import console
from tritongate.commands.options import RepositoryOptions, SourceOptions, changed_in_yaml
from tritongate.supervisor.process.file_changes import ChangeDetector, snapshot
from tritongate_core.errors import UserError

NO_SOURCE = "there is no source; name a model, as in mnist=path/to/saved_model"
_QUIET_SECONDS = 1.0


@dataclass(frozen=True)
class Reading:
    services: tuple[ServiceConfig, ...]
    errors: tuple[UserError, ...]
    warnings: tuple[str, ...]
    files: frozenset[Path]
    """The settings files that it depends on, including any that are broken or missing."""
    tokens: tuple[str, ...] = field(repr=False)
    """The `token` option as it now stands: the one option of the YAML that changes without a restart."""


class WatchedSettings:
    """The services and tokens of `serve`, from the command line and the settings files that it leads to."""

    def __init__(self, options: SourceOptions) -> None:
        self._options = options
        self.reading = read(options)
        self._files = self.reading.files
        self._changes = ChangeDetector(lambda: snapshot(*self._files), _QUIET_SECONDS)
        report(self.reading)

    def poll(self) -> bool:
        """True once for each edit, which is then the `reading`. One that has errors must not be applied."""
        if not self._changes.poll():
            return False
        reading = read(self._options, dataclasses.replace(self.reading, files=self._files))
        self._files = reading.files
        if self._changes.changed_again():  # Or the edit names another file. Either way, the next poll reads again.
            return False
        report(reading)
        if reading.errors:
            console.error("the edit is not applied, and every service stays as it was")
        self.reading = reading
        return True


def read(options: SourceOptions, previous: Reading | None = None) -> Reading:
    """With `previous`, every settings file is read afresh. The options stay as they were at the start."""
    known = previous.files if previous else frozenset()
    reader = SourceReader(opened={} if previous else options.yaml_files, model_configs=known)
    services, errors = reader.read_arguments(options.sources, options.config, options.tf_serving)
    warnings = [f"{one.name}: {text}" for one in services for text in one.all_warnings]
    batching, changed = Scheduling(), {}
    try:
        if options.batching_parameters:
            batching = reader.read_batching(options.batching_parameters)
        if not errors:
            changed = changed_in_yaml(options, reader.opened)
    except UserError as error:
        services, errors = [], [*errors, error]
    tokens = changed.pop("token", getattr(options, "token", ()))
    warnings += [f"options.{name} has changed in the YAML, which takes effect at the next restart" for name in changed]
    # A broken file hides the files that it names, and those must still be watched.
    files = frozenset(reader.files | known if errors else reader.files)
    applied = tuple(options.tf_serving.apply(_apply_options(service, options, batching)) for service in services)
    return Reading(applied, tuple(errors), tuple(warnings), files, previous.tokens if previous and errors else tokens)


def report(reading: Reading) -> None:
    for error in reading.errors:
        console.error(error)
    for warning in reading.warnings:
        console.warn(warning)


def _apply_options(service: ServiceConfig, options: SourceOptions, batching: Scheduling) -> ServiceConfig:
    return dataclasses.replace(
        service,
        target=Target(options.target),
        triton_release=options.triton_release if isinstance(options, RepositoryOptions) else None,
        versions=Versions(latest=None) if options.all_versions else service.versions,
        release_check=service.release_check and not options.no_release_check,
        signatures=options.signature or service.signatures,
        warmup=options.warmup or service.warmup,
        scheduling=service.scheduling.over(batching),
        device=options.device or service.device,
        tensorrt=options.tensorrt or service.tensorrt,
        mixed_precision=options.mixed_precision or service.mixed_precision,
    )
