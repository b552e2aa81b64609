"""Runs one signature to learn its outputs' real ranks, whether it may be batched, and which inputs it accepts."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from model_repository_tools.formats.export import OpenedExport, Signature
from model_repository_tools.planning.batch_size import BatchingDecision
from model_repository_tools.planning.batching import decide_batching
from model_repository_tools.planning.padding import with_padded_lengths
from model_repository_tools.planning.trial import Trial, try_signature
from model_repository_tools.sources.service import Mode, Scheduling, ServiceConfig
from tritongate_core.errors import UserError
from tritongate_core.manifest import Policy, SignatureSpec, TensorSpec
from tritongate_core.request_files import TF_SERVING_FILE, Sample, read_warmup


@dataclass(frozen=True)
class SampleFile:
    """The real requests that the user supplied."""

    name: str = ""
    requests: Sequence[Sample] = ()
    notes: tuple[str, ...] = ()
    path: Path | None = None


@dataclass(frozen=True)
class SignatureAnalysis:
    """What the build learned about a signature. It says nothing of the Triton model that will serve it."""

    signature: Signature
    scheduling: Scheduling
    outputs: tuple[TensorSpec, ...]
    """An output declared with no rank, or a wrong one, has its real rank here if batching is on, and else none."""
    batching: BatchingDecision
    trial: Trial
    partial_trial: Trial
    """The trial of only those outputs that can be computed."""
    native_limits: tuple[str, ...]
    notes: tuple[str, ...]
    warnings: tuple[str, ...]

    def spec(self, names: Mapping[str, str], policy: Policy) -> SignatureSpec:
        """The signature as a manifest lists it."""
        return SignatureSpec(
            names=names,
            inputs=self.signature.inputs,
            outputs=self.outputs,
            max_batch_size=self.batching.max_batch_size,
            max_queue=policy.max_queue,
            stateful=bool(self.signature.state_changed),
            padded_outputs=self.batching.padded_outputs,
            padded_rows=self.batching.padded_rows,
        )


def read_sample_file(service: ServiceConfig, opened: OpenedExport, given: Path | None) -> SampleFile:
    """The user's file if it can be read, else TensorFlow Serving's warm-up file inside the export."""
    candidates = {given.name: given} if given else {}
    if (bundled := opened.artifact / "assets.extra" / TF_SERVING_FILE).is_file():
        candidates[f"assets.extra/{TF_SERVING_FILE}"] = bundled
    inputs = [spec.name for spec in opened.signatures[0].inputs]
    notes: list[str] = []
    for name, path in candidates.items():
        try:
            return SampleFile(name, read_warmup(path, service.policy, inputs, service.name), tuple(notes), path)
        except UserError as error:
            notes.append(f"{name} is not used: {error}")
    return SampleFile(notes=tuple(notes), path=given)


def analyse_signature(
    signature: Signature,
    scheduling: Scheduling,
    requests: Sequence[Sample] = (),
    file_name: str = "",
    gpu_bytes: int | None = None,
) -> SignatureAnalysis:
    """`requests` are the user's samples for this signature, and `file_name` is where they came from."""
    trial, partial = try_signature(signature, requests, file_name, probe=scheduling.batching is not Mode.OFF)
    ranked, unranked = _correct_outputs(signature, trial)
    with_ranks = dataclasses.replace(trial, signature=dataclasses.replace(signature, outputs=ranked))
    batching = decide_batching(with_ranks, scheduling, gpu_bytes)
    batching = with_padded_lengths(batching, with_ranks, wanted=bool(scheduling.pad_variable_length))
    columns = [f"the columns of {s.name!r} are {', '.join(s.columns)}" for s in signature.outputs if s.columns]
    return SignatureAnalysis(
        signature=signature,
        scheduling=scheduling,
        outputs=ranked if batching.max_batch_size else unranked,
        batching=batching,
        trial=trial,
        partial_trial=partial,
        native_limits=(*signature.native_limits, *_shape_limits(signature, unranked)),
        notes=(*signature.notes, *columns),
        warnings=(*partial.warnings, *batching.warnings),
    )


def _correct_outputs(signature: Signature, trial: Trial) -> tuple[tuple[TensorSpec, ...], tuple[TensorSpec, ...]]:
    """Return the outputs twice. One declared with no rank, or a wrong one, gets first its real rank, then none.

    A first size that is fixed, but turns out otherwise, becomes dynamic in both.
    """
    examples = [example] if (example := trial.example()) is not None else []
    if any(spec.shape and spec.shape[0] != -1 for spec in signature.outputs):
        examples += trial.with_more_rows()
    runs = [results for example in examples if (results := signature.try_run(example))]
    ranked, unranked = [], []
    for declared in signature.outputs:
        shapes, spec = [results[declared.name].shape for results in runs], declared
        wrong = bool(shapes) and (spec.shape is None or len(spec.shape) != len(shapes[0]))
        if not wrong and spec.shape and any(shape[:1] != spec.shape[:1] for shape in shapes):
            spec = dataclasses.replace(spec, shape=(-1, *spec.shape[1:]))
        ranked.append(dataclasses.replace(spec, shape=(-1,) * len(shapes[0])) if wrong else spec)
        unranked.append(dataclasses.replace(spec, shape=None) if wrong else spec)
    return tuple(ranked), tuple(unranked)


def _shape_limits(signature: Signature, outputs: Sequence[TensorSpec]) -> Iterator[str]:
    """The shapes that no native backend can serve. `outputs` are the corrected ones."""
    for spec, declared in zip((*signature.inputs, *outputs), (*signature.inputs, *signature.outputs), strict=True):
        if spec.shape is None:
            yield f"{spec.name!r} has no declared rank, or a wrong one, which it cannot serve in general"
        elif 0 in spec.shape:
            yield f"{spec.name!r} has an axis fixed at 0, which a config cannot express"
        elif spec.shape != declared.shape and signature.keeps_declared_shapes:
            yield f"{spec.name!r} is declared as {declared}, which it would insist on although its first size varies"
