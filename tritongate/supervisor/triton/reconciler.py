"""Brings the embedded Triton to what is wanted, one action at a time for each version. `states.py` picks the actions.

It runs on Triton's thread, and outlives Triton's restarts. A driver on another thread calls `want`, and may read what
is actual: both are frozen values, which are replaced whole.
"""

import asyncio
import collections
import dataclasses
import itertools
import logging
import math
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from gateway.metrics.counts import Counts
from gateway.metrics.declared import FAILED_UPDATES, HELD, HELD_WHY, MEMORY, MODEL_RESTARTS
from model_repository_tools.release_check.holds import read_holds
from tritongate.supervisor.process import children
from tritongate.supervisor.triton import states
from tritongate.supervisor.triton.models import LoadedModels
from tritongate.supervisor.triton.repository import ModelFolder, PrivateRepository, VersionKey
from tritongate.supervisor.triton.server import TritonLoadError, TritonProcess
from tritongate.supervisor.triton.shared_memory import SharedMemory
from tritongate.supervisor.triton.states import Action, Failure, Record, State, Wanted

_log = logging.getLogger(__name__)
_STEP_SECONDS = 0.1
_MEMORY_SECONDS = 5  # To measure a process, the kernel walks all its pages.


class Gateways(Protocol):
    """Triton's callers: the workers of `serve`, or whoever calls the ports of `triton`."""

    def connected(self) -> AbstractContextManager[children.Check]:
        """Let them reach Triton."""

    def open_service(self, service: str) -> None:
        """All that is wanted of the service has loaded, so no caller can see an older version first."""

    async def catch_up(self) -> None:
        """Return once they know what Triton has loaded now."""


