"""`tritongate triton`."""

import contextlib
import ipaddress
from pathlib import Path
from typing import NoReturn

from gateway.metrics.counts import read_totals
from model_repository_tools.repository.source_copy import open_for_writing
from model_repository_tools.repository.writer import is_being_written
from tritongate.commands import console
from tritongate.commands.options import TritonOptions
from tritongate.supervisor.process import children, preflight
from tritongate.supervisor.process.file_changes import ChangeDetector, Growth, snapshot
from tritongate.supervisor.triton import installation, lifecycle
from tritongate.supervisor.triton.proxy import RemoteGateways
from tritongate.supervisor.triton.reconciler import Reconciler
from tritongate.supervisor.triton.repository import PrivateRepository, read_models, require_shell_safe, wait_for_build
from tritongate.supervisor.triton.server import TritonPorts, TritonSetup
from tritongate_core.errors import UserError, require_extra

_QUIET_SECONDS = 1.0


@console.dropping_unwritable_lines()
def run(options: TritonOptions) -> NoReturn:
    installed = installation.find()
    source = Path(options.repository).absolute()
    if not source.is_dir():
        raise UserError(f"there is no folder {source}; make one with `tritongate build SOURCE -o REPOSITORY`")
    wanted = (options.grpc_port, options.http_port, options.triton_metrics_port, options.metrics_port)
    host, _ = preflight.check_ports(options.host, list(filter(None, wanted)))
    public = TritonPorts(host, options.grpc_port, options.http_port)
    if not ipaddress.ip_address(host).is_loopback:
        console.warn(f"Triton checks no token, so let only the gateways reach its ports on {host}")
    with children.open_workspace() as workspace, _serving_metrics(host, options.metrics_port, workspace.folder):
        log = options.triton_log_file(workspace.folder)
        metrics = (host, options.triton_metrics_port) if options.triton_metrics_port else None
        setup = TritonSetup(installed, workspace, log, bool(public.http), public if options.fixed else None, metrics)
        (_serve_fixed if options.fixed else _serve_watched)(source, setup, public)


def _serve_watched(source: Path, setup: TritonSetup, public: TritonPorts) -> NoReturn:
    reconciler = Reconciler(PrivateRepository(setup.repository), RemoteGateways(setup, public))
    repository = WatchedRepository(source, reconciler)
    total = sum(map(len, reconciler.wanted.versions.values()))
    with lifecycle.running(setup, reconciler) as check:
        if total and not (reconciler.loaded() or reconciler.will_retry()):
            raise UserError(f"no model in {source} could be loaded")
        _show_ready(len(reconciler.loaded()), total, setup, public)
        children.check_forever(check, repository.follow_changes)


def _serve_fixed(source: Path, setup: TritonSetup, public: TritonPorts) -> NoReturn:
    found, models = read_models(source), lifecycle.FixedModels()
    for model in found:
        require_shell_safe(model.name)
    setup.repository.symlink_to(source)  # The user's own path may not be shell-safe.
    with lifecycle.running(setup, models) as check:
        if not models.loaded:
            raise UserError(f"no model in {source} could be loaded")
        _show_ready(len(models.loaded), len(found), setup, public)
        children.check_forever(check)


def _show_ready(loaded: int, total: int, setup: TritonSetup, public: TritonPorts) -> None:
    http = f" and HTTP at {preflight.bracketed(public.host)}:{public.http}" if public.http else ""
    console.say(f"Triton serves {loaded} of {total} models: gRPC at {public.grpc_address}{http}")
    console.say(f"Its log is {setup.log or 'this output'}. Ctrl-C stops it.")


def _serving_metrics(host: str, port: int | None, folder: Path) -> contextlib.AbstractContextManager[None]:
    if not port:
        return contextlib.nullcontext()
    require_extra("gateway", "--metrics-port", "pyvoy", "prometheus_client")
    from gateway.server import status

    return status.serving_plain_port(host, port, {"/metrics": status.metrics_route(lambda: read_totals(folder))})


class WatchedRepository:
    """Tells the reconciler to want whatever the user's repository holds."""

    def __init__(self, path: Path, reconciler: Reconciler) -> None:
        self._path = path
        self._reconciler = reconciler
        wait_for_build(path)
        self._growth = Growth(snapshot(path), lambda file: path.joinpath(*file.relative_to(path).parts[:1]))
        self._changes = ChangeDetector(self._read_state, _QUIET_SECONDS)
        self._has_changed = False
        reconciler.want(read_models(path))

    def follow_changes(self) -> None:
        self._has_changed |= self._changes.poll()
        if not self._has_changed or self._growth.folders or is_being_written(self._path):
            return
        models = read_models(self._path)
        if open_for_writing([Path(file.path) for model in models for file in model.files]):
            return
        self._has_changed = False
        if not models and self._reconciler.loaded():  # Probably a lost mount or the start of a copy.
            console.warn(f"{self._path} is gone or empty; its models go on serving")
        elif not self._changes.changed_again():
            self._reconciler.want(models)

    def _read_state(self) -> object:
        self._growth.observe(files := snapshot(self._path))
        return files
