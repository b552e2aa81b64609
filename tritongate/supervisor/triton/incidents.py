"""Reports the embedded Triton's restarts, failed updates, held versions and memory, for /metrics and /statusz."""

import math
import threading
from collections.abc import Collection
from pathlib import Path

from gateway.metrics import declared
from gateway.metrics.counts import Counts, GaugeValues
from model_repository_tools.release_check.holds import read_holds
from tritongate.supervisor.triton.repository import ModelFolder


class Incidents:
    """The supervisor's counts. Any thread may use them. They change rarely, so each change is saved at once."""

    def __init__(self, folder: Path) -> None:
        self._lock = threading.Lock()
        self._counts = Counts(folder, "supervisor")
        self.start_counting(())

    def start_counting(self, services: Collection[str]) -> None:
        with self._lock:
            self._counts.start(declared.TRITON_RESTARTS, ())
            for name in services:
                self._counts.start(declared.MODEL_RESTARTS, (name,))
                self._counts.start(declared.FAILED_UPDATES, (name,))
            self._counts.save()

    def count(self, counter: declared.Counter, *labels: str) -> None:
        with self._lock:
            self._counts.increase(counter, labels)
            self._counts.save()

    def set(self, gauge: declared.Gauge, values: GaugeValues) -> None:
        with self._lock:
            self._counts.set(gauge, values)

    def show_holds(self, repository: Path, models: Collection[ModelFolder]) -> None:
        """Report the repository's held versions, other than those that a later one of these models has overtaken."""
        newest = dict(sorted((model.service, model.key.version) for model in models))
        holds = [hold for hold in read_holds(repository) if hold.version >= newest.get(hold.service, math.inf)]
        self.set(declared.HELD, {(hold.service, hold.version): 1 for hold in holds})
        self.set(declared.HELD_WHY, {(hold.service, hold.version, hold.reason, hold.remedy): 1 for hold in holds})
