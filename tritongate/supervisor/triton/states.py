"""The states of a service's version in the embedded Triton, and the rule that picks its next action. No I/O.

A driver says what is `Wanted`: `serve` from its builds, and `triton` from the repository that it watches. What is
actual is one `Record` for each version. The reconciler asks `next_action` about every version, again and again, and
carries out the answers. Nothing else changes what Triton has loaded.

Gateways send a call that names no version to the highest one that is loaded. So a release is a version that becomes
wanted, a rollback is one that no longer is, a canary is two that are wanted at once, and a held version never is.
"""

import enum
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from tritongate.supervisor.triton.repository import ModelFolder, VersionKey

MAX_QUICK_ATTEMPTS = 3

Models = tuple[ModelFolder, ...]
"""The Triton models of one version, which load all together or not at all."""


class State(enum.Enum):
    ABSENT = enum.auto()
    """Triton has nothing of the version: it is new, did not load, or has been unloaded."""
    LOADING = enum.auto()
    """The wanted models are loading. Any that they replace serve meanwhile, and go on if the load fails."""
    SERVING = enum.auto()
    DOWN = enum.auto()
    """A process of one of its models has died."""
    RELOADING = enum.auto()
    RETIRING = enum.auto()
    """The gateways are moving off it, and then it is unloaded."""


class Action(enum.Enum):
    WAIT = enum.auto()
    LOAD = enum.auto()
    RELOAD = enum.auto()
    RETIRE = enum.auto()
    FORGET = enum.auto()


@dataclass(frozen=True)
class Failure:
    models: Models
    """What did not load. Other models for the same version are tried at once."""
    attempts: int = 1
    retry_at: float = math.inf
    crashed_triton: bool = False

    @property
    def is_lasting(self) -> bool:
        """Whether to go on without this version, even if it is still tried now and then."""
        return self.retry_at == math.inf or self.attempts >= MAX_QUICK_ATTEMPTS


@dataclass(frozen=True)
class Record:
    state: State = State.ABSENT
    loaded: Models = ()
    loading: Models = ()
    failure: Failure | None = None

    def failure_of(self, models: Models) -> Failure | None:
        return self.failure if self.failure and self.failure.models == models else None


Actual = Mapping[VersionKey, Record]


@dataclass(frozen=True)
class Wanted:
    versions: Mapping[VersionKey, Models] = field(default_factory=dict)
    successors: frozenset[str] = frozenset()
    """Services that were added as others were removed. The removed ones serve until these do, as in a rename."""

    def replaced_by(self, models: Iterable[ModelFolder], actual: Actual) -> "Wanted":
        versions: dict[VersionKey, Models] = {}
        for model in sorted(models, key=lambda model: model.name):
            versions[model.key] = (*versions.get(model.key, ()), model)
        before, after = ({key.service for key in keys} for keys in (self.versions, versions))
        is_one_leaving = any(record.loaded and key.service not in after for key, record in actual.items())
        return Wanted(versions, frozenset(after & (self.successors | (after - before)) if is_one_leaving else ()))


def next_action(key: VersionKey, wanted: Wanted, actual: Actual, now: float) -> Action:
    record, models = actual.get(key, Record()), wanted.versions.get(key, ())
    if record.state in (State.LOADING, State.RELOADING, State.RETIRING):
        return Action.WAIT
    if not models and not record.loaded:
        return Action.FORGET
    if not models and not _is_still_needed(key, wanted, actual):
        return Action.RETIRE
    if models and models != record.loaded and _may_load(key, wanted, actual, now):
        return Action.LOAD
    return Action.RELOAD if record.state is State.DOWN else Action.WAIT


def is_settled(key: VersionKey, wanted: Wanted, actual: Actual) -> bool:
    """Whether a wanted version has loaded, or is no longer worth waiting for."""
    record, models = actual.get(key, Record()), wanted.versions[key]
    failure = record.failure_of(models)
    return record.loaded == models or bool(failure and failure.is_lasting)


def has_taken_over(service: str, wanted: Wanted, actual: Actual) -> bool:
    """Whether the service's wanted versions have settled, and the default one serves."""
    own = (key for key in wanted.versions if key.service == service)
    return _default_serves(service, wanted, actual) and all(is_settled(key, wanted, actual) for key in own)


def _default_serves(service: str, wanted: Wanted, actual: Actual) -> bool:
    """Whether the wanted version that takes the calls which name none is loaded."""
    own = sorted(key for key, models in wanted.versions.items() if key.service == service and _takes_unnamed(models))
    return all(actual.get(key, Record()).loaded == wanted.versions[key] for key in own[-1:])


def _takes_unnamed(models: Models) -> bool:
    return any(not (model.manifest and model.manifest.policy.only_by_name) for model in models)


def load_phase(models: Models) -> int:
    """Self-contained versions load first (0), then Triton's ensembles (1), then servables that may call either (2)."""
    if any(model.requires for model in models):
        return 2
    return int(any(model.calls_others and not model.manifest for model in models))


def _may_load(key: VersionKey, wanted: Wanted, actual: Actual, now: float) -> bool:
    models = wanted.versions[key]
    if failure := actual.get(key, Record()).failure_of(models):
        others_load = any(record.state is State.LOADING for record in actual.values())
        # A version that may have crashed Triton loads alone, so that another crash can be blamed on it.
        if now < failure.retry_at or (failure.crashed_triton and others_load):
            return False
    if _takes_unnamed(actual.get(key, Record()).loaded) and not _takes_unnamed(models):
        return _default_serves(key.service, wanted, actual)  # A pin has moved, and its calls must not fall into a gap.
    phase = load_phase(models)
    earlier = (other for other, theirs in wanted.versions.items() if phase and load_phase(theirs) < phase)
    return all(is_settled(other, wanted, actual) for other in earlier)


def _is_still_needed(key: VersionKey, wanted: Wanted, actual: Actual) -> bool:
    """A version that is no longer wanted serves until its replacement does, and while another model calls it."""
    is_removed = all(other.service != key.service for other in wanted.versions)
    replacements = wanted.successors if is_removed else {key.service}
    required = {name for record in actual.values() for model in record.loaded for name in model.requires}
    is_called = any(model.name in required for model in actual[key].loaded)
    return is_called or not all(has_taken_over(service, wanted, actual) for service in replacements)
