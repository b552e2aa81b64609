"""Reports the embedded Triton's restarts, failed updates, held versions and memory, for /metrics and /statusz."""

import math
import threading
from collections.abc import Collection, Mapping
from pathlib import Path

from gateway.metrics import declared
from gateway.metrics.counts import Counts, Labels
from model_repository_tools.release_check.holds import read_holds
from tritongate.supervisor.triton.repository import ModelFolder


class Incidents:
    """Any thread may use it. These are rare, so each is saved at once."""

    def __init__(self, folder: Path) -> None:
        self._lock = threading.Lock()
        self._counts = Counts(folder, "supervisor")
        self._increase(declared.TRITON_RESTARTS, [()], 0)

    def start_counting(self, services: Collection[str]) -> None:
        """Prometheus sees no increase in a series that appears with a 1."""
        for counter in (declared.MODEL_RESTARTS, declared.FAILED_UPDATES):
            self._increase(counter, [(name,) for name in services], 0)

    def expect(self, services: Collection[str]) -> None:
        """Each of these is reported as not ready until a gateway worker serves it."""
        self.start_counting(services)
        with self._lock:
            self._counts.set(declared.CONFIGURED, {(name,): 1 for name in services})

    def show_holds(self, repository: Path, models: Collection[ModelFolder]) -> None:
        """Report the repository's held versions, other than those that a later one of these models has overtaken."""
        newest = dict(sorted((model.service, model.key.version) for model in models))
        holds = [hold for hold in read_holds(repository) if hold.version >= newest.get(hold.service, math.inf)]
        with self._lock:
            self._counts.set(declared.HELD, {(hold.service, hold.version): 1 for hold in holds})
            self._counts.set(
                declared.HELD_WHY, {(one.service, one.version, one.reason, one.remedy): 1 for one in holds}
            )

    def show_memory(self, used: Mapping[str, int]) -> None:
        with self._lock:
            self._counts.set(declared.MEMORY, {(service,): size for service, size in used.items()})

    def count_triton_restart(self) -> None:
        self._increase(declared.TRITON_RESTARTS, [()])

    def count_model_restart(self, service: str) -> None:
        self._increase(declared.MODEL_RESTARTS, [(service,)])

    def count_failed_update(self, service: str = "") -> None:
        """Without a service, the whole update failed."""
        self._increase(declared.FAILED_UPDATES, [(service,)])

    def _increase(self, counter: declared.Counter, rows: Collection[Labels], amount: int = 1) -> None:
        with self._lock:
            for labels in rows:
                self._counts.increase(counter, labels, amount)
            self._counts.save()
