"""Makes the Triton models of one version of a servable. Runs in the child process: it opens the declared models."""

from __future__ import annotations

import dataclasses
import filecmp
from collections.abc import Mapping, Sequence
from pathlib import Path

from model_repository_tools.backends.servable import rows
from model_repository_tools.backends.servable.binding import Binding, BoundGraph
from model_repository_tools.backends.servable.mindspore_api.definition import Definition, model_method
from model_repository_tools.formats.signature import OpenedExport
from model_repository_tools.planning.plan import Plan, Samples, plan_version
from model_repository_tools.planning.report import ModelReport
from model_repository_tools.repository.version import open_export, write_model
from model_repository_tools.servable_build import graphs
from model_repository_tools.servable_build.declared import Found
from model_repository_tools.sources.service import Mode, Scheduling, ServiceConfig
from tritongate_core.contract import parameters as keys
from tritongate_core.errors import UserError
from tritongate_core.files import link_file, list_files
from tritongate_core.manifest import Manifest, Method, TensorSpec, model_name
from tritongate_core.model_formats import BY_BACKEND
from tritongate_core.tensor import STRING

_USUAL_ROWS = 64


def make_models(
    service: ServiceConfig, version: int, definition: Definition, found: Sequence[Found], folder: Path, target: Path
) -> list[ModelReport]:
    """`folder` is the version's own, in a copy of the servable whose directory is in a scratch folder."""
    directory = folder.parent.parent
    inner = [f"model{number}_{Path(model.file).stem}" for number, model in enumerate(found)]
    manifest = Manifest(
        service=service.name,
        version=version,
        signatures={},
        default_signature=None,
        models=tuple(model_name(service.name, version, part) for part in ("servable", *inner)),
        inputs=(),
        outputs=(),
        labels=tuple(sorted(service.labels)),
        policy=service.policy,
    )
    bound = _bind_distributed(service, definition)
    reports = []
    for name, model in zip(manifest.models[1:], found, strict=True):
        try:
            graph, report = _make_inner(name, manifest, model, service, folder, target)
        except UserError as error:
            raise UserError(f"{model.declared.place}: model {model.file}: {error}") from None
        bound[model.declared.key] = (*bound.get(model.declared.key, ()), graph)
        reports.append(report)
    _check_counts(definition, bound)
    plan = _plan_servable(manifest, definition, bound, service)
    opened = OpenedExport("servable", "", directory, (), {keys.BINDING: Binding(definition.name, bound).dumps()})
    write_model(
        plan, opened, ServiceConfig(service.name, ""), target
    )  # Stages run on the CPU, whatever the models use.
    return [plan.report, *reports]


def _bind_distributed(service: ServiceConfig, definition: Definition) -> dict[str, tuple[BoundGraph, ...]]:
    declared = next((model for model in definition.models.values() if not model.files), None)
    if declared is None:
        if service.distributed:
            raise UserError("it declares no distributed model; remove `distributed` from its settings")
        return {}
    if service.distributed is None:
        raise UserError(
            f"{declared.place}: a distributed model runs as a Triton model of yours, which does its own work across "
            "devices. Name it in the service's YAML entry, with its tensors in the stage's order: "
            "distributed: {model: NAME, inputs: [...], outputs: [...]}"
        )
    return {declared.key: (graphs.bind_distributed(declared, service.distributed),)}


