"""The totals as Prometheus text, for /metrics."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from gateway.server import metrics
from gateway.server.shared_counts import Labels, Rows, Table, Tables, merge_row

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"


class _Family(NamedTuple):
    name: str
    table: Table
    help: str
    without_last_label: bool = False


_COUNTERS = (
    _Family("requests", metrics.REQUESTS, "Requests answered."),
    _Family("cutover_requests", metrics.CUTOVER, "Requests during a cut-over, by the side whose reply the caller got."),
    _Family("fallbacks", metrics.FALLBACKS, "Requests that failed here with this status, and went to the old server."),
    _Family("compared", metrics.COMPARED, "Requests whose answers from both sides were compared."),
    _Family("comparisons_dropped", metrics.DROPPED, "Comparisons that were skipped under load."),
    _Family("model_restarts", metrics.MODEL_RESTARTS, "Times that a model's process died or hung."),
    _Family("failed_updates", metrics.FAILED_UPDATES, "Times that a service failed to build or to load."),
    _Family("triton_restarts", metrics.TRITON_RESTARTS, "Times that the embedded Triton was started again."),
)
_HISTOGRAMS = (
    _Family("request_seconds", metrics.REQUESTS, "From arrival to reply.", without_last_label=True),
    _Family("merged_requests", metrics.MERGED, "Requests in each call to Triton."),
    _Family("queue_seconds", metrics.QUEUE_SECONDS, "How long the first request of each call waited in the gateway."),
    _Family("triton_seconds", metrics.TRITON_SECONDS, "How long each call to Triton took."),
    _Family("cutover_seconds", metrics.CUTOVER, "From arrival to reply, by side.", without_last_label=True),
)
_GAUGES = (
    _Family("queued_requests", metrics.QUEUED, "Requests that wait for a model."),
    _Family("ready", metrics.READY, "1 if Triton answers, has finished its first loads, and has a service."),
    _Family("service_ready", metrics.SERVICE_READY, "1 if the service can answer."),
    _Family("cutover_new_percent", metrics.NEW_PERCENT, "The new_percent in force."),
    _Family("cutover_compare_percent", metrics.COMPARE_PERCENT, "The compare_percent in force."),
)


def render(totals: Tables) -> bytes:
    return generate_latest(_Totals(totals))


class _Totals(Collector):
    def __init__(self, totals: Tables) -> None:
        self._totals = totals

    def collect(self) -> Iterator[Metric]:
        yield from map(self._counter, _COUNTERS)
        yield from map(self._histogram, _HISTOGRAMS)
        yield from map(self._gauge, _GAUGES)
        yield self._largest_difference()

    def _counter(self, family: _Family) -> Metric:
        table = family.table
        counter = CounterMetricFamily(f"tritongate_{family.name}", family.help, labels=table.labels)
        for labels, cells in self._totals[table].items():
            counter.add_metric(_texts(labels), sum(cells[:-1]) if table.buckets else cells[0])
        return counter

    def _histogram(self, family: _Family) -> Metric:
        table, kept = family.table, slice(-1 if family.without_last_label else None)
        rows: Rows = {}
        for labels, cells in self._totals[table].items():
            merge_row(table, rows, labels[kept], cells)
        histogram = HistogramMetricFamily(f"tritongate_{family.name}", family.help, labels=table.labels[kept])
        for labels, cells in rows.items():
            buckets = list(zip([*map(str, table.buckets), "+Inf"], itertools.accumulate(cells[:-1]), strict=True))
            histogram.add_metric(_texts(labels), buckets, cells[-1])
        return histogram

    def _gauge(self, family: _Family) -> Metric:
        gauge = GaugeMetricFamily(f"tritongate_{family.name}", family.help, labels=family.table.labels)
        for labels, (value,) in self._totals[family.table].items():
            gauge.add_metric(_texts(labels), value)
        return gauge

    def _largest_difference(self) -> Metric:
        text = "The most severe difference between the two sides' answers since the gateway started."
        gauge = GaugeMetricFamily("tritongate_largest_difference", text, labels=["service", "output"])
        for (service,), (_, size, output) in self._totals[metrics.DIFFERENCE].items():
            gauge.add_metric(_texts((service, output)), size)
        return gauge


def _texts(labels: Labels) -> list[str]:
    """A name that came from a path may not be valid UTF-8, and one such label would fail the whole scrape."""
    return [str(label).encode(errors="replace").decode() for label in labels]
