"""Keeps the embedded Triton serving a repository, fixed or watched, and restarts it when it fails."""

import asyncio
import contextlib
import itertools
import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from model_repository_tools.repository.writer import is_being_written
from tritongate.supervisor.process import children
from tritongate.supervisor.process.file_changes import ChangeDetector, snapshot
from tritongate.supervisor.triton import server, shared_memory
from tritongate.supervisor.triton.incidents import Incidents
from tritongate.supervisor.triton.models import LoadedModels
from tritongate.supervisor.triton.repository import ModelFolder, PrivateRepository, read_models, require_shell_safe
from tritongate.supervisor.triton.updates import Updater, log_changes
from tritongate_core.errors import UserError
from tritongate_core.manifest import Manifest

_log = logging.getLogger(__name__)
_START_RETRIES = 2  # A failing load sometimes crashes Triton, so another start may succeed.
_QUIET_SECONDS = 1.0


@dataclass(frozen=True)
class InitialLoad:
    served: Mapping[str, Manifest | None]
    failures: Mapping[str, str]
    total: int


OnReady = Callable[[InitialLoad], None]


class Repository(Protocol):
    path: Path
    """The folder that Triton loads from."""
    interrupted_loads: int
    """How often Triton died during the initial load."""
    incidents: Incidents

    async def serve(self, triton: server.TritonProcess, tasks: asyncio.TaskGroup, on_ready: OnReady, /) -> None:
        """Runs for as long as this Triton does. It raises to have Triton restarted."""


async def restore_and_maintain(models: LoadedModels, triton: server.TritonProcess, tasks: asyncio.TaskGroup) -> None:
    """Load the models into a new Triton, and start the tasks that keep them healthy."""
    await models.restore(triton)
    tasks.create_task(models.reload_dead_models())
    tasks.create_task(shared_memory.keep_free(triton, models))


class FixedRepository:
    """Triton loads it once, at start-up. Without the load API, only a restart can replace a model's process."""

    interrupted_loads = 0

    def __init__(self, source: Path, folder: Path) -> None:
        for name in read_models(source):
            require_shell_safe(name)
        self.path = folder / "models"  # A link, since the user's own path may not be shell-safe.
        self.path.symlink_to(source)
        self.incidents = Incidents(folder)

    async def serve(self, triton: server.TritonProcess, _tasks: asyncio.TaskGroup, on_ready: OnReady) -> None:
        errors, processes = await triton.load_errors(), triton.model_processes()
        failures = {name: cause for name, cause in errors.items() if cause}
        on_ready(InitialLoad(dict.fromkeys(errors.keys() - failures.keys()), failures, len(errors)))
        while all(process.check_alive() for process in processes):
            await asyncio.sleep(children.CHECK_SECONDS)
        triton.check()
        triton.record_leaked_model()
        raise UserError("a model's process died or hung")


