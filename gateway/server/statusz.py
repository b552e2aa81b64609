"""The totals as JSON by service, for /statusz and `tritongate status`. docs/reference/monitoring.md specifies it."""

import functools
import json
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from gateway.server import metrics
from gateway.server.shared_counts import Cells, Table, Tables, add_cells, empty_histogram

FORMAT = 1


def render(totals: Tables) -> bytes:
    services = _split_by_service(totals)
    other = services.pop("", defaultdict(dict))
    document = {
        "format": FORMAT,
        "ready": totals[metrics.READY].get(()) == [1],
        "triton_restarts": _value(totals, metrics.TRITON_RESTARTS),
        "services": [_service(name, services[name]) for name in sorted(services)],
        "unlisted": _sides(other) if other[metrics.CUTOVER] else None,
    }
    return json.dumps(document, allow_nan=False).encode() + b"\n"


def _split_by_service(totals: Tables) -> dict[str, Tables]:
    """Each service's own tables, whose labels lack the service."""
    services: dict[str, Tables] = defaultdict(lambda: defaultdict(dict))
    for table, rows in totals.items():
        if table.labels[:1] == ("service",):
            for labels, cells in rows.items():
                services[str(labels[0])][table][labels[1:]] = cells
    return services


def _service(name: str, own: Tables) -> dict[str, Any]:
    requests = own[metrics.REQUESTS]
    return {
        "name": name,
        "state": {1: "ready", 0: "not ready", None: "not served"}[_value(own, metrics.SERVICE_READY)],
        "versions": sorted(version for (version,) in own[metrics.QUEUED]),
        "requests": _count(requests.values()),
        "errors": _count(cells for (*_, status), cells in requests.items() if int(status) >= 400),
        "latency": _latency(metrics.REQUESTS, requests.values()),
        "model_restarts": _value(own, metrics.MODEL_RESTARTS),
        "failed_updates": _value(own, metrics.FAILED_UPDATES),
        "cutover": _cutover(own) if own[metrics.NEW_PERCENT] else None,
    }


def _cutover(own: Tables) -> dict[str, Any]:
    difference = None
    if found := own[metrics.DIFFERENCE].get(()):
        beyond, size, output = found
        difference = {"output": output, "size": size if math.isfinite(size) else None, "beyond_tolerance": beyond}
    return {
        "new_percent": _value(own, metrics.NEW_PERCENT),
        "compare_percent": _value(own, metrics.COMPARE_PERCENT),
        **_sides(own),
        "fallbacks": sum(count for (count,) in own[metrics.FALLBACKS].values()),
        "compared": {result: count for (result,), (count,) in own[metrics.COMPARED].items()},
        "comparisons_dropped": _value(own, metrics.DROPPED),
        "largest_difference": difference,
    }


def _sides(own: Tables) -> dict[str, Any]:
    def describe(side: str) -> dict[str, Any]:
        by_result = {result: cells for (label, result), cells in own[metrics.CUTOVER].items() if label == side}
        return {
            "requests": _count(by_result.values()),
            "errors": _count(cells for result, cells in by_result.items() if result == "error"),
            "latency": _latency(metrics.CUTOVER, by_result.values()),
        }

    return {side: describe(side) for side in metrics.SIDES}


def _value(tables: Tables, table: Table) -> Any:
    return tables[table].get((), [None])[0]


def _count(histograms: Iterable[Cells]) -> int:
    return sum(sum(cells[:-1]) for cells in histograms)


def _latency(table: Table, histograms: Iterable[Cells]) -> dict[str, float] | None:
    *counts, seconds = functools.reduce(add_cells, histograms, empty_histogram(table.buckets))
    if not any(counts):
        return None
    p50, p99 = (_quantile(table.buckets, counts, share) for share in (0.5, 0.99))
    figures = {"mean_ms": seconds / sum(counts), "p50_ms": p50, "p99_ms": p99}
    return {name: round(1000 * value, 3) for name, value in figures.items()}


def _quantile(bounds: tuple[float, ...], counts: list[int], share: float) -> float:
    """Interpolated within its bucket, as Prometheus does. Beyond the last bound, it is that bound."""
    rank = share * sum(counts)
    for lower, upper, count in zip((0, *bounds), bounds, counts, strict=False):
        if rank <= count:
            return lower + (upper - lower) * rank / count
        rank -= count
    return bounds[-1]
