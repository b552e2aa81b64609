"""`tritongate serve`: the gateway, in front of either the embedded Triton or a remote one."""

import contextlib
import ipaddress
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from gateway.metrics.counts import read_totals
from gateway.server import status
from gateway.server.settings import WorkerSettings
from model_repository_tools.sources.service import ServiceConfig
from tritongate.commands import console, services, summary
from tritongate.commands.options import ServeOptions
from tritongate.commands.services import WatchedSettings
from tritongate.supervisor.gateway import certificates, tokens
from tritongate.supervisor.gateway.config import TlsFiles, WorkerConfig
from tritongate.supervisor.gateway.cutover_file import CutoverFile
from tritongate.supervisor.gateway.workers import LocalGateways, WorkerPool
from tritongate.supervisor.process import children, preflight
from tritongate.supervisor.triton import installation
from tritongate_core.errors import UserError

if TYPE_CHECKING:
    from tritongate.supervisor.fleet.fleet import Fleet
    from tritongate.supervisor.triton.reconciler import Reconciler

_WARN_AFTER_SECONDS = 5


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
    settings = WatchedSettings(options)
    if settings.reading.errors and (options.triton or not settings.reading.services):
        return 1
    if not (options.triton or settings.reading.services or settings.reading.files):
        raise UserError(services.NO_SOURCE)
    with children.open_workspace(runs_triton=not options.triton) as workspace:
        return (_serve_remote if options.triton else _serve_embedded)(options, settings, workspace)


def _serve_remote(options: ServeOptions, settings: WatchedSettings, workspace: children.Workspace) -> NoReturn:
    with _run_gateway(options, options.triton, settings.reading.services, workspace) as gateway:

        def check() -> None:
            gateway.check()
            if settings.poll() and not settings.reading.errors:
                gateway.config.set_services(settings.reading.services, settings.reading.tokens)

        _warn_if_open(gateway, [""])  # Triton may hold any service, so only a token for all of them counts.
        console.say(f"Serving the models of Triton at {', '.join(options.triton)} on {gateway.url}")
        summary.show_address_patterns(gateway.url)
        if settings.reading.services:
            console.say(f"Of the services in {options.config}, only the tokens are used; the rest takes a build")
        is_triton_ready = partial(gateway.probes.is_ready, on_our_side=True)
        if not children.wait_until(is_triton_ready, _WARN_AFTER_SECONDS, check):
            console.warn(
                "Triton does not answer, or has no model ready; check that --triton names its gRPC port, "
                "and that both sides agree on TLS and its certificates"
            )
            children.wait_until(is_triton_ready, check=check)
            console.say("Triton is ready")
        children.check_forever(check)


def _serve_embedded(options: ServeOptions, settings: WatchedSettings, workspace: children.Workspace) -> NoReturn:
    installed = installation.find()
    # These need psutil, which a gateway-only install lacks.
    from tritongate.supervisor.fleet.builder import Builder
    from tritongate.supervisor.fleet.fleet import Fleet
    from tritongate.supervisor.triton import lifecycle, server
    from tritongate.supervisor.triton.reconciler import Reconciler
    from tritongate.supervisor.triton.repository import PrivateRepository

    tempfile.tempdir = str(workspace.folder)  # So that the downloads of a killed build are removed too.
    own_paths = [path for path in (options.record, options.access_log, options.triton_log, options.repository) if path]
    first, link = settings.reading.services, workspace.folder / "triton"

    # The workers start first, so that a taken port fails at once and /healthz answers meanwhile.
    # Triton starts after them but must also stop after them, so that they can drain. Hence the outer stack.
    with contextlib.ExitStack() as outer, _run_gateway(options, [f"unix:{link}"], first, workspace) as gateway:
        config = gateway.config
        _warn_if_open(gateway, [one.name for one in first if not one.policy.token_required])
        own_metrics = (gateway.host, options.triton_metrics_port) if options.triton_metrics_port else None
        setup = server.TritonSetup(installed, workspace, options.triton_log_file(workspace.folder), metrics=own_metrics)
        workers = LocalGateways(config, link, setup.grpc_socket)
        reconciler = Reconciler(PrivateRepository(setup.repository, links_files=True), workers)
        check_triton = outer.enter_context(lifecycle.running(setup, reconciler))
        builder = Builder(options.repository, workspace.folder, options.max_source_mb << 20, summary.show_decisions)
        outer.callback(builder.release_memory)
        fleet = Fleet(builder, reconciler, config, own_paths)

        def follow_changes() -> None:
            gateway.check()
            check_triton()
            _follow_edits(settings, gateway, fleet, reconciler)
            fleet.follow_sources()

        follow_changes()
        children.wait_until(lambda: not config.settings.starting, check=follow_changes)
        if not reconciler.loaded():
            if fleet.expects_a_model():
                console.say(f"Waiting for a model on {gateway.url}. Ctrl-C stops everything.")
            elif (plan := config.settings.cutover) and plan.old:  # Clients may already depend on this gateway.
                console.error("no service can be served, for the causes above; the old server answers until one can")
            else:
                raise UserError("no service can be served, for the causes above")
        children.wait_until(
            lambda: reconciler.loaded() and gateway.probes.is_ready(on_our_side=True), check=follow_changes
        )
        manifests = filter(None, (model.manifest for model in reconciler.loaded()))
        summary.show_addresses(gateway.url, manifests, config.is_protected, mutual_tls=bool(options.tls_client_ca))
        console.say(f"Triton's log is {setup.log or 'this output'}. Ctrl-C stops everything.")
        children.check_forever(follow_changes)


