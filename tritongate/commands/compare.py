"""`tritongate compare`: its options, the steps of a run, and all that it prints."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from tqdm import tqdm

from model_repository_tools.sources import locations
from model_repository_tools.sources.service import ServiceConfig
from model_repository_tools.sources.values import choice, integer, number
from tritongate.client.client import DEFAULT_TIMEOUT
from tritongate.client.urls import FORMS_HELP, MINDSPORE, PREDICT, TF_SERVING, CallTarget, parse_url
from tritongate.commands import console, credentials, flags
from tritongate.commands.credentials import CredentialOptions
from tritongate.compare import report
from tritongate.compare.findings import Findings
from tritongate.compare.remote import RemoteSide
from tritongate.compare.requests import read_requests
from tritongate.compare.schedule import call_both, make_schedule
from tritongate.compare.side import Side
from tritongate_core.compare.differences import Tolerance
from tritongate_core.compare.verdict import Verdict
from tritongate_core.errors import UserError, require_extra
from tritongate_core.manifest import DEFAULT_SIGNATURE, EAS_BODIES
from tritongate_core.wire.eas.bodies import BODIES

_Spec = CallTarget | ServiceConfig
"""A service to call, or an export to run."""
_RETRIES = 4  # Their back-offs add up to a few seconds, which outlasts a rate limit's window.
_EPILOG = f"""OLD and NEW:
  a SavedModel, an .onnx file, or an EAS service .json              run here, by its framework
{FORMS_HELP}

Exits with 0 if the answers are equal, 1 if they differ, and 2 if they could not be compared.
"""


@dataclass(frozen=True, kw_only=True)
class CompareOptions:
    EPILOG: ClassVar = _EPILOG
    old: str = flags.positional("OLD", "the side that is taken to be right")
    new: str = flags.positional("NEW", "the side to check")
    requests: Sequence[str] = flags.positional(
        "REQUESTS", "request files, warm-up records, recordings, or folders", "+"
    )
    signature: str = flags.option(
        str, "NAME", "call this, whatever requests name", "", flags=("--signature", "--method")
    )
    rtol: float = flags.option(number(0, 1), "RTOL", "floats may differ by this share of OLD", Tolerance.rtol)
    atol: float | None = flags.option(
        number(0, 1e30), "ATOL", "and by this much (default 1e-05, less if outputs are small)"
    )
    concurrency: int = flags.option(integer(1, 100), "N", "calls at once", 16)
    repeat: int | None = flags.option(
        integer(1, 10**6), "N", "NEW's calls per request (default: enough to batch; 1 for a servable)"
    )
    timeout: float = flags.option(number(0.001, 1e6), "SECONDS", "for a call", DEFAULT_TIMEOUT)
    eas_body: str | None = flags.option(
        choice(*EAS_BODIES), "|".join(EAS_BODIES), "what EAS takes, and .bin files hold"
    )
    json: bool = flags.switch("print JSON instead of tables")
    old_credentials: CredentialOptions = flags.group(CredentialOptions, "old_")
    new_credentials: CredentialOptions = flags.group(CredentialOptions, "new_")

    @property
    def sides(self) -> dict[str, str]:
        return {"old": self.old, "new": self.new}


def run(options: CompareOptions) -> int:
    try:
        result = _compare(options)
    except UserError as error:
        if options.json:
            console.say(json.dumps(report.conclusion(Verdict.INCONCLUSIVE, str(error)), indent=1))
        raise
    console.say(json.dumps(result, indent=1, allow_nan=False) if options.json else report.as_text(result))
    return Verdict[result["verdict"].upper()].value


def _compare(options: CompareOptions) -> dict[str, Any]:
    if options.sides["old"] == options.sides["new"]:
        console.warn("OLD and NEW are the same, so this shows only whether its answers repeat")
    specs = [_parse_side(side, argument) for side, argument in options.sides.items()]
    exports = [spec for spec in specs if isinstance(spec, ServiceConfig)]
    eas_body = options.eas_body or next((export.policy.eas_body for export in exports), "tensorflow")
    services = [spec.name if isinstance(spec, ServiceConfig) else spec.service for spec in specs]
    requests = read_requests(options.requests, services, eas_body, options.signature, console.warn)
    has_stages = any(isinstance(spec, CallTarget) and spec.protocol == MINDSPORE for spec in specs)
    times = options.repeat or (1 if has_stages else None)  # A servable's stages may have side effects.
    repeat = times or (1 if isinstance(specs[1], ServiceConfig) else None)  # An export never batches.
    schedule = make_schedule(requests, repeat, options.concurrency if len(exports) < 2 else 1)
    if alone := schedule.unbatchable:
        console.warn(f"no other request can share a batch with {alone[0].name}; add one to check batching")
    findings = Findings(Tolerance(options.rtol, options.atol))
    with contextlib.ExitStack() as stack:
        old, new = (
            stack.enter_context(_open_side(options, name, spec, other, eas_body))
            for name, spec, other in zip(options.sides, specs, reversed(specs), strict=True)
        )
        if BODIES[eas_body].by_position:  # If neither side knows the names, both keep their positions.
            old.order = new.order = old.tensor_order() or new.tensor_order()
        new.other_call, old.other_call = (spec.call if isinstance(spec, CallTarget) else PREDICT for spec in specs)
        bar = stack.enter_context(tqdm(total=len(schedule), unit=" calls", leave=False, disable=None))
        for call in call_both(old, new, schedule, bar.update):
            findings.add(*call)
        findings.settle()
        if new.in_cutover:
            console.warn("NEW is a gateway in a cut-over, so each request went once, which hardly tests batching")
        elif times != 1:
            findings.check_for_randomness(old, keeps_order=schedule.concurrency == 1)
    return report.as_json(findings, schedule, {side: locations.redacted(text) for side, text in options.sides.items()})


def _parse_side(name: str, text: str) -> _Spec:
    """Reads the argument OLD or NEW, without calling or loading anything."""
    # What looks like a URL without its scheme gets the error that lists the valid forms.
    if locations.is_url(text.strip()) or (not os.path.exists(text) and (":" in text or "/api/predict/" in text)):
        try:
            return parse_url(text).target
        except ValueError as error:
            raise UserError(f"{name.upper()}: {error}") from None
    require_extra(
        "onnx" if text.lower().endswith(".onnx") else "tensorflow", "running an export", "tritonclient", "yaml"
    )
    from model_repository_tools.sources.arguments import read_arguments

    services, faults = read_arguments([text])
    if faults:
        raise faults[0]
    if len(services) != 1:
        raise UserError(f"{name.upper()}: {text} lists {len(services)} services; name one export")
    return services[0]


@contextlib.contextmanager
def _open_side(options: CompareOptions, name: str, spec: _Spec, other: _Spec, eas_body: str) -> Iterator[Side]:
    other_protocol = other.protocol if isinstance(other, CallTarget) else ""
    if isinstance(spec, CallTarget):
        caller = options.old_credentials if name == "old" else options.new_credentials
        # The client converts nothing, so that a request with the wrong types reaches both sides unchanged.
        settings = {"timeout": options.timeout, "eas_body": eas_body, "convert": False, "retries": _RETRIES}
        with caller.open_client(options.sides[name], name, **settings) as client:
            yield RemoteSide(name, client, other_protocol, credentials.token_advice(name))
        return
    from tritongate.compare.local import open_local  # The base install cannot import it.

    if other_protocol == TF_SERVING:  # It always uses this signature for a request that names none.
        spec = dataclasses.replace(spec, default_signature=DEFAULT_SIGNATURE)
    with open_local(spec) as side:
        yield side
