"""Readiness, for the whole server and for each service.

A probe reaches one worker but requests reach any, so all must be ready. Each worker reports its own state as gauges,
and any process can read their combination. A dead worker's gauges end with it, so the others carry the traffic until
its replacement listens.
"""

from pathlib import Path

from gateway.cutover.plan import CutoverPlan
from gateway.dispatch.catalog import Catalog
from gateway.dispatch.services import ServiceRef
from gateway.metrics.counts import Counts, read_totals, read_values
from gateway.metrics.declared import READY, SERVICE_READY, WORKERS_STARTED
from tritongate_core.errors import NotReadyError, NotServedError


def answers_without_triton(plan: CutoverPlan | None) -> bool:
    """Whether an old server takes every call that we cannot. A load balancer must then keep the gateway."""
    return plan is not None and plan.old is not None


def all_workers_ready(folder: Path, workers: int) -> bool:
    """Only the start waits for the full number of workers. After it, those that are alive are enough."""
    totals = read_totals(folder, [READY, WORKERS_STARTED])
    return totals[READY].get(()) == [1] and totals[WORKERS_STARTED].get((), [0])[0] >= workers


def any_worker_running(folder: Path) -> bool:
    return bool(read_values(folder, READY))


def read_readiness(folder: Path) -> dict[str, bool]:
    """Whether each service that a live worker knows is ready on all of them."""
    return {str(service): bool(ready) for (service,), ready in read_values(folder, SERVICE_READY).items()}


class WorkerProbes:
    """One worker's reports, and its answers to the probes."""

    def __init__(self, catalog: Catalog, counts: Counts, workers: int) -> None:
        self.plan: CutoverPlan | None = None
        self._catalog = catalog
        self._counts = counts
        self._workers = workers
        self._known: set[str] = set()
        """Every service that was ever served or expected. The catalog forgets one whose model is away."""
        counts.set(READY, {(): 0})

    def refresh(self) -> None:
        """Call this after each refresh of the catalog."""
        catalog, counts = self._catalog, self._counts
        self._known.update(catalog.services, catalog.starting, self.plan.services if self.plan else ())
        states = {name: self._state(name) for name in self._known}
        counts.set(SERVICE_READY, {(name,): int(state) for name, state in states.items() if state is not None})
        if catalog.ready:
            counts.rows[WORKERS_STARTED] = {(): [1]}
        counts.set(READY, {(): int(catalog.ready)})

    def is_ready(self) -> bool:
        return answers_without_triton(self.plan) or all_workers_ready(self._counts.folder, self._workers)

    def is_service_ready(self, name: str) -> bool:
        return (name,) in self._counts.rows[SERVICE_READY] and read_readiness(self._counts.folder).get(name, False)

    def _state(self, name: str) -> bool | None:
        """Whether the service is ready, or None if Triton has no such service."""
        try:
            self._catalog.find(ServiceRef(name))
        except NotReadyError:
            return False
        except NotServedError:
            return None
        return self._catalog.reachable  # It keeps its services while Triton is away.
