"""The totals as JSON by service, for /statusz and `tritongate status`. docs/reference/monitoring.md specifies it."""

import functools
import json
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from gateway.metrics import declared
from gateway.metrics.counts import Totals, zeros
from gateway.metrics.declared import Cells, Histogram, Metric, add_cells

FORMAT = 1


def render(totals: Totals) -> bytes:
    services = _split_by_service(totals)
    other = services.pop("", defaultdict(dict))
    document = {
        "format": FORMAT,
        "ready": totals[declared.READY].get(()) == [1],
        "triton_restarts": _value(totals, declared.TRITON_RESTARTS),
        "services": [_service(name, services[name]) for name in sorted(services)],
        "unlisted": _sides(other) if other[declared.CUTOVER] else None,
        "cutover_notes": sorted(text for (text,) in totals[declared.CUTOVER_NOTES]),
    }
    return json.dumps(document, allow_nan=False).encode() + b"\n"


def _split_by_service(totals: Totals) -> dict[str, Totals]:
    """Each service's own rows, whose labels lack the service."""
    services: dict[str, Totals] = defaultdict(lambda: defaultdict(dict))
    for metric, rows in totals.items():
        if metric.labels[:1] == ("service",):
            for labels, cells in rows.items():
                services[str(labels[0])][metric][labels[1:]] = cells
    return services


def _service(name: str, own: Totals) -> dict[str, Any]:
    requests, memory = own[declared.REQUESTS], _value(own, declared.MEMORY)
    return {
        "name": name,
        "state": {1: "ready", 0: "not ready", None: "not served"}[_value(own, declared.SERVICE_READY)],
        "versions": sorted(version for (version,) in own[declared.QUEUED]),
        "requests": _count(requests.values()),
        "errors": _count(cells for (*_, status), cells in requests.items() if int(status) >= 400),
        "latency": _latency(declared.REQUESTS, requests.values()),
        "memory_mb": memory and round(memory / 2**20),
        "model_restarts": _value(own, declared.MODEL_RESTARTS),
        "failed_updates": _value(own, declared.FAILED_UPDATES),
        "held": [
            {"version": number, "reason": why, "remedy": how} for number, why, how in sorted(own[declared.HELD_WHY])
        ],
        "cutover": _cutover(own) if own[declared.NEW_PERCENT] else None,
    }


def _cutover(own: Totals) -> dict[str, Any]:
    """The comparisons are those of the newest build, apart from the reasons, which cover calls that name a version."""
    builds = own[declared.COMPARED_BUILD]
    (build,) = map(str, max(builds, key=builds.__getitem__, default=("",)))
    reasons = sorted(own[declared.REASONS].items(), key=lambda row: row[1], reverse=True)
    *sizes, total = own[declared.DIFFERENCE_SIZES].get((build,), [0])
    difference = None
    if found := own[declared.DIFFERENCE].get((build,)):
        beyond, size, output = found
        difference = {"output": output, "size": size if math.isfinite(size) else None, "beyond_tolerance": beyond}
    return {
        "new_percent": _value(own, declared.NEW_PERCENT),
        "compare_percent": _value(own, declared.COMPARE_PERCENT),
        "old_version": _value(own, declared.OLD_VERSION),
        **_sides(own),
        "fallbacks": sum(count for (count,) in own[declared.FALLBACKS].values()),
        "takeovers": _value(own, declared.TAKEOVERS) or 0,
        "build": build or None,
        "compared": {
            result: _value(own, declared.COMPARED, build, result) or 0 for result in declared.COMPARISON_RESULTS
        },
        "comparisons_dropped": _value(own, declared.DROPPED, build) or 0,
        "largest_difference": difference,
        "mean_difference": total / sum(sizes) if any(sizes) and math.isfinite(total) else None,
        "reasons": [{"result": result, "reason": text, "count": count} for (_, result, text), (count,) in reasons],
    }


def _sides(own: Totals) -> dict[str, Any]:
    def describe(side: str) -> dict[str, Any]:
        by_result = {result: cells for (label, result), cells in own[declared.CUTOVER].items() if label == side}
        return {
            "requests": _count(by_result.values()),
            "errors": _count(cells for result, cells in by_result.items() if result == "error"),
            "latency": _latency(declared.CUTOVER, by_result.values()),
        }

    return {side: describe(side) for side in declared.SIDES}


def _value(totals: Totals, metric: Metric, *labels: str) -> Any:
    return totals[metric].get(labels, [None])[0]


def _count(histograms: Iterable[Cells]) -> int:
    return sum(sum(cells[:-1]) for cells in histograms)


def _latency(metric: Histogram, histograms: Iterable[Cells]) -> dict[str, float] | None:
    *counts, seconds = functools.reduce(add_cells, histograms, zeros(metric))
    if not any(counts):
        return None
    p50, p99 = (_quantile(metric.buckets, counts, share) for share in (0.5, 0.99))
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
