"""Binds a declared model to a Triton model: its tensors by position, and how many instances one run takes."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from model_repository_tools.backends.batch import row_count
from model_repository_tools.backends.servable.binding import BoundGraph, Port
from model_repository_tools.backends.servable.mindspore_api.definition import DeclaredModel, Definition
from model_repository_tools.formats.export import OpenedExport, Signature
from model_repository_tools.planning.analysis import SignatureAnalysis
from model_repository_tools.planning.batching import decide_batching
from model_repository_tools.planning.probe import ProbeFailedError, UnrepeatableError, probe
from model_repository_tools.planning.synthesis import find_synthesiser
from model_repository_tools.planning.trial import Trial, take_rows
from model_repository_tools.planning.tuning import activation_bytes
from model_repository_tools.row_check.coupling import find_coupling
from model_repository_tools.row_check.trace import Trace
from model_repository_tools.sources.service import Distributed, Mode, ServiceConfig
from tritongate_core.contract import rows
from tritongate_core.errors import UserError
from tritongate_core.manifest import DEFAULT_SIGNATURE, TensorSpec
from tritongate_core.model_formats import ModelFormat
from tritongate_core.tensor import STRING, Arrays


def choose_signature(opened: OpenedExport, declared: DeclaredModel) -> Signature:
    """The signature that stages call, with its tensors in the order in which stages pass them."""
    signatures = {signature.name: signature for signature in opened.signatures}
    if len(signatures) > 1 and DEFAULT_SIGNATURE not in signatures:
        raise UserError(f"it has the signatures {', '.join(signatures)}; export the one to call as {DEFAULT_SIGNATURE}")
    signature = signatures.get(DEFAULT_SIGNATURE, opened.signatures[0])
    if signature.state_changed and len(declared.files) > 1:
        raise UserError(
            "it changes its own state, which its other subgraphs would not see, since each is a Triton model of its "
            "own; export it with that state as inputs and outputs"
        )
    if opened.format.orders_tensors:
        return signature
    inputs = sorted((spec for spec in signature.inputs if not spec.optional), key=_natural_order)
    return dataclasses.replace(
        signature, inputs=tuple(inputs), outputs=tuple(sorted(signature.outputs, key=_natural_order))
    )


def _natural_order(spec: TensorSpec) -> list[tuple[str, int]]:
    """A sort key that puts output_2 before output_10."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"(\D*)(\d*)", spec.name)]


def bind(
    model: str, declared: DeclaredModel, analysis: SignatureAnalysis, model_format: ModelFormat, service: ServiceConfig
) -> tuple[BoundGraph, str]:
    """Return the binding, and a sentence on how it is batched."""
    signature = dataclasses.replace(analysis.signature, outputs=analysis.outputs)
    text = rows.STR if model_format.strings_are_text else rows.BYTES
    stacked = _stacked(declared, len(signature.inputs))
    inputs = tuple(_port(spec, text, stacked=one) for spec, one in zip(signature.inputs, stacked, strict=True))
    outputs = tuple(_port(spec, text, stacked=any(stacked)) for spec in signature.outputs)
    batched = [spec for spec, one in zip(signature.inputs, stacked, strict=True) if one]
    fixed = _fixed_batch_size([*batched, *signature.outputs]) if batched else None
    coupling = None
    if not batched:
        size, reason = 1, "each instance is one run, as it has no batch axis"
    elif fixed:
        size, reason = fixed, f"its batch is fixed at {fixed}" + ("; short ones are padded" if fixed > 1 else "")
        may_check = fixed > 1 and service.scheduling.batching is not Mode.ON and not signature.state_changed
        if may_check and (coupling := _fixed_batch_coupling(_with_only(batched, signature), fixed)):
            reason += f"; requests share no run, because {coupling}, which only `batching: on` overrides"
    else:
        size, reason = _dynamic_batch_size(_with_only(batched, signature), service)
    stateful = bool(signature.state_changed)
    graph = BoundGraph(model, inputs, outputs, size, padded=bool(fixed), stateful=stateful, coupled=bool(coupling))
    return graph, reason


def bind_distributed(definition: Definition, target: Distributed | None) -> dict[str, tuple[BoundGraph, ...]]:
    """Bind the servable's distributed model, if it declares one, to the user's own Triton model."""
    declared = next((model for model in definition.models.values() if not model.files), None)
    if declared is None:
        if target:
            raise UserError("it declares no distributed model; remove `distributed` from its settings")
        return {}
    if target is None:
        raise UserError(
            f"{declared.place}: a distributed model runs as a Triton model of yours, which does its own work across "
            "devices. Name it in the service's YAML entry, with its tensors in the stage's order: "
            "distributed: {model: NAME, inputs: [...], outputs: [...]}"
        )
    stacked = _stacked(declared, len(target.inputs))
    inputs = tuple(Port(name, stacked=one) for name, one in zip(target.inputs, stacked, strict=True))
    outputs = tuple(Port(name, stacked=any(stacked)) for name in target.outputs)
    size = target.batch_size if any(stacked) else 1
    return {declared.key: (BoundGraph(target.model, inputs, outputs, size, target.padded),)}


