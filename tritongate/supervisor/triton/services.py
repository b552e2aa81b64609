"""The repository of `serve`, which hands Triton each service's models as soon as they are built."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path

from tritongate.supervisor.process import children
from tritongate.supervisor.triton import server
from tritongate.supervisor.triton.incidents import Incidents
from tritongate.supervisor.triton.lifecycle import InitialLoad, OnReady, restore_and_maintain
from tritongate.supervisor.triton.models import LoadedModels
from tritongate.supervisor.triton.repository import ModelFolder, PrivateRepository
from tritongate.supervisor.triton.updates import Updater, log_changes
from tritongate_core.manifest import Manifest, model_prefix


@dataclass(frozen=True)
class LoadOutcome:
    served: Mapping[str, Manifest]
    """The service's models that Triton has now. After a failure, those are the earlier ones."""
    failures: Mapping[str, str]


@dataclass(frozen=True)
class Update:
    models: Mapping[str, ModelFolder]
    quiet: bool
    loaded: Future[LoadOutcome] = field(default_factory=Future)
    finished: threading.Event = field(default_factory=threading.Event)
    """Set once the models that it replaces have been unloaded too."""


class ServiceRepository:
    """Services load side by side, so that a slow one holds up no other.

    `expose` makes Triton reachable. After a restart it is entered only once all models are back, so that no caller
    sees an older version first.
    """

    interrupted_loads = 0

    def __init__(self, folder: Path, expose: Callable[[], contextlib.AbstractContextManager[object]]) -> None:
        self._private = PrivateRepository(folder)
        self.path = self._private.path
        self._expose = expose
        self.incidents = Incidents(folder)
        self._models = LoadedModels(self._private, self.incidents)
        self._updaters: dict[str, Updater] = {}
        self._latest: dict[str, Update] = {}

    def update(self, service: str, models: Mapping[str, ModelFolder], *, quiet: bool = False) -> Update:
        """Make these the service's models. Any thread may call this. It supersedes an update that has not begun."""
        update = self._latest[model_prefix(service)] = Update(models, quiet)
        return update

    async def serve(self, triton: server.TritonProcess, tasks: asyncio.TaskGroup, on_ready: OnReady) -> None:
        await restore_and_maintain(self._models, triton, tasks)
        running: dict[str, asyncio.Task[None]] = {}
        with self._expose():
            on_ready(InitialLoad({}, {}, 0))
            while True:
                for prefix, update in self._latest.copy().items():
                    if not update.finished.is_set() and (prefix not in running or running[prefix].done()):
                        running[prefix] = tasks.create_task(self._apply(prefix, update))
                await asyncio.sleep(children.WAIT_STEP_SECONDS * 2)

    async def _apply(self, prefix: str, update: Update) -> None:
        """If Triton dies meanwhile, this runs again from the start."""
        updater = self._updaters.setdefault(prefix, Updater(self._private, self._models, prefix))
        before, failures = updater.served, {}
        try:
            failures = await updater.load(update.models)
        except* OSError as group:  # Restarting Triton would not help with, say, a full disk.
            failures = dict.fromkeys(update.models, f"{group.exceptions[0]}; check the space in TMPDIR")
        if not update.loaded.done():
            manifests = {name: model.manifest for name, model in updater.served.items() if model.manifest}
            update.loaded.set_result(LoadOutcome(manifests, failures))
        if not update.quiet:
            log_changes(before, updater.served)
        before = updater.served
        if update.models.keys() <= before.keys() or not failures:
            with contextlib.suppress(OSError):  # Only removing the files can fail, and the next update does that too.
                await updater.unload_removed(update.models)
        log_changes(before, updater.served)
        update.finished.set()
