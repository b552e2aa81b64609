"""`tritongate serve`: the gateway, in front of either the embedded Triton or a remote one."""

import contextlib
import ipaddress
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from gateway.server.settings import WorkerSettings
from model_repository_tools.build import BuiltService
from model_repository_tools.sources.service import ServiceConfig
from tritongate.commands import build, console, summary
from tritongate.commands.options import ServeOptions
from tritongate.supervisor.gateway import status, tokens
from tritongate.supervisor.gateway.config import TlsFiles, WorkerConfig
from tritongate.supervisor.gateway.workers import WorkerPool
from tritongate.supervisor.process import children, ports
from tritongate.supervisor.triton import installation
from tritongate.supervisor.triton.sources import SourceWatcher
from tritongate_core.errors import UserError

_WARN_AFTER_SECONDS = 5
_WILDCARD_TO_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True)
class _Gateway:
    workers: WorkerPool
    check: children.Check
    config: WorkerConfig
    host: str
    url: str

    def warn_if_open(self, services: Sequence[str]) -> None:
        if not ipaddress.ip_address(self.host).is_loopback and not all(map(self.config.is_protected, services)):
            console.warn(
                f"anyone who can reach {self.host} can call the services that have no token; set one with --token"
            )


@console.dropping_unwritable_lines()
def run(options: ServeOptions) -> int:
    if options.triton and options.sources:
        raise UserError(
            "--triton serves what that Triton holds, and takes no source; build the sources into its repository, "
            "and give their tokens with --token-file or --config"
        )
    installation.libpython()  # The listener embeds Python, so it needs the shared library just as Triton does.
    services, unreadable = build.read_services(options, required=not options.triton)
    if unreadable and (options.triton or not services):
        return 1
    with children.open_workspace(runs_triton=not options.triton) as workspace:
        return (_serve_remote if options.triton else _serve_embedded)(options, services, workspace)


def _serve_remote(options: ServeOptions, services: Sequence[ServiceConfig], workspace: children.Workspace) -> NoReturn:
    with _run_gateway(options, options.triton, services, workspace) as gateway:
        gateway.warn_if_open([""])  # Triton may hold any service, so only a token for all of them counts.
        console.say(f"Serving the models of Triton at {', '.join(options.triton)} on {gateway.url}")
        summary.show_address_patterns(gateway.url)
        if services:
            console.say(f"Of the services in {options.config}, only the tokens are used; the rest takes a build")
        if not children.wait_until(gateway.workers.ready, _WARN_AFTER_SECONDS, gateway.check):
            console.warn(
                "Triton does not answer, or has no model ready; check that --triton names its gRPC port, "
                "and that both sides agree on TLS and its certificates"
            )
            children.wait_until(gateway.workers.ready, check=gateway.check)
            console.say("Triton is ready")
        children.check_forever(gateway.check)


def _serve_embedded(
    options: ServeOptions, services: Sequence[ServiceConfig], workspace: children.Workspace
) -> NoReturn:
    installed = installation.find()
    from tritongate.supervisor.triton import lifecycle, server  # These need psutil, which a gateway-only install lacks.

    setup = server.TritonSetup(installed, workspace, options.triton_log_file(workspace.folder))
    output, socket = workspace.folder / "repository", workspace.folder / "triton"
    tempfile.tempdir = str(workspace.folder)  # So that the downloads of a killed build are removed too.

    def rebuild(service: ServiceConfig) -> bool:
        return bool(build.build_services([service], output, options, summary.show_if_changed))

    # The workers start before the build, so that a taken port fails at once and /healthz answers meanwhile.
    # Triton starts after them but must also stop after them, so that they can drain. Hence the outer stack.
    with contextlib.ExitStack() as outer, _run_gateway(options, [f"unix:{socket}"], services, workspace) as gateway:
        services = _drop_if_token_missing(services, gateway)
        gateway.warn_if_open([service.name for service in services])
        sources = SourceWatcher(services, [options.record, options.access_log, options.triton_log])
        repository = lifecycle.WatchedRepository(
            output, workspace.folder, lambda: _symlink(socket, setup.grpc_socket), sources.held_back
        )
        built = build.build_services(services, output, options, summary.show_decisions)
        if built:
            load, check_triton = outer.enter_context(lifecycle.running(setup, repository))
            _show_load_failures(built, load.failures)
        if not any(report.name in load.served for one in built for report in one.reports):
            raise UserError("no service can be served, for the causes above")
        while not children.wait_until(gateway.workers.ready, 1, gateway.check):
            check_triton()
        manifests, is_protected = filter(None, load.served.values()), gateway.config.is_protected
        summary.show_addresses(gateway.url, manifests, is_protected, mutual_tls=bool(options.tls_client_ca))
        console.say(f"Triton's log is {setup.log or 'this output'}. Ctrl-C stops everything.")
        children.check_forever(gateway.check, check_triton, lambda: sources.rebuild_changed(rebuild))


