"""What is counted, and how a worker counts it. `prometheus.py` and `statusz.py` present the totals.

Counting is a dictionary lookup and two additions, with no lock: a worker has one thread. Each worker saves its counts
every second, so a reader sees the other workers' counts up to that late.
"""

import asyncio
import math
from collections.abc import Callable, Mapping
from pathlib import Path

from gateway.cutover.plan import CutoverPlan
from gateway.dispatch.services import Service
from gateway.server import shared_counts
from gateway.server.shared_counts import CountsFile, Table, Tables, empty_histogram, increase, merge_row, observe

SIDES = ("old", "new")
COMPARISON_RESULTS = ("equal", "different", "inconclusive")

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0)
_MERGED = (1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 128.0, 256.0)
_USUAL_FALLBACK_STATUSES = (404, 408, 450, 500, 503)
_MAX_OUTPUT_NAME = 200
_SERVICE, _VERSION = ("service",), ("service", "version")

REQUESTS = Table("requests", (*_VERSION, "protocol", "status"), _SECONDS)
MERGED = Table("merged", _VERSION, _MERGED)
QUEUE_SECONDS = Table("queue_seconds", _VERSION, _SECONDS)
TRITON_SECONDS = Table("triton_seconds", _VERSION, _SECONDS)
QUEUED = Table("queued", _VERSION, expires=True)
"""It has a row for each version that is served."""
# A request may reach any worker, so each of them must be ready.
READY = Table("ready", (), combine=min, expires=True)
SERVICE_READY = Table("service_ready", _SERVICE, combine=min, expires=True)

NEW_PERCENT = Table("new_percent", _SERVICE, combine=max, expires=True)
COMPARE_PERCENT = Table("compare_percent", _SERVICE, combine=max, expires=True)
CUTOVER = Table("cutover", (*_SERVICE, "side", "result"), _SECONDS)
FALLBACKS = Table("fallbacks", (*_SERVICE, "status"))
COMPARED = Table("compared", (*_SERVICE, "result"))
DROPPED = Table("dropped", _SERVICE)
DIFFERENCE = Table("difference", _SERVICE, combine=max)
"""Its cells, in the order of severity: whether it is beyond the tolerance, its size, and the output's name."""

# The supervisor of the embedded Triton keeps these.
CONFIGURED = Table("configured", _SERVICE, combine=max)
"""The services that should be served, including those that no worker has seen."""
MODEL_RESTARTS = Table("model_restarts", _SERVICE)
FAILED_UPDATES = Table("failed_updates", _SERVICE)
TRITON_RESTARTS = Table("triton_restarts", ())

TABLES = (
    *(REQUESTS, MERGED, QUEUE_SECONDS, TRITON_SECONDS, QUEUED, READY, SERVICE_READY),
    *(NEW_PERCENT, COMPARE_PERCENT, CUTOVER, FALLBACKS, COMPARED, DROPPED, DIFFERENCE),
    *(CONFIGURED, MODEL_RESTARTS, FAILED_UPDATES, TRITON_RESTARTS),
)

_Queues = Mapping[tuple[str, int], int]


def read_totals(folder: Path) -> Tables:
    totals = shared_counts.read_all(folder, TABLES)
    for service in totals[CONFIGURED]:
        totals[SERVICE_READY].setdefault(service, [0])
    return totals


def read_readiness(folder: Path) -> dict[str, bool]:
    """Of each service that a live worker knows."""
    rows = shared_counts.read_all(folder, [SERVICE_READY])[SERVICE_READY]
    return {str(service): bool(ready) for (service,), (ready,) in rows.items()}


class Metrics:
    """One worker's counts.

    No label may come from a caller, who could then create any number of time series. So in a cut-over's counts,
    `service` is a name that the plan lists, or "" for everything else.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file = CountsFile(folder, "worker", TABLES)
        self._tables = tables = self._file.tables
        # These are on every request's path.
        self._requests, self._merged = tables[REQUESTS], tables[MERGED]
        self._queue_seconds, self._triton_seconds = tables[QUEUE_SECONDS], tables[TRITON_SECONDS]

    def count_request(self, service: Service | None, protocol: str, status: int, seconds: float) -> None:
        labels = (service.name, service.version, protocol, status) if service else ("", "", protocol, status)
        observe(self._requests, labels, _SECONDS, seconds)

    def count_call(self, version: tuple[str, int], requests: int, queue_seconds: float) -> None:
        observe(self._merged, version, _MERGED, requests)
        observe(self._queue_seconds, version, _SECONDS, queue_seconds)

    def time_call(self, version: tuple[str, int], seconds: float) -> None:
        observe(self._triton_seconds, version, _SECONDS, seconds)

    def count_cutover(self, service: str, side: str, failed: bool, seconds: float) -> None:
        """`side` is the one whose reply the caller got."""
        observe(self._tables[CUTOVER], (service, side, "error" if failed else "ok"), _SECONDS, seconds)

    def count_fallback(self, service: str, status: int) -> None:
        """Our side failed with `status`, so the old one was asked."""
        increase(self._tables[FALLBACKS], (service, status))

    def count_comparison(self, service: str, result: str) -> None:
        increase(self._tables[COMPARED], (service, result))

    def count_dropped_comparison(self, service: str) -> None:
        increase(self._tables[DROPPED], (service,))

    def note_difference(self, service: str, output: str, size: float, beyond_tolerance: bool) -> None:
        """Keeps only each service's most severe one."""
        cells = [bool(beyond_tolerance), math.inf if math.isnan(size) else float(size), output[:_MAX_OUTPUT_NAME]]
        merge_row(DIFFERENCE, self._tables[DIFFERENCE], (service,), cells)

    def note_plan(self, plan: CutoverPlan | None) -> None:
        """Also starts the counters at 0, since Prometheus sees no increase in a series that appears with a 1."""
        tables, splits = self._tables, plan.services if plan else {}
        tables[NEW_PERCENT] = {(name,): [split.new_percent] for name, split in splits.items()}
        tables[COMPARE_PERCENT] = {(name,): [split.compare_percent] for name, split in splits.items()}
        for name in splits:
            increase(tables[DROPPED], (name,), 0)
            for result in COMPARISON_RESULTS:
                increase(tables[COMPARED], (name, result), 0)
            for status in _USUAL_FALLBACK_STATUSES:
                increase(tables[FALLBACKS], (name, status), 0)
            for labels in ((name, side, result) for side in SIDES for result in ("ok", "error")):
                tables[CUTOVER].setdefault(labels, empty_histogram(_SECONDS))

    def note_readiness(self, whole: bool, services: Mapping[str, bool]) -> None:
        """A change is saved at once, because other processes answer probes from it."""
        rows: Mapping[Table, shared_counts.Rows] = {
            READY: {(): [int(whole)]},
            SERVICE_READY: {(name,): [int(ready)] for name, ready in services.items()},
        }
        if any(self._tables[table] != rows[table] for table in rows):
            self._tables.update(rows)
            self._file.save()

    async def keep_saving(self, queued: Callable[[], _Queues]) -> None:
        while True:
            await asyncio.sleep(shared_counts.SAVE_SECONDS)
            self._save(queued())

    def totals(self, queued: _Queues) -> Tables:
        """Of all processes, with this one's up to date."""
        self._save(queued)
        return read_totals(self._folder)

    def close(self) -> None:
        self._file.close()

    def _save(self, queued: _Queues) -> None:
        self._tables[QUEUED] = {version: [count] for version, count in queued.items()}
        self._file.save()
