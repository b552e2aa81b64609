"""`tritongate serve`."""

from __future__ import annotations

import argparse
import contextlib
import functools
import ipaddress
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from gateway.server.settings import WorkerSettings
from model_repository_tools.build import BuiltService
from model_repository_tools.sources.service import ServiceConfig
from tritongate.commands import addresses, building, console, summary
from tritongate.supervisor.gateway import status, tokens
from tritongate.supervisor.gateway.access import Access
from tritongate.supervisor.gateway.workers import Workers, allow_many_connections
from tritongate.supervisor.process import children, ports
from tritongate.supervisor.triton import installation
from tritongate.supervisor.triton.embedded import Embedded
from tritongate.supervisor.triton.keeper import FirstLoads
from tritongate.supervisor.triton.server import Setup, log_file
from tritongate.supervisor.triton.sources import Sources
from tritongate_core.errors import UserError

_PATIENCE_SECONDS = 5
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True)
class _Gateway:
    workers: Workers
    check: children.Check
    access: Access
    url: str
    exposed: str | None
    """The host, if others can reach it."""


def run(arguments: argparse.Namespace) -> int:
    if arguments.triton and arguments.sources:
        raise UserError(
            "--triton serves what that Triton holds, and takes no source; build the sources into its repository, "
            "and give their tokens with --token-file or --config"
        )
    installation.libpython()  # The listener embeds Python too.
    services, faults = building.read_services(arguments)
    if faults and (arguments.triton or not services):
        return 1
    with children.open_run() as own:
        return (_serve_remote if arguments.triton else _serve_embedded)(arguments, services, own)


def _serve_remote(arguments: argparse.Namespace, services: Sequence[ServiceConfig], own: children.Run) -> NoReturn:
    with _gateway(arguments, arguments.triton, services, own) as gateway:
        _warn_if_open(gateway, [""])  # Triton may hold any service.
        console.say(f"Serving the models of Triton at {', '.join(arguments.triton)} on {gateway.url}")
        console.say(addresses.patterns(gateway.url))
        if services:
            console.say(f"Of the services in {arguments.config}, only the tokens are used; the rest takes a build")
        if not children.wait_until(gateway.workers.ready, _PATIENCE_SECONDS, gateway.check):
            console.warn(
                "Triton does not answer, or has no model ready; check that --triton names its gRPC port, "
                "and that both sides agree on TLS and its certificates"
            )
            children.wait_until(gateway.workers.ready, check=gateway.check)
            console.say("Triton is ready")
        children.watch(gateway.check)


def _serve_embedded(arguments: argparse.Namespace, services: Sequence[ServiceConfig], own: children.Run) -> NoReturn:
    building.require_sources(services, 0)
    setup = Setup(installation.find(), own, log_file(arguments.triton_log, own))
    repository, socket = own.folder / "repository", own.folder / "triton"
    embedded = Embedded(setup, repository, functools.partial(_linked, socket, setup.grpc_socket))
    tempfile.tempdir = str(own.folder)  # So that a killed build's downloads are removed too.

    def build_again(service: ServiceConfig) -> bool:
        return bool(building.build_all([service], repository, arguments, _show_if_changed))

    # The workers start before the build, so that a taken port fails at once and /healthz answers meanwhile.
    # Triton starts later, yet must stop last, so that the workers can drain.
    with contextlib.ExitStack() as last, _gateway(arguments, [f"unix:{socket}"], services, own) as gateway:
        services = _callable(services, gateway.access.settings)
        _warn_if_open(gateway, [service.name for service in services])
        sources = Sources(services, [arguments.record, arguments.access_log, arguments.triton_log])
        built = building.build_all(services, repository, arguments, summary.show_decisions)
        if built:
            loads, check = last.enter_context(embedded.running())
            built = _loaded(built, loads)
        if not built:
            raise UserError("no service can be served, for the causes above")
        while not children.wait_until(gateway.workers.ready, 1, gateway.check):
            check()
        manifests = [manifest for manifest in loads.served.values() if manifest]
        console.say(f"\nReady on {gateway.url}\n{addresses.summary(gateway.url, manifests, gateway.access.settings)}")
        console.say(f"Triton's log is {setup.log or 'this output'}. Ctrl-C stops everything.")
        children.watch(gateway.check, check, lambda: sources.tend(embedded, build_again))


@contextlib.contextmanager
def _gateway(
    arguments: argparse.Namespace, tritons: Sequence[str], services: Sequence[ServiceConfig], own: children.Run
) -> Iterator[_Gateway]:
    host, claimed = ports.claim(arguments.host, [*arguments.port, *filter(None, [arguments.status_port])])
    access = Access(arguments, tritons, services, own.folder)
    allow_many_connections()
    workers = Workers(own, access, host, claimed[: len(arguments.port)])
    url = f"{'https' if access.tls else 'http'}://{ports.bracketed(_LOOPBACK.get(host, host))}:{claimed[0]}"
    with contextlib.ExitStack() as stack:
        if arguments.status_port:
            stack.enter_context(status.serving(host, arguments.status_port, workers.ready, own.folder))
        check = stack.enter_context(workers.running())
        yield _Gateway(workers, check, access, url, None if ipaddress.ip_address(host).is_loopback else host)


@contextlib.contextmanager
def _linked(link: Path, target: Path) -> Iterator[children.Check]:
    link.symlink_to(target)
    try:
        yield lambda: None
    finally:
        link.unlink()


def _warn_if_open(gateway: _Gateway, names: Sequence[str]) -> None:
    if gateway.exposed and not all(tokens.guards(gateway.access.settings, name) for name in names):
        console.warn(
            f"anyone who can reach {gateway.exposed} can call the services that have no token; set one with --token"
        )


def _callable(services: Sequence[ServiceConfig], settings: WorkerSettings) -> list[ServiceConfig]:
    """Leave out the services that nobody could call."""
    usable = []
    for service in services:
        if service.policy.token_required and not tokens.guards(settings, service.name):
            console.error(f"{service.name} requires a token that its file does not hold; give its token with --token")
        else:
            usable.append(service)
    return usable


def _show_if_changed(built: BuiltService) -> None:
    if built.changed:
        summary.show_decisions(built)


def _loaded(built: Sequence[BuiltService], loads: FirstLoads) -> list[BuiltService]:
    """The services that have a version whose models all loaded."""
    failures = dict(loads.failures)
    for one in built:
        hint = "; on a machine without a GPU, add --device cpu" if one.service.device == "gpu" else ""
        for name in (report.name for report in one.reports if report.name in failures):
            console.error(f"{one.service.name}: Triton could not load {name}: {failures.pop(name)}{hint}")
    for name, cause in failures.items():
        console.error(f"Triton could not load {name}: {cause}")
    return [one for one in built if any(report.name in loads.served for report in one.reports)]
