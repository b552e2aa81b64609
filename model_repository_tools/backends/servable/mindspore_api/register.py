"""`mindspore_serving.server.register`. A method's body runs once, on placeholders, and so records its stages."""

from __future__ import annotations

import inspect
import os
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from . import arguments
from .contexts import AclOptions, Context, GpuOptions
from .definition import ARGMAX, DeclaredModel, Definition, MethodDefinition, Stage
from .values import Failure, Outcome, Value, from_stage, to_stage

_F = TypeVar("_F", bound=Callable[..., Any])
_FORMATS = ("mindir", "mindir_lite", "mindir_opt", "om", "onnx", "savedmodel")

CallModel = Callable[[str, int, Sequence[Sequence[Value]]], Sequence[Outcome]]
"""Runs instances on a model, given by its key and subgraph."""


@dataclass(eq=False)
class Draft:
    """The method whose body is running."""

    function: Callable[..., Any]
    values: int = 0
    stages: list[Stage] = field(default_factory=list)
    legacy_steps: list[str] = field(default_factory=list)

    def placeholders(self, count: int) -> tuple[Placeholder, ...]:
        self.values += count
        return tuple(Placeholder(self, index) for index in range(self.values - count, self.values))

    def places(self, what: str, items: Sequence[Any]) -> tuple[int, ...]:
        for item in items:
            wanted = "one of the method's inputs, or what add_stage returned in it"
            arguments.expect(isinstance(item, Placeholder) and item.draft is self, what, wanted, item)
        return tuple(item.index for item in items)


@dataclass(frozen=True, repr=False)
class Placeholder:
    draft: Draft
    index: int

    def __repr__(self) -> str:
        return "<a placeholder>"


@dataclass
class Registry:
    """What the servable in this process has declared so far."""

    definition: Definition
    directory: Path
    draft: Draft | None = None
    uses: dict[tuple[str, str], Stage] = field(default_factory=dict)
    """The first stage that used each model or function."""
    call_model: CallModel | None = None
    closed: bool = False

    def place(self, frames: Sequence[traceback.FrameSummary]) -> str:
        """The innermost of the frames that is the user's own code."""
        for frame in reversed(frames):
            if frame.filename.startswith(f"{self.directory}{os.sep}"):
                return f"{os.path.relpath(frame.filename, self.directory)}, line {frame.lineno}"
        return ""

    def here(self) -> str:
        return self.place(traceback.extract_stack())


registries: list[Registry] = []


def current() -> Registry:
    if not registries or registries[-1].closed:
        raise RuntimeError("models, methods and stages can only be declared while servable_config.py is imported")
    return registries[-1]


def current_draft(caller: str) -> Draft:
    draft = current().draft
    if draft is None:
        raise RuntimeError(f"{caller} can only be called in a function under @register_method")
    return draft


class Model:
    def __init__(self, model_key: str) -> None:
        self.model_key = model_key
        self._registry = current()

    def call(self, *args: Any, subgraph: int = 0) -> Any:
        """`call(a, b)` runs one instance, and `call([[a, b], ...])` several."""
        arguments.number("subgraph", subgraph)
        several = len(args) == 1 and isinstance(args[0], list | tuple)
        instances = args[0] if several else [args]
        try:
            results = self._run(subgraph, instances)
        except ValueError as error:
            which = f" ,subgraph={subgraph}" if subgraph else ""
            raise RuntimeError(f"Model({self.model_key}{which}).call() failed: {error}") from None
        return tuple(results) if several else results[0][0] if len(results[0]) == 1 else results[0]

    def _run(self, subgraph: int, instances: Sequence[Any]) -> list[tuple[Any, ...]]:
        if self._registry.call_model is None:
            raise ValueError("it can only be called inside a stage function; in a method, use add_stage")
        if not all(isinstance(instance, list | tuple) and instance for instance in instances):
            raise ValueError("write call(x1, x2) for one instance, or call([[x1, x2], [x1, x2]]) for several")
        values = [[from_stage(item, ()) for item in instance] for instance in instances]
        results = []
        for outcome in self._registry.call_model(self.model_key, subgraph, values):
            if isinstance(outcome, Failure):
                raise ValueError(outcome.text)
            results.append(tuple(map(to_stage, outcome)))
        return results


def declare_model(
    model_file: str | Sequence[str],
    model_format: str,
    with_batch_dim: bool = True,
    options: GpuOptions | AclOptions | None = None,
    without_batch_dim_inputs: int | Sequence[int] | None = None,
    context: Context | None = None,
    config_file: str | None = None,
) -> Model:
    files = arguments.distinct("model_file", model_file, arguments.text)
    arguments.expect(files, "model_file", "a file's name, or a list of them", model_file)
    arguments.choice("model_format", arguments.text("model_format", model_format).lower(), _FORMATS)
    if context is not None:
        arguments.expect(isinstance(context, Context), "context", "a Context", context)
    elif options is not None:
        arguments.expect(isinstance(options, GpuOptions | AclOptions), "options", "GpuOptions or AclOptions", options)
    if config_file is not None:
        arguments.text("config_file", config_file)
        current().definition.notes.append(f"config_file {config_file!r} tunes MindSpore Lite, and is passed over")
    for other in current().definition.models.values():
        if repeated := set(files).intersection(other.files):
            raise RuntimeError(f"{min(repeated)} was declared already, at {other.place}; use that Model again")
    threads = context.thread_num if context else None
    return _declare(";".join(files), files, with_batch_dim, without_batch_dim_inputs, threads)


