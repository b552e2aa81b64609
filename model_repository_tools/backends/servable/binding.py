"""What the build tells the workers: the servable's folder, and the Triton model behind each declared model.

It is one JSON value in the config's `parameters`, and a stored format: docs/servables.md specifies it.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..runner import LoadError

FORMAT = 1
DIRECTORY = "servables"
"""In the Triton model's version folder. It holds the servable's folder and the modules beside that."""


@dataclass(frozen=True)
class Port:
    """A model's input or output."""

    name: str
    type: str | None = None
    """As in a row. None, with no shape, for a model that we did not build: Triton then does the checking."""
    shape: tuple[int, ...] | None = None
    """Of one instance's value, so without the batch axis. -1 is any size, and None any rank."""
    stacked: bool = False
    """Whether the model has a batch axis here."""


@dataclass(frozen=True)
class BoundGraph:
    """A declared model, or one subgraph of it."""

    model: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    batch_size: int
    padded: bool
    """Whether it takes exactly `batch_size` instances."""
    stateful: bool = False
    """Whether a run changes it, and so must not be repeated."""


@dataclass(frozen=True)
class Binding:
    name: str
    models: Mapping[str, tuple[BoundGraph, ...]]

    def dumps(self) -> str:
        return json.dumps({"format": FORMAT, **dataclasses.asdict(self)}, separators=(",", ":"))

    @staticmethod
    def loads(text: str) -> Binding:
        value = json.loads(text)
        if value["format"] != FORMAT:
            raise LoadError(f"it has format {value['format']!r}, and this backend reads {FORMAT}; upgrade the backend")
        return Binding(value["name"], {key: tuple(map(_graph, graphs)) for key, graphs in value["models"].items()})


def _graph(value: Mapping[str, Any]) -> BoundGraph:
    inputs, outputs = (tuple(map(_port, value[role])) for role in ("inputs", "outputs"))
    return BoundGraph(
        value["model"], inputs, outputs, value["batch_size"], value["padded"], value.get("stateful", False)
    )


def _port(value: Mapping[str, Any]) -> Port:
    return Port(
        value["name"], value["type"], None if value["shape"] is None else tuple(value["shape"]), value["stacked"]
    )
