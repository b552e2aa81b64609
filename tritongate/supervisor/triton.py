"""Runs the embedded Triton."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from model_repository_tools.backends.install import install
from tritongate.supervisor import children
from tritongate.supervisor.installation import Installation

_EXIT_SECONDS = 10


@dataclass(frozen=True)
class Endpoint:
    host: str
    """An IP address, or `unix:PATH`. Triton appends the port to either."""
    grpc_port: int
    http_port: int | None = None

    @property
    def address(self) -> str:
        return f"{self.host}:{self.grpc_port}"


@dataclass(frozen=True)
class Triton:
    child: children.Child
    endpoint: Endpoint

    def wait_for_loads(self) -> dict[str, str]:
        """Return for each model why it failed, or "" if it is ready. Triton listens once all loads have settled."""
        options = (
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 100),
            ("grpc.enable_http_proxy", 0),
        )
        with grpc.insecure_channel(self.endpoint.address, options) as channel:
            ask = service_pb2_grpc.GRPCInferenceServiceStub(channel).RepositoryIndex
            while True:
                self.child.check()
                with contextlib.suppress(grpc.RpcError):
                    models = ask(service_pb2.RepositoryIndexRequest(), timeout=0.5, wait_for_ready=True).models
                    ready = {model.name for model in models if model.state == "READY"}
                    return {
                        model.name: "" if model.name in ready else self._cause(model.name, model.reason)
                        for model in models
                    }

    def _cause(self, name: str, reason: str) -> str:
        if not reason and self.child.log:  # A config that Triton refuses leaves its reason only in the log.
            lines = self.child.log.read_text(errors="replace").splitlines()
            reason = next(
                (line.partition("] ")[2] for line in lines if line.startswith("E") and f"'{name}'" in line), ""
            )
        return (
            reason.partition("\n\nAt:")[0].removeprefix("Internal: ").removeprefix("LoadError: ") or "no reason given"
        )


@contextlib.contextmanager
def run_triton(installation: Installation, repository: Path, folder: Path, endpoint: Endpoint) -> Iterator[Triton]:
    backends = folder / "backends"
    (backends / "python").mkdir(parents=True)
    for file in installation.python_backend:
        Path(shutil.copy(file, backends / "python")).chmod(0o755)
    install(backends)
    shared_memory = f"tritongate_{os.getpid()}_{secrets.token_hex(4)}_"
    command = [
        str(installation.server),
        f"--model-repository={repository}",
        f"--backend-directory={backends}",
        f"--backend-config=python,shm-region-prefix-name={shared_memory}",
        "--backend-config=python,stub-timeout-seconds=120",
        f"--grpc-address={endpoint.host}",
        f"--grpc-port={endpoint.grpc_port}",
        f"--allow-http={endpoint.http_port is not None}".lower(),
        *(
            [f"--http-address={endpoint.host.strip('[]')}", f"--http-port={endpoint.http_port}"]
            if endpoint.http_port
            else []
        ),
        "--allow-metrics=false",
        "--disable-auto-complete-config",  # Our configs are complete, and completing one loads the model twice.
        "--exit-on-error=false",  # One broken model must not stop the others.
        "--strict-readiness=false",
        f"--exit-timeout-secs={_EXIT_SECONDS}",
    ]
    environment = {
        # The backend's stub ignores PYTHONPATH. It finds its packages through the first Python on PATH.
        "PATH": _before("PATH", Path(sys.executable).parent),
        "LD_LIBRARY_PATH": _before("LD_LIBRARY_PATH", *installation.libraries),
    }
    try:
        with children.running("Triton", command, environment, folder / "triton.log", _EXIT_SECONDS + 5) as child:
            yield Triton(child, endpoint)
    finally:
        for leftover in Path("/dev/shm").glob(f"{shared_memory}*"):
            leftover.unlink(missing_ok=True)


def _before(variable: str, *folders: Path) -> str:
    return os.pathsep.join([*map(str, folders), *filter(None, [os.environ.get(variable)])])
