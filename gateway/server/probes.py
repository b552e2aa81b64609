"""One worker's answers to the readiness probes, for the whole server and for each service."""

from pathlib import Path

from gateway.cutover.plan import CutoverPlan
from gateway.dispatch.catalog import Catalog
from gateway.dispatch.services import ServiceRef
from gateway.server import metrics
from gateway.server.readiness import Readiness
from tritongate_core.errors import NotReadyError, NotServedError


def answers_without_triton(plan: CutoverPlan | None) -> bool:
    """Whether an old server takes every call that we cannot. A load balancer must then keep the gateway."""
    return plan is not None and plan.old is not None


class WorkerProbes:
    def __init__(self, catalog: Catalog, counts: metrics.Metrics, folder: Path, workers: int) -> None:
        self._catalog = catalog
        self._counts = counts
        self._folder = folder
        self._alone = workers == 1
        self._readiness = Readiness(folder, workers)
        self._plan: CutoverPlan | None = None
        self._known: set[str] = set()
        """Every service that was ever served or expected. The catalog forgets one whose model is away."""
        self._services: dict[str, bool] = {}

    def set_plan(self, plan: CutoverPlan | None) -> None:
        self._plan = plan
        self._counts.note_plan(plan)

    def refresh(self) -> None:
        """Call this after each refresh of the catalog."""
        catalog = self._catalog
        self._known.update(catalog.services, catalog.starting, self._plan.services if self._plan else ())
        states = {name: self._state(name) for name in self._known}
        self._services = {name: state for name, state in states.items() if state is not None}
        self._counts.note_readiness(catalog.ready, self._services)
        self._readiness.report(catalog.ready)

    def is_ready(self) -> bool:
        return answers_without_triton(self._plan) or self._readiness.all_ready()

    def is_service_ready(self, name: str) -> bool:
        here = self._services.get(name, False)
        return here and (self._alone or metrics.read_readiness(self._folder).get(name, False))

    def _state(self, name: str) -> bool | None:
        """Whether the service is ready, or None if Triton has no such service."""
        try:
            self._catalog.find(ServiceRef(name))
        except NotReadyError:
            return False
        except NotServedError:
            return None
        return self._catalog.reachable  # It keeps its services while Triton is away.
