"""`tritongate status`: reads a gateway's /statusz, and prints it as tables."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import urllib3

from model_repository_tools.sources import locations
from tritongate.client.transport import Credentials
from tritongate.commands import console, flags
from tritongate.commands.credentials import TlsOptions
from tritongate.tables import as_table
from tritongate_core.errors import UserError

_FORMAT = 1
_TIMEOUT_SECONDS = 10
_MAX_BYTES = 16 << 20
_NOT_A_GATEWAY = "give the URL of a gateway of this release, or of its --status-port, with no service's path"
_MAX_REASONS = 5
_UNLISTED = "(unlisted)"
_OF_TRITON = {"memory_mb": "MEMORY MB", "model_restarts": "RESTARTS", "failed_updates": "FAILED UPDATES"}

_Json = Mapping[str, Any]
_Row = Sequence[str | int]


@dataclass(frozen=True, kw_only=True)
class StatusOptions(TlsOptions):
    url: str = flags.positional("URL", "the gateway or its --status-port, as http[s]://HOST[:PORT]")
    json: bool = flags.switch("print JSON instead of tables")


def run(options: StatusOptions) -> int:
    server = "/".join(options.url.split("/")[:3])  # A proxy may put a path before /statusz.
    if not locations.is_server_url(server) or re.search(r"[\s?#]", options.url):
        raise UserError("expected the gateway's URL as http[s]://HOST[:PORT], such as http://127.0.0.1:8080")
    url = f"{options.url.rstrip('/').removesuffix('/statusz')}/statusz"
    body = _fetch(url, _tls_settings(options))
    try:
        status = json.loads(body)
        if (found := int(status["format"])) != _FORMAT:
            raise UserError(f"{url} answers in format {found}, and this release reads {_FORMAT}; upgrade Tritongate")
        tables = format_status(status)
    except (ValueError, LookupError, TypeError, ArithmeticError, RecursionError):
        raise UserError(f"{url} does not answer with a gateway's status; {_NOT_A_GATEWAY}") from None
    console.say(json.dumps(status, indent=2) if options.json else tables)
    return 0


def _tls_settings(options: StatusOptions) -> dict[str, Any]:
    if not options.url.lower().startswith("https:"):
        if options.ca or options.certificate or options.private_key:
            raise UserError("--ca, --certificate and --private-key need TLS; use an https:// URL")
        return {}
    if options.private_key and not options.certificate:
        raise UserError("--private-key needs --certificate; give both, or neither")
    try:
        return {"ssl_context": Credentials("", options.ca, options.certificate, options.private_key).tls_context()}
    except ValueError as error:
        raise UserError(str(error)) from None


def _fetch(url: str, tls: Mapping[str, Any]) -> bytes:
    try:
        with urllib3.PoolManager(retries=False, timeout=_TIMEOUT_SECONDS, **tls) as pool:
            reply = pool.request("GET", url, preload_content=False)
            if reply.status != 200:
                raise UserError(f"{url} answers with status {reply.status}; {_NOT_A_GATEWAY}")
            return reply.read(_MAX_BYTES)
    except urllib3.exceptions.LocationParseError:
        raise UserError(f"{url} has no valid host and port; check them") from None
    except urllib3.exceptions.NewConnectionError as error:
        cause = getattr(error.__cause__, "strerror", None) or error
        raise UserError(f"cannot connect to {url} ({cause}); check the address, and that the gateway runs") from None
    except urllib3.exceptions.TimeoutError:
        raise UserError(f"{url} did not answer within {_TIMEOUT_SECONDS} s; check the address") from None
    except urllib3.exceptions.HTTPError as error:
        remedy = "check --ca and --certificate, and that the port has TLS" if tls else "if it has TLS, use https://"
        raise UserError(f"the connection to {url} failed ({error.args[-1]}); {remedy}") from None


def format_status(status: _Json) -> str:
    services = status["services"]
    moving = [(service["name"], service["cutover"]) for service in services if service["cutover"]]
    sides = [row for name, move in moving for row in _side_rows(name, move, move["new_percent"])]
    if status["unlisted"]:
        sides += _side_rows(_UNLISTED, status["unlisted"], None)
    state = "Ready" if status["ready"] else "Not ready: Triton is away, still loading, or has no service"
    restarts = f". Restarts of Triton: {status['triton_restarts']}" if status["triton_restarts"] else ""
    parts = [
        f"{state}{restarts}. Counts are since the gateway started.",
        as_table(
            ("SERVICE", "VERSION", "STATE", "REQUESTS", "ERRORS", "P50 MS", "P99 MS", *_OF_TRITON.values()),
            [_service_row(service) for service in services],
        ),
        "\n".join(
            f"Version {held['version']} of {service['name']} is held: {held['reason']}; {held['remedy']}"
            for service in services
            for held in service.get("held", ())
        ),
        as_table(
            ("CUT-OVER", "SIDE", "PLANNED", "SHARE", "REQUESTS", "ERRORS", "P50 MS", "P99 MS", "FALLBACKS"), sides
        ),
        as_table(
            ("COMPARED", "PLANNED", "EQUAL", "DIFFERENT", "INCONCLUSIVE", "DROPPED", "LARGEST DIFFERENCE"),
            [_comparison_row(name, move) for name, move in moving],
        ),
        "\n".join(line for name, move in moving for line in _move_lines(name, move)),
        "\n".join(f"Note: {text}" for text in status.get("cutover_notes", ())),
    ]
    return "\n\n".join(filter(None, parts))


def _service_row(service: _Json) -> _Row:
    versions = ",".join(map(str, service["versions"])) or "-"
    of_triton = ("-" if service.get(key) is None else service[key] for key in _OF_TRITON)
    return service["name"], versions, service["state"], *_traffic(service), *of_triton


def _side_rows(name: str, move: _Json, new_percent: float | None) -> Iterator[_Row]:
    total = move["old"]["requests"] + move["new"]["requests"]
    for side in ("old", "new"):
        planned = "-" if new_percent is None else f"{new_percent if side == 'new' else 100 - new_percent:g}%"
        share = f"{move[side]['requests'] / total:.1%}" if total else "-"
        yield name, side, planned, share, *_traffic(move[side]), move.get("fallbacks", "-") if side == "new" else "-"


def _comparison_row(name: str, move: _Json) -> _Row:
    largest = "-"
    if found := move["largest_difference"]:
        size = "a mismatch" if found["size"] is None else f"{found['size']:.3g}"
        where = f" in {found['output']}" if found["output"] else ""
        largest = f"{size}{where}{'' if found['beyond_tolerance'] else ', within tolerance'}"
    counts = (move["compared"][result] for result in ("equal", "different", "inconclusive"))
    return name, f"{move['compare_percent']:g}%", *counts, move["comparisons_dropped"], largest


def _move_lines(name: str, move: _Json) -> Iterator[str]:
    if (version := move.get("old_version")) is not None:
        mean = move["mean_difference"]
        by = "" if mean is None else f", from which an answer differs by {mean:.3g} on average"
        yield f"{name}: the old side is version {version}{by}"
    for one in move.get("reasons", ())[:_MAX_REASONS]:
        yield f"{name}: {one['count']} {one['result']}: {one['reason']}"
    if count := move.get("takeovers"):
        yield f"{name}: we took {count} of the old side's requests, because it was unreachable"


def _traffic(counts: _Json) -> _Row:
    latency = (f"{counts['latency'][key]:.1f}" if counts["latency"] else "-" for key in ("p50_ms", "p99_ms"))
    return counts["requests"], counts["errors"], *latency
