"""Decides which Triton models one version of a service becomes.

The portable target has one for each signature and its aliases. The tritongate target has one for the whole version,
unless a native backend runs it.
"""

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import permutations

from model_repository_tools.formats.export import OpenedExport, Signature
from model_repository_tools.planning.analysis import SampleFile, SignatureAnalysis, analyse_signature
from model_repository_tools.planning.backend_choice import choose_backend
from model_repository_tools.planning.packing import pack_signatures
from model_repository_tools.planning.report import ModelPlan, ModelReport
from model_repository_tools.planning.tuning import tune
from model_repository_tools.sources.service import Scheduling, ServiceConfig, Target
from tritongate_core.contract import parameters as keys
from tritongate_core.errors import UserError
from tritongate_core.manifest import DEFAULT_SIGNATURE, PREDICT_METHOD, Manifest, model_name, packed_model_name
from tritongate_core.request_files import Sample
from tritongate_core.tensor import STRING
from tritongate_core.wire.eas.bodies import BODIES


def plan_version(
    service: ServiceConfig, version: int, opened: OpenedExport, samples: SampleFile, build: str
) -> list[ModelPlan]:
    """`build` is the manifest's hash of what the version is built from."""
    for_gateway = service.target is Target.TRITONGATE
    if not (for_gateway and choose_backend(service, opened.format, (), ()).ours):
        plans = _plan_signatures(service, version, opened, samples, build, packed=False)
        if not (for_gateway and any(plan.runtime for plan in plans)):  # Else the analysis found that it needs ours.
            return plans
    return [pack_signatures(_plan_signatures(service, version, opened, samples, build, packed=True), service)]


def _plan_signatures(
    service: ServiceConfig, version: int, opened: OpenedExport, samples: SampleFile, build: str, *, packed: bool
) -> list[ModelPlan]:
    groups = _alias_groups(service, opened.signatures)
    if not packed:
        _check_shared_state([group[0] for group in groups])
    default = default_signature(service, opened.signatures)
    for signature in opened.signatures:
        if signature.name == default:  # Some EAS bodies name no signature, so they must be able to call this one.
            BODIES[service.policy.eas_body].check_carries((*signature.inputs, *signature.outputs))
    whole = packed_model_name(service.name, version)
    names = tuple(whole if packed else model_name(service.name, version, group[0].name) for group in groups)
    requests = [[one for one in samples.requests if _is_for(one, group, default)] for group in groups]
    unused = []
    if samples.requests and not any(requests):
        unused = [f"{samples.name} is not used: it fits no signature that is served"]
    plans = []
    for name, group, own_requests in zip(names, groups, requests, strict=True):
        signature = group[0]
        scheduling = service.scheduling_of(signature.name)
        analysis = analyse_signature(signature, scheduling, own_requests, samples.name, packed=packed)
        manifest = Manifest(
            service=service.name,
            version=version,
            signatures={alias.name: alias.method for alias in group},
            default_signature=default,
            models=(whole,) if packed else names,
            inputs=signature.inputs,
            outputs=analysis.outputs,
            labels=tuple(sorted(label for label, target in service.labels.items() if target == version)),
            stateful=bool(signature.state_changed),
            policy=service.policy_with(scheduling),
            padded_outputs=analysis.padded_outputs,
            build=build,
        )
        warnings = (*samples.notes, *unused) if group is groups[0] else ()
        report = report_signature(name, manifest, analysis, service, analysis.batching.reason, analysis.notes, warnings)
        plans.append(plan_signature(report, analysis, opened, service, scheduling, {}))
    return plans


def report_signature(
    name: str,
    manifest: Manifest,
    analysis: SignatureAnalysis,
    service: ServiceConfig,
    reason: str,
    notes: Sequence[str],
    warnings: Sequence[str] = (),
) -> ModelReport:
    """The report of a Triton model that runs one signature. `reason` explains its batching."""
    limits = analysis.native_limits
    if service.packages:
        limits += (f"it cannot import {', '.join(service.packages)}",)
    size = analysis.batching.max_batch_size
    warnings = (*warnings, *analysis.warnings)
    return ModelReport(name, manifest, size, reason, analysis.warmup_source, limits, tuple(notes), warnings=warnings)


