"""What the gateway serves, as read from Triton's configs: models, their signatures, and the services that they form."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tritonclient.grpc import model_config_pb2

from tritongate_core import model_formats
from tritongate_core.contract import parameters, shapes
from tritongate_core.errors import InvalidArgumentError, UnknownSignatureError, quote, quote_all
from tritongate_core.manifest import (
    DEFAULT_SIGNATURE,
    PREDICT_METHOD,
    Manifest,
    ManifestError,
    Policy,
    SignatureSpec,
    TensorSpec,
)
from tritongate_core.tensor import CONFIG_DTYPES, DType

_REMEMBERED_SHAPES = 64


class ShapeCheck(dict[tuple[int, ...], bool]):
    """By shape, whether it fits the spec. It remembers its answers, since it is asked about every input of a call."""

    def __init__(self, spec: TensorSpec) -> None:
        self._spec = spec

    def __missing__(self, shape: tuple[int, ...]) -> bool:
        if len(self) >= _REMEMBERED_SHAPES:
            self.clear()
        return self.setdefault(shape, self._spec.fits(shape))

    def __reduce__(self) -> tuple[Any, ...]:
        return ShapeCheck, (self._spec,)


@dataclass(frozen=True, slots=True)
class TritonModel:
    name: str
    manifest: Manifest
    built_by_us: bool
    """If not, its config has no manifest, and ours is derived from the tensors that the config lists."""
    stamp: str
    max_batch_size: int
    dynamic_batching: bool
    has_queue_delay: bool
    """Whether Triton delays calls in order to fill a batch."""
    instances: int
    native: bool
    """Whether one of Triton's C++ backends runs it. Those ignore the envelope."""
    checks_own_shapes: bool
    never_empty: tuple[str, ...] = ()
    """The inputs for which an empty tensor would crash the framework, or return an earlier caller's data."""
    cuts_strings_at_nul: bool = False
    optimized: tuple[str, ...] = ()
    """The signatures for which it computes only once what depends on inputs that repeat on every row."""

    @property
    def runs_our_backend(self) -> bool:
        """If so, it checks a call's stamp and reads its envelope."""
        return self.built_by_us and not self.native

    @property
    def repeatable(self) -> bool:
        """Whether a call that may have started can be sent again. A servable's stages may have side effects."""
        manifest = self.manifest
        return not manifest.stateful and (manifest.policy.idempotent or not manifest.methods)

    @property
    def undelayed_rows(self) -> int:
        """The rows that a packed call claims if it cannot be merged. Triton delays a call until its batch is full."""
        return self.max_batch_size if self.has_queue_delay else 1


@dataclass(frozen=True, slots=True)
class ServedSignature:
    """A signature as clients call it. Only inference.py knows how its tensors travel to `model`."""

    key: str
    """Identifies it among all services and versions. Its aliases share the key, and so share one batcher."""
    model: TritonModel
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    max_rows: int
    """The most rows in one call; 0 if it is not batched."""
    mergeable: bool
    """Whether its rows are independent, so that requests may be merged and split."""
    names: Mapping[str, str]
    """Its own and its aliases', each with its TensorFlow Serving method name."""
    max_queue: int
    length_axes: dict[str, tuple[int, ...]]
    """For each input whose rows can differ between requests, in shape or by being absent: its dynamic axes."""
    padded_outputs: Mapping[str, tuple[int, ...]] | None
    input_checks: tuple[tuple[TensorSpec, ShapeCheck], ...] = field(compare=False)
    input_types: Mapping[str, tuple[DType, tuple[int, ...] | None]]
    required_inputs: tuple[str, ...]


class ServiceRef(NamedTuple):
    """A service as a caller names it. With no version and no label, it means the pinned or highest version."""

    name: str
    version: int | None = None
    label: str | None = None


@dataclass(frozen=True, slots=True)
class Service:
    """One version of a service, all of whose models are ready."""

    name: str
    version: int
    labels: tuple[str, ...]
    policy: Policy
    default_signature: str | None
    signatures: Mapping[str, ServedSignature]
    methods: Mapping[str, ServedSignature]
    """A servable has methods instead. They all run through one signature, which takes rows of instances."""

    @property
    def stateful(self) -> bool:
        return any(one.model.manifest.stateful for one in (*self.signatures.values(), *self.methods.values()))

    @property
    def models(self) -> set[str]:
        """The names of the Triton models that a replica needs in order to serve it."""
        manifest = next(iter((*self.signatures.values(), *self.methods.values()))).model.manifest
        return {*manifest.models, *manifest.requires}

    @property
    def repeatable(self) -> bool:
        return all(one.model.repeatable for one in (*self.signatures.values(), *self.methods.values()))

    @property
    def build(self) -> str:
        """Tells this version's build from every other."""
        manifest = next(iter((*self.signatures.values(), *self.methods.values()))).model.manifest
        return f"{self.version}-{manifest.build[:8]}".rstrip("-")

    def signature(self, name: str) -> ServedSignature:
        """An empty name means the default signature."""
        found = self.signatures.get(name or self.default_signature or "")
        if found is not None:
            return found
        if self.methods:
            raise InvalidArgumentError(
                f"service {quote(self.name)} is a MindSpore servable; use a MindSpore Serving client"
            )
        cause = f"has no signature {quote(name)}" if name else "has no default signature"
        raise UnknownSignatureError(
            f"service {quote(self.name)} {cause}; set signature_name to one of {quote_all(self.signatures)}"
        )


