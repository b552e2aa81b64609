"""The one description of a service that every kind of source is read into."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tritongate_core.manifest import Policy

DEVICES = ("cpu", "gpu")
BACKENDS = ("native", "tritongate")
MAX_BATCH_SIZE = 1 << 16
MAX_CONCURRENCY = 1024
MAX_THREADS = 1024
MAX_GPU_MEMORY_MB = 1 << 20
_T = TypeVar("_T")


def replace_given(base: _T, **changes: Any) -> _T:
    """Like `dataclasses.replace`, but None means that a setting is not given."""
    given = {key: change for key, change in changes.items() if change is not None}
    return dataclasses.replace(base, **given)  # type: ignore[type-var]


class Target(enum.Enum):
    """The Triton that a repository is for."""

    PORTABLE = "portable"
    """Any Triton, called by any client: one model for each signature, with named tensors."""
    TRITONGATE = "tritongate"
    """One that has our backends and is called by our gateway: one model for each version, with packed calls."""


class Mode(enum.Enum):
    """When to batch."""

    AUTO = "auto"
    """On if the graph and the probe both say that it is safe."""
    ASKED = "asked"
    """The previous server's settings ask for batching: on unless the probe or the graph shows a coupling."""
    ON = "on"
    OFF = "off"


@dataclass(frozen=True)
class Scheduling:
    """How Triton runs one signature. None means not set: a more general setting applies, or a default."""

    batching: Mode | None = None
    max_batch_size: int | None = None
    batch_delay_us: int | None = None
    instances: int | None = None
    max_queue: int | None = None
    pad_variable_length: bool | None = None
    allowed_batch_sizes: tuple[int, ...] | None = None
    """The sizes to which a call's rows are padded, in rising order."""

    def over(self, base: Scheduling) -> Scheduling:
        """`base`, overridden by the fields that are set here."""
        return replace_given(base, **vars(self))


@dataclass(frozen=True)
class Versions:
    """The newest `latest` versions (all if None), and those in `named`."""

    latest: int | None = 1
    named: tuple[int, ...] = ()
    optional: tuple[int, ...] = ()
    """Named or labelled versions whose absence is only a warning, as on TensorFlow Serving."""
    skipped: frozenset[int] = frozenset()
    """Versions to treat as absent, such as those that are broken or held."""
    retained: int | None = None
    """The old side of a canary. It is served beside the others, and stays as it was built if the source loses it."""

    @property
    def pin(self) -> int | None:
        return max(self.named, default=None) if self.latest == 0 else None


@dataclass(frozen=True)
class Distributed:
    """The user's own Triton model that runs a servable's distributed model."""

    model: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    batch_size: int = 1
    padded: bool = False
    """Whether it takes exactly `batch_size` rows."""


@dataclass(frozen=True)
class ServiceConfig:
    name: str
    location: str
    """A local path or a URL."""
    entry: str | None = None
    """The export's path inside the folder or archive, if that holds several."""
    oss_endpoint: str | None = None
    versions: Versions = Versions()
    pinned: int | None = None
    """If the settings list versions by number only, the highest. See `is_only_by_name`."""
    poll_seconds: int | None = None
    """How often `serve` looks for a new version in an object store. 0 means never, in a local folder too."""
    release_check: bool = True
    """Whether a new version is held if it would break the current one's clients."""
    labels: Mapping[str, int] = field(default_factory=dict)
    signatures: tuple[str, ...] = ()
    """The signatures to serve; all if empty."""
    default_signature: str | None = None
    tags: tuple[str, ...] = ()
    target: Target = Target.PORTABLE
    concurrency: int | None = None
    """How many calls run at once on one copy of the weights; None leaves it to the device. Needs packed calls."""
    triton_release: str | None = None
    """The release of NVIDIA's image, as YY.MM, on which the repository must load."""
    backend: str | None = None
    """One of BACKENDS, where Triton has a native backend for the format. None leaves it to the build."""
    threads: int | None = None
    """The threads of one operation; None leaves it to the backend."""
    optimize: bool = True
    """Whether our backend may run a SavedModel on a rewritten graph that gives the same answers."""
    tf32: bool = False
    """Whether a GPU may compute float32 products in TF32, which is faster and changes answers."""
    device: str = "cpu"
    gpus: tuple[int, ...] = ()
    """The GPUs that get its instances; all if empty."""
    gpu_memory_mb: int | None = None
    """The most that one version takes on each GPU."""
    tensorrt: bool = False
    mixed_precision: bool = False
    op_libraries: tuple[str, ...] = ()
    packages: tuple[str, ...] = ()
    warmup: str | None = None
    distributed: Distributed | None = None
    scheduling: Scheduling = Scheduling()
    signature_scheduling: Mapping[str, Scheduling] = field(default_factory=dict)
    policy: Policy = field(default_factory=Policy)
    tokens: tuple[str, ...] = field(default=(), repr=False)
    declared_open: bool = False
    """Whether its settings say `token_required: false`."""
    token_doubt: str | None = None
    """The slip in its service JSON for which it requires a token, as a sentence."""
    notes: tuple[str, ...] = ()
    """What the user should know about how the source was read."""
    warnings: tuple[str, ...] = ()
    """What the user should act on."""
    unserved: str | None = None
    """Why the service's present clients cannot be served, as a sentence. Its model is built all the same."""

    @property
    def all_warnings(self) -> list[str]:
        return [text for text in (self.unserved, self.token_doubt, *self.warnings) if text]

    @property
    def named_versions(self) -> set[int]:
        retained = [] if self.versions.retained is None else [self.versions.retained]
        return {*self.versions.named, *self.labels.values(), *retained}

    def is_only_by_name(self, version: int) -> bool:
        """Whether the pin keeps the version from calls that name none: it is newer, or is served only for a label."""
        if self.pinned is None:
            return False
        is_listed = version in (self.pinned, self.versions.retained, *self.versions.named)
        return version > self.pinned or (version in self.labels.values() and not is_listed)

    def without(self, versions: Collection[int]) -> ServiceConfig:
        """The service as it would be if these versions were absent."""
        skipped = self.versions.skipped.union(versions)
        return dataclasses.replace(self, versions=dataclasses.replace(self.versions, skipped=skipped))

    def scheduling_of(self, signature: str) -> Scheduling:
        return self.signature_scheduling.get(signature, Scheduling()).over(self.scheduling)

    def policy_with(self, scheduling: Scheduling) -> Policy:
        """The policy for a manifest, with the queue limit of `scheduling` if that sets one."""
        return replace_given(self.policy, max_queue=scheduling.max_queue)
