"""The API from before MindSpore Serving 1.5. Its calls take no output count, so that is read from the source code."""

import ast
import inspect
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

from .arguments import AclOptions, GpuOptions
from .register import Model, Placeholder, add_stage, current_method, current_registry, declare_model

_ORDER = ("call_preprocess", "call_servable", "call_postprocess")


def declare_servable(
    servable_file: str,
    model_format: str,
    with_batch_dim: bool = True,
    options: GpuOptions | AclOptions | None = None,
    without_batch_dim_inputs: int | Sequence[int] | None = None,
) -> Model:
    return declare_model(servable_file, model_format, with_batch_dim, options, without_batch_dim_inputs)


def call_preprocess(preprocess_fun: Callable[..., Any], *args: Placeholder) -> Any:
    return _add_legacy_stage("call_preprocess", preprocess_fun, args)


def call_preprocess_pipeline(preprocess_fun: Callable[..., Any], *args: Placeholder) -> Any:
    return _add_legacy_stage("call_preprocess_pipeline", preprocess_fun, args)


def call_postprocess(postprocess_fun: Callable[..., Any], *args: Placeholder) -> Any:
    return _add_legacy_stage("call_postprocess", postprocess_fun, args)


def call_postprocess_pipeline(postprocess_fun: Callable[..., Any], *args: Placeholder) -> Any:
    return _add_legacy_stage("call_postprocess_pipeline", postprocess_fun, args)


def call_servable(*args: Placeholder) -> Any:
    keys = list(current_registry().definition.models)
    if len(keys) != 1:
        raise RuntimeError(f"call_servable needs exactly one model declared above it, not {len(keys)}; use add_stage")
    return _add_legacy_stage("call_servable", Model(keys[0]), args)


def _add_legacy_stage(name: str, stage: Any, args: Sequence[Placeholder]) -> Any:
    method, step = current_method(name), name.removesuffix("_pipeline")
    if method.legacy_steps and _ORDER.index(step) <= _ORDER.index(method.legacy_steps[-1]):
        raise RuntimeError(
            f"{name} cannot follow {method.legacy_steps[-1]}; the order is {', '.join(_ORDER)}, each once"
        )
    method.legacy_steps.append(step)
    count = _count_outputs(method.function, name)
    return add_stage(stage, *args, outputs_count=count, batch_size=None if step == name else 0)


def _count_outputs(function: Callable[..., Any], name: str) -> int:
    """Count the targets in the function's statement `a, b = name(...)`."""
    definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    for statement in getattr(definition, "body", ()):
        match statement:
            case ast.Assign([target, *_], ast.Call(ast.Attribute(attr=called) | ast.Name(id=called))) if called == name:
                return len(target.elts) if isinstance(target, ast.Tuple | ast.List) else 1
    raise RuntimeError(
        f"write `x = {name}(...)` directly in the method's body, outside any loop or branch; or use add_stage"
    )