def _make_inner(
    name: str, base: Manifest, model: Found, service: ServiceConfig, folder: Path, target: Path
) -> tuple[BoundGraph, ModelReport]:
    declared, file, path, kind = model.declared, model.file, model.path, model.format
    scratch = folder.parents[2] / name
    scratch.mkdir()
    # The servable makes the batches, so Triton gets each run in the model's own shapes.
    settings = dataclasses.replace(service, scheduling=Scheduling(Mode.OFF), signatures=(), signature_scheduling={})
    opened = open_export(kind, path, settings, scratch)
    signature = graphs.choose_signature(opened)
    if signature.state_changed and len(declared.files) > 1:
        raise UserError(
            "it changes its own state, which its other subgraphs would not see, since each is a Triton model of its "
            "own; export it with that state as inputs and outputs"
        )
    (plan,) = plan_version(settings, base.version, [signature], Samples())
    planned = plan.report.manifest
    signature = dataclasses.replace(signature, outputs=planned.outputs)
    graph, batching = graphs.bind(name, declared, signature, "str" if kind == "onnx" else "bytes", service.scheduling)
    manifest = dataclasses.replace(
        base, inputs=planned.inputs, outputs=planned.outputs, stateful=planned.stateful, internal=True
    )
    notes = [f"{path.name} runs in place of {file}"] if path.name != Path(file).name else []
    if kind == "savedmodel" and len(graph.inputs) + len(graph.outputs) > 2:
        order = " -> ".join(", ".join(port.name for port in ports) for ports in (graph.inputs, graph.outputs))
        notes.append(f"a SavedModel's tensors bind in the order of their names: {order}")
    report = dataclasses.replace(
        plan.report, name=name, manifest=manifest, batching=batching, notes=(*notes, *plan.report.notes)
    )
    if declared.threads and BY_BACKEND[opened.backend].threads_parameter:
        threads = {BY_BACKEND[opened.backend].threads_parameter: str(declared.threads)}
        opened = dataclasses.replace(opened, parameters={**opened.parameters, **threads})
    write_model(dataclasses.replace(plan, report=report), opened, service, target)
    _share(path, opened.artifact)
    return dataclasses.replace(graph, stateful=planned.stateful), report


def _share(original: Path, artifact: Path) -> None:
    """The servable keeps its model files, since its code may look at them. They need not take up space twice."""
    for copy in list_files(artifact):
        beside = original.parent if original.is_file() else original
        file = original if copy == artifact else beside / copy.relative_to(artifact)
        if file.is_file() and filecmp.cmp(file, copy, shallow=False):
            file.unlink()
            link_file(copy, file)


def _check_counts(definition: Definition, bound: Mapping[str, Sequence[BoundGraph]]) -> None:
    for stage in (stage for method in definition.methods.values() for stage in method.stages if stage.kind == "model"):
        graph = bound[stage.name][0]
        if (len(stage.inputs), stage.outputs_count) != (len(graph.inputs), len(graph.outputs)):
            raise UserError(
                f"{stage.place}: this stage has {len(stage.inputs)} inputs and {stage.outputs_count} outputs, but "
                f"model {stage.name} has {len(graph.inputs)} and {len(graph.outputs)}; make them agree"
            )


def _plan_servable(
    base: Manifest, definition: Definition, bound: Mapping[str, Sequence[BoundGraph]], service: ServiceConfig
) -> Plan:
    methods = list(definition.methods.values())
    for key, subgraphs in bound.items():
        methods += [model_method(key, number, len(g.inputs), len(g.outputs)) for number, g in enumerate(subgraphs)]
    scheduling, policy = service.scheduling, base.policy
    manifest = dataclasses.replace(
        base,
        inputs=(TensorSpec(rows.INPUT, STRING, (-1, -1)),),
        outputs=(TensorSpec(rows.OUTPUT, STRING, (-1, 1 + max(len(method.outputs) for method in methods))),),
        methods={method.name: Method(method.input_names, method.output_names) for method in methods},
        stateful=any(graph.stateful for subgraphs in bound.values() for graph in subgraphs),
        requires=(service.distributed.model,) if service.distributed else (),
        policy=policy if scheduling.max_queue is None else dataclasses.replace(policy, max_queue=scheduling.max_queue),
    )
    # Enough rows to fill the largest batch of any model or stage, a whole number of times.
    sizes = [graph.batch_size for subgraphs in bound.values() for graph in subgraphs]
    largest = max([1, *sizes, *(stage.batch_size or 1 for method in methods for stage in method.stages)])
    # Several workers mean slow stages. Rows taken together run one after the other, while other workers may be idle.
    usual = _USUAL_ROWS if (scheduling.instances or 1) == 1 else 1
    size = scheduling.max_batch_size or max(usual // largest, 1) * largest
    reason = "instances are independent, so those of different requests go through the stages together"
    if size == 1 and not scheduling.max_batch_size:
        reason = "each worker takes one instance at a time, so that slow stages spread over the workers"
    if scheduling.batching is Mode.OFF:
        size, reason = 1, "the settings turn it off"
    notes = (*dict.fromkeys(definition.notes), *(f"it needs the Triton model {name}" for name in manifest.requires))
    warmup = "none: a build runs no stage function"
    return Plan(ModelReport(manifest.models[0], manifest, size, reason, warmup, (), notes), "", scheduling, ())
