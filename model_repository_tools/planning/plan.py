"""Decides which Triton models one version of a service becomes.

The portable target has one for each signature and its aliases. The tritongate target has one for the whole version,
unless a native backend runs it.
"""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from itertools import permutations

from model_repository_tools.formats.export import OpenedExport, Signature
from model_repository_tools.planning.analysis import SampleFile, SignatureAnalysis, analyse_signature
from model_repository_tools.planning.backend_choice import BackendChoice, choose_backend
from model_repository_tools.planning.optimizing import decide_optimizing
from model_repository_tools.planning.report import ModelPlan, ModelReport
from model_repository_tools.planning.tuning import activation_bytes, tune
from model_repository_tools.planning.warmup import choose_warmups
from model_repository_tools.sources.service import ServiceConfig, Target
from tritongate_core.contract import parameters as keys
from tritongate_core.errors import UserError
from tritongate_core.manifest import DEFAULT_SIGNATURE, PREDICT_METHOD, Manifest, model_name, packed_model_name
from tritongate_core.request_files import Sample
from tritongate_core.tensor import STRING
from tritongate_core.wire.eas.bodies import BODIES

_PER_SIGNATURE = 'see "signatures"'


def plan_version(
    service: ServiceConfig, version: int, opened: OpenedExport, samples: SampleFile, build: str
) -> list[ModelPlan]:
    """Analyse each signature, and lay them out. `build` is the manifest's hash of what the version is built from."""
    groups = _alias_groups(service, opened.signatures)
    default = default_signature(service, opened.signatures)
    for signature in opened.signatures:
        if signature.name == default:  # Some EAS bodies name no signature, so they must be able to call this one.
            BODIES[service.policy.eas_body].check_carries((*signature.inputs, *signature.outputs))
    analyses = _analyse(service, groups, default, samples)
    specs = tuple(
        analysis.spec({alias.name: alias.method for alias in group}, service.policy_with(analysis.scheduling))
        for group, analysis in zip(groups, analyses, strict=True)
    )
    packed = service.target is Target.TRITONGATE and _choose_backend(service, opened, analyses).ours
    names = tuple(model_name(service.name, version, spec.name) for spec in specs)
    manifest = Manifest(
        service=service.name,
        version=version,
        signatures=specs,
        default_signature=default,
        models=(packed_model_name(service.name, version),) if packed else names,
        labels=tuple(sorted(label for label, target in service.labels.items() if target == version)),
        policy=service.policy_with(service.scheduling),
        unfed_inputs=opened.unfed_inputs,
        build=build,
    )
    if packed:
        # A GPU runs one call's kernels after another's, so calls that run at once would only be merged less.
        default_concurrency = 1 if service.device == "gpu" else 0
        concurrency = 1 if manifest.stateful else service.concurrency or default_concurrency
        manifest = dataclasses.replace(manifest, packed=True, concurrency=concurrency)
        return [plan_model(manifest.models[0], manifest, analyses, opened, service)]
    _check_shared_state([group[0] for group in groups])
    return [
        plan_model(name, dataclasses.replace(manifest, signatures=(spec,)), [analysis], opened, service)
        for name, spec, analysis in zip(names, specs, analyses, strict=True)
    ]


def _analyse(
    service: ServiceConfig, groups: Sequence[Sequence[Signature]], default: str | None, samples: SampleFile
) -> list[SignatureAnalysis]:
    """Analyse each group's first signature. The first analysis also carries the warnings about the sample file."""
    requests = [[one for one in samples.requests if _is_for(one, group, default)] for group in groups]
    first, *rest = (
        analyse_signature(group[0], service.scheduling_of(group[0].name), own, samples.name, activation_bytes(service))
        for group, own in zip(groups, requests, strict=True)
    )
    warnings = list(samples.notes)
    if samples.requests and not any(requests):
        warnings.append(f"{samples.name} is not used: it fits no signature that is served")
    return [dataclasses.replace(first, warnings=(*warnings, *first.warnings)), *rest]


