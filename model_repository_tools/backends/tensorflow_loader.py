"""Loads a MetaGraph as TensorFlow Serving does: create the graph, restore the variables, and run the init op.

Python can reach a session only through its importer, which checks more than TensorFlow Serving's loader. It requires
the recorded output shapes and the colocations to be consistent, and it infers the shape of every node, including those
that only training ran. Ordinary TensorFlow 1 exports fail those checks. So the importer gets only the nodes that
serving runs, without their recorded shapes.
"""

import contextlib
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import importer
from tensorflow.python.saved_model import loader_impl

from .runner import LoadError, Runtime
from .tensorflow_graph import endpoints, error_text, init_op, node_name, upstream
from .tensorflow_ops import raise_if_kernel_is_missing, register_ops
from .tensorflow_retired_ops import replace_retired_ops

_VARIABLES = ("VarHandleOp", "VariableV2", "Variable")


def make_loadable(meta_graph: Any, runtime: Runtime) -> None:
    """Edit the MetaGraph in place, keeping every answer, and register the ops that it needs. Safe to repeat."""
    graph_def = meta_graph.graph_def
    served = upstream({node.name: node for node in graph_def.node}, _entry_points(meta_graph))
    _keep(graph_def.node, [node.name in served for node in graph_def.node])
    _drop_uncalled_functions(graph_def)
    for node in graph_def.node:
        node.attr.pop("_output_shapes", None)
    replace_retired_ops(graph_def)
    register_ops(graph_def, runtime)


def open_session(path: Path, meta_graph: Any, config: Any) -> Any:
    """A session with its variables and tables filled. The MetaGraph has been through `make_loadable`."""
    try:
        session = tf.compat.v1.Session(graph=_import(meta_graph.graph_def), config=config)
    except (tf.errors.OpError, ValueError) as error:
        raise _cannot_load(error, "Export it again with a current TensorFlow") from error
    try:
        _restore(session, path, meta_graph)
    except (tf.errors.OpError, ValueError, TypeError, KeyError) as error:
        raise_if_kernel_is_missing(error)
        raise _cannot_load(error, "Check that the export is complete, with its variables and assets folders") from error
    return session


def _import(graph_def: Any) -> Any:
    try:
        with tf.Graph().as_default() as graph:
            importer.import_graph_def_for_function(graph_def, name="")  # It leaves colocations unchecked.
    except ValueError:
        # The importer infers shapes from those of the placeholders, to which TensorFlow Serving holds no request.
        shaped = [node for node in graph_def.node if node.op == "Placeholder" and "shape" in node.attr]
        if not shaped:
            raise
        for node in shaped:
            del node.attr["shape"]
        return _import(graph_def)
    return graph


def _cannot_load(error: Exception, remedy: str) -> LoadError:
    return LoadError(f"TensorFlow {tf.__version__} cannot load it: {error_text(error)}. {remedy}")


def _restore(session: Any, path: Path, meta_graph: Any) -> None:
    assets = loader_impl.get_asset_tensors(str(path), meta_graph)
    saver, init = meta_graph.saver_def, init_op(meta_graph)
    checkpoint = path / "variables" / "variables"
    if saver.restore_op_name and (checkpoint.with_suffix(".index").exists() or _needs_checkpoint(meta_graph, init)):
        with _without_glob_characters(checkpoint) as name:
            session.run(node_name(saver.restore_op_name), {**assets, saver.filename_tensor_name: str(name)})
    if init:
        session.run(node_name(init), assets)


def _needs_checkpoint(meta_graph: Any, init: str | None) -> bool:
    """TensorFlow Serving loads an export that has no checkpoint. That works only if the init op sets its variables."""
    nodes = {node.name: node for node in meta_graph.graph_def.node}
    return any(nodes[name].op in _VARIABLES for name in nodes.keys() - upstream(nodes, [init] if init else []))


@contextlib.contextmanager
def _without_glob_characters(checkpoint: Path) -> Iterator[Path]:
    """TensorFlow reads a checkpoint's path both as a glob and as a literal name, so it cannot be escaped."""
    if not re.search(r"[*?[\\]", str(checkpoint)):
        yield checkpoint
        return
    with tempfile.TemporaryDirectory() as folder:
        link = Path(folder, "variables")
        link.symlink_to(checkpoint.parent.absolute())
        yield link / checkpoint.name


def _entry_points(meta_graph: Any) -> Iterator[str]:
    """Every tensor and op that a server feeds, fetches or runs."""
    for signature in meta_graph.signature_def.values():
        for key, info in (*signature.inputs.items(), *signature.outputs.items()):
            yield from (end.tensor for end in endpoints({key: info}).values())
    yield from loader_impl.get_asset_tensors("", meta_graph)
    yield from (meta_graph.saver_def.restore_op_name, meta_graph.saver_def.filename_tensor_name)
    yield init_op(meta_graph) or ""


def _drop_uncalled_functions(graph_def: Any) -> None:
    """A Keras export has several functions for each layer, most of them for training or for Python's own loader."""
    library = graph_def.library
    functions = {function.signature.name: function for function in library.function}
    gradients = {entry.function_name: entry.gradient_func for entry in library.gradient}
    # The optimizer may swap a function for another implementation of the same interface, such as cuDNN's LSTM.
    interfaces = {name: f.attr["api_implements"].s for name, f in functions.items() if "api_implements" in f.attr}
    called: set[str] = set()
    pending = list(_names_called_by(graph_def.node))
    while pending:
        if (name := pending.pop()) in functions and name not in called:
            called.add(name)
            pending += [*_names_called_by(functions[name].node_def), gradients.get(name, "")]
            pending += [other for other, interface in interfaces.items() if interface == interfaces.get(name)]
    _keep(library.function, [function.signature.name in called for function in library.function])
    _keep(library.gradient, [entry.function_name in called for entry in library.gradient])


def _names_called_by(nodes: Iterable[Any]) -> Iterator[str]:
    """A node calls a function by having its name as its op, or in an attribute."""
    for node in nodes:
        yield node.op
        attributes = list(node.attr.values())
        while attributes:
            attribute = attributes.pop()
            for function in [attribute.func] if attribute.HasField("func") else attribute.list.func:
                yield function.name
                attributes += function.attr.values()


def _keep(messages: Any, wanted: list[bool]) -> None:
    """Delete the others in place, since a constant that is copied may be a whole table."""
    for index in reversed(range(len(wanted))):
        if not wanted[index]:
            del messages[index]
