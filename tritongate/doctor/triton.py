"""The Triton that `doctor` tries: NVIDIA's if `tritonserver` is on PATH, as in our image, else the embedded one."""

import importlib.metadata
import os
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from model_repository_tools.planning.report import ModelReport
from tritongate.supervisor.process import preflight
from tritongate.supervisor.process.children import Child, Workspace, wait_until
from tritongate.supervisor.triton import installation
from tritongate_core.contract.packed import PackedCall
from tritongate_core.contract.parameters import OUR_RUNTIME
from tritongate_core.errors import UserError
from tritongate_core.model_formats import STANDALONE, ModelFormat
from tritongate_core.processes import describe_exit
from tritongate_core.tensor import Tensor
from tritongate_core.wire import triton as wire

_START_SECONDS = 600  # A GPU that is newer than the framework compiles every kernel first.
_CALL_SECONDS = 120
_STOP_SECONDS = 30
_LOGGED_ERROR = re.compile(r"^(?:E[0-9]{4} [^]]*\]|error:) (.+)", re.MULTILINE)
_CHANNEL_OPTIONS = (("grpc.enable_http_proxy", 0), ("grpc.max_reconnect_backoff_ms", 200))


@dataclass(frozen=True)
class Triton:
    server: Path | None
    """NVIDIA's `tritonserver`; None for the embedded one."""

    @staticmethod
    def find() -> "Triton":
        server = shutil.which("tritonserver")
        return Triton(Path(server).resolve() if server else None)

    @property
    def embedded(self) -> bool:
        return self.server is None

    def check(self) -> str:
        if self.server is None:
            installation.find()
            return f"the embedded one, from nvidia-pytriton {importlib.metadata.version('nvidia-pytriton')}"
        backends = self.server.parents[1] / "backends"
        if not all((backends / model_format.own_backend / OUR_RUNTIME).exists() for model_format in STANDALONE):
            remedy = f"python3 -m model_repository_tools.backends.install {backends}"
            raise UserError(f"{self.server} lacks Tritongate's backends; run: {remedy}")
        release = os.environ.get("NVIDIA_TRITON_SERVER_VERSION", "unknown")
        return f"NVIDIA's, release {release}, at {self.server}"

    def native_backend(self, model_format: ModelFormat) -> Path | None:
        """The folder of NVIDIA's own backend for the format."""
        folder = self.server and self.server.parents[1] / "backends" / model_format.backend
        return folder if folder and (folder / f"libtriton_{model_format.backend}.so").exists() else None

    def backends(self, model_format: ModelFormat) -> tuple[str, ...]:
        """As the YAML's `backend` names them."""
        return ("native", "tritongate") if self.native_backend(model_format) else ("tritongate",)

    def infer(
        self, workspace: Workspace, repository: Path, model: ModelReport, inputs: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        """Start Triton on a repository of this one model, call it once, and stop it."""
        _, (port,) = preflight.check_ports("127.0.0.1", [0])
        # Triton's Python backend finds its packages through the first Python on PATH.
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
        command, log = self._command(repository, port), workspace.folder / "triton.log"
        with (
            workspace.run("Triton", command, {"PATH": path}, log, _STOP_SECONDS) as child,
            grpc.insecure_channel(f"127.0.0.1:{port}", _CHANNEL_OPTIONS) as channel,
        ):
            if not wait_until(lambda: _has_loaded(channel), _START_SECONDS, lambda: _check_running(child)):
                raise UserError(f"Triton did not load it within {_START_SECONDS} s; try again on an idle machine")
            call = channel.unary_unary(wire.MODEL_INFER)
            try:
                if not model.manifest.packed:
                    return wire.decode_response(call(wire.encode_request(model.name, inputs, (), {}), _CALL_SECONDS))
                packed = PackedCall(model.manifest.signatures[0].name, inputs)
                reply = call(wire.encode_packed_request(model.name, packed, 1, ""), _CALL_SECONDS)
                return dict(wire.decode_packed_response(reply).outputs)
            except grpc.RpcError as error:
                raise UserError(f"it loaded, but the call failed: {error.details()}; report this output") from None

    def _command(self, repository: Path, port: int) -> list[str]:
        if self.server is None:
            options = ["--fixed", f"--grpc-port={port}"]
            return [sys.executable, "-P", "-m", "tritongate", "triton", str(repository), *options]
        return [
            str(self.server),
            f"--model-repository={repository}",
            f"--backend-directory={self.server.parents[1] / 'backends'}",
            "--backend-config=python,stub-timeout-seconds=120",
            "--disable-auto-complete-config",
            "--grpc-address=127.0.0.1",
            f"--grpc-port={port}",
            "--allow-http=false",
            "--allow-metrics=false",
        ]


def _has_loaded(channel: grpc.Channel) -> bool:
    stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
    try:
        index = stub.RepositoryIndex(service_pb2.RepositoryIndexRequest(), timeout=1)
    except grpc.RpcError:  # Triton opens its port only once it has tried to load the model.
        return False
    return any(model.state == "READY" for model in index.models)


def _check_running(triton: Child) -> None:
    """Triton ends if it cannot load the model."""
    if (code := triton.process.poll()) is not None:
        text = "\n".join(triton.log_tail()).strip()
        errors = _LOGGED_ERROR.findall(text) or [text.rpartition("\n")[2]]
        cause = next((error for error in errors if "load" in error), errors[0])  # Triton also logs harmless errors.
        raise UserError(f"Triton {describe_exit(code)}: {cause}; if that names no remedy, report this output")
