"""Traces a signature with TensorFlow's own step statistics."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import config_pb2

from model_repository_tools.backends.tensorflow_runner import SignatureRunner
from model_repository_tools.formats.savedmodel.graph import node_name
from model_repository_tools.formats.savedmodel.rules import rule
from model_repository_tools.formats.trace import ALL_AXES, Op, OpKind, Rule, Trace
from tritongate_core.tensor import Arrays

_ONEDNN_PREFIX = re.compile(r"^_Mkl(Native)?")


def session_config() -> Any:
    """Inline functions, so that a trace sees inside them, and turn off op fusion and constant folding."""
    config = config_pb2.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = config_pb2.OptimizerOptions.L0
    config.graph_options.optimizer_options.do_function_inlining = True
    return config


def allow_inlining(graph_def: Any) -> None:
    """TensorFlow does not inline a function with device-specific implementations, such as Keras 2's LSTM and GRU."""
    for function in graph_def.library.function:
        function.attr.pop("api_implements", None)


def trace(session: Any, runner: SignatureRunner, inputs: Arrays) -> Trace:
    options = config_pb2.RunOptions(trace_level=config_pb2.RunOptions.SOFTWARE_TRACE, output_partition_graphs=True)
    metadata = config_pb2.RunMetadata()
    session.run([end.tensor for end in runner.outputs.values()], runner.feeds(inputs), options, metadata)
    shapes: dict[str, tuple[int, ...]] = {}
    for device in metadata.step_stats.dev_stats:
        for node in device.node_stats:
            for output in node.output:
                shape = tuple(dim.size for dim in output.tensor_description.shape.dim)
                shapes.setdefault(f"{node.node_name}:{output.slot}", shape)
    nodes = {node.name: node for graph in metadata.partition_graphs for node in graph.node}
    sources = {name: _data_inputs(node) for name, node in nodes.items()}
    # Between devices a tensor goes from a _Send to the _Recv that names it.
    sent = {node.attr["tensor_name"].s: sources[name] for name, node in nodes.items() if node.op.endswith("Send")}
    sources |= {name: sent[node.attr["tensor_name"].s] for name, node in nodes.items() if node.op.endswith("Recv")}
    # Ops read a dataset through an iterator, so the graph has no edge for it. Add one.
    datasets = tuple(sources[name][0] for name, node in nodes.items() if node.op == "MakeIterator")
    sources |= {name: sources[name] + datasets for name, node in nodes.items() if node.op.startswith("IteratorGetNext")}
    results = tuple(tensor for name, node in nodes.items() if node.op == "_Retval" for tensor in sources[name])
    outputs: dict[str, set[str]] = {name: set() for name in nodes}
    for tensors in sources.values():
        for tensor in tensors:
            outputs[tensor.rpartition(":")[0]].add(tensor)
    ops = [op for name, node in nodes.items() for op in _ops(node, sources[name], outputs[name], nodes)]
    # The session feeds the tensor `x:0` through a node named `_arg_x_0_<index>`.
    arguments = {name.rpartition("_")[0]: f"{name}:0" for name, node in nodes.items() if node.op == "_Arg"}
    fed = {key: "_arg_" + "_".join(end.tensor.rsplit(":", 1)) for key, end in runner.inputs.items()}
    used = {key: arguments.pop(name) for key, name in fed.items() if name in arguments}
    if arguments:
        raise LookupError("TensorFlow has changed how it names what it feeds")
    return Trace(ops, used, results, shapes)


def _data_inputs(node: Any) -> tuple[str, ...]:
    return tuple(name if ":" in name else f"{name}:0" for name in node.input if not name.startswith("^"))


def _ops(node: Any, inputs: tuple[str, ...], outputs: set[str], nodes: Mapping[str, Any]) -> Iterator[Op]:
    def constant(index: int) -> tuple[int, ...] | None:
        source = nodes[node_name(inputs[index])]
        return tuple(np.ravel(tf.make_ndarray(source.attr["value"].tensor)).tolist()) if source.op == "Const" else None

    op, conditions = _ONEDNN_PREFIX.sub("", node.op), _conditions(node, nodes)
    if op not in ("ShapeN", "IdentityN", "Unpack"):
        yield Op(op, inputs, tuple(sorted(outputs)), rule(op, node, constant), conditions)
        return
    for output in outputs:  # Treat each output as a separate op.
        index = int(output.rpartition(":")[2])
        if op == "Unpack":
            yield Op(op, inputs, (output,), Rule(OpKind.COMPUTES, picks=(index,)), conditions)
        else:
            each = Rule(OpKind.MEASURES, ALL_AXES) if op == "ShapeN" else Rule(OpKind.CARRIER)
            yield Op(op, (inputs[index],), (output,), each, conditions)


def _conditions(node: Any, nodes: Mapping[str, Any]) -> tuple[str, ...]:
    """The predicates of the branches that the node is in.

    A constant is tied to its branch only by a control edge. The search stops where branches meet again, so
    that an assertion, which only has to run first, is not mistaken for a condition.
    """
    found, seen = set(), set()
    pending = [node_name(name) for name in node.input if name.startswith("^")]
    while pending:
        source = nodes[pending.pop()]
        if source.op in ("Switch", "RefSwitch", "_SwitchN"):
            found.add(_data_inputs(source)[1])
        elif source.op in ("Identity", "NoOp") and source.name not in seen:
            seen.add(source.name)
            pending += map(node_name, source.input)
    return tuple(sorted(found))