def check_tensor_counts(definition: Definition, bound: Mapping[str, Sequence[BoundGraph]]) -> None:
    for stage in (stage for method in definition.methods.values() for stage in method.stages if stage.kind == "model"):
        graph = bound[stage.name][0]
        if (len(stage.inputs), stage.outputs_count) != (len(graph.inputs), len(graph.outputs)):
            raise UserError(
                f"{stage.place}: this stage has {len(stage.inputs)} inputs and {stage.outputs_count} outputs, but "
                f"model {stage.name} has {len(graph.inputs)} and {len(graph.outputs)}; make them agree"
            )


def _stacked(declared: DeclaredModel, inputs: int) -> list[bool]:
    """For each input, whether it has a batch axis."""
    if beyond := [index for index in declared.shared_inputs if index >= inputs]:
        raise UserError(f"without_batch_dim_inputs has {beyond[0]}, but its last input is {inputs - 1}")
    return [declared.with_batch_dim and index not in declared.shared_inputs for index in range(inputs)]


def _port(spec: TensorSpec, text: str, *, stacked: bool) -> Port:
    shape = spec.shape[1:] if stacked and spec.shape is not None else spec.shape
    return Port(spec.name, text if spec.dtype is STRING else spec.dtype.numpy.name, shape, stacked)


def _fixed_batch_size(specs: Sequence[TensorSpec]) -> int | None:
    """The size of the first axis that all these tensors share; None if it is dynamic."""
    shapes = [spec.shape for spec in specs if spec.shape is not None]
    sizes = {shape[0] if shape else 0 for shape in shapes} - {-1}
    if len(sizes) > 1 or 0 in sizes:
        listed = ", ".join(f"{spec.name!r} is {spec}" for spec in specs if spec.shape is not None)
        raise UserError(
            f"its tensors share no batch axis ({listed}); declare it with with_batch_dim=False, "
            "or name the inputs that have none in without_batch_dim_inputs, as a list"
        )
    return min(sizes, default=None)


def _with_only(batched: Sequence[TensorSpec], signature: Signature) -> Signature:
    """The signature with constants in place of its other inputs."""
    if len(batched) == len(signature.inputs):
        return signature
    example, _ = find_synthesiser(signature)
    names = {spec.name for spec in batched}
    shared = {name: array for name, array in (example.make(1) if example else {}).items() if name not in names}
    runner = _SharedInputsRunner(signature, shared)
    return dataclasses.replace(signature, inputs=tuple(batched), runner=runner, trace=runner.trace)


def _fixed_batch_coupling(signature: Signature, size: int) -> str | None:
    """Say how the rows of a fixed batch affect each other, if the probe or the row check finds that they do."""
    inputs = tuple(dataclasses.replace(s, shape=s.shape and (-1, *s.shape[1:])) for s in signature.inputs)
    padded = dataclasses.replace(signature, inputs=inputs, runner=_PaddingRunner(signature, size))
    if (synthesiser := find_synthesiser(padded)[0]) is None:
        return None
    try:
        probe(Trial(padded, synthesiser=synthesiser), size)
    except ProbeFailedError as failure:
        if not isinstance(failure, UnrepeatableError):
            return str(failure)
    try:
        trace = signature.trace(synthesiser.make(size))
    except Exception:  # A graph that cannot be traced is only in doubt.
        return None
    coupling = find_coupling(trace, size)
    return str(coupling) if coupling else None


def _dynamic_batch_size(signature: Signature, service: ServiceConfig) -> tuple[int, str]:
    """The servable declares that the first axis is a batch. That counts as an imported setting."""
    scheduling = service.scheduling
    mode = scheduling.batching if scheduling.batching in (Mode.ON, Mode.OFF) else Mode.ASKED
    synthesiser = None if signature.state_changed else find_synthesiser(signature)[0]
    # The servable forms its own batches, and pads only those of a fixed size.
    signature = dataclasses.replace(signature, slow_on_new_shapes=False)
    scheduling = dataclasses.replace(scheduling, batching=mode, allowed_batch_sizes=None)
    decision = decide_batching(Trial(signature, synthesiser=synthesiser), scheduling, activation_bytes(service))
    if not decision.max_batch_size:
        return 1, f"each instance is one run: {decision.reason}"
    return decision.trial_rows, f"a run takes up to {decision.trial_rows} instances: {decision.reason}"


@dataclass(frozen=True)
class _PaddingRunner:
    """Runs any number of rows in batches of a fixed size, and pads a short one as a servable does."""

    signature: Signature
    size: int

    def run(self, inputs: Mapping[str, NDArray[Any]], outputs: Sequence[str]) -> Arrays:
        count, runs = row_count(inputs), []
        for start in range(0, count, self.size):
            indexes = [row if row < count else start for row in range(start, start + self.size)]
            runs.append(self.signature.runner.run(take_rows(dict(inputs), indexes), outputs))
        return {name: np.concatenate([run[name] for run in runs])[:count] for name in outputs}


@dataclass(frozen=True)
class _SharedInputsRunner:
    """Feeds constant values to the inputs that have no batch axis, which all instances of a run share."""

    signature: Signature
    shared: Arrays

    def run(self, inputs: Mapping[str, NDArray[Any]], outputs: Sequence[str]) -> Arrays:
        return self.signature.runner.run({**self.shared, **inputs}, outputs)

    def trace(self, inputs: Arrays) -> Trace:
        """Omit the shared inputs, so that the coupling check treats them as constants."""
        trace = self.signature.trace({**self.shared, **inputs})
        return dataclasses.replace(trace, inputs={name: one for name, one in trace.inputs.items() if name in inputs})