class WatchedRepository:
    """Triton serves a private copy, to which each change in `source` is applied through the load API.

    `expose` makes Triton reachable. It is entered only after the initial load, so that no caller sees an older
    version first.
    """

    def __init__(
        self,
        source: Path,
        folder: Path,
        expose: Callable[[], contextlib.AbstractContextManager[children.Check]],
    ) -> None:
        private = PrivateRepository(folder)
        self.path = private.path
        self.interrupted_loads = 0
        self._source = source
        self._expose = expose
        self.incidents = Incidents(folder)
        self._models = LoadedModels(private, self.incidents)
        self._updater = Updater(private, self._models)
        self._initial: InitialLoad | None = None

    async def serve(self, triton: server.TritonProcess, tasks: asyncio.TaskGroup, on_ready: OnReady) -> None:
        await restore_and_maintain(self._models, triton, tasks)
        changes = ChangeDetector(self._read_state, _QUIET_SECONDS)
        restarted = self._initial is not None  # If so, the source may have changed while Triton was down.
        self._initial = self._initial or await self._load_initial()
        with self._expose() as check:
            tasks.create_task(self._watch(changes, pending=restarted))
            on_ready(self._initial)
            while True:
                check()
                await asyncio.sleep(children.CHECK_SECONDS)

    def _read_state(self) -> object:
        return snapshot(self._source), is_being_written(self._source)

    async def _load_initial(self) -> InitialLoad:
        self.interrupted_loads += 1  # Taken back below, if the load finishes.
        if is_being_written(self._source):
            _log.info("Waiting for the build of %s to end", self._source)
        while is_being_written(self._source):
            await asyncio.sleep(children.CHECK_SECONDS)
        found = read_models(self._source)
        failures = await self._load(found)
        self.interrupted_loads -= 1
        return InitialLoad({name: model.manifest for name, model in self._models.served.items()}, failures, len(found))

    async def _watch(self, changes: ChangeDetector, *, pending: bool) -> None:
        while True:
            pending = await asyncio.to_thread(changes.poll) or pending
            if pending and not is_being_written(self._source):
                pending = False
                found = await asyncio.to_thread(read_models, self._source)
                try:
                    if not await asyncio.to_thread(changes.changed_again):
                        await self._update(found)
                except* OSError as group:  # Restarting Triton would not help with, say, a full disk.
                    _log.error("the update failed (%s); the next change starts another", group.exceptions[0])
                    self.incidents.count_failed_update()
            await asyncio.sleep(children.CHECK_SECONDS)

    async def _update(self, found: Mapping[str, ModelFolder]) -> None:
        if not found:  # Probably a lost mount or the start of a copy, rather than a wish to serve nothing.
            _log.warning("%s is gone or empty; its models go on serving", self._source)
            return
        before = self._models.served
        for name, cause in (await self._load(found)).items():
            _log.error("%s did not load, so its service stays as it was: %s", name, cause)
        loaded = self._models.served
        log_changes(before, loaded)
        await self._updater.unload_removed(found)
        log_changes(loaded, self._models.served)

    async def _load(self, found: Mapping[str, ModelFolder]) -> dict[str, str]:
        self.incidents.start_counting({model.service for model in found.values()})
        failures = await self._updater.load(found)
        # After a restart of Triton, a failure may be reported for a model that has been removed since.
        for service in {found[name].service if name in found else "" for name in failures}:
            self.incidents.count_failed_update(service)
        return failures


@contextlib.contextmanager
def running(setup: server.TritonSetup, repository: Repository) -> Iterator[tuple[InitialLoad, children.Check]]:
    """Supervise Triton on a thread and an event loop of its own. Enters once the initial load has finished."""
    # gRPC's fork handlers stall or log errors while its threads are busy. Our children exec at once, and need none.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    initial: Future[InitialLoad] = Future()

    async def supervise_until(stop: threading.Event) -> None:
        task = asyncio.create_task(_supervise(setup, repository, initial))
        while not (stop.is_set() or task.done()):
            await asyncio.sleep(children.CHECK_SECONDS)
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task

    with children.in_background(lambda stop: asyncio.run(supervise_until(stop))) as check:
        children.wait_until(initial.done, check=check)
        yield initial.result(), check


async def _supervise(setup: server.TritonSetup, repository: Repository, initial: Future[InitialLoad]) -> None:
    """Restart Triton whenever it or `repository.serve` fails. Give up only on a Triton that has never been ready."""

    def on_ready(load: InitialLoad) -> None:
        if initial.done():
            _log.info("Triton is ready again")
        else:
            initial.set_result(load)

    backoff = children.Backoff()
    for attempt in itertools.count(1):
        try:
            async with server.running(setup, repository.path) as triton, asyncio.TaskGroup() as tasks:
                tasks.create_task(triton.monitor())
                await repository.serve(triton, tasks, on_ready)
        except (UserError, ExceptionGroup) as raised:
            error = _first_error(raised)
            # Interrupted loads use up no retry: the updater itself gives up on a model that keeps crashing Triton.
            cannot_start = not initial.done() and attempt - repository.interrupted_loads > _START_RETRIES
            if cannot_start or not isinstance(error, UserError | OSError):
                raise error from None
            _log.warning("%s\nStarting Triton again", error)
            repository.incidents.count_triton_restart()
        await asyncio.sleep(backoff.next_delay())


def _first_error(error: Exception) -> Exception:
    return _first_error(error.exceptions[0]) if isinstance(error, ExceptionGroup) else error
