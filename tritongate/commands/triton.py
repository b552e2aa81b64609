"""`tritongate triton`."""

from __future__ import annotations

import argparse
import functools
import ipaddress
from pathlib import Path

from tritongate.commands import console
from tritongate.supervisor.process import children, ports
from tritongate.supervisor.triton import installation
from tritongate.supervisor.triton.embedded import Embedded
from tritongate.supervisor.triton.keeper import Fixed
from tritongate.supervisor.triton.server import Ports, Setup, log_file
from tritongate_core.errors import UserError, require_extra


def run(arguments: argparse.Namespace) -> int:
    found = installation.find()
    require_extra("triton", "`tritongate triton`", "envoy")
    from tritongate.supervisor.triton import front

    repository = Path(arguments.repository).absolute()
    if not repository.is_dir():
        raise UserError(f"there is no folder {repository}; make one with `tritongate build SOURCE -o REPOSITORY`")
    host, _ = ports.claim(arguments.host, [arguments.grpc_port, *filter(None, [arguments.http_port])])
    public = Ports(host, arguments.grpc_port, arguments.http_port)
    if not ipaddress.ip_address(host).is_loopback:
        console.warn(f"Triton checks no token, so let only the gateways reach its ports on {host}")
    with children.open_run() as own:
        log = log_file(arguments.triton_log, own)
        setup = Setup(found, own, log, bool(public.http), public if arguments.fixed else None)
        door = functools.partial(front.running, setup, public)
        keeper = Fixed(setup, repository) if arguments.fixed else Embedded(setup, repository, door)
        with keeper.running() as (loads, check):
            for name, cause in loads.failures.items():
                console.error(f"{name} did not load: {cause}")
            if not loads.served:
                raise UserError(f"no model in {repository} could be loaded")
            http = f" and HTTP at {ports.bracketed(host)}:{public.http}" if public.http else ""
            console.say(
                f"Triton serves {len(loads.served)} of {loads.total} models: gRPC at {public.grpc_address}{http}"
            )
            console.say(f"Its log is {setup.log or 'this output'}. Ctrl-C stops it.")
            children.watch(check)
