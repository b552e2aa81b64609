"""One run of `tritongate compare`, from its arguments to its exit status."""

from __future__ import annotations

import argparse
import contextlib
import json
from typing import Any

from tqdm import tqdm

from model_repository_tools.sources import locations
from model_repository_tools.sources.service import ServiceConfig
from tritongate.commands import console
from tritongate.compare import report, sides
from tritongate.compare.calling import call_both
from tritongate.compare.differences import Tolerance
from tritongate.compare.findings import Findings, Verdict
from tritongate.compare.requests import read_requests
from tritongate.compare.schedule import make_schedule
from tritongate_core.errors import UserError


def compare(arguments: argparse.Namespace) -> int:
    try:
        found = _run(arguments)
    except UserError as error:
        if arguments.json:
            console.say(json.dumps(report.conclusion(Verdict.INCONCLUSIVE, str(error)), indent=1))
        raise
    console.say(json.dumps(found, indent=1, allow_nan=False) if arguments.json else report.as_text(found))
    return Verdict[found["verdict"].upper()].value


def _run(arguments: argparse.Namespace) -> dict[str, Any]:
    texts = {"old": arguments.old, "new": arguments.new}
    if arguments.old == arguments.new:
        console.warn("OLD and NEW are the same, so this shows only whether its answers repeat")
    places = [sides.locate(name, text) for name, text in texts.items()]
    exports = [place for place in places if isinstance(place, ServiceConfig)]
    eas_body = arguments.eas_body or next((export.policy.eas_body for export in exports), "tensorflow")
    services = [sides.service_name(place) for place in places]
    requests = read_requests(arguments.requests, services, eas_body, arguments.signature)
    schedule = make_schedule(requests, arguments.repeat, arguments.concurrency if len(exports) < 2 else 1)
    if schedule.lonely:
        console.warn(f"no other request can share a batch with {schedule.lonely[0].name}; add one to check batching")
    findings = Findings(Tolerance(arguments.rtol, arguments.atol))
    with contextlib.ExitStack() as stack:
        opened = [
            stack.enter_context(sides.open_side(name, place, other, arguments, eas_body))
            for name, place, other in zip(texts, places, reversed(places), strict=True)
        ]
        bar = stack.enter_context(tqdm(total=2 * len(schedule), unit=" calls", leave=False, disable=None))
        for call in call_both(opened, schedule, bar.update):
            findings.add(*call)
    return report.as_json(findings, schedule, {name: locations.shown(text) for name, text in texts.items()})
