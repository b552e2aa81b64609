"""What a Triton model says about the service that it belongs to.

The manifest is one JSON value in the config's `parameters`, and a stored format: docs/reference/repository.md specifies
it. Its keys are the names of the fields here, so a field is never renamed, and a new one has a default. A reader
ignores keys that it does not know, so a new key needs a new format number only if ignoring it would be unsafe.
"""

import dataclasses
import functools
import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from numpy.typing import NDArray

from tritongate_core.tensor import DTYPES, DType

FORMAT = 1
PACKED_FORMAT = 2
"""A gateway that does not know the packed call must refuse such a model, so its manifest has a higher format."""
DEFAULT_SIGNATURE = "serving_default"
PREDICT_METHOD = "tensorflow/serving/predict"
EAS_BODIES = ("tensorflow", "onnx", "torch")
DECOMPRESSORS = ("gzip", "zlib", "zstd", "lz4", "snappy")
_LEFT_OUT_IF_UNSET = {"optional", "columns", "tensor", "table_rows"}
_LEFT_OUT_IF_UNSET |= {"methods", "internal", "requires", "unfed_inputs", "build", "packed", "concurrency"}


class ManifestError(Exception):
    """The manifest cannot be read."""


@dataclass(frozen=True, slots=True)
class TensorSpec:
    """A tensor as clients know it. An axis of -1 has any size; a shape of None has any rank."""

    name: str
    dtype: DType
    shape: tuple[int, ...] | None
    optional: bool = False
    columns: tuple[str, ...] = ()
    tensor: str = field(default="", compare=False)
    """Its name inside a TensorFlow graph, which TensorFlow Serving's metadata shows."""
    table_rows: int = 0
    """If it holds ids that a GPU would look up unchecked: the rows of the table."""

    def __str__(self) -> str:
        return f"{self.dtype.name} {'of any shape' if self.shape is None else list(self.shape)}"

    def fits(self, shape: tuple[int, ...]) -> bool:
        declared = shape if self.shape is None else self.shape
        return len(declared) == len(shape) and all(one in (size, -1) for one, size in zip(declared, shape, strict=True))

    def find_bad_id(self, ids: NDArray[Any]) -> str | None:
        """Say which id its table lacks, if any. ONNX counts a negative id from the table's end."""
        rows = self.table_rows
        bad = ids[(ids < -rows) | (ids >= rows)]
        return f"expected ids from {-rows} to {rows - 1}, got {bad[0]}" if bad.size else None


@dataclass(frozen=True, slots=True)
class Policy:
    """How a service treats its callers."""

    token_required: bool = False
    deadline_ms: int = 60_000
    max_queue: int = 1024
    rate_limit: int = 0
    decompressor: str | None = None
    eas_body: str = "tensorflow"
    compressor: str | None = None
    """The codec, one of DECOMPRESSORS, in which EAS replies are sent."""
    group: str | None = None
    """The EAS service group that it belongs to."""
    group_weight: int | None = 1
    """Its share of the calls to its group. Without one, it gets them only if it is the group's only member."""
    token_presumed: bool = False
    """Its EAS JSON has no token, and EAS then generates one. Only a gateway on loopback serves it without a token."""
    model_name: str | None = None
    """A second name for TensorFlow Serving's clients: the one that the model had in its container on EAS."""
    idempotent: bool = False
    """Whether a servable's call may run twice, because its stages have no side effects."""
    hand_written: bool = False
    """Its Triton model has no manifest, so no YAML of ours ever listed it. This is never stored."""
    only_by_name: bool = False
    """Another version is pinned, so this one answers only the calls that give its number or label."""
    broadcast_rows: bool = False
    """Whether an input of one row stands for that row repeated, as often as the other inputs have rows."""

    def __post_init__(self) -> None:
        if self.eas_body not in EAS_BODIES or not {self.decompressor, self.compressor} <= {None, *DECOMPRESSORS}:
            raise ValueError("unknown eas_body or codec")


@dataclass(frozen=True, slots=True)
class Method:
    """A servable's method. Its values may have any type and shape, so only their names are known."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


def own_methods(names: Iterable[str]) -> list[str]:
    """Those that the servable registers. The others, such as `@call_model_0`, run a declared model directly."""
    return [name for name in names if not name.startswith("@")]


@dataclass(frozen=True, slots=True)
class SignatureSpec:
    """A signature with its aliases. A servable's models have one that has no name."""

    names: Mapping[str, str]
    """Its own name and then its aliases', each with its TensorFlow Serving method name."""
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    max_batch_size: int = 0
    """In rows; 0 if it is not batched."""
    max_queue: int = Policy().max_queue
    stateful: bool = False
    padded_outputs: Mapping[str, tuple[int, ...]] | None = None
    """If requests of different lengths may be padded and merged: the axes of each output that have that length."""
    padded_rows: tuple[int, ...] | None = None
    """If our backends pad the rows of a merged call: the sizes that they pad to, in rising order."""

    @property
    def name(self) -> str:
        return next(iter(self.names), "")


