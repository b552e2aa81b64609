"""Keeps the embedded Triton running, on a thread of its own, and restarts it when it fails."""

import asyncio
import contextlib
import logging
import os
import threading
from collections.abc import Callable, Iterator

from gateway.metrics.counts import Counts
from gateway.metrics.declared import TRITON_RESTARTS
from tritongate.supervisor.process import children
from tritongate.supervisor.triton import server
from tritongate.supervisor.triton.reconciler import Reconciler
from tritongate_core.errors import UserError

_log = logging.getLogger(__name__)
_START_ATTEMPTS = 3  # A failing load sometimes crashes Triton, so another start may succeed.


class FixedModels:
    """Triton loads them once, at start-up. Without the load API, only a restart can replace a model's process."""

    def __init__(self) -> None:
        self.loaded: list[str] = []

    async def run(self, triton: server.TritonProcess, on_ready: Callable[[], None]) -> None:
        errors, processes = await triton.load_errors(), triton.model_processes()
        self.loaded = [name for name, cause in errors.items() if not cause]
        for name in sorted(errors.keys() - self.loaded):
            _log.error("%s did not load: %s", name, errors[name])
        on_ready()
        while all(process.check_alive() for process in processes):
            await asyncio.sleep(children.CHECK_SECONDS)
        triton.check()
        triton.leaked_models += 1
        raise UserError("a model's process died or hung")


@contextlib.contextmanager
def running(setup: server.TritonSetup, keeper: Reconciler | FixedModels) -> Iterator[children.Check]:
    """Enters once Triton is ready for callers."""
    counts = Counts(setup.workspace.folder, "supervisor")
    counts.count(TRITON_RESTARTS, amount=0)
    # gRPC's fork handlers stall or log errors while its threads are busy. Our children exec at once, and need none.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    ready = threading.Event()

    def on_ready() -> None:
        if ready.is_set():
            _log.info("Triton is ready again")
        ready.set()

    async def keep_restarting() -> None:
        """Give up only on a Triton that has never been ready."""
        backoff, failed_starts = children.Backoff(), 0
        while True:
            try:
                async with server.running(setup) as triton, asyncio.TaskGroup() as tasks:
                    tasks.create_task(triton.monitor())
                    await keeper.run(triton, on_ready)
            except (UserError, ExceptionGroup) as raised:
                error = _first_error(raised)
                # The reconciler gives up by itself on a model whose load crashes Triton.
                failed_starts += not (ready.is_set() or (isinstance(keeper, Reconciler) and keeper.is_loading()))
                if failed_starts == _START_ATTEMPTS or not isinstance(error, UserError | OSError):
                    raise error from None
                _log.warning("%s\nStarting Triton again", error)
                counts.count(TRITON_RESTARTS)
            await asyncio.sleep(backoff.next_delay())

    async def run_until(stop: threading.Event) -> None:
        task = asyncio.create_task(keep_restarting())
        while not (stop.is_set() or task.done()):
            await asyncio.sleep(children.CHECK_SECONDS)
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task

    with children.in_background(lambda stop: asyncio.run(run_until(stop))) as check:
        children.wait_until(ready.is_set, check=check)
        yield check


def _first_error(error: Exception) -> Exception:
    return _first_error(error.exceptions[0]) if isinstance(error, ExceptionGroup) else error
