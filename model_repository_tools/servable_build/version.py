"""Builds one version of a servable: a Triton model for its stages, and one for each model file that it declares."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

from model_repository_tools.backends.servable.binding import DIRECTORY, Binding, BoundGraph, all_methods
from model_repository_tools.backends.servable.mindspore_api.definition import Definition
from model_repository_tools.formats.child import FrameworkProcess
from model_repository_tools.formats.export import open_export
from model_repository_tools.planning.analysis import analyse_signature
from model_repository_tools.planning.batch_size import BatchingDecision
from model_repository_tools.planning.plan import plan_model
from model_repository_tools.planning.report import ModelPlan, ModelReport, new_config
from model_repository_tools.repository.model_folder import write_model
from model_repository_tools.servable_build import contents, graphs
from model_repository_tools.servable_build.declared import ModelFile, find_models, read_definition
from model_repository_tools.sources.exports import Export
from model_repository_tools.sources.service import MAX_BATCH_SIZE, Mode, Scheduling, ServiceConfig
from tritongate_core.contract import parameters, rows
from tritongate_core.errors import UserError, shorten
from tritongate_core.manifest import Manifest, Method, SignatureSpec, TensorSpec, model_name
from tritongate_core.model_formats import BY_NAME, SERVABLE_BACKEND
from tritongate_core.tensor import STRING

_DEFAULT_BATCH_SIZE = 64
_Bound = Mapping[str, tuple[BoundGraph, ...]]
"""The subgraphs of each declared model, by its key."""


@dataclasses.dataclass(frozen=True)
class _Servable:
    definition: Definition
    models: Sequence[ModelFile]
    parent: Path
    outside: Sequence[str]
    """The files that were taken along from outside its folder."""


def build_servable(
    child: FrameworkProcess,
    service: ServiceConfig,
    export: Export,
    files: Mapping[str, Path],
    build_id: str,
    scratch: Path,
    staging: Path,
) -> list[ModelReport]:
    """Build from a copy of `files`, so that a file which Triton would lack already fails the build."""
    directory = scratch / DIRECTORY
    folder, empty_folders = contents.copy_files(export, files, directory)
    definition = read_definition(folder.parent.parent, export.name)
    contents.remove_other_files(directory, files)  # The import wrote them, and will again in each worker.
    own = folder.parent.relative_to(directory)
    outside = [name for name, path in files.items() if path.is_file() and not Path(name).is_relative_to(own)]
    servable = _Servable(definition, find_models(folder, definition), own.parent, outside)
    environment = {name: value for model in servable.models for name, value in BY_NAME[model.format].environment}
    with FrameworkProcess(environment) as fresh_child:  # It starts only if it is called.
        process = fresh_child if environment else child
        reports = process.call(_build_models, service, export.version, build_id, servable, scratch, staging)
    for path in empty_folders:
        (staging / reports[0].name / "1" / path.relative_to(scratch)).mkdir(parents=True, exist_ok=True)
    return reports


def _build_models(
    service: ServiceConfig,
    version: int,
    build_id: str,
    servable: _Servable,
    scratch: Path,
    staging: Path,
) -> list[ModelReport]:
    """Runs in the child process, because it loads the declared models. The model of the stages comes first."""
    definition, models = servable.definition, servable.models
    parts = ["servable", *(f"model{number}_{Path(model.file).stem}" for number, model in enumerate(models))]
    common = Manifest(
        service=service.name,
        version=version,
        signatures=(),
        default_signature=None,
        models=tuple(model_name(service.name, version, part) for part in parts),
        labels=tuple(sorted(service.labels)),
        policy=service.policy,
        build=build_id,
    )
    bound = graphs.bind_distributed(definition, service.distributed)
    plans = []
    for name, model in zip(common.models[1:], models, strict=True):
        try:
            plan, graph = _plan_declared_model(name, common, model, service, scratch / name)
        except UserError as error:
            raise UserError(f"{model.declared.place}: model {model.file}: {error}") from None
        bound[model.declared.key] = (*bound.get(model.declared.key, ()), graph)
        plans.append(plan)
    graphs.check_tensor_counts(definition, bound)
    plans.insert(0, _plan_stages(common, servable, bound, service, scratch / DIRECTORY))
    for plan in plans:
        write_model(plan, staging)
    return [plan.report for plan in plans]


def _plan_declared_model(
    name: str, common: Manifest, model: ModelFile, service: ServiceConfig, scratch: Path
) -> tuple[ModelPlan, BoundGraph]:
    scratch.mkdir()
    opened = open_export(model.format, model.path, dataclasses.replace(service, signatures=()), scratch)
    signature = graphs.choose_signature(opened, model.declared)
    unbatched = Scheduling(Mode.OFF)  # The servable forms the batches, so Triton passes each run on as it is.
    analysis = analyse_signature(signature, unbatched)
    if signature.uncomputable and not analysis.trial.ran:
        output, cause = min(signature.uncomputable.items())
        raise UserError(f"a stage takes all its outputs, but {output!r} cannot be computed: {cause}")
    graph, reason = graphs.bind(name, model.declared, analysis, opened.format, service)
    notes = [f"{model.path.name} runs in place of {model.file}"] if model.path.name != Path(model.file).name else []
    if not opened.format.orders_tensors and len(graph.inputs) + len(graph.outputs) > 2:
        order = " -> ".join(", ".join(port.name for port in ports) for ports in (graph.inputs, graph.outputs))
        notes.append(f"{opened.format.title}'s tensors bind in the order of their names: {order}")
    analysis = dataclasses.replace(analysis, batching=BatchingDecision(0, reason), notes=(*notes, *analysis.notes))
    manifest = dataclasses.replace(common, signatures=(analysis.spec({}, service.policy),), internal=True)
    service = dataclasses.replace(service, threads=model.declared.threads or service.threads)
    return plan_model(name, manifest, [analysis], opened, service), graph


def _plan_stages(
    common: Manifest, servable: _Servable, bound: _Bound, service: ServiceConfig, directory: Path
) -> ModelPlan:
    """The Triton model that clients call. It runs on the CPU, whichever device the declared models use."""
    definition = servable.definition
    methods = all_methods(definition, bound)
    all_graphs = [graph for subgraphs in bound.values() for graph in subgraphs]
    stage_sizes = [stage.batch_size or 1 for method in methods for stage in method.stages]
    size, reason = _batch_size(service.scheduling, max([1, *stage_sizes, *(g.batch_size for g in all_graphs)]))
    config = new_config(SERVABLE_BACKEND, service.scheduling.instances or 1, service.scheduling.batch_delay_us or 0)
    if size > 1 and any(graph.coupled for graph in all_graphs):
        # Without dynamic batching, neither Triton nor the gateway merges requests, or splits one.
        config.ClearField("dynamic_batching")
        size, reason = MAX_BATCH_SIZE, "only one request's instances go together, as a model's rows affect each other"
    policy = service.policy_with(service.scheduling)
    signature = SignatureSpec(
        names={},
        inputs=(TensorSpec(rows.INPUT, STRING, (-1, -1)),),
        outputs=(TensorSpec(rows.OUTPUT, STRING, (-1, 1 + max(len(method.outputs) for method in methods))),),
        max_batch_size=size,
        max_queue=policy.max_queue,
        stateful=any(graph.stateful for graph in all_graphs),
    )
    manifest = dataclasses.replace(
        common,
        signatures=(signature,),
        methods={method.name: Method(method.input_names, method.output_names) for method in methods},
        requires=(service.distributed.model,) if service.distributed else (),
        policy=policy,
    )
    notes = tuple(f"it needs the Triton model {name}" for name in manifest.requires)
    if outside := shorten(", ".join(servable.outside), 300):
        notes += (f"its code uses files from outside its folder, which are copied too: {outside}",)
    warnings = tuple(dict.fromkeys(definition.notes))
    warmup = "none: a build runs no stage function"
    return ModelPlan(
        report=ModelReport(manifest.models[0], manifest, reason, warmup, (), notes, warnings=warnings),
        config=config,
        artifact=directory,
        parameters={parameters.BINDING: Binding(definition.name, bound, str(servable.parent)).dumps()},
    )


def _batch_size(scheduling: Scheduling, largest: int) -> tuple[int, str]:
    """The stages' batch size, with its reason. The default is a multiple of the `largest` of any stage or model."""
    if scheduling.batching is Mode.OFF:
        return 1, "the settings turn it off"
    # Several workers suggest slow stages. One worker runs a batch's rows in turn, while the others may be idle.
    default = _DEFAULT_BATCH_SIZE if (scheduling.instances or 1) == 1 else 1
    size = scheduling.max_batch_size or max(default // largest, 1) * largest
    if size == 1 and not scheduling.max_batch_size:
        return 1, "each worker takes one instance at a time, so that slow stages spread over the workers"
    return size, "instances are independent, so those of different requests go through the stages together"
