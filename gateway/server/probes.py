"""Readiness, for the whole server and for each service.

A probe reaches one worker but requests reach any, so all must be ready. Each worker reports its own state as gauges,
and any process can read their combination. A dead worker's gauges end with it, so the others carry the traffic until
its replacement listens.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from gateway.dispatch.catalog import Catalog
from gateway.dispatch.services import ServiceRef
from gateway.metrics.counts import Counts, read_totals
from gateway.metrics.declared import NEW_PERCENT, READY, RELAYS_ALL, SERVICE_READY, WORKERS_STARTED
from tritongate_core.errors import NotReadyError, NotServedError


@dataclass(frozen=True)
class Probes:
    folder: Path
    workers: int
    is_listening: Callable[[], bool] = lambda: True

    def is_ready(self, *, on_our_side: bool = False) -> bool:
        """While an old server takes every call that we cannot, a load balancer must keep the gateway.

        Only the start waits for the full number of workers. After it, those that are alive are enough.
        """
        totals = read_totals(self.folder, [READY, RELAYS_ALL, WORKERS_STARTED])
        is_ours_ready = totals[READY].get(()) == [1] and totals[WORKERS_STARTED].get((), [0])[0] >= self.workers
        return self.is_listening() and (is_ours_ready or (totals[RELAYS_ALL].get(()) == [1] and not on_our_side))

    def is_service_ready(self, name: str) -> bool:
        return self.is_listening() and read_totals(self.folder, [SERVICE_READY])[SERVICE_READY].get((name,)) == [1]


class ReadinessReport:
    """One worker's."""

    def __init__(self, catalog: Catalog, counts: Counts) -> None:
        self._catalog = catalog
        self._counts = counts
        self._known: set[str] = set()
        """Every service that was ever served or expected. The catalog forgets one whose model is away."""
        counts.set(READY, {(): 0})

    def refresh(self) -> None:
        """Call this after each refresh of the catalog."""
        catalog, counts = self._catalog, self._counts
        self._known.update(catalog.services, catalog.starting, (str(listed) for (listed,) in counts.rows[NEW_PERCENT]))
        states = {name: self._state(name) for name in self._known}
        counts.set(SERVICE_READY, {(name,): int(state) for name, state in states.items() if state is not None})
        if catalog.ready:
            counts.rows[WORKERS_STARTED] = {(): [1]}
        counts.set(READY, {(): int(catalog.ready)})

    def _state(self, name: str) -> bool | None:
        """Whether the service is ready, or None if Triton has no such service."""
        try:
            self._catalog.find(ServiceRef(name))
        except NotReadyError:
            return False
        except NotServedError:
            return None
        return self._catalog.reachable  # It keeps its services while Triton is away.
