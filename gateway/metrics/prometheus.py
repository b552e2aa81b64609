"""The totals as Prometheus text, for /metrics."""

import itertools
from collections.abc import Iterator

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from gateway.metrics import declared
from gateway.metrics.counts import Labels, Rows, Totals, merge_row
from gateway.metrics.declared import Counter, Extreme, Histogram, Metric

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"


def render(totals: Totals) -> bytes:
    return prometheus_client.generate_latest(_Collector(totals))


class _Collector(Collector):
    def __init__(self, totals: Totals) -> None:
        self._totals = totals

    def collect(self) -> Iterator[prometheus_client.Metric]:
        for metric in declared.ALL:
            rows = self._totals[metric]
            if isinstance(metric, Histogram):
                yield _histogram(metric, rows)
                if metric.counter:
                    counts = {labels: [sum(cells[:-1])] for labels, cells in rows.items()}
                    yield _values(metric, counts, *metric.counter)
            elif isinstance(metric, Extreme):
                values = {(*labels, label): [value] for labels, (_, value, label) in rows.items()}
                yield _values(metric, values, metric.name, metric.help)
            elif not metric.internal:
                yield _values(metric, rows, metric.name, metric.help)


def _values(metric: Metric, rows: Rows, name: str, help: str) -> prometheus_client.Metric:
    kind = CounterMetricFamily if isinstance(metric, Counter | Histogram) else GaugeMetricFamily
    family = kind(f"tritongate_{name}", help, labels=metric.labels)
    for labels, (value,) in rows.items():
        family.add_metric(_texts(labels), value)
    return family


def _histogram(metric: Histogram, rows: Rows) -> prometheus_client.Metric:
    kept = slice(-1 if metric.counter else None)
    merged: Rows = {}
    for labels, cells in rows.items():
        merge_row(metric, merged, labels[kept], cells)
    family = HistogramMetricFamily(f"tritongate_{metric.name}", metric.help, labels=metric.labels[kept])
    for labels, cells in merged.items():
        buckets = list(zip([*map(str, metric.buckets), "+Inf"], itertools.accumulate(cells[:-1]), strict=True))
        family.add_metric(_texts(labels), buckets, cells[-1])
    return family


def _texts(labels: Labels) -> list[str]:
    """A name that came from a path may not be valid UTF-8, and one such label would fail the whole scrape."""
    return [str(label).encode(errors="replace").decode() for label in labels]
