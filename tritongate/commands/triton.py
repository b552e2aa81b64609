"""`tritongate triton`."""

import contextlib
import ipaddress
from pathlib import Path
from typing import NoReturn

from gateway.metrics.counts import Counts, read_totals
from tritongate.commands import console
from tritongate.commands.options import TritonOptions
from tritongate.supervisor.process import children, ports
from tritongate.supervisor.triton import installation, lifecycle
from tritongate.supervisor.triton.proxy import RemoteGateways
from tritongate.supervisor.triton.reconciler import Reconciler
from tritongate.supervisor.triton.repository import PrivateRepository, read_models, require_shell_safe
from tritongate.supervisor.triton.server import TritonPorts, TritonSetup
from tritongate.supervisor.triton.watched import WatchedRepository
from tritongate_core.errors import UserError, require_extra


@console.dropping_unwritable_lines()
def run(options: TritonOptions) -> NoReturn:
    installed = installation.find()
    source = Path(options.repository).absolute()
    if not source.is_dir():
        raise UserError(f"there is no folder {source}; make one with `tritongate build SOURCE -o REPOSITORY`")
    wanted = (options.grpc_port, options.http_port, options.triton_metrics_port, options.metrics_port)
    host, _ = ports.check_free(options.host, list(filter(None, wanted)))
    public = TritonPorts(host, options.grpc_port, options.http_port)
    if not ipaddress.ip_address(host).is_loopback:
        console.warn(f"Triton checks no token, so let only the gateways reach its ports on {host}")
    with children.open_workspace() as workspace, _serving_metrics(host, options.metrics_port, workspace.folder):
        log = options.triton_log_file(workspace.folder)
        metrics = (host, options.triton_metrics_port) if options.triton_metrics_port else None
        setup = TritonSetup(installed, workspace, log, bool(public.http), public if options.fixed else None, metrics)
        (_serve_fixed if options.fixed else _serve_watched)(source, setup, public)


def _serve_watched(source: Path, setup: TritonSetup, public: TritonPorts) -> NoReturn:
    counts = Counts(setup.workspace.folder, "supervisor")
    reconciler = Reconciler(PrivateRepository(setup.repository), RemoteGateways(setup, public), counts)
    repository = WatchedRepository(source, reconciler)
    total = sum(map(len, reconciler.wanted.versions.values()))
    with lifecycle.running(setup, reconciler, counts) as check:
        if total and not (reconciler.loaded() or reconciler.will_retry()):
            raise UserError(f"no model in {source} could be loaded")
        _show_ready(len(reconciler.loaded()), total, setup, public)
        children.check_forever(check, repository.follow_changes)


def _serve_fixed(source: Path, setup: TritonSetup, public: TritonPorts) -> NoReturn:
    found, models = read_models(source), lifecycle.FixedModels()
    for model in found:
        require_shell_safe(model.name)
    setup.repository.symlink_to(source)  # The user's own path may not be shell-safe.
    with lifecycle.running(setup, models, Counts(setup.workspace.folder, "supervisor")) as check:
        if not models.loaded:
            raise UserError(f"no model in {source} could be loaded")
        _show_ready(len(models.loaded), len(found), setup, public)
        children.check_forever(check)


def _show_ready(loaded: int, total: int, setup: TritonSetup, public: TritonPorts) -> None:
    http = f" and HTTP at {ports.bracketed(public.host)}:{public.http}" if public.http else ""
    console.say(f"Triton serves {loaded} of {total} models: gRPC at {public.grpc_address}{http}")
    console.say(f"Its log is {setup.log or 'this output'}. Ctrl-C stops it.")


def _serving_metrics(host: str, port: int | None, folder: Path) -> contextlib.AbstractContextManager[None]:
    if not port:
        return contextlib.nullcontext()
    require_extra("gateway", "--metrics-port", "pyvoy", "prometheus_client")
    from gateway.server import status

    return status.serving_plain_port(host, port, {"/metrics": status.metrics_route(lambda: read_totals(folder))})