@contextlib.contextmanager
def _run_gateway(
    options: ServeOptions, tritons: Sequence[str], services: Sequence[ServiceConfig], workspace: children.Workspace
) -> Iterator[_Gateway]:
    host, free = ports.check_free(options.host, [*options.port, *filter(None, [options.status_port])])
    tls = None
    if options.tls_cert and options.tls_key:
        tls = TlsFiles(options.tls_cert, options.tls_key, options.tls_client_ca)
    token_sources = tokens.TokenSources(options.token, services, options.token_file)
    config = WorkerConfig(_worker_settings(options, tritons), token_sources, tls, workspace.folder)
    workers = WorkerPool(workspace, config, host, free[: len(options.port)])
    url = f"{'https' if tls else 'http'}://{ports.bracketed(_WILDCARD_TO_LOOPBACK.get(host, host))}:{free[0]}"
    with contextlib.ExitStack() as stack:
        if options.status_port:
            stack.enter_context(status.serving(host, options.status_port, workers.ready, workspace.folder))
        yield _Gateway(workers, stack.enter_context(workers.running()), config, host, url)


def _worker_settings(options: ServeOptions, tritons: Sequence[str]) -> WorkerSettings:
    return WorkerSettings(
        triton=list(tritons),
        max_body_bytes=options.max_body_mb << 20,
        workers=options.workers,
        clients_verified=bool(options.tls_client_ca),
        triton_tls=options.triton_tls,
        triton_ca=options.triton_ca,
        triton_cert=options.triton_cert,
        triton_key=options.triton_key,
        max_flight_bytes=options.max_flight_mb << 20,
        max_flight_requests=options.max_flight_requests,
        access_log=options.access_log,
        record=options.record,
        record_rate=options.record_rate,
        record_max_bytes=options.record_max_mb << 20,
    )


@contextlib.contextmanager
def _symlink(link: Path, target: Path) -> Iterator[children.Check]:
    """The workers reach Triton's socket through this link, and so only while it exists."""
    link.symlink_to(target)
    try:
        yield lambda: None
    finally:
        link.unlink()


def _drop_if_token_missing(services: Sequence[ServiceConfig], gateway: _Gateway) -> list[ServiceConfig]:
    """Nobody could call a service that requires a token and has none."""
    usable = []
    for service in services:
        if service.policy.token_required and not gateway.config.is_protected(service.name):
            console.error(f"{service.name} requires a token that its file does not hold; give its token with --token")
        else:
            usable.append(service)
    return usable


def _show_load_failures(built: Sequence[BuiltService], failures: Mapping[str, str]) -> None:
    services = {report.name: one.service for one in built for report in one.reports}
    for name, cause in failures.items():
        if service := services.get(name):
            hint = "; on a machine without a GPU, add --device cpu" if service.device == "gpu" else ""
            console.error(f"{service.name}: Triton could not load {name}: {cause}{hint}")
        else:
            console.error(f"Triton could not load {name}: {cause}")
