"""Prometheus metrics, summed over all workers.

Counting is a dictionary lookup and two additions, with no lock: a worker has one thread. Each worker saves
its counts to a file in the shared folder every second, and a scrape adds them all up.

Saving needs no free space: a file is overwritten in place, and kept larger than its content. A worker that replaces a
dead one takes over its file and its counts. The content is a zlib stream, which marks its own end and has a checksum.
"""

import asyncio
import contextlib
import fcntl
import itertools
import json
import os
import time
import zlib
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from gateway.dispatch.services import Service

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"

_LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0)
_MERGE_BUCKETS = (1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 128.0, 256.0)
_SAVE_SECONDS = 1.0
_SPARE_BYTES = 32 << 10  # The least room that is kept for new series, each of which takes some tens of bytes.
_READ_ATTEMPTS = 5

# By label values: a count for each bucket, one for +Inf, and then the sum.
_Histograms = dict[tuple[str | int, ...], list[float]]
_Queues = Mapping[tuple[str, int], int]


class Metrics:
    """One worker's counts."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._path, self._file = _claim_file(folder)
        requests, calls, _ = _read(self._path)
        self._requests: _Histograms = {tuple(labels): cells for labels, cells in requests}
        self._calls: _Histograms = {tuple(labels): cells for labels, cells in calls}
        self._save({})

    def count_request(self, service: Service | None, protocol: str, status: int, seconds: float) -> None:
        # An unknown service gets empty labels, so that callers cannot create new time series.
        labels = (service.name, service.version, protocol, status) if service else ("", "", protocol, status)
        _observe(self._requests, labels, _LATENCY_BUCKETS, seconds)

    def count_call(self, version: tuple[str, int], requests: int, queue_seconds: float, triton_seconds: float) -> None:
        _observe(self._calls, version, _MERGE_BUCKETS, requests)

    async def keep_saving(self, queued: Callable[[], _Queues]) -> None:
        while True:
            await asyncio.sleep(_SAVE_SECONDS)
            self._save(queued())

    def scrape(self, queued: _Queues) -> bytes:
        self._save(queued)
        return render(self._folder)

    def close(self) -> None:
        self._save({})
        os.close(self._file)

    def _save(self, queued: _Queues) -> None:
        tables = [list(table.items()) for table in (self._requests, self._calls, queued)]
        data = zlib.compress(json.dumps(tables).encode(), 1)
        with contextlib.suppress(OSError):
            if (size := os.fstat(self._file).st_size) < len(data) + _SPARE_BYTES:
                os.pwrite(self._file, bytes(len(data) + 2 * _SPARE_BYTES), size)
        with contextlib.suppress(OSError):
            if len(data) <= os.fstat(self._file).st_size:  # A write that stopped halfway would lose the earlier counts.
                os.pwrite(self._file, data, 0)


def _claim_file(folder: Path) -> tuple[Path, int]:
    """The first file that no live worker holds. The lock lasts until the file is closed, or the process ends."""
    for number in itertools.count():
        path = folder / f"worker{number}.metrics"
        file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except BlockingIOError:
            os.close(file)
    return path, file


def _read(path: Path) -> Any:
    """A worker's requests, calls and queues. A read that overlaps a save fails the checksum, and is repeated."""
    for _ in range(_READ_ATTEMPTS):
        with contextlib.suppress(zlib.error):
            return json.loads(zlib.decompress(path.read_bytes()))
    return [], [], []


def render(folder: Path) -> bytes:
    return generate_latest(_AllWorkers(folder))


class _AllWorkers(Collector):
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def collect(self) -> Iterator[Metric]:
        statuses: _Histograms = {}
        durations: _Histograms = {}
        calls: _Histograms = {}
        queued: Counter[tuple[str | int, ...]] = Counter()
        for path in self._folder.glob("*.metrics"):
            saved_requests, saved_calls, saved_queues = _read(path)
            # Keep a dead worker's counts, so that no counter decreases, but ignore its queues.
            if time.time() - path.stat().st_mtime < 5 * _SAVE_SECONDS:
                queued.update({tuple(labels): count for labels, count in saved_queues})
            for labels, cells in saved_requests:
                _add(statuses, labels, cells)
                _add(durations, labels[:-1], cells)
            for labels, cells in saved_calls:
                _add(calls, labels, cells)
        names = ["service", "version", "protocol"]
        total = CounterMetricFamily("tritongate_requests", "Requests answered.", labels=[*names, "status"])
        for labels, cells in statuses.items():
            total.add_metric([*map(str, labels)], sum(cells[:-1]))
        yield total
        yield _histogram("tritongate_request_seconds", "From arrival to reply.", names, _LATENCY_BUCKETS, durations)
        yield _histogram(
            "tritongate_merged_requests", "Requests in each call to Triton.", names[:2], _MERGE_BUCKETS, calls
        )
        gauge = GaugeMetricFamily("tritongate_queued_requests", "Requests that wait for a model.", labels=names[:2])
        for labels, count in queued.items():
            gauge.add_metric([*map(str, labels)], count)
        yield gauge


def _observe(histograms: _Histograms, labels: tuple[str | int, ...], bounds: tuple[float, ...], value: float) -> None:
    cells = histograms.get(labels)
    if cells is None:
        cells = histograms[labels] = [0] * (len(bounds) + 2)
    cells[bisect_left(bounds, value)] += 1
    cells[-1] += value


def _add(histograms: _Histograms, labels: list[str | int], cells: list[float]) -> None:
    known = histograms.get(tuple(labels), [0] * len(cells))
    histograms[tuple(labels)] = [old + new for old, new in zip(known, cells, strict=True)]


def _histogram(name: str, text: str, names: list[str], bounds: tuple[float, ...], histograms: _Histograms) -> Metric:
    family = HistogramMetricFamily(name, text, labels=names)
    for labels, cells in histograms.items():
        buckets = list(zip([*map(str, bounds), "+Inf"], itertools.accumulate(cells[:-1]), strict=True))
        family.add_metric([*map(str, labels)], buckets, cells[-1])
    return family
