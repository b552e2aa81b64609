"""One process of the embedded Triton, and the calls that control it."""

import asyncio
import contextlib
import os
import re
import shutil
import sys
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import grpc
import psutil
from tritonclient.grpc import service_pb2, service_pb2_grpc

from model_repository_tools.backends.install import install
from tritongate.supervisor.process import children
from tritongate.supervisor.process.preflight import bracketed
from tritongate.supervisor.triton.installation import Installation
from tritongate.supervisor.triton.repository import ModelFolder
from tritongate_core.errors import UserError
from tritongate_core.processes import cuda_environment

_EXIT_SECONDS = 10
_IDLE_EXIT_SECONDS = 5
_LOAD_SECONDS = 900
_MAX_PARALLEL_LOADS = 4
_MAX_LEAKED_MODELS = 100  # Triton is then restarted, to free their memory.
_PING_SECONDS = 5
_MAX_MISSED_PINGS = 3
_CHANNEL_OPTIONS = (
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_metadata_size", 16 << 20),  # The message of a failed load can be long.
)
# Triton gives the cause of a failed load only as text. These match its own wording.
_CONFIG_REFUSED = re.compile(r"failed to load '[^']*', failed to poll from model repository")
_PROCESS_DIED = re.compile(r"Stub process '[^']*' is not healthy")
_LOGGED_ERROR = re.compile(r"E[0-9]{4} [^]]*\] (.+)")
_CAUSE_PREFIX = re.compile(
    r"\A(load failed for model '[^']*': )?(version [0-9]+ is at UNAVAILABLE state: )?(Internal: )?(LoadError: )?"
)


class TritonLoadError(Exception):
    """Triton is running, but could not load the model."""

    def __init__(self, model: str, cause: str) -> None:
        super().__init__(cause)
        self.model = model
        self.was_killed = _PROCESS_DIED.match(cause) is not None


@dataclass(frozen=True)
class TritonPorts:
    host: str
    grpc: int
    http: int | None

    @property
    def grpc_address(self) -> str:
        return f"{bracketed(self.host)}:{self.grpc}"


@dataclass(frozen=True)
class TritonSetup:
    installation: Installation
    workspace: children.Workspace
    log: Path | None
    """None means our own output."""
    http: bool = False
    ports: TritonPorts | None = None
    """If set, Triton listens on these itself. It then loads the whole repository at start-up, and has no load API."""
    metrics: tuple[str, int] | None = None
    """The host and port on which Triton serves its own metrics."""

    @property
    def grpc_address(self) -> str:
        return self.ports.grpc_address if self.ports else f"unix:{self.grpc_socket}"

    @property
    def repository(self) -> Path:
        return self.workspace.folder / "models"

    @property
    def grpc_socket(self) -> Path:
        return self.workspace.folder / "grpc:1"  # Triton appends its port to the path.

    @property
    def http_socket(self) -> Path:
        return self.workspace.folder / "http"


class ModelProcess:
    """A child of Triton that runs one instance of a model."""

    def __init__(self, process: psutil.Process, regions: Sequence[Path]) -> None:
        self._regions = regions
        self.pid = process.pid
        self._process = process
        self._stopped_checks = 0
        self._first_shared_bytes = self.shared_bytes()

    def check_alive(self) -> bool:
        """Call this every CHECK_SECONDS. It also kills a frozen process."""
        try:
            status = self._process.status() if self._process.is_running() else psutil.STATUS_DEAD
        except psutil.Error:
            return False
        self._stopped_checks = self._stopped_checks + 1 if status == psutil.STATUS_STOPPED else 0
        if self._stopped_checks >= children.MAX_STOPPED_CHECKS:
            self.kill()
        return status not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)

    def shared_bytes(self) -> int:
        """The space that it holds in /dev/shm."""
        return _total_size(self._regions)

    def grown_bytes(self) -> int:
        return self.shared_bytes() - self._first_shared_bytes

    def memory_bytes(self) -> int:
        """Its proportional set size, so that a library which several processes share counts once in their sum."""
        try:
            return int(self._process.memory_full_info().pss)
        except psutil.Error:
            return 0

    def kill(self) -> None:
        with contextlib.suppress(psutil.Error):
            self._process.kill()