def plan_model(
    name: str, manifest: Manifest, analyses: Sequence[SignatureAnalysis], opened: OpenedExport, service: ServiceConfig
) -> ModelPlan:
    """The plan of one Triton model. `analyses` are those of the manifest's signatures, in their order."""
    first = analyses[0]
    if not manifest.packed:
        _check_names(first.signature)
    choice = _choose_backend(service, opened, analyses, internal=manifest.internal)
    if opened.declare_outputs and not choice.ours:
        opened.declare_outputs(first.outputs)
    tuning = tune(service, opened, name, manifest, analyses, ours=choice.ours)
    config, parameters = tuning.config, {**opened.parameters, **tuning.parameters}
    # A portable config keeps the standard names, under which our backends are installed where there is no native one.
    if choice.ours and (service.target is Target.TRITONGATE or service.backend is not None):
        config.backend, config.runtime = opened.format.own_backend, keys.OUR_RUNTIME
    else:
        config.platform = opened.format.platform
    if service.op_libraries:
        config.model_operations.op_library_filename.extend(service.op_libraries)
    parameters |= {} if manifest.packed else first.signature.parameters
    parameters |= {keys.PACKAGES: ",".join(service.packages)} if service.packages else {}
    notes = [*choice.notes, *tuning.notes]
    if opened.format.strings_are_text and not choice.ours and any(s.dtype is STRING for s in first.signature.inputs):
        notes.append(
            "the native backend cuts a string at its first NUL byte, so the gateway refuses such strings there"
        )
    reports, warmups, optimized = [], [], []
    for spec, analysis in zip(manifest.signatures, analyses, strict=True):
        is_optimized, optimization = decide_optimizing(analysis.partial_trial, service, stateful=manifest.stateful)
        optimized += [analysis.signature.name] if is_optimized else []
        own_warmups, warmup_source = choose_warmups(analysis, packed=manifest.packed)
        warmups += own_warmups
        report = ModelReport(
            name=name,
            manifest=dataclasses.replace(manifest, signatures=(spec,), packed=False, concurrency=0),
            batching=analysis.batching.reason,
            warmup=warmup_source,
            native_limits=() if manifest.packed else _native_limits(service, [analysis]),
            # What concerns the whole model is reported with its first signature.
            notes=(*analysis.notes, *(notes if analysis is first else ())),
            warnings=(*analysis.warnings, *(choice.warnings if analysis is first else ())),
            optimization=optimization,
        )
        reports.append(report)
    parameters |= {keys.OPTIMIZE: json.dumps(optimized)} if optimized else {}
    report = _packed_report(name, manifest, tuple(reports)) if manifest.packed else reports[0]
    return ModelPlan(report, config, opened.artifact, parameters, warmups)


def _packed_report(name: str, manifest: Manifest, reports: tuple[ModelReport, ...]) -> ModelReport:
    return ModelReport(
        name=name,
        manifest=manifest,
        batching=reports[0].batching if len(reports) == 1 else _PER_SIGNATURE,
        warmup=reports[0].warmup if len(reports) == 1 else _PER_SIGNATURE,
        native_limits=("it takes packed calls",),
        notes=tuple(note for report in reports for note in report.notes),
        warnings=tuple(warning for report in reports for warning in report.warnings),
        signatures=reports,
        optimization=reports[0].optimization if len(reports) == 1 else "",
    )


def _choose_backend(
    service: ServiceConfig, opened: OpenedExport, analyses: Sequence[SignatureAnalysis], *, internal: bool = False
) -> BackendChoice:
    risks = [risk for analysis in analyses for risk in analysis.signature.crash_risks]
    risks += _unchecked_inputs(analyses[0].signature, opened) if internal else ()
    return choose_backend(service, opened.format, _native_limits(service, analyses), risks)


def _native_limits(service: ServiceConfig, analyses: Sequence[SignatureAnalysis]) -> tuple[str, ...]:
    limits = tuple(dict.fromkeys(limit for analysis in analyses for limit in analysis.native_limits))
    return (*limits, f"it cannot import {', '.join(service.packages)}") if service.packages else limits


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
    present = sorted({name for report in reports for name in report.manifest.signature_names})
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


def _check_names(signature: Signature) -> None:
    for spec in (*signature.inputs, *signature.outputs):
        if not spec.name or "\0" in spec.name:
            raise UserError(
                f"signature {signature.name!r} has a tensor called {spec.name!r}, which a Triton config cannot name; "
                "build with --target tritongate and without backend: native, or export it under another key"
            )


def _check_shared_state(signatures: Sequence[Signature]) -> None:
    for writer, other in permutations(signatures, 2):
        if shared := writer.state_changed & other.state_used:
            raise UserError(
                f"signature {writer.name!r} changes the state {min(shared)!r}, which {other.name!r} shares. Each "
                "signature is a Triton model with a copy of its own, so their answers would differ from today's; "
                "build with --target tritongate and without backend: native, or serve only one of them with --signature"
            )