def declare_distributed(
    rank_size: int,
    stage_size: int,
    with_batch_dim: bool = True,
    without_batch_dim_inputs: int | Sequence[int] | None = None,
    enable_pipeline_infer: bool = False,
) -> Model:
    """`mindspore_serving.server.distributed.declare_servable`."""
    arguments.number("rank_size", rank_size, 1)
    arguments.number("stage_size", stage_size, 1)
    arguments.flag("enable_pipeline_infer", enable_pipeline_infer)
    return _declare(current().definition.name, (), with_batch_dim, without_batch_dim_inputs, None)


def _declare(key: str, files: tuple[str, ...], with_batch_dim: Any, shared: Any, threads: int | None) -> Model:
    registry = current()
    models = registry.definition.models
    if models and not (files and all(model.files for model in models.values())):
        raise RuntimeError("a distributed model must be the servable's only model; move the others to a new servable")
    # MindSpore Serving takes a bare 0 for "none", and servables that run today depend on what it does.
    places = arguments.distinct("without_batch_dim_inputs", shared, arguments.number) if shared else ()
    batched = arguments.flag("with_batch_dim", with_batch_dim)
    models[key] = DeclaredModel(key, files, batched, places if batched else (), threads, registry.here())
    return Model(key)


def register_method(output_names: str | Sequence[str]) -> Callable[[_F], _F]:
    names = arguments.distinct("output_names", output_names, arguments.text)

    def register(function: _F) -> _F:
        registry, name = current(), function.__name__
        if name in registry.definition.methods:
            raise RuntimeError(f"there is a method {name} already; rename one")
        parameters = inspect.signature(function).parameters
        for parameter in parameters.values():
            if parameter.kind not in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
                raise RuntimeError(
                    f"method {name} has the {parameter.kind.description} parameter {parameter.name}; "
                    "give it one plain parameter for each input"
                )
        draft = registry.draft = Draft(function)
        try:
            returned = function(*draft.placeholders(len(parameters)))
        finally:
            registry.draft = None
        items = returned if isinstance(returned, list | tuple) else [returned]
        outputs = draft.places(f"what method {name} returns", items)
        if len(outputs) != len(names):
            raise RuntimeError(f"method {name} returns {len(outputs)} values, but output_names has {len(names)}")
        if draft.legacy_steps and len(draft.legacy_steps) != len(draft.stages):
            raise RuntimeError(f"method {name} mixes add_stage with {draft.legacy_steps[0]}; use add_stage throughout")
        if draft.legacy_steps and "call_servable" not in draft.legacy_steps:
            raise RuntimeError(f"method {name} has {draft.legacy_steps[0]} but no call_servable; use add_stage")
        registry.definition.methods[name] = MethodDefinition(
            name, tuple(parameters), names, tuple(draft.stages), outputs
        )
        return function

    return register


def add_stage(
    stage: Any, *args: Placeholder, outputs_count: int, batch_size: int | None = None, tag: str | None = None
) -> Any:
    registry, draft = current(), current_draft("add_stage")
    if tag is not None:
        arguments.text("tag", tag)
    inputs = draft.places("each input of a stage", args)
    arguments.number("outputs_count", outputs_count)
    if isinstance(stage, Model):
        added = Stage("model", stage.model_key, inputs, outputs_count, place=registry.here())
    elif inspect.isfunction(stage):
        added = Stage("function", stage.__name__, inputs, outputs_count, batch_size, place=registry.here())
        _keep_function(registry.definition, added, stage)
    else:
        wanted = f"a plain function, a Model from declare_model, or {ARGMAX!r}"
        arguments.expect(isinstance(stage, str) and stage == ARGMAX, "a stage", wanted, stage)
        if (len(inputs), outputs_count) != (1, 1):
            raise RuntimeError(f"{ARGMAX} takes one input and has one output")
        added = Stage("builtin", ARGMAX, inputs, 1)
    first = registry.uses.setdefault((added.kind, added.name), added)
    if _outline(first) != _outline(added):
        raise RuntimeError(f"{added.name} has {_outline(added)} here, but {_outline(first)} at {first.place}")
    draft.stages.append(added)
    outputs = draft.placeholders(outputs_count)
    return outputs[0] if outputs_count == 1 else outputs


def _keep_function(definition: Definition, stage: Stage, function: Callable[..., Any]) -> None:
    if stage.batch_size is not None:
        arguments.number("batch_size", stage.batch_size)
    elif (count := len(inspect.signature(function).parameters)) != len(stage.inputs):
        raise RuntimeError(f"{stage.name} has {count} parameters, but add_stage gives it {len(stage.inputs)} inputs")
    if definition.functions.get(stage.name, function) is not function:
        definition.notes.append(
            f"{stage.place}: another stage function is named {stage.name} too. As in MindSpore Serving, the last "
            "one runs in place of both; rename one if that is not meant"
        )
    definition.functions[stage.name] = function


def _outline(stage: Stage) -> str:
    batched = "" if stage.batch_size is None else ", with batch_size"
    return f"{len(stage.inputs)} inputs and {stage.outputs_count} outputs{batched}"
