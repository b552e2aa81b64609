"""`tritongate triton`."""

import contextlib
import ipaddress
from pathlib import Path

from tritongate.commands import console
from tritongate.commands.options import TritonOptions
from tritongate.supervisor.process import children, ports
from tritongate.supervisor.triton import installation, lifecycle, proxy
from tritongate.supervisor.triton.server import TritonPorts, TritonSetup
from tritongate_core.errors import UserError, require_extra


@console.dropping_unwritable_lines()
def run(options: TritonOptions) -> int:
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
        repository = (
            lifecycle.FixedRepository(source, workspace.folder)
            if options.fixed
            else lifecycle.WatchedRepository(source, workspace.folder, lambda: proxy.running(setup, public))
        )
        with lifecycle.running(setup, repository) as (load, check):
            for name, cause in load.failures.items():
                console.error(f"{name} did not load: {cause}")
            if not load.served:
                raise UserError(f"no model in {source} could be loaded")
            http = f" and HTTP at {ports.bracketed(host)}:{public.http}" if public.http else ""
            console.say(f"Triton serves {len(load.served)} of {load.total} models: gRPC at {public.grpc_address}{http}")
            console.say(f"Its log is {log or 'this output'}. Ctrl-C stops it.")
            children.check_forever(check)


def _serving_metrics(host: str, port: int | None, folder: Path) -> contextlib.AbstractContextManager[None]:
    if not port:
        return contextlib.nullcontext()
    require_extra("gateway", "--metrics-port", "pyvoy", "prometheus_client")
    from gateway.metrics.counts import read_totals
    from gateway.server.status import metrics_route
    from tritongate.supervisor.gateway import status

    return status.serving(host, port, {"/metrics": metrics_route(lambda: read_totals(folder))})
