"""The calls from before MindSpore Serving 1.5. They state no output count, so it is read from the method's source."""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

from .contexts import AclOptions, GpuOptions
from .register import Model, Placeholder, add_stage, current, current_draft, declare_model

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
    return _step("call_preprocess", preprocess_fun, args)


def call_preprocess_pipeline(preprocess_fun: Callable[..., Any], *args: Placeholder) -> Any:
    return _step("call_preprocess_pipeline", preprocess_fun, args)


def call_postprocess(postprocess_fun: Callable[..., Any], *args: Placeholder) -> Any:
    return _step("call_postprocess", postprocess_fun, args)


def call_postprocess_pipeline(postprocess_fun: Callable[..., Any], *args: Placeholder) -> Any:
    return _step("call_postprocess_pipeline", postprocess_fun, args)


def call_servable(*args: Placeholder) -> Any:
    keys = list(current().definition.models)
    if len(keys) != 1:
        raise RuntimeError(f"call_servable needs exactly one model declared above it, not {len(keys)}; use add_stage")
    return _step("call_servable", Model(keys[0]), args)


def _step(name: str, stage: Any, args: Sequence[Placeholder]) -> Any:
    draft, step = current_draft(name), name.removesuffix("_pipeline")
    if draft.legacy_steps and _ORDER.index(step) <= _ORDER.index(draft.legacy_steps[-1]):
        raise RuntimeError(
            f"{name} cannot follow {draft.legacy_steps[-1]}; the order is {', '.join(_ORDER)}, each once"
        )
    draft.legacy_steps.append(step)
    count = _assigned(draft.function, name)
    return add_stage(stage, *args, outputs_count=count, batch_size=None if step == name else 0)


def _assigned(function: Callable[..., Any], name: str) -> int:
    """How many names the function's body assigns the result of the call `name` to."""
    definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    for statement in getattr(definition, "body", ()):
        match statement:
            case ast.Assign([target, *_], ast.Call(ast.Attribute(attr=called) | ast.Name(id=called))) if called == name:
                return len(target.elts) if isinstance(target, ast.Tuple | ast.List) else 1
    raise RuntimeError(
        f"write `x = {name}(...)` directly in the method's body, outside any loop or branch; or use add_stage"
    )
