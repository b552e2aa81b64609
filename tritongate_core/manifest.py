"""What a Triton model says about the service that it belongs to.

The manifest is one JSON value in the config's `parameters`, and a stored format: docs/reference/repository.md specifies
it. A reader ignores keys that it does not know, so a new key needs a new format number only if ignoring it would be
unsafe.
"""

import dataclasses
import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from tritongate_core.tensor import DTYPES, DType

FORMAT = 1
PACKED_FORMAT = 2
"""A gateway that does not know the packed call must refuse such a model, so its manifest has a higher format."""
DEFAULT_SIGNATURE = "serving_default"
PREDICT_METHOD = "tensorflow/serving/predict"
EAS_BODIES = ("tensorflow", "onnx", "torch")
DECOMPRESSORS = ("gzip", "zlib", "zstd", "lz4", "snappy")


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
        if self.shape is None:
            return True
        if len(self.shape) != len(shape):
            return False
        for wanted, size in zip(self.shape, shape):  # noqa: B905, SIM110 - this runs for every input of every call
            if wanted != size and wanted != -1:
                return False
        return True

    def find_bad_id(self, ids: NDArray[Any]) -> str | None:
        """Say which id its table lacks, if any. ONNX counts a negative id from the table's end."""
        rows = self.table_rows
        bad = ids[(ids < -rows) | (ids >= rows)]
        return f"expected ids from {-rows} to {rows - 1}, got {bad[0]}" if bad.size else None

    def as_json(self) -> dict[str, Any]:
        extras = {"optional": self.optional, "columns": list(self.columns), "tensor": self.tensor}
        extras["table_rows"] = self.table_rows
        shape = None if self.shape is None else list(self.shape)
        return {"name": self.name, "dtype": self.dtype.name, "shape": shape} | {k: v for k, v in extras.items() if v}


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
    """The version is newer than the pinned one, so it answers only the calls that give its number or label."""
    broadcast_rows: bool = False
    """Whether an input of one row stands for that row repeated, as often as the other inputs have rows."""

    def as_json(self) -> dict[str, Any]:
        value = dataclasses.asdict(self)
        del value["hand_written"]
        if self.group_weight is None:  # Earlier releases cannot read a group_weight of null.
            value["unweighted"] = value.pop("group_weight") is None
        return value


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

    def as_json(self) -> dict[str, Any]:
        value = {key.name: getattr(self, key.name) for key in dataclasses.fields(self)}
        value["names"] = list(self.names)
        return value | {side: [spec.as_json() for spec in value[side]] for side in ("inputs", "outputs")}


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
        value: dict[str, Any] = {
            "format": PACKED_FORMAT if self.packed else FORMAT,
            "service": self.service,
            "version": self.version,
            "labels": self.labels,
            "signatures": self.signature_names,
            "default_signature": self.default_signature,
            "models": self.models,
            "stateful": self.stateful,
            "policy": self.policy.as_json(),
        }
        signatures = [signature.as_json() for signature in self.signatures]
        if self.packed:
            value |= {"inputs": [], "outputs": [], "packed": signatures}
        else:  # The one signature's keys lie at the top, except that its batch size is the config's own.
            (only,) = signatures
            del only["names"], only["max_batch_size"]
            value["policy"]["max_queue"] = only.pop("max_queue")
            value |= {key: entry for key, entry in only.items() if entry is not None}
        methods = {name: dataclasses.asdict(method) for name, method in self.methods.items()}
        optional = {"methods": methods, "internal": self.internal, "requires": self.requires}
        optional |= {"unfed_inputs": self.unfed_inputs, "build": self.build, "concurrency": self.concurrency}
        return json.dumps(value | {key: entry for key, entry in optional.items() if entry}, separators=(",", ":"))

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
            policy, names = _read_policy(value["policy"]), dict(value["signatures"])
            only = value | {"names": names, "max_batch_size": max_batch_size, "max_queue": policy.max_queue}
            return Manifest(
                service=str(value["service"]),
                version=int(value["version"]),
                signatures=tuple(_read_signature(one, names) for one in value.get("packed") or [only]),
                default_signature=value["default_signature"],
                models=tuple(map(str, value["models"])),
                labels=tuple(value["labels"]),
                policy=policy,
                methods={
                    name: Method(tuple(method["inputs"]), tuple(method["outputs"]))
                    for name, method in dict(value.get("methods", {})).items()
                },
                internal=bool(value.get("internal")),
                requires=tuple(map(str, value.get("requires", ()))),
                unfed_inputs=tuple(map(str, value.get("unfed_inputs", ()))),
                build=str(value.get("build", "")),
                packed=bool(value.get("packed")),
                concurrency=int(value.get("concurrency", 0)),
            )
        except (ValueError, KeyError, TypeError) as error:
            raise ManifestError(f"its manifest is damaged ({error!r}); build the repository again") from error


def _read_signature(value: dict[str, Any], method_names: Mapping[str, str]) -> SignatureSpec:
    inputs, outputs = (tuple(map(_read_spec, value[side])) for side in ("inputs", "outputs"))
    padded = value.get("padded_outputs")
    return SignatureSpec(
        names={name: method_names[name] for name in value["names"]},
        inputs=inputs,
        outputs=outputs,
        max_batch_size=int(value["max_batch_size"]),
        max_queue=int(value["max_queue"]),
        stateful=bool(value["stateful"]),
        padded_outputs=None if padded is None else {name: tuple(map(int, axes)) for name, axes in dict(padded).items()},
        padded_rows=tuple(map(int, value.get("padded_rows") or ())) or None,
    )


def _read_spec(value: dict[str, Any]) -> TensorSpec:
    shape = None if value["shape"] is None else tuple(map(int, value["shape"]))
    optional, columns = bool(value.get("optional")), tuple(value.get("columns", ()))
    tensor, table_rows = value.get("tensor", ""), int(value.get("table_rows", 0))
    return TensorSpec(str(value["name"]), DTYPES[value["dtype"]], shape, optional, columns, tensor, table_rows)


def _read_policy(value: dict[str, Any]) -> Policy:
    policy = Policy(
        token_required=bool(value["token_required"]),
        deadline_ms=int(value["deadline_ms"]),
        max_queue=int(value["max_queue"]),
        rate_limit=int(value["rate_limit"]),
        decompressor=value["decompressor"],
        eas_body=value["eas_body"],
        compressor=value.get("compressor"),
        group=value.get("group"),
        group_weight=None if value.get("unweighted") else int(value.get("group_weight", 1)),
        token_presumed=bool(value.get("token_presumed")),
        model_name=value.get("model_name"),
        idempotent=bool(value.get("idempotent")),
        broadcast_rows=bool(value.get("broadcast_rows")),
        only_by_name=bool(value.get("only_by_name")),
    )
    if policy.eas_body not in EAS_BODIES or not {policy.decompressor, policy.compressor} <= {None, *DECOMPRESSORS}:
        raise ValueError("unknown eas_body or codec")
    return policy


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
