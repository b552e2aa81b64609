"""`tritongate build` and `tritongate inspect`."""

import json
import shlex
import stat
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from model_repository_tools.build import BuiltService, build
from model_repository_tools.repository.foreign_files import KEPT, is_loaded
from model_repository_tools.sources.service import ServiceConfig
from tritongate.commands import console, summary
from tritongate.commands.options import BuildOptions, InspectOptions, SourceOptions
from tritongate.commands.services import NO_SOURCE, Reading, read, report
from tritongate_core.errors import UserError
from tritongate_core.files import list_files


def run_build(options: BuildOptions) -> int:
    reading = _read_and_report(options)
    built = _build_services(reading.services, Path(options.output), options, summary.show_decisions)
    _show_notes_on_files(Path(options.output), built)
    if held := [f"version {version} of {one.service.name}" for one in built for version in one.held]:
        console.warn(f"the release check holds {', '.join(held)}; the causes and remedies are above")
    total = len(reading.services) + len(reading.errors)
    if len(built) < total:
        if total == 1:
            return 1
        raise UserError(f"{total - len(built)} of {total} services failed, as listed above; their models are as before")
    console.say(f"The repository is {options.output}")
    count = len(reading.warnings) + sum(len(one.warnings) + sum(len(r.warnings) for r in one.reports) for one in built)
    if options.strict and count:
        raise UserError(f"--strict fails on the {count} warning{'s' * (count > 1)} above; mend that, or drop --strict")
    return 0


def _show_notes_on_files(repository: Path, built: Sequence[BuiltService]) -> None:
    models = [repository / model.name for one in built for model in one.reports]
    for kept in (model / KEPT for model in models if (model / KEPT).is_dir()):
        console.say(f"note: {kept} has files that no build wrote, from models that are gone; move or delete them")
    files = (file for model in models for file in list_files(model) if is_loaded(file.relative_to(model)))
    private = [file for file in files if not file.stat().st_mode & stat.S_IROTH]
    if private:
        more = f" and {len(private) - 1} more" if private[1:] else ""
        console.say(
            f"note: other users cannot read {private[0]}{more}, since no copy is more open than its source. If Triton "
            "runs as another user, build as that user, or run this after each build: "
            f"setfacl -R -m u:USER:rX {shlex.quote(str(repository))}"
        )


def run_inspect(options: InspectOptions) -> int:
    """A real build into a temporary folder, so that what it shows cannot differ from what `build` does."""
    reading = _read_and_report(options)
    show = (lambda _: None) if options.json else summary.show_everything
    with tempfile.TemporaryDirectory(prefix="tritongate-") as folder:
        built = _build_services(reading.services, Path(folder, "repository"), options, show)
    if options.json:
        console.say(json.dumps({"format": 1, "services": list(map(_as_json, built))}, indent=2))
    return 0 if len(built) == len(reading.services) + len(reading.errors) else 1


def _as_json(built: BuiltService) -> dict[str, object]:
    warnings = [*built.service.all_warnings, *built.warnings]
    return {
        "name": built.service.name,
        "notes": [*warnings, *built.notes],  # A reader that knows no "warnings" still sees them.
        "warnings": warnings,
        "models": [report.as_json() for report in built.reports],
    }


def _read_and_report(options: SourceOptions) -> Reading:
    reading = read(options)
    report(reading)
    if not reading.services and not reading.errors:
        raise UserError(NO_SOURCE)
    return reading


def _build_services(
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