def plan_signature(
    report: ModelReport,
    analysis: SignatureAnalysis,
    opened: OpenedExport,
    service: ServiceConfig,
    scheduling: Scheduling,
    parameters: Mapping[str, str],
) -> ModelPlan:
    """The plan of a Triton model that runs one signature, with named tensors. `parameters` are added to its config."""
    signature = analysis.signature
    risks = (*signature.crash_risks, *(_unchecked_inputs(signature, opened) if report.manifest.internal else ()))
    choice = choose_backend(service, opened.format, report.native_limits, risks)
    if opened.declare_outputs and not choice.ours:
        opened.declare_outputs(analysis.outputs)
    tuning = tune(service, opened, analysis, f"{report.name}-{report.manifest.build}", ours=choice.ours)
    notes = [*report.notes, *choice.notes, *tuning.notes]
    if opened.format.strings_are_text and not choice.ours and any(spec.dtype is STRING for spec in signature.inputs):
        notes.append(
            "the native backend cuts a string at its first NUL byte, so the gateway refuses such strings there"
        )
    instances = scheduling.instances or 1
    if service.concurrency and service.target is Target.TRITONGATE and not (choice.ours or report.manifest.internal):
        instances *= service.concurrency
        notes.append(
            f"a native instance runs one call at a time, so concurrency makes {instances} copies of the weights"
        )
    # A portable config keeps the standard names, under which our backends are installed where there is no native one.
    named = choice.ours and (service.target is Target.TRITONGATE or service.backend is not None)
    packages = {keys.PACKAGES: ",".join(service.packages)} if service.packages else {}
    return ModelPlan(
        report=dataclasses.replace(report, notes=tuple(notes), warnings=(*report.warnings, *choice.warnings)),
        backend=opened.format.own_backend if named else opened.format.backend,
        platform="" if named else opened.format.platform,
        runtime=keys.OUR_RUNTIME if named else "",
        artifact=opened.artifact,
        inputs=signature.inputs,
        outputs=analysis.outputs,
        parameters={**opened.parameters, **signature.parameters, **packages, **tuning.parameters, **parameters},
        warmups=analysis.warmups,
        instances=1 if signature.state_changed else instances,
        batch_delay_us=scheduling.batch_delay_us or 0,
        gpu=service.device == "gpu",
        accelerators=tuning.accelerators,
        op_libraries=service.op_libraries,
    )


def _unchecked_inputs(signature: Signature, opened: OpenedExport) -> Iterator[str]:
    """A servable's stages call its models inside Triton, so the gateway cannot refuse these inputs for them."""
    for name in json.loads(opened.parameters.get(keys.NEVER_EMPTY, "[]")):
        yield f"a stage may pass an empty {name!r}, which can crash it"
    for spec in signature.inputs:
        if spec.dtype is STRING and opened.format.strings_are_text:
            yield f"a stage may pass a NUL in {spec.name!r}, where a C string ends"


def default_signature(service: ServiceConfig, signatures: Sequence[Signature]) -> str | None:
    """The configured one, else the only Predict signature, else `serving_default`, else the only signature."""
    if any(signature.name == service.default_signature for signature in signatures):
        return service.default_signature
    groups = _alias_groups(service, signatures)  # Aliases count as one signature.
    predicts = [[alias for alias in group if alias.method == PREDICT_METHOD] for group in groups]
    predicts = [aliases for aliases in predicts if aliases]
    if len(predicts) == 1:
        return predicts[0][0].name
    return groups[0][0].name if groups[0][0].name == DEFAULT_SIGNATURE or len(groups) == 1 else None


def check_named_signatures(service: ServiceConfig, reports: Sequence[ModelReport]) -> None:
    """Each signature that the settings name must exist. Versions may differ, so one version having it is enough."""
    present = sorted({name for report in reports for name in report.manifest.signatures})
    for name in (*service.signatures, *filter(None, [service.default_signature]), *service.signature_scheduling):
        if name not in present:
            remedy = f"choose among {', '.join(present)}" if present else "a servable has none, so name none"
            raise UserError(f"the settings name the signature {name!r}; {remedy}")


def _alias_groups(service: ServiceConfig, signatures: Sequence[Signature]) -> list[list[Signature]]:
    """Group the signatures that compute the same and have the same settings. A group's first names its model."""
    groups: dict[object, list[Signature]] = {}
    for signature in sorted(signatures, key=lambda s: (s.name != DEFAULT_SIGNATURE, s.name)):
        groups.setdefault((signature.identity, service.scheduling_of(signature.name)), []).append(signature)
    return list(groups.values())


def _is_for(request: Sample, aliases: Sequence[Signature], default: str | None) -> bool:
    names = [alias.name for alias in aliases]
    if request.signature:
        return request.signature in names
    return default in names or {spec.name for spec in aliases[0].inputs} == set(request.values)


def _check_shared_state(signatures: Sequence[Signature]) -> None:
    for writer, other in permutations(signatures, 2):
        if shared := writer.state_changed & other.state_used:
            raise UserError(
                f"signature {writer.name!r} changes the state {min(shared)!r}, which {other.name!r} shares. Each "
                "signature is a Triton model with a copy of its own, so their answers would differ from today's; "
                "build with --target tritongate and without backend: native, or serve only one of them with --signature"
            )
