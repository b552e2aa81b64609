"""Binds a declared model to a Triton model: its tensors by position, and how many instances one run takes."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from model_repository_tools.backends.servable.binding import BoundGraph, Port
from model_repository_tools.backends.servable.mindspore_api.definition import DeclaredModel
from model_repository_tools.formats.signature import OpenedExport, Signature
from model_repository_tools.formats.trace import Trace
from model_repository_tools.planning.batching import decide
from model_repository_tools.planning.synthesis import find_synthesiser
from model_repository_tools.sources.service import Distributed, Mode, Scheduling
from tritongate_core.errors import UserError
from tritongate_core.manifest import DEFAULT_SIGNATURE, TensorSpec
from tritongate_core.tensor import STRING, Arrays


def choose_signature(opened: OpenedExport) -> Signature:
    """With its tensors in the order by which stages reach them."""
    signatures = {signature.name: signature for signature in opened.signatures}
    if len(signatures) > 1 and DEFAULT_SIGNATURE not in signatures:
        raise UserError(f"it has the signatures {', '.join(signatures)}; export the one to call as {DEFAULT_SIGNATURE}")
    signature = signatures.get(DEFAULT_SIGNATURE, opened.signatures[0])
    if opened.backend != "tensorflow":
        return signature
    # A SavedModel keeps no order, so the names give it.
    inputs = sorted((spec for spec in signature.inputs if not spec.optional), key=_natural)
    return dataclasses.replace(signature, inputs=tuple(inputs), outputs=tuple(sorted(signature.outputs, key=_natural)))


def _natural(spec: TensorSpec) -> list[tuple[str, int]]:
    """So that output_2 comes before output_10."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"(\D*)(\d*)", spec.name)]


def bind(
    model: str, declared: DeclaredModel, signature: Signature, text: str, scheduling: Scheduling
) -> tuple[BoundGraph, str]:
    """Return the graph, and how it is batched. `text` is the type that its string tensors have."""
    stacked = _stacked(declared, len(signature.inputs))
    inputs = tuple(_port(spec, text, stacked=one) for spec, one in zip(signature.inputs, stacked, strict=True))
    outputs = tuple(_port(spec, text, stacked=any(stacked)) for spec in signature.outputs)
    if not any(stacked):
        return BoundGraph(model, inputs, outputs, 1, padded=False), "each instance is one run, as it has no batch axis"
    batched = [spec for spec, one in zip(signature.inputs, stacked, strict=True) if one]
    firsts = [(spec, spec.shape[:1]) for spec in (*batched, *signature.outputs) if spec.shape is not None]
    sizes = {first for _, first in firsts} - {(-1,)}
    if len(sizes) > 1 or sizes & {(), (0,)}:
        listed = ", ".join(f"{spec.name!r} is {spec}" for spec, _ in firsts)
        raise UserError(
            f"its tensors share no batch axis ({listed}); declare it with with_batch_dim=False, "
            "or name the inputs that have none in without_batch_dim_inputs, as a list"
        )
    if sizes:
        ((size,),) = sizes
        reason = f"its batch is fixed at {size}" + ("; short ones are padded" if size > 1 else "")
        return BoundGraph(model, inputs, outputs, size, padded=True), reason
    size, reason = _dynamic_size(signature, batched, scheduling)
    return BoundGraph(model, inputs, outputs, size, padded=False), reason


def bind_distributed(declared: DeclaredModel, target: Distributed) -> BoundGraph:
    stacked = _stacked(declared, len(target.inputs))
    inputs = tuple(Port(name, stacked=one) for name, one in zip(target.inputs, stacked, strict=True))
    outputs = tuple(Port(name, stacked=any(stacked)) for name in target.outputs)
    return BoundGraph(target.model, inputs, outputs, target.batch_size if any(stacked) else 1, target.padded)


def _stacked(declared: DeclaredModel, inputs: int) -> list[bool]:
    if beyond := [index for index in declared.shared_inputs if index >= inputs]:
        raise UserError(f"without_batch_dim_inputs has {beyond[0]}, but its last input is {inputs - 1}")
    return [declared.with_batch_dim and index not in declared.shared_inputs for index in range(inputs)]


def _port(spec: TensorSpec, text: str, *, stacked: bool) -> Port:
    shape = spec.shape[1:] if stacked and spec.shape is not None else spec.shape
    return Port(spec.name, text if spec.dtype is STRING else spec.dtype.numpy.name, shape, stacked)


def _dynamic_size(signature: Signature, batched: Sequence[TensorSpec], scheduling: Scheduling) -> tuple[int, str]:
    """The servable says that the first axis is a batch. That settles a doubt, but not a probe that fails."""
    if len(batched) < len(signature.inputs):
        example, _ = find_synthesiser(signature)
        names = {spec.name for spec in batched}
        held = {name: array for name, array in (example.make(1) if example else {}).items() if name not in names}
        holding = _Holding(signature, held)
        signature = dataclasses.replace(signature, inputs=tuple(batched), runner=holding, trace=holding.trace)
    asked = scheduling.batching if scheduling.batching in (Mode.ON, Mode.OFF) else Mode.ASKED
    synthesiser = None if signature.state_changed else find_synthesiser(signature)[0]
    decision = decide(signature, dataclasses.replace(scheduling, batching=asked), synthesiser, [])
    if not decision.max_batch_size:
        return 1, f"each instance is one run: {decision.reason}"
    reason = decision.reason.replace("the imported settings ask", "with_batch_dim asks")
    return decision.max_batch_size, f"a run takes up to {decision.max_batch_size} instances: {reason}"


@dataclass(frozen=True)
class _Holding:
    """Keeps the inputs that have no batch axis the same, as they are within a run."""

    signature: Signature
    held: Arrays

    def run(self, inputs: Mapping[str, NDArray[Any]], outputs: Sequence[str]) -> Arrays:
        return self.signature.runner.run({**self.held, **inputs}, outputs)

    def trace(self, inputs: Arrays) -> Trace:
        """To the graph check, the held inputs are constants."""
        trace = self.signature.trace({**self.held, **inputs})
        return dataclasses.replace(trace, inputs={name: one for name, one in trace.inputs.items() if name in inputs})
