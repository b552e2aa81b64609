"""Reads a SavedModel's protobuf: its MetaGraphs, their nodes, and the tensors that its signatures name."""

import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.python.saved_model import loader_impl

from .runner import LoadError

_NODE_TAGS = re.compile(
    r"\s*\[\[.*?\]\]|\{\{function_node .*?\}\}\s*|\AGraph execution error:.*?\nNode: '[^\n]*\n", re.DOTALL
)


@dataclass(frozen=True)
class Endpoint:
    """A graph tensor as a signature declares it."""

    tensor: str
    dtype: Any
    shape: tuple[int, ...] | None
    dense_shape: tuple[int, ...] | None = None
    """Set if it holds a sparse tensor's dense shape: the sizes that are declared for that, if any."""


def read_meta_graph(path: Path, tags: Sequence[str] = (), *, gpu: bool = False) -> Any:
    """Return the MetaGraph with exactly these tags or, given none, the one meant for serving."""
    try:
        graphs = {frozenset(g.meta_info_def.tags): g for g in loader_impl.parse_saved_model(str(path)).meta_graphs}
    except (OSError, ValueError) as error:
        raise LoadError("its saved_model.pb is damaged or not a SavedModel; copy or export it again") from error
    if tags:
        choices = [frozenset(tags)]
    else:
        serving = [found for found in graphs if "serve" in found and "tpu" not in found]
        choices = sorted(serving, key=lambda found: (("gpu" in found) != gpu, len(found), sorted(found)))
        choices += graphs if len(graphs) == 1 else []
    for choice in choices:
        if choice in graphs:
            return graphs[choice]
    present = "; ".join(",".join(sorted(found)) for found in graphs) or "none"
    raise LoadError(
        f"it has no MetaGraph tagged {','.join(tags) or 'serve'}; set `tags` to one that it has ({present})"
    )


def init_op(meta_graph: Any) -> str | None:
    """The op that fills lookup tables. Exporters have recorded it in three ways."""
    key = "__saved_model_init_op"
    if key in meta_graph.signature_def:
        return str(meta_graph.signature_def[key].outputs[key].name)
    for key in ("saved_model_main_op", "legacy_init_op"):
        if key in meta_graph.collection_def:
            return next(iter(meta_graph.collection_def[key].node_list.value), None)
    return None


def node_name(reference: str) -> str:
    """A node refers to an input as `name`, `name:1`, or `^name` if that only has to run first."""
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


def all_nodes(graph_def: Any) -> Iterator[Any]:
    yield from graph_def.node
    for function in graph_def.library.function:
        yield from function.node_def


def used_ops(graph_def: Any) -> list[str]:
    functions = {function.signature.name for function in graph_def.library.function}
    return sorted({node.op for node in all_nodes(graph_def)} - functions)


def error_text(error: Exception | str) -> str:
    """TensorFlow's message, without the stack trace and the tags that name nodes."""
    return _NODE_TAGS.sub("", getattr(error, "message", str(error)).split("\n\nOriginal stack trace")[0]).strip()


def endpoints(infos: Any) -> dict[str, Endpoint]:
    """Flatten a signature's inputs or outputs, by key. A sparse or ragged entry gives one tensor per part."""
    found: dict[str, Endpoint] = {}
    for key in sorted(infos):
        for name, endpoint in _parts(key, infos[key]):
            # An export may list a sparse tensor's parts as well, for servers that take only plain tensors.
            if found.setdefault(name, endpoint).tensor != endpoint.tensor:
                raise LoadError(f"a signature has two tensors that would both be called {name!r}; rename one")
    return found


def _parts(key: str, info: Any) -> Iterator[tuple[str, Endpoint]]:
    declared = info.HasField("tensor_shape") and not info.tensor_shape.unknown_rank
    shape = tuple(max(dim.size, -1) for dim in info.tensor_shape.dim) if declared else None
    encoding = info.WhichOneof("encoding")
    if encoding == "coo_sparse":
        sparse, rank = info.coo_sparse, len(shape) if shape else -1
        yield f"{key}_indices", Endpoint(sparse.indices_tensor_name, tf.int64, (-1, rank))
        yield f"{key}_values", Endpoint(sparse.values_tensor_name, tf.as_dtype(info.dtype), (-1,))
        yield f"{key}_dense_shape", Endpoint(sparse.dense_shape_tensor_name, tf.int64, (rank,), shape or ())
    elif encoding == "composite_tensor":
        for index, component in enumerate(info.composite_tensor.components):
            yield from _parts(f"{key}_{index}", component)
    else:
        yield key, Endpoint(tensor_name(info.name), tf.as_dtype(info.dtype) if info.dtype else None, shape)
