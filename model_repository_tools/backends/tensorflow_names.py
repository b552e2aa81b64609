"""How a TensorFlow node refers to its inputs: `name`, `name:1`, or `^name` for one that only has to run first."""

from typing import Any


def node_name(reference: str) -> str:
    return reference.lstrip("^").partition(":")[0]


def tensor_name(reference: str) -> str:
    """A reference to a node's first output may leave out the `:0`."""
    return reference if ":" in reference else f"{reference}:0"


def data_inputs(node: Any) -> list[str]:
    return [reference for reference in node.input if not reference.startswith("^")]