class Reconciler:
    _models: LoadedModels

    def __init__(self, private: PrivateRepository, gateways: Gateways) -> None:
        self.wanted = Wanted()
        self.actual: states.Actual = {}
        self._private = private
        self._gateways = gateways
        self._counts = Counts(private.path.parent, "supervisor")
        self._reported = self.wanted
        self._backoffs: dict[VersionKey, children.Backoff] = collections.defaultdict(children.Backoff)
        self._has_started = False

    def want(self, models: Iterable[ModelFolder]) -> None:
        """From now on, Triton should have exactly these."""
        self.wanted = self.wanted.replaced_by(models, self.actual)

    def loaded(self) -> list[ModelFolder]:
        return [model for record in self.actual.values() for model in record.loaded]

    def is_settled(self, service: str | None = None) -> bool:
        """Whether all wanted versions, or those of one service, have loaded or are no longer worth waiting for."""
        wanted, actual = self.wanted, self.actual
        own = (key for key, models in wanted.versions.items() if service in (None, models[0].service))
        return all(states.is_settled(key, wanted, actual) for key in own)

    def is_loading(self) -> bool:
        return any(record.state is State.LOADING for record in self.actual.values())

    def will_retry(self, service: str | None = None) -> bool:
        failures = filter(None, (record.failure for record in self.actual.values()))
        return any(one.retry_at < math.inf and service in (None, one.models[0].service) for one in failures)

    async def run(self, triton: TritonProcess, on_ready: Callable[[], None]) -> None:
        """Runs for as long as this Triton does. It raises to have Triton restarted."""
        self._models = LoadedModels(triton, self._private)
        await self._restore()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._watch_processes())
            tasks.create_task(self._free_shared_memory(SharedMemory(triton, self._models)))
            tasks.create_task(self._report_memory())
            while not (self._has_started or self.is_settled()):
                await self._step(tasks)
            with self._gateways.connected() as check:
                self._has_started = True
                on_ready()
                while True:
                    check()
                    await self._step(tasks)

    async def _step(self, tasks: asyncio.TaskGroup) -> None:
        if (wanted := self.wanted) is not self._reported:
            self._report(wanted)
        for key in {**wanted.versions, **self.actual}:
            match states.next_action(key, wanted, self.actual, time.monotonic()):
                case Action.LOAD:
                    self._update(key, state=State.LOADING, loading=wanted.versions[key])
                    tasks.create_task(self._load(key))
                case Action.RELOAD:
                    self._update(key, state=State.RELOADING)
                    tasks.create_task(self._reload(key))
                case Action.RETIRE:
                    self._update(key, state=State.RETIRING)
                    tasks.create_task(self._retire(key))
                case Action.FORGET:
                    self.actual = {other: record for other, record in self.actual.items() if other != key}
                    self._backoffs.pop(key, None)
                    self._private.prune(key)
        await asyncio.sleep(_STEP_SECONDS)

    async def _load(self, key: VersionKey) -> None:
        record = self.actual[key]
        service = record.loading[0].service
        try:
            await self._models.load_version(record.loading, record.loaded)
        except TritonLoadError as error:
            self._fail(key, error)
        except OSError as error:  # Restarting Triton would not help with, say, a full disk.
            self._fail(
                key, TritonLoadError(record.loading[0].name, f"{error}; check its permissions, and space in TMPDIR")
            )
        else:
            self._update(key, loaded=record.loading, failure=None)
            self._private.prune(key, keep=record.loading)
            self._rest(key)
            # A version that calls other models may have failed for want of these.
            for other, failure in ((other, record.failure) for other, record in self.actual.items()):
                if failure and states.load_phase(failure.models) and not failure.crashed_triton:
                    self._update(other, failure=None)
        if self.is_settled(service) and any(model.service == service for model in self.loaded()):
            self._gateways.open_service(service)

    async def _reload(self, key: VersionKey) -> None:
        down = [model for model in self.actual[key].loaded if not self._models.is_running(model)]
        # Unloading tells the gateways that the version is down. Skip it if they would give its calls to another:
        # to an older one, or to the new side of a canary, which may be at 0% for a good reason.
        if not any(model.key.service == key.service and model.key != key for model in self.loaded()):
            await self._models.unload(down)
        await asyncio.sleep(self._backoffs[key].next_delay())
        for model in await self._models.reload(down):
            _log.info("%s is ready again", model.name)
        self._rest(key)

    async def _retire(self, key: VersionKey) -> None:
        await self._gateways.catch_up()
        loaded, wanted = self.actual[key].loaded, self.wanted
        # What is wanted may have changed during the wait, so ask again.
        if states.next_action(key, wanted, {**self.actual, key: Record(loaded=loaded)}, 0) is Action.RETIRE:
            self._update(key, loaded=())
            await self._models.retire(loaded)
        self._rest(key)

    async def _restore(self) -> None:
        """Give a new Triton what the last one had. The versions that were loading may have crashed that one."""
        for key, record in self.actual.items():
            if record.state is State.LOADING:
                self._fail(key, TritonLoadError(record.loading[0].name, "Triton died meanwhile"), crashed_triton=True)
        for phase in range(3):
            versions = (record.loaded for record in self.actual.values() if states.load_phase(record.loaded) == phase)
            async with asyncio.TaskGroup() as loads:
                for models in versions:
                    loads.create_task(self._models.reload(models, urgent=False))
        for key in self.actual:
            self._rest(key)

    async def _watch_processes(self) -> None:
        """This covers a hung process too, since the backends' watchdog ends it."""
        while True:
            await asyncio.sleep(children.CHECK_SECONDS)
            for key, record in self.actual.items():
                for model in record.loaded if record.state in (State.SERVING, State.DOWN) else ():
                    if self._models.has_just_died(model):
                        _log.warning("a process of %s died or hung; loading the model again", model.name)
                        self._counts.count(MODEL_RESTARTS, model.service)
                        self._rest(key)

    async def _free_shared_memory(self, memory: SharedMemory) -> None:
        while True:
            await asyncio.sleep(memory.POLL_SECONDS)
            serving = (record.loaded for record in self.actual.values() if record.state is State.SERVING)
            if model := memory.find_hoarder([model for models in serving for model in models]):
                self._update(model.key, state=State.RELOADING)
                await memory.free(model)
                self._rest(model.key)

    def _report(self, wanted: Wanted) -> None:
        """Show what a driver's new wish means: who waits for whom, and which versions the release check holds."""
        models = [model for key in sorted(wanted.versions) for model in wanted.versions[key]]
        newest = {model.service: model.key.version for model in models}
        if wanted.successors - self._reported.successors:
            leaving = sorted({model.service for model in self.loaded()} - newest.keys())
            awaited = sorted({model.service for model in models if model.key.service in wanted.successors})
            _log.info("Serving %s until Triton has loaded %s", ", ".join(leaving), ", ".join(awaited))
        for counter, service in itertools.product((MODEL_RESTARTS, FAILED_UPDATES), newest):
            self._counts.start(counter, (service,))
        holds = read_holds(models[0].folder.parent) if models else ()
        holds = [hold for hold in holds if hold.version >= newest.get(hold.service, math.inf)]
        self._counts.set(HELD, {(hold.service, hold.version): 1 for hold in holds})
        self._counts.set(HELD_WHY, {(hold.service, hold.version, hold.reason, hold.remedy): 1 for hold in holds})
        self._counts.save()
        self._reported = wanted

    async def _report_memory(self) -> None:
        while True:
            used = collections.Counter[tuple[str]]()
            for model in self.loaded():
                for process in self._models.processes_of(model):
                    used[(model.service,)] += await asyncio.to_thread(process.memory_bytes)
            self._counts.set(MEMORY, used)
            await asyncio.sleep(_MEMORY_SECONDS)

    def _fail(self, key: VersionKey, error: TritonLoadError, *, crashed_triton: bool = False) -> None:
        record = self.actual[key]
        earlier = record.failure_of(record.loading)
        attempts = earlier.attempts + 1 if earlier else 1
        # Each crash of Triton takes every service down, so those are not risked for ever.
        retries = error.was_killed or (crashed_triton and attempts < states.MAX_QUICK_ATTEMPTS)
        pause = children.retry_pause(attempts) if retries else math.inf
        self._update(key, failure=Failure(record.loading, attempts, time.monotonic() + pause, crashed_triton))
        self._rest(key)
        self._private.prune(key, keep=(*record.loaded, *record.loading))
        self._counts.count(FAILED_UPDATES, record.loading[0].service)
        stays = ", so its service stays as it was" if any(m.key.service == key.service for m in self.loaded()) else ""
        again = f"; trying again in {pause:.0f} s" if retries else ""
        _log.error("%s did not load%s: %s%s", error.model, stays, error, again)

    def _rest(self, key: VersionKey) -> None:
        """End the version's action, in the state that its models' processes show."""
        loaded = self.actual[key].loaded
        state = State.SERVING if all(map(self._models.is_running, loaded)) else State.DOWN
        self._update(key, state=state if loaded else State.ABSENT, loading=())

    def _update(self, key: VersionKey, **changes: Any) -> None:
        self.actual = {**self.actual, key: dataclasses.replace(self.actual.get(key, Record()), **changes)}
