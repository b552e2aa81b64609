"""The models that should be loaded: loads, replaces and retires them, and heals one whose process died."""

from __future__ import annotations

import asyncio
import collections
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from tritongate.commands import console
from tritongate.supervisor.process import children, vitals
from tritongate.supervisor.triton.mirror import Mirror, Model
from tritongate.supervisor.triton.server import LoadError, Triton
from tritongate_core.errors import UserError
from tritongate_core.manifest import Policy

_MOST_CORPSES = 100
_FINISH_SECONDS = 15


@dataclass
class _Served:
    model: Model
    processes: Sequence[vitals.Vitals]
    backoff: children.Backoff = field(default_factory=children.Backoff)
    loaded: bool = True

    def healthy(self) -> bool:
        living = sum(process.look() for process in self.processes)
        return self.loaded and living >= max(len(self.processes), self.model.processes)


class Models:
    """Outlives Triton's processes: `restore` brings a new one to where the last one was."""

    _triton: Triton

    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror
        self._served: dict[str, _Served] = {}
        self._locks: dict[str, asyncio.Lock] = collections.defaultdict(asyncio.Lock)

    @property
    def served(self) -> dict[str, Model]:
        return {name: served.model for name, served in self._served.items()}

    async def restore(self, triton: Triton) -> None:
        self._triton = triton
        for callers in (False, True):
            async with asyncio.TaskGroup() as loads:
                for served in self._served.values():
                    if served.model.calls_others == callers:
                        loads.create_task(self._load_again(served, urgent=False))

    async def load(self, model: Model) -> None:
        """Load what the mirror holds under the model's name. If that fails, an earlier load goes on serving."""
        async with self._locks[model.name]:
            self._mirror.touch(model.name)
            earlier = self._served.get(model.name)
            self._served[model.name] = _Served(model, await self._triton.load(model.name))
        if earlier and not earlier.healthy():
            self._triton.corpses += 1

    async def unload(self, names: Iterable[str]) -> None:
        """Those that call others go first, and finish their calls before the others go."""
        leaving = [self._served.pop(name) for name in names if name in self._served]
        for callers in (True, False):
            await asyncio.gather(*(self._unload(one) for one in leaving if one.model.calls_others == callers))

    async def heal(self) -> None:
        """Runs until cancelled. A process that hangs is ended by the backends' watchdog, and then found dead here."""
        healing: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            while self._triton.corpses < _MOST_CORPSES:
                await asyncio.sleep(vitals.LOOK_SECONDS)
                healing = {name: task for name, task in healing.items() if not task.done()}
                for name, served in self._served.items():
                    if not (served.healthy() or name in healing or self._locks[name].locked()):
                        healing[name] = tasks.create_task(self._replace(served))
            raise UserError(f"Triton holds on to the memory of {_MOST_CORPSES} models that died")

    async def _replace(self, served: _Served) -> None:
        name, (service, version) = served.model.name, served.model.release
        if served.loaded:
            console.warn(f"a process of {name} died or hung; loading the model again")
            self._triton.corpses += 1
            served.loaded = False
            # Unloading shows the gateways that it is down. But they would then answer from an older version.
            if not any(other.release[0] == service and other.release[1] < version for other in self.served.values()):
                async with self._locks[name]:
                    if self._served.get(name) is served:
                        await self._triton.unload(name)
        await asyncio.sleep(served.backoff.next_delay())
        async with self._locks[name]:
            if self._served.get(name) is served and await self._load_again(served, urgent=True):
                console.say(f"{name} is ready again")

    async def _load_again(self, served: _Served, *, urgent: bool) -> bool:
        name = served.model.name
        served.loaded = False
        self._mirror.touch(name)
        try:
            served.processes = await self._triton.load(name, urgent=urgent)
        except LoadError as error:
            console.error(f"{name} did not load again, and will be tried again: {error}")
        else:
            served.loaded = True
        return served.loaded

    async def _unload(self, served: _Served) -> None:
        async with self._locks[served.model.name]:
            await self._triton.unload(served.model.name)
        policy = served.model.manifest.policy if served.model.manifest else Policy()
        give_up = asyncio.get_running_loop().time() + policy.deadline_ms / 1000 + _FINISH_SECONDS
        while served.healthy() and served.processes and asyncio.get_running_loop().time() < give_up:
            await asyncio.sleep(vitals.LOOK_SECONDS)
