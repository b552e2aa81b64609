"""Runs one signature to learn its outputs' real ranks, whether it may be batched, and what can warm it up."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from model_repository_tools.formats.export import OpenedExport, Signature
from model_repository_tools.planning.batching import BatchingDecision, decide_batching
from model_repository_tools.planning.probe import sample_pools, take_rows
from model_repository_tools.planning.report import Warmup
from model_repository_tools.planning.synthesis import Synthesiser, find_synthesiser
from model_repository_tools.sources.service import Scheduling, ServiceConfig
from tritongate_core.errors import UserError
from tritongate_core.manifest import TensorSpec
from tritongate_core.request_files import TF_SERVING_FILE, Sample, read_warmup
from tritongate_core.tensor import Arrays

_MAX_SAMPLES_TRIED = 32
_MAX_WARMUPS = 4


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
    warmups: Sequence[Warmup]
    warmup_source: str
    native_limits: tuple[str, ...]
    notes: tuple[str, ...]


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
    signature: Signature, scheduling: Scheduling, requests: Sequence[Sample] = (), file_name: str = ""
) -> SignatureAnalysis:
    """`requests` are the user's samples for this signature, and `file_name` is where they came from."""
    notes = list(signature.notes)
    samples: list[Arrays] = []
    synthesiser = None
    if not signature.state_changed:  # A build never runs a graph that changes its own state.
        samples, errors = _try_requests(signature, requests)
        notes += [f"a request in {file_name} is not used: {error}" for error in errors[:1]]
        synthesiser, error = find_synthesiser(signature)
        if not synthesiser and not samples:
            notes.append(f"the build could not run it: {error}")
    notes += [f"the columns of {s.name!r} are {', '.join(s.columns)}" for s in signature.outputs if s.columns]
    example = samples[0] if samples else synthesiser.make(1) if synthesiser else None
    ranked, unranked = _correct_ranks(signature, example)
    batching = decide_batching(dataclasses.replace(signature, outputs=ranked), scheduling, synthesiser, samples)
    warmups, source = _choose_warmups(signature, batching.max_batch_size, samples, file_name, synthesiser)
    limits = (*signature.native_limits, *_shape_limits((*signature.inputs, *unranked)))
    outputs = ranked if batching.max_batch_size else unranked
    return SignatureAnalysis(signature, outputs, batching, warmups, source, limits, tuple(notes))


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


def _choose_warmups(
    signature: Signature, batch_size: int, samples: Sequence[Arrays], file_name: str, synthesiser: Synthesiser | None
) -> tuple[list[Warmup], str]:
    """Return the warm-ups, and where they came from: one sample of each shape, or else one synthesised request."""
    if signature.state_changed:
        return [], "none: it would change the graph's state"
    if not signature.inputs:
        return [], "none: it has no input"
    if batch_size:
        samples = [take_rows(pool, [0]) for pool in sample_pools(samples)]
    by_shape = {tuple((name, array.shape) for name, array in sample.items()): sample for sample in samples[::-1]}
    tried = (_try_warmup(signature, sample, batch_size) for sample in list(by_shape.values())[::-1][:_MAX_WARMUPS])
    if warmups := list(filter(None, tried)):
        return warmups, file_name
    for _ in range(_MAX_WARMUPS):
        if synthesiser and (warmup := _try_warmup(signature, synthesiser.make(1), batch_size)):
            return [warmup], "synthesised"
    return [], "none: there is no working input that a warm-up can express; give a sample with --warmup"


def _try_warmup(signature: Signature, inputs: Arrays, max_batch_size: int) -> Warmup | None:
    """Run a warm-up here first, because Triton does not load a model whose warm-up fails."""
    # A warm-up cannot have an empty axis, and has no envelope to carry the shape of an input of unknown rank.
    unranked = {spec.name for spec in signature.inputs if spec.shape is None}
    expressible = all(array.size and (name not in unranked or array.ndim == 1) for name, array in inputs.items())
    if not inputs or not expressible or signature.try_run(inputs) is None:
        return None
    if max_batch_size > 1 and signature.try_run(take_rows(inputs, [0] * max_batch_size)) is not None:
        return Warmup(inputs, (1, max_batch_size))
    return Warmup(inputs, (1,))
