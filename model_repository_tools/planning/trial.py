"""Finds inputs that a signature accepts, and refuses a signature that can answer no request at all.

Failing on made-up inputs proves nothing, since a model may want real ones. An output cannot be computed only if the
graph shows that, or if every run fails through the model's own fault. A run that succeeds overrules the graph.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from model_repository_tools.backends.runner import ModelFaultError
from model_repository_tools.formats.export import Signature
from model_repository_tools.planning.synthesis import Synthesiser, find_synthesiser
from tritongate_core.errors import UserError, first_line
from tritongate_core.request_files import Sample
from tritongate_core.tensor import Arrays

_MAX_SAMPLES_TRIED = 32
_MAX_OUTPUTS_TRIED_ALONE = 16
_MAX_ERROR_LENGTH = 300
_FAULT_REMEDY = (
    "export it again with all that it needs: a Keras 3 model with model.export(), and tables with their initialiser"
)


@dataclass(frozen=True)
class Trial:
    """The inputs that a signature was found to accept."""

    signature: Signature
    samples: Sequence[Arrays] = ()
    source: str = ""
    """Where the samples came from."""
    synthesiser: Synthesiser | None = None
    warnings: Sequence[str] = ()
    fault: str | None = None
    """Set if nothing ran, and no failure was due to the inputs: the cause and the remedy."""

    @property
    def ran(self) -> bool:
        return bool(self.samples or self.synthesiser)

    def example(self) -> Arrays | None:
        return self.samples[0] if self.samples else self.synthesiser.make(1) if self.synthesiser else None

    def pools(self) -> list[Arrays]:
        """The samples' rows, in one pool for each combination of shapes after the first axis."""
        groups: dict[object, list[Arrays]] = {}
        for sample in self.samples:
            if len(rows := {len(array) for array in sample.values()}) == 1 and rows != {0}:
                groups.setdefault(tuple(array.shape[1:] for array in sample.values()), []).append(sample)
        return [{name: np.concatenate([s[name] for s in group[:8]]) for name in group[0]} for group in groups.values()]

    def with_more_rows(self) -> list[Arrays]:
        """Inputs of two and of three rows, as far as the signature leaves their number open."""
        dynamic = [spec.name for spec in self.signature.inputs if spec.shape and spec.shape[0] == -1]
        if not dynamic or (example := self.example()) is None:
            return []
        rows = {name: example[name] for name in dynamic if name in example and example[name].size}
        return [{**example, **take_rows(rows, [0] * count)} for count in (2, 3)]


def take_rows(pool: Arrays, indexes: Sequence[int]) -> Arrays:
    return {name: array.take(indexes, axis=0, mode="wrap") for name, array in pool.items()}


def try_signature(
    signature: Signature, requests: Sequence[Sample], file_name: str, *, probe: bool
) -> tuple[Trial, Trial]:
    """Return the trial of all outputs, and that of those which work. Raises UserError if none can.

    Some exports list an output, such as the loss, that cannot be computed in serving. Clients filter it out.
    `probe` says that synthesised inputs are wanted even if a sample works. A graph that changes its state is not run.
    """

    def trial_of(names: Sequence[str]) -> Trial:
        narrowed = dataclasses.replace(signature, outputs=tuple(s for s in signature.outputs if s.name in names))
        return Trial(narrowed) if signature.state_changed else _try(narrowed, requests, file_name, probe=probe)

    names = [spec.name for spec in signature.outputs]
    whole = trial_of(names)
    if whole.ran:
        return whole, whole
    alone = dict.fromkeys(names, whole) if len(names) == 1 else {}
    if 1 < len(names) <= _MAX_OUTPUTS_TRIED_ALONE:
        alone = {name: trial_of([name]) for name in names}
    working = [name for name, trial in alone.items() if trial.ran]
    faults = {name: trial.fault for name, trial in alone.items() if trial.fault}
    faults |= {name: cause for name, cause in signature.uncomputable.items() if name not in working}
    if len(faults) == len(names):
        raise UserError(f"signature {signature.name!r} can answer no request: {faults[names[0]]}")
    rest = working or [name for name in names if name not in faults]
    partial = trial_of(rest) if rest != names else whole
    warnings = [f"callers must leave out the output {name!r}: {cause}" for name, cause in faults.items()]
    unexplained = len(rest) + len(faults) < len(names)
    return whole, dataclasses.replace(partial, warnings=[*warnings, *(whole if unexplained else partial).warnings])


@dataclass
class _ObservedRunner:
    """Keeps the errors of a signature's runs, and adds `fixed` to their inputs."""

    signature: Signature
    fixed: Arrays = field(default_factory=dict)
    faults: list[str | None] = field(default_factory=list)
    """For each run: its error if it failed through the model's own fault."""

    def run(self, inputs: Mapping[str, NDArray[Any]], outputs: Sequence[str]) -> Arrays:
        self.faults.append(None)
        try:
            return self.signature.runner.run({**inputs, **self.fixed}, outputs)
        except ModelFaultError as error:
            self.faults[-1] = first_line(error)[:_MAX_ERROR_LENGTH]
            raise


def _try(signature: Signature, requests: Sequence[Sample], file_name: str, *, probe: bool) -> Trial:
    runner = _ObservedRunner(signature)
    observed = dataclasses.replace(signature, runner=runner)
    samples, errors = _try_requests(observed, requests)
    warnings = [f"a request in {file_name} is not used: {error}" for error in errors[:1]]
    synthesiser, error = find_synthesiser(observed) if probe or not samples else (None, "")
    if samples or synthesiser:
        return Trial(signature, samples, file_name, synthesiser, warnings)
    if signature.suggested_inputs:
        runner.fixed = signature.suggested_inputs
        if completed := find_synthesiser(observed)[0]:
            return Trial(signature, [{**completed.make(1), **runner.fixed}], "synthesised", None, warnings)
    warnings.append(f"the build could not run it: {error}; give a real request with --warmup")
    fault = f"{runner.faults[0]}; {_FAULT_REMEDY}" if runner.faults and all(runner.faults) else None
    return Trial(signature, warnings=warnings, fault=fault)


def _try_requests(signature: Signature, requests: Sequence[Sample]) -> tuple[list[Arrays], list[str]]:
    """Return the inputs of the requests that the graph accepts, and the errors of the others."""
    accepted, errors = [], []
    for request in requests[:_MAX_SAMPLES_TRIED]:
        try:
            arrays = request.arrays(signature.inputs)
            signature.run(arrays)
        except Exception as error:
            errors.append(first_line(error)[:_MAX_ERROR_LENGTH])
        else:
            accepted.append(arrays)
    return accepted, errors