class TritonProcess:
    def __init__(self, child: children.Child, channel: grpc.aio.Channel, repository: Path, shm_prefix: Path) -> None:
        self.leaked_models = 0
        """How many models lost a process. Triton never finishes unloading those, and never frees their memory."""
        self._child = child
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        self._repository = repository
        self._shm_prefix = shm_prefix
        self._loads = asyncio.Semaphore(_MAX_PARALLEL_LOADS)

    def leaked_shared_bytes(self) -> int:
        """The space in /dev/shm that belongs to no living process."""
        held = _total_size(self._shm_prefix.parent.glob(f"{self._shm_prefix.name}*"))
        return held - sum(process.shared_bytes() for process in self.model_processes())

    def check(self) -> None:
        self._child.check()

    async def wait_until_live(self) -> None:
        while not await self._ping(0.5):
            self.check()

    async def monitor(self) -> None:
        """Raise once Triton has exited, or has stopped answering."""
        missed = 0
        while True:
            missed = 0 if await self._ping(_PING_SECONDS, wait=False) else missed + 1
            if missed >= _MAX_MISSED_PINGS and self._child.process.poll() is None:
                self._child.process.kill()
                raise UserError("Triton no longer answers")
            if self.leaked_models >= _MAX_LEAKED_MODELS:
                raise UserError(f"Triton holds on to the memory of {_MAX_LEAKED_MODELS} models that died")
            for _ in range(5):
                self.check()
                await asyncio.sleep(children.CHECK_SECONDS)

    async def load(self, model: ModelFolder, *, urgent: bool = False) -> list[ModelProcess]:
        """Return the model's new processes once it is warm. Until then, an earlier model of that name keeps serving.

        An `urgent` load does not queue behind the others.
        """
        name = model.name
        async with contextlib.nullcontext() if urgent else self._loads:
            earlier = {process.pid for process in self.model_processes(name)}

            def started() -> list[ModelProcess]:
                return [process for process in self.model_processes(name) if process.pid not in earlier]

            try:
                request = service_pb2.RepositoryModelLoadRequest(model_name=name)
                await self._stub.RepositoryModelLoad(request, timeout=_LOAD_SECONDS)
            except grpc.aio.AioRpcError as error:
                if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
                    for process in started():
                        process.kill()
                    raise TritonLoadError(name, f"it did not load within {_LOAD_SECONDS} s") from None
                # If Triton has crashed, report that rather than blame the model.
                if not await self._ping(_PING_SECONDS * _MAX_MISSED_PINGS, wait=False):
                    await asyncio.sleep(children.CHECK_SECONDS)
                    self.check()
                hint = "; on a machine without a GPU, build it with --device cpu" if model.needs_gpu else ""
                raise TritonLoadError(name, self._cause(name, error.details() or "") + hint) from None
            return started()

    async def unload(self, name: str) -> None:
        """The model stops taking calls, and exits once it has answered those in flight."""
        with contextlib.suppress(grpc.aio.AioRpcError):  # `monitor` deals with a Triton that does not answer.
            request = service_pb2.RepositoryModelUnloadRequest(model_name=name)
            await self._stub.RepositoryModelUnload(request, timeout=_LOAD_SECONDS)

    async def load_errors(self) -> dict[str, str]:
        """For each model, why it did not load, or "" if it is ready."""
        try:
            models = (await self._stub.RepositoryIndex(service_pb2.RepositoryIndexRequest())).models
        except grpc.aio.AioRpcError as error:
            raise UserError(f"Triton does not list its models: {error.details()}") from None
        ready = {model.name for model in models if model.state == "READY"}
        return {model.name: "" if model.name in ready else self._cause(model.name, model.reason) for model in models}

    def model_processes(self, name: str = "") -> list[ModelProcess]:
        """The processes of one model, or of all. Each one's command line has its model's path and its region."""
        folder, found = f"{self._repository / name}/", []
        with contextlib.suppress(psutil.NoSuchProcess):  # `monitor` deals with a Triton that has exited.
            for process in psutil.Process(self._child.process.pid).children():
                with contextlib.suppress(psutil.Error):
                    words = process.cmdline()
                    if any(word.startswith(folder) for word in words):
                        regions = [word for word in words if word.startswith(self._shm_prefix.name)]
                        found.append(ModelProcess(process, [self._shm_prefix.with_name(one) for one in regions]))
        return found

    async def _ping(self, seconds: float, *, wait: bool = True) -> bool:
        try:
            await self._stub.ServerLive(service_pb2.ServerLiveRequest(), timeout=seconds, wait_for_ready=wait)
        except grpc.aio.AioRpcError:
            return False
        return True

    def _cause(self, name: str, reason: str) -> str:
        if not reason or _CONFIG_REFUSED.match(reason):  # Why Triton refused a config is only in its log.
            errors = filter(None, map(_LOGGED_ERROR.fullmatch, reversed(self._child.log_tail())))
            reason = next((error[1] for error in errors if f"'{name}'" in error[1]), reason)
        without_traceback = reason.partition("\n\nAt:")[0].rstrip(";.\n")
        return _CAUSE_PREFIX.sub("", without_traceback) or "no reason given"


