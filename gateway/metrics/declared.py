"""Every metric, declared once. docs/reference/monitoring.md lists those that users see.

No label may come from a caller, who could then create any number of time series. So in a cut-over's metrics, `service`
is a name that the cut-over file lists, or "" for every other call.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Cells = list[Any]
"""One row's values. A counter or a gauge has one. A histogram has a count for each bucket, one for +Inf, and a sum."""


def add_cells(one: Cells, other: Cells) -> Cells:
    return [first + second for first, second in zip(one, other, strict=True)]


@dataclass(frozen=True, eq=False)
class Metric:
    name: str
    """Prometheus sees it with the prefix `tritongate_`."""
    labels: tuple[str, ...]
    help: str
    combine: Callable[[Cells, Cells], Cells] = add_cells
    """Makes one row out of the rows of two processes."""
    internal: bool = False
    """Whether it only passes between our processes, and is left out of /metrics."""

    def __post_init__(self) -> None:
        ALL.append(self)


class Counter(Metric):
    """A count that only grows. It outlives the process that counted it."""


class Gauge(Metric):
    """A value that describes the present. It ends with the process that reported it."""


class Extreme(Metric):
    """The most severe value so far. Its cells are a rank, the value, and then the text of its last label."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Histogram(Metric):
    buckets: tuple[float, ...] = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0)
    counter: tuple[str, str] | None = None
    """The name and help of a counter of the observations. Only that counter shows the last label."""


ALL: list[Metric] = []
SIDES = ("old", "new")
COMPARISON_RESULTS = ("equal", "different", "inconclusive")
_SERVICE, _VERSION, _BUILD = ("service",), ("service", "version"), ("service", "build")

# Requests, and the calls to Triton that answer them.
REQUESTS = Histogram(
    "request_seconds",
    (*_VERSION, "protocol", "status"),
    "From arrival to reply.",
    counter=("requests", "Requests answered."),
)
MERGED = Histogram(
    "merged_requests", _VERSION, "Requests in each call to Triton.", buckets=tuple(2.0**power for power in range(9))
)
QUEUE_SECONDS = Histogram("queue_seconds", _VERSION, "How long the first request of each call waited in the gateway.")
TRITON_SECONDS = Histogram("triton_seconds", _VERSION, "How long each call to Triton took, with Triton's own queue.")
CRASHED_CALLS = Counter("crashed_calls", _SERVICE, "Calls to Triton that lost their model's process, or all of Triton.")
QUEUED = Gauge("queued_requests", _VERSION, "Requests that wait for a model.")
"""It has a row for each version that is served."""

# Readiness. A request may reach any worker, so each of them must be ready.
READY = Gauge("ready", (), "1 if Triton answers, has finished its first loads, and has a service.", min)
SERVICE_READY = Gauge(
    "service_ready",
    _SERVICE,
    "1 if the service can answer. With --triton, a service appears once it has been ready.",
    min,
)
RELAYS_ALL = Gauge("relays_all", (), "1 if an old server takes every call that we cannot.", min, internal=True)
WORKERS_STARTED = Counter("workers_started", (), "Workers that have been ready at some time.", internal=True)
SETTINGS_HELD = Gauge("settings_held", (), "The generation of the oldest settings in use.", min, internal=True)

# A cut-over.
NEW_PERCENT = Gauge("cutover_new_percent", _SERVICE, "The new_percent in force.", max)
COMPARE_PERCENT = Gauge("cutover_compare_percent", _SERVICE, "The compare_percent in force.", max)
OLD_VERSION = Gauge("cutover_old_version", _SERVICE, "The old_version in force, in a canary.", max)
CUTOVER = Histogram(
    "cutover_seconds",
    (*_SERVICE, "side", "result"),
    "From arrival to reply, by side.",
    counter=("cutover_requests", "Requests during a cut-over, by the side whose reply the caller got."),
)
FALLBACKS = Counter(
    "fallbacks", (*_SERVICE, "status"), "Requests that failed here with this status, and went to the old server."
)
TAKEOVERS = Counter("takeovers", _SERVICE, "Requests of the old side's share that we took because it was unreachable.")
COMPARED = Counter("compared", (*_BUILD, "result"), "Requests whose answers from both sides were compared.")
DROPPED = Counter("comparisons_dropped", _BUILD, "Comparisons that were skipped under load.")
REASONS = Counter("reasons", (*_BUILD, "result", "reason"), "Comparisons that were not equal.", internal=True)
COMPARED_BUILD = Gauge("compared_build", _BUILD, "Since when this is the service's newest build.", min, internal=True)
DIFFERENCE = Extreme(
    "largest_difference",
    (*_BUILD, "output"),
    "The most severe difference between the two sides' answers. +Inf is a mismatch.",
    max,
)
"""Its rank is whether the difference is beyond the tolerance."""
DIFFERENCE_SIZES = Histogram(
    "difference",
    _BUILD,
    "The size of each comparison's largest difference.",
    buckets=tuple(10.0**n for n in range(-6, 3)),
)
OLD_ACCESS = Metric("old_access", (*_SERVICE, "server", "route"), "See cutover/old_access.py.", max, internal=True)
LAST_ANSWER = Metric("last_answer", _SERVICE, "When and by which side a call at 100% was answered.", max, internal=True)
CUTOVER_NOTES = Gauge("cutover_notes", ("text",), "What the user should know about the move.", max, internal=True)
OBSTACLES = Gauge("obstacles", ("name", "listed", "cause"), "Why a service needs its old server.", max, internal=True)
REVIEWED = Gauge("reviewed", ("plan",), "The plan that a ready worker's obstacles are about.", max, internal=True)

# The supervisor of the embedded Triton keeps these.
CONFIGURED = Gauge("configured", _SERVICE, "1 for each service that should be served.", max, internal=True)
MODEL_RESTARTS = Counter("model_restarts", _SERVICE, "Times that a model's process died or hung.")
FAILED_UPDATES = Counter(
    "failed_updates", _SERVICE, "Builds and loads that failed, and refused edits, which have no service."
)
MEMORY = Gauge(
    "memory_bytes", _SERVICE, "The proportional set size of the service's processes. A native backend has none."
)
HELD = Gauge("held_version", _VERSION, "1 for a version that the release check holds back.", max)
HELD_WHY = Gauge("held_why", (*_VERSION, "reason", "remedy"), "The words for /statusz.", max, internal=True)
TRITON_RESTARTS = Counter("triton_restarts", (), "Times that the embedded Triton was started again.")
