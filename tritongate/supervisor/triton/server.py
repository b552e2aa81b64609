"""One process of the embedded Triton, and the calls that control it."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
import sys
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from model_repository_tools.backends.install import install
from tritongate.supervisor.process import children, vitals
from tritongate.supervisor.process.ports import bracketed
from tritongate.supervisor.process.vitals import Vitals
from tritongate.supervisor.triton.installation import Installation
from tritongate_core.errors import UserError

_EXIT_SECONDS = 10
_FAREWELL_SECONDS = 5
_LOAD_SECONDS = 900
_LOADS_AT_ONCE = 4
_ANSWER_SECONDS = 5
_MISSED_ANSWERS = 3
_CHANNEL = (
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_metadata_size", 16 << 20),  # Why a load failed can be long.
)


class LoadError(Exception):
    """Triton lives, but could not load the model."""


@dataclass(frozen=True)
class Ports:
    host: str
    grpc: int
    http: int | None

    @property
    def grpc_address(self) -> str:
        return f"{bracketed(self.host)}:{self.grpc}"


@dataclass(frozen=True)
class Setup:
    installation: Installation
    run: children.Run
    log: Path | None
    http: bool = False
    ports: Ports | None = None
    """If set, Triton itself listens there. It then loads the whole repository as it starts, and has no load API."""

    @property
    def grpc_address(self) -> str:
        return self.ports.grpc_address if self.ports else f"unix:{self.grpc_socket}"

    @property
    def grpc_socket(self) -> Path:
        return self.run.folder / "grpc:1"  # Triton appends its port to the path.

    @property
    def http_socket(self) -> Path:
        return self.run.folder / "http"


def log_file(option: str | None, run: children.Run) -> Path | None:
    """None stands for our own output."""
    return None if option == "-" else Path(option or run.folder / "triton.log")


class Triton:
    def __init__(self, child: children.Child, channel: grpc.aio.Channel, repository: Path) -> None:
        self.child = child
        self.corpses = 0
        """How many models lost a process. Triton never finishes unloading those, nor frees their memory."""
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        self._repository = repository
        self._loads = asyncio.Semaphore(_LOADS_AT_ONCE)

    async def wait_until_live(self) -> None:
        while not await self._answers(0.5):
            self.child.check()

    async def watch(self) -> None:
        """Raise once it has ended, or no longer answers."""
        missed = 0
        while True:
            missed = 0 if await self._answers(_ANSWER_SECONDS, wait=False) else missed + 1
            if missed >= _MISSED_ANSWERS and self.child.process.poll() is None:
                self.child.process.kill()
                raise UserError("Triton no longer answers")
            for _ in range(5):
                self.child.check()
                await asyncio.sleep(vitals.LOOK_SECONDS)

    async def load(self, name: str, *, urgent: bool = False) -> list[Vitals]:
        """Return once the model is warm, with its new processes. A model of that name serves until then."""
        async with contextlib.nullcontext() if urgent else self._loads:
            earlier = self.processes(name)

            def started() -> list[Vitals]:
                return [process for pid, process in self.processes(name).items() if pid not in earlier]

            try:
                request = service_pb2.RepositoryModelLoadRequest(model_name=name)
                await self._stub.RepositoryModelLoad(request, timeout=_LOAD_SECONDS)
            except grpc.aio.AioRpcError as error:
                if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
                    for process in started():
                        process.kill()
                    raise LoadError(f"it did not load within {_LOAD_SECONDS} s") from None
                if not await self._answers(_ANSWER_SECONDS * _MISSED_ANSWERS, wait=False):
                    await asyncio.sleep(vitals.LOOK_SECONDS)
                    self.child.check()
                raise LoadError(self._cause(name, error.details() or "")) from None
            return started()

    async def unload(self, name: str) -> None:
        """The model takes no more calls, and ends once it has answered those that it holds."""
        with contextlib.suppress(grpc.aio.AioRpcError):  # `watch` deals with a Triton that does not answer.
            request = service_pb2.RepositoryModelUnloadRequest(model_name=name)
            await self._stub.RepositoryModelUnload(request, timeout=_LOAD_SECONDS)

    async def states(self) -> dict[str, str]:
        """For each model why it failed, or "" if it is ready."""
        try:
            models = (await self._stub.RepositoryIndex(service_pb2.RepositoryIndexRequest())).models
        except grpc.aio.AioRpcError as error:
            raise UserError(f"Triton does not list its models: {error.details()}") from None
        ready = {model.name for model in models if model.state == "READY"}
        return {model.name: "" if model.name in ready else self._cause(model.name, model.reason) for model in models}

    def processes(self, name: str = "") -> dict[int, Vitals]:
        """Those that run the model, or any model."""
        parent, folder = self.child.process.pid, f"{self._repository / name}/"
        found = vitals.children_of(parent)
        return {pid: Vitals(pid, parent) for pid, words in found if any(word.startswith(folder) for word in words)}

    async def _answers(self, seconds: float, *, wait: bool = True) -> bool:
        try:
            await self._stub.ServerLive(service_pb2.ServerLiveRequest(), timeout=seconds, wait_for_ready=wait)
        except grpc.aio.AioRpcError:
            return False
        return True

    def _cause(self, name: str, reason: str) -> str:
        if not reason or "failed to poll" in reason:  # A config that Triton refuses leaves its reason only in the log.
            lines = reversed(self.child.last_lines())
            reason = next(
                (line.partition("] ")[2] for line in lines if line[:1] == "E" and f"'{name}'" in line), reason
            )
        reason = reason.rpartition("is at UNAVAILABLE state: ")[2].partition("\n\nAt:")[0].rstrip(";\n")
        return reason.removeprefix("Internal: ").removeprefix("LoadError: ") or "no reason given"


@contextlib.asynccontextmanager
async def running(setup: Setup, repository: Path) -> AsyncIterator[Triton]:
    """Enters once it answers."""
    environment = {
        # The backend's stub ignores PYTHONPATH. It finds its packages through the first Python on PATH.
        "PATH": _before("PATH", Path(sys.executable).parent),
        "LD_LIBRARY_PATH": _before("LD_LIBRARY_PATH", *setup.installation.libraries),
    }
    # Without ports of its own it has no caller left when it is stopped. It still gets a moment, since only its own way
    # out removes the folder that it made in /tmp; that takes 2 s, and a second or more for each TensorFlow process.
    grace = _EXIT_SECONDS + 5 if setup.ports else _FAREWELL_SECONDS
    try:
        with setup.run.child("Triton", _command(setup, repository), environment, setup.log, grace) as child:
            async with grpc.aio.insecure_channel(setup.grpc_address, _CHANNEL) as channel:
                triton = Triton(child, channel, repository)
                try:
                    await triton.wait_until_live()
                    yield triton
                finally:
                    if triton.corpses:  # It would wait for them until its time is up.
                        child.process.kill()
    finally:
        prefix = setup.run.shared_memory
        for leftover in (setup.grpc_socket, setup.http_socket, *prefix.parent.glob(f"{prefix.name}*")):
            leftover.unlink(missing_ok=True)


def _command(setup: Setup, repository: Path) -> list[str]:
    grpc_host, _, grpc_port = setup.grpc_address.rpartition(":")
    http = [f"--http-address=unix:{setup.http_socket}"]
    if setup.ports:
        http = [f"--http-address={setup.ports.host}", f"--http-port={setup.ports.http}"]
    return [
        str(setup.installation.server),
        f"--model-repository={repository}",
        f"--model-control-mode={'none' if setup.ports else 'explicit'}",
        f"--backend-directory={_backends(setup)}",
        f"--backend-config=python,shm-region-prefix-name={setup.run.shared_memory.name}",
        "--backend-config=python,stub-timeout-seconds=120",
        f"--grpc-address={grpc_host}",
        f"--grpc-port={grpc_port}",
        f"--allow-http={setup.http}".lower(),
        *(http if setup.http else []),
        "--allow-metrics=false",
        "--disable-auto-complete-config",  # Our configs are complete, and completing one loads the model twice.
        f"--model-load-thread-count={4 * _LOADS_AT_ONCE}",  # A replacement must not wait behind an update.
        "--exit-on-error=false",  # One broken model must not stop the others.
        "--strict-readiness=false",
        f"--exit-timeout-secs={_EXIT_SECONDS}",
    ]


def _backends(setup: Setup) -> Path:
    backends = setup.run.folder / "backends"
    if not backends.exists():
        (backends / "python").mkdir(parents=True)
        for file in setup.installation.python_backend:
            Path(shutil.copy(file, backends / "python")).chmod(0o755)
        install(backends)
    return backends


def _before(variable: str, *folders: Path) -> str:
    return os.pathsep.join([*map(str, folders), *filter(None, [os.environ.get(variable)])])
