"""Decides which Triton models one version of a service becomes, and how each is batched and warmed."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations

from model_repository_tools.formats.signature import Signature
from model_repository_tools.planning import warmup
from model_repository_tools.planning.batching import decide
from model_repository_tools.planning.report import ModelReport
from model_repository_tools.planning.synthesis import find_synthesiser
from model_repository_tools.sources.service import Scheduling, ServiceConfig
from tritongate_core.errors import UserError
from tritongate_core.manifest import DEFAULT_SIGNATURE, PREDICT_METHOD, Manifest, TensorSpec, model_name
from tritongate_core.request_files import Sample
from tritongate_core.tensor import Arrays
from tritongate_core.wire.eas import onnx_body


@dataclass(frozen=True)
class Plan:
    """One Triton model."""

    report: ModelReport
    signature: str
    scheduling: Scheduling
    warmups: Sequence[warmup.Warmup]


@dataclass(frozen=True)
class Samples:
    """The real requests that the user supplied."""

    origin: str = ""
    items: Sequence[Sample] = ()
    notes: tuple[str, ...] = ()


def plan_version(service: ServiceConfig, version: int, signatures: Sequence[Signature], samples: Samples) -> list[Plan]:
    groups = _alias_groups(service, signatures)
    _check_shared_state([group[0] for group in groups])
    default = default_signature(service, signatures)
    names = tuple(model_name(service.name, version, group[0].name) for group in groups)
    plans = []
    for name, group in zip(names, groups, strict=True):
        signature = group[0]
        scheduling = _scheduling(service, signature)
        if signature.state_changed:
            scheduling = dataclasses.replace(scheduling, instances=1)
        policy = service.policy
        if scheduling.max_queue is not None:
            policy = dataclasses.replace(policy, max_queue=scheduling.max_queue)
        manifest = Manifest(
            service=service.name,
            version=version,
            signatures={alias.name: alias.method for alias in group},
            default_signature=default,
            models=names,
            inputs=signature.inputs,
            outputs=signature.outputs,
            labels=tuple(sorted(label for label, target in service.labels.items() if target == version)),
            stateful=bool(signature.state_changed),
            policy=policy,
        )
        plans.append(_plan_model(name, manifest, signature, scheduling, service, samples))
    if samples.items and not any(
        _meant_for(sample, plan.report.manifest) for sample in samples.items for plan in plans
    ):
        note = f"{samples.origin} is not used: it fits no signature that is served"
        report = dataclasses.replace(plans[0].report, notes=(*plans[0].report.notes, note))
        plans[0] = dataclasses.replace(plans[0], report=report)
    return plans


def default_signature(service: ServiceConfig, signatures: Sequence[Signature]) -> str | None:
    """The one that the settings name, if this version has it."""
    configured = any(signature.name == service.default_signature for signature in signatures)
    return service.default_signature if configured else _default_signature(_alias_groups(service, signatures))


def _plan_model(
    name: str,
    manifest: Manifest,
    signature: Signature,
    scheduling: Scheduling,
    service: ServiceConfig,
    samples: Samples,
) -> Plan:
    _check_body(manifest)
    notes = [*(samples.notes if name == manifest.models[0] else ()), *signature.notes]
    accepted: list[Arrays] = []
    synthesiser = None
    if not manifest.stateful:  # Such a graph is never run by a build.
        accepted, refusals = _try_samples(signature, [s for s in samples.items if _meant_for(s, manifest)])
        notes += [f"a request in {samples.origin} is not used: {refusal}" for refusal in refusals[:1]]
        synthesiser, objection = find_synthesiser(signature)
        if not synthesiser and not accepted:
            notes.append(f"the build could not run it: {objection}")
    example = accepted[0] if accepted else synthesiser.make(1) if synthesiser else None
    seen = (signature.try_run(example) if example is not None else None) or {}
    # An export may declare no rank for an output, or the wrong one. Batching needs the real rank.
    doubtful = {
        spec.name for spec in signature.outputs if spec.name in seen and _lacks_rank(spec, seen[spec.name].ndim)
    }
    unranked = tuple(dataclasses.replace(s, shape=None) if s.name in doubtful else s for s in signature.outputs)
    ranked = tuple(
        dataclasses.replace(s, shape=(-1,) * seen[s.name].ndim) if s.name in doubtful else s for s in unranked
    )
    decision = decide(dataclasses.replace(signature, outputs=ranked), scheduling, synthesiser, accepted)
    warmups, source = warmup.choose(signature, decision.max_batch_size, accepted, samples.origin, synthesiser)
    notes += [f"the columns of {spec.name!r} are {', '.join(spec.columns)}" for spec in unranked if spec.columns]
    limits = (*signature.native_limits, *_common_native_limits((*signature.inputs, *unranked), service))
    manifest = dataclasses.replace(manifest, outputs=ranked if decision.max_batch_size else unranked)
    report = ModelReport(name, manifest, decision.max_batch_size, decision.reason, source, limits, tuple(notes))
    return Plan(report, signature.name, scheduling, warmups)


def _lacks_rank(spec: TensorSpec, rank: int) -> bool:
    return spec.shape is None or len(spec.shape) != rank


def _scheduling(service: ServiceConfig, signature: Signature) -> Scheduling:
    return service.signature_scheduling.get(signature.name, Scheduling()).over(service.scheduling)


def _alias_groups(service: ServiceConfig, signatures: Sequence[Signature]) -> list[list[Signature]]:
    """The first signature of a group names its model."""
    groups: dict[object, list[Signature]] = {}
    for signature in sorted(signatures, key=lambda s: (s.name != DEFAULT_SIGNATURE, s.name)):
        groups.setdefault((signature.identity, _scheduling(service, signature)), []).append(signature)
    return list(groups.values())


def _default_signature(groups: Sequence[Sequence[Signature]]) -> str | None:
    """The only Predict signature, else `serving_default`, else the only signature. Aliases count as one."""
    predicts = [[alias for alias in group if alias.method == PREDICT_METHOD] for group in groups]
    predicts = [aliases for aliases in predicts if aliases]
    if len(predicts) == 1:
        return predicts[0][0].name
    return groups[0][0].name if groups[0][0].name == DEFAULT_SIGNATURE or len(groups) == 1 else None


def _check_shared_state(signatures: Sequence[Signature]) -> None:
    for writer, other in permutations(signatures, 2):
        if shared := writer.state_changed & other.state_used:
            raise UserError(
                f"signature {writer.name!r} changes the state {min(shared)!r}, which {other.name!r} shares. Each "
                "signature is a Triton model with a copy of its own, so their answers would differ from today's; "
                "serve only one of them with --signature"
            )


def _check_body(manifest: Manifest) -> None:
    if manifest.policy.eas_body == "onnx" and manifest.default_signature in manifest.signatures:
        for spec in (*manifest.inputs, *manifest.outputs):
            if spec.dtype not in onnx_body.NUMBERS:
                raise UserError(
                    f"{spec.name!r} is {spec.dtype.name}, which the body of EAS's ONNX processor cannot carry; "
                    "set eas_body: tensorflow, and call it with TFRequest"
                )


def _meant_for(sample: Sample, manifest: Manifest) -> bool:
    if sample.signature:
        return sample.signature in manifest.signatures
    names = {spec.name for spec in manifest.inputs}
    return manifest.default_signature in manifest.signatures or names == set(sample.values)


def _try_samples(signature: Signature, samples: Sequence[Sample]) -> tuple[list[Arrays], list[str]]:
    accepted, refusals = [], []
    for sample in samples[:32]:
        try:
            arrays = sample.arrays(signature.inputs)
            signature.run(arrays)
        except Exception as error:
            refusals.append(str(error).partition("\n")[0][:300])
        else:
            accepted.append(arrays)
    return accepted, refusals


def _common_native_limits(specs: Sequence[TensorSpec], service: ServiceConfig) -> Iterator[str]:
    for spec in specs:
        if spec.shape is None:
            yield f"{spec.name!r} has no declared rank, or a wrong one, which it cannot serve in general"
        elif 0 in spec.shape:
            yield f"{spec.name!r} has an axis fixed at 0, which a config cannot express"
    if service.packages:
        yield f"it cannot import {', '.join(service.packages)}"
