"""`tritongate build`."""

from __future__ import annotations

import argparse
from pathlib import Path

from tritongate.commands import building, console, summary
from tritongate_core.errors import UserError


def run(arguments: argparse.Namespace) -> int:
    services, faults = building.read_services(arguments)
    building.require_sources(services, faults)
    built = building.build_all(services, Path(arguments.output), arguments, summary.show_decisions)
    total = len(services) + faults
    if len(built) == total:
        console.say(f"The repository is {arguments.output}")
        return 0
    if total > 1:
        raise UserError(f"{total - len(built)} of {total} services failed, as listed above; their models are as before")
    return 1
