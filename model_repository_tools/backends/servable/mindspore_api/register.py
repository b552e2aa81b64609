"""`mindspore_serving.server.register`. A method's body runs only once, on placeholders, to record its stages."""

from __future__ import annotations

import ast
import inspect
import os
import textwrap
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NoReturn, TypeVar

from tritongate_core.contract.rows import Failure
from tritongate_core.model_formats import FORMATS

from . import arguments
from .arguments import Context, DeviceOptions
from .definition import ARGMAX, DeclaredModel, Definition, MethodDefinition, Stage
from .values import Instances, Outcome, from_stage, to_stage

_F = TypeVar("_F", bound=Callable[..., Any])
_MINDSPORE_ONLY_FORMATS = ("mindir_lite", "mindir_opt", "om")
"""These can be declared, but the build must find an export in one of our formats beside the file."""
_FORMAT_NAMES = sorted([*(model_format.name for model_format in FORMATS), *_MINDSPORE_ONLY_FORMATS])

CallModel = Callable[[str, int, Instances], Sequence[Outcome]]
"""Runs instances on a model, given by its key and subgraph."""


@dataclass(eq=False)
class MethodBuilder:
    """Collects the stages of the method whose body is running."""

    function: Callable[..., Any]
    value_count: int = 0
    stages: list[Stage] = field(default_factory=list)

    def placeholders(self, count: int) -> tuple[Placeholder, ...]:
        self.value_count += count
        return tuple(Placeholder(self, index) for index in range(self.value_count - count, self.value_count))

    def indexes(self, what: str, items: Sequence[Any]) -> tuple[int, ...]:
        for item in items:
            wanted = "one of the method's inputs, or what add_stage returned in it"
            arguments.expect(isinstance(item, Placeholder) and item.builder is self, what, wanted, item)
        return tuple(item.index for item in items)


@dataclass(frozen=True, repr=False)
class Placeholder:
    builder: MethodBuilder
    index: int

    def __repr__(self) -> str:
        return "<a placeholder>"


@dataclass
class Registry:
    """What the servable in this process has declared so far."""

    definition: Definition
    directory: Path
    method_builder: MethodBuilder | None = None
    first_uses: dict[tuple[str, str], Stage] = field(default_factory=dict)
    """The first stage that used each model or function. Later ones must agree with it."""
    call_model: CallModel | None = None
    importing: ClassVar[Registry | None] = None
    """The registry that takes declarations, while a servable_config.py is imported."""

    def user_location(self, frames: Sequence[traceback.FrameSummary]) -> str:
        """The file and line of the innermost frame in the user's own code, or an empty string."""
        for frame in reversed(frames):
            if frame.filename.startswith(f"{self.directory}{os.sep}"):
                return f"{os.path.relpath(frame.filename, self.directory)}, line {frame.lineno}"
        return ""

    def caller_location(self) -> str:
        return self.user_location(traceback.extract_stack())


def _current_registry() -> Registry:
    if Registry.importing is None:
        raise RuntimeError("models, methods and stages can only be declared while servable_config.py is imported")
    return Registry.importing


def _current_method(caller: str) -> MethodBuilder:
    builder = _current_registry().method_builder
    if builder is None:
        raise RuntimeError(f"{caller} can only be called in a function under @register_method")
    return builder


class Model:
    def __init__(self, model_key: str) -> None:
        self.model_key = model_key
        self._registry = _current_registry()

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
    options: DeviceOptions | None = None,
    without_batch_dim_inputs: int | Sequence[int] | None = None,
    context: Context | None = None,
    config_file: str | None = None,
) -> Model:
    files = arguments.distinct("model_file", model_file, arguments.text)
    arguments.expect(files, "model_file", "a file's name, or a list of them", model_file)
    arguments.choice("model_format", arguments.text("model_format", model_format).lower(), _FORMAT_NAMES)
    arguments.expect(isinstance(context, Context | None), "context", "a Context", context)
    if config_file is not None:
        _current_registry().definition.notes.append(f"config_file {config_file!r} tunes MindSpore Lite, and is ignored")
    for other in _current_registry().definition.models.values():
        if repeated := set(files).intersection(other.files):
            raise RuntimeError(f"{min(repeated)} was declared already, at {other.place}; use that Model again")
    if any(device.converts for device in (context.devices if context else [options] if options else [])):
        _current_registry().definition.notes.append(
            f"{files[0]}: insert_op_cfg_path and output_type are ignored, as MindSpore Serving does on a CPU or GPU. "
            "If it ran on Ascend, they converted the model's inputs or outputs; do that in a stage function"
        )
    threads = context.thread_num if context else None
    return _declare(";".join(files), files, with_batch_dim, without_batch_dim_inputs, threads)


def declare_distributed(
    rank_size: int,
    stage_size: int,
    with_batch_dim: bool = True,
    without_batch_dim_inputs: int | Sequence[int] | None = None,
    enable_pipeline_infer: bool = False,
) -> Model:
    """`distributed.declare_servable`. The user's own Triton model spreads the work, so the sizes are not used."""
    return _declare(_current_registry().definition.name, (), with_batch_dim, without_batch_dim_inputs, None)


def _declare(key: str, files: tuple[str, ...], with_batch_dim: Any, unbatched: Any, threads: int | None) -> Model:
    registry = _current_registry()
    models = registry.definition.models
    if models and not (files and all(model.files for model in models.values())):
        raise RuntimeError("a distributed model must be the servable's only model; move the others to a new servable")
    # MindSpore Serving treats a bare 0 as "none" rather than as input 0, and existing servables rely on that.
    indexes = arguments.distinct("without_batch_dim_inputs", unbatched, arguments.number) if unbatched else ()
    batched = arguments.flag("with_batch_dim", with_batch_dim)
    models[key] = DeclaredModel(key, files, batched, indexes if batched else (), threads, registry.caller_location())
    return Model(key)