def _follow_edits(settings: WatchedSettings, gateway: WorkerPool, fleet: "Fleet", reconciler: "Reconciler") -> None:
    """A live edit, from start to end. Each step is whole in its file; all but the first are in the supervisor."""
    # 1. services.py reads the settings files, once they have changed and settled.
    if not (settings.poll() or fleet.may_retry_edit()):
        return
    if (edit := settings.reading).errors:
        fleet.note_broken_edit()
        return
    try:
        # 2. gateway/config.py gives the workers the tokens.
        with gateway.config.guarding(edit.services, edit.tokens):
            # 3. fleet/fleet.py builds the services that are added or changed: all of them, or the edit waits.
            models = fleet.build_edit(edit.services)
    except UserError as error:
        console.error(error)
        return
    # 4. triton/states.py picks each version's next action, from what is wanted and what is actual.
    # 5. triton/reconciler.py carries the actions out, on Triton's thread.
    # 6. triton/models.py loads all of a version's models, or none.
    reconciler.want(models)
    console.say("Read the settings again")
    _warn_if_open(gateway, [one.name for one in edit.services if not one.policy.token_required])


@contextlib.contextmanager
def _run_gateway(
    options: ServeOptions, tritons: Sequence[str], known: Sequence[ServiceConfig], workspace: children.Workspace
) -> Iterator[WorkerPool]:
    other_ports = (options.status_port, None if options.triton else options.triton_metrics_port)
    host, free = preflight.check_ports(options.host, [*options.port, *filter(None, other_ports)])
    tls = None
    if options.tls_cert and options.tls_key:
        tls = TlsFiles(options.tls_cert, options.tls_key, options.tls_client_ca)
    token_sources = tokens.TokenSources(
        options.token,
        known,
        options.token_file,
        all_known=not options.triton,
        on_loopback=ipaddress.ip_address(host).is_loopback,
        yaml_files=options.yaml_files,
    )
    starting = [] if options.triton else [service.name for service in known]
    cutover = CutoverFile(Path(options.cutover)) if options.cutover else None
    settings = _worker_settings(options, tritons, starting, workspace.folder)
    config = WorkerConfig(settings, token_sources, tls, workspace.folder, cutover)
    workers = WorkerPool(workspace, config, host, free[: len(options.port)])
    routes = status.http_routes(workers.probes, partial(read_totals, workspace.folder))
    with contextlib.ExitStack() as stack:
        if options.status_port:
            stack.enter_context(status.serving_plain_port(host, options.status_port, routes))
        stack.enter_context(workers.running())
        yield workers


def _worker_settings(
    options: ServeOptions, tritons: Sequence[str], starting: list[str], folder: Path
) -> WorkerSettings:
    """A setting takes the option of its own name, and one that ends in _bytes takes the option that ends in _mb."""
    given = {
        name.replace("_mb", "_bytes"): value << 20 for name, value in vars(options).items() if name.endswith("_mb")
    }
    given |= vars(options) | {
        "triton": list(tritons),
        "starting": starting,
        "cutover": None,  # The option is only the file's path.
        "token_names_checked": not options.triton,
        "clients_verified": bool(options.tls_client_ca),
        "triton_ca": options.triton_ca and certificates.read_certificates(options.triton_ca),
    }
    if options.triton_cert and options.triton_key:
        identity = certificates.read_identity(options.triton_cert, options.triton_key, folder)
        given["triton_cert"], given["triton_key"] = identity
    return WorkerSettings(**{one.name: given[one.name] for one in fields(WorkerSettings) if one.name in given})


def _warn_if_open(gateway: WorkerPool, names: Sequence[str]) -> None:
    host = gateway.host
    if not ipaddress.ip_address(host).is_loopback and not all(map(gateway.config.is_protected, names)):
        console.warn(f"anyone who can reach {host} can call the services that have no token; set one with --token")
