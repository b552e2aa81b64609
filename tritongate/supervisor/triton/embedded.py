"""The embedded Triton on a repository that may change."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path

from model_repository_tools.repository.writer import is_being_written
from tritongate.commands import console
from tritongate.supervisor.process import children, vitals
from tritongate.supervisor.process.changes import Changes, stamp
from tritongate.supervisor.triton import server
from tritongate.supervisor.triton.keeper import FirstLoads, Keeper
from tritongate.supervisor.triton.mirror import Mirror, Model, read_models
from tritongate.supervisor.triton.models import Models
from tritongate.supervisor.triton.updates import Updates

Door = Callable[[], contextlib.AbstractContextManager[children.Check]]
"""Lets callers reach Triton. It opens only once the loads have settled, so that none sees an older version first."""

_QUIET_SECONDS = 1.0


class Embedded(Keeper):
    def __init__(self, setup: server.Setup, repository: Path, door: Door) -> None:
        self.held: frozenset[str] = frozenset()
        """The prefixes of services whose models in the repository must not be taken up yet."""
        self._repository = repository
        self._door = door
        self._mirror = Mirror(setup.run.folder)
        self._models = Models(self._mirror)
        self._updates = Updates(self._mirror, self._models)
        self._failures: dict[str, str] = {}
        super().__init__(setup, self._mirror.path)

    async def _serve(self, process: server.Triton, tasks: asyncio.TaskGroup) -> None:
        await self._models.restore(process)
        tasks.create_task(self._models.heal())
        changes = Changes(self._look, _QUIET_SECONDS)
        loads = self._first or await self._load_first()
        with self._door() as check:
            tasks.create_task(self._follow(changes, due=bool(self._first)))
            self._report(loads)
            while True:
                check()
                await asyncio.sleep(vitals.LOOK_SECONDS)

    def _look(self) -> object:
        return stamp(self._repository), is_being_written(self._repository), self.held

    async def _load_first(self) -> FirstLoads:
        self._retries += 1  # A load that crashes Triton is given up after some tries, so this comes to an end.
        if is_being_written(self._repository):
            console.say(f"Waiting for the build of {self._repository} to end")
        while is_being_written(self._repository):
            await asyncio.sleep(vitals.LOOK_SECONDS)
        found = read_models(self._repository)
        await self._updates.load(found, (), self._failures)
        failures, self._failures = self._failures, {}
        return FirstLoads({name: model.manifest for name, model in self._models.served.items()}, failures, len(found))

    async def _follow(self, changes: Changes, *, due: bool) -> None:
        while True:
            due = await asyncio.to_thread(changes.settled) or due
            if due and not is_being_written(self._repository):
                due, held, found = False, self.held, await asyncio.to_thread(read_models, self._repository)
                try:
                    if not await asyncio.to_thread(changes.moved_on):
                        await self._update(found, held)
                except* OSError as group:  # A full disk is no reason to restart Triton.
                    console.error(f"the update failed ({group.exceptions[0]}); the next change starts another")
            await asyncio.sleep(vitals.LOOK_SECONDS)

    async def _update(self, found: Mapping[str, Model], held: frozenset[str]) -> None:
        if not found:  # More likely a lost mount, or the start of a copy, than the wish to serve nothing.
            console.warn(f"{self._repository} is gone or empty; its models go on serving")
            return
        before = self._models.served
        await self._updates.load(found, held, self._failures)
        failures, self._failures = self._failures, {}
        for name, cause in failures.items():
            console.error(f"{name} did not load, so its service stays as it was: {cause}")
        for name, model in self._models.served.items():
            if before.get(name) != model:
                console.say(f"Loaded {name}")
        for name in await self._updates.retire(found, held):
            console.say(f"Unloaded {name}")