def register_method(output_names: str | Sequence[str]) -> Callable[[_F], _F]:
    names = arguments.distinct("output_names", output_names, arguments.text)

    def register(function: _F) -> _F:
        registry, name = _current_registry(), function.__name__
        if name in registry.definition.methods:
            raise RuntimeError(f"there is a method {name} already; rename one")
        parameters = inspect.signature(function).parameters
        for parameter in parameters.values():
            if parameter.kind not in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
                raise RuntimeError(
                    f"method {name} has the {parameter.kind.description} parameter {parameter.name}; "
                    "give it one plain parameter for each input"
                )
        builder = registry.method_builder = MethodBuilder(function)
        try:
            returned = function(*builder.placeholders(len(parameters)))
        finally:
            registry.method_builder = None
        items = returned if isinstance(returned, list | tuple) else [returned]
        outputs = builder.indexes(f"what method {name} returns", items)
        if len(outputs) != len(names):
            raise RuntimeError(f"method {name} returns {len(outputs)} values, but output_names has {len(names)}")
        registry.definition.methods[name] = MethodDefinition(
            name, tuple(parameters), names, tuple(builder.stages), outputs
        )
        return function

    return register


def add_stage(
    stage: Any, *args: Placeholder, outputs_count: int, batch_size: int | None = None, tag: str | None = None
) -> Any:
    registry, builder = _current_registry(), _current_method("add_stage")
    inputs = builder.indexes("each input of a stage", args)
    arguments.number("outputs_count", outputs_count)
    if isinstance(stage, Model):
        added = Stage("model", stage.model_key, inputs, outputs_count, place=registry.caller_location())
    elif inspect.isfunction(stage):
        added = Stage("function", stage.__name__, inputs, outputs_count, batch_size, place=registry.caller_location())
        _register_function(registry.definition, added, stage)
    else:
        wanted = f"a plain function, a Model from declare_model, or {ARGMAX!r}"
        arguments.expect(isinstance(stage, str) and stage == ARGMAX, "a stage", wanted, stage)
        if (len(inputs), outputs_count) != (1, 1):
            raise RuntimeError(f"{ARGMAX} takes one input and has one output")
        added = Stage("builtin", ARGMAX, inputs, 1)
    first = registry.first_uses.setdefault((added.kind, added.name), added)
    if _arity(first) != _arity(added):
        raise RuntimeError(f"{added.name} has {_arity(added)} here, but {_arity(first)} at {first.place}")
    builder.stages.append(added)
    outputs = builder.placeholders(outputs_count)
    return outputs[0] if outputs_count == 1 else outputs


def _register_function(definition: Definition, stage: Stage, function: Callable[..., Any]) -> None:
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


def _arity(stage: Stage) -> str:
    batched = "" if stage.batch_size is None else ", with batch_size"
    return f"{len(stage.inputs)} inputs and {stage.outputs_count} outputs{batched}"


# The API from before MindSpore Serving 1.5.


def declare_servable(
    servable_file: str,
    model_format: str,
    with_batch_dim: bool = True,
    options: DeviceOptions | None = None,
    without_batch_dim_inputs: int | Sequence[int] | None = None,
) -> Model:
    return declare_model(servable_file, model_format, with_batch_dim, options, without_batch_dim_inputs)


def call_preprocess(preprocess_fun: Callable[..., Any], *args: Placeholder) -> Any:
    return _add_legacy_stage("call_preprocess", preprocess_fun, *args)


def call_preprocess_pipeline(preprocess_fun: Callable[..., Any], *args: Placeholder) -> Any:
    return _add_legacy_stage("call_preprocess_pipeline", preprocess_fun, *args)


def call_postprocess(postprocess_fun: Callable[..., Any], *args: Placeholder) -> Any:
    return _add_legacy_stage("call_postprocess", postprocess_fun, *args)


def call_postprocess_pipeline(postprocess_fun: Callable[..., Any], *args: Placeholder) -> Any:
    return _add_legacy_stage("call_postprocess_pipeline", postprocess_fun, *args)


def call_servable(*args: Placeholder, subgraph: int = 0) -> Any:
    if subgraph:
        refuse_pipeline()
    keys = list(_current_registry().definition.models)
    if len(keys) != 1:
        raise RuntimeError(f"call_servable needs exactly one model declared above it, not {len(keys)}; use add_stage")
    return _add_legacy_stage("call_servable", Model(keys[0]), *args)


def refuse_pipeline(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(
        "PipelineServable, register_pipeline and call_servable's subgraph existed only in MindSpore Serving 1.3 and "
        "1.4. Make the pipeline a stage function that calls model.call(..., subgraph=N), as later releases do"
    )


def _add_legacy_stage(name: str, stage: Any, *args: Placeholder) -> Any:
    """The call takes no output count, so that is read from the method's statement `a, b = name(...)`."""
    definition = ast.parse(textwrap.dedent(inspect.getsource(_current_method(name).function))).body[0]
    for statement in getattr(definition, "body", ()):
        match statement:
            case ast.Assign([target, *_], ast.Call(ast.Attribute(attr=called) | ast.Name(id=called))) if called == name:
                count = len(target.elts) if isinstance(target, ast.Tuple | ast.List) else 1
                return add_stage(stage, *args, outputs_count=count, batch_size=0 if "pipeline" in name else None)
    raise RuntimeError(
        f"write `x = {name}(...)` directly in the method's body, outside any loop or branch; or use add_stage"
    )
