"""Runs one signature to learn its outputs' real ranks, whether it may be batched, and what can warm it up."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from model_repository_tools.formats.export import OpenedExport, Signature
from model_repository_tools.planning.batching import BatchingDecision, decide_batching
from model_repository_tools.planning.padding import PaddedOutputs, has_length, probe_padding
from model_repository_tools.planning.probe import ProbeFailedError
from model_repository_tools.planning.report import Warmup
from model_repository_tools.planning.synthesis import Synthesiser, find_synthesiser
from model_repository_tools.planning.warmup import choose_warmups
from model_repository_tools.sources.service import Scheduling, ServiceConfig
from tritongate_core.errors import UserError
from tritongate_core.manifest import TensorSpec
from tritongate_core.request_files import TF_SERVING_FILE, Sample, read_warmup
from tritongate_core.tensor import Arrays

_MAX_SAMPLES_TRIED = 32
_MAX_OUTPUTS_TRIED_ALONE = 16


@dataclass(frozen=True)
class SampleFile:
    """The real requests that the user supplied."""

    name: str = ""
    requests: Sequence[Sample] = ()
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class SignatureAnalysis:
    """What the build learned about a signature. It says nothing of the Triton model that will serve it."""

    signature: Signature
    outputs: tuple[TensorSpec, ...]
    """An output declared with no rank, or a wrong one, has its real rank here if batching is on, and else none."""
    batching: BatchingDecision
    padded_outputs: PaddedOutputs | None
    """None unless requests of different lengths are to be padded and merged."""
    warmups: Sequence[Warmup]
    warmup_source: str
    native_limits: tuple[str, ...]
    notes: tuple[str, ...]
    warnings: tuple[str, ...] = ()


def read_sample_file(service: ServiceConfig, opened: OpenedExport, given: Path | None) -> SampleFile:
    """The user's file if it can be read, else TensorFlow Serving's warm-up file inside the export."""
    candidates = {given.name: given} if given else {}
    if (bundled := opened.artifact / "assets.extra" / TF_SERVING_FILE).is_file():
        candidates[f"assets.extra/{TF_SERVING_FILE}"] = bundled
    inputs = [spec.name for spec in opened.signatures[0].inputs]
    notes: list[str] = []
    for name, path in candidates.items():
        try:
            return SampleFile(name, read_warmup(path, service.policy, inputs, service.name), tuple(notes))
        except UserError as error:
            notes.append(f"{name} is not used: {error}")
    return SampleFile(notes=tuple(notes))


def analyse_signature(
    signature: Signature,
    scheduling: Scheduling,
    requests: Sequence[Sample] = (),
    file_name: str = "",
    *,
    packed: bool = False,
) -> SignatureAnalysis:
    """`requests` are the user's samples for this signature, and `file_name` is where they came from."""
    trial = _Trial(signature) if signature.state_changed else _try_signature(signature, requests, file_name)
    ranked, unranked = _correct_ranks(signature, trial.example())
    with_ranks = dataclasses.replace(signature, outputs=ranked)
    batching = decide_batching(with_ranks, scheduling, trial.synthesiser, trial.samples)
    padding = _Padding()
    if batching.max_batch_size and has_length(signature):
        padding = _decide_padding(with_ranks, trial, wanted=bool(scheduling.pad_variable_length))
    # Only a packed warm-up can leave out an output that fails.
    warm = _try_working_outputs(signature, requests) if packed and trial.failed else trial
    warmups, source = choose_warmups(
        warm.signature, batching.trial_rows, warm.samples, file_name, warm.synthesiser, packed=packed
    )
    columns = [f"the columns of {s.name!r} are {', '.join(s.columns)}" for s in signature.outputs if s.columns]
    return SignatureAnalysis(
        signature=signature,
        outputs=ranked if batching.max_batch_size else unranked,
        batching=dataclasses.replace(batching, reason=batching.reason + padding.remark),
        padded_outputs=padding.outputs,
        warmups=warmups,
        warmup_source=source,
        native_limits=(*signature.native_limits, *_shape_limits((*signature.inputs, *unranked))),
        notes=(*signature.notes, *trial.notes, *columns, *padding.notes),
        warnings=signature.warnings,
    )


