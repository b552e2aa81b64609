"""`tritongate serve`."""

from __future__ import annotations

import argparse
import contextlib
import ipaddress
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn
from urllib.parse import quote

from model_repository_tools.build import Built
from model_repository_tools.errors import UserError
from model_repository_tools.sources.service import Service
from tritongate import building, console, summary
from tritongate.supervisor import children, installation, ports
from tritongate.supervisor.access import Access
from tritongate.supervisor.triton import Endpoint, Triton, run_triton
from tritongate.supervisor.workers import Workers, run_workers

_PATIENCE_SECONDS = 5


def run(arguments: argparse.Namespace) -> int:
    if arguments.triton and arguments.sources:
        raise UserError(
            "--triton serves what that Triton holds, and takes no source; build the sources into its repository, "
            "and give their tokens with --token or --config"
        )
    installation.libpython()  # The listener embeds Python too.
    services, faults = building.read_services(arguments)
    if faults and (arguments.triton or not services):
        return 1
    with children.run_folder() as folder:
        return (_serve_remote if arguments.triton else _serve_embedded)(arguments, services, folder)


def _serve_remote(arguments: argparse.Namespace, services: Sequence[Service], folder: Path) -> NoReturn:
    with _workers(arguments, arguments.triton, services, folder) as workers:
        console.say(f"Serving the models of Triton at {', '.join(arguments.triton)} on {workers.url}")
        if services:
            console.say(f"Of the services in {arguments.config}, only the tokens are used; the rest takes a build")
        if not workers.wait_until_ready(_PATIENCE_SECONDS):
            console.warn("Triton does not answer, or has no model ready; check that --triton names its gRPC port")
            workers.wait_until_ready()
            console.say("Triton is ready")
        children.watch(workers.children)


def _serve_embedded(arguments: argparse.Namespace, services: Sequence[Service], folder: Path) -> NoReturn:
    building.require_sources(services, 0)
    found = installation.find()
    endpoint = Endpoint(f"unix:{folder}/triton", 1)
    repository = folder / "repository"
    # The workers start before the build, so that a taken port fails at once and /healthz answers meanwhile.
    # Triton starts later, yet must stop last, so that the workers can drain.
    with contextlib.ExitStack() as last, _workers(arguments, [endpoint.address], services, folder) as workers:
        built = building.build_all(_with_tokens(services, arguments), repository, arguments, summary.show_decisions)
        if built:
            triton = last.enter_context(run_triton(found, repository, folder, endpoint))
            built = _loaded(built, triton)
        if not built:
            raise UserError("no service can be served, for the causes above")
        workers.wait_until_ready()
        _announce(built, workers, triton, guarded=bool(arguments.token))
        children.watch([triton.child, *workers.children])


def _workers(
    arguments: argparse.Namespace, tritons: Sequence[str], services: Sequence[Service], folder: Path
) -> contextlib.AbstractContextManager[Workers]:
    host, claimed = ports.claim(arguments.host, arguments.port)
    guarded = arguments.token or (not arguments.triton and all(service.policy.token_required for service in services))
    if not guarded and not ipaddress.ip_address(host).is_loopback:
        console.warn(f"anyone who can reach {host} can call the services that have no token; set one with --token")
    return run_workers(Access(arguments, ports.resolve_replicas(tritons), services, folder), host, claimed, folder)


def _with_tokens(services: Sequence[Service], arguments: argparse.Namespace) -> list[Service]:
    """Leave out the services that nobody could call."""
    usable = []
    for service in services:
        if service.policy.token_required and not (service.tokens or arguments.token):
            console.error(f"{service.name} requires a token that its file does not hold; give its token with --token")
        else:
            usable.append(service)
    return usable


def _loaded(built: Sequence[Built], triton: Triton) -> list[Built]:
    """The services that have a version whose models all loaded."""
    states = triton.wait_for_loads()
    serving = []
    for one in built:
        failed = [report for report in one.reports if states.get(report.name, "it is absent")]
        for report in failed:
            hint = "; on a machine without a GPU, add --device cpu" if one.service.device == "gpu" else ""
            console.error(f"{one.service.name}: Triton could not load {report.name}: {states.get(report.name)}{hint}")
        if {report.manifest.version for report in one.reports} - {report.manifest.version for report in failed}:
            serving.append(one)
    return serving


def _announce(built: Sequence[Built], workers: Workers, triton: Triton, *, guarded: bool) -> None:
    urls = [f"{workers.url}/api/predict/{quote(one.service.name)}" for one in built]
    header = ' -H "Authorization: $TOKEN"' if guarded or built[0].service.tokens else ""
    lines = ["", f"Ready on {workers.url}", *(f"  POST {url}" for url in urls)]
    lines += [f"Try: curl{header} {urls[0]}", f"Triton's log is {triton.child.log}. Ctrl-C stops everything."]
    console.say("\n".join(lines))
