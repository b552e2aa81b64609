"""`tritongate tune`: its options, the steps of a run, and all that it prints."""

import json
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from model_repository_tools.sources.values import choice, number
from tritongate.commands import console, flags
from tritongate.compare.requests import read_requests
from tritongate.supervisor.process.children import open_workspace
from tritongate_core.compare.differences import Tolerance
from tritongate_core.text import file_errors

_MIN_PROOF_REQUESTS = 300


@dataclass(frozen=True, kw_only=True)
class TuneOptions:
    EPILOG: ClassVar = "Run it on an idle host of the kind that will serve. Exits with 1 if the p99 cannot be met."
    source: str = flags.positional("[NAME=]SOURCE", "what `serve` would take")
    requests: Sequence[str] = flags.positional("REQUESTS", "request files, recordings, or folders", "+")
    p99_ms: float = flags.option(number(0.001, 1e5, "ms"), "N", "the latency that 99 in 100 must meet", required=True)
    peak_rps: float | None = flags.option(
        number(0.001, 1e9), "N", "say how many hosts this many requests a second need"
    )
    minutes: float = flags.option(number(0.01, 600), "N", "about how long to search", 3)
    service: str | None = flags.option(str, "NAME", "the service to tune, if the YAML has several")
    signature: str = flags.option(
        str, "NAME", "call this, whatever requests name", "", flags=("--signature", "--method")
    )
    protocol: str = flags.option(choice("eas", "rest"), "eas|rest", "how clients call; for gRPC, use eas", "eas")
    rtol: float = flags.option(number(0, 1), "RTOL", "for checking the answers, as in `compare`", Tolerance.rtol)
    atol: float | None = flags.option(number(0, 1e30), "ATOL", "likewise")
    plot: Path | None = flags.option(Path, "FILE", "draw latency against load, as .png, .svg or .pdf")
    json: bool = flags.switch("print JSON instead of text")


def run(options: TuneOptions) -> int:
    from tritongate.tune import report, search, server, source, workload  # The base install cannot import these.

    if options.plot:
        report.check_plot(options.plot)
    tuned, cores = source.read_source(options.source, options.service), len(os.sched_getaffinity(0))
    name, eas_body = tuned.service.name, tuned.service.policy.eas_body
    requests = read_requests(options.requests, [name], eas_body, options.signature, console.warn)
    _progress(f"Tuning {name} for about {options.minutes:g} minutes. Leave the machine idle meanwhile.")
    tolerance = Tolerance(options.rtol, options.atol)
    work = workload.Workload(tuned.service, requests, options.protocol, tolerance, console.warn)
    with open_workspace(runs_triton=False) as workspace:
        servers = server.Servers(tuned, work, workspace, options.p99_ms / 1000, _progress)
        result = search.Search(servers.start, options.minutes * 60).run(cores, work.rows)
    found = report.as_json(result, name, options.p99_ms, cores, options.peak_rps)
    if not result.is_complete:
        console.warn("the time ran out before every setting was tried; give more --minutes")
    if result.proof and result.proof.requests < _MIN_PROOF_REQUESTS:
        console.warn(f"a p99 of {result.proof.requests} requests is rough; give more --minutes")
    if options.json:
        console.say(json.dumps(found, indent=1))
    console.say(f"\n{report.as_text(found)}", sys.stderr if options.json else sys.stdout)
    if options.plot:
        with file_errors(f"--plot {options.plot}: "):
            report.plot(found, options.plot)
    return 0 if result.proof else 1


def _progress(text: str) -> None:
    console.say(text, sys.stderr)