@dataclass(frozen=True)
class _Trial:
    """The inputs that a signature was found to accept. A graph that changes its own state is never tried."""

    signature: Signature
    samples: Sequence[Arrays] = ()
    synthesiser: Synthesiser | None = None
    notes: Sequence[str] = ()
    failed: bool = False

    def example(self) -> Arrays | None:
        return self.samples[0] if self.samples else self.synthesiser.make(1) if self.synthesiser else None


def _try_signature(signature: Signature, requests: Sequence[Sample], file_name: str = "") -> _Trial:
    samples, errors = _try_requests(signature, requests)
    notes = [f"a request in {file_name} is not used: {error}" for error in errors[:1]]
    synthesiser, error = find_synthesiser(signature)
    if failed := not synthesiser and not samples:
        notes.append(f"the build could not run it: {error}")
    return _Trial(signature, samples, synthesiser, notes, failed)


def _try_working_outputs(signature: Signature, requests: Sequence[Sample]) -> _Trial:
    """Some exports list an output, such as the loss, that cannot be computed in serving. Clients filter it out."""

    def trial_of(outputs: Iterable[TensorSpec]) -> _Trial:
        return _try_signature(dataclasses.replace(signature, outputs=tuple(outputs)), requests)

    candidates = signature.outputs if 1 < len(signature.outputs) <= _MAX_OUTPUTS_TRIED_ALONE else ()
    working = [spec for spec in candidates if not trial_of([spec]).failed]
    return trial_of(working) if working else _Trial(signature)


@dataclass(frozen=True)
class _Padding:
    outputs: PaddedOutputs | None = None
    remark: str = ""
    """Continues the reason for batching."""
    notes: tuple[str, ...] = ()


def _decide_padding(signature: Signature, trial: _Trial, *, wanted: bool) -> _Padding:
    try:
        outputs = probe_padding(signature, trial.synthesiser, trial.samples)
    except ProbeFailedError as failure:
        return _Padding(notes=(f"pad_variable_length is not used: {failure}",) if wanted else ())
    if wanted:
        return _Padding(outputs, "; requests of similar length are padded, which gave the same answers")
    return _Padding(remark="; only requests of equal length are merged, and pad_variable_length would merge more")


def _try_requests(signature: Signature, requests: Sequence[Sample]) -> tuple[list[Arrays], list[str]]:
    """Return the inputs of the requests that the graph accepts, and the errors of the others."""
    accepted, errors = [], []
    for request in requests[:_MAX_SAMPLES_TRIED]:
        try:
            arrays = request.arrays(signature.inputs)
            signature.run(arrays)
        except Exception as error:
            errors.append(str(error).partition("\n")[0][:300])
        else:
            accepted.append(arrays)
    return accepted, errors


def _correct_ranks(
    signature: Signature, example: Arrays | None
) -> tuple[tuple[TensorSpec, ...], tuple[TensorSpec, ...]]:
    """Return the outputs twice. One declared with no rank, or a wrong one, gets first its real rank, then none."""
    results = (signature.try_run(example) if example is not None else None) or {}
    ranked, unranked = [], []
    for spec in signature.outputs:
        wrong = spec.name in results and (spec.shape is None or len(spec.shape) != results[spec.name].ndim)
        ranked.append(dataclasses.replace(spec, shape=(-1,) * results[spec.name].ndim) if wrong else spec)
        unranked.append(dataclasses.replace(spec, shape=None) if wrong else spec)
    return tuple(ranked), tuple(unranked)


def _shape_limits(specs: Sequence[TensorSpec]) -> Iterator[str]:
    """The shapes that no native backend can serve."""
    for spec in specs:
        if spec.shape is None:
            yield f"{spec.name!r} has no declared rank, or a wrong one, which it cannot serve in general"
        elif 0 in spec.shape:
            yield f"{spec.name!r} has an axis fixed at 0, which a config cannot express"
