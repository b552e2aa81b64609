"""The counts that each process keeps for itself, and that a reader combines over all processes.

Counting takes no lock, since a metric's rows are a plain dictionary of one process. Each process saves its rows to a
file of its own in the shared folder. A worker does so every second, so readers see its counts up to that late.

A process holds a lock on its file for as long as it lives, which tells readers whether its gauges still hold. A process
that replaces a dead one takes over its file and its counts, so no counter decreases.

Saving needs no free space: a file is overwritten in place, and kept larger than its content. The content is a zlib
stream, which marks its own end and has a checksum.
"""

import asyncio
import contextlib
import fcntl
import itertools
import json
import os
import zlib
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from gateway.metrics import declared
from gateway.metrics.declared import Cells, Counter, Gauge, Histogram, Metric

_SAVE_SECONDS = 1.0
_SPARE_BYTES = 32 << 10  # The least room that is kept for new rows, each of which takes some tens of bytes.
_READ_ATTEMPTS = 5

Labels = tuple[str | int, ...]
Rows = dict[Labels, Cells]
Totals = defaultdict[Metric, Rows]
GaugeValues = Mapping[Any, float]
"""By their labels."""


class Counts:
    """One process's rows, for the use of one thread. Only a process of the same `role` takes them over."""

    def __init__(self, folder: Path, role: str = "worker") -> None:
        self.folder = folder
        path, self._file = _claim_file(folder, role)
        self.rows: Totals = defaultdict(dict)
        self._samplers: dict[Gauge, Callable[[], GaugeValues]] = {}
        _merge_file(path, declared.ALL, self.rows, alive=False)
        self.save()

    def increase(self, counter: Counter, labels: Labels, amount: int = 1) -> None:
        self.rows[counter].setdefault(labels, [0])[0] += amount

    def count(self, counter: Counter, *labels: str, amount: int = 1) -> None:
        """For the supervisor, whose counts change rarely, and are saved at once."""
        self.increase(counter, labels, amount)
        self.save()

    def observe(self, histogram: Histogram, labels: Labels, value: float) -> None:
        cells = self.rows[histogram].get(labels) or self.start(histogram, labels)
        cells[bisect_left(histogram.buckets, value)] += 1
        cells[-1] += value

    def start(self, metric: Counter | Histogram, labels: Labels) -> Cells:
        """Show the series at 0, since Prometheus sees no increase in a series that first appears with a 1."""
        return self.rows[metric].setdefault(labels, zeros(metric))

    def merge(self, metric: Metric, labels: Labels, cells: Cells) -> None:
        merge_row(metric, self.rows[metric], labels, cells)

    def set(self, gauge: Gauge, values: GaugeValues) -> None:
        """Replace all of the gauge's rows. A change is saved at once, because other processes act on it."""
        if (rows := _as_rows(values)) != self.rows[gauge]:
            self.rows[gauge] = rows
            self.save()

    def sample(self, gauge: Gauge, read: Callable[[], GaugeValues]) -> None:
        """Have the gauge's values read at each save."""
        self._samplers[gauge] = read

    def totals(self) -> Totals:
        """The rows of all processes, with this one's up to date."""
        self.save()
        return read_totals(self.folder)

    async def keep_saving(self) -> None:
        while True:
            await asyncio.sleep(_SAVE_SECONDS)
            self.save()

    def save(self) -> None:
        self.rows.update({gauge: _as_rows(read()) for gauge, read in self._samplers.items()})
        content = {metric.name: list(rows.items()) for metric, rows in self.rows.items()}
        data = zlib.compress(json.dumps(content).encode(), 1)
        with contextlib.suppress(OSError):
            if (size := os.fstat(self._file).st_size) < len(data) + _SPARE_BYTES:
                os.pwrite(self._file, bytes(len(data) + 2 * _SPARE_BYTES), size)
        with contextlib.suppress(OSError):
            if len(data) <= os.fstat(self._file).st_size:  # A write that stopped halfway would lose the earlier counts.
                os.pwrite(self._file, data, 0)

    def close(self) -> None:
        self.save()
        os.close(self._file)


def read_totals(folder: Path, metrics: Sequence[Metric] = declared.ALL) -> Totals:
    totals: Totals = defaultdict(dict)
    for path in folder.glob("*.metrics"):
        _merge_file(path, metrics, totals, alive=_is_locked(path))
    # Neither a worker nor Triton has seen a service whose first build failed.
    for metric in (declared.SERVICE_READY, declared.MODEL_RESTARTS, declared.FAILED_UPDATES):
        totals[metric] = {service: [0] for service in totals[declared.CONFIGURED]} | totals[metric]
    return totals


def zeros(metric: Metric) -> Cells:
    return [0] * (len(metric.buckets) + 2 if isinstance(metric, Histogram) else 1)


def merge_row(metric: Metric, rows: Rows, labels: Labels, cells: Cells) -> None:
    rows[labels] = metric.combine(rows[labels], cells) if labels in rows else cells


def _as_rows(values: GaugeValues) -> Rows:
    return {labels: [value] for labels, value in values.items()}


def _claim_file(folder: Path, role: str) -> tuple[Path, int]:
    """The first file that no live process holds. The lock lasts until the file is closed, or the process ends."""
    for number in itertools.count():
        path = folder / f"{role}{number}.metrics"
        file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except BlockingIOError:
            os.close(file)
    return path, file


def _is_locked(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _merge_file(path: Path, metrics: Sequence[Metric], into: Totals, *, alive: bool) -> None:
    saved = _read(path)
    for metric in metrics:
        if alive or not isinstance(metric, Gauge):
            for labels, cells in saved.get(metric.name, ()):
                merge_row(metric, into[metric], tuple(labels), cells)


def _read(path: Path) -> Any:
    """A read that overlaps a save fails the checksum, and is repeated."""
    for _ in range(_READ_ATTEMPTS):
        with contextlib.suppress(zlib.error):
            return json.loads(zlib.decompress(path.read_bytes()))
    return {}
