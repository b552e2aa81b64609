"""`tritongate inspect`: a build into a folder that is thrown away, so that it cannot differ from a real one."""

from __future__ import annotations

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from model_repository_tools.build import BuiltService
from tritongate.commands import building, console, summary


def run(arguments: argparse.Namespace) -> int:
    services, faults = building.read_services(arguments)
    building.require_sources(services, faults)
    show = (lambda _: None) if arguments.json else summary.show_everything
    with tempfile.TemporaryDirectory(prefix="tritongate-") as folder:
        built = building.build_all(services, Path(folder, "repository"), arguments, show)
    if arguments.json:
        console.say(json.dumps({"format": 1, "services": [_as_json(one) for one in built]}, indent=2))
    return 0 if len(built) == len(services) + faults else 1


def _as_json(built: BuiltService) -> dict[str, Any]:
    return {"name": built.service.name, "notes": built.notes, "models": [report.as_json() for report in built.reports]}
