"""`tritongate serve`: the gateway, in front of either the embedded Triton or a remote one."""

import contextlib
import ipaddress
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from gateway.metrics.counts import read_totals
from gateway.server.probes import answers_without_triton, read_readiness
from gateway.server.settings import WorkerSettings
from gateway.server.status import http_routes
from model_repository_tools.sources.service import ServiceConfig
from tritongate.commands import console, services, summary
from tritongate.commands.cutover_notes import CutoverNotes
from tritongate.commands.options import ServeOptions
from tritongate.supervisor.gateway import status, tokens
from tritongate.supervisor.gateway.config import TlsFiles, WorkerConfig
from tritongate.supervisor.gateway.cutover_file import CutoverFile
from tritongate.supervisor.gateway.workers import WorkerPool
from tritongate.supervisor.process import children, ports
from tritongate.supervisor.process.file_changes import ChangeDetector, snapshot
from tritongate.supervisor.triton import installation
from tritongate_core.errors import UserError

_WARN_AFTER_SECONDS = 5
_SETTINGS_QUIET_SECONDS = 1.0
_WILDCARD_TO_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class _Settings:
    """The services and tokens, from the command line and the settings files that it leads to."""

    def __init__(self, options: ServeOptions) -> None:
        self._options = options
        self.reading = services.read(options)
        self._changes = ChangeDetector(lambda: snapshot(*self.reading.files), _SETTINGS_QUIET_SECONDS)
        services.report(self.reading)

    @property
    def names(self) -> set[str]:
        """Of the services, and of their EAS groups."""
        return {name for one in self.reading.services for name in (one.name, one.policy.group) if name}

    def follow_edits(
        self,
        apply: Callable[[Sequence[ServiceConfig], Sequence[str]], object],
        on_broken: Callable[[], None] = lambda: None,
    ) -> None:
        if not self._changes.poll():
            return
        self.reading = services.read(self._options, self.reading)
        if self._changes.changed_again():  # Or the edit names another file. Either way, the next poll reads again.
            return
        services.report(self.reading)
        # An empty YAML is valid, but is far more likely a save that failed than a wish to remove its services.
        emptied = [path for path in self._options.yaml_files if any(not file.size for file in snapshot(path))]
        for path in emptied:
            console.error(f"{path} is empty; to serve none of its services, write `services: []`")
        if self.reading.errors or emptied:
            console.error("the edit is not applied, and every service stays as it was")
            on_broken()
        else:
            apply(self.reading.services, self.reading.tokens)


@dataclass(frozen=True)
class _Gateway:
    workers: WorkerPool
    check: children.Check
    config: WorkerConfig
    host: str
    url: str

    def warn_if_open(self, names: Sequence[str]) -> None:
        if not ipaddress.ip_address(self.host).is_loopback and not all(map(self.config.is_protected, names)):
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
    if options.triton and "triton_metrics_port" in options.overridden:
        console.warn("--triton-metrics-port is ignored with --triton; scrape that Triton's own port")
    installation.libpython()  # The listener embeds Python, so it needs the shared library just as Triton does.
    settings = _Settings(options)
    if settings.reading.errors and (options.triton or not settings.reading.services):
        return 1
    if not (options.triton or settings.reading.services):
        raise UserError(services.NO_SOURCE)
    with children.open_workspace(runs_triton=not options.triton) as workspace:
        return (_serve_remote if options.triton else _serve_embedded)(options, settings, workspace)


def _serve_remote(options: ServeOptions, settings: _Settings, workspace: children.Workspace) -> NoReturn:
    with _run_gateway(options, options.triton, settings.reading.services, workspace) as gateway:

        def read_names() -> set[str] | None:
            """Only the workers know what Triton holds."""
            return settings.names.union(read_readiness(workspace.folder)) if gateway.workers.ready() else None

        notes = CutoverNotes(read_names)

        def check() -> None:
            gateway.check()
            settings.follow_edits(gateway.config.set_services)
            notes.show(gateway.config.settings)

        gateway.warn_if_open([""])  # Triton may hold any service, so only a token for all of them counts.
        console.say(f"Serving the models of Triton at {', '.join(options.triton)} on {gateway.url}")
        summary.show_address_patterns(gateway.url)
        if settings.reading.services:
            console.say(f"Of the services in {options.config}, only the tokens are used; the rest takes a build")
        if not children.wait_until(gateway.workers.ready, _WARN_AFTER_SECONDS, check):
            console.warn(
                "Triton does not answer, or has no model ready; check that --triton names its gRPC port, "
                "and that both sides agree on TLS and its certificates"
            )
            children.wait_until(gateway.workers.ready, check=check)
            console.say("Triton is ready")
        children.check_forever(check)


