"""`tritongate triton`."""

from __future__ import annotations

import argparse
import contextlib
from pathlib import Path

from model_repository_tools.errors import UserError
from tritongate import console
from tritongate.supervisor import children, installation, ports
from tritongate.supervisor.triton import Endpoint, run_triton


def run(arguments: argparse.Namespace) -> int:
    found = installation.find()
    repository = Path(arguments.repository).absolute()
    if not repository.is_dir():
        raise UserError(f"there is no folder {repository}; make one with `tritongate build SOURCE -o REPOSITORY`")
    host, _ = ports.claim(arguments.host, [arguments.grpc_port, *filter(None, [arguments.http_port])])
    endpoint = Endpoint(ports.bracketed(host), arguments.grpc_port, arguments.http_port)
    with contextlib.ExitStack() as stack:
        triton = stack.enter_context(
            run_triton(found, repository, stack.enter_context(children.run_folder()), endpoint)
        )
        states = triton.wait_for_loads()
        for name, failure in states.items():
            if failure:
                console.error(f"{name} did not load: {failure}")
        ready = sum(not failure for failure in states.values())
        if not ready:
            raise UserError(f"no model in {repository} could be loaded")
        http = f" and HTTP at {endpoint.host}:{endpoint.http_port}" if endpoint.http_port else ""
        console.say(f"Triton serves {ready} of {len(states)} models: gRPC at {endpoint.address}{http}")
        console.say(f"Its log is {triton.child.log}. Ctrl-C stops it.")
        children.watch([triton.child])
