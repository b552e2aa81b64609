"""What a servable_config.py declares."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

CONFIG_FILE = "servable_config.py"
ARGMAX = "argmax_cpp"


@dataclass(frozen=True)
class DeclaredModel:
    """A model from `declare_model`, or a distributed model."""

    key: str
    files: tuple[str, ...]
    """One file for each subgraph. A distributed model has none."""
    with_batch_dim: bool
    shared_inputs: tuple[int, ...]
    """The indexes of the inputs that have no batch axis."""
    threads: int | None
    place: str
    """The file and line that declared it."""


@dataclass(frozen=True)
class Stage:
    kind: Literal["model", "function", "builtin"]
    name: str
    """The model's key, or the function's name."""
    inputs: tuple[int, ...]
    """Indexes into an instance's list of values, which holds the method's inputs and then each stage's outputs."""
    outputs_count: int
    batch_size: int | None = None
    subgraph: int = 0
    place: str = ""


@dataclass(frozen=True)
class MethodDefinition:
    name: str
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    stages: tuple[Stage, ...]
    outputs: tuple[int, ...]


@dataclass
class Definition:
    name: str
    models: dict[str, DeclaredModel] = field(default_factory=dict)
    methods: dict[str, MethodDefinition] = field(default_factory=dict)
    functions: dict[str, Callable[..., Any]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
