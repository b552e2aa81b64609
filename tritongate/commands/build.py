"""`tritongate build` and `tritongate inspect`, and the steps from options to a repository, which `serve` shares."""

import json
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from model_repository_tools.build import BuiltService, build
from model_repository_tools.sources.service import ServiceConfig
from tritongate.commands import console, summary
from tritongate.commands.options import BuildOptions, InspectOptions, SourceOptions
from tritongate.commands.services import read, report
from tritongate_core.errors import UserError


def run_build(options: BuildOptions) -> int:
    services, unreadable = read_services(options)
    built = build_services(services, Path(options.output), options, summary.show_decisions)
    total = len(services) + unreadable
    if len(built) == total:
        console.say(f"The repository is {options.output}")
        return 0
    if total > 1:
        raise UserError(f"{total - len(built)} of {total} services failed, as listed above; their models are as before")
    return 1


def run_inspect(options: InspectOptions) -> int:
    """A real build into a temporary folder, so that what it shows cannot differ from what `build` does."""
    services, unreadable = read_services(options)
    show = (lambda _: None) if options.json else summary.show_everything
    with tempfile.TemporaryDirectory(prefix="tritongate-") as folder:
        built = build_services(services, Path(folder, "repository"), options, show)
    if options.json:
        entries = [
            {
                "name": one.service.name,
                "notes": [*one.warnings, *one.notes],
                "models": [report.as_json() for report in one.reports],
            }
            for one in built
        ]
        console.say(json.dumps({"format": 1, "services": entries}, indent=2))
    return 0 if len(built) == len(services) + unreadable else 1


def read_services(options: SourceOptions, *, required: bool = True) -> tuple[list[ServiceConfig], int]:
    """Return the services with the options applied, and the number that could not be read. Print each error."""
    reading = read(options)
    report(reading)
    if required and not reading.services and not reading.errors:
        raise UserError("there is no source; name a model, as in mnist=path/to/saved_model")
    return list(reading.services), len(reading.errors)


def build_services(
    services: Sequence[ServiceConfig], repository: Path, options: SourceOptions, show: Callable[[BuiltService], None]
) -> list[BuiltService]:
    """Return the services that were built. A failure is printed, and does not stop the other services."""
    built = []
    for outcome in build(services, repository, options.max_source_mb << 20) if services else ():
        if isinstance(outcome, UserError):
            console.error(outcome)
        else:
            show(outcome)
            built.append(outcome)
    return built
