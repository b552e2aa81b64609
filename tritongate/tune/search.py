"""Searches for the settings that answer the most requests a second within a p99. It does no I/O of its own.

A start of the server costs far more than a run of load, so the search climbs from the defaults one setting at a time.
A change is tried straight at a rate well above the best so far. Most changes fail there at once, and one that passes
has gained more than the noise. Short runs flatter a server, so the result comes from a long run on a fresh one.
"""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

MAX_LATE_SHARE = 0.005
"""Half of what a p99 allows, so that the result also holds in another sample of requests."""
_MIN_GAIN = 1.2
_PRECISION = 1.1
_SHORT_RUN, _LONG_RUN, _LONGEST_CLIMB = 1 / 90, 1 / 9, 1 / 2  # As shares of the time for the whole search.

Settings = Mapping[str, int]
"""The keys of the YAML that differ from the source's own."""


@dataclass(frozen=True)
class Run:
    """One stretch of load at one rate."""

    requests_per_second: float
    requests: int
    held: bool
    """Whether the server kept up, and at most MAX_LATE_SHARE of the requests were late or failed."""
    failed: int
    p50_ms: float
    p99_ms: float
    cpu_cores: float
    memory_mb: float


@dataclass(frozen=True)
class Server:
    lone_seconds: float
    """How long a request takes if it is alone."""
    run: Callable[[float, float], Run]
    """Takes the requests a second, and the seconds."""


Start = Callable[[Settings], contextlib.AbstractContextManager[Server | None]]
"""Starts a server with these settings. Gives None if they do not suit the model or the machine."""


@dataclass
class Trial:
    settings: Settings
    runs: list[Run] = field(default_factory=list)
    capacity: float = 0
    """The highest rate that held in short runs. 0 for a change that gained too little to be measured further."""


@dataclass(frozen=True)
class Result:
    trials: list[Trial]
    """The defaults come first."""
    best: Trial
    proof: Run | None
    """The long run that held with the best settings. None if the p99 cannot be met."""
    is_complete: bool
    """Whether there was time to try every change."""


def changes(settings: Settings, cores: int, rows: int) -> Iterator[Settings]:
    """The settings that are one step away, the most promising first. `rows` are those of the largest request."""
    workers, instances = 2 * settings.get("workers", 1), 2 * settings.get("instances", 1)
    steps = (
        ("threads", 1, cores > 1),
        ("workers", workers, workers <= cores),
        ("instances", instances, instances <= cores),
        ("concurrency", max(cores // 4, 1), True),
        ("max_batch_size", 4 * rows, True),
        ("concurrency", 2 * max(cores, 2), True),
    )
    return ({**settings, key: value} for key, value, fits in steps if fits)


class Search:
    def __init__(self, start: Start, seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._start, self._clock = start, clock
        self._seconds = seconds
        self._min_rate = 0.0

    def run(self, cores: int, rows: int) -> Result:
        trials, started = [best := Trial({})], self._clock()
        with self._start(best.settings) as server:
            assert server, "a source that does not start is an error"
            # The last change and the long run each need a start, and the long run may need a second try.
            deadline = started + self._seconds * (1 - 2 * _LONG_RUN) - 2 * (self._clock() - started)
            self._min_rate = 0.125 / server.lone_seconds  # Requests then hardly ever meet.
            self._climb(server, best, 4 * self._min_rate, 2)
        while True:
            tried = [trial.settings for trial in trials]
            settings = next((one for one in changes(best.settings, cores, rows) if one not in tried), None)
            if not settings or self._clock() > deadline:
                return Result(trials, best, self._prove(best) if best.capacity else None, is_complete=not settings)
            trials.append(trial := Trial(settings))
            rate = max(best.capacity * _MIN_GAIN, self._min_rate)
            with self._start(settings) as server:
                # Two runs of three must hold, so that one lucky run does not beat the defaults.
                if server and self._holds(server, trial, rate, times=2):
                    best, trial.capacity = trial, rate
                    self._climb(server, trial, rate * _MIN_GAIN, _MIN_GAIN)

    def _climb(self, server: Server, trial: Trial, rate: float, factor: float) -> None:
        """Raises the rate by `factor` until it fails, and then bisects."""
        failed, deadline = math.inf, self._clock() + self._seconds * _LONGEST_CLIMB
        while failed > trial.capacity * _PRECISION and rate >= self._min_rate:
            if self._holds(server, trial, rate):
                trial.capacity = rate
            else:
                failed = rate
            if trial.capacity and self._clock() > deadline:
                return
            rate = rate * factor if failed == math.inf else math.sqrt(trial.capacity * failed) or rate / 2

    def _holds(self, server: Server, trial: Trial, rate: float, times: int = 1) -> bool:
        """One failed run is forgiven, since any machine has its hiccups."""
        outcomes: list[bool] = []
        while outcomes.count(True) < times and outcomes.count(False) < 2:
            trial.runs.append(server.run(rate, self._seconds * _SHORT_RUN))
            outcomes.append(trial.runs[-1].held)
        return outcomes[-1]

    def _prove(self, trial: Trial) -> Run | None:
        rate, cut = trial.capacity, 0.9
        with self._start(trial.settings) as server:
            while server:
                trial.runs.append(run := server.run(rate, self._seconds * _LONG_RUN))
                if run.held:
                    return run
                if rate <= self._min_rate:
                    break
                rate, cut = max(rate * cut, self._min_rate), cut * 0.9
        return None