def _serve_embedded(options: ServeOptions, settings: _Settings, workspace: children.Workspace) -> NoReturn:
    installed = installation.find()
    # These need psutil, which a gateway-only install lacks.
    from tritongate.supervisor.fleet.builder import Builder
    from tritongate.supervisor.fleet.fleet import Fleet
    from tritongate.supervisor.triton import lifecycle, server
    from tritongate.supervisor.triton.services import ServiceRepository

    output, socket = Path(options.repository or workspace.folder / "repository"), workspace.folder / "triton"
    tempfile.tempdir = str(workspace.folder)  # So that the downloads of a killed build are removed too.
    own_paths = [path for path in (options.record, options.access_log, options.triton_log, options.repository) if path]
    first = settings.reading.services

    # The workers start first, so that a taken port fails at once and /healthz answers meanwhile.
    # Triton starts after them but must also stop after them, so that they can drain. Hence the outer stack.
    with contextlib.ExitStack() as outer, _run_gateway(options, [f"unix:{socket}"], first, workspace) as gateway:
        gateway.warn_if_open([one.name for one in first if not one.policy.token_required])
        notes = CutoverNotes(lambda: settings.names)
        notes.show(gateway.config.settings)
        own_metrics = (gateway.host, options.triton_metrics_port) if options.triton_metrics_port else None
        setup = server.TritonSetup(installed, workspace, options.triton_log_file(workspace.folder), metrics=own_metrics)
        repository = ServiceRepository(workspace.folder, lambda: _symlink(socket, setup.grpc_socket))
        _, check_triton = outer.enter_context(lifecycle.running(setup, repository))
        builder = Builder(output, options.max_source_mb << 20, keeps_earlier=bool(options.repository))
        outer.callback(builder.release_memory)
        fleet = Fleet(builder, repository, gateway.config, summary.show_decisions, own_paths)

        def check() -> None:
            gateway.check()
            check_triton()

        def edit(edited: Sequence[ServiceConfig], given: Sequence[str]) -> None:
            fleet.edit(edited, given)
            gateway.warn_if_open([one.name for one in edited if not one.policy.token_required])

        def follow_changes() -> None:
            check()
            settings.follow_edits(edit, fleet.note_broken_edit)
            fleet.follow_changes()
            notes.show(gateway.config.settings)

        fleet.start(first)
        children.wait_until(fleet.finish_start, check=check)
        if not fleet.manifests:
            if not answers_without_triton(gateway.config.settings.cutover):
                raise UserError("no service can be served, for the causes above")
            # Clients may already depend on this gateway to reach the old server.
            console.error("no service can be served, for the causes above; the old server answers until one can")
            children.wait_until(lambda: fleet.manifests, check=follow_changes)
        children.wait_until(gateway.workers.ready, check=check)
        is_protected = gateway.config.is_protected
        summary.show_addresses(gateway.url, fleet.manifests, is_protected, mutual_tls=bool(options.tls_client_ca))
        console.say(f"Triton's log is {setup.log or 'this output'}. Ctrl-C stops everything.")
        children.check_forever(follow_changes)


@contextlib.contextmanager
def _run_gateway(
    options: ServeOptions, tritons: Sequence[str], known: Sequence[ServiceConfig], workspace: children.Workspace
) -> Iterator[_Gateway]:
    other_ports = (options.status_port, None if options.triton else options.triton_metrics_port)
    host, free = ports.check_free(options.host, [*options.port, *filter(None, other_ports)])
    tls = None
    if options.tls_cert and options.tls_key:
        tls = TlsFiles(options.tls_cert, options.tls_key, options.tls_client_ca)
    token_sources = tokens.TokenSources(
        options.token,
        known,
        options.token_file,
        all_known=not options.triton,
        on_loopback=ipaddress.ip_address(host).is_loopback,
    )
    starting = [] if options.triton else [service.name for service in known]
    cutover = CutoverFile(Path(options.cutover)) if options.cutover else None
    config = WorkerConfig(_worker_settings(options, tritons, starting), token_sources, tls, workspace.folder, cutover)
    workers = WorkerPool(workspace, config, host, free[: len(options.port)])
    url = f"{'https' if tls else 'http'}://{ports.bracketed(_WILDCARD_TO_LOOPBACK.get(host, host))}:{free[0]}"
    probes = status.PoolProbes(workers, config, workspace.folder)
    with contextlib.ExitStack() as stack:
        if options.status_port:
            routes = http_routes(probes, lambda: read_totals(workspace.folder))
            stack.enter_context(status.serving(host, options.status_port, routes))
        with workers.running() as check, probes.listening():
            yield _Gateway(workers, check, config, host, url)


def _worker_settings(options: ServeOptions, tritons: Sequence[str], starting: list[str]) -> WorkerSettings:
    return WorkerSettings(
        triton=list(tritons),
        starting=starting,
        token_names_checked=not options.triton,
        cors=options.cors,
        metrics_path=options.metrics_path,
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
def _symlink(link: Path, target: Path) -> Iterator[None]:
    """The workers reach Triton's socket through this link, and so only while it exists."""
    link.symlink_to(target)
    try:
        yield
    finally:
        link.unlink()