@dataclass(frozen=True, slots=True)
class Manifest:
    service: str
    version: int
    signatures: tuple[SignatureSpec, ...]
    """A model with named tensors has exactly one."""
    default_signature: str | None
    models: tuple[str, ...]
    """Every Triton model of this version. The version takes traffic once all are ready."""
    labels: tuple[str, ...] = ()
    policy: Policy = field(default_factory=Policy)
    methods: Mapping[str, Method] = field(default_factory=dict)
    """A servable's methods, which all run through its one signature."""
    internal: bool = False
    """Only a servable's stages may call it."""
    requires: tuple[str, ...] = ()
    """Triton models that we did not build, and that a servable calls. They too must be ready, and are internal."""
    unfed_inputs: tuple[str, ...] = ()
    """Weights that the export also lists as inputs. A request that gives one is refused, so that it is not dropped."""
    build: str = ""
    """A hash of what the model was built from, so that the stamp changes when the weights do."""
    packed: bool = False
    """Whether it takes packed calls instead of named tensors."""
    concurrency: int = 0
    """How many packed calls an instance runs at once; 0 leaves it to the backend."""

    @property
    def stateful(self) -> bool:
        return any(signature.stateful for signature in self.signatures)

    @property
    def signature_names(self) -> dict[str, str]:
        """Every name that clients may call, with its method name."""
        return {name: method for signature in self.signatures for name, method in signature.names.items()}

    def dumps(self) -> str:
        value = {"format": PACKED_FORMAT if self.packed else FORMAT, **_as_json(self), "stateful": self.stateful}
        value["signatures"], value["policy"] = self.signature_names, _as_json(self.policy)
        signatures = [_as_json(signature) | {"names": list(signature.names)} for signature in self.signatures]
        if self.packed:
            value |= {"inputs": [], "outputs": [], "packed": signatures}
        else:  # The one signature's keys lie at the top, except that its batch size is the config's own.
            (only,) = signatures
            del only["names"], only["max_batch_size"]
            value["policy"]["max_queue"] = only.pop("max_queue")
            value |= {key: entry for key, entry in only.items() if entry is not None}
        return json.dumps(value, separators=(",", ":"), default=_as_json)

    @staticmethod
    def loads(text: str, max_batch_size: int = 0) -> "Manifest":
        """`max_batch_size` is the config's. A model with named tensors has that for its one signature."""
        try:
            value = json.loads(text)
            if value["format"] not in (FORMAT, PACKED_FORMAT):
                raise ManifestError(
                    f"its manifest has format {value['format']!r}, and this release reads up to {PACKED_FORMAT}; "
                    "upgrade Tritongate"
                )
            policy, methods = value["policy"], value["signatures"]
            if "token_required" not in policy:  # Its default would open the service.
                raise KeyError("token_required")
            only = value | {"names": methods, "max_batch_size": max_batch_size, "max_queue": policy["max_queue"]}
            listed = value.get("packed") or [only]
            signatures = [one | {"names": {name: methods[name] for name in one["names"]}} for one in listed]
            manifest: Manifest = json_reader(Manifest)(value | {"signatures": signatures})
        except (ValueError, KeyError, TypeError) as error:
            raise ManifestError(f"its manifest is damaged ({error!r}); build the repository again") from error
        return manifest


def _as_json(value: Any) -> Any:
    """One level of the JSON of a DType, or of a dataclass, whose keys are its fields."""
    if isinstance(value, DType):
        return value.name
    entries = {key.name: getattr(value, key.name) for key in dataclasses.fields(value)}
    return {key: entry for key, entry in entries.items() if entry or key not in _LEFT_OUT_IF_UNSET}


@functools.cache
def json_reader(kind: Any) -> Callable[[Any], Any]:
    """A function that turns JSON into a value of the annotated type. A field that is absent gets its default."""
    origin, parts = get_origin(kind), [json_reader(part) for part in get_args(kind)]
    if origin is UnionType:
        return lambda value: None if value is None else parts[0](value)
    if origin is tuple:
        return lambda value: tuple(map(parts[0], value))
    if origin is Mapping:
        return lambda value: {key: parts[1](entry) for key, entry in dict(value).items()}
    if kind is DType:
        return DTYPES.__getitem__
    if hasattr(kind, "__dataclass_fields__"):
        fields = {name: json_reader(hint) for name, hint in get_type_hints(kind).items()}
        return lambda value: kind(**{key: read(value[key]) for key, read in fields.items() if key in value})
    return kind  # type: ignore[no-any-return]


def model_name(service: str, version: int, signature: str) -> str:
    return f"{model_prefix(service)}{version}.{_slug(signature)}"


def packed_model_name(service: str, version: int) -> str:
    return f"{model_prefix(service)}{version}"


def model_prefix(service: str) -> str:
    """What the names of all of a service's Triton models start with."""
    return f"{_slug(service)}."


def _slug(name: str) -> str:
    """Safe as a folder and in a URL. A name that had to change gets a hash, so that two never collide."""
    safe = re.sub(r"[^A-Za-z0-9_-]", "_", name)[:80]
    return safe if safe == name else f"{safe}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:8]}"