def read_model(config: Any, version: int) -> TritonModel:
    amended = parameters.read_amendment(config.instance_group[0].name) if config.instance_group else ""
    text = amended or _parameter(config, parameters.MANIFEST)
    native = config.runtime != parameters.OUR_RUNTIME
    model_format = model_formats.BY_BACKEND.get(config.backend)
    return TritonModel(
        name=config.name,
        manifest=Manifest.loads(text, config.max_batch_size) if text else _derive_manifest(config, version),
        built_by_us=bool(text),
        stamp=read_stamp(config),
        max_batch_size=config.max_batch_size,
        dynamic_batching=config.max_batch_size > 0 and config.HasField("dynamic_batching"),
        has_queue_delay=config.dynamic_batching.max_queue_delay_microseconds > 0,
        instances=sum(max(group.count, 1) * max(len(group.gpus), 1) for group in config.instance_group) or 1,
        native=native,
        checks_own_shapes=not native and model_format is not None and model_format.checks_own_shapes,
        never_empty=_read_names(config, parameters.NEVER_EMPTY),
        optimized=() if native else _read_names(config, parameters.OPTIMIZE),
        cuts_strings_at_nul=native and model_format is model_formats.ONNX,
    )


def read_stamp(config: Any) -> str:
    """Empty for a model that we did not build."""
    text = _parameter(config, parameters.MANIFEST)
    return parameters.stamp(config.max_batch_size, text) if text else ""


def _read_names(config: Any, key: str) -> tuple[str, ...]:
    try:
        names = json.loads(_parameter(config, key) or "[]")
    except ValueError:
        names = None
    if not isinstance(names, list):
        raise ManifestError(f"its parameter {key} is not a JSON list; build the repository again")
    return tuple(map(str, names))


def _parameter(config: Any, key: str) -> str:
    return str(config.parameters[key].string_value) if key in config.parameters else ""


def _derive_manifest(config: Any, version: int) -> Manifest:
    """A model that we did not build is served under its own name, with the tensors that its config lists."""

    def spec(tensor: Any, *, optional: bool = False) -> TensorSpec:
        label = model_config_pb2.DataType.Name(tensor.data_type)
        if label not in CONFIG_DTYPES:
            raise ManifestError(f"its tensor {tensor.name!r} has type {label}, which the gateway cannot carry")
        rows = (-1,) if config.max_batch_size else ()
        return TensorSpec(tensor.name, CONFIG_DTYPES[label], (*rows, *tensor.dims), optional)

    signature = SignatureSpec(
        names={DEFAULT_SIGNATURE: PREDICT_METHOD},
        inputs=tuple(spec(tensor, optional=tensor.optional) for tensor in config.input),
        outputs=tuple(spec(tensor) for tensor in config.output),
        max_batch_size=config.max_batch_size,
    )
    policy = Policy(hand_written=True)
    return Manifest(config.name, version, (signature,), DEFAULT_SIGNATURE, models=(config.name,), policy=policy)


def signatures_of(model: TritonModel) -> list[ServedSignature]:
    return [
        ServedSignature(
            key=f"{model.name}/{number}",
            model=model,
            inputs={spec.name: spec for spec in one.inputs},
            outputs={spec.name: spec for spec in one.outputs},
            max_rows=one.max_batch_size,
            mergeable=model.dynamic_batching and one.max_batch_size > 0,
            names=one.names,
            max_queue=one.max_queue,
            length_axes={s.name: axes for s in one.inputs if (axes := shapes.length_axes(s.shape)) or s.optional},
            padded_outputs=one.padded_outputs,
            input_checks=_input_checks(one.inputs),
            input_types={spec.name: (spec.dtype, spec.shape) for spec in one.inputs},
            required_inputs=tuple(spec.name for spec in one.inputs if not spec.optional),
        )
        for number, one in enumerate(model.manifest.signatures)
    ]


def _input_checks(specs: Sequence[TensorSpec]) -> tuple[tuple[TensorSpec, ShapeCheck], ...]:
    """A wide model declares few distinct shapes, so the inputs that share one share the answers too."""
    by_shape = {spec.shape: ShapeCheck(spec) for spec in specs}
    return tuple((spec, by_shape[spec.shape]) for spec in specs)


def group_into_services(models: Mapping[str, TritonModel]) -> dict[str, list[Service]]:
    """By service name, the versions whose models are all in `models`. The first answers calls that name none."""
    called_by_servables = {name for model in models.values() for name in model.manifest.requires}
    signatures = {name: signatures_of(model) for name, model in models.items() if not model.manifest.internal}
    ours: dict[str, dict[int, Service]] = {}
    foreign: dict[str, dict[int, Service]] = {}
    for model in models.values():
        manifest = model.manifest
        if manifest.internal or (not model.built_by_us and model.name in called_by_servables):
            continue
        if all(name in models for name in (*manifest.models, *manifest.requires)):
            members = [one for name in manifest.models for one in signatures.get(name, ())]
            (ours if model.built_by_us else foreign).setdefault(manifest.service, {})[manifest.version] = Service(
                manifest.service,
                manifest.version,
                manifest.labels,
                manifest.policy,
                manifest.default_signature,
                signatures={name: member for member in members for name in member.names},
                methods={name: member for member in members for name in member.model.manifest.methods},
            )
    # A service that we built may require a token, so a foreign model of the same name must not replace it.
    return {
        name: sorted(found.values(), key=lambda one: (one.policy.only_by_name, -one.version))
        for name, found in (foreign | ours).items()
    }
