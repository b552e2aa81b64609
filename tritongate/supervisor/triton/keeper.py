"""Keeps the embedded Triton running, on a thread and an event loop of its own."""

from __future__ import annotations

import abc
import asyncio
import contextlib
import os
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from tritongate.commands import console
from tritongate.supervisor.process import children, vitals
from tritongate.supervisor.triton import mirror, server
from tritongate_core.errors import UserError
from tritongate_core.manifest import Manifest

_EARLY_RETRIES = 2  # A failing load has been seen to crash Triton, though not every time.


@dataclass(frozen=True)
class FirstLoads:
    served: Mapping[str, Manifest | None]
    failures: Mapping[str, str]
    total: int


class Keeper(abc.ABC):
    def __init__(self, setup: server.Setup, repository: Path) -> None:
        self._setup = setup
        self._loaded_from = repository
        self._first: FirstLoads | None = None
        self._retries = _EARLY_RETRIES

    @contextlib.contextmanager
    def running(self) -> Iterator[tuple[FirstLoads, children.Check]]:
        """Enters once the first loads have settled."""
        # gRPC's handlers for a fork stall or complain while its threads are busy, and our children exec at once.
        os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
        with children.in_background(lambda stop: asyncio.run(self._keep_until(stop))) as check:
            children.wait_until(lambda: self._first, check=check)
            assert self._first
            yield self._first, check

    async def _keep_until(self, stop: threading.Event) -> None:
        keeping = asyncio.create_task(self._keep())
        while not (stop.is_set() or keeping.done()):
            await asyncio.sleep(vitals.LOOK_SECONDS)
        keeping.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await keeping

    async def _keep(self) -> None:
        backoff = children.Backoff()
        while True:
            try:
                async with server.running(self._setup, self._loaded_from) as process, asyncio.TaskGroup() as tasks:
                    tasks.create_task(process.watch())
                    await self._serve(process, tasks)
            except (UserError, ExceptionGroup) as raised:
                error = _first_of(raised)
                self._retries -= 1
                if (not self._first and self._retries < 0) or not isinstance(error, UserError | OSError):
                    raise error from None
                console.warn(f"{error}\nStarting Triton again")
            await asyncio.sleep(backoff.next_delay())

    def _report(self, loads: FirstLoads) -> None:
        if self._first:
            console.say("Triton is ready again")
        self._first = self._first or loads

    @abc.abstractmethod
    async def _serve(self, process: server.Triton, tasks: asyncio.TaskGroup) -> None:
        """Tend one process of Triton, and `_report` once its loads have settled. Raising has it started again."""


class Fixed(Keeper):
    """Triton on the user's ports. With no load API, only a restart can replace a model's process."""

    def __init__(self, setup: server.Setup, repository: Path) -> None:
        for name in mirror.read_models(repository):
            mirror.require_plain(name)
        plain = setup.run.folder / "models"  # The user's path may hold what `require_plain` refuses.
        plain.symlink_to(repository)
        super().__init__(setup, plain)

    async def _serve(self, process: server.Triton, tasks: asyncio.TaskGroup) -> None:
        states, running = await process.states(), process.processes().values()
        failures = {name: cause for name, cause in states.items() if cause}
        self._report(FirstLoads(dict.fromkeys(states.keys() - failures.keys()), failures, len(states)))
        while all(one.look() for one in running):
            await asyncio.sleep(vitals.LOOK_SECONDS)
        process.child.check()
        process.corpses += 1
        raise UserError("a model's process died or hung")


def _first_of(error: Exception) -> Exception:
    return _first_of(error.exceptions[0]) if isinstance(error, ExceptionGroup) else error
