"""What the build tells the workers: the servable's folder, and the Triton model behind each declared model.

It is a stored format: one JSON object in the config's `parameters`, with `format` and the fields of `Binding`.
"""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass

from tritongate_core.manifest import json_reader

from ..runner import LoadError
from .mindspore_api.definition import Definition, MethodDefinition, Stage

FORMAT = 1
DIRECTORY = "servables"
"""A folder in the Triton model's version folder. It holds the servable, and what its code uses around that."""


@dataclass(frozen=True)
class Port:
    """A model's input or output."""

    name: str
    type: str | None = None
    """The type's name, as in a row's header. None for a model that we did not build: Triton then checks the input."""
    shape: tuple[int, ...] | None = None
    """The shape for one instance, so without the batch axis. -1 is any size, and None is any rank."""
    stacked: bool = False
    """Whether the tensor has a batch axis, along which instances are stacked."""

    @property
    def tensor_shape(self) -> tuple[int, ...] | None:
        """The shape including the batch axis."""
        return (-1, *self.shape) if self.stacked and self.shape is not None else self.shape


@dataclass(frozen=True)
class BoundGraph:
    """A declared model, or one subgraph of it."""

    model: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    batch_size: int
    padded: bool
    """Whether it takes exactly `batch_size` instances, so that a short batch must be padded."""
    stateful: bool = False
    """Whether a run changes the model's state, so that a failed run must not be retried."""
    coupled: bool = False
    """Whether the rows of its fixed batch affect each other, so that different requests must not share a run."""


@dataclass(frozen=True)
class Binding:
    name: str
    models: Mapping[str, tuple[BoundGraph, ...]]
    """The subgraphs of each declared model, by its key."""
    parent: str = "."
    """The folder in DIRECTORY that holds the servable's. It lies deeper if the code uses files from further up."""

    def dumps(self) -> str:
        return json.dumps({"format": FORMAT, **dataclasses.asdict(self)}, separators=(",", ":"))

    @staticmethod
    def loads(text: str) -> "Binding":
        value = json.loads(text)
        if value["format"] != FORMAT:
            raise LoadError(f"it has format {value['format']!r}, and this backend reads {FORMAT}; upgrade the backend")
        binding: Binding = json_reader(Binding)(value)
        return binding


def all_methods(definition: Definition, models: Mapping[str, tuple[BoundGraph, ...]]) -> list[MethodDefinition]:
    """The servable's own, and one by which clients call each subgraph of a declared model directly."""
    methods = list(definition.methods.values())
    for key, graphs in models.items():
        for subgraph, graph in enumerate(graphs):
            inputs = tuple(f"x{index}" for index in range(len(graph.inputs)))
            outputs = tuple(f"y{index}" for index in range(len(graph.outputs)))
            stage = Stage("model", key, tuple(range(len(inputs))), len(outputs), subgraph=subgraph)
            results = tuple(range(len(inputs), len(inputs) + len(outputs)))
            methods.append(MethodDefinition(f"@call_{key}_{subgraph}", inputs, outputs, (stage,), results))
    return methods