@contextlib.asynccontextmanager
async def running(setup: TritonSetup) -> AsyncIterator[TritonProcess]:
    """Start Triton. Enters once it answers."""
    environment = {
        # The backend's stub ignores PYTHONPATH. It finds its packages through the first Python on PATH.
        "PATH": _search_path(Path(sys.executable).parent, os.environ.get("PATH")),
        "LD_LIBRARY_PATH": _search_path(*setup.installation.libraries, cuda_environment().get("LD_LIBRARY_PATH")),
    }
    # Without ports of its own, Triton has no calls left to finish when it is stopped. It still gets a short time,
    # since only a clean exit removes its folder in /tmp. That takes 2 s, plus 1 s or more per TensorFlow process.
    grace = _EXIT_SECONDS + 5 if setup.ports else _IDLE_EXIT_SECONDS
    try:
        with setup.workspace.run("Triton", _command(setup), environment, setup.log, grace) as child:
            async with grpc.aio.insecure_channel(setup.grpc_address, _CHANNEL_OPTIONS) as channel:
                triton = TritonProcess(child, channel, setup.repository, setup.workspace.shm_prefix)
                try:
                    await triton.wait_until_live()
                    yield triton
                finally:
                    if triton.leaked_models:  # Triton would wait for them to unload until its exit timeout.
                        child.process.kill()
    finally:
        prefix = setup.workspace.shm_prefix
        for leftover in (setup.grpc_socket, setup.http_socket, *prefix.parent.glob(f"{prefix.name}*")):
            leftover.unlink(missing_ok=True)


def _command(setup: TritonSetup) -> list[str]:
    grpc_host, _, grpc_port = setup.grpc_address.rpartition(":")
    http = [f"--http-address=unix:{setup.http_socket}"]
    if setup.ports:
        http = [f"--http-address={setup.ports.host}", f"--http-port={setup.ports.http}"]
    metrics = [f"--metrics-address={setup.metrics[0]}", f"--metrics-port={setup.metrics[1]}"] if setup.metrics else []
    return [
        str(setup.installation.server),
        f"--model-repository={setup.repository}",
        f"--model-control-mode={'none' if setup.ports else 'explicit'}",
        f"--backend-directory={_install_backends(setup)}",
        f"--backend-config=python,shm-region-prefix-name={setup.workspace.shm_prefix.name}",
        "--backend-config=python,stub-timeout-seconds=120",
        f"--grpc-address={grpc_host}",
        f"--grpc-port={grpc_port}",
        f"--allow-http={setup.http}".lower(),
        *(http if setup.http else []),
        f"--allow-metrics={bool(metrics)}".lower(),
        *metrics,
        "--disable-auto-complete-config",  # Our configs are complete, and completing one loads the model twice.
        f"--model-load-thread-count={4 * _MAX_PARALLEL_LOADS}",  # Spare threads for the urgent loads.
        "--exit-on-error=false",  # One broken model must not stop the others.
        "--strict-readiness=false",
        f"--exit-timeout-secs={_EXIT_SECONDS}",
    ]


def _install_backends(setup: TritonSetup) -> Path:
    backends = setup.workspace.folder / "backends"
    if not backends.exists():
        (backends / "python").mkdir(parents=True)
        for file in setup.installation.python_backend:
            Path(shutil.copy(file, backends / "python")).chmod(0o755)
        for native in setup.installation.native_backends:
            shutil.copytree(native, backends / native.name)
        install(backends)
    return backends


def _total_size(files: Iterable[Path]) -> int:
    total = 0
    for file in files:
        with contextlib.suppress(FileNotFoundError):
            total += file.stat().st_size
    return total


def _search_path(*entries: Path | str | None) -> str:
    return os.pathsep.join(map(str, filter(None, entries)))
