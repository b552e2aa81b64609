"""Tracks the models that should be loaded: loads and unloads them, and reloads one whose process died."""

import asyncio
import collections
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from tritongate.supervisor.process import children
from tritongate.supervisor.triton.incidents import Incidents
from tritongate.supervisor.triton.repository import ModelFolder, PrivateRepository
from tritongate.supervisor.triton.server import ModelProcess, TritonLoadError, TritonProcess
from tritongate_core.errors import UserError
from tritongate_core.manifest import Policy

_log = logging.getLogger(__name__)
_MAX_LEAKED_MODELS = 100  # Triton is then restarted, to free their memory.
_UNLOAD_GRACE_SECONDS = 15  # How long past its service's deadline a model may take to finish its calls.


@dataclass
class _ServedModel:
    model: ModelFolder
    processes: Sequence[ModelProcess]
    backoff: children.Backoff = field(default_factory=children.Backoff)
    loaded: bool = True
    shared_bytes_at_load: int = 0

    def __post_init__(self) -> None:
        self.set_processes(self.processes)

    def set_processes(self, processes: Sequence[ModelProcess]) -> None:
        self.processes = processes
        self.shared_bytes_at_load = self.shared_bytes()

    def shared_bytes(self) -> int:
        return sum(process.shared_bytes() for process in self.processes)

    def healthy(self) -> bool:
        alive = sum(process.check_alive() for process in self.processes)
        return self.loaded and alive >= max(len(self.processes), self.model.min_processes)


class LoadedModels:
    """Survives restarts of Triton: `restore` loads into the new process what the last one served."""

    _triton: TritonProcess

    def __init__(self, repository: PrivateRepository, incidents: Incidents) -> None:
        self._repository = repository
        self._incidents = incidents
        self._served: dict[str, _ServedModel] = {}
        self._locks: dict[str, asyncio.Lock] = collections.defaultdict(asyncio.Lock)
        self.suspect_load = asyncio.Lock()
        """Held while loading a version that may have crashed Triton, so that another crash can be blamed on it."""

    @property
    def served(self) -> dict[str, ModelFolder]:
        return {name: served.model for name, served in self._served.items()}

    async def restore(self, triton: TritonProcess) -> None:
        self._triton = triton
        for calls_others in (False, True):  # A model loads after those that it calls.
            async with asyncio.TaskGroup() as loads:
                for served in self._served.values():
                    if served.model.calls_others == calls_others:
                        loads.create_task(self._reload(served, urgent=False))

    async def load(self, model: ModelFolder) -> None:
        """Load the model from the private repository. If that fails, an earlier model of that name keeps serving."""
        async with self._locks[model.name]:
            self._repository.touch(model.name)
            earlier = self._served.get(model.name)
            self._served[model.name] = _ServedModel(model, await self._triton.load(model.name))
        if earlier and not earlier.healthy():
            self._triton.record_leaked_model()

    async def replace_processes(self, name: str) -> None:
        """Load the model again. Its old processes serve until the new ones are warm, and go on if that fails."""
        async with self._locks[name]:
            if served := self._served.get(name):
                self._repository.touch(name)
                served.set_processes(await self._triton.load(name, urgent=True))

    def shared_memory_growth(self) -> dict[str, int]:
        """The bytes in /dev/shm that each model has taken since it was loaded."""
        return {name: one.shared_bytes() - one.shared_bytes_at_load for name, one in self._served.items()}

    async def unload(self, names: Iterable[str]) -> None:
        """Models that call others are unloaded first, and finish their calls before the rest are unloaded."""
        leaving = [self._served.pop(name) for name in names if name in self._served]
        for calls_others in (True, False):
            await asyncio.gather(*(self._unload(one) for one in leaving if one.model.calls_others == calls_others))

    async def reload_dead_models(self) -> None:
        """Runs until cancelled. This covers a hung process too, since the backends' watchdog ends it."""
        reloading: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            while self._triton.leaked_models < _MAX_LEAKED_MODELS:
                await asyncio.sleep(children.CHECK_SECONDS)
                reloading = {name: task for name, task in reloading.items() if not task.done()}
                for name, served in self._served.items():
                    if not (served.healthy() or name in reloading or self._locks[name].locked()):
                        reloading[name] = tasks.create_task(self._reload_dead(served))
            raise UserError(f"Triton holds on to the memory of {_MAX_LEAKED_MODELS} models that died")

    async def _reload_dead(self, served: _ServedModel) -> None:
        name, (service, version) = served.model.name, served.model.service_version
        if served.loaded:
            _log.warning("a process of %s died or hung; loading the model again", name)
            self._incidents.count_model_restart(served.model.service)
            self._triton.record_leaked_model()
            served.loaded = False
            # Unloading tells the gateways that the model is down. Skip it if they would fall back to an older version.
            versions = (other.service_version for other in self.served.values())
            if not any(prefix == service and number < version for prefix, number in versions):
                async with self._locks[name]:
                    if self._served.get(name) is served:
                        await self._triton.unload(name)
        await asyncio.sleep(served.backoff.next_delay())
        async with self._locks[name]:
            if self._served.get(name) is served and await self._reload(served, urgent=True):
                _log.info("%s is ready again", name)

    async def _reload(self, served: _ServedModel, *, urgent: bool) -> bool:
        name = served.model.name
        served.loaded = False
        self._repository.touch(name)
        try:
            served.set_processes(await self._triton.load(name, urgent=urgent))
        except TritonLoadError as error:
            _log.error("%s did not load again, and will be tried again: %s", name, error)
        else:
            served.loaded = True
        return served.loaded

    async def _unload(self, served: _ServedModel) -> None:
        async with self._locks[served.model.name]:
            await self._triton.unload(served.model.name)
        policy = served.model.manifest.policy if served.model.manifest else Policy()
        deadline = asyncio.get_running_loop().time() + policy.deadline_ms / 1000 + _UNLOAD_GRACE_SECONDS
        while served.healthy() and served.processes and asyncio.get_running_loop().time() < deadline:
            await asyncio.sleep(children.CHECK_SECONDS)
