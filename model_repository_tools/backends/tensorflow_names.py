"""How a TensorFlow node refers to its inputs: `name`, `name:1`, or `^name` for one that only has to run first."""

from collections.abc import Container, Iterable, Mapping
from typing import Any


def node_name(reference: str) -> str:
    return reference.lstrip("^").partition(":")[0]


def tensor_name(reference: str) -> str:
    """A reference to a node's first output may leave out the `:0`."""
    return reference if ":" in reference else f"{reference}:0"


def data_inputs(node: Any) -> list[str]:
    return [reference for reference in node.input if not reference.startswith("^")]


def upstream(
    nodes: Mapping[str, Any], fetched: Iterable[str], fed: Container[str] = (), skipped: Container[str] = ()
) -> dict[str, Any]:
    """The nodes that `fetched` depends on, by name. The search stops at what is fed or skipped."""
    needed: dict[str, Any] = {}
    pending = list(fetched)
    while pending:
        reference = pending.pop()
        name = node_name(reference)
        is_fed = tensor_name(reference) in fed
        if reference.startswith("^") and f"{name}:0" in fed:  # TensorFlow moves such an edge only from a placeholder.
            is_fed = nodes[name].op in ("Placeholder", "PlaceholderWithDefault")
        if name in nodes and name not in needed and name not in skipped and not is_fed:
            needed[name] = nodes[name]
            pending += needed[name].input
    return needed
